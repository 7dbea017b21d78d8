"""The agent's own Ceph connection, for `--rbd` volumes: it finds their images, and fences the card's last client."""

import contextlib
import errno
import struct
import time
from collections.abc import Callable
from typing import Any, TypeVar

import rados
import rbd

from control.model.config import Config
from control.model.errors import GatewayError, require
from control.model.records import Image, ImageId, ImageSpec
from control.nic.records import Volume
from control.nic.store import Store
from control.store.ceph import Threads, ceph_errors, connect
from control.store.directory import Directory, ImageGone

T = TypeVar("T")

# The process has ended, so its writes can linger only in the network.
_BLOCKLIST_SEC = 3600
_RENAME_PERIOD_SEC = 5
# One thread does all calls, so none may hang.
_TIMEOUTS = dict.fromkeys(("client_mount_timeout", "rados_mon_op_timeout", "rados_osd_op_timeout"), "10")


class Ceph:
    def __init__(self, config: Config, store: Store) -> None:
        self._config, self._store = config, store
        self._threads = Threads("ceph", 1)
        self._connection: Any = None
        self._next_round = 0.0
        self._previous_client = store.card.ceph_clients[-1] if store.card.ceph_clients else ""

    async def _call(self, function: Callable[[Directory], T]) -> T:
        def call() -> T:
            if self._connection is None:
                self._connection = connect(self._config, _TIMEOUTS)
            try:
                return function(Directory(self._connection))
            except GatewayError as error:
                if isinstance(error.__cause__, rados.Error):  # It may have been blocklisted.
                    self._disconnect()
                raise

        return await self._threads(call)

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.shutdown()
            self._connection = None

    async def fence(self, address: str) -> None:
        def blocklist(_directory: Directory) -> None:
            with ceph_errors(f"blocklist {address}"):
                self._connection.blocklist_add(address, _BLOCKLIST_SEC)

        await self._call(blocklist)

    async def named(self, spec: ImageSpec) -> Image | None:
        return await self._call(lambda directory: directory.find(spec))

    async def image_of(self, volume: Volume, spec: ImageSpec) -> Image:
        """Also stores the image's ID, if the first release attached it, and its name, if that has changed."""
        volumes = [each for each in self._store.card.volumes.values() if each.name != volume.name]

        def look_up(directory: Directory) -> Image:
            return directory.locate(volume.image_id or self._adopt(directory, spec, volumes), spec)

        image = await self._call(look_up)
        now = self._store.card.volumes.get(volume.name)
        unchanged = now and (now.image, now.image_id) == (volume.image, volume.image_id)
        if unchanged and (image.spec, image.id) != (volume.image, volume.image_id):
            self._store.update(volume.name, image=image.spec, image_id=image.id)
        return image

    async def follow_renames(self) -> None:
        if time.monotonic() < self._next_round:
            return
        volumes = [(volume, volume.image) for volume in self._store.card.volumes.values() if volume.image]
        if not volumes and self._connection is not None:
            await self._threads(self._disconnect)
        for volume, spec in volumes:
            with contextlib.suppress(GatewayError):  # The volume reports it when it has to open its image.
                await self.image_of(volume, spec)
        self._next_round = time.monotonic() + _RENAME_PERIOD_SEC

    def _adopt(self, directory: Directory, spec: ImageSpec, others: list[Volume]) -> ImageId:
        """The first release stored only a name. If the card still holds a lock, that shows which image it had."""
        named = directory.find(spec)
        if named and self._is_locked_by_card(directory, named.id):
            return named.id
        taken = {each.image_id for each in others}
        taken |= {found.id for each in others if each.image and (found := directory.find(each.image))}
        pool_id = directory.pool_id(spec.pool)
        candidates = [] if pool_id is None else directory.all_ids(pool_id, spec.namespace)
        locked = [each for each in candidates if each not in taken and self._is_locked_by_card(directory, each)]
        advice = "detach the volume, and attach the right image under its new name"
        require(len(locked) <= 1, f"Image {spec} and others of this card were renamed: {advice}", errno.EIO)
        if locked:
            return locked[0]
        if named is None:
            raise ImageGone(f"There is no image {spec}")
        return named.id

    def _is_locked_by_card(self, directory: Directory, image_id: ImageId) -> bool:
        if not self._previous_client or image_id.format_1:
            return False
        # Ceph spells one address in several ways, but its nonce is always last.
        nonce = self._previous_client.strip("[]").rpartition("/")[2]
        with directory.pool(image_id.pool_id, image_id.namespace, f"read the lock of image {image_id.id}") as ioctx:
            try:
                # Far quicker than an open, which a whole pool's images would otherwise need.
                if struct.pack("<I", int(nonce)) not in ioctx.get_xattr(f"rbd_header.{image_id.id}", "lock.rbd_lock"):
                    return False
            except (rados.NoData, rados.ObjectNotFound):
                return False
            if directory.lacks_a_pool(image_id):
                return False
            with rbd.Image(ioctx, image_id=image_id.id, read_only=True) as handle:
                holders = (handle.list_lockers() or {}).get("lockers", ())
        return any(address.endswith(f"/{nonce}") for _, _, address in holders)
