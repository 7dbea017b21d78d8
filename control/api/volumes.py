"""What we offer for volumes beyond upstream's calls."""

from msgspec.structs import asdict

from control.api.calls import commit, require_upgraded_group, rpc
from control.api.namespaces import given_limits, select, with_present_names
from control.api.proto import gateway_pb2
from control.api.proto import operations_pb2 as pb
from control.ha.node import Node
from control.model.records import Subsystem
from control.model.rules import subsystems as rules

_USAGE_WAIT_SEC = 10


@rpc.read
async def list_usage(node: Node, request: pb.list_usage_req) -> pb.usage_list:
    namespaces = await with_present_names(node, select(await node.store.fresh(), request.subsystem_nqn, request.nsid))
    images = [node.bindings.known(namespace) for namespace in namespaces]
    spaces = await node.images.usage.measure(filter(None, images), _USAGE_WAIT_SEC)
    reply = pb.usage_list()
    for namespace, image in zip(namespaces, images, strict=True):
        space = spaces.get(image.id) if image else None
        reply.namespaces.add(
            subsystem_nqn=namespace.subsystem_nqn,
            nsid=namespace.nsid,
            rbd_pool_name=namespace.rbd_pool_name,
            rados_namespace_name=namespace.rados_namespace_name,
            rbd_image_name=namespace.shown_image_name,
            size=space and space.size,
            used=space and space.used,
        )
    return reply


@rpc.change
async def set_subsystem_qos(node: Node, request: pb.subsystem_qos) -> gateway_pb2.req_status:
    limits = given_limits(request)
    if any(limits.values()):
        require_upgraded_group(node, "A subsystem's limit")
    return await commit(node, lambda state: rules.set_qos(state, request.subsystem_nqn, limits))


@rpc.read
async def list_subsystem_qos(node: Node, request: pb.list_subsystem_qos_req) -> pb.subsystem_qos_list:
    scopes = (await node.store.fresh()).selected(request.subsystem_nqn)
    return pb.subsystem_qos_list(subsystems=describe_limits([scope.subsystem for scope in scopes]))


def describe_limits(subsystems: list[Subsystem]) -> list[pb.subsystem_qos]:
    ordered = sorted(subsystems, key=lambda each: each.subsystem_nqn)
    return [pb.subsystem_qos(subsystem_nqn=each.subsystem_nqn, **asdict(each.qos)) for each in ordered if each.qos]
