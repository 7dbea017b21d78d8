import asyncio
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
from control.model.state import Scope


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


@rpc.read
async def get_connection_io_statistics(
    node: Node, request: pb.get_connection_io_statistics_req
) -> pb.connection_io_statistics:
    scope, host_nqn = (await node.store.fresh()).existing(request.subsystem_nqn), request.host_nqn
    require(node.io_stats_enabled, "I/O statistics are off: see `gateway set_io_stats_mode`", errno.ENOTSUP)
    names.check_nqn("The host NQN", host_nqn, strict=False)
    running = node.running()
    connected = any(each.host_nqn == host_nqn for each in await running.connections(scope.nqn))
    require(connected, f"Host {host_nqn} is not connected to {scope.nqn} on this gateway", errno.ENODEV)
    answer = await running.call("nvmf_get_ctrl_io_stats", nqn=scope.nqn, host_nqn=host_nqn, reset=request.reset)
    reply = pb.connection_io_statistics(subsystem_nqn=scope.nqn, host_nqn=host_nqn)
    if not request.reset:
        reply.total_num_ios = answer.get("total_num_ios", 0)
    for bucket in answer.get("buckets", ()):
        described = reply.buckets.add(size=bucket["bucket-size (KB)"])
        for direction in ("read", "write"):
            if counts := bucket.get(direction):
                fields = {"io_count": counts.get("io_count", 0), **counts.get("latency", {})}
                ParseDict(fields, getattr(described, direction), ignore_unknown_fields=True)
    return reply
