from typing import Any

from control.api.calls import commit, commit_or_undo, done, rpc
from control.api.proto import gateway_pb2 as pb
from control.ha.node import Node
from control.model import names
from control.model.records import Host, Secret
from control.model.rules import hosts as rules
from control.model.state import Scope

UNCHANGED_KEY = "-"


def seal_dhchap_key(node: Node, what: str, key: str) -> Secret:
    if key and node.config.gateway.verify_keys:
        names.check_dhchap_key(what, key)
    return _seal(node, key)


def _seal(node: Node, key: str) -> Secret:
    return node.vault.seal(key, for_upstream=node.roster.upstream is not None)


@rpc.change
async def add_host(node: Node, request: pb.add_host_req) -> pb.req_status:
    config = node.config.gateway
    if request.psk and config.verify_keys:
        names.check_psk(request.psk)
    host = Host.with_secrets(
        request.subsystem_nqn,
        request.host_nqn,
        _seal(node, request.psk),
        seal_dhchap_key(node, "The DH-HMAC-CHAP key", request.dhchap_key),
        seal_dhchap_key(node, "The DH-HMAC-CHAP controller key", request.dhchap_ctrlr_key),
    )
    return await commit_or_undo(node, lambda state: rules.add(state, config, host))


@rpc.change
async def remove_host(node: Node, request: pb.remove_host_req) -> pb.req_status:
    nqn, host_nqn, keep = request.subsystem_nqn, request.host_nqn, request.keep_connections
    outcome = await commit(node, lambda state: rules.remove(state, nqn, host_nqn, request.force, keep))
    if keep:
        return done(outcome.error_message, f"Host {host_nqn} keeps its connections, but cannot make new ones")
    return outcome


@rpc.change
async def set_keep_host_connected(node: Node, request: pb.set_keep_host_connected_req) -> pb.req_status:
    config, keep = node.config.gateway, request.keep_connected or not request.HasField("keep_connected")
    return await commit(
        node, lambda state: rules.keep_connected(state, config, request.subsystem_nqn, request.host_nqn, keep)
    )


@rpc.change
async def change_host_key(node: Node, request: pb.change_host_key_req) -> pb.req_status:
    dhchap, controller = (
        None if key == UNCHANGED_KEY else seal_dhchap_key(node, what, key)
        for what, key in (
            ("The DH-HMAC-CHAP key", request.dhchap_key),
            ("The DH-HMAC-CHAP controller key", request.dhchap_ctrlr_key),
        )
    )
    nqn, host_nqn = request.subsystem_nqn, request.host_nqn
    return await commit(node, lambda state: rules.change_keys(state, nqn, host_nqn, dhchap, controller))


def describe_keys(scope: Scope, host_nqn: str) -> dict[str, Any]:
    host = scope.get(Host, host_nqn) or Host(scope.nqn, host_nqn)
    origin = pb.host_specific if host.controller else pb.subsystem_implicit if scope.subsystem.dhchap else pb.no_key
    return {"use_psk": bool(host.tls), "use_dhchap": bool(host.dhchap), "dhchap_controller_origin": origin}


@rpc.read
async def list_hosts(node: Node, request: pb.list_hosts_req) -> pb.hosts_info:
    scope = (await node.store.fresh()).existing(request.subsystem)
    running = node.target
    timed_out = running.timed_out(scope.nqn, request.clear_alerts) if running else set()
    return pb.hosts_info(
        subsystem_nqn=scope.nqn,
        allow_any_host=scope.allows_any_host,
        hosts=[
            pb.host(nqn=nqn, disconnected_due_to_keepalive_timeout=nqn in timed_out, **describe_keys(scope, nqn))
            for nqn in sorted(host.host_nqn for host in scope.named_hosts)
        ],
    )
