"""One incarnation's decisions: what to serve, whom to fence and what to write to the roster. It does no I/O.

Its driver repeats: read an observation, `observe`, give the target the `assignment`, then try to store
what `propose` returns.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from control.ha import membership
from control.ha.layout import Layout
from control.ha.liveness import PULSE_BEATS, Liveness
from control.ha.postponed import Postponed
from control.model.differences import refreshed
from control.model.roster import Fence, Member, Observation, Report, Roster, Stuck
from control.model.serving import Assignment, Draining

_BEATS_BEFORE_HELPING = 8
_BEATS_BEFORE_OVERDUE = 60
# Long enough for a peer of the first release to look at the roster.
_BEATS_SHOWING_PULSE = 2
# Linux closes a connection on which a command is stuck, and opens another 10 s later.
_HOST_RETURN_SEC = 15
# Bounds the size of a request to the target.
_FENCED_ADDRESSES_PASSED = 256


class Fenced(Exception):
    """The group has ended this incarnation."""


@dataclass(frozen=True)
class Local:
    """What this gateway knows by itself."""

    version: int = 0
    # The version of the latest change of a namespace's group.
    moved: int = 0
    # By subsystem, the ANA groups in use.
    groups: Mapping[str, Collection[int]] = field(default_factory=dict)
    report: Report = field(default_factory=Report)
    # The namespaces here that wait for Ceph, and those whose change of group has been called off.
    stuck: Collection[Stuck] = ()
    regrouping: Collection[Stuck] = ()


class Decider:
    def __init__(self, name: str, incarnation: str) -> None:
        self.name = name
        self._incarnation = incarnation
        self._liveness = Liveness(incarnation)
        self.roster = Roster()
        self._local = Local()
        self._layout = Layout(name)
        self._assignment = Assignment()
        self._waited: dict[Hashable, int] = {}
        # By name, the peers that we are waiting for.
        self._waiting_for: dict[str, Hashable] = {}
        # By subsystem and ANA group: what we own and should not, and of that what we keep since it cannot drain.
        self._leaving: set[tuple[str, int]] = set()
        self._kept: Postponed[tuple[str, int]] = Postponed()
        # Since when some of those have had a host that is connected to the heir and not to us.
        self._deserted: dict[tuple[str, int], float] = {}
        # Something that cannot drain is of no use to its hosts here, so only a fence will free it.
        self._must_resign = False
        # The driver's results: incarnations that refuse connections, those that it has blocklisted, and the
        # roster's `fences_done` as it was before the target's clients last fetched the newest OSD map.
        self.refused: set[str] = set()
        self.blocklisted: set[str] = set()
        self.mapped = 0
        # A monitor has answered since the last proposal.
        self.monitor_answered = False

    @property
    def me(self) -> Member:
        return self.roster.members[self.name]

    def peers(self) -> list[Member]:
        return [member for member in self.roster.live() if member.name != self.name]

    def observe(self, observation: Observation, local: Local, now: float) -> None:
        member = observation.roster.members.get(self.name)
        if member is None or member.incarnation != self._incarnation:
            raise Fenced
        changed = observation.roster.generation != self.roster.generation or local.groups != self._local.groups
        self.roster, self._local = observation.roster, local
        if changed:
            self._layout.follow(self.roster, local.groups)
            self._waiting_for = self._find_waits()
            self._leaving = {(nqn, group) for nqn, group, owner, _ in self._layout.moves() if owner == self.name}
        self._call_off_stuck_moves(now)
        self._liveness.observe(observation, now)
        waits = {*self._waiting_for.values(), *(fence.incarnation for fence in self._pending())}
        if self._leaving or self._is_asked_to_settle():
            waits.add(self._next_pulse())
        self._waited = self._liveness.waited(waits)
        self.refused &= {peer.incarnation for peer in self.late_peers()}
        self.blocklisted &= {fence.incarnation for fence in self._pending()}

    def _is_asked_to_settle(self) -> bool:
        return any(peer.needs > self.me.settled for peer in self.peers())

    def _next_pulse(self) -> Hashable:
        return self._incarnation, self.me.pulse

    def _call_off_stuck_moves(self, now: float) -> None:
        stuck: dict[tuple[str, int], list[Stuck]] = {}
        for each in self._local.stuck:
            stuck.setdefault((each.nqn, each.group), []).append(each)
        # A group has no heir once its subsystem is deleted, or while upstream's gateways serve.
        keepable = {key for key in self._leaving if self._layout.heir(*key)}
        self._kept.keep_only(keepable)
        for key in keepable:
            self._kept.follow(key, stuck.get(key, ()), now)
        held = self._leaving & stuck.keys()
        self._deserted = {key: self._deserted.get(key, now) for key in held if self._lacks_hosts(*key)}
        self._must_resign = any(self._cannot_serve(*key) for key in held) or any(
            now - since > _HOST_RETURN_SEC for since in self._deserted.values()
        )

    def _cannot_serve(self, nqn: str, group: int) -> bool:
        """Whereas another gateway can."""
        heir = self._layout.heir(nqn, group)
        if heir is None:
            return self.roster.upstream is not None
        return nqn not in self.me.report.paths and nqn in self.roster.members[heir].report.paths

    def _lacks_hosts(self, nqn: str, group: int) -> bool:
        """Whereas the heir has them."""
        heir = self._layout.heir(nqn, group)
        if heir is None:
            return False
        ours, theirs = self.me.report, self.roster.members[heir].report
        if self.roster.has_first_release():
            return nqn in ours.awaited and ours.host_counts.get(nqn) == 0 < theirs.host_counts.get(nqn, 0)
        return ours.gap(nqn, group).lasting and not theirs.gap(nqn, group).missing

    def _pending(self) -> list[Fence]:
        return [fence for fence in self.roster.fences if not fence.done]

    def _find_waits(self) -> dict[str, Hashable]:
        """What we wait for from each peer. The value changes whenever the peer makes progress or shows life."""
        to_hand_over: dict[str | None, set[tuple[str, int]]] = {}
        for nqn, group, owner, heir in self._layout.moves():
            if heir == self.name:
                to_hand_over.setdefault(owner, set()).add((nqn, group))
        return {
            peer.name: (peer.incarnation, peer.pulse, peer.settled, frozenset(to_hand_over.get(peer.name, ())))
            for peer in self.peers()
            if peer.name in to_hand_over or peer.settled < self.me.needs
        }

    def late_peers(self) -> list[Member]:
        return [peer for peer in self.peers() if self._liveness.is_late(peer.incarnation)]

    def to_blocklist(self) -> list[Fence]:
        """The fences to carry out. Each attempt costs an OSD map, so a peer's is ours only if it does not finish."""
        live = [member.name for member in self.roster.live()]
        return [
            fence
            for fence in self._pending()
            if fence.incarnation not in self.blocklisted
            and (
                fence.claimant == self.name
                or (fence.claimant not in live and live[0] == self.name)
                or self._waited[fence.incarnation] >= _BEATS_BEFORE_HELPING
            )
        ]

    def next_deadline(self) -> float | None:
        ends = [self._liveness.lease_end(f.incarnation) for f in self._pending() if f.incarnation in self.blocklisted]
        return min(ends, default=None)

    def wanted_version(self) -> int:
        """The configuration version that the driver should catch up with."""
        return max(max(member.needs, member.settled) for member in self.roster.live())

    def assignment(self) -> Assignment:
        fences_seen = self.mapped >= self.roster.fences_done
        owned, served = self._layout.owned, self._assignment.groups

        def staying(nqn: str) -> frozenset[int] | None:
            return frozenset(g for g in owned[nqn] if (nqn, g) not in self._leaving or (nqn, g) in self._kept) or None

        groups = refreshed(owned, {nqn for nqn, _ in self._leaving}, staying)
        if not fences_seen:
            # Until our clients have the last fence's OSD map, we keep what we serve and start nothing new.
            groups = {nqn: kept for nqn, ours in groups.items() if (kept := ours & served.get(nqn, frozenset()))}
        peers = self.peers()
        # A peer that is settled at a version newer than ours may have seen a namespace move on again.
        cleared = (
            fences_seen
            and not self.roster.fencing()
            and self.me.needs == self._local.moved
            and all(self.me.needs <= peer.settled <= self._local.version for peer in peers)
        )
        fenced = [address for fence in self.roster.fences if fence.done for address in fence.clients]
        self._assignment = Assignment(
            groups, self.me.needs if cleared else self._assignment.cleared, tuple(fenced[-_FENCED_ADDRESSES_PASSED:])
        )
        return self._assignment

    def propose(self, draining: Draining, now: float) -> Roster | None:
        """`draining` is by the latest assignment."""
        roster = self._with_own_news(self._with_ownership(draining), draining)
        for fence in self._pending():
            expired = fence.dead or now >= self._liveness.lease_end(fence.incarnation)
            if expired and fence.incarnation in self.blocklisted:
                roster = membership.finish_fence(roster, fence.incarnation)
        # A claim ends its target for good, and nobody can take over until a monitor has blocklisted that.
        if self.monitor_answered:
            for member in self.to_retire():
                roster = membership.retire(roster, member.name, self.name)
        self.monitor_answered = False
        return None if roster is self.roster else roster

    def to_retire(self) -> list[Member]:
        """Whom we would claim if a monitor answered."""
        failed = [peer for peer in self.peers() if self.failure_of(peer)]
        return failed or ([self.me] if self._must_resign else [])

    def failure_of(self, peer: Member) -> str:
        """Why it is to be fenced. Empty if it is not."""
        overdue = peer.name in self._waiting_for and self._waited[self._waiting_for[peer.name]] >= _BEATS_BEFORE_OVERDUE
        # Opening thousands of images can delay its beats, and while it serves nothing no host waits for it.
        excused = peer.report.starting and not any(peer.name in each.values() for each in self.roster.owners.values())
        if peer.incarnation in self.refused:
            return "its heartbeat is late, and its listener refuses connections"
        if self._liveness.is_silent(peer.incarnation, excused):
            return "its heartbeat has stopped"
        return "its control plane keeps its peers waiting, and shows no life" if overdue else ""

    def _with_own_news(self, roster: Roster, draining: Draining) -> Roster:
        me, local = self.me, self._local
        # An image that drains within its group need not hold this up: we own that group until it has drained.
        settles = self._is_asked_to_settle() and not draining.regrouped
        since_pulse = self._waited.get(self._next_pulse(), 0)
        pulses = since_pulse >= PULSE_BEATS
        showing_pulse = me.pulse and me.settled < 0 and since_pulse < _BEATS_SHOWING_PULSE
        settled = local.version if settles and not showing_pulse else me.settled
        if pulses and settled == me.settled and self.roster.has_first_release():
            # The first release knows no pulse, but takes any change of this for progress. It must be no version: a
            # peer that is still at an earlier one would serve what that gave it, although we never withdrew that.
            settled = min(settled, 0) - 1
        news = {
            "settled": settled,
            "needs": local.moved,
            "report": local.report,
            "stuck": tuple(sorted(self._kept.causes().union(local.regrouping))),
            "pulse": me.pulse + 1 if pulses else me.pulse,
        }
        return roster if replace(me, **news) == me else membership.update(roster, self.name, **news)

    def _with_ownership(self, draining: Draining) -> Roster:
        """Hands over what we have drained, and takes what is ours and has no owner."""
        changed: dict[str, dict[int, str]] = {}
        may_take = not self.roster.fencing()
        for nqn, group, owner, heir in self._layout.moves():
            gives = owner == self.name and (nqn, group) not in draining.groups and (nqn, group) not in self._kept
            if gives or (owner is None and heir == self.name and may_take):
                groups = changed.setdefault(nqn, dict(self.roster.owners.get(nqn, {})))
                if heir:
                    groups[group] = heir
                else:
                    del groups[group]
        if not changed:
            return self.roster
        return replace(self.roster, owners=refreshed(self.roster.owners, changed, lambda nqn: changed[nqn] or None))

    def is_in_place(self) -> bool:
        """Whether we serve exactly what we should, with nothing left to tell or to hand over, but what is stuck."""
        called_off = {(each.nqn, each.group, member.name) for member in self.roster.live() for each in member.stuck}
        moving = any(
            self.name in (owner, heir) and not (heir and (nqn, group, owner) in called_off)
            for nqn, group, owner, heir in self._layout.moves()
        )
        return (
            not moving
            and self._layout.owned == self._assignment.groups
            and self._assignment.cleared >= self._local.moved
            and self.me.report == self._local.report
        )
