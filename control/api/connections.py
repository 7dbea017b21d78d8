import asyncio
import contextlib
import errno
from typing import Any

from google.protobuf.json_format import ParseDict

from control.api.calls import rpc
from control.api.hosts import describe_keys
from control.api.listeners import active_sockets, address_family
from control.api.proto import gateway_pb2 as pb
from control.api.proto import operations_pb2
from control.ha.node import Node
from control.model import names
from control.model.errors import require
from control.model.latencies import sum_buckets
from control.model.state import Scope
from control.target.rpc import TargetError


async def describe_connections(node: Node, scope: Scope, clear_alerts: bool = False) -> list[pb.connection]:
    """The connected hosts, then the listed ones that are not."""
    running = node.running()
    connected = await running.connections(scope.nqn)
    timed_out = running.timed_out(scope.nqn, clear_alerts)
    with_tls = [socket for socket, secure in active_sockets(node, scope.nqn).items() if secure]

    def describe(host_nqn: str, **fields: Any) -> pb.connection:
        return pb.connection(
            nqn=host_nqn,
            subsystem=scope.nqn,
            disconnected_due_to_keepalive_timeout=host_nqn in timed_out,
            host_deleted=not scope.allows_host(host_nqn),
            **describe_keys(scope, host_nqn),
            **fields,
        )

    described = [
        describe(
            each.host_nqn,
            connected=True,
            trtype=each.socket.transport,
            adrfam=address_family(each.socket.address),
            traddr=each.socket.address,
            trsvcid=each.socket.port,
            secure=any(socket.covers(each.socket) for socket in with_tls),
            qpairs_count=each.io_queues,
            controller_id=each.controller_id,
            host_traddr=each.peer.address if each.peer else None,
            host_trsvcid=each.peer.port if each.peer else None,
            gateway=node.name,
        )
        for each in connected
    ]
    absent = timed_out.union(host.host_nqn for host in scope.named_hosts) - {each.host_nqn for each in connected}
    return described + [describe(nqn, traddr="<n/a>", qpairs_count=-1, controller_id=-1) for nqn in sorted(absent)]


@rpc.read
async def list_connections(node: Node, request: pb.list_connections_req) -> pb.connections_info:
    scopes = (await node.store.fresh()).selected(request.subsystem)
    await node.running().collect_timeouts()
    lists = await asyncio.gather(*(describe_connections(node, scope, request.clear_alerts) for scope in scopes))
    return pb.connections_info(
        subsystem_nqn=request.subsystem or names.ANY, connections=[each for found in lists for each in found]
    )


@rpc.read
async def list_refused_hosts(
    node: Node, _request: operations_pb2.list_refused_hosts_req
) -> operations_pb2.refused_hosts:
    running, reply = node.running(), operations_pb2.refused_hosts()
    await running.collect_refusals()
    for each in running.refusals():
        reply.hosts.add(
            gateway=node.name,
            host_nqn=each.host_nqn,
            host_address=each.host_address,
            subsystem_nqn=each.subsystem_nqn,
            listener=each.listener,
            reason=each.reason,
            explanation=each.explanation,
            count=each.count,
            first_time=each.first,
            last_time=each.last,
            admitted=each.admitted,
        )
    return reply


async def _counted_hosts(node: Node, nqn: str, host_nqn: str) -> list[tuple[str, str]]:
    """The subsystem and host of each connection that matches. An empty NQN matches all."""
    scopes = (await node.store.fresh()).selected(nqn)
    require(node.io_stats_enabled, "I/O statistics are off: see `gateway set_io_stats_mode`", errno.ENOTSUP)
    if host_nqn:
        names.check_nqn("The host NQN", host_nqn, strict=False)
    lists = await asyncio.gather(*(node.running().connections(scope.nqn) for scope in scopes))
    found = {(scope.nqn, each.host_nqn) for scope, listed in zip(scopes, lists, strict=True) for each in listed}
    return sorted(pair for pair in found if host_nqn in ("", pair[1]))


async def _statistics(node: Node, nqn: str, host_nqn: str) -> pb.statistics_entry:
    answer = await node.running().call("nvmf_get_ctrl_io_stats", nqn=nqn, host_nqn=host_nqn, reset=False)
    entry = pb.statistics_entry(subsystem_nqn=nqn, host_nqn=host_nqn, total_num_ios=answer.get("total_num_ios", 0))
    for bucket in answer.get("buckets", ()):
        described = entry.buckets.add(size=bucket["bucket-size (KB)"])
        for direction in ("read", "write"):
            if counts := bucket.get(direction):
                fields = {"io_count": counts.get("io_count", 0), **counts.get("latency", {})}
                ParseDict(fields, getattr(described, direction), ignore_unknown_fields=True)
    return entry


async def _reset_statistics(node: Node, nqn: str, host_nqn: str) -> None:
    await node.running().call("nvmf_get_ctrl_io_stats", nqn=nqn, host_nqn=host_nqn, reset=True)


@rpc.read
async def get_connection_io_statistics(
    node: Node, request: pb.get_connection_io_statistics_req
) -> pb.connection_io_statistics:
    nqn, host_nqn = (await node.store.fresh()).existing(request.subsystem_nqn).nqn, request.host_nqn
    require(host_nqn, "The host NQN is missing")
    connected = await _counted_hosts(node, nqn, host_nqn)
    require(connected, f"Host {host_nqn} is not connected to {nqn} on this gateway", errno.ENODEV)
    reply = pb.connection_io_statistics(subsystem_nqn=nqn, host_nqn=host_nqn)
    if request.reset:
        await _reset_statistics(node, nqn, host_nqn)
    else:
        entry = await _statistics(node, nqn, host_nqn)
        reply.total_num_ios = entry.total_num_ios
        reply.buckets.extend(entry.buckets)
    return reply


@rpc.read
async def get_connection_extended_io_statistics(
    node: Node, request: pb.get_connection_extended_io_statistics_req
) -> pb.connection_extended_io_statistics:
    nqn, host_nqn, entries = request.subsystem_nqn, request.host_nqn, []
    for pair in await _counted_hosts(node, nqn, host_nqn):
        # The host may have left meanwhile.
        with contextlib.suppress(TargetError):
            entries.append(await _statistics(node, *pair))
            if request.reset:
                await _reset_statistics(node, *pair)
                del entries[-1].buckets[:]
    if nqn and host_nqn:
        require(entries, f"Host {host_nqn} is not connected to {nqn} on this gateway", errno.ENOTCONN)
    if not request.verbose:
        count = sum(entry.total_num_ios for entry in entries)
        buckets = sum_buckets(bucket for entry in entries for bucket in entry.buckets)
        entries = [pb.statistics_entry(subsystem_nqn=nqn, host_nqn=host_nqn, total_num_ios=count, buckets=buckets)]
    return pb.connection_extended_io_statistics(category="total", statistics_entries=entries)
