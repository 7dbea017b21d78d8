"""Everything that is wrong in the group, and why."""

import enum
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from control.ha import surroundings
from control.ha.node import Node
from control.model.records import Listener, Namespace
from control.model.roster import Problem, Roster
from control.model.state import Scope, State

# With these a host may be unable to do I/O. A "namespace" is one too, where its owner cannot open it, and so is an
# "image" that a rollback or a migration keeps closed.
_ERRORS = {"stuck", "failing", "full", "pool", "ceph", "target", "path", "refused", "subsystem", "fence", "failover"}
# What the roster alone knows of our own gateway.
_FROM_REPORTER = {"path", "one-path", "restart"}


class Severity(enum.IntEnum):
    """The numbers are the exit codes of `nvmeof-cli health`."""

    OK = 0
    WARNING = 1
    ERROR = 2


class Trouble(NamedTuple):
    # Empty for the group.
    gateway: str
    problem: Problem
    severity: Severity


def namespaces_served(state: State, roster: Roster) -> Counter[str]:
    served: Counter[str] = Counter()
    for scope in state.subsystems():
        for group, owner in roster.owners.get(scope.nqn, {}).items():
            if scope.nqn in roster.members[owner].report.paths:
                served[owner] += scope.group_sizes.get(group, 0)
    return served


def problems(node: Node) -> list[Trouble]:
    """From memory, the worst first. `surroundings.renew` brings that up to date."""
    state, roster = node.store.state, node.roster
    found = list(_find(node, state, roster))
    cut_off = {problem.name for _, problem in found if problem.kind == "path"}
    # Each gateway that such a host lacks reports it.
    lone = {problem.name: problem for _, problem in found if problem.kind == "one-path" and problem.name not in cut_off}
    found = [each for each in found if each[1].kind != "one-path"] + [("", problem) for problem in lone.values()]
    troubles = (Trouble(gateway, problem, _severity(gateway, problem, state, roster)) for gateway, problem in found)
    return sorted(troubles, key=lambda each: -each.severity)


def worst(troubles: Iterable[Trouble]) -> Severity:
    return max((each.severity for each in troubles), default=Severity.OK)


def _severity(gateway: str, problem: Problem, state: State, roster: Roster) -> Severity:
    if problem.kind in ("namespace", "image"):
        nqn, _, nsid = problem.name.rpartition("/")
        namespace = state.scope(nqn).get(Namespace, int(nsid))
        if problem.kind == "image":
            return Severity.ERROR if namespace and namespace.suspended else Severity.WARNING
        if namespace and roster.owners.get(nqn, {}).get(namespace.anagrpid, gateway) == gateway:
            return Severity.ERROR
    return Severity.ERROR if problem.kind in _ERRORS else Severity.WARNING


def _find(node: Node, state: State, roster: Roster) -> Iterator[tuple[str, Problem]]:
    """Each with the gateway that has it, or "" for the group."""
    yield from surroundings.problems(node, state)
    if node.target_failure:
        yield node.name, Problem("gateway", node.name, node.target_failure)
    if node.metrics_failure:
        yield node.name, Problem("metrics", node.name, node.metrics_failure)
    for member in roster.members.values():
        if not (member.incarnation or member.drained):
            yield member.name, Problem("gateway", member.name, "It is down: start it, or drain it if it is meant to be")
        reported = list(member.report.problems)
        # Our target's problems are cut short in the roster, and are old there while Ceph is silent.
        if member.name == node.name and node.target:
            kept = [problem for problem in reported if problem.kind in _FROM_REPORTER]
            reported = node.target.problems() + node.target.symptoms() + kept
        yield from ((member.name, problem) for problem in reported)
        for each in member.stuck:
            why = f"It waits for Ceph, so it cannot move, and neither can load balancing group {each.group}"
            yield member.name, Problem("move", f"{each.nqn}/{each.nsid}", why)
    for member in node.unclaimed():
        yield member.name, Problem("failover", member.name, "It has failed, but no Ceph monitor answers to fence it")
    if roster.upstream is not None:
        yield "", Problem("group", "upstream", "An upstream gateway is running, so ours stand by until the last stops")
    for fence in roster.fences:
        if not fence.done:
            yield "", Problem("fence", fence.incarnation, "Its groups have no owner until Ceph has blocklisted it")
    yield from (("", problem) for problem in _stored_problems(state))
    for namespace in node.bindings.in_trash():
        advice = f"Image {namespace.image} is in the trash: restore it, or delete the namespace"
        yield "", Problem("image", f"{namespace.subsystem_nqn}/{namespace.nsid}", advice)
    if roster.upstream is None:
        for scope in state.subsystems():
            yield from _path_problems(scope, roster)


def _stored_problems(state: State) -> Iterator[Problem]:
    for key, reason in state.unreadable.items():
        yield Problem("record", key, reason)
    for scope in state.scopes.values():
        for namespace in scope.all(Namespace):
            if not scope.exists:
                yield Problem("record", namespace.key, "Its subsystem is not stored")
            elif state.by_uuid.get(namespace.uuid.lower()) is not namespace:
                yield Problem("record", namespace.key, f"Another namespace has its UUID, {namespace.uuid}")
            elif (procedure := namespace.under_way) and (procedure.error or namespace.suspended):
                why = (
                    f"is being tried again: {procedure.error}"
                    if procedure.error
                    else "has its image closed: hosts wait"
                )
                yield Problem("image", f"{scope.nqn}/{namespace.nsid}", f"Its {procedure.kind} {why}")


def _path_problems(scope: Scope, roster: Roster) -> Iterator[tuple[str, Problem]]:
    live = {member.host_name: member for member in roster.live()}
    for listener in scope.all(Listener):
        member = live.get(listener.host_name)
        name = f"{scope.nqn}/{listener.socket}"
        if member is None or any(problem.name == name for problem in member.report.problems):
            continue
        if not any(listener.socket.covers(path.socket) for path in member.report.paths.get(scope.nqn, ())):
            yield member.name, Problem("listener", name, "It is not listening yet, or its link is down")
    if scope.count(Namespace) and not any(scope.nqn in member.report.paths for member in live.values()):
        listeners = scope.count(Listener) or scope.subsystem.listens_by_mask
        why = "none of its listeners works on a running gateway" if listeners else "it has no listener"
        yield "", Problem("subsystem", scope.nqn, f"Its namespaces have no optimized path: {why}")
