import contextlib
import errno
import secrets
import time
import uuid
from typing import Any

from control.api.calls import commit, commit_ownership_change, done, enum_name, rpc
from control.api.exports import commit_deletion, export
from control.api.proto import gateway_pb2 as pb
from control.ha import balance, removal
from control.ha.node import Node
from control.model import names
from control.model.config import MAX_GATEWAYS
from control.model.errors import GatewayError, require
from control.model.records import QOS_LIMITS, Encryption, Namespace, NamespaceHost, Qos
from control.model.rules import namespaces as rules
from control.model.rules.procedures import check_idle
from control.model.state import Change, Scope, State


@rpc.change
async def namespace_add(node: Node, request: pb.namespace_add_req) -> pb.nsid_status:
    rules.check_block_size(request.block_size)
    snapshot = request.rbd_image_name if "@" in request.rbd_image_name else ""
    draft = Namespace(
        request.subsystem_nqn,
        request.nsid,
        rbd_pool_name=request.rbd_pool_name,
        rbd_image_name=f"nvmeof-snapshot-{secrets.token_hex(8)}" if snapshot else request.rbd_image_name,
        snapshot=snapshot,
        uuid=names.parse_uuid(request.uuid or str(uuid.uuid4())),
        block_size=request.block_size,
        anagrpid=request.anagrpid,
        rados_namespace_name=request.rados_namespace_name,
        rbd_data_pool_name=request.rbd_data_pool_name,
        create_image=request.create_image,
        size=request.size,
        force=request.force,
        no_auto_visible=request.no_auto_visible,
        trash_image=request.trash_image,
        disable_auto_resize=request.disable_auto_resize,
        read_only=request.read_only,
        location=request.location,
        encryption_entries=tuple(
            Encryption(enum_name(pb.EncryptionFormat, entry.format, "encryption format"), entry.key_id)
            for entry in request.encryption_entries
        ),
        encryption_algorithm=enum_name(pb.EncryptionAlgorithm, request.encryption_algorithm, "encryption algorithm"),
    )
    rules.check_request(draft)
    stored, warning = await export(node, draft)
    return pb.nsid_status(nsid=stored.nsid, error_message=warning)


@rpc.change
async def namespace_delete(node: Node, request: pb.namespace_delete_req) -> pb.req_status:
    return await commit_deletion(
        node, lambda state: rules.delete(state, request.subsystem_nqn, request.nsid, request.i_am_sure)
    )


async def image_facts(node: Node, namespaces: list[Namespace]) -> dict[str, dict[str, Any]]:
    """By bdev name, what the target knows of those that it has open."""
    running = node.target
    opened = [each for each in namespaces if running and running.is_open(each)]
    if not (running and opened):
        return {}
    only = {"name": opened[0].bdev_name} if len(opened) == 1 else {}
    with contextlib.suppress(GatewayError):
        return {facts["name"]: facts for facts in await running.call("bdev_rbd_get_images", **only)}
    return {}


def select(state: State, nqn: str, nsid: int = 0) -> list[Namespace]:
    found = [each for scope in state.selected(nqn) for each in scope.all(Namespace) if nsid in (0, each.nsid)]
    return sorted(found, key=lambda namespace: (namespace.subsystem_nqn, namespace.nsid))


async def with_present_names(node: Node, namespaces: list[Namespace]) -> list[Namespace]:
    await node.bindings.refresh(namespaces)
    return [node.bindings.with_present_names(namespace) for namespace in namespaces]


async def pinned_uuids(node: Node, namespaces: list[Namespace]) -> set[str]:
    ours = await node.pins.read()
    return {each.uuid.lower() for each in namespaces if each.pinned or each.uuid.lower() in ours}


