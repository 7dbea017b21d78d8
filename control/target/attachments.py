"""A namespace's place in its subsystem, which is what hosts know as the disk. It can outlast the open image."""

import contextlib
import errno
from collections.abc import Callable
from dataclasses import dataclass, field

from control.model.errors import require
from control.model.records import Namespace
from control.target.context import Context
from control.target.jobs import Job
from control.target.rpc import TargetError

_PREDECESSOR_WAIT_SEC = 1


@dataclass
class Attachment:
    bdev_name: str
    group: int
    masked: bool
    hosts: set[str] = field(default_factory=set)


def _stand_in_name(namespace: Namespace) -> str:
    return f"stand_in_{namespace.uuid}"


class Attachments:
    def __init__(self, context: Context, job: Callable[[str], Job]) -> None:
        self._context, self._call, self._job = context, context.rpc.call, job
        # By UUID.
        self._attached: dict[str, Attachment] = {}
        self._stand_ins: set[str] = set()
        # By a record's key, the UUID that has its NSID.
        self._occupants: dict[str, str] = {}
        # By UUID, those that have anything here, as they were when they got it.
        self.records: dict[str, Namespace] = {}

    def bdev_of(self, uuid: str) -> str | None:
        return self._attached[uuid].bdev_name if uuid in self._attached else None

    async def reserve(self, uuid: str, namespace: Namespace) -> None:
        if (occupant := self._occupants.get(namespace.key, uuid)) != uuid:
            await self._context.jobs.wait([self._job(occupant)], _PREDECESSOR_WAIT_SEC)
        free = self._occupants.setdefault(namespace.key, uuid) == uuid
        require(free, f"The previous namespace {namespace.nsid} is still being removed", errno.EAGAIN)
        self.records.setdefault(uuid, namespace)

    async def show_image(self, uuid: str, namespace: Namespace) -> None:
        await self._show(uuid, namespace, namespace.bdev_name)
        await self._delete_stand_in(uuid)

    async def show_stand_in(self, uuid: str, namespace: Namespace, size: int) -> None:
        name = _stand_in_name(namespace)
        if uuid not in self._stand_ins:
            geometry = {"blocks": size // namespace.block_size, "block_size": namespace.block_size}
            await self._call("gateway_stand_in_create", name=name, read_only=namespace.read_only, **geometry)
            self._stand_ins.add(uuid)
        await self._show(uuid, namespace, name)

    async def _show(self, uuid: str, namespace: Namespace, bdev_name: str) -> None:
        nqn, nsid = namespace.subsystem_nqn, namespace.nsid
        if (attachment := self._attached.get(uuid)) is None:
            identity = {"nsid": nsid, "uuid": namespace.uuid, "nguid": namespace.uuid.replace("-", "")}
            access = {"anagrpid": namespace.anagrpid, "no_auto_visible": namespace.no_auto_visible}
            await self._call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": bdev_name, **identity, **access})
            self._attached[uuid] = Attachment(bdev_name, namespace.anagrpid, namespace.no_auto_visible)
        elif attachment.bdev_name != bdev_name:
            try:
                await self._call("gateway_replace_bdev", nqn=nqn, nsid=nsid, bdev_name=bdev_name)
            except TargetError:
                # It may be there or not, so the next try begins afresh.
                with contextlib.suppress(TargetError):
                    await self._call("nvmf_subsystem_remove_ns", nqn=nqn, nsid=nsid)
                del self._attached[uuid]
                raise
            attachment.bdev_name = bdev_name

    async def _delete_stand_in(self, uuid: str) -> None:
        if uuid in self._stand_ins:
            await self._call("gateway_stand_in_delete", name=_stand_in_name(self.records[uuid]))
            self._stand_ins.remove(uuid)

    async def remove(self, uuid: str) -> None:
        if record := self.records.get(uuid):
            if uuid in self._attached:
                await self._call("nvmf_subsystem_remove_ns", nqn=record.subsystem_nqn, nsid=record.nsid)
                del self._attached[uuid]
            await self._delete_stand_in(uuid)
            del self._occupants[record.key], self.records[uuid]

    async def set_access(self, uuid: str, namespace: Namespace) -> None:
        attachment, call = self._attached[uuid], self._call
        place = {"nqn": namespace.subsystem_nqn, "nsid": namespace.nsid}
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
