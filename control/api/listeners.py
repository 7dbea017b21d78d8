import errno

from control.api.calls import OWNERSHIP_WAIT_SEC, commit_or_undo, commit_ownership_change, done, enum_name, rpc
from control.api.proto import gateway_pb2 as pb
from control.ha.node import Node
from control.model import names
from control.model.config import MAX_GATEWAYS
from control.model.errors import require
from control.model.records import Listener, Socket, Transport
from control.model.rules import listeners as rules
from control.model.state import Scope
from control.target import network
from control.target.listeners import socket_of


def address_family(address: str) -> pb.AddressFamily:
    return pb.ipv6 if ":" in address else pb.ipv4


def _address(request: pb.create_listener_req | pb.delete_listener_req) -> names.Address:
    address = names.parse_address(request.traddr)
    family = enum_name(pb.AddressFamily, request.adrfam, "address family")
    require(
        not request.HasField("adrfam") or family == f"ipv{address.version}", f"{address} is not an {family} address"
    )
    require("%" not in str(address), f"{address} has a scope, which an NVMe address cannot carry")
    return address


def _transport(request: pb.create_listener_req | pb.delete_listener_req) -> Transport:
    name = request.transport.upper()
    require(name in ("", "TCP", "RDMA"), f"Transport {request.transport!r} is neither TCP nor RDMA")
    return "RDMA" if name == "RDMA" else "TCP"


@rpc.change
async def create_listener(node: Node, request: pb.create_listener_req) -> pb.req_status:
    config, address = node.config.gateway, _address(request)
    port = request.trsvcid or rules.default_port(request.secure)
    names.check_port(port)
    listener = Listener(request.nqn, request.host_name, str(address), port, request.secure, _transport(request))
    here = listener.host_name == node.host_name
    rules.create(await node.store.fresh(), config, listener, request.force)
    require(here or not request.verify_host_name, f"This gateway's host name is {node.host_name}", errno.ENODEV)
    if here and config.verify_listener_ip and not (address.is_unspecified or address.is_loopback):
        require(str(address) in network.scan(), f"{node.host_name} has no address {address}", errno.EADDRNOTAVAIL)
    require(
        listener.transport == "TCP" or node.roster.upstream is None,
        "An upstream gateway is running in the group, and would take an RDMA listener for a TCP one",
    )
    outcome = await commit_or_undo(node, lambda state: rules.create(state, config, listener, request.force))
    if not here:
        running = any(member.host_name == listener.host_name for member in node.roster.live())
        return done("" if running else f"No gateway runs on {listener.host_name} now: it will listen when one does")
    await node.until_in_place(OWNERSHIP_WAIT_SEC)
    return outcome


@rpc.change
async def delete_listener(node: Node, request: pb.delete_listener_req) -> pb.req_status:
    nqn, host_name = request.nqn, request.host_name
    socket = Socket(str(_address(request)), request.trsvcid, _transport(request))
    names.check_port(request.trsvcid)
    require(request.force or host_name != names.ANY, "Deleting a listener from every host needs --force")
    state = await node.store.fresh()
    require(
        all(listener.socket != socket for listener in _automatic(node, state.existing(nqn))),
        "That listener comes from a network mask: delete the mask instead",
    )
    rules.delete(state, nqn, host_name, socket)
    if not request.force:
        require(
            host_name == node.host_name,
            f"{node.host_name} cannot see the connections of {host_name}: ask that gateway, or use --force",
            errno.ENOTEMPTY,
        )
        connected = await node.running().connections(nqn)
        require(
            not any(socket.covers(each.socket) for each in connected),
            f"Hosts are connected to {socket}: use --force to disconnect them",
            errno.ENOTEMPTY,
        )
    return await commit_ownership_change(node, lambda state: rules.delete(state, nqn, host_name, socket))


def _automatic(node: Node, scope: Scope) -> list[Listener]:
    """Worked out from each gateway's addresses, so they are listed as soon as the mask is stored."""
    addresses = {member.host_name: member.report.addresses for member in node.roster.live()}
    if node.target:
        addresses[node.host_name] = node.target.addresses()
    config = node.config.gateway
    return [each for host_name, own in addresses.items() for each in rules.automatic(config, scope, host_name, own)]


def active_sockets(node: Node, nqn: str) -> dict[Socket, bool]:
    """This gateway's, and whether each has TLS."""
    return node.target.sockets(nqn) if node.target else {}


def _is_active(node: Node, listener: Listener) -> bool:
    if listener.host_name == node.host_name:
        return listener.socket in active_sockets(node, listener.subsystem_nqn)
    there = (member.report for member in node.roster.live() if member.host_name == listener.host_name)
    paths = (path for report in there for path in report.paths.get(listener.subsystem_nqn, ()))
    return any(listener.socket.covers(path.socket) for path in paths)


def _describe(node: Node, listener: Listener, manual: bool) -> pb.listener_info:
    return pb.listener_info(
        host_name=listener.host_name,
        trtype=listener.transport,
        adrfam=address_family(listener.traddr),
        traddr=listener.traddr,
        trsvcid=listener.trsvcid,
        secure=listener.secure,
        active=_is_active(node, listener),
        manual=manual,
    )


@rpc.read
async def list_listeners(node: Node, request: pb.list_listeners_req) -> pb.listeners_info:
    scope = (await node.store.fresh()).existing(request.subsystem)
    stored = [_describe(node, listener, True) for listener in sorted(scope.all(Listener), key=lambda each: each.key)]
    return pb.listeners_info(listeners=stored + [_describe(node, each, False) for each in _automatic(node, scope)])


@rpc.read
async def show_gateway_listeners_info(
    node: Node, request: pb.show_gateway_listeners_info_req
) -> pb.gateway_listeners_info:
    scope = (await node.store.fresh()).existing(request.subsystem_nqn)
    reply, sockets = pb.gateway_listeners_info(), active_sockets(node, scope.nqn)
    if not sockets:
        return reply
    stored = {listener.socket for listener in scope.all(Listener) if listener.host_name == node.host_name}
    for entry in await node.running().call("nvmf_subsystem_get_listeners", nqn=scope.nqn):
        socket = socket_of(entry["address"])
        listener = Listener(
            scope.nqn, node.host_name, socket.address, socket.port, sockets.get(socket, False), socket.transport
        )
        states = [
            pb.ana_group_state(grp_id=group["ana_group"], state=group["ana_state"].upper())
            for group in entry["ana_states"][:MAX_GATEWAYS]
        ]
        reply.gw_listeners.add(listener=_describe(node, listener, socket in stored), lb_states=states)
    return reply
