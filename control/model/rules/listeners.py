import errno
from collections.abc import Iterable

from control.model import names
from control.model.config import GatewaySection
from control.model.errors import require
from control.model.records import DEFAULT_PORT, DEFAULT_SECURE_PORT, Listener, Socket, Subsystem
from control.model.state import Change, Scope, State

# SPDK's limit for one subsystem in one target.
MAX_LISTENERS_PER_GATEWAY = 16


def default_port(secure: bool) -> int:
    return DEFAULT_SECURE_PORT if secure else DEFAULT_PORT


def masks_in_effect(config: GatewaySection, subsystem: Subsystem) -> tuple[str, ...]:
    if subsystem.use_group_config_network_masks and config.listener_network_masks:
        return tuple(map(str, names.parse_networks(config.listener_network_masks)))
    return subsystem.network_mask


def automatic(config: GatewaySection, scope: Scope, host_name: str, addresses: Iterable[str]) -> list[Listener]:
    """The listeners that a subsystem's network masks give a gateway with these addresses. They are not stored."""
    subsystem = scope.subsystem
    if not (networks := [names.parse_network(mask) for mask in masks_in_effect(config, subsystem)]):
        return []
    port = subsystem.port or default_port(subsystem.secure_listeners)
    stored = {listener.socket for listener in scope.all(Listener) if listener.host_name == host_name}
    return [
        Listener(scope.nqn, host_name, address, port, subsystem.secure_listeners)
        for address in addresses
        if Socket(address, port) not in stored and any(names.parse_address(address) in network for network in networks)
    ]


def check_automatic_listeners(config: GatewaySection, subsystem: Subsystem) -> None:
    for mask in subsystem.network_mask:
        names.parse_network(mask)
    require(
        not (config.force_tls and subsystem.listens_by_mask) or subsystem.secure_listeners,
        "This gateway has force_tls set: a network mask needs --secure-listeners",
    )
    require(
        not (subsystem.network_mask and subsystem.use_group_config_network_masks),
        f"{subsystem.subsystem_nqn} can have network masks of its own or the group's, not both",
    )


def create(state: State, config: GatewaySection, listener: Listener, force: bool) -> Change:
    scope = state.existing(listener.subsystem_nqn)
    names.check_host_name("The host name", listener.host_name)
    require(not scope.subsystem.use_group_config_network_masks, f"{scope.nqn} listens by the group's network masks")
    where = listener.socket
    require(not (listener.secure and listener.transport == "RDMA"), "TLS is for TCP listeners only")
    require(listener.secure or not config.force_tls, "This gateway has force_tls set: add --secure")
    require(
        not (listener.secure and scope.allows_any_host),
        "A subsystem that is open to any host cannot have a secure listener: remove host '*' first",
    )
    place = listener.host_name, where
    require(place not in scope.listening, f"{scope.nqn} already listens on {where}", errno.EEXIST)
    require(
        sum(other.host_name == listener.host_name for other in scope.all(Listener)) < MAX_LISTENERS_PER_GATEWAY,
        f"A subsystem can have at most {MAX_LISTENERS_PER_GATEWAY} listeners on one gateway",
        errno.E2BIG,
    )
    opposite = not listener.secure
    clash = next((other.nqn for other in state.subsystems() if other.listening.get(place) is opposite), "")
    require(
        force or not clash,
        f"{clash} listens on {where} {'with' if opposite else 'without'} TLS: use another port",
        errno.EBUSY,
    )
    return Change(put=(listener,))


def delete(state: State, nqn: str, host_name: str, socket: Socket) -> Change:
    found = tuple(
        listener
        for listener in state.existing(nqn).all(Listener)
        if listener.socket == socket and host_name in (names.ANY, listener.host_name)
    )
    require(found, f"{nqn} has no listener on {socket} for host {host_name!r}", errno.ENOENT)
    return Change(drop=found)
