"""Replies as text. In a pipe, a table has the columns that upstream's CLI prints, in the same order."""

import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter, itemgetter
from typing import Any

from control.api.proto import gateway_pb2 as pb
from control.cli.output import Output
from control.cli.table import Column
from control.cli.values import ANY, endpoint, rounded_size

ABSENT = "<n/a>"
KEY_ORIGINS = {pb.no_key: "No Key", pb.host_specific: "Host Specific", pb.subsystem_implicit: "Subsystem Implicit"}


def image_path(pool: str, rados_namespace: str, image: str) -> str:
    return "/".join(filter(None, (pool, rados_namespace, image)))


def _lines(*texts: object) -> str:
    return "\n".join(str(text) for text in texts if text)


def _scope(args: Namespace) -> str:
    return "all subsystems" if args.subsystem in (None, "", ANY) else f"subsystem {args.subsystem}"


def _if_any(header: str, field: str, rows: Iterable[Any]) -> list[Column]:
    return [Column(header, field)] if any(getattr(row, field) for row in rows) else []


def gateway_info(out: Output, args: Namespace, info: Any) -> None:
    out.line(f"CLI's version: {info.cli_version}")
    facts = {
        "version": info.version,
        "name": info.name,
        "location": info.location or "<default>",
        "group": info.group,
        "host name": info.hostname,
        "load balancing group": str(info.load_balancing_group),
        "address": info.addr,
        "port": info.port,
        "max subsystems": info.max_subsystems,
        "max hosts": info.max_hosts,
        "max namespaces": info.max_namespaces,
        "max namespaces per subsystem": info.max_namespaces_per_subsystem,
        "max hosts per subsystem": info.max_hosts_per_subsystem,
    }
    out.line(_lines(*(f"Gateway's {name}: {value}" for name, value in facts.items() if value)))
    if not info.gateway_initialization_over:
        out.line("Gateway's initialization is still in progress")
    out.line(f"Gateway's IO statistics is {'enabled' if info.io_stats_enabled else 'disabled'}")
    if info.spdk_version:
        out.line(f"SPDK version: {info.spdk_version}")


def gateway_log_level(out: Output, args: Namespace, reply: Any) -> None:
    out.line(f'Gateway log level is "{pb.GwLogLevel.Name(reply.log_level)}"')


def spdk_log_level(out: Output, args: Namespace, reply: Any) -> None:
    for flag in reply.nvmf_log_flags:
        out.line(f'SPDK log flag "{flag.name}" is {"enabled" if flag.enabled else "disabled"}')
    out.line(f"SPDK log level is {pb.LogLevel.Name(reply.log_level)}")
    out.line(f"SPDK log print level is {pb.LogLevel.Name(reply.log_print_level)}")


def threads(out: Output, args: Namespace, reply: Any) -> None:
    columns = [Column("Name", "name"), Column("Busy", "busy"), Column("Idle", "idle")]
    out.table(f"NVMf thread statistics for gateway (tick: {reply.tick_rate})", columns, reply.threads, "No threads")


def poll_groups(out: Output, args: Namespace, reply: Any) -> None:
    columns = [
        Column("Poll\nGroup", "name"),
        Column("Tick\nRate", lambda _: reply.tick_rate, 3),
        Column("Admin\nQPairs", "admin_qpairs", 1),
        Column("IO\nQPairs", "io_qpairs", 1),
        Column("Current\nAdmin\nQPairs", "current_admin_qpairs"),
        Column("Current\nIO\nQPairs", "current_io_qpairs"),
        Column("Pending\nBdev\nIO", "pending_bdev_io"),
        Column("Completed\nNVMe\nIO", "completed_nvme_io"),
        Column("Transports", lambda group: ", ".join(item.trtype for item in group.transports), 2),
    ]
    out.table("NVMf statistics for gateway", columns, reply.poll_groups, "No poll groups")


def refreshed_network(out: Output, args: Namespace, reply: Any) -> None:
    out.line(f"Refreshed configured network masks for subsystem {args.subsystem} on this gateway: Successful")
    for label, addresses in (("Added", reply.added), ("Removed", reply.removed)):
        if addresses:
            out.line(f"{label}: {', '.join(addresses)}")


