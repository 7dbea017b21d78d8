import errno
import secrets
from typing import Any

from control.api.calls import (
    APPLY_WAIT_SEC,
    OWNERSHIP_WAIT_SEC,
    commit,
    commit_ownership_change,
    done,
    rpc,
)
from control.api.exports import commit_deletion
from control.api.hosts import seal_dhchap_key
from control.api.listeners import active_sockets
from control.api.proto import gateway_pb2 as pb
from control.ha.node import Node
from control.model import names
from control.model.errors import require
from control.model.records import DEFAULT_KMIP_PORT, KmipEndpoint, Namespace, Socket, Subsystem
from control.model.roster import controller_ids
from control.model.rules import subsystems as rules
from control.model.rules.listeners import masks_in_effect
from control.model.state import Scope
from control.store.configuration import Plan
from control.store.secrets import LOST_KEY


@rpc.change
async def create_subsystem(node: Node, request: pb.create_subsystem_req) -> pb.subsys_status:
    config = node.config.gateway
    require(request.enable_ha, "A subsystem must be created with enable_ha")
    nqn = rules.final_nqn(config, request.subsystem_nqn, not request.no_group_append)
    key = seal_dhchap_key(node, "The subsystem's DH-HMAC-CHAP key", request.dhchap_key)
    subsystem = Subsystem(
        nqn,
        serial_number=request.serial_number or f"Ceph{secrets.randbelow(10**14 - 2) + 2}",
        max_namespaces=request.max_namespaces or config.max_namespaces_per_subsystem,
        dhchap_key=key.text,
        key_encrypted=key.encrypted,
        network_mask=tuple(request.network_mask),
        secure_listeners=request.secure_listeners,
        port=request.port,
        model_name=request.model_name,
        use_group_config_network_masks=request.use_group_config_network_masks,
    )
    rescan = subsystem.listens_by_mask
    outcome = await _commit_networks(node, lambda state: rules.create(state, config, subsystem), rescan)
    outcome = done(outcome.error_message, _lack_of_masks(node, subsystem.use_group_config_network_masks))
    return pb.subsys_status(nqn=nqn, error_message=outcome.error_message)


def _lack_of_masks(node: Node, needed: bool) -> str:
    lacking = needed and not node.config.gateway.listener_network_masks
    return "This gateway has no [gateway] listener_network_masks, so it does not listen" if lacking else ""


async def _commit_networks(node: Node, plan: Plan, rescan: bool) -> pb.req_status:
    if rescan and node.target:
        node.target.rescan_addresses()
    return await commit_ownership_change(node, plan)


@rpc.change
async def delete_subsystem(node: Node, request: pb.delete_subsystem_req) -> pb.req_status:
    return await commit_deletion(
        node, lambda state: rules.delete(state, request.subsystem_nqn, request.force, request.i_am_sure)
    )


def describe(node: Node, scope: Scope) -> dict[str, Any]:
    """The fields that both of upstream's descriptions of a subsystem have."""
    subsystem, ids = scope.subsystem, controller_ids(node.group_id or 1)
    return {
        "nqn": scope.nqn,
        "subtype": "NVMe",
        "serial_number": subsystem.serial_number,
        "model_number": subsystem.model,
        "min_cntlid": ids[0],
        "max_cntlid": ids[-1],
        "max_namespaces": subsystem.max_namespaces,
        "allow_any_host": scope.allows_any_host,
        "has_dhchap_key": bool(subsystem.dhchap),
        "network_mask": masks_in_effect(node.config.gateway, subsystem),
        "use_group_config_network_masks": subsystem.use_group_config_network_masks or None,
    }


@rpc.read
async def list_subsystems(node: Node, request: pb.list_subsystems_req) -> pb.subsystems_info_cli:
    state = await node.store.fresh()
    nqn = request.subsystem_nqn
    require(not nqn or state.scope(nqn).exists, f"There is no subsystem {nqn!r}", errno.ENODEV)
    return pb.subsystems_info_cli(
        subsystems=[
            pb.subsystem_cli(
                enable_ha=True,
                namespace_count=scope.count(Namespace),
                created_without_key=scope.subsystem.dhchap_key == LOST_KEY,
                **describe(node, scope),
            )
            for scope in sorted(state.selected(nqn), key=lambda scope: scope.nqn)
            if request.serial_number in ("", scope.subsystem.serial_number)
        ]
    )


