"""Makes SPDK match one volume's record. It trusts no memory of its own, so an attach and a restart are the same.

In our application a volume is: the namespace or image, [a disk that skips the label, AES-XTS,] the disk, its front end.
"""

import asyncio
import base64
import contextlib
import errno
from typing import Any

import msgspec

from control.model.config import Config
from control.model.errors import GatewayError, require
from control.nic import images, label
from control.nic.ceph import Ceph
from control.nic.front_ends import Subsystems, VirtualFrontEnds
from control.nic.images import Images
from control.nic.keys import Keys
from control.nic.paths import Paths
from control.nic.records import Limits, Phase, Volume
from control.nic.relays import Relays
from control.nic.snap import Snap
from control.nic.spdk import Application, disk_folder
from control.nic.store import Store
from control.target.rpc import TargetError

_WATCH_SEC = 1


class Volumes:
    def __init__(self, config: Config, store: Store, keys: Keys, own: Paths, snap: Paths, host_nqn: str) -> None:
        self._store, self._keys = store, keys
        self._own_paths, self._snap_paths = own, snap
        self._own = own.app
        subsystems = Subsystems(own.app)
        self.ceph = Ceph(config, store)
        self._images = Images(config, own.app, store, self.ceph)
        self.virtual = VirtualFrontEnds(own.app, subsystems, disk_folder(config))
        self.snap = Snap(config.nic, snap.app)
        self._relays = Relays(config.nic, own.app, snap.app, subsystems, host_nqn)
        # Only the request that asked for it may write a label: never a restart.
        self.may_initialize: set[str] = set()

    def paths(self, volume: Volume) -> Paths:
        return self._snap_paths if volume.runs_in_snap else self._own_paths

    async def apply(self, name: str) -> None:
        volume = self._store.card.volumes.get(name)
        if volume and volume.phase == Phase.DETACHING:
            await self._dismantle(volume)
            self._store.remove(name)
        elif volume:
            await self._assemble(volume)

    async def is_in_use(self, volume: Volume) -> bool:
        """Whether the host has I/O under way, or completes any within a moment."""
        app, name = self.paths(volume).app, volume.uuid if volume.runs_in_snap else volume.name
        await app.contacted.wait()
        if not volume.front_end.is_snap and not await self.virtual.is_plugged_in(volume):
            return False
        before = await _completed(app, name)
        await asyncio.sleep(_WATCH_SEC)
        # In this order, so that a request which ends between the two is seen.
        state = (await app.bdev(name) or {}).get("driver_specific", {})
        return bool(state.get("busy") or state.get("waiting_ios")) or await _completed(app, name) != before

    async def _assemble(self, volume: Volume) -> None:
        if volume.image:
            await self._images.open(volume, volume.image)
        if volume.phase == Phase.ATTACHING:
            volume = await self._check_and_identify(volume)
        if volume.runs_in_snap:
            disk = (await self._namespace(self._snap_paths, volume))["name"]
        else:
            disk = volume.name
            if not await self._own.bdev(disk):
                await self._create_disk(volume)
        await _limit(self.paths(volume).app, disk, volume.limits)
        if not volume.front_end.is_snap:
            await self.virtual.expose(volume)
        else:
            await self.snap.expose(volume, disk if volume.runs_in_snap else await self._relays.open(volume))

    async def _check_and_identify(self, volume: Volume) -> Volume:
        """Only at the first attach: later, a host may have written what looks like a label to a plain volume."""
        base = await self._base(volume)
        if not volume.encrypted:
            labelled = (await self._read_label(base))[0].startswith(label.MAGIC)
            require(not labelled, "The volume is encrypted: give --key-file or --kmip-key", errno.ENOKEY)
        twins = [each.name for each in self._store.card.volumes.values() if each.uuid == base["uuid"]]
        require(twins in ([], [volume.name]), f"It is attached already, as volume {''.join(twins[:1])}", errno.EEXIST)
        nsid = base["driver_specific"]["nvme"][0]["ns_data"]["id"] if volume.wanted_uuid else volume.nsid
        return self._store.update(volume.name, uuid=base["uuid"], nsid=nsid, wanted_uuid="")

    async def _base(self, volume: Volume) -> dict[str, Any]:
        if not volume.image:
            return await self._namespace(self._own_paths, volume)
        if base := await self._own.bdev(images.bdev_name(volume)):
            return base
        raise GatewayError(errno.EAGAIN, f"Image {volume.image} is not open")

    async def _namespace(self, paths: Paths, volume: Volume) -> dict[str, Any]:
        link = self._store.card.links[volume.link]
        # Before the look-up, so that a path which connects during it does not count as having been searched.
        connecting = paths.connecting(link)
        connected = any(paths.connected(link.name, path) for path in link.paths)
        uuid = volume.uuid or volume.wanted_uuid
        base = await paths.app.bdev(uuid or f"{link.name}n{volume.nsid}")
        # A UUID that a caller gives may be that of any block device on the card.
        if base and (volume.uuid or base["name"].startswith(f"{link.name}n")):
            return base
        require(not connecting, f"No gateway of {link.nqn} has answered", errno.EAGAIN)
        require(connected, "; ".join(paths.failure(link.name, path) for path in sorted(link.paths)), errno.ECONNREFUSED)
        wanted = f"with UUID {uuid}" if uuid else volume.nsid
        raise GatewayError(errno.ENODEV, f"{link.nqn} has no namespace {wanted} that this host may see")

    async def _create_disk(self, volume: Volume) -> None:
        base = await self._base(volume)
        over_rdma = bool(volume.link) and self._store.card.links[volume.link].access.transport == "rdma"
        source: dict[str, Any] = {"base": volume.uuid} | ({"rdma": True} if over_rdma else {})
        if volume.encrypted:
            beneath, data, key_name = _encryption_names(volume)
            if not await self._own.bdev(beneath):
                has_aes = await self._own.call("nic_has_aes")
                require(has_aes, "Encryption needs AES instructions, which this processor lacks", errno.ENOTSUP)
                key = await self._keys.xts_key(volume)
                await self._unlock(volume, base, key)
                if not await self._own.bdev(data):
                    await self._own.call("nic_disk_create", name=data, offset_bytes=label.DATA_OFFSET, **source)
                await self._destroy_key(key_name)
                halves = {"key": key[: len(key) // 2].hex(), "key2": key[len(key) // 2 :].hex()}
                await self._own.call("accel_crypto_key_create", name=key_name, cipher="AES_XTS", **halves)
                await self._own.call("bdev_crypto_create", name=beneath, base_bdev_name=data, key_name=key_name)
            source = {"base": beneath}
        holders = base["driver_specific"].get("nvme", ())
        if volume.read_only or any(path["ns_data"].get("write_protected") for path in holders):
            source["read_only"] = True
        await self._own.call("nic_disk_create", name=volume.name, **source)

    async def _unlock(self, volume: Volume, base: dict[str, Any], key: bytes) -> None:
        block, blank = await self._read_label(base)
        if not block.startswith(label.MAGIC):
            require(blank, "The volume holds data that is not encrypted, and stays as it is", errno.ENOTEMPTY)
            advice = "The volume is not encrypted yet: if it holds nothing, add --init-encryption"
            require(volume.name in self.may_initialize, advice, errno.ENODATA)
            require(base["num_blocks"] * base["block_size"] > label.DATA_OFFSET, "It must be larger than 1 MiB")
            await self._transfer_label(base, label=base64.b64encode(label.make(key, base["block_size"])).decode())
            block, _ = await self._read_label(base)
        label.verify(block, key, base["block_size"])

    async def _read_label(self, base: dict[str, Any]) -> tuple[bytes, bool]:
        answer = await self._transfer_label(base)
        return base64.b64decode(answer["label"]), answer["blank"]

    async def _transfer_label(self, base: dict[str, Any], **params: str) -> Any:
        try:
            return await self._own.call("nic_label", name=base["uuid"], **params)
        except TargetError as error:
            raise GatewayError(errno.EAGAIN, f"No gateway serves the volume's first blocks: {error}") from None

    async def _destroy_key(self, name: str) -> None:
        with contextlib.suppress(TargetError):  # Its code for an unknown key is a general one.
            await self._own.call("accel_crypto_key_destroy", key_name=name)

    async def _dismantle(self, volume: Volume) -> None:
        place = volume.front_end, volume.device
        staying = (each for each in self._store.card.volumes.values() if each.phase != Phase.DETACHING)
        shared = any((each.front_end, each.device) == place for each in staying)
        if volume.front_end.is_snap:
            await self.snap.withdraw(volume, shared)
            if not volume.runs_in_snap:
                await self._relays.close(volume)
            elif volume.uuid and await self._snap_paths.app.bdev(volume.uuid):
                await _limit(self._snap_paths.app, volume.uuid, Limits())
        # The lowest block device goes first, since I/O may be waiting there for a path.
        cipher, data, key_name = _encryption_names(volume)
        if volume.encrypted:
            await self._own.remove("nic_disk_delete", name=data)
            await self._own.remove("bdev_crypto_delete", name=cipher)
        await self._own.remove("nic_disk_delete", name=volume.name)
        if volume.encrypted:
            await self._destroy_key(key_name)
        if volume.image:
            await self._images.close(volume)
        if not volume.front_end.is_snap:
            await self.virtual.withdraw(volume, shared)


def _encryption_names(volume: Volume) -> tuple[str, str, str]:
    return f"{volume.name}:xts", f"{volume.name}:data", f"{volume.name}:key"


async def _completed(app: Application, name: str) -> int:
    (counters,) = (await app.call("bdev_get_iostat", name=name))["bdevs"]
    return sum(counters[f"num_{kind}_ops"] for kind in ("read", "write", "unmap"))


async def _limit(app: Application, name: str, limits: Limits) -> None:
    wanted = msgspec.structs.asdict(limits)
    if (bdev := await app.bdev(name)) and bdev["assigned_rate_limits"] != wanted:
        await app.call("bdev_set_qos_limit", name=bdev["name"], **wanted)
