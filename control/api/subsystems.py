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
from control.api.proto import gateway_pb2 as pb
from control.ha.node import Node
from control.model import names
from control.model.errors import require
from control.model.records import DEFAULT_KMIP_PORT, MODEL_NUMBER, KmipEndpoint, Namespace, Subsystem
from control.model.roster import controller_ids
from control.model.rules import subsystems as rules
from control.model.state import Scope
from control.store.configuration import Plan
from control.store.secrets import LOST_KEY


@rpc.change
async def create_subsystem(node: Node, request: pb.create_subsystem_req) -> pb.subsys_status:
    config = node.config.gateway
    require(request.enable_ha, "A subsystem must be created with enable_ha")
    nqn = rules.final_nqn(config, request.subsystem_nqn, not request.no_group_append)
    rules.check_max_namespaces(config, request.max_namespaces)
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
    )
    rescan = bool(subsystem.network_mask)
    outcome = await _commit_networks(node, lambda state: rules.create(state, config, subsystem), rescan)
    return pb.subsys_status(nqn=nqn, error_message=outcome.error_message)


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
        "model_number": MODEL_NUMBER,
        "min_cntlid": ids[0],
        "max_cntlid": ids[-1],
        "max_namespaces": subsystem.max_namespaces,
        "allow_any_host": scope.allows_any_host,
        "has_dhchap_key": bool(subsystem.dhchap),
        "network_mask": subsystem.network_mask,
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


@rpc.change
async def gw_refresh_network(node: Node, request: pb.gw_refresh_network_req) -> pb.gw_refresh_network_status:
    scope = (await node.store.fresh()).existing(request.subsystem_nqn)
    require(scope.subsystem.network_mask, f"{scope.nqn} has no network mask", errno.ENOENT)
    running = node.running()
    before = set(running.sockets(scope.nqn))
    await running.rescan_addresses_and_wait(APPLY_WAIT_SEC)
    await node.until_in_place(OWNERSHIP_WAIT_SEC)
    after = set(running.sockets(scope.nqn))
    return pb.gw_refresh_network_status(
        added=[str(socket) for socket in sorted(after - before)],
        removed=[str(socket) for socket in sorted(before - after)],
    )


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
    change = await node.store.commit(lambda state: rules.delete_kmip_endpoints(state, endpoints))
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