def _listener_columns(of: Callable[[Any], Any]) -> list[Column]:
    return [
        Column("Host", lambda row: of(row).host_name),
        Column("Transport", lambda row: of(row).trtype, 1),
        Column("Address Family", lambda row: "IPv6" if of(row).adrfam == pb.ipv6 else "IPv4", 2),
        Column("Address", lambda row: endpoint(of(row).traddr, of(row).trsvcid)),
        Column("Secure", lambda row: of(row).secure),
        Column("Active", lambda row: of(row).active),
    ]


def listeners(out: Output, args: Namespace, reply: Any) -> None:
    columns = [*_listener_columns(lambda row: row), Column("Manual", "manual")]
    out.table(f"Listeners for {args.subsystem}", columns, reply.listeners, f"No listeners for {args.subsystem}")


def gateway_listeners(out: Output, args: Namespace, reply: Any) -> None:
    def states(row: Any) -> str:
        shown = (group for group in row.lb_states if args.verbose or group.state == pb.OPTIMIZED)
        return _lines(*(f"{group.grp_id}: {pb.ana_state.Name(group.state).title()}" for group in shown))

    columns = [*_listener_columns(attrgetter("listener")), Column("Load Balancing\nGroup ID/State", states)]
    nqn = args.subsystem
    out.table(f"Gateway listeners for {nqn}", columns, reply.gw_listeners, f"No gateway listeners for {nqn}")


def subsystems(out: Output, args: Namespace, reply: Any) -> None:
    columns = [
        Column("Subtype", "subtype", 5),
        Column("NQN", "nqn"),
        Column("Serial\nNumber", "serial_number", 3),
        Column("Controller IDs", lambda row: f"{row.min_cntlid}-{row.max_cntlid}", 4),
        Column("Namespace\nCount", "namespace_count"),
        Column("Max\nNamespaces", "max_namespaces", 2),
        Column("Allow\nAny Host", "allow_any_host"),
        Column("DHCHAP\nKey", "has_dhchap_key"),
        Column("Network\nMask", lambda row: _lines(*row.network_mask), 1),
        *_if_any("Created\nWithout Key", "created_without_key", reply.subsystems),
    ]
    which = f"ubsystem {args.subsystem}" if args.subsystem else "ubsystems"
    which += f" with serial number {args.serial_number}" if args.serial_number else ""
    out.table(f"S{which}", columns, reply.subsystems, f"No s{which}")


def kmip_endpoints(out: Output, args: Namespace, reply: Any) -> None:
    columns = [
        Column("Subsystem", "subsystem_nqn"),
        Column("Server Name", "server_name"),
        Column("Address", "address"),
        Column("Port", "port"),
    ]
    out.table(f"KMIP server endpoints of {_scope(args)}", columns, reply.endpoints, "No KMIP server endpoints")


def _host_columns(rows: Iterable[Any], space: str) -> list[Column]:
    return [
        Column(f"Uses{space}PSK", "use_psk", 1),
        Column(f"Uses{space}DHCHAP", "use_dhchap", 1),
        Column(f"DHCHAP{space}Controller", lambda row: KEY_ORIGINS[row.dhchap_controller_origin], 3),
        *_if_any("Keepalive\nTimeout", "disconnected_due_to_keepalive_timeout", rows),
    ]


def hosts(out: Output, args: Namespace, reply: Any) -> None:
    rows = [pb.host(nqn="Any host"), *reply.hosts] if reply.allow_any_host else list(reply.hosts)
    columns = [Column("Host NQN", "nqn"), *_host_columns(rows, " ")]
    nqn = args.subsystem
    out.table(f"Hosts allowed to access {nqn}", columns, rows, f"No hosts are allowed to access {nqn}")


