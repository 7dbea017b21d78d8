"""Which load balancing group a namespace belongs in. Pure functions."""

from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from control.model.records import Namespace
from control.model.roster import Member, Roster
from control.model.state import Change, Scope, State


def _takers(roster: Roster, scope: Scope, location: str) -> list[int]:
    """The groups that may get a namespace: narrowed by each preference that leaves any."""
    members: list[Member] = [m for m in roster.members.values() if m.group_id <= scope.subsystem.max_namespaces]
    for preferred in (
        [m for m in members if m.incarnation and m.willing],
        [m for m in members if m.report.location == location],
        [m for m in members if scope.nqn in m.report.paths],
    ):
        members = [member for member in members if member in preferred] or members
    return sorted(member.group_id for member in members) or [1]


def _totals(state: State) -> Counter[int]:
    totals: Counter[int] = Counter()
    for scope in state.subsystems():
        totals.update(scope.group_sizes)
    return totals


def choose_group(state: State, roster: Roster, scope: Scope, location: str) -> int:
    takers, totals = _takers(roster, scope, location), _totals(state)
    return min(takers, key=lambda group: (scope.group_sizes.get(group, 0), totals[group]))


def rebalance(state: State, roster: Roster, gone: Collection[str], pinned: Collection[str], most: int) -> Change:
    """Evens out counts in each subsystem, then overall. A group whose gateway is only away for now is left alone."""
    present = {m.group_id: m for m in roster.members.values() if m.name not in gone}
    totals = _totals(state)
    moved: list[Namespace] = []
    for scope in state.subsystems():
        sizes = Counter(scope.group_sizes)
        takers_at: dict[str, list[int]] = {}
        for namespace in scope.all(Namespace):
            if len(moved) >= most:
                return Change(put=tuple(moved))
            if namespace.uuid.lower() in pinned:
                continue
            if namespace.location not in takers_at:
                takers_at[namespace.location] = [g for g in _takers(roster, scope, namespace.location) if g in present]
            if not (takers := takers_at[namespace.location]):
                continue
            source, best = namespace.anagrpid, min(takers, key=lambda group: (sizes[group], totals[group]))
            if source in takers:
                move = (sizes[source] - sizes[best], totals[source] - totals[best]) >= (1, 2)
            else:
                move = source not in present or (
                    present[source].report.location != namespace.location == present[best].report.location
                )
            if move:
                moved.append(replace(namespace, anagrpid=best))
                for counts in (sizes, totals):
                    counts[source] -= 1
                    counts[best] += 1
    return Change(put=tuple(moved))
