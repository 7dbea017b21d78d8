"""Calls off a namespace's change of ANA group when its image cannot drain here. It does no I/O.

No gateway serves the namespace until the change is undone, and its peers' other changes of group wait too.
"""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from control.ha.postponed import Postponed
from control.model.records import Namespace
from control.model.roster import Stuck
from control.model.state import Change

_DRAIN_SEC = 1

# By UUID: the group that a namespace must be in still, and the one to put it in.
Corrections = dict[str, tuple[int, int]]


class Regrouping:
    def __init__(self) -> None:
        self._postponed: Postponed[str] = Postponed()
        # By UUID: the group that a namespace has been put back in, and the one that it was on its way to.
        self._undone: dict[str, tuple[int, int]] = {}
        self._draining_since: dict[str, float] = {}

    def causes(self) -> set[Stuck]:
        return self._postponed.causes()

    def follow(
        self, stored: Mapping[str, Namespace], stuck: Collection[Stuck], draining: Collection[str], now: float
    ) -> tuple[Corrections, Corrections]:
        """Returns the changes to undo and those to make again. `stored` is by UUID, and `draining` has UUIDs."""
        undo: Corrections = {}
        redo: Corrections = {}
        by_uuid = {each.uuid: each for each in stuck}
        self._draining_since = {uuid: self._draining_since.get(uuid, now) for uuid in draining}
        for uuid, each in by_uuid.items():
            # Not at once: one that moves between two groups of ours is served again without having drained.
            if now - self._draining_since.get(uuid, now) < _DRAIN_SEC:
                continue
            namespace = stored.get(uuid)
            if namespace and namespace.subsystem_nqn == each.nqn and namespace.anagrpid != each.group:
                undo[uuid] = namespace.anagrpid, each.group
        for uuid, (origin, goal) in list(self._undone.items()):
            self._postponed.follow(uuid, [by_uuid[uuid]] if uuid in by_uuid else [], now)
            group = stored[uuid].anagrpid if uuid in stored else None
            if group == origin:
                if uuid not in self._postponed:
                    redo[uuid] = origin, goal
            elif group != goal or not (uuid in draining or uuid in self._postponed):
                del self._undone[uuid]
        self._postponed.keep_only(self._undone)
        return undo, redo

    def note_undone(self, undo: Corrections, committed: Change) -> None:
        """Only what we have put back ourselves is moved again: anybody else's change stands."""
        for namespace in committed.put:
            assert isinstance(namespace, Namespace)
            goal, origin = undo[namespace.uuid.lower()]
            self._undone[namespace.uuid.lower()] = origin, goal

    def forget(self, uuid: str) -> None:
        """The change of group is not to be made again."""
        self._undone.pop(uuid, None)


def correct(stored: Mapping[str, Namespace], corrections: Corrections) -> Change:
    """Skips a namespace that somebody has moved meanwhile."""
    return Change(
        put=tuple(
            replace(stored[uuid], anagrpid=new)
            for uuid, (old, new) in corrections.items()
            if uuid in stored and stored[uuid].anagrpid == old
        )
    )
