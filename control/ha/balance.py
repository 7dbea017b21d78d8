"""Which load balancing group a namespace belongs in. Pure functions."""

from collections import Counter
from collections.abc import Callable, Collection

from msgspec.structs import replace

from control.model.records import Namespace
from control.model.roster import ANY_GROUP, Member, Roster
from control.model.state import Change, Scope, State


def _narrow(members: list[Member], *preferences: Callable[[Member], object]) -> list[Member]:
    """By each preference that leaves any."""
    for preference in preferences:
        members = list(filter(preference, members)) or members
    return members


def _takers(roster: Roster, scope: Scope, location: str) -> list[Member]:
    """The gateways whose groups may get a namespace, as far as that does not depend on its hosts."""
    members = [m for m in roster.members.values() if m.group_id <= scope.subsystem.max_namespaces]
    owners = roster.owners.get(scope.nqn, {})
    return _narrow(
        sorted(members, key=lambda m: m.group_id),
        lambda m: m.incarnation and m.willing,
        lambda m: m.report.location == location,
        lambda m: scope.nqn in m.report.paths,
        lambda m: m.group_id not in m.report.unable.get(scope.nqn, ()) or owners.get(m.group_id) == m.name,
    )


def _can_follow(taker: Member, nqn: str, source: int) -> bool:
    """Whether it has the hosts of a namespace from `source`, and those of its own group, so that it serves that."""
    return taker.report.has_all_hosts(nqn, source) and taker.report.has_all_hosts(nqn, taker.group_id)


def _totals(state: State) -> Counter[int]:
    totals: dict[int, int] = {}
    for scope in state.subsystems():
        for group, size in scope.group_sizes.items():
            totals[group] = totals.get(group, 0) + size
    return Counter(totals)


def choose_group(state: State, roster: Roster, scope: Scope, location: str) -> int:
    """If no gateway has all of the hosts, any group will do: its owner is whichever suits them best."""
    members = _narrow(_takers(roster, scope, location), lambda m: m.report.has_all_hosts(scope.nqn, ANY_GROUP))
    takers, totals = [member.group_id for member in members] or [1], _totals(state)
    return min(takers, key=lambda group: (scope.group_sizes.get(group, 0), totals[group]))


def rebalance(state: State, roster: Roster, gone: Collection[str], pinned: Collection[str], most: int) -> Change:
    """Evens out counts in each subsystem, then overall. A group whose gateway is only away for now is left alone."""
    present = {m.group_id: m for m in roster.members.values() if m.name not in gone}
    totals = _totals(state)
    moved: list[Namespace] = []
    for scope in state.subsystems():
        sizes = Counter(scope.group_sizes)
        takers_for: dict[tuple[str, int], list[int]] = {}
        for namespace in scope.all(Namespace):
            if len(moved) >= most:
                return Change(put=tuple(moved))
            if namespace.pinned or namespace.uuid.lower() in pinned:
                continue
            location, source = namespace.location, namespace.anagrpid
            if (location, source) not in takers_for:
                members = [m for m in _takers(roster, scope, location) if m.group_id in present]
                takers_for[location, source] = [m.group_id for m in members if _can_follow(m, scope.nqn, source)]
            if not (takers := takers_for[location, source]):
                continue
            best = min(takers, key=lambda group: (sizes[group], totals[group]))
            if source in takers:
                move = (sizes[source] - sizes[best], totals[source] - totals[best]) >= (1, 2)
            else:
                move = source not in present or (
                    present[source].report.location != location == present[best].report.location
                )
            if move:
                moved.append(replace(namespace, anagrpid=best))
                for counts in (sizes, totals):
                    counts[source] -= 1
                    counts[best] += 1
    return Change(put=tuple(moved))
