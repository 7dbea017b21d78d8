"""Volumes with no gateway: our RBD block device on the card, holding each image's lock."""

import asyncio
import errno

from control.model.config import Config
from control.model.errors import GatewayError
from control.model.records import Image, ImageSpec
from control.nic.ceph import Ceph
from control.nic.records import Volume
from control.nic.spdk import Application
from control.nic.store import Store
from control.target.clients import explained_login
from control.target.rpc import TargetError
from control.target.tuning import tune

_CLIENT = "nic"
_REMEMBERED_CLIENTS = 16


def bdev_name(volume: Volume) -> str:
    return f"{volume.name}:rbd"


class Images:
    def __init__(self, config: Config, app: Application, store: Store, ceph: Ceph) -> None:
        self._config, self._app, self._store, self._ceph = config, app, store, ceph
        self._client_lock = asyncio.Lock()

    async def open(self, volume: Volume, spec: ImageSpec) -> None:
        name = bdev_name(volume)
        try:
            if await self._app.bdev(name) and (await self._app.call("bdev_rbd_get_images", name=name))[0]["error"]:
                await self._app.remove("bdev_rbd_delete", name=name)
            if not await self._app.bdev(name):
                image = await self._ceph.image_of(volume, spec)
                async with self._client_lock:
                    await self._connect()
                    await self._create(volume, image)
            await self._app.call("bdev_rbd_serve", name=name, fenced=self._store.card.ceph_clients[:-1])
        except TargetError as error:
            known = error.target_code in (errno.ENOENT, errno.EBUSY, errno.EPERM, errno.EOPNOTSUPP)
            raise GatewayError(error.target_code if known else errno.EIO, str(error)) from None

    async def close(self, volume: Volume) -> None:
        await self._app.remove("bdev_rbd_delete", name=bdev_name(volume))
        async with self._client_lock:
            await self._drop_idle_client()

    async def _create(self, volume: Volume, image: Image) -> None:
        await self._app.call(
            "bdev_rbd_create",
            name=bdev_name(volume),
            uuid=volume.uuid,
            cluster_name=_CLIENT,
            **image.target_parameters(),
            block_size=512,
            direct=self._config.spdk.direct_path,
            read_only=volume.read_only,
            exclusive=not volume.read_only,
        )

    async def _drop_idle_client(self) -> bool:
        """Deletes the Ceph client. False if images are using it: then its address is the last one recorded."""
        try:
            await self._app.call("rbd_client_delete", name=_CLIENT)
        except TargetError as error:
            return error.target_code != errno.EBUSY
        self._store.change(unfenced=False)
        return True

    async def _connect(self) -> None:
        if not await self._drop_idle_client():
            return
        # Otherwise a write of the last process could land on top of a newer one, and its lock would take 30 s to break.
        if self._store.card.unfenced:
            await self._ceph.fence(self._store.card.ceph_clients[-1])
        ceph, tuning = self._config.ceph, tune(self._config.spdk)
        async with explained_login(self._config):
            answer = await self._app.call(
                "rbd_client_create",
                name=_CLIENT,
                user_id=ceph.id,
                config_file=ceph.config_file,
                options={"client_mount_timeout": "10"} | tuning.client_options | self._config.spdk.client_options(),
                **({"cpus": tuning.client_cpus} if tuning.client_cpus else {}),
            )
        clients = [*self._store.card.ceph_clients, answer["address"]]
        self._store.change(ceph_clients=clients[-_REMEMBERED_CLIENTS:], unfenced=True)
        await self._app.call("rbd_wait_for_osdmap")
