"""Changes to the roster's members, as pure functions."""

import errno
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from control.model.errors import GatewayError
from control.model.roster import UNCONFIRMED_FENCE_SEC, Fence, Member, Report, Roster, machine_of

# Enough for the addresses whose image locks may still be unbroken; librbd breaks older ones itself, slowly.
_DEAD_FENCES_KEPT = 8


def update(roster: Roster, name: str, **fields: Any) -> Roster:
    return replace(roster, members={**roster.members, name: replace(roster.members[name], **fields)})


def retire(roster: Roster, name: str, claimant: str) -> Roster:
    """Ends a member's incarnation. Its groups stay without an owner until the fence is done."""
    member = roster.members[name]
    if not member.incarnation:
        return roster
    fence = Fence(member.incarnation, member.clients, claimant, member.seat, gateway=name)
    owners = {
        nqn: kept
        for nqn, groups in roster.owners.items()
        if (kept := {group: owner for group, owner in groups.items() if owner != name})
    }
    report = Report(location=member.report.location, addresses=member.report.addresses)
    roster = update(roster, name, incarnation="", clients=(), report=report, settled=0, needs=0, stuck=())
    return replace(roster, owners=owners, fences=(*roster.fences, fence))


def bury(roster: Roster, name: str, seat: str) -> Roster:
    """Records that every earlier target in `seat` has ended. Only the seat's holder knows that, between targets."""
    if name in roster.members and roster.members[name].seat == seat:
        roster = retire(roster, name, name)
    return replace(roster, fences=tuple(replace(f, dead=True) if f.seat == seat else f for f in roster.fences))


def finish_fence(roster: Roster, incarnation: str) -> Roster:
    fences = [replace(fence, done=True) if fence.incarnation == incarnation else fence for fence in roster.fences]
    forgotten = [fence for fence in fences if fence.done and fence.dead][:-_DEAD_FENCES_KEPT]
    return replace(roster, fences=tuple(f for f in fences if f not in forgotten), fences_done=roster.fences_done + 1)


def age_fences(roster: Roster, now: int) -> Roster:
    """Dates the fences that need renewing, and forgets those whose time is up."""
    fences = []
    for fence in roster.fences:
        if fence.dead or not fence.done:
            fences.append(fence)
        elif _has_rebooted(fence, roster):
            fences.append(replace(fence, dead=True))
        elif not fence.renewed_since:
            fences.append(replace(fence, renewed_since=now))
        elif now < fence.renewed_since + UNCONFIRMED_FENCE_SEC:
            fences.append(fence)
    return replace(roster, fences=tuple(fences))


def _has_rebooted(fence: Fence, roster: Roster) -> bool:
    """Whether its gateway has since run at the same address in Ceph's network, after another boot."""
    member = roster.members.get(fence.gateway)
    if member is None or member.seat.partition(" ")[0] == fence.seat.partition(" ")[0]:
        return False
    return all(machine_of(client) == machine_of(member.manager) for client in fence.clients)


def forget(roster: Roster, removed: Collection[str]) -> Roster:
    """Drops gateways that the operator has removed, and stops renewing their fences."""
    gone = {name for name, member in roster.members.items() if name in removed and not member.incarnation}
    return replace(
        roster,
        members={name: member for name, member in roster.members.items() if name not in gone},
        fences=tuple(replace(f, dead=True) if f.done and f.gateway in gone else f for f in roster.fences),
    )


def join(roster: Roster, newcomer: Member, registered: Mapping[str, int], most: int) -> Roster:
    """Adds an incarnation, fencing its predecessor. `registered` has the group IDs that the Ceph monitor gave out."""
    for member in roster.live():
        if newcomer.name == member.name or newcomer.seat == member.seat:
            roster = retire(roster, member.name, newcomer.name)
    roster = bury(roster, newcomer.name, newcomer.seat)
    group_id = _choose_group_id(roster, newcomer, registered, most)
    members = {name: member for name, member in roster.members.items() if member.group_id != group_id}
    drained = newcomer.name in roster.members and roster.members[newcomer.name].drained
    return replace(roster, members={**members, newcomer.name: replace(newcomer, group_id=group_id, drained=drained)})


def _choose_group_id(roster: Roster, newcomer: Member, registered: Mapping[str, int], most: int) -> int:
    down = [member for member in roster.members.values() if not member.incarnation]
    every = range(1, most + 1)
    remembered = {member.group_id for member in roster.members.values()}
    preferences = [
        *([registered[newcomer.name]] if newcomer.name in registered else []),
        *(member.group_id for member in down if member.name == newcomer.name),
        *(member.group_id for member in down if member.host_name == newcomer.host_name),
        *(group_id for group_id in every if group_id not in remembered),
        *every,
    ]
    taken = {member.group_id for member in roster.live()}
    reserved = {group_id for name, group_id in registered.items() if name != newcomer.name}
    for excluded in (taken | reserved, taken):
        if choice := next((group_id for group_id in preferences if group_id not in excluded), None):
            return choice
    raise GatewayError(errno.E2BIG, f"The group already has {most} running gateways (max_gws_in_grp)")


def yield_to_upstream(roster: Roster, clients: set[str]) -> Roster:
    return replace(roster, upstream=tuple(sorted(clients)))


def succeed_upstream(roster: Roster, clients: set[str], claimant: str) -> Roster:
    """Takes over from the last upstream gateway, and fences it, since nobody else will."""
    if roster.upstream is None:
        return roster
    fence = Fence(f"upstream-{roster.generation}", tuple(sorted(clients)), claimant)
    return replace(roster, upstream=None, fences=(*roster.fences, fence))
