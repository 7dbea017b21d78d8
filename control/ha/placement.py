"""Which gateway should own each ANA group of each subsystem. It depends on the roster alone, so all agree."""

import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from enum import IntEnum, auto

from msgspec.structs import replace

from control.model.differences import differing
from control.model.roster import Member, Roster

Placement = dict[str, dict[int, str]]


class _Fit(IntEnum):
    """How well a gateway suits the hosts of an ANA group, from worst to best."""

    LACKS_HOSTS = auto()
    # No move is worth its pause unless all connected hosts can follow.
    OWNER_LACKS_HOSTS = auto()
    LACKS_ABSENT_HOSTS = auto()
    GOOD = auto()


# The gateways that may have a group, each with its fit and the number of hosts that it lacks.
_Fits = list[tuple[Member, tuple[_Fit, int]]]


def place(roster: Roster, groups: Mapping[str, Collection[int]]) -> Placement:
    """`groups` has, by subsystem, the ANA groups that need an owner."""
    live = roster.live()
    if roster.upstream is not None or not live:
        return {}
    return {nqn: _place_subsystem(roster, live, nqn, wanted) for nqn, wanted in groups.items()}


def affected_subsystems(old: Roster, new: Roster) -> set[str] | None:
    """Those that may have other owners or another placement in `new`. None if all may."""
    if _common_part(old) != _common_part(new):
        return None
    affected = differing(old.owners, new.owners)
    for name, member in new.members.items():
        before, after = old.members[name].report, member.report
        if before.paths is not after.paths:
            affected |= before.paths.keys() ^ after.paths.keys()
        affected |= set(before.awaited) ^ set(after.awaited)
        affected |= differing(before.unable, after.unable) | differing(before.gaps, after.gaps)
        affected |= differing(before.host_counts, after.host_counts)
    return affected


def _common_part(roster: Roster) -> object:
    """All but what is by subsystem, and what often changes without a bearing. So a new field counts for all."""

    def common(member: Member) -> Member:
        report = replace(member.report, paths={}, unable={}, gaps={}, awaited=(), host_counts={}, problems=())
        return replace(member, report=report, clients=(), settled=0, needs=0, stuck=(), pulse=0)

    return roster.upstream, {name: common(member) for name, member in roster.members.items()}


def _place_subsystem(roster: Roster, live: list[Member], nqn: str, wanted: Collection[int]) -> dict[int, str]:
    owners = roster.owners.get(nqn, {})
    locations = {member.group_id: member.report.location for member in roster.members.values()}
    by_count = roster.has_first_release()
    best: dict[int, list[Member]] = {}
    for group in sorted({*wanted, *owners}):
        owner = owners.get(group)
        # The first release must come to the same result, or it would fence a peer for not handing a group over.
        fits = _fits_by_count(live, nqn, owner) if by_count else _fits(live, nqn, group, owner)
        ranks = [_rank(member, nqn, group, owner, locations.get(group), fit) for member, fit in fits]
        top = max(ranks)
        best[group] = [member for (member, _), rank in zip(fits, ranks, strict=True) if rank == top]
    chosen = {group: members[0].name for group, members in best.items() if len(members) == 1}
    load = Counter(chosen.values())
    for group, members in best.items():
        if group not in chosen:
            # The hash spreads a failed gateway's subsystems over all of its peers.
            name = min((load[m.name], zlib.crc32(f"{nqn} {group} {m.name}".encode()), m.name) for m in members)[2]
            chosen[group] = name
            load[name] += 1
    return chosen


def _rank(
    member: Member, nqn: str, group: int, owner: str | None, location: str | None, fit: tuple[_Fit, int]
) -> tuple[int, ...]:
    report, (grade, missing) = member.report, fit
    return (
        nqn in report.paths,
        group not in report.unable.get(nqn, ()),
        member.willing and not report.starting,
        grade,
        -missing,
        member.group_id == group,
        report.location == location,
        member.name == owner,
    )


def _fits(live: list[Member], nqn: str, group: int, owner: str | None) -> _Fits:
    fits = [(member, _fit(member, nqn, group, owner)) for member in live]
    if any(member.name == owner and _may_keep(member, nqn, group) for member in live):
        return [(member, fit) for member, fit in fits if fit[0] != _Fit.LACKS_HOSTS]
    return fits


def _fit(member: Member, nqn: str, group: int, owner: str | None) -> tuple[_Fit, int]:
    gap = member.report.gap(nqn, group)
    if member.name == owner:
        return _Fit.OWNER_LACKS_HOSTS if gap.lasting else _Fit.GOOD, 0
    if gap.missing or nqn in member.report.awaited:
        return _Fit.LACKS_HOSTS, gap.missing
    return _Fit.LACKS_ABSENT_HOSTS if gap.away else _Fit.GOOD, 0


def _may_keep(owner: Member, nqn: str, group: int) -> bool:
    """Whether a move would be by choice. One broken image is no reason to take the others from their hosts."""
    report = owner.report
    useless = group in report.unable.get(nqn, ()) and report.gap(nqn, group).lasting
    return owner.willing and nqn in report.paths and not useless


def _fits_by_count(live: list[Member], nqn: str, owner: str | None) -> _Fits:
    def fit(member: Member) -> _Fit:
        found = nqn not in member.report.awaited or has_hosts(member, live, nqn, assumed=member.name == owner)
        return _Fit.GOOD if found else _Fit.LACKS_HOSTS

    return [(member, (fit(member), 0)) for member in live]


def has_hosts(member: Member, live: list[Member], nqn: str, assumed: bool) -> bool:
    """Whether no peer has more of the subsystem's hosts connected; `assumed` until all have counted theirs."""
    counts = [peer.report.host_counts.get(nqn) for peer in live if peer is not member and nqn in peer.report.paths]
    own = member.report.host_counts.get(nqn)
    if not counts:
        return True
    if own is None or None in counts:
        return assumed
    return all(own >= count for count in counts if count is not None)
