"""The rule for whether a gateway may serve a namespace."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from control.model.records import Namespace
from control.model.state import Change


class Moves:
    """When each namespace came to its ANA group, as far as this gateway can tell.

    Gateways learn of a move at different times, so the new group's owner must wait for the others to catch up.
    """

    def __init__(self, version: int) -> None:
        self._start = version
        self._versions: dict[str, int] = {}
        self.latest = version

    def note(self, change: Change, version: int, single_commit: bool) -> None:
        if not single_commit:
            # In the versions that we skipped, a namespace may have gone to a peer and come back.
            self.latest = version
        old = {record.uuid: record for record in change.drop if isinstance(record, Namespace)}
        for record in change.put:
            if not isinstance(record, Namespace):
                continue
            before = old.pop(record.uuid, None)
            if before is None and single_commit:
                self._versions[record.uuid] = 0
            elif before is None or (before.key, before.anagrpid) != (record.key, record.anagrpid):
                self._versions[record.uuid] = self.latest = version
        for uuid in old:
            self._versions.pop(uuid, None)

    def version_of(self, namespace: Namespace) -> int:
        return self._versions.get(namespace.uuid, self._start)


@dataclass(frozen=True)
class Assignment:
    """What the group lets this gateway serve."""

    # By subsystem, the ANA groups to serve.
    groups: Mapping[str, frozenset[int]] = field(default_factory=dict)
    # No other gateway still acts on a configuration older than this version.
    cleared: int = 0
    # Ceph clients whose image locks may be broken without asking.
    fenced: tuple[str, ...] = ()

    def allows(self, namespace: Namespace, moves: Moves) -> bool:
        owned = namespace.anagrpid in self.groups.get(namespace.subsystem_nqn, ())
        return owned and moves.version_of(namespace) <= self.cleared


@dataclass(frozen=True)
class Draining:
    """The images that may still have I/O which the assignment does not allow."""

    uuids: frozenset[str] = frozenset()
    # The subsystems and ANA groups in which they were last served.
    groups: frozenset[tuple[str, int]] = frozenset()
    # Whether the configuration has put one of them in another group since.
    regrouped: bool = False

    @classmethod
    def of(cls, last_served: Collection[Namespace], stored: Mapping[str, Namespace]) -> "Draining":
        """`stored` is by UUID."""
        pairs = [(old, stored.get(old.uuid.lower(), old)) for old in last_served]
        return cls(
            frozenset(old.uuid.lower() for old in last_served),
            frozenset((old.subsystem_nqn, old.anagrpid) for old in last_served),
            any(old.subsystem_nqn == new.subsystem_nqn and old.anagrpid != new.anagrpid for old, new in pairs),
        )
