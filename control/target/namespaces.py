"""Namespaces in the target: an open image, then its place in a subsystem."""

import asyncio
import contextlib
import errno
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from control.model.errors import require
from control.model.records import ImageId, Namespace, Qos, SizeRefresh
from control.model.state import Change
from control.store.directory import ImageGone
from control.store.kmip import KeyServers
from control.target.clients import Client, Clients
from control.target.context import Context
from control.target.jobs import Job
from control.target.limits import SubsystemLimits, rates
from control.target.serving import Serving

_OPENS_AT_ONCE = 32
_SLOW_OPEN_SEC = 1


@dataclass
class _Attachment:
    group: int
    masked: bool
    hosts: set[str] = field(default_factory=set)


@dataclass
class LiveNamespace:
    record: Namespace
    image_id: ImageId
    client: Client
    auto_resize: bool
    refresh: SizeRefresh | None
    limits: dict[str, int] = field(default_factory=dict)
    attachment: _Attachment | None = None
    broken: bool = False


def _identity(namespace: Namespace) -> tuple[object, ...]:
    """What cannot change without opening the image anew. Its name can."""
    return namespace.key, namespace.uuid, namespace.block_size, namespace.read_only, namespace.encryption


class Namespaces:
    def __init__(self, context: Context, clients: Clients, serving: Serving, key_servers: KeyServers) -> None:
        self._context = context
        self._clients = clients
        self._serving = serving
        self._key_servers = key_servers
        self._open_slots = asyncio.Semaphore(_OPENS_AT_ONCE)
        self._memory_check = asyncio.Lock()
        self._occupants: dict[str, str] = {}
        # By UUID: the open images, and since when an open has been under way.
        self.live: dict[str, LiveNamespace] = {}
        self.opening: dict[str, float] = {}
        self.subsystem_limits = SubsystemLimits(context, serving, self.live.__contains__)

    def job(self, uuid: str) -> Job:
        return Job(self.apply, (uuid.lower(),))

    def note(self, change: Change) -> None:
        """A deleted namespace is closed, even if another with its UUID is added before its job runs."""
        for uuid in self._context.state.deleted_by(change) & self.live.keys():
            self.live[uuid].broken = True

    async def reopen_broken(self) -> None:
        for info in await self._context.rpc.call("bdev_rbd_get_images", faulty=True):
            if live := self.live.get(uuid := info["name"].removeprefix("bdev_").lower()):
                live.broken = True
                self._context.jobs.start(self.job(uuid))

    def _wanted(self, uuid: str) -> Namespace | None:
        namespace = self._context.state.by_uuid.get(uuid)
        return namespace if namespace and self._context.usable(namespace.subsystem_nqn) else None

    async def apply(self, uuid: str) -> None:
        while True:
            wanted, live = self._wanted(uuid), self.live.get(uuid)
            if live and (live.broken or not wanted or _identity(wanted) != _identity(live.record)):
                await self._close(uuid, live)
            elif wanted and not live:
                await self._open(uuid, wanted)
            elif wanted and live and not self._has_its_image(live, wanted):
                await self._check_image(live, wanted)
            else:
                break
        if wanted and live:
            self._context.subsystems[wanted.subsystem_nqn].members.add(self.job(uuid))
            await self._set_size(live, wanted)
            await self._set_qos(live, wanted)
            await self._set_access(live.attachment or await self._attach(uuid, live, wanted), wanted)

    def _has_its_image(self, live: LiveNamespace, namespace: Namespace) -> bool:
        image = self._context.bindings.known(namespace)
        return image is not None and image.id == live.image_id

    async def _check_image(self, live: LiveNamespace, namespace: Namespace) -> None:
        """After a rename this finds the same image, and hosts notice nothing."""
        try:
            if (await self._context.bindings.image_of(namespace)).id != live.image_id:
                live.broken = True
        except ImageGone:
            live.broken = True

    @contextlib.asynccontextmanager
    async def _open_slot(self, uuid: str) -> AsyncIterator[None]:
        """Paces a restart's opens. A slow one stops counting, so it never holds up the rest."""
        await self._open_slots.acquire()
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as slot:
            slot.callback(self._open_slots.release)
            timer = loop.call_later(_SLOW_OPEN_SEC, slot.close)
            self.opening[uuid] = loop.time()
            try:
                yield
            finally:
                timer.cancel()
                del self.opening[uuid]

    async def _open(self, uuid: str, namespace: Namespace) -> None:
        scope = self._context.state.scope(namespace.subsystem_nqn)
        async with self._open_slot(uuid):
            image = await self._context.bindings.image_of(namespace)
            passphrases = await self._key_servers.passphrases(scope, namespace)
            if any(entry.format == "luks2" for entry in namespace.encryption):
                # One at a time, since each may hold a thread until its turn.
                async with self._memory_check:
                    images = self._context.images
                    await images.threads(images.require_memory_for_key, image, namespace)
            client = await self._clients.acquire(namespace.anagrpid)
            try:
                await self._context.rpc.call(
                    "bdev_rbd_create",
                    name=namespace.bdev_name,
                    uuid=namespace.uuid,
                    cluster_name=client.name,
                    **image.target_parameters(),
                    block_size=namespace.block_size,
                    read_only=namespace.read_only,
                    auto_resize=not namespace.disable_auto_resize,
                    direct=self._context.config.spdk.direct_path,
                    encryption=[
                        {"format": entry.format, "passphrase": passphrase}
                        for entry, passphrase in zip(namespace.encryption, passphrases, strict=True)
                    ],
                )
            except Exception:
                client.images -= 1
                raise
        self._context.images_opened += 1
        refresh = scope.get(SizeRefresh, namespace.nsid)
        live = self.live[uuid] = LiveNamespace(namespace, image.id, client, not namespace.disable_auto_resize, refresh)
        if image.id.format_1:
            # It was opened by name, so it counts as the wrong one unless it is seen to have that name still.
            live.broken = True
            live.broken = await self._context.bindings.image_of(namespace) != image

    async def _close(self, uuid: str, live: LiveNamespace) -> None:
        record = live.record
        # Drained first: removing a namespace pauses its subsystem's admin queues until its I/O has ended.
        await self._serving.retract(uuid)
        if live.attachment:
            await self._context.rpc.call("nvmf_subsystem_remove_ns", nqn=record.subsystem_nqn, nsid=record.nsid)
            live.attachment = None
        if self._occupants.get(record.key) == uuid:
            del self._occupants[record.key]
        if subsystem := self._context.subsystems.get(record.subsystem_nqn):
            subsystem.members.discard(self.job(uuid))
        await self._context.rpc.call("bdev_rbd_delete", name=record.bdev_name)
        live.client.images -= 1
        del self.live[uuid]
        self.subsystem_limits.review(record.subsystem_nqn)

    async def _attach(self, uuid: str, live: LiveNamespace, namespace: Namespace) -> _Attachment:
        if (occupant := self._occupants.get(namespace.key, uuid)) != uuid:
            await self._context.jobs.wait([self.job(occupant)], _SLOW_OPEN_SEC)
        free = self._occupants.setdefault(namespace.key, uuid) == uuid
        require(free, f"The previous namespace {namespace.nsid} is still being removed", errno.EAGAIN)
        await self._serving.offer(namespace)
        await self._context.rpc.call(
            "nvmf_subsystem_add_ns",
            nqn=namespace.subsystem_nqn,
            namespace={
                "nsid": namespace.nsid,
                "bdev_name": namespace.bdev_name,
                "uuid": namespace.uuid,
                "anagrpid": namespace.anagrpid,
                "no_auto_visible": namespace.no_auto_visible,
            },
        )
        live.attachment = _Attachment(namespace.anagrpid, namespace.no_auto_visible)
        return live.attachment

    async def _set_size(self, live: LiveNamespace, namespace: Namespace) -> None:
        refresh = self._context.state.scope(namespace.subsystem_nqn).get(SizeRefresh, namespace.nsid)
        auto_resize = not namespace.disable_auto_resize
        if (refresh, auto_resize) != (live.refresh, live.auto_resize):
            grow = auto_resize or refresh != live.refresh
            await self._context.rpc.call(
                "bdev_rbd_refresh", name=namespace.bdev_name, auto_resize=auto_resize, grow=grow
            )
            live.refresh, live.auto_resize = refresh, auto_resize

    async def _set_qos(self, live: LiveNamespace, namespace: Namespace) -> None:
        self.subsystem_limits.review(namespace.subsystem_nqn)
        limits = rates(self._context.state.scope(namespace.subsystem_nqn).get(Qos, namespace.nsid))
        if limits != live.limits:
            burst_us = self._context.config.spdk.qos_timeslice_in_usecs
            await self._context.rpc.call("bdev_rbd_set_limits", name=namespace.bdev_name, burst_us=burst_us, **limits)
            live.limits = limits

    async def _set_access(self, attachment: _Attachment, namespace: Namespace) -> None:
        call, place = self._context.rpc.call, {"nqn": namespace.subsystem_nqn, "nsid": namespace.nsid}
        if attachment.group != namespace.anagrpid:
            await call("gateway_set_ana_group", anagrpid=namespace.anagrpid, **place)
            attachment.group = namespace.anagrpid
        if attachment.masked != namespace.no_auto_visible:
            await call("nvmf_subsystem_set_ns_visibility", auto_visible=not namespace.no_auto_visible, **place)
            attachment.masked, attachment.hosts = namespace.no_auto_visible, set()
        listed = self._context.state.scope(namespace.subsystem_nqn).namespace_hosts.get(namespace.nsid, ())
        wanted = set(listed if attachment.masked else ())
        for host in attachment.hosts - wanted:
            await call("nvmf_ns_remove_host", host=host, **place)
            attachment.hosts.remove(host)
        for host in wanted - attachment.hosts:
            await call("nvmf_ns_add_host", host=host, **place)
            attachment.hosts.add(host)
