"""What this gateway tells its group about itself."""

import asyncio
import contextlib
import time

from control.ha.decider import Local
from control.ha.placement import has_hosts
from control.model.roster import Path, Problem, Report, Roster
from control.model.state import State
from control.store.configuration import Store
from control.store.monitor import Registration
from control.target import network
from control.target.running import RunningTarget

# A Linux host tries to reconnect every 10 s.
_HOSTS_RETURN_SEC = 12
_MOST_PROBLEMS = 50


class Reporter:
    def __init__(self, name: str, store: Store, target: RunningTarget) -> None:
        self._name = name
        self._store = store
        self._target = target
        self.starting = True
        self.stopping = False
        self.registration: Registration | None = None
        self._interfaces = network.scan()
        self._paths: dict[str, tuple[Path, ...]] = {}
        # Until when we let a peer keep each subsystem because it has more of the hosts.
        self._awaited: dict[str, float] = {}
        self._host_counts: dict[str, int] = {}
        self._groups: dict[str, set[int]] = {}
        self._groups_source: tuple[int, list[int]] | None = None

    def scan_links(self) -> None:
        with contextlib.suppress(OSError):  # Out of descriptors: the last scan stands.
            self._interfaces = network.scan()

    async def count_hosts(self, roster: Roster) -> bool:
        """True if a count changed."""
        for nqn in self._target.take_recently_lost():
            # All of them timing out is the only sign of a host-side link that fails silently.
            if not await self._target.count_hosts(nqn):
                self._awaited[nqn] = float("inf")
        asked = list({nqn for member in roster.live() for nqn in member.report.awaited}.union(self._awaited))
        counts = dict(zip(asked, await asyncio.gather(*map(self._target.count_hosts, asked)), strict=True))
        changed, self._host_counts = counts != self._host_counts, counts
        return changed

    def is_counting(self, roster: Roster) -> bool:
        """Whether the group has yet to count the hosts of a subsystem that we have begun to listen for."""
        live = roster.live()
        me = roster.members[self._name]
        return any(has_hosts(me, live, nqn, assumed=True) for nqn in self._awaited)

    def local(self, roster: Roster) -> Local:
        state = self._store.state
        return Local(state.version, self._target.latest_move(), self._groups_of(state, roster), self._report(roster))

    def _groups_of(self, state: State, roster: Roster) -> dict[str, set[int]]:
        homes = [member.group_id for member in roster.live()]
        if self._groups_source != (state.version, homes):
            self._groups_source = state.version, homes
            self._groups = {
                scope.nqn: {group for group in (*scope.group_sizes, *homes) if group <= scope.subsystem.max_namespaces}
                for scope in state.subsystems()
            }
        return self._groups

    def _report(self, roster: Roster) -> Report:
        self._follow_paths(self._target.paths(self._interfaces), roster)
        unable: dict[str, set[int]] = {}
        for namespace, _ in self._target.broken_namespaces():
            unable.setdefault(namespace.subsystem_nqn, set()).add(namespace.anagrpid)
        problems = self._target.problems()
        if (hidden := len(problems) - _MOST_PROBLEMS) > 0:
            problems[_MOST_PROBLEMS:] = [Problem("gateway", self._name, f"{hidden} more problems: ask that gateway")]
        return Report(
            paths=self._paths,
            unable={nqn: tuple(sorted(groups)) for nqn, groups in unable.items()},
            awaited=tuple(sorted(self._awaited)),
            host_counts=self._host_counts,
            addresses=self._target.addresses(),
            problems=tuple(problems),
            location=self.registration.location if self.registration else "",
            retiring=self.stopping or bool(self.registration and not self.registration.enabled),
            starting=self.starting,
        )

    def _follow_paths(self, paths: dict[str, tuple[Path, ...]], roster: Roster) -> None:
        now, live, me = time.monotonic(), roster.live(), roster.members[self._name]
        self._awaited |= dict.fromkeys(paths.keys() - self._paths.keys(), now + _HOSTS_RETURN_SEC)
        self._paths = paths
        self._awaited = {
            nqn: until
            for nqn, until in self._awaited.items()
            if nqn in paths and now < until and not has_hosts(me, live, nqn, assumed=False)
        }
