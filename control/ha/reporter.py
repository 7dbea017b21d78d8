"""What this gateway tells its group about itself."""

import contextlib
import time

from control.ha.decider import Local
from control.ha.gaps import Gaps
from control.ha.placement import has_hosts
from control.model.differences import differing, refreshed
from control.model.roster import Member, Path, Problem, Report, Roster
from control.model.state import State
from control.store.census import Census
from control.store.configuration import Store
from control.store.monitor import Registration
from control.target import network
from control.target.running import RunningTarget

SURVEY_SEC = 0.25
_SLOWEST_SURVEY_SEC = 5
_MOST_PROBLEMS = 50
# A target is back within seconds, which is too soon for anybody to see that it had gone.
_RESTART_SHOWN_SEC = 15


def _all_counted(live: list[Member], nqn: str) -> bool:
    return all(nqn in member.report.host_counts for member in live if nqn in member.report.paths)


class Reporter:
    def __init__(self, name: str, store: Store, census: Census, target: RunningTarget) -> None:
        self._name = name
        self._store = store
        self._census = census
        self._target = target
        self.starting = True
        self.stopping = False
        self.registration: Registration | None = None
        self._interfaces = network.scan()
        self._paths: dict[str, tuple[Path, ...]] = {}
        self._gaps = Gaps(name)
        self._next_survey = 0.0
        self._awaited: set[str] = set()
        self._host_counts: dict[str, int] = {}
        self._groups: dict[str, set[int]] = {}
        self._groups_source: tuple[State, list[int]] = State(), []
        self._restart: Problem | None = None
        self._restart_shown_until = 0.0

    def note_restart(self, failure: str) -> None:
        reason = f"{failure}. A new one runs, and the hosts of all its subsystems have to connect again"
        self._restart = Problem("restart", self._name, reason, int(time.time()))
        self._restart_shown_until = time.monotonic() + _RESTART_SHOWN_SEC

    def scan_links(self) -> None:
        with contextlib.suppress(OSError):  # Out of descriptors: the last scan stands.
            self._interfaces = network.scan()

    async def survey_hosts(self, roster: Roster) -> bool:
        """Compares our hosts with the peers', if that is due. True if there may be news to report.

        A gateway that begins to listen says that it awaits the subsystem. Each peer lists its hosts anew and then
        reports their number, so a comparison that follows all those reports misses no host.
        """
        asked = self._awaited.union(*(member.report.awaited for member in roster.live()))
        began, compared = time.monotonic(), self._compared(roster)
        urgent = compared or not asked <= self._host_counts.keys()
        if began < self._next_survey and not urgent:
            return False
        before = self._news()
        own = await self._target.connected_hosts()
        census = await self._census.exchange(roster, roster.members[self._name].incarnation, own)
        self._gaps.update(self._store.state, roster, census, time.monotonic())
        # While thousands of hosts connect, surveys take no more than a third of the time, ours or the OSD's.
        self._next_survey = began + min(max(SURVEY_SEC, 3 * (time.monotonic() - began)), _SLOWEST_SURVEY_SEC)
        self._host_counts = {nqn: len(own.get(nqn, ())) for nqn in asked}
        self._awaited -= compared
        # The first release lists no hosts. All of ours timing out is then the only sign that a link has failed.
        lost = self._target.take_recently_lost() - own.keys()
        if roster.has_first_release():
            self._awaited |= lost
        return self._news() != before

    def _news(self) -> object:
        return self._gaps.by_subsystem, self._gaps.problems, self._host_counts, set(self._awaited)

    def _compared(self, roster: Roster) -> set[str]:
        """The awaited subsystems for which the next survey settles the matter."""
        live, me = roster.live(), roster.members[self._name]
        answered = {nqn for nqn in self._awaited.intersection(me.report.awaited) if _all_counted(live, nqn)}
        if roster.has_first_release():
            return {nqn for nqn in answered if has_hosts(me, live, nqn, assumed=False)}
        return answered

    def is_counting(self, roster: Roster) -> bool:
        """Whether the group has yet to count the hosts of a subsystem that we have begun to listen for."""
        live = roster.live()
        return bool(self._compared(roster)) or not all(_all_counted(live, nqn) for nqn in self._awaited)

    def local(self, roster: Roster) -> Local:
        state = self._store.state
        return Local(state.version, self._target.latest_move(), self._groups_of(state, roster), self._report(roster))

    def _groups_of(self, state: State, roster: Roster) -> dict[str, set[int]]:
        homes = [member.group_id for member in roster.live()]
        before, earlier_homes = self._groups_source
        changed = differing(before.scopes, state.scopes)
        if homes != earlier_homes:
            changed |= state.scopes.keys()

        def in_use(nqn: str) -> set[int] | None:
            scope = state.scope(nqn)
            if not scope.exists:
                return None
            return {group for group in (*scope.group_sizes, *homes) if group <= scope.subsystem.max_namespaces}

        self._groups, self._groups_source = refreshed(self._groups, changed, in_use), (state, homes)
        return self._groups

    def _report(self, roster: Roster) -> Report:
        self._follow_paths(self._target.paths(self._interfaces), roster)
        unable: dict[str, set[int]] = {}
        for namespace, _ in self._target.broken_namespaces():
            unable.setdefault(namespace.subsystem_nqn, set()).add(namespace.anagrpid)
        for nqn in self._target.closed_subsystems():
            unable[nqn] = self._groups.get(nqn, set())
        problems = self._target.problems()
        if (hidden := len(problems) - _MOST_PROBLEMS) > 0:
            problems[_MOST_PROBLEMS:] = [Problem("gateway", self._name, f"{hidden} more problems: ask that gateway")]
        problems += (*self._target.symptoms(), *self._gaps.problems, *self._lone_hosts(roster))
        if self._restart and time.monotonic() < self._restart_shown_until:
            problems.append(self._restart)
        return Report(
            paths=self._paths,
            unable={nqn: tuple(sorted(groups)) for nqn, groups in unable.items()},
            gaps={nqn: gaps for nqn, gaps in self._gaps.by_subsystem.items() if nqn in self._paths},
            awaited=tuple(sorted(self._awaited)),
            host_counts=self._host_counts,
            addresses=self._target.addresses(),
            problems=tuple(problems),
            location=self.registration.location if self.registration else "",
            retiring=self.stopping or bool(self.registration and not self.registration.enabled),
            starting=self.starting,
        )

    def _lone_hosts(self, roster: Roster) -> list[Problem]:
        # The first release lists no hosts, so a path to it would not be counted.
        return [] if roster.has_first_release() else self._gaps.lone_hosts

    def _follow_paths(self, paths: dict[str, tuple[Path, ...]], roster: Roster) -> None:
        peers = [member for member in roster.live() if member.name != self._name]
        awaited = {nqn for nqn in self._awaited if nqn in paths}
        if paths is not self._paths:
            awaited |= paths.keys() - self._paths.keys()
        self._awaited = {nqn for nqn in awaited if any(nqn in peer.report.paths for peer in peers)}
        self._paths = paths
