"""What hosts would lose if a gateway stopped now. It does no I/O."""

from collections.abc import Iterator, Mapping, Set

from control.ha import membership
from control.ha.gaps import seeing
from control.ha.placement import place
from control.model.roster import Hosts, Member, Observation, Roster
from control.model.state import Scope, State


def _unsteady(name: str, before: Observation, after: Observation) -> Iterator[str]:
    """While ownership is about to change anyway, it says nothing of what would follow."""
    roster = after.roster
    if roster.upstream is not None:
        yield "An upstream gateway is running, and its hosts are not known"
    if roster.fencing():
        yield "A failover is under way"
    for peer in roster.live():
        if peer.name == name:
            continue
        if after.beats.get(peer.incarnation) == before.beats.get(peer.incarnation):
            yield f"{peer.name} has no heartbeat"
        elif peer.report.starting:
            yield f"{peer.name} is still starting"
        elif peer.report.retiring and any(peer.name in owners.values() for owners in roster.owners.values()):
            yield f"{peer.name} is handing its namespaces over"


def _reaching(member: Member, nqn: str, census: Mapping[str, Hosts]) -> Set[str]:
    """A connection outlasts its link by a keep-alive time-out, so the listener must work too."""
    return census.get(member.name, {}).get(nqn, frozenset()) if nqn in member.report.paths else frozenset()


def _losses(scope: Scope, rest: Roster, hosts: Set[str], census: Mapping[str, Hosts]) -> Iterator[str]:
    nqn = scope.nqn
    stranded = set(hosts).difference(*(_reaching(peer, nqn, census) for peer in rest.live()))
    yield from (f"Host {host} has no other path to {nqn}" for host in sorted(stranded))
    for group, name in place(rest, {nqn: scope.group_sizes}).get(nqn, {}).items():
        heir, users = rest.members[name], seeing(scope, group, hosts - stranded)
        if users and group in heir.report.unable.get(nqn, ()):
            yield f"{name} would get namespaces of {nqn} that it cannot serve: see `nvmeof-cli status`"
        for host in sorted(users - _reaching(heir, nqn, census)):
            yield f"Host {host} has no path to {name}, which would serve namespaces of {nqn}"


def obstacles(
    name: str, state: State, before: Observation, after: Observation, census: Mapping[str, Hosts]
) -> list[str]:
    """`before` is a few heartbeats older than `after`. `census` has the hosts of each running gateway."""
    if unsteady := list(_unsteady(name, before, after)):
        return unsteady
    if name not in census:
        return [f"{name} has yet to list its hosts"]
    rest = membership.retire(after.roster, name, name)
    used = ((state.scope(nqn), hosts) for nqn, hosts in sorted(census[name].items()))
    return list(
        dict.fromkeys(loss for scope, hosts in used if scope.exists for loss in _losses(scope, rest, hosts, census))
    )