@rpc.read
async def list_namespaces(node: Node, request: pb.list_namespaces_req) -> pb.namespaces_info:
    state = await node.store.fresh()
    listed = select(state, request.subsystem, request.nsid)
    if digits := request.uuid.lower().replace("-", ""):
        listed = [each for each in listed if each.uuid.lower().replace("-", "") == digits]
    facts, pinned = await image_facts(node, listed), await pinned_uuids(node, listed)
    broken = {namespace.uuid for namespace, _ in node.target.broken_namespaces()} if node.target else set()
    reply = pb.namespaces_info(subsystem_nqn=request.subsystem or names.ANY)
    for namespace in await with_present_names(node, listed):
        scope = state.scope(namespace.subsystem_nqn)
        reply.namespaces.add(
            pinned=namespace.uuid.lower() in pinned or None,
            # Upstream parks a namespace that it cannot open in a group that no gateway has.
            degraded=namespace.uuid in broken or namespace.anagrpid > MAX_GATEWAYS or None,
            **_describe(node, scope, namespace, facts.get(namespace.bdev_name, {})),
        )
    return reply


def _describe(node: Node, scope: Scope, namespace: Namespace, facts: dict[str, Any]) -> dict[str, Any]:
    qos, algorithm = scope.get(Qos, namespace.nsid), namespace.encryption_algorithm
    if namespace.encryption and namespace.create_image and algorithm == "no_algorithm":
        algorithm = "aes256"
    return {
        "nsid": namespace.nsid,
        "ns_subsystem_nqn": scope.nqn,
        "uuid": namespace.uuid,
        "bdev_name": namespace.bdev_name,
        "rbd_pool_name": namespace.rbd_pool_name,
        "rbd_data_pool_name": namespace.rbd_data_pool_name,
        "rados_namespace_name": namespace.rados_namespace_name,
        "rbd_image_name": namespace.shown_image_name,
        "rbd_image_size": facts.get("size", 0),
        "image_was_shrunk": facts.get("shrunk", False),
        "block_size": namespace.block_size,
        "load_balancing_group": namespace.anagrpid,
        "configured_load_balancing_group": namespace.anagrpid,
        "location": namespace.location,
        "cluster_name": node.target.client_name(namespace) if node.target else "",
        "auto_visible": not namespace.no_auto_visible,
        "hosts": sorted(scope.namespace_hosts.get(namespace.nsid, ())),
        "trash_image": namespace.trash_image,
        "disable_auto_resize": namespace.disable_auto_resize,
        "read_only": namespace.read_only,
        "encryption_algorithm": algorithm,
        "encryption_entries": [{"format": entry.format, "key_id": entry.key_id} for entry in namespace.encryption],
        **({name: getattr(qos, name) for name in QOS_LIMITS} if qos else {}),
    }


async def _find(node: Node, request: Any) -> tuple[Scope, Namespace]:
    scope = (await node.store.fresh()).existing(request.subsystem_nqn)
    return scope, scope.namespace(request.nsid)


@rpc.change
async def namespace_resize(node: Node, request: pb.namespace_resize_req) -> pb.req_status:
    scope, namespace = await _find(node, request)
    if size := request.new_size * rules.MIB:
        rules.check_size(size)
        check_idle(namespace)
        require(not namespace.snapshot, f"Snapshot {namespace.snapshot} cannot be resized", errno.EROFS)
        passphrases = await node.key_servers.passphrases(scope, namespace)
        image = await node.bindings.image_of(namespace)
        await node.images.threads(node.images.grow, image, namespace, size, passphrases)
    return await commit(node, lambda state: rules.refresh_size(state, scope.nqn, namespace.nsid, repr(time.time())))


def given_limits(request: Any) -> dict[str, int]:
    return {field.name: value for field, value in request.ListFields() if field.name in QOS_LIMITS}


@rpc.change
async def namespace_set_qos_limits(node: Node, request: pb.namespace_set_qos_req) -> pb.req_status:
    scope, namespace = await _find(node, request)
    if not request.force:
        image = await node.bindings.image_of(namespace)
        require(
            not await node.images.threads(node.images.has_qos, image),
            f"Image {image} has RBD QoS limits of its own: use --force to set these as well",
            errno.EEXIST,
        )
    limits = given_limits(request)
    return await commit(node, lambda state: rules.set_qos(state, scope.nqn, namespace.nsid, limits, request.force))


