"""What is wrong between this gateway and what it depends on: Ceph, key servers and its own target."""

import time
from collections.abc import Iterator

from control.ha.node import Node
from control.model import names
from control.model.records import Namespace
from control.model.roster import Problem
from control.model.state import State

# Beyond the period at which each is asked.
_SILENT_SEC = 4
_CEPH_WAITS = {"stuck", "slow"}


def age_sec(node: Node) -> float:
    """Since Ceph last confirmed both the roster and the configuration."""
    return time.monotonic() - min(node.rosters.answered, node.store.answered)


async def renew(node: Node) -> None:
    """Brings what `problems` knows up to date, as far as that takes no more than a moment."""
    await node.inquiries.renew(_is_ceph_slow(node))


def problems(node: Node, state: State) -> Iterator[tuple[str, Problem]]:
    """Each with this gateway's name, or "" for the group."""
    yield from ((node.name, each) for each in (*_silences(node), *_key_servers(node)))
    if full := node.inquiries.full_pools.answer:
        used = {each.rbd_data_pool_name or each.rbd_pool_name for each in state.all(Namespace)}
        for pool in sorted(full & used):
            yield "", Problem("pool", pool, "It is full, so writes to its images wait: free space, or raise its quota")
    # They may be another pool's, which is no concern of ours.
    if _is_ceph_slow(node) and (inactive := node.inquiries.inactive_placement_groups.answer):
        counts = ", ".join(f"{count} {name}" for name, count in sorted(inactive.items()))
        reason = f"Ceph has inactive placement groups, which serve no I/O ({counts}): see `ceph pg dump_stuck inactive`"
        yield "", Problem("ceph", "placement groups", reason)


def _is_ceph_slow(node: Node) -> bool:
    reported = (each for member in node.roster.live() for each in member.report.problems)
    return bool(_silent_since(node.rosters.answered)) or any(each.kind in _CEPH_WAITS for each in reported)


def _silent_since(answered: float, period_sec: float = 1) -> int:
    """The Unix time of the last answer if that is too long ago, and otherwise 0."""
    silence = time.monotonic() - answered
    return int(time.time() - silence) if silence > period_sec + _SILENT_SEC else 0


def _silences(node: Node) -> Iterator[Problem]:
    inquiries = node.inquiries
    if node.target and (since := _silent_since(node.target.last_sampled())):
        yield Problem("target", node.name, "Its target does not answer", since)
    if node.cut_off:
        reason = "It is cut off from Ceph, so it serves no I/O and knows nothing of its peers: check its network"
        yield Problem("ceph", "network", reason, _silent_since(node.rosters.answered))
        return
    if since := _silent_since(node.monitor_answered):
        yield Problem("monitors", node.name, "No Ceph monitor answers, so no gateway can fail over", since)
    period_sec = node.config.gateway.state_update_interval_sec
    for store, inquiry, since, effect in (
        (node.rosters, inquiries.roster, _silent_since(node.rosters.answered), "no gateway can fail over"),
        (node.store, inquiries.configuration, _silent_since(node.store.answered, period_sec), "changes wait"),
    ):
        name = store.object.name
        if inquiry.failure:
            yield Problem("ceph", name, inquiry.failure)
        elif since:
            osd = inquiries.awaited_osds.answer.get(name)
            culprit = "Ceph" if osd is None else f"osd.{osd}"
            yield Problem("ceph", name, f"{culprit} does not answer for this object, so {effect}", since)


def _key_servers(node: Node) -> Iterator[Problem]:
    for each in node.inquiries.key_servers_in_use():
        if failure := node.inquiries.dead_key_servers.answer.get((each.address, each.port)):
            server = names.endpoint(each.address, each.port)
            reason = f"KMIP server {each.server_name} is needed to open its encrypted images again: {failure}"
            yield Problem("key-server", f"{each.subsystem_nqn}/{server}", reason)
