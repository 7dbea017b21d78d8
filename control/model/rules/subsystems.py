import errno
from collections.abc import Mapping

from msgspec.structs import replace

from control.model import names
from control.model.config import GatewaySection
from control.model.errors import require
from control.model.rates import check_limits
from control.model.records import MAX_NSID, KmipEndpoint, Limits, Listener, Namespace, Secret, Subsystem
from control.model.rules.listeners import check_automatic_listeners
from control.model.rules.procedures import check_deletable
from control.model.state import Change, Scope, State

MAX_SERIAL_BYTES = 20
MAX_MODEL_BYTES = 40


def final_nqn(config: GatewaySection, nqn: str, append_group: bool) -> str:
    names.check_nqn("The subsystem NQN", nqn, config.verify_nqns)
    if append_group and config.group:
        nqn += "." + config.group.replace("_", "-")
    # The target checks the syntax of a subsystem's NQN whatever verify_nqns says.
    names.check_nqn("The subsystem NQN", nqn, strict=True)
    return nqn


def create(state: State, config: GatewaySection, subsystem: Subsystem) -> Change:
    nqn, serial = subsystem.subsystem_nqn, subsystem.serial_number
    names.check_text("The serial number", serial, MAX_SERIAL_BYTES)
    require(serial.isascii(), f"The serial number {serial!r} is not ASCII")
    names.check_text("The model name", subsystem.model_name, MAX_MODEL_BYTES)
    require(subsystem.model_name.isascii(), f"The model name {subsystem.model_name!r} is not ASCII")
    require(subsystem.max_namespaces <= MAX_NSID, f"A subsystem can have at most {MAX_NSID} namespaces")
    if subsystem.port:
        names.check_port(subsystem.port)
    require(not state.scope(nqn).exists, f"Subsystem {nqn} already exists", errno.EEXIST)
    others = state.subsystems()
    twin = next((other.nqn for other in others if other.subsystem.serial_number == serial), "")
    require(not twin, f"Serial number {serial} is used by {twin}", errno.EEXIST)
    require(
        len(others) < config.max_subsystems,
        f"The group already has {config.max_subsystems} subsystems (max_subsystems)",
        errno.E2BIG,
    )
    check_automatic_listeners(config, subsystem)
    # Leftovers of an earlier subsystem of this name must not grant access to the new one.
    return Change(put=(subsystem,), drop=state.scope(nqn).records())


def delete(state: State, nqn: str, force: bool, confirmed: bool) -> Change:
    require(nqn != names.DISCOVERY_NQN, "The discovery subsystem cannot be deleted")
    scope = state.existing(nqn)
    namespaces = scope.all(Namespace)
    require(
        force or not namespaces,
        f"Subsystem {nqn} still has {len(namespaces)} namespaces: delete them first, or use --force",
        errno.EBUSY,
    )
    for namespace in namespaces:
        check_deletable(namespace)
        require(
            confirmed or not namespace.trash_image,
            f"Deleting namespace {namespace.nsid} also deletes image {namespace.image}: confirm with --i-am-sure",
        )
    return Change(drop=scope.records())


def change_key(state: State, nqn: str, key: Secret) -> Change:
    scope = state.existing(nqn)
    if key:
        require(
            not scope.allows_any_host,
            "A subsystem that is open to any host cannot have a DH-HMAC-CHAP key: remove host '*' first",
            errno.EACCES,
        )
        for host in scope.named_hosts:
            require(not host.controller, f"Host {host.host_nqn} has a controller key of its own: delete that first")
            require(host.dhchap, f"Host {host.host_nqn} has no DH-HMAC-CHAP key: give it one first")
    return Change(put=(replace(scope.subsystem, dhchap_key=key.text, key_encrypted=key.encrypted),))


def set_qos(state: State, nqn: str, limits: Mapping[str, int]) -> Change:
    """Limits that are not named stay as they are."""
    subsystem = state.existing(nqn).subsystem
    check_limits(limits)
    qos = replace(subsystem.qos or Limits(), **limits)
    return Change(put=(replace(subsystem, qos=None if qos == Limits() else qos),))


def add_network(state: State, config: GatewaySection, nqn: str, mask: str) -> Change:
    network = names.parse_network(mask)
    scope = state.existing(nqn)
    if network in map(names.parse_network, scope.subsystem.network_mask):
        return Change()
    return _listen_by_mask(config, scope, replace(scope.subsystem, network_mask=(*scope.subsystem.network_mask, mask)))


def use_group_masks(state: State, config: GatewaySection, nqn: str, use: bool) -> Change:
    scope = state.existing(nqn)
    if scope.subsystem.use_group_config_network_masks == use:
        return Change()
    if not use:
        return Change(put=(replace(scope.subsystem, use_group_config_network_masks=False, network_mask=()),))
    require(not scope.count(Listener), f"{nqn} has listeners of its own: delete them first")
    return _listen_by_mask(config, scope, replace(scope.subsystem, use_group_config_network_masks=True))


def _listen_by_mask(config: GatewaySection, scope: Scope, subsystem: Subsystem) -> Change:
    check_automatic_listeners(config, subsystem)
    require(
        not (subsystem.secure_listeners and scope.allows_any_host),
        "A subsystem that is open to any host cannot have secure listeners: remove host '*' first",
    )
    return Change(put=(subsystem,))


def delete_network(state: State, nqn: str, mask: str) -> Change:
    network = names.parse_network(mask)
    subsystem = state.existing(nqn).subsystem
    require(not subsystem.use_group_config_network_masks, f"{nqn} listens by the group's network masks")
    masks = tuple(other for other in subsystem.network_mask if names.parse_network(other) != network)
    return Change(put=(replace(subsystem, network_mask=masks),)) if masks != subsystem.network_mask else Change()


def check_kmip_endpoints(endpoints: tuple[KmipEndpoint, ...]) -> None:
    require(endpoints, "No KMIP endpoint was given")
    for endpoint in endpoints:
        # The server's name becomes a folder name.
        name = endpoint.server_name
        names.check_key_part("The KMIP server name", name)
        require("/" not in name and name.strip(". "), f"{name!r} is not a valid KMIP server name")
        if ":" in endpoint.address:
            names.parse_address(endpoint.address)
        else:
            names.check_host_name("The KMIP address", endpoint.address)
        names.check_port(endpoint.port)


def add_kmip_endpoints(state: State, endpoints: tuple[KmipEndpoint, ...]) -> Change:
    scope = state.existing(endpoints[0].subsystem_nqn)
    for other in scope.all(KmipEndpoint):
        require(
            other.server_name == endpoints[0].server_name,
            f"Subsystem {scope.nqn} uses KMIP server {other.server_name}, and can have only one",
            errno.EADDRINUSE,
        )
    return Change(put=tuple(entry for entry in endpoints if not scope.get(KmipEndpoint, *entry.parts)))


def delete_kmip_endpoints(state: State, endpoints: tuple[KmipEndpoint, ...], force: bool) -> Change:
    scope = state.existing(endpoints[0].subsystem_nqn)
    found = {entry for entry in endpoints if scope.get(KmipEndpoint, *entry.parts)}
    if found and len(found) == scope.count(KmipEndpoint) and not force:
        require(
            not any(namespace.encryption for namespace in scope.all(Namespace)),
            f"The encrypted namespaces of {scope.nqn} would have no key server: add another endpoint, or use --force",
            errno.EBUSY,
        )
    return Change(drop=tuple(found))
