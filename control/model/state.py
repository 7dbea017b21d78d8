"""An immutable snapshot of a group's configuration. A change copies only the tables that it touches."""

import errno
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar, cast

from control.model.errors import GatewayError
from control.model.names import ANY
from control.model.records import (
    Host,
    ImageSpec,
    Listener,
    Namespace,
    NamespaceHost,
    Qos,
    Record,
    SizeRefresh,
    Socket,
    Subsystem,
)

R = TypeVar("R", bound=Record)
Table = dict[tuple[object, ...], Record]


@dataclass(frozen=True)
class Change:
    """Records to drop, then records to store."""

    put: tuple[Record, ...] = ()
    drop: tuple[Record, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.put or self.drop)


@dataclass(frozen=True)
class Scope:
    """All records that carry one subsystem's NQN. What it has cached outlasts the changes to other subsystems."""

    nqn: str
    tables: Mapping[type[Record], Table] = field(default_factory=dict)

    def get(self, kind: type[R], *parts: object) -> R | None:
        return cast(R | None, self.tables.get(kind, {}).get(parts))

    def all(self, kind: type[R]) -> list[R]:
        return cast(list[R], list(self.tables.get(kind, {}).values()))

    def count(self, kind: type[Record]) -> int:
        return len(self.tables.get(kind, ()))

    def records(self) -> tuple[Record, ...]:
        return tuple(record for table in self.tables.values() for record in table.values())

    @cached_property
    def exists(self) -> bool:
        return self.get(Subsystem) is not None

    @cached_property
    def subsystem(self) -> Subsystem:
        if (record := self.get(Subsystem)) is None:
            raise GatewayError(errno.ENOENT, f"There is no subsystem {self.nqn!r}")
        return record

    @property
    def allows_any_host(self) -> bool:
        return self.get(Host, ANY) is not None

    @cached_property
    def named_hosts(self) -> tuple[Host, ...]:
        return tuple(host for host in self.all(Host) if host.host_nqn != ANY)

    def allows_host(self, host_nqn: str) -> bool:
        return self.allows_any_host or self.get(Host, host_nqn) is not None

    def namespace(self, nsid: int) -> Namespace:
        if (record := self.get(Namespace, nsid)) is None:
            raise GatewayError(errno.ENODEV, f"Subsystem {self.nqn} has no namespace {nsid}")
        return record

    def namespace_records(self, nsid: int) -> tuple[Record, ...]:
        found: list[Record | None] = [self.get(Namespace, nsid), self.get(Qos, nsid), self.get(SizeRefresh, nsid)]
        found += [self.get(NamespaceHost, nsid, host_nqn) for host_nqn in self.namespace_hosts.get(nsid, ())]
        return tuple(record for record in found if record is not None)

    @cached_property
    def namespace_hosts(self) -> Mapping[int, list[str]]:
        hosts: dict[int, list[str]] = {}
        for record in self.all(NamespaceHost):
            hosts.setdefault(record.nsid, []).append(record.host_nqn)
        return hosts

    @cached_property
    def group_sizes(self) -> Mapping[int, int]:
        """How many namespaces each ANA group has."""
        sizes: dict[int, int] = {}
        for namespace in self.all(Namespace):
            sizes[namespace.anagrpid] = sizes.get(namespace.anagrpid, 0) + 1
        return sizes

    @cached_property
    def group_viewers(self) -> Mapping[int, frozenset[str] | None]:
        """For each ANA group that has namespaces, the hosts that can see any of them, or None if all can."""
        listed: dict[int, set[str]] = {}
        for namespace in self.all(Namespace):
            listed.setdefault(namespace.anagrpid, set()).update(self.namespace_hosts.get(namespace.nsid, ()))
        unmasked = {namespace.anagrpid for namespace in self.all(Namespace) if not namespace.no_auto_visible}
        return {group: None if group in unmasked else frozenset(hosts) for group, hosts in listed.items()}

    @cached_property
    def listening(self) -> Mapping[tuple[str, Socket], bool]:
        """By host name and socket, whether a stored listener has TLS."""
        return {(listener.host_name, listener.socket): listener.secure for listener in self.all(Listener)}

    @cached_property
    def by_image_name(self) -> Mapping[ImageSpec, list[Namespace]]:
        found: dict[ImageSpec, list[Namespace]] = {}
        for namespace in self.all(Namespace):
            found.setdefault(namespace.image, []).append(namespace)
        return found


@dataclass(frozen=True)
class State:
    version: int = 0
    scopes: Mapping[str, Scope] = field(default_factory=dict)
    by_uuid: Mapping[str, Namespace] = field(default_factory=dict)
    # Stored keys that could not be read, with the reason. They are never rewritten.
    unreadable: Mapping[str, str] = field(default_factory=dict)

    def scope(self, nqn: str) -> Scope:
        return self.scopes.get(nqn) or Scope(nqn)

    def existing(self, nqn: str) -> Scope:
        if not nqn:
            raise GatewayError(errno.EINVAL, "The subsystem NQN is missing")
        return self.scope(self.scope(nqn).subsystem.subsystem_nqn)

    def subsystems(self) -> list[Scope]:
        return [scope for scope in self.scopes.values() if scope.exists]

    def selected(self, nqn: str) -> list[Scope]:
        """One subsystem, or all for an empty NQN or `*`."""
        return self.subsystems() if nqn in ("", ANY) else [self.existing(nqn)]

    def all(self, kind: type[R]) -> Iterator[R]:
        for scope in self.subsystems():
            yield from scope.all(kind)

    def naming(self, image: ImageSpec) -> list[Namespace]:
        """The namespaces whose records have this image name."""
        return [namespace for scope in self.subsystems() for namespace in scope.by_image_name.get(image, ())]

    def deleted_by(self, change: Change) -> set[str]:
        """The UUIDs of the namespaces that went in the change which led to this state."""
        dropped = {record.uuid.lower() for record in change.drop if isinstance(record, Namespace)}
        return {uuid for uuid in dropped if uuid not in self.by_uuid}

    def changed(self, change: Change) -> "State":
        scopes = dict(self.scopes)
        by_uuid = dict(self.by_uuid)
        copies: dict[tuple[str, type[Record]], Table] = {}
        steps: Iterable[tuple[Record, bool]] = [(r, False) for r in change.drop] + [(r, True) for r in change.put]
        for record, keep in steps:
            place = (record.subsystem_nqn, type(record))
            if place not in copies:
                copies[place] = dict(self.scope(record.subsystem_nqn).tables.get(type(record), {}))
            old = copies[place].get(record.parts)
            if isinstance(old, Namespace) and by_uuid.get(old.uuid.lower()) is old:
                del by_uuid[old.uuid.lower()]
            if not keep:
                copies[place].pop(record.parts, None)
                continue
            copies[place][record.parts] = record
            if isinstance(record, Namespace):
                by_uuid.setdefault(record.uuid.lower(), record)
        for (nqn, kind), table in copies.items():
            tables = {**(scopes[nqn].tables if nqn in scopes else {}), kind: table}
            scopes[nqn] = Scope(nqn, tables)
            if not any(tables.values()):
                del scopes[nqn]
        return State(self.version, scopes, by_uuid, self.unreadable)
