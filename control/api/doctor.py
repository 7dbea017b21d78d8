"""`nvmeof-cli doctor`: what limits this gateway, and what to change."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import Any

from control.api.calls import rpc
from control.api.proto import operations_pb2 as pb
from control.ha import surroundings
from control.ha.node import Node
from control.model import names
from control.model.records import Namespace, Subsystem
from control.model.state import State
from control.target import examination, network
from control.target.examination import Finding
from control.target.limits import rates
from control.target.running import RunningTarget

_SAMPLE_SEC = 1
_TARGET_WAIT_SEC = 1.4
_PG_COPIES_PER_OSD = 30
_EXAMPLES = 3


@rpc.read
async def diagnose(node: Node, _request: pb.diagnose_req) -> pb.diagnosis:
    running, state = node.running(), node.store.state
    pools = {namespace.rbd_data_pool_name or namespace.rbd_pool_name for namespace in state.all(Namespace)}
    inquiries = node.inquiries
    under_load, settings, _ = await asyncio.gather(
        _saturation(running),
        _in_time(_settings(node, running, state)),
        asyncio.gather(*(each.renew() for each in (inquiries.configuration, inquiries.roster, inquiries.osd_map))),
    )
    findings = [*under_load, *settings, *_placement_groups(inquiries.osd_map.answer, pools), *_exposure(node, state)]
    # What was confirmed as the call began is as new as can be.
    age_sec = max(surroundings.age_sec(node) - _SAMPLE_SEC, 0)
    return pb.diagnosis(findings=[dataclasses.asdict(finding) for finding in findings], age_seconds=age_sec)


async def _in_time(findings: Awaitable[list[Finding]]) -> list[Finding]:
    try:
        return await asyncio.wait_for(findings, _TARGET_WAIT_SEC)
    except TimeoutError:
        observation = f"The target took over {_TARGET_WAIT_SEC} s to answer, so its settings were not examined"
        return [Finding("slow-target", observation, "See `nvmeof-cli status`.")]


async def _settings(node: Node, running: RunningTarget, state: State) -> list[Finding]:
    call, sysfs = running.call, Path("/sys")
    reactors = {reactor["lcore"] for reactor in (await call("framework_get_reactors"))["reactors"]}
    interfaces = network.scan()
    paths = node.roster.members[node.name].report.paths.values()
    devices = {interfaces[p.socket.address].name for each in paths for p in each if p.socket.address in interfaces}
    images = await call("bdev_rbd_get_images")
    return [
        *_exhausted_buffers(await call("iobuf_get_stats")),
        *_exhausted_shares(state, images),
        *examination.placement(sysfs, reactors, set(running.client_cpus), devices),
        *await _queues(running, state, len(reactors)),
        *examination.iommu(sysfs, devices),
        *examination.build(await call("gateway_get_build")),
        *_indirect_images(state, images),
    ]


def _some(items: list[str]) -> str:
    examples = ", ".join(sorted(items)[:_EXAMPLES])
    return f"{examples} and {len(items) - _EXAMPLES} more" if len(items) > _EXAMPLES else examples


async def _saturation(running: RunningTarget) -> list[Finding]:
    pid, began = running.pid, time.monotonic()
    before = examination.runnable_seconds(pid)
    await asyncio.sleep(_SAMPLE_SEC)
    after, elapsed = examination.runnable_seconds(pid), time.monotonic() - began
    return list(examination.saturation({each: (after[each] - before.get(each, 0)) / elapsed for each in after}))


def _exhausted_buffers(modules: list[dict[str, Any]]) -> Iterator[Finding]:
    for pool in ("small_pool", "large_pool"):
        if waits := sum(module[pool]["retry"] for module in modules):
            observation = f"Requests have waited {waits} times for a buffer of the {pool.replace('_', ' ')}"
            yield Finding("exhausted-buffers", observation, f"Raise {pool}_count in [spdk] iobuf_options.")


def _exhausted_shares(state: State, images: list[dict[str, Any]]) -> Iterator[Finding]:
    """Commands wait for their share before a pool runs out. A QoS limit keeps that share small, whatever the pool."""
    waited = []
    for facts in images:
        namespace = _namespace_of(state, facts)
        if namespace and facts["waits"].get("buffer_share") and not facts["limits"]:
            subsystem = state.scope(namespace.subsystem_nqn).get(Subsystem)
            if not (subsystem and rates(subsystem.qos)):
                waited.append(str(namespace.image))
    if waited:
        observation = f"Commands for {_some(waited)} have waited for their share of the I/O buffers"
        advice = "Unless Ceph was slow then, raise large_pool_count and small_pool_count in [spdk] iobuf_options."
        yield Finding("exhausted-buffers", observation, advice)


def _namespace_of(state: State, facts: dict[str, Any]) -> Namespace | None:
    return state.by_uuid.get(facts["name"].removeprefix("bdev_").lower())


async def _queues(running: RunningTarget, state: State, reactors: int) -> list[Finding]:
    offered = min(each["max_io_qpairs_per_ctrlr"] for each in await running.call("nvmf_get_transports"))
    if offered < reactors:
        observation = f"Hosts are offered {offered} I/O queues for {reactors} reactors"
        return [Finding("too-few-queues", observation, "Remove max_io_qpairs_per_ctrlr from the transport's options.")]
    lists = await asyncio.gather(*(running.connections(scope.nqn) for scope in state.subsystems()))
    if 0 < (opened := sum(connection.io_queues for found in lists for connection in found)) < reactors:
        observation = f"Hosts have opened {opened} I/O queues, which leaves some of the {reactors} reactors idle"
        return [Finding("too-few-queues", observation, f"Connect with --nr-io-queues={reactors} or more.")]
    return []


def _placement_groups(osdmap: dict[str, Any], pools: set[str]) -> list[Finding]:
    osds = sum(osd["in"] for osd in osdmap.get("osds", ()))
    return [
        Finding(
            "too-few-placement-groups",
            f"Pool {pool['pool_name']} has {pool['pg_num']} placement groups of {pool['size']} copies for {osds} OSDs",
            f"If the pool spans them all, run: ceph osd pool set {pool['pool_name']} bulk true",
        )
        for pool in osdmap.get("pools", ())
        if pool["pool_name"] in pools and pool["pg_num"] * pool["size"] < _PG_COPIES_PER_OSD * osds
    ]


def _indirect_images(state: State, images: list[dict[str, Any]]) -> Iterator[Finding]:
    by_reason: dict[str, list[str]] = {}
    for facts in images:
        namespace = _namespace_of(state, facts)
        if namespace and facts["serving"] and not facts["direct"]:
            by_reason.setdefault(facts["direct_reason"], []).append(str(namespace.image))
    for reason, found in sorted(by_reason.items()):
        advice = "librbd costs several times the CPU: remove the cause if you can."
        yield Finding("not-direct", f"{_some(found)} cannot use the direct path: {reason}", advice)


def _exposure(node: Node, state: State) -> Iterator[Finding]:
    live, settings = node.roster.live(), node.config.gateway
    lonely = [
        scope.nqn
        for scope in state.subsystems()
        if scope.count(Namespace) and sum(scope.nqn in member.report.paths for member in live) < 2
    ]
    if lonely:
        observation = f"The namespaces of {_some(lonely)} can be reached through one gateway at most"
        yield Finding("one-path", observation, "Run a second gateway in the group, and add a listener on it.")
    if not (settings.enable_auth or names.parse_address(settings.addr).is_loopback):
        observation = f"{names.endpoint(settings.addr, settings.port)} knows its callers by their addresses alone"
        yield Finding("open-management-port", observation, "Set enable_auth, with certificates in [mtls].")
