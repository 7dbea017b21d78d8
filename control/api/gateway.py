"""The gateway's identity and logs, and the two calls that Ceph's monitor client makes."""

import errno
import re

from control import VERSION
from control.api.calls import done, enum_name, rpc
from control.api.listeners import active_sockets
from control.api.proto import gateway_pb2 as pb
from control.api.subsystems import describe
from control.ha.node import Node
from control.logs import LOGGER
from control.model.errors import require
from control.model.records import Namespace
from control.target.listeners import listen_address
from control.target.running import RunningTarget


def _version(text: str) -> tuple[int, ...] | None:
    match = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})\.([0-9]{1,9})", text)
    return tuple(map(int, match.groups())) if match else None


@rpc.read
async def get_gateway_info(node: Node, request: pb.get_gateway_info_req) -> pb.gateway_info:
    config, running = node.config.gateway, node.target
    theirs, ours = _version(request.cli_version), _version(VERSION)
    outdated = bool(theirs and ours and theirs < ours)
    complaint = f"The CLI, version {request.cli_version}, is older than the gateway, {VERSION}"
    return pb.gateway_info(
        status=errno.EINVAL if outdated else 0,
        bool_status=not outdated,
        error_message=complaint if outdated else "",
        cli_version=request.cli_version,
        version=VERSION,
        spdk_version=running.version if running else "",
        name=node.name,
        group=config.group,
        addr=config.addr,
        port=str(config.port),
        hostname=node.host_name,
        load_balancing_group=node.group_id,
        location=node.known_groups().get(node.group_id, ""),
        max_subsystems=config.max_subsystems,
        max_namespaces=config.max_namespaces,
        max_namespaces_per_subsystem=config.max_namespaces_per_subsystem,
        max_hosts=config.max_hosts,
        max_hosts_per_subsystem=config.max_hosts_per_subsystem,
        gateway_initialization_over=node.restored,
        io_stats_enabled=node.io_stats_enabled,
    )


@rpc.read
async def get_gateway_log_level(_node: Node, _request: pb.get_gateway_log_level_req) -> pb.gateway_log_level_info:
    return pb.gateway_log_level_info(log_level=pb.GwLogLevel.Name(LOGGER.level))


@rpc.change
async def set_gateway_log_level(_node: Node, request: pb.set_gateway_log_level_req) -> pb.req_status:
    LOGGER.setLevel(enum_name(pb.GwLogLevel, request.log_level, "log level").upper())
    return done()


@rpc.read
async def get_spdk_nvmf_log_flags_and_level(
    node: Node, request: pb.get_spdk_nvmf_log_flags_and_level_req
) -> pb.spdk_nvmf_log_flags_and_level_info:
    target = node.running()
    return pb.spdk_nvmf_log_flags_and_level_info(
        nvmf_log_flags=[
            pb.spdk_log_flag_info(name=name, enabled=enabled)
            for name, enabled in (await target.call("log_get_flags")).items()
            if request.all_log_flags or name.startswith("nvmf")
        ],
        log_level=await target.call("log_get_level"),
        log_print_level=await target.call("log_get_print_level"),
    )


async def _set_logs(
    target: RunningTarget, flag_method: str, extra_flags: list[str], level: str, print_level: str
) -> None:
    known = await target.call("log_get_flags")
    for flag in extra_flags:
        require(flag in known, f"SPDK has no log flag {flag!r}")
    for flag in [name for name in known if name.startswith("nvmf")] + extra_flags:
        await target.call(flag_method, flag=flag)
    if level:
        await target.call("log_set_level", level=level)
    if print_level:
        await target.call("log_set_print_level", level=print_level)


@rpc.change
async def set_spdk_nvmf_logs(node: Node, request: pb.set_spdk_nvmf_logs_req) -> pb.req_status:
    level = enum_name(pb.LogLevel, request.log_level, "log level") if request.HasField("log_level") else ""
    printed = enum_name(pb.LogLevel, request.print_level, "print level") if request.HasField("print_level") else ""
    await _set_logs(node.running(), "log_set_flag", list(request.extra_log_flags), level, printed)
    return done()


@rpc.change
async def disable_spdk_nvmf_logs(node: Node, request: pb.disable_spdk_nvmf_logs_req) -> pb.req_status:
    await _set_logs(node.running(), "log_clear_flag", list(request.extra_log_flags), "NOTICE", "INFO")
    return done()


@rpc.read
async def get_subsystems(node: Node, _request: pb.get_subsystems_req) -> pb.subsystems_info:
    """Gives no nonces: a monitor that had them would blocklist our clients by its own timers."""
    reply = pb.subsystems_info()
    for scope in (await node.store.fresh()).subsystems():
        subsystem = reply.subsystems.add(**describe(node, scope))
        for host in scope.named_hosts:
            subsystem.hosts.add(nqn=host.host_nqn)
        for socket, secure in active_sockets(node, scope.nqn).items():
            subsystem.listen_addresses.add(secure=secure, **listen_address(socket))
        for namespace in sorted(scope.all(Namespace), key=lambda each: each.nsid):
            subsystem.namespaces.add(
                nsid=namespace.nsid,
                name=namespace.bdev_name,
                bdev_name=namespace.bdev_name,
                uuid=namespace.uuid,
                nguid=namespace.uuid.replace("-", "").upper(),
                anagrpid=namespace.anagrpid,
                auto_visible=not namespace.no_auto_visible,
                hosts=scope.namespace_hosts.get(namespace.nsid, ()),
                rados_namespace_name=namespace.rados_namespace_name,
            )
    return reply


@rpc.change
async def set_ana_state(_node: Node, _request: pb.ana_info) -> pb.req_status:
    """Changes nothing, since it would bypass the fence. Its caller repeats it without pause until it gets 1."""
    return pb.req_status(status=1, error_message="Ignored: the gateways of the group decide ANA states themselves")
