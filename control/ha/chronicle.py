"""Puts what happens to the group into words, for its history. It does no I/O."""

import math
import signal
from collections import Counter
from collections.abc import Iterable, Iterator

from control.model.differences import differing
from control.model.records import Namespace
from control.model.roster import Roster
from control.model.state import Change, State
from control.target.refusals import Refusal

# As in spdk/rbd/fenced.c.
_EXIT_FENCED = 75
_REFUSALS_PER_PERIOD = 10
_REFUSAL_PERIOD_SEC = 600


def target_end(status: int | None, by_itself: bool) -> str:
    if not by_itself or status == _EXIT_FENCED:
        return "The target was fenced"
    if status is None or status >= 0:
        return f"The target ended with status {status}"
    hint = ", which may be the kernel's when memory is short" if -status == signal.SIGKILL else ""
    return f"The target ended on signal {-status} ({signal.strsignal(-status)}){hint}"


def roster_events(old: Roster, new: Roster, state: State) -> Iterator[tuple[str, str]]:
    """Kinds and texts. Only the gateway that stored `new` asks, so each is told once."""
    for name, member in new.members.items():
        before = old.members[name].incarnation if name in old.members else ""
        if member.incarnation not in ("", before):
            unclean = "; its last target had not signed off, and is fenced" if before else ""
            yield "gateway", f"{name} started a target, with load balancing group {member.group_id}{unclean}"
    for name in old.members.keys() - new.members.keys():
        yield "gateway", f"{name} was removed from the group"
    pending = {fence.incarnation for fence in old.fences if not fence.done}
    for fence in new.fences:
        if fence.done and fence.incarnation in pending:
            whose = fence.gateway or fence.incarnation
            yield "fence", f"The last target of {whose} is blocklisted: {', '.join(fence.clients)}"
    if (old.upstream is None) != (new.upstream is None):
        gone = new.upstream is None
        yield "gateway", "The last upstream gateway has gone" if gone else "An upstream gateway runs, so ours stand by"
    yield from _changes_of_owner(old, new, state)


def _changes_of_owner(old: Roster, new: Roster, state: State) -> Iterator[tuple[str, str]]:
    moved: dict[tuple[str | None, str], Counter[str]] = {}
    for nqn in sorted(differing(old.owners, new.owners)):
        for group, owner in new.owners.get(nqn, {}).items():
            before = old.owners.get(nqn, {}).get(group)
            if before != owner and (size := state.scope(nqn).group_sizes.get(group)):
                moved.setdefault((before, owner), Counter())[nqn] += size
    for (before, owner), sizes in moved.items():
        what, where = f"{sizes.total()} namespaces", ", ".join(sorted(sizes))
        if before is None:
            yield "failover", f"{owner} took over {what} that had no owner, in {where}"
        else:
            yield "move", f"{before} handed {what} to {owner} ({_why_moved(old, before, sizes)}), in {where}"


def _why_moved(roster: Roster, name: str, subsystems: Iterable[str]) -> str:
    member = roster.members[name]
    report, nqns = member.report, set(subsystems)
    causes = {
        "it is stopping or disabled": report.retiring,
        "it is drained": member.drained,
        "its listener is down": nqns - report.paths.keys(),
        "it cannot open an image or admit a host": nqns & report.unable.keys(),
        "a host has no path to it": any(gap.lasting for nqn in nqns for gap in report.gaps.get(nqn, {}).values()),
    }
    return next((cause for cause, applies in causes.items() if applies), "failback")


def regrouped(change: Change) -> str:
    moved = (each for each in change.put if isinstance(each, Namespace))
    return ", ".join(f"{each.subsystem_nqn}/{each.nsid} to load balancing group {each.anagrpid}" for each in moved)


class RefusalSampler:
    """Anybody can be refused, and must not be able to push all else out of the history."""

    def __init__(self) -> None:
        self._began = -math.inf
        self._told: set[tuple[str, ...]] = set()

    def news(self, refusals: Iterable[Refusal], now: float) -> Iterator[str]:
        if now - self._began > _REFUSAL_PERIOD_SEC:
            self._began, self._told = now, set()
        for each in refusals:
            if each.is_recent and each.key not in self._told and len(self._told) < _REFUSALS_PER_PERIOD:
                self._told.add(each.key)
                yield str(each)
