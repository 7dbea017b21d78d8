"""Images in a given state of use, made quickly and in little of a memstore OSD's memory."""

import struct
from collections import deque
from dataclasses import dataclass
from typing import Any

import rados
import rbd
from support.lab import Lab

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
OBJECT = 4 * MIB
FILLER = b"\xa5"  # nvme_spread compares with this.
SNAPSHOT = "base"
_BYTES_IN_FLIGHT, _WRITES_IN_FLIGHT = 16 * MIB, 128
_EXISTS = 1  # In an object map: present, and changed since the last snapshot.


@dataclass(frozen=True)
class Contents:
    size: int
    objects: range = range(0)  # Those that exist.
    data_bytes: int = OBJECT  # At the start of each.
    padded: bool = False  # A hole follows the data, which an OSD sends as zeros and does not store.
    parent: "Contents | None" = None
    data_pool: str | None = None

    @classmethod
    def filled(cls, size: int, **fields: Any) -> "Contents":
        return cls(size, range(size // OBJECT), **fields)

    def create(self, lab: Lab, name: str) -> None:
        if self.parent:
            rbd.RBD().clone(lab.ioctx, self.parent._snapshot(lab), SNAPSHOT, lab.ioctx, name, data_pool=self.data_pool)
        else:
            rbd.RBD().create(lab.ioctx, name, self.size, data_pool=self.data_pool)
        if not self.objects:
            return
        with lab.image(name, read_only=True) as image:
            prefix, image_id = image.block_name_prefix(), image.id()
        with lab.rados.open_ioctx(self.data_pool or lab.pool) as ioctx:
            self._write_objects(ioctx, prefix)
        # librbd would update the map once for each object. The last byte says that any earlier state will do.
        update = struct.pack("<QQBB", self.objects.start, self.objects.stop, _EXISTS, 0)
        lab.ioctx.execute(f"rbd_object_map.{image_id}", "rbd", "object_map_update", update)

    def _snapshot(self, lab: Lab) -> str:
        """The name of the one image with these contents that clones are made of."""
        name = f"parent-{hash(self):x}"
        if name not in rbd.RBD().list(lab.ioctx):
            self.create(lab, name)
            with lab.image(name) as image:
                image.create_snap(SNAPSHOT)
                image.protect_snap(SNAPSHOT)
        return name

    def _write_objects(self, ioctx: rados.Ioctx, prefix: str) -> None:
        in_flight = deque[rados.Completion]()
        most = min(_WRITES_IN_FLIGHT, _BYTES_IN_FLIGHT // max(self.data_bytes, 1))
        data = FILLER * self.data_bytes
        for number in self.objects:
            with rados.WriteOpCtx() as operation:
                operation.write_full(data)
                if self.padded:
                    operation.truncate(OBJECT)
                in_flight.append(ioctx.operate_aio_write_op(operation, f"{prefix}.{number:016x}"))
            if len(in_flight) > most:
                _finish(in_flight.popleft())
        for write in in_flight:
            _finish(write)


def _finish(write: rados.Completion) -> None:
    write.wait_for_complete_and_cb()
    if write.get_return_value() < 0:
        raise OSError(-write.get_return_value(), "filling an image failed")
