import errno

from control.model import names
from control.model.config import GatewaySection
from control.model.errors import GatewayError, require
from control.model.names import ANY
from control.model.records import Host, KeptHost, Listener, NamespaceHost, Secret
from control.model.state import Change, Scope, State

_OPEN_WITH_KEY = "Keys cannot be used on a subsystem that is open to any host"


def add(state: State, config: GatewaySection, host: Host) -> Change:
    scope = state.existing(host.subsystem_nqn)
    if host.host_nqn == ANY:
        _check_opening(scope, host)
    else:
        names.check_nqn("The host NQN", host.host_nqn, config.verify_nqns)
        require(not scope.get(Host, host.host_nqn), f"Host {host.host_nqn} is already added", errno.EEXIST)
        require(host.tls or not config.force_tls, "This gateway has force_tls set: the host needs a PSK", errno.ENOKEY)
        _check_keys(scope, host, errno.EKEYREJECTED)
        require(
            len(scope.named_hosts) < config.max_hosts_per_subsystem,
            f"{scope.nqn} already has {config.max_hosts_per_subsystem} hosts (max_hosts_per_subsystem)",
            errno.E2BIG,
        )
        require(
            sum(len(other.named_hosts) for other in state.subsystems()) < config.max_hosts,
            f"The group already has {config.max_hosts} hosts (max_hosts)",
            errno.E2BIG,
        )
    kept = scope.get(KeptHost, host.host_nqn)
    return Change(put=(host,), drop=(kept,) if kept else ())


def _check_opening(scope: Scope, host: Host) -> None:
    require(not host.tls, "A PSK needs a specific host NQN")
    require(not (host.dhchap or host.controller), "A DH-HMAC-CHAP key needs a specific host NQN", errno.EACCES)
    require(not scope.allows_any_host, f"{scope.nqn} is already open to any host", errno.EEXIST)
    keyed = scope.subsystem.dhchap or any(other.dhchap for other in scope.named_hosts)
    require(not keyed, f"{_OPEN_WITH_KEY}: delete the DH-HMAC-CHAP keys first", errno.EACCES)
    automatic = scope.subsystem.secure_listeners and scope.subsystem.listens_by_mask
    require(
        not automatic and not any(listener.secure for listener in scope.all(Listener)),
        "A subsystem with secure listeners cannot be open to any host",
    )


def _check_keys(scope: Scope, host: Host, conflict_code: int) -> None:
    shared = scope.subsystem.dhchap
    require(
        not (scope.allows_any_host and (host.dhchap or host.controller)),
        f"{_OPEN_WITH_KEY}: remove host '*' first",
        errno.EACCES,
    )
    require(not (shared and host.controller), "The subsystem's key already is the controller key", conflict_code)
    require(
        host.dhchap or not (shared or host.controller),
        "A host needs a DH-HMAC-CHAP key when its controller or its subsystem has one",
        errno.ENOKEY,
    )


def remove(state: State, nqn: str, host_nqn: str, force: bool, keep_connections: bool) -> Change:
    scope = state.existing(nqn)
    require(host_nqn, "The host NQN is missing")
    require(host_nqn != ANY or not keep_connections, "Connections can be kept only for a specific host NQN")
    host, kept = scope.get(Host, host_nqn), scope.get(KeptHost, host_nqn)
    if host is None:
        raise GatewayError(errno.ENOENT, f"{nqn} has no host {host_nqn!r}")
    for listed in scope.all(NamespaceHost):
        relies = not scope.get(Host, listed.host_nqn) if host_nqn == ANY else listed.host_nqn == host_nqn
        require(
            force or not relies,
            f"Namespace {listed.nsid} is visible to host {listed.host_nqn}: remove it there first, or use --force",
            errno.EACCES,
        )
    if keep_connections:
        return Change(put=(KeptHost(nqn, host_nqn),), drop=(host,))
    return Change(drop=(host, kept) if kept else (host,))


def keep_connected(state: State, config: GatewaySection, nqn: str, host_nqn: str, keep: bool) -> Change:
    state.existing(nqn)
    names.check_nqn("The host NQN", host_nqn, config.verify_nqns)
    kept = (KeptHost(nqn, host_nqn),)
    return Change(put=kept) if keep else Change(drop=kept)


def change_keys(state: State, nqn: str, host_nqn: str, dhchap: Secret | None, controller: Secret | None) -> Change:
    """None keeps a key as it is."""
    scope = state.existing(nqn)
    require(host_nqn != ANY, "A DH-HMAC-CHAP key needs a specific host NQN")
    if (old := scope.get(Host, host_nqn)) is None:
        raise GatewayError(errno.ENODEV, f"{nqn} has no host {host_nqn!r}")
    require(
        not (dhchap is None and controller == Secret() and scope.subsystem.dhchap),
        "The controller key is the subsystem's: delete it there",
    )
    dhchap = old.dhchap if dhchap is None else dhchap
    controller = old.controller if controller is None else controller
    host = Host.with_secrets(nqn, host_nqn, old.tls, dhchap, controller)
    _check_keys(scope, host, errno.EINVAL)
    return Change(put=(host,))
