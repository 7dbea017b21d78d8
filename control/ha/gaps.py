"""The hosts that are connected to a gateway's peers and not to it, and what they cannot reach. It does no I/O."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from control.model.roster import ANY_GROUP, Gap, Hosts, Problem, Roster
from control.model.state import Scope, State

# An owner gives a host this long to connect its paths one by one.
ARRIVAL_SEC = 8
# And this long after it has lost one, since it may be going down. A Linux host that crashes misses its keep-alives on
# all gateways within 2.5 s.
LOSS_SEC = 3
# A host that leaves is expected back for as long as it had done without us, up to the time of a slow reboot.
LONGEST_ABSENCE_SEC = 600
# A shorter gap may only mean that one gateway has listed its hosts later than another.
_NOTICE_SEC = 1
# These bound the size of a report, and how often it changes while many hosts connect.
_MOST_COUNTED = 16
_MOST_NAMED = 10


class _Missing(NamedTuple):
    noticed_at: float
    lasting_at: float
    since: float


def seeing(scope: Scope, group: int, hosts: Set[str]) -> Set[str]:
    """Those of `hosts` that can see a namespace of the ANA group."""
    viewers = scope.group_viewers.get(group, frozenset())
    return hosts if viewers is None else hosts & viewers


def _cut_off(scope: Scope, roster: Roster, owner: str, hosts: Set[str]) -> set[str]:
    """Those of `hosts`, which have no path to `owner`, that need one."""
    owned = (group for group, name in roster.owners.get(scope.nqn, {}).items() if name == owner)
    return set().union(*(seeing(scope, group, hosts) for group in owned))


def _missing(own: Hosts, others: Iterable[Hosts]) -> Iterator[tuple[str, set[str]]]:
    found: dict[str, set[str]] = {}
    # Gateways with the same hosts share one list.
    for hosts in {id(each): each for each in others if each is not own}.values():
        for nqn, connected in hosts.items():
            found.setdefault(nqn, set()).update(connected - own.get(nqn, frozenset()))
    return ((nqn, hosts) for nqn, hosts in found.items() if hosts)


def _describe(owner: str, cut_off: Mapping[str, Collection[str]]) -> list[Problem]:
    problems: list[Problem] = []
    for nqn in sorted(cut_off):
        for host in sorted(cut_off[nqn])[: _MOST_NAMED - len(problems)]:
            reason = f"Host {host} has no path to gateway {owner}, which serves namespaces of {nqn}: connect it there"
            problems.append(Problem("path", f"{nqn}/{host}", reason))
    if sum(map(len, cut_off.values())) > len(problems):
        problems.append(Problem("path", owner, f"More hosts have no path to gateway {owner}"))
    return problems


def path_problems(state: State, roster: Roster, census: Mapping[str, Hosts]) -> Iterator[Problem]:
    """The hosts that have no path to the owner of one of their namespaces at this instant."""
    for owner, own in sorted(census.items()):
        missing = _missing(own, census.values())
        yield from _describe(owner, {nqn: _cut_off(state.scope(nqn), roster, owner, hosts) for nqn, hosts in missing})


class Gaps:
    """One gateway's, as they develop."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._census: Mapping[str, Hosts] = {}
        # Both by subsystem, then host. One that is away is connected nowhere, and has the time at which we forget it.
        self._missing: dict[str, dict[str, _Missing]] = {}
        self._away: dict[str, dict[str, float]] = {}
        self._judged: object = None
        self._next_deadline = math.inf
        self.by_subsystem: dict[str, dict[int, Gap]] = {}
        self.problems: list[Problem] = []
        # The hosts that have one path only, and could have another here.
        self.lone_hosts: list[Problem] = []

    def update(self, state: State, roster: Roster, census: Mapping[str, Hosts], now: float) -> None:
        listening = roster.members[self._name].report.paths.keys()
        situation = state.version, roster.owners, listening
        if census != self._census:
            self._follow(census, now)
        elif situation == self._judged and now < self._next_deadline:
            return
        self._judged = situation
        self._judge(state, roster, now)
        self.lone_hosts = list(itertools.islice(self._find_lone_hosts(state, listening, now), _MOST_NAMED))

    def _find_lone_hosts(self, state: State, listening: Set[str], now: float) -> Iterator[Problem]:
        for nqn in sorted(self._missing.keys() & listening):
            scope = state.scope(nqn)
            lasting = {host for host, entry in self._missing[nqn].items() if now >= entry.lasting_at}
            for host in sorted(set().union(*(seeing(scope, group, lasting) for group in scope.group_viewers))):
                gateways = [name for name, hosts in self._census.items() if host in hosts.get(nqn, ())]
                if len(gateways) == 1:
                    reason = f"Host {host} has one path only, to gateway {gateways[0]}: connect it to the others"
                    yield Problem("one-path", f"{nqn}/{host}", reason)

    def _follow(self, census: Mapping[str, Hosts], now: float) -> None:
        before, own = self._census.get(self._name, {}), census.get(self._name, {})
        earlier, self._missing, self._census = self._missing, {}, census
        for nqn, hosts in _missing(own, census.values()):
            known, had = earlier.get(nqn, {}), before.get(nqn, frozenset())
            lost, arrived = (_Missing(now + _NOTICE_SEC, now + grace, now) for grace in (LOSS_SEC, ARRIVAL_SEC))
            self._missing[nqn] = {host: known.get(host, lost if host in had else arrived) for host in hosts}
        for nqn, entries in earlier.items():
            away = self._away.setdefault(nqn, {})
            for host in entries.keys() - self._missing.get(nqn, {}).keys():
                away[host] = max(away.get(host, now), now + min(now - entries[host].since, LONGEST_ABSENCE_SEC))

    def _judge(self, state: State, roster: Roster, now: float) -> None:
        own = self._census.get(self._name, {})
        self._away = {
            nqn: kept
            for nqn, hosts in self._away.items()
            if (kept := {host: until for host, until in hosts.items() if now < until and host not in own.get(nqn, ())})
        }
        self.by_subsystem = {nqn: self._by_group(state.scope(nqn), now) for nqn in self._missing.keys() | self._away}
        cut_off = {}
        for nqn, entries in self._missing.items():
            noticed = {host for host, entry in entries.items() if now >= entry.noticed_at}
            cut_off[nqn] = _cut_off(state.scope(nqn), roster, self._name, noticed)
        self.problems = _describe(self._name, cut_off)
        deadlines = {until for hosts in self._away.values() for until in hosts.values()}
        for entry in {entry for entries in self._missing.values() for entry in entries.values()}:
            deadlines |= {entry.noticed_at, entry.lasting_at}
        self._next_deadline = min((deadline for deadline in deadlines if deadline > now), default=math.inf)

    def _by_group(self, scope: Scope, now: float) -> dict[int, Gap]:
        entries = self._missing.get(scope.nqn, {})
        lasting = {host for host, entry in entries.items() if now >= entry.lasting_at}
        kinds = entries.keys(), lasting, self._away.get(scope.nqn, {}).keys()
        gaps = {ANY_GROUP: _gap(*kinds)}
        for group in scope.group_viewers:
            if (gap := _gap(*(seeing(scope, group, hosts) for hosts in kinds))) != gaps[ANY_GROUP]:
                gaps[group] = gap
        return gaps


def _gap(missing: Set[str], lasting: Set[str], away: Set[str]) -> Gap:
    return Gap(min(len(missing), _MOST_COUNTED), bool(lasting), bool(away))
