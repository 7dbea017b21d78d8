"""The agent: takes requests, records them, and keeps SPDK in line with the record."""

import asyncio
import collections
import contextlib
import errno
import itertools
import pathlib
import secrets
import time
import uuid
from dataclasses import dataclass

from msgspec.structs import replace

from control.model import names
from control.model.config import Config
from control.model.errors import GatewayError, require
from control.model.records import ImageSpec
from control.nic import directory
from control.nic.front_ends import MAX_NAMESPACES
from control.nic.keys import Keys
from control.nic.paths import LINK_PREFIX, Paths
from control.nic.records import SERIAL_BYTES, Access, Link, Path, Phase, Volume
from control.nic.spdk import Application, OwnApplication
from control.nic.store import Store
from control.nic.volumes import Volumes
from control.target.jobs import Job, Jobs

_TICK_SEC = 1
_ATTACH_SEC = 30
_DETACH_SEC = 10
# How long a failure may be put down to a change that is still reaching the gateways.
_PATIENCE_SEC = {errno.EAGAIN: _ATTACH_SEC, errno.ENODEV: 2}


@dataclass(frozen=True)
class Remote:
    discovery: Path
    nqn: str
    access: Access


@dataclass(frozen=True)
class Request:
    """The volume's link, and any place on the front end that is left open, are for the agent to choose."""

    volume: Volume
    remote: Remote | None
    init_encryption: bool