def connections(out: Output, args: Namespace, reply: Any) -> None:
    columns = [
        *([Column("Subsystem", "subsystem")] if args.subsystem == ANY else []),
        Column("Host NQN", lambda row: f"{row.nqn} (deleted)" if row.host_deleted else row.nqn),
        Column("Address", lambda row: endpoint(row.traddr, row.trsvcid) if row.connected else ABSENT, 2),
        Column("Connected", "connected"),
        Column("QPairs Count", lambda row: row.qpairs_count if row.connected else ABSENT, 2),
        Column("Controller ID", lambda row: row.controller_id if row.connected else ABSENT, 2),
        Column("Secure", lambda row: row.secure if row.connected else ABSENT, 1),
        *_host_columns(reply.connections, "\n"),
        Column("Host Address", lambda row: endpoint(row.host_traddr, row.host_trsvcid) if row.host_traddr else ABSENT),
        Column("Gateway", lambda row: row.gateway or ABSENT),
    ]
    every, some = ("all subsystems", "any subsystem") if args.subsystem == ANY else (args.subsystem,) * 2
    out.table(f"Connections for {every}", columns, reply.connections, f"No connections for {some}")


def local_time(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def refused_hosts(out: Output, args: Namespace, reply: Any) -> None:
    columns = [
        Column("Last", lambda row: local_time(row.last_time), 1),
        Column("Times", "count", 3),
        Column("Host NQN", lambda row: row.host_nqn or ABSENT),
        Column("Host Address", "host_address"),
        Column("Subsystem", lambda row: row.subsystem_nqn or ABSENT, 2),
        Column("Gateway", "gateway", 4),
        Column("Listener", "listener", 5),
        Column("Why", "explanation"),
        Column("Admitted\nSince", "admitted", 6),
    ]
    out.table("Refused hosts", columns, reply.hosts, "No host has been refused")


def connection_statistics(out: Output, args: Namespace, reply: Any) -> None:
    def spread(times: Any) -> str:
        return f"{times.min}, {times.max}, {times.mean}"

    rows = [
        (f"{bucket.size}KB", kind, group.io_count, spread(group.bdev), spread(group.net), spread(group.qos))
        for bucket in reply.buckets
        for kind, group in (("Read", bucket.read), ("Write", bucket.write))
        if group.io_count
    ]
    headers = ["Bucket\nSize", "Bucket\nType", "IOs Count"]
    headers += [f"{stage} µSec\n(Min,Max,Mean)" for stage in ("BDEV", "Net", "QOS")]
    columns = [Column(header, itemgetter(i)) for i, header in enumerate(headers)]
    whose = f"for host {args.host_nqn} on {args.subsystem}"
    out.table(f"IO statistics {whose}", columns, rows, f"No IO statistics available {whose}")
    out.line(f"Total IOs count: {reply.total_num_ios}")


def _namespace_table(out: Output, args: Namespace, columns: list[Column], rows: Any) -> None:
    which = f" {args.nsid}" if args.nsid else f" with UUID {args.uuid}" if args.uuid else "s"
    empty = f"No namespace{which} in {'any subsystem' if args.subsystem == ANY else _scope(args)}"
    out.table(f"Namespace{which} in {_scope(args)}", columns, rows, empty)


def _image(ns: Any) -> str:
    path = image_path(ns.rbd_pool_name, ns.rados_namespace_name, ns.rbd_image_name)
    return _lines(path, ns.rbd_data_pool_name and f"Data pool {ns.rbd_data_pool_name}")


def _mode(ns: Any) -> str:
    return _lines(
        "Read-Only" if ns.read_only else "Read-Write",
        ns.trash_image and "Trash on delete",
        ns.disable_auto_resize and "Disable auto resize",
        ns.image_was_shrunk and "Image was shrunk",
    )


def _encryption(ns: Any) -> str:
    formats = (pb.EncryptionFormat.Name(entry.format).upper() for entry in ns.encryption_entries if entry.format)
    return _lines(*formats) or "None"


def _bandwidth_limits(ns: Any) -> str:
    limits = (ns.rw_mbytes_per_second, ns.r_mbytes_per_second, ns.w_mbytes_per_second)
    return ", ".join(str(limit or "unset") for limit in limits) if any(limits) else "unset"


def namespaces(out: Output, args: Namespace, reply: Any) -> None:
    def group(ns: Any) -> str:
        configured = f" ({ns.configured_load_balancing_group or ABSENT})" if args.verbose else ""
        return _lines(
            f"{ns.load_balancing_group or ABSENT}{configured}", ns.pinned and "Pinned", ns.degraded and "Degraded"
        )

    columns = [
        Column("NQN", "ns_subsystem_nqn", 0 if args.subsystem == ANY else 8),
        Column("NSID", "nsid"),
        Column("Bdev\nName", "bdev_name", 9),
        Column("RBD\nImage", _image),
        Column("Mode", _mode, 1),
        Column("Image\nSize", lambda ns: rounded_size(ns.rbd_image_size)),
        Column("Block\nSize", lambda ns: rounded_size(ns.block_size), 5),
        Column("UUID", "uuid", 7),
        Column("Load\nBalancing\nGroup\n(Configured)" if args.verbose else "Load\nBalancing\nGroup", group, 1),
        Column("Location", lambda ns: ns.location or "<default>", 6),
        Column("Visibility", lambda ns: "All Hosts" if ns.auto_visible else "Restrictive", 2),
        Column("Encryption", _encryption, 4),
        Column("IOs per\nsecond", lambda ns: ns.rw_ios_per_second or "unset", 3),
        Column("R/W, R, W MBs\nper second", _bandwidth_limits, 3),
        *([Column("Cluster\nName", lambda ns: ns.cluster_name or ABSENT, 7)] if args.verbose else []),
    ]
    _namespace_table(out, args, columns, reply.namespaces)


def namespace_hosts(out: Output, args: Namespace, reply: Any) -> None:
    columns = [
        Column("NQN", "ns_subsystem_nqn"),
        Column("NSID", "nsid"),
        Column("Hosts", lambda ns: "All Hosts" if ns.auto_visible else _lines(*ns.hosts) or "None"),
    ]
    _namespace_table(out, args, columns, reply.namespaces)


def namespace_locations(out: Output, args: Namespace, reply: Any) -> None:
    counts = Counter((ns.ns_subsystem_nqn, ns.load_balancing_group, ns.location) for ns in reply.namespaces)
    rows = [(nqn, group or ABSENT, site or "<default>", n) for (nqn, group, site), n in sorted(counts.items())]
    headers = ("Subsystem", "Load\nBalancing\nGroup", "Location", "Count")
    _namespace_table(out, args, [Column(header, itemgetter(i)) for i, header in enumerate(headers)], rows)


def namespace_statistics(out: Output, args: Namespace, reply: Any) -> None:
    def spare(field: str) -> int:
        return 3 if field[:3] in ("min", "max") else 2 if "cop" in field else int("ticks" in field or "unmap" in field)

    fields = [field.name for field in pb.bdev_io_stats_info.DESCRIPTOR.fields][1:-1]
    columns = [Column("Name", "bdev_name"), *(Column(f.replace("_", " ").title(), f, spare(f)) for f in fields)]
    which = f"namespace {args.nsid} in {args.subsystem}" if args.nsid else "all namespaces"
    title = f"IO statistics for {which}; tick rate={reply.tick_rate} and ticks={reply.ticks}"
    out.table(title, columns, reply.namespaces, "No namespaces found")


def _by_reason(counts: Mapping[str, int]) -> str:
    """A line for each, the commonest first."""
    return "\n".join(f"{reason}: {counts[reason]}" for reason in sorted(counts, key=lambda each: (-counts[each], each)))


def data_paths(out: Output, args: Namespace, reply: Any) -> None:
    columns = [
        Column("NQN", "subsystem_nqn"),
        Column("NSID", "nsid"),
        Column("Serving", "serving", 1),
        Column("Path", lambda row: "direct" if row.direct else "librbd"),
        Column("Direct\nI/Os", "direct_ios"),
        Column("librbd\nI/Os", "librbd_ios"),
        Column("Why not direct", "reason"),
        Column("Fallbacks", lambda row: _by_reason(row.fallbacks)),
        Column("Trouble", lambda row: _by_reason({**row.failures, **row.waits})),
    ]
    out.table(f"This gateway's data paths in {_scope(args)}", columns, reply.namespaces, "No namespaces")
