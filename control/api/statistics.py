"""This gateway's counters."""

import errno
from typing import Any, TypeVar

from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message

from control.api.calls import done, rpc
from control.api.namespaces import select
from control.api.proto import gateway_pb2 as pb
from control.ha.node import Node
from control.model.errors import require
from control.model.records import Namespace

M = TypeVar("M", bound=Message)


async def _bdev_counters(node: Node, namespaces: list[Namespace]) -> dict[str, Any]:
    running = node.running()
    wanted = {each.bdev_name for each in namespaces if running.is_open(each)}
    answer = await running.call("bdev_get_iostat", **({"name": min(wanted)} if len(wanted) == 1 else {}))
    return {**answer, "bdevs": [counters for counters in answer["bdevs"] if counters["name"] in wanted]}


def _with_counters(reply: M, counters: dict[str, Any]) -> M:
    errors = [{"name": name, "value": value} for name, value in counters.get("io_error", {}).items()]
    fields = counters | {"bdev_name": counters["name"], "io_error": errors}
    reply.MergeFrom(
        type(reply)(**{name: fields[name] for name in fields.keys() & reply.DESCRIPTOR.fields_by_name.keys()})
    )
    return reply


@rpc.read
async def namespace_get_io_stats(node: Node, request: pb.namespace_get_io_stats_req) -> pb.namespace_io_stats_info:
    namespace = (await node.store.fresh()).existing(request.subsystem_nqn).namespace(request.nsid)
    answer = await _bdev_counters(node, [namespace])
    require(answer["bdevs"], f"Image {namespace.image} is not open on this gateway", errno.ENODEV)
    reply = pb.namespace_io_stats_info(
        subsystem_nqn=namespace.subsystem_nqn,
        nsid=namespace.nsid,
        uuid=namespace.uuid,
        tick_rate=answer["tick_rate"],
        ticks=answer["ticks"],
    )
    return _with_counters(reply, answer["bdevs"][0])


@rpc.read
async def list_namespaces_io_stats(
    node: Node, request: pb.list_namespaces_io_stats_req
) -> pb.list_namespaces_io_stats_info:
    state = await node.store.fresh()
    if request.nsid:
        state.existing(request.subsystem_nqn).namespace(request.nsid)
    answer = await _bdev_counters(node, select(state, request.subsystem_nqn, request.nsid))
    reply = pb.list_namespaces_io_stats_info(tick_rate=answer["tick_rate"], ticks=answer["ticks"])
    for counters in answer["bdevs"]:
        _with_counters(reply.namespaces.add(), counters)
    return reply


@rpc.read
async def get_gateway_stats(node: Node, _request: pb.get_gateway_stats_req) -> pb.gateway_stats_info:
    answer = await node.running().call("nvmf_get_stats")
    return ParseDict(answer, pb.gateway_stats_info(), ignore_unknown_fields=True)


@rpc.read
async def get_thread_stats(node: Node, _request: pb.get_thread_stats_req) -> pb.thread_stats_info:
    answer = await node.running().call("thread_get_stats")
    return ParseDict(answer, pb.thread_stats_info(), ignore_unknown_fields=True)


@rpc.change
async def set_gateway_io_stats_mode(node: Node, request: pb.set_gateway_io_stats_mode_req) -> pb.req_status:
    await node.running().call("nvmf_enable_ctrl_io_stats", trtype="TCP", enable=request.enabled)
    node.io_stats_enabled = request.enabled
    return done()