class Agent:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.store = Store(pathlib.Path(config.nic.state_dir))
        self.host_nqn = config.nic.host_nqn or self.store.card.host_nqn
        names.check_nqn("[nic] host_nqn", self.host_nqn, strict=True)
        self._keys = Keys(config)
        self._wake = asyncio.Event()
        self.directory = directory.Directory(self.store, self.host_nqn, self._wake.set)
        apps = OwnApplication(config), Application("SNAP", pathlib.Path(config.nic.snap_socket))
        own, snap = (Paths(app, self.store, self.directory, self._keys, self.host_nqn, self._retry) for app in apps)
        self.initiators = [own, snap] if config.nic.snap_socket else [own]
        self.own = own.app
        self.volumes = Volumes(config, self.store, self._keys, own, snap, self.host_nqn)
        self.metrics_failure = ""
        self._jobs = Jobs()
        self._requests: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        for volume in list(self.store.card.volumes.values()):
            if volume.phase == Phase.ATTACHING:  # Nobody was told that it had succeeded.
                self.store.update(volume.name, phase=Phase.DETACHING)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for paths in self.initiators:
                tasks.create_task(paths.app.follow(self._apply_all))
            while True:
                self._wake.clear()
                self._jobs.start(Job(self._refresh_directory, ()))
                self._jobs.start(Job(self.volumes.ceph.follow_renames, ()))
                for paths in self.initiators:
                    if paths.app.running:
                        self._jobs.start(Job(self._refresh, (paths,)))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), _TICK_SEC)

    def failure(self, name: str) -> GatewayError | None:
        return self._jobs.failures.get(self._job(name))

    def busy(self, name: str) -> bool:
        return self._job(name) in self._jobs.running

    async def attach(self, request: Request) -> Volume:
        name = request.volume.name
        async with self._requests[name]:
            if known := self.store.card.volumes.get(name):
                await self._check_repeat(known, request)
                self.store.update(name, limits=request.volume.limits)
                await self._apply(name)
                return self.store.card.volumes[name]
            await self._record(request)
            try:
                if request.init_encryption:
                    self.volumes.may_initialize.add(name)
                await self._apply(name)
                return self.store.update(name, phase=Phase.ATTACHED)
            except GatewayError:
                await self._remove(name)
                raise
            finally:
                self.volumes.may_initialize.discard(name)

    async def detach(self, name: str, force: bool) -> str:
        """Returns a warning if the volume has not gone yet."""
        async with self._requests[name]:
            require(name in self.store.card.volumes, f"There is no volume {name!r}", errno.ENOENT)
            if not force:
                await self._check_unused(self.store.card.volumes[name])
            return await self._remove(name)

    async def _check_unused(self, volume: Volume) -> None:
        advice = "unmount it first, or add --force, which fails its I/O"
        try:
            async with asyncio.timeout(_DETACH_SEC):
                in_use = volume.phase == Phase.ATTACHED and await self.volumes.is_in_use(volume)
        except TimeoutError:
            raise GatewayError(errno.EBUSY, f"SPDK does not say whether {volume.name} is in use: {advice}") from None
        except GatewayError:
            return  # There is no disk.
        require(not in_use, f"The host is doing I/O on volume {volume.name}: {advice}", errno.EBUSY)

    def _job(self, name: str) -> Job:
        return Job(self.volumes.apply, (name,))

    def _apply_all(self) -> None:
        self._wake.set()
        for name in self.store.card.volumes:
            self._jobs.start(self._job(name))

    def _retry(self) -> None:
        for name in filter(self.failure, self.store.card.volumes):
            self._jobs.start(self._job(name))

    async def _refresh_directory(self) -> None:
        self.directory.refresh()

    async def _refresh(self, paths: Paths) -> None:
        await paths.refresh()
        if paths.app is self.own and any(volume.image for volume in self.store.card.volumes.values()):
            for image in await self.own.call("bdev_rbd_get_images", faulty=True):
                self._jobs.start(self._job(image["name"].partition(":")[0]))

    async def _apply(self, name: str) -> None:
        self._wake.set()
        started = time.monotonic()
        while True:
            left_sec = started + _ATTACH_SEC - time.monotonic()
            done = await self._jobs.wait([self._jobs.start(self._job(name))], max(left_sec, 1))
            require(done, f"No answer from Ceph or the gateways in {_ATTACH_SEC} s", errno.ETIMEDOUT)
            if not (failure := self.failure(name)):
                return
            if time.monotonic() - started > _PATIENCE_SEC.get(failure.code, 0):
                raise failure
            await asyncio.sleep(0.1)

    async def _remove(self, name: str) -> str:
        self.store.update(name, phase=Phase.DETACHING)
        await self._jobs.wait([self._jobs.start(self._job(name))], _DETACH_SEC)
        self.directory.refresh()
        for paths in self.initiators:
            with contextlib.suppress(GatewayError):
                await paths.wait_removed(_DETACH_SEC)
        if name not in self.store.card.volumes:
            return ""
        return f"{self.failure(name) or 'It is waiting for I/O'}. The agent will finish the removal."

    async def _check_repeat(self, known: Volume, request: Request) -> None:
        wanted, link = request.volume, self.store.card.links.get(known.link)
        require(known.phase != Phase.DETACHING, f"Volume {known.name} is still being detached", errno.EBUSY)
        wanted = replace(wanted, uuid=wanted.wanted_uuid, device=wanted.device or known.device)
        fields = ("front_end", "uuid" if wanted.uuid else "nsid", "key_file", "kmip_key", "read_only", "device")
        differing = [field for field in fields if getattr(known, field) != getattr(wanted, field)]
        if not await self._same_image(known, wanted):
            differing.append("image")
        if link and (remote := request.remote):
            differing += [field for field in ("nqn", "access") if getattr(link, field) != getattr(remote, field)]
            if not differing and remote.discovery != link.discovery and not link.paths & await self._look_up(remote):
                differing.append("gateway group")
        require(not differing, f"Volume {known.name} exists with another {', '.join(differing)}", errno.EEXIST)

    async def _same_image(self, known: Volume, wanted: Volume) -> bool:
        if not (known.image_id and wanted.image):
            return known.image == wanted.image
        named = await self.volumes.ceph.named(wanted.image)
        return named is not None and named.id == known.image_id

    async def _bind(self, volume: Volume, spec: ImageSpec) -> Volume:
        if (image := await self.volumes.ceph.named(spec)) is None:
            raise GatewayError(errno.ENOENT, f"There is no image {spec}")
        advice = "so it has no exclusive lock: convert it with `rbd migration`"
        require(not image.id.format_1, f"Image {spec} has format 1, {advice}", errno.EOPNOTSUPP)
        return replace(volume, image_id=image.id)

    def _image_uuid(self, volume: Volume) -> str:
        """By name, so that it is the same at every attach, unless a volume whose image had that name still has it."""
        by_name = uuid.uuid5(uuid.NAMESPACE_URL, f"rbd:{volume.image}")
        if volume.image_id and any(other.uuid == str(by_name) for other in self.store.card.volumes.values()):
            return str(uuid.uuid5(by_name, volume.image_id.id))
        return str(by_name)

    async def _look_up(self, remote: Remote) -> frozenset[Path]:
        return await directory.look_up(remote.discovery, self.host_nqn, remote.nqn, remote.access)

    async def _record(self, request: Request) -> None:
        """Checks all that it can first. Nothing is awaited between choosing a place and storing the volume there."""
        volume, remote, link = request.volume, request.remote, None
        if volume.encrypted:
            await self._keys.xts_key(volume)
        if remote:
            self._keys.transport_keys(remote.access)
        paths = await self._look_up(remote) if remote else frozenset()
        if volume.image:
            volume = await self._bind(volume, volume.image)
        volume = await self._place(volume)
        if remote:
            link = self._link(remote, paths)
            volume = replace(volume, link=link.name)
        else:
            volume = replace(volume, uuid=self._image_uuid(volume))
        for other in self.store.card.volumes.values():
            same_image = other.image_id == volume.image_id if other.image_id else other.image == volume.image
            same = same_image and (other.link, other.nsid) == (volume.link, volume.nsid) and not volume.wanted_uuid
            require(not same, f"It is attached already, as volume {other.name}", errno.EEXIST)
        self.store.add(volume, link)

    def _link(self, remote: Remote, paths: frozenset[Path]) -> Link:
        """An existing link if it has this NQN and a gateway in common (two groups may use one NQN), else a new one."""
        addresses = {path.address for path in paths}
        for link in self.store.card.links.values():
            if link.nqn == remote.nqn and any(path.address in addresses for path in link.paths):
                require(link.access == remote.access, f"All volumes of {link.nqn} must use the same transport and keys")
                return replace(link, paths=link.paths | paths)
        return Link(LINK_PREFIX + secrets.token_hex(4), remote.nqn, remote.discovery, remote.access, paths)

    async def _place(self, volume: Volume) -> Volume:
        kind, device = volume.front_end, volume.device
        taken_nsids: set[int] = set()
        if kind.is_snap:
            require(self.config.nic.snap_socket, f"{kind} needs [nic] snap_socket in the agent's configuration")
            functions = await self.volumes.snap.functions(kind)
            taken_nsids.update(await self.volumes.snap.namespaces() or ())
            ours = {each.device for each in self.store.card.volumes.values()}
            free = [address for address, each in functions.items() if not each.get("ctrl_id") and address not in ours]
            require(device or free, f"SNAP has no free function for {kind}", errno.ENOSPC)
            device = device or free[0]
            require(device in functions, f"SNAP has no {kind} function {device!r}: {', '.join(functions)}", errno.ENXIO)
            require(device in free or device in ours, f"Function {device} has another's controller", errno.EADDRINUSE)
        volume = replace(volume, device=device or volume.name)
        others = list(self.store.card.volumes.values())
        sharers = [each for each in others if each.device == volume.device]
        for other in sharers:
            shareable = kind.is_nvme and other.front_end == kind and other.phase != Phase.DETACHING
            require(shareable, f"{volume.device} is in use by volume {other.name}", errno.EADDRINUSE)
        if not kind.is_snap and not sharers:
            self.volumes.virtual.check_vacant(volume)
        if not kind.is_nvme:
            # A host has nothing else to tell virtio disks apart by.
            twin = next(
                (each.name for each in others if not each.front_end.is_nvme and each.serial == volume.serial), ""
            )
            why = f"A serial number is a name's first {SERIAL_BYTES} characters, and volume {twin} has the same"
            require(not twin, why, errno.EEXIST)
            return volume
        require(len(sharers) < MAX_NAMESPACES, f"{volume.device} has {MAX_NAMESPACES} volumes already", errno.E2BIG)
        taken_nsids.update(each.disk_nsid for each in (others if kind.is_snap else sharers) if each.front_end == kind)
        return replace(volume, disk_nsid=next(nsid for nsid in itertools.count(1) if nsid not in taken_nsids))
