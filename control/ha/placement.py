"""Which gateway should own each ANA group of each subsystem. It depends on the roster alone, so all agree."""

import zlib
from collections import Counter
from collections.abc import Collection, Mapping

from control.model.roster import Member, Roster

Placement = dict[str, dict[int, str]]


def place(roster: Roster, groups: Mapping[str, Collection[int]]) -> Placement:
    """`groups` has, by subsystem, the ANA groups that need an owner."""
    live = roster.live()
    if roster.upstream is not None or not live:
        return {}
    return {nqn: _place_subsystem(roster, live, nqn, wanted) for nqn, wanted in groups.items()}


def _place_subsystem(roster: Roster, live: list[Member], nqn: str, wanted: Collection[int]) -> dict[int, str]:
    owners = roster.owners.get(nqn, {})
    locations = {member.group_id: member.report.location for member in roster.members.values()}
    best: dict[int, list[Member]] = {}
    for group in sorted({*wanted, *owners}):
        ranks = [_rank(member, live, nqn, group, owners.get(group), locations.get(group)) for member in live]
        top = max(ranks)
        best[group] = [member for member, rank in zip(live, ranks, strict=True) if rank == top]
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
    member: Member, live: list[Member], nqn: str, group: int, owner: str | None, location: str | None
) -> tuple[bool, ...]:
    report = member.report
    return (
        nqn in report.paths,
        group not in report.unable.get(nqn, ()),
        member.willing and not report.starting,
        nqn not in report.awaited or has_hosts(member, live, nqn, assumed=member.name == owner),
        member.group_id == group,
        report.location == location,
        member.name == owner,
    )


def has_hosts(member: Member, live: list[Member], nqn: str, assumed: bool) -> bool:
    """Whether no peer has more of the subsystem's hosts connected; `assumed` until all have counted theirs."""
    counts = [peer.report.host_counts.get(nqn) for peer in live if peer is not member and nqn in peer.report.paths]
    own = member.report.host_counts.get(nqn)
    if not counts:
        return True
    if own is None or None in counts:
        return assumed
    return all(own >= count for count in counts if count is not None)
