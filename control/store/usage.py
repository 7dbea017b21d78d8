"""How much of an image is allocated, from its object map. That takes a few reads, and no open."""

import asyncio
import contextlib
import struct
from collections.abc import Iterable
from typing import NamedTuple

import rbd

from control.model.errors import GatewayError
from control.model.records import Image, ImageId
from control.store.ceph import OmapObject, Threads
from control.store.directory import Directory

# The object map is a length, an envelope and a count, then two bits for each object: 0 if it does not exist.
_MAP_HEADER_BYTES = 4 + 6 + 8
_OBJECTS_IN_BYTE = bytes(sum(byte >> shift & 3 > 0 for shift in (0, 2, 4, 6)) for byte in range(256))
_READERS_PER_POOL = 4


class Space(NamedTuple):
    size: int
    # In whole objects, as `rbd du` counts, and without those of a parent. None if there is no valid object map.
    used: int | None


class Usage:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        # By pool ID, so that a pool which hangs holds up no other.
        self._threads: dict[int, Threads] = {}

    async def measure(self, images: Iterable[Image], wait_sec: float) -> dict[ImageId, Space]:
        """Leaves out those that cannot be read in that time."""
        found: dict[ImageId, Space] = {}

        async def read(image: Image) -> None:
            if image.id.pool_id not in self._threads:
                self._threads[image.id.pool_id] = Threads("usage", _READERS_PER_POOL)
            with contextlib.suppress(GatewayError):
                if space := await self._threads[image.id.pool_id](self._read, image):
                    found[image.id] = space

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_sec):
                await asyncio.gather(*map(read, images))
        return found

    def _read(self, image: Image) -> Space | None:
        with self._directory.pool(image.id.pool_id, image.id.namespace, f"measure image {image}") as ioctx:
            header = OmapObject(ioctx, f"rbd_header.{image.id.id}").get("size", "order", "features", "flags")
            if "size" not in header:
                return None
            size, order, features, flags = (
                int.from_bytes(header.get(key, b""), "little") for key in ("size", "order", "features", "flags")
            )
            if not features & rbd.RBD_FEATURE_OBJECT_MAP or flags & rbd.RBD_FLAG_OBJECT_MAP_INVALID:
                return Space(size, None)
            name = f"rbd_object_map.{image.id.id}"
            encoded = ioctx.read(name, ioctx.stat(name)[0])
        if len(encoded) < _MAP_HEADER_BYTES:
            return Space(size, None)
        (count,) = struct.unpack_from("<Q", encoded, _MAP_HEADER_BYTES - 8)
        states = encoded[_MAP_HEADER_BYTES:][: -(-count // 4)].translate(_OBJECTS_IN_BYTE)
        return Space(size, min(sum(n * states.count(n) for n in range(1, 5)) << order, size))
