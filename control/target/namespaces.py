"""Namespaces in the target: an open image, then its place in a subsystem."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from control.model.records import ImageId, Namespace, Qos, SizeRefresh
from control.model.state import Change
from control.store.directory import ImageGone
from control.store.kmip import KeyServers
from control.target.attachments import Attachments
from control.target.clients import Client, Clients
from control.target.context import Context
from control.target.jobs import Job
from control.target.limits import SubsystemLimits, rates
from control.target.serving import Serving

_OPENS_AT_ONCE = 32
_SLOW_OPEN_SEC = 1


@dataclass
class LiveNamespace:
    record: Namespace
    image_id: ImageId
    client: Client
    auto_resize: bool
    refresh: SizeRefresh | None
    limits: dict[str, int] = field(default_factory=dict)
    broken: bool = False
    # The configuration has not been read since it was opened.
    unconfirmed: bool = True


def _identity(namespace: Namespace) -> tuple[object, ...]:
    """What cannot change without opening the image anew. Its name can."""
    return namespace.key, namespace.uuid, namespace.block_size, namespace.read_only, namespace.encryption


def _is_same(wanted: Namespace | None, present: Namespace) -> bool:
    return wanted is not None and _identity(wanted) == _identity(present)


def _is_migrating(namespace: Namespace) -> bool:
    """An image that was opened during its migration is opened again afterwards, to get the direct path back."""
    return namespace.procedure is not None and namespace.procedure.step == "copying"


class Namespaces:
    def __init__(self, context: Context, clients: Clients, serving: Serving, key_servers: KeyServers) -> None:
        self._context = context
        self._clients = clients
        self._serving = serving
        self._key_servers = key_servers
        self._open_slots = asyncio.Semaphore(_OPENS_AT_ONCE)
        self._memory_check = asyncio.Lock()
        self._attachments = Attachments(context, self.job)
        self._deleted: set[str] = set()
        # By UUID: the open images, and since when an open has been under way.
        self.live: dict[str, LiveNamespace] = {}
        self.opening: dict[str, float] = {}
        self.subsystem_limits = SubsystemLimits(context, serving, self.live.__contains__)

    def job(self, uuid: str) -> Job:
        return Job(self.apply, (uuid.lower(),))

    def note(self, change: Change) -> None:
        """A deleted namespace is closed, even if another with its UUID is added before its job runs."""
        deleted = self._context.state.deleted_by(change)
        for uuid in deleted & self.live.keys():
            self.live[uuid].broken = True
        self._deleted |= deleted & self._attachments.records.keys()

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
            disk = self._attachments.records.get(uuid)
            if live and (live.broken or not _is_same(wanted, live.record)):
                await self._close(uuid, live)
            elif not live and disk and (uuid in self._deleted or not _is_same(wanted, disk)):
                await self._remove_disk(uuid, disk)
            elif wanted and live and (wanted.suspended or _is_migrating(wanted) != _is_migrating(live.record)):
                await self._close(uuid, live, keep_disk=True)
            elif wanted and not live and not wanted.suspended:
                await self._open(uuid, wanted)
            elif live and live.unconfirmed:
                # A suspension that began before the image was watched does not wait for this gateway to close it.
                await self._context.store.fresh()
                live.unconfirmed = False
            elif wanted and live and not self._has_its_image(live, wanted):
                await self._check_image(live, wanted)
            else:
                break
        if wanted:
            self._context.subsystems[wanted.subsystem_nqn].members.add(self.job(uuid))
            if live:
                await self._set_size(live, wanted)
                await self._set_qos(live, wanted)
            await self._attach(uuid, wanted)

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

    async def _close(self, uuid: str, live: LiveNamespace, keep_disk: bool = False) -> None:
        record = live.record
        # Drained first: removing a namespace pauses its subsystem's admin queues until its I/O has ended.
        await self._serving.retract(uuid)
        if not keep_disk:
            await self._remove_disk(uuid, record)
        elif self._attachments.bdev_of(uuid) == record.bdev_name:
            (info,) = await self._context.rpc.call("bdev_rbd_get_images", name=record.bdev_name)
            await self._attachments.show_stand_in(uuid, record, info["size"])
        await self._context.rpc.call("bdev_rbd_delete", name=record.bdev_name)
        live.client.images -= 1
        del self.live[uuid]
        self.subsystem_limits.review(record.subsystem_nqn)

    async def _remove_disk(self, uuid: str, record: Namespace) -> None:
        await self._attachments.remove(uuid)
        self._deleted.discard(uuid)
        if subsystem := self._context.subsystems.get(record.subsystem_nqn):
            subsystem.members.discard(self.job(uuid))

    async def _attach(self, uuid: str, namespace: Namespace) -> None:
        await self._attachments.reserve(uuid, namespace)
        if namespace.procedure and namespace.suspended:
            await self._attachments.show_stand_in(uuid, namespace, namespace.procedure.size)
        elif self._attachments.bdev_of(uuid) != namespace.bdev_name:
            await self._serving.offer(namespace)
            await self._attachments.show_image(uuid, namespace)
        await self._attachments.set_access(uuid, namespace)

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