@rpc.change
async def change_subsystem_key(node: Node, request: pb.change_subsystem_key_req) -> pb.req_status:
    key = seal_dhchap_key(node, "The subsystem's DH-HMAC-CHAP key", request.dhchap_key)
    return await commit(node, lambda state: rules.change_key(state, request.subsystem_nqn, key))


@rpc.change
async def add_subsystem_network(node: Node, request: pb.add_subsystem_network_req) -> pb.req_status:
    nqn, mask = request.subsystem_nqn, request.network_mask
    return await _commit_networks(
        node, lambda state: rules.add_network(state, node.config.gateway, nqn, mask), rescan=bool(mask)
    )


@rpc.change
async def del_subsystem_network(node: Node, request: pb.del_subsystem_network_req) -> pb.req_status:
    nqn, mask = request.subsystem_nqn, request.network_mask
    return await _commit_networks(node, lambda state: rules.delete_network(state, nqn, mask), rescan=False)


def _differences(before: set[Socket], after: set[Socket]) -> dict[str, Any]:
    return {"added": list(map(str, sorted(after - before))), "removed": list(map(str, sorted(before - after)))}


@rpc.change
async def set_subsystem_use_group_config_network_masks(
    node: Node, request: pb.set_subsystem_use_group_config_network_masks_req
) -> pb.set_subsystem_use_group_config_network_masks_status:
    nqn, use = request.subsystem_nqn, request.use_group_config_network_masks
    again = use and (await node.store.fresh()).existing(nqn).subsystem.use_group_config_network_masks
    before = set(active_sockets(node, nqn))
    outcome = await _commit_networks(
        node, lambda state: rules.use_group_masks(state, node.config.gateway, nqn, use), use
    )
    outcome = done(outcome.error_message, _lack_of_masks(node, use), f"{nqn} used them already" if again else "")
    return pb.set_subsystem_use_group_config_network_masks_status(
        error_message=outcome.error_message, **_differences(before, set(active_sockets(node, nqn)))
    )


@rpc.change
async def gw_refresh_network(node: Node, request: pb.gw_refresh_network_req) -> pb.gw_refresh_network_status:
    scope = (await node.store.fresh()).existing(request.subsystem_nqn)
    require(scope.subsystem.listens_by_mask, f"{scope.nqn} has no network mask", errno.ENOENT)
    running = node.running()
    before = set(running.sockets(scope.nqn))
    await running.rescan_addresses_and_wait(APPLY_WAIT_SEC)
    await node.until_in_place(OWNERSHIP_WAIT_SEC)
    return pb.gw_refresh_network_status(**_differences(before, set(running.sockets(scope.nqn))))


def _endpoints(
    request: pb.add_kmip_server_endpoints_req | pb.del_kmip_server_endpoints_req,
) -> tuple[KmipEndpoint, ...]:
    endpoints = tuple(
        KmipEndpoint(
            request.subsystem_nqn,
            request.server_name,
            entry.address,
            entry.port if entry.HasField("port") else DEFAULT_KMIP_PORT,
        )
        for entry in request.endpoints
    )
    rules.check_kmip_endpoints(endpoints)
    return endpoints


@rpc.change
async def add_kmip_server_endpoints(node: Node, request: pb.add_kmip_server_endpoints_req) -> pb.req_status:
    endpoints = _endpoints(request)
    change = await node.store.commit(lambda state: rules.add_kmip_endpoints(state, endpoints))
    return done(
        *(f"{names.endpoint(e.address, e.port)} was there already" for e in endpoints if e not in change.put),
        *(f"This gateway lacks {path}" for path in node.key_servers.missing_files(request.server_name)),
    )


@rpc.change
async def del_kmip_server_endpoints(node: Node, request: pb.del_kmip_server_endpoints_req) -> pb.req_status:
    endpoints = _endpoints(request)
    change = await node.store.commit(lambda state: rules.delete_kmip_endpoints(state, endpoints, request.force))
    return done(*(f"{names.endpoint(e.address, e.port)} was not there" for e in endpoints if e not in change.drop))


@rpc.read
async def list_kmip_server_endpoints(
    node: Node, request: pb.list_kmip_server_endpoints_req
) -> pb.kmip_server_endpoints_info:
    return pb.kmip_server_endpoints_info(
        endpoints=[
            pb.kmip_server_endpoint_cli(
                subsystem_nqn=scope.nqn, server_name=entry.server_name, address=entry.address, port=entry.port
            )
            for scope in (await node.store.fresh()).selected(request.subsystem_nqn)
            for entry in scope.all(KmipEndpoint)
            if request.server_name in ("", names.ANY, entry.server_name)
        ]
    )
