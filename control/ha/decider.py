"""One incarnation's decisions: what to serve, whom to fence and what to write to the roster. It does no I/O.

Its driver repeats: read a sight, `observe`, apply `grant` to the gates, then try to store `propose`.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from control.ha import membership
from control.ha.liveness import Liveness
from control.ha.placement import Placement, place
from control.model.roster import Fence, Member, Report, Roster, Sight
from control.model.serving import Grant

_BEATS_BEFORE_HELPING = 8
_BEATS_BEFORE_OVERDUE = 60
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


class Decider:
    def __init__(self, name: str, incarnation: str) -> None:
        self.name = name
        self._incarnation = incarnation
        self._liveness = Liveness(incarnation)
        self.roster = Roster()
        self._local = Local()
        self._placement: Placement = {}
        self._grant = Grant()
        self._waited: dict[Hashable, int] = {}
        self._debts: dict[str, Hashable] = {}
        # The driver's results: incarnations that refuse connections, those that it has blocklisted, and the
        # roster's `fences_done` as it was before the target's clients last fetched the newest OSD map.
        self.refused: set[str] = set()
        self.blocklisted: set[str] = set()
        self.mapped = 0

    @property
    def me(self) -> Member:
        return self.roster.members[self.name]

    def peers(self) -> list[Member]:
        return [member for member in self.roster.live() if member.name != self.name]

    def observe(self, sight: Sight, local: Local, now: float) -> None:
        member = sight.roster.members.get(self.name)
        if member is None or member.incarnation != self._incarnation:
            raise Fenced
        changed = sight.roster.generation != self.roster.generation or local.groups != self._local.groups
        self.roster, self._local = sight.roster, local
        if changed:
            self._placement = place(self.roster, local.groups)
            self._debts = self._find_debts()
        self._liveness.observe(sight, now)
        self._waited = self._liveness.waited({*self._debts.values(), *(f.incarnation for f in self._pending())})
        self.refused &= {peer.incarnation for peer in self.late_peers()}
        self.blocklisted &= {fence.incarnation for fence in self._pending()}

    def _pending(self) -> list[Fence]:
        return [fence for fence in self.roster.fences if not fence.done]

    def _find_debts(self) -> dict[str, Hashable]:
        """What we wait for from each peer. The value changes whenever the peer makes progress."""
        owed: dict[str, set[tuple[str, int]]] = {}
        for nqn, groups in self._placement.items():
            for group, heir in groups.items():
                if heir == self.name:
                    owed.setdefault(self.roster.owners.get(nqn, {}).get(group, ""), set()).add((nqn, group))
        return {
            peer.name: (peer.incarnation, peer.settled, frozenset(owed.get(peer.name, ())))
            for peer in self.peers()
            if peer.name in owed or peer.settled < self.me.needs
        }

    def late_peers(self) -> list[Member]:
        return [peer for peer in self.peers() if self._liveness.is_late(peer.incarnation)]

    def to_blocklist(self) -> list[Fence]:
        """Our own claims at once; another's only if it does not finish, since each attempt costs an OSD map."""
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

    def grant(self) -> Grant:
        fences_seen = self.mapped >= self.roster.fences_done
        groups = {}
        for nqn, owners in self.roster.owners.items():
            heirs = self._placement.get(nqn, {})
            kept = frozenset(group for group, owner in owners.items() if owner == self.name == heirs.get(group))
            if kept := kept if fences_seen else kept & self._grant.groups.get(nqn, frozenset()):
                groups[nqn] = kept
        peers = self.peers()
        # A peer that is settled at a version newer than ours may have seen a namespace move on again.
        cleared = (
            fences_seen
            and not self.roster.fencing()
            and self.me.needs == self._local.moved
            and all(self.me.needs <= peer.settled <= self._local.version for peer in peers)
        )
        fenced = [address for fence in self.roster.fences if fence.done for address in fence.clients]
        self._grant = Grant(
            groups, self.me.needs if cleared else self._grant.cleared, tuple(fenced[-_FENCED_ADDRESSES_PASSED:])
        )
        return self._grant

    def propose(self, draining: Collection[str], now: float) -> Roster | None:
        """`draining` names the subsystems in which the latest grant is not yet in force."""
        roster = self._with_own_news(self._with_ownership(draining), draining)
        for fence in self._pending():
            expired = fence.dead or now >= self._liveness.lease_end(fence.incarnation)
            if expired and fence.incarnation in self.blocklisted:
                roster = membership.finish_fence(roster, fence.incarnation)
        for peer in self.peers():
            if self._has_failed(peer):
                roster = membership.retire(roster, peer.name, self.name)
        return None if roster is self.roster else roster

    def _has_failed(self, peer: Member) -> bool:
        overdue = peer.name in self._debts and self._waited[self._debts[peer.name]] >= _BEATS_BEFORE_OVERDUE
        # Opening thousands of images can delay its beats, and while it serves nothing no host waits for it.
        excused = peer.report.starting and not any(peer.name in each.values() for each in self.roster.owners.values())
        return overdue or peer.incarnation in self.refused or self._liveness.is_silent(peer.incarnation, excused)

    def _with_own_news(self, roster: Roster, draining: Collection[str]) -> Roster:
        me, local = self.me, self._local
        asked = any(peer.needs > me.settled for peer in self.peers())
        settled = local.version if asked and not draining else me.settled
        if (settled, local.moved, local.report) == (me.settled, me.needs, me.report):
            return roster
        return membership.update(roster, self.name, settled=settled, needs=local.moved, report=local.report)

    def _with_ownership(self, draining: Collection[str]) -> Roster:
        """Hands over what we have drained, and takes what is ours and has no owner."""
        owners = {}
        may_take = not self.roster.fencing()
        for nqn in self.roster.owners.keys() | self._placement.keys():
            current, heirs = self.roster.owners.get(nqn, {}), self._placement.get(nqn, {})
            groups = {}
            for group in current.keys() | heirs.keys():
                owner, heir = current.get(group), heirs.get(group)
                if (owner == self.name and nqn not in draining) or (owner is None and heir == self.name and may_take):
                    owner = heir
                if owner:
                    groups[group] = owner
            if groups:
                owners[nqn] = groups
        return self.roster if owners == self.roster.owners else replace(self.roster, owners=owners)

    def is_in_place(self) -> bool:
        """Whether we serve exactly what we should, with nothing left to tell or to hand over."""
        ours = {nqn: {g for g, heir in heirs.items() if heir == self.name} for nqn, heirs in self._placement.items()}
        owned = {
            nqn: {g for g, owner in groups.items() if owner == self.name} for nqn, groups in self.roster.owners.items()
        }
        nonempty = [{nqn: groups for nqn, groups in each.items() if groups} for each in (ours, owned)]
        return (
            nonempty[0] == nonempty[1] == self._grant.groups
            and self._grant.cleared >= self._local.moved
            and self.me.report == self._local.report
        )