@rpc.change
async def namespace_change_load_balancing_group(
    node: Node, request: pb.namespace_change_load_balancing_group_req
) -> pb.req_status:
    scope, namespace = await _find(node, request)
    rules.check_group(scope, request.anagrpid, node.known_groups())
    if not request.auto_lb_logic:
        await node.pins.add(namespace.uuid, request.anagrpid)
    outcome = await commit_ownership_change(
        node, lambda state: rules.update(state, scope.nqn, request.nsid, anagrpid=request.anagrpid)
    )
    # The gateway that serves it puts it back if it cannot drain. If that is this one, it may be about to.
    stuck = {each.uuid: each.group for each in node.target.stuck()} if node.target else {}
    key = namespace.uuid.lower()
    group = stuck.get(key, node.store.state.by_uuid.get(key, namespace).anagrpid)
    require(
        group == request.anagrpid,
        f"Namespace {request.nsid} is in group {group}: it waits for Ceph and will move later, or was moved again",
        errno.ETIMEDOUT,
    )
    return outcome


@rpc.change
async def namespace_unpin(node: Node, request: pb.namespace_unpin_req) -> pb.req_status:
    scope, namespace = await _find(node, request)
    require(await pinned_uuids(node, [namespace]), f"Namespace {namespace.nsid} of {scope.nqn} is not pinned")
    await removal.unpin(node, [namespace.uuid])
    return done()


@rpc.change
async def namespace_change_location(node: Node, request: pb.namespace_change_location_req) -> pb.req_status:
    scope, namespace = await _find(node, request)
    location, groups = request.location, node.known_groups()
    rules.check_location(location, groups)

    def plan(state: State) -> Change:
        group = state.existing(scope.nqn).namespace(request.nsid).anagrpid
        if location and groups.get(group) != location:
            group = balance.choose_group(state, node.roster, state.scope(scope.nqn), location)
        return rules.update(state, scope.nqn, request.nsid, location=location, anagrpid=group)

    if location and groups.get(namespace.anagrpid) != location:
        await removal.unpin(node, [namespace.uuid])
    return await commit_ownership_change(node, plan)


@rpc.change
async def namespace_change_visibility(node: Node, request: pb.namespace_change_visibility_req) -> pb.req_status:
    scope, namespace = await _find(node, request)
    if namespace.no_auto_visible == request.auto_visible and not request.force:
        connected = await node.running().connections(scope.nqn)
        require(not connected, f"Hosts are connected to {scope.nqn}: use --force", errno.EBUSY)
    config, visible = node.config.gateway, request.auto_visible
    return await commit(
        node, lambda state: rules.set_visibility(state, config, scope.nqn, request.nsid, visible, request.force)
    )


@rpc.change
async def namespace_set_rbd_trash_image(node: Node, request: pb.namespace_set_rbd_trash_image_req) -> pb.req_status:
    nqn, nsid = request.subsystem_nqn, request.nsid
    await node.store.commit(lambda state: rules.update(state, nqn, nsid, trash_image=request.trash_image))
    return done()


@rpc.change
async def namespace_set_auto_resize(node: Node, request: pb.namespace_set_auto_resize_req) -> pb.req_status:
    scope, namespace = await _find(node, request)
    image = await node.bindings.image_of(namespace)
    await node.images.threads(node.images.set_auto_resize, image, request.auto_resize)
    disabled = not request.auto_resize
    return await commit(node, lambda state: rules.update(state, scope.nqn, request.nsid, disable_auto_resize=disabled))


@rpc.change
async def namespace_add_host(node: Node, request: pb.namespace_add_host_req) -> pb.req_status:
    entry = NamespaceHost(request.subsystem_nqn, request.nsid, request.host_nqn)
    return await commit(node, lambda state: rules.add_host(state, node.config.gateway, entry, request.force))


@rpc.change
async def namespace_delete_host(node: Node, request: pb.namespace_delete_host_req) -> pb.req_status:
    entry = NamespaceHost(request.subsystem_nqn, request.nsid, request.host_nqn)
    return await commit(node, lambda state: rules.delete_host(state, node.config.gateway, entry))
