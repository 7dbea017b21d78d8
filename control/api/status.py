"""The group's health and load. These calls answer from memory when Ceph does not, and say how old that is."""

import errno
import time
from collections.abc import Iterator
from typing import Any

from control.api.calls import rpc
from control.api.namespaces import select
from control.api.proto import operations_pb2 as pb
from control.ha import health, surroundings
from control.ha.node import Node
from control.model.errors import require
from control.model.records import Namespace

_GROUPINGS = ("namespace", "host", "osd")
_COUNTERS = (
    "num_read_ops",
    "bytes_read",
    "read_latency_ticks",
    "num_write_ops",
    "bytes_written",
    "write_latency_ticks",
)


@rpc.read
async def get_status(node: Node, _request: pb.get_status_req) -> pb.group_status:
    await surroundings.renew(node)
    state, found, now = node.store.state, health.problems(node), time.time()
    reply = pb.group_status(
        group=node.config.gateway.group,
        subsystems=len(state.subsystems()),
        namespaces=sum(scope.count(Namespace) for scope in state.subsystems()),
        hosts=sum(len(scope.named_hosts) for scope in state.subsystems()),
        gateways=_gateways(node),
        health=health.worst(found).name.lower(),
        age_seconds=surroundings.age_sec(node),
    )
    for gateway, problem, severity in found:
        reply.problems.add(
            gateway=gateway,
            kind=problem.kind,
            object=problem.name,
            reason=problem.reason,
            severity=severity.name.lower(),
            # A peer's clock may be ahead of ours.
            age_seconds=max(int(now - problem.since), 0) if problem.since else None,
        )
    return reply


def _gateways(node: Node) -> Iterator[pb.gateway_status]:
    roster = node.roster
    served = health.namespaces_served(node.store.state, roster)
    for member in sorted(roster.members.values(), key=lambda each: each.group_id):
        yield pb.gateway_status(
            name=member.name,
            host_name=member.host_name,
            addr=member.addr,
            port=member.port,
            load_balancing_group=member.group_id,
            state="down" if not member.incarnation else "up" if member.willing else "draining",
            location=member.report.location,
            namespaces_served=served[member.name],
            answering=member.name == node.name,
        )
    for name, entry in node.registrations.items():
        if name not in roster.members:
            state = "upstream" if entry.upstream else "down"
            yield pb.gateway_status(
                name=name, load_balancing_group=entry.group_id, location=entry.location, state=state
            )


@rpc.read
async def get_load(node: Node, request: pb.get_load_req) -> pb.load:
    by = request.by or "namespace"
    require(by in _GROUPINGS, f"Commands are grouped by namespace, host or osd, not by {by!r}", errno.EINVAL)
    state = node.store.state
    namespaces = select(state, request.subsystem_nqn)
    reply = pb.load(gateway=node.name, gateways=_gateways(node), age_seconds=time.monotonic() - node.rosters.answered)
    for each in namespaces:
        reply.namespaces.add(
            bdev_name=each.bdev_name,
            ns_subsystem_nqn=each.subsystem_nqn,
            nsid=each.nsid,
            rbd_pool_name=each.rbd_pool_name,
            rados_namespace_name=each.rados_namespace_name,
            rbd_image_name=each.rbd_image_name,
        )
    if running := node.target:
        nqn = request.subsystem_nqn if request.subsystem_nqn in state.scopes else ""
        reply.in_flight.extend(pb.in_flight(**vars(each)) for each in await running.in_flight(by, nqn))
        _add_counters(reply, await running.call("bdev_get_iostat"), {each.bdev_name for each in namespaces})
    return reply


def _add_counters(reply: pb.load, iostat: dict[str, Any], bdev_names: set[str]) -> None:
    reply.counters.tick_rate, reply.counters.ticks = iostat["tick_rate"], iostat["ticks"]
    for bdev in iostat["bdevs"]:
        if bdev["name"] in bdev_names:
            reply.counters.namespaces.add(bdev_name=bdev["name"], **{name: bdev[name] for name in _COUNTERS})
