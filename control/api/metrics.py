"""Prometheus metrics under upstream's names, gathered at each scrape."""

import asyncio
import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.core import Metric

from control import VERSION
from control.api import exporter
from control.api.callers import Callers
from control.api.connections import describe_connections
from control.api.listeners import active_sockets
from control.api.proto import gateway_pb2 as pb
from control.ha import health, surroundings
from control.ha.node import Node
from control.model import names
from control.model.errors import GatewayError
from control.model.records import Namespace, Socket
from control.model.roster import Problem
from control.model.state import State
from control.target import network
from control.target.waits import InFlight

_SCRAPE_WAIT_SEC = 8
_TARGET_CALLS = (
    "bdev_rbd_get_images",
    "bdev_get_iostat",
    "bdev_rbd_get_latency",
    "thread_get_stats",
    "gateway_get_osd_events",
    "gateway_get_parent_cache",
    "gateway_get_queue_memory",
)
# The kinds of problem whose object's name never holds a host's NQN.
_PUBLIC_PROBLEMS = {"gateway", "group", "fence", "subsystem", "namespace", "listener", "discovery"}
_PUBLIC_PROBLEMS |= {"stuck", "slow", "throttled", "full", "pool", "ceph", "monitors", "target", "restart", "failover"}
_HELP = {
    "gateway_info": "The gateway's identity",
    "bdev_metadata": "The image behind each bdev",
    "bdev_capacity_bytes": "The size that hosts see",
    "bdev_reads_completed_total": "Reads completed",
    "bdev_writes_completed_total": "Writes completed",
    "bdev_read_bytes_total": "Bytes read",
    "bdev_written_bytes_total": "Bytes written",
    "bdev_read_seconds_total": "The sum of all reads' latencies",
    "bdev_write_seconds_total": "The sum of all writes' latencies",
    "bdev_ios_total": "Requests by the path that they took to Ceph",
    "bdev_fallbacks_total": "Requests that took librbd instead of the direct path, by reason",
    "bdev_failures_total": "Commands that failed, and writes that were resent or waited for room, by reason",
    "bdev_waits_total": "Commands that waited for their share of buffers or memory, by reason",
    "osd_connection_events_total": "Direct connections to OSDs that were lost or not made, by reason",
    "parent_cache_bytes": "The size of the cache of clones' parents, and how much of it is used",
    "parent_read_bytes_total": "Bytes that clones read from their parents, by whether the cache had them",
    "queue_memory_bytes": "The memory that there is for hosts' queues, and how much of it is set aside",
    "refused_controllers_total": "Controllers for which there was no room, by reason",
    "bdev_serving": "1 if this gateway serves the namespace",
    "bdev_latency_seconds": "Latency between the target and Ceph",
    "reactor_seconds_total": "Time that each poll group was busy or idle",
    "subsystem_metadata": "Each subsystem's identity",
    "subsystem_namespace_metadata": "Each namespace's place",
    "subsystem_namespace_count": "Namespaces in the subsystem",
    "subsystem_namespace_limit": "The most namespaces that the subsystem can have",
    "subsystem_host_count": "Hosts listed for the subsystem",
    "subsystem_listener_count": "The subsystem's listeners on this gateway",
    "subsystem_listener_iface_info": "Network interfaces that have a listener",
    "subsystem_listener_iface_speed_bytes": "The interface's speed in bytes a second",
    "subsystem_listener_iface_nqn_info": "The subsystems that listen on each interface",
    "host_connection_state": "1 if the host is connected",
    "host_keepalive_timeout": "1 if the host was dropped for a missed keep-alive",
    "degraded": "1 for each unhealthy object; `nvmeof-cli status` has the reason",
    "health_status": "The group's health as this gateway sees it: 0 ok, 1 warning, 2 error",
    "bdev_commands_in_flight": "Commands that have not been answered, where there are any",
    "bdev_oldest_command_seconds": "The age of the oldest of those, and what it waits for",
    "osd_oldest_command_seconds": "The age of the oldest unanswered command for each OSD",
    "refused_calls_total": "Management calls refused for the address that they came from",
    "rpc_method_seconds": "How long the target took to answer for this scrape",
}


@dataclass
class _Readings:
    """Taken on the event loop, so that the slow part, making samples of them, can be done off it."""

    state: State
    identity: dict[str, object]
    health: int
    problems: list[Problem]
    sockets: dict[str, list[Socket]]
    answers: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    by_namespace: list[InFlight] = field(default_factory=list)
    by_osd: list[InFlight] = field(default_factory=list)
    connections: list[pb.connection] = field(default_factory=list)


class _Families:
    def __init__(self) -> None:
        self.by_name: dict[str, Metric] = {}

    def add(self, family: str, value: float, suffix: str = "", /, **labels: object) -> None:
        full_name = f"ceph_nvmeof_{family}"
        if family not in self.by_name:
            kind = "counter" if family.endswith("_total") else "histogram" if suffix else "gauge"
            self.by_name[family] = Metric(full_name.removesuffix("_total"), _HELP[family], kind)
        self.by_name[family].add_sample(full_name + suffix, {name: str(text) for name, text in labels.items()}, value)


def _make_families(node: Node, readings: _Readings, trusted: bool) -> _Families:
    """A host's NQN is all that it takes to pass for that host, so only a trusted caller sees any."""
    families = _Families()
    families.add("gateway_info", 1, **readings.identity)
    families.add("health_status", readings.health)
    _add_subsystems(families, readings)
    if trusted:
        _add_hosts(families, readings)
    else:
        _add_unnamed_hosts(families, readings)
    _add_interfaces(families, readings)
    if readings.answers:
        pools = node.config.gateway.prometheus_bdev_pools.replace(",", " ").split()
        _add_bdevs(families, readings, pools)
        _add_target(families, readings)
    shown = {(each.kind, each.name if trusted or each.kind in _PUBLIC_PROBLEMS else "") for each in readings.problems}
    for kind, name in shown:
        families.add("degraded", 1, kind=kind, object=name)
    return families


async def _read(node: Node) -> _Readings:
    await surroundings.renew(node)
    config, state, running, troubles = node.config.gateway, node.store.state, node.target, health.problems(node)
    readings = _Readings(
        state,
        identity={
            "version": VERSION,
            "spdk_version": running.version if running else "",
            "name": node.name,
            "hostname": node.host_name,
            "addr": config.addr,
            "port": config.port,
            "group": config.group or "_null_",
            "load_balancing_group": node.group_id,
        },
        health=health.worst(troubles).value,
        problems=[each.problem for each in troubles if each.gateway in ("", node.name)],
        sockets={scope.nqn: list(active_sockets(node, scope.nqn)) for scope in state.subsystems()},
    )
    try:
        async with asyncio.timeout(_SCRAPE_WAIT_SEC):
            answers = {}
            for method in _TARGET_CALLS:
                began = time.monotonic()
                answers[method] = await node.running().call(method)
                readings.seconds[method] = time.monotonic() - began
            readings.answers = answers
            readings.by_namespace = await node.running().in_flight("namespace")
            readings.by_osd = await node.running().in_flight("osd")
            lists = await asyncio.gather(*(describe_connections(node, scope) for scope in state.subsystems()))
            readings.connections = list(itertools.chain.from_iterable(lists))
    except (GatewayError, TimeoutError):
        readings.problems.append(Problem("gateway", node.name, "The target does not answer"))
    return readings


def _add_subsystems(families: _Families, readings: _Readings) -> None:
    for scope in readings.state.subsystems():
        nqn, subsystem = scope.nqn, scope.subsystem
        families.add(
            "subsystem_metadata",
            1,
            nqn=nqn,
            serial_number=subsystem.serial_number,
            model_number=subsystem.model,
            allow_any_host="yes" if scope.allows_any_host else "no",
            ha_enabled="yes",
            group=readings.identity["group"],
        )
        families.add("subsystem_namespace_count", scope.count(Namespace), nqn=nqn)
        families.add("subsystem_namespace_limit", subsystem.max_namespaces, nqn=nqn)
        families.add("subsystem_host_count", len(scope.named_hosts), nqn=nqn)
        families.add("subsystem_listener_count", len(readings.sockets[nqn]), nqn=nqn)
        for each in scope.all(Namespace):
            place = {"nqn": nqn, "nsid": each.nsid, "bdev_name": each.bdev_name, "anagrpid": each.anagrpid}
            families.add("subsystem_namespace_metadata", 1, rados_namespace_name=each.rados_namespace_name, **place)


def _add_hosts(families: _Families, readings: _Readings) -> None:
    # A host may have several connections, and Prometheus refuses a repeated series.
    states = {
        (each.subsystem, each.nqn, f"{each.traddr}:{each.trsvcid}" if each.connected else "<n/a>"): each.connected
        for each in readings.connections
    }
    timeouts = {(each.subsystem, each.nqn): each.disconnected_due_to_keepalive_timeout for each in readings.connections}
    gateway = readings.identity["name"]
    for (nqn, host_nqn, address), connected in states.items():
        families.add("host_connection_state", connected, gw_name=gateway, nqn=nqn, host_nqn=host_nqn, host_addr=address)
    for (nqn, host_nqn), timed_out in timeouts.items():
        families.add("host_keepalive_timeout", timed_out, gw_name=gateway, nqn=nqn, host_nqn=host_nqn)


def _add_unnamed_hosts(families: _Families, readings: _Readings) -> None:
    """A series for each subsystem, so that Ceph's keep-alive alert still fires."""
    timed_out = {each.subsystem for each in readings.connections if each.disconnected_due_to_keepalive_timeout}
    for nqn in {each.subsystem for each in readings.connections}:
        families.add("host_keepalive_timeout", nqn in timed_out, gw_name=readings.identity["name"], nqn=nqn)


def _add_interfaces(families: _Families, readings: _Readings) -> None:
    interfaces = network.scan()
    uses = {(interfaces[a], nqn) for nqn, sockets in readings.sockets.items() for a, *_ in sockets if a in interfaces}
    for link in {link for link, _ in uses}:
        details = {"operstate": "up" if link.up else "down", "duplex": link.duplex, "mac_address": link.mac}
        families.add("subsystem_listener_iface_info", 1, device=link.name, **details)
        families.add("subsystem_listener_iface_speed_bytes", link.speed_mbits * 125_000, device=link.name)
    for link, nqn in uses:
        families.add("subsystem_listener_iface_nqn_info", 1, device=link.name, nqn=nqn)


def _add_bdevs(families: _Families, readings: _Readings, pools: list[str]) -> None:
    images, iostat, latency = (readings.answers[method] for method in _TARGET_CALLS[:3])
    wanted = {
        each.bdev_name: each for each in readings.state.all(Namespace) if each.rbd_pool_name in pools or not pools
    }
    for facts in images:
        if (each := wanted.get(name := facts["name"])) is None:
            continue
        image = {
            "pool_name": each.rbd_pool_name,
            "namespace": each.rados_namespace_name,
            "rbd_name": each.rbd_image_name,
        }
        families.add("bdev_metadata", 1, bdev_name=name, block_size=each.block_size, **image)
        families.add("bdev_capacity_bytes", facts["size"], bdev_name=name)
        families.add("bdev_serving", facts["serving"], bdev_name=name)
        for path in ("direct", "librbd"):
            families.add("bdev_ios_total", facts[f"{path}_ios"], bdev_name=name, path=path)
        for kind in ("fallbacks", "failures", "waits"):
            for reason, count in facts[kind].items():
                families.add(f"bdev_{kind}_total", count, bdev_name=name, reason=reason)
    for row in readings.by_namespace:
        if (name := row.bdev_name) in wanted:
            families.add("bdev_commands_in_flight", row.commands, bdev_name=name)
            families.add("bdev_oldest_command_seconds", row.age_ms / 1000, bdev_name=name, waits_for=row.waits_for)
    histograms = {entry["name"]: entry for entry in latency["images"]}
    bounds = [*(bound / 1e6 for bound in latency["bounds_us"]), "+Inf"]
    for counters in iostat["bdevs"]:
        if (name := counters["name"]) not in wanted:
            continue
        for operation, past in (("read", "read"), ("write", "written")):
            seconds = counters[f"{operation}_latency_ticks"] / iostat["tick_rate"]
            families.add(f"bdev_{operation}s_completed_total", counters[f"num_{operation}_ops"], bdev_name=name)
            families.add(f"bdev_{past}_bytes_total", counters[f"bytes_{past}"], bdev_name=name)
            families.add(f"bdev_{operation}_seconds_total", seconds, bdev_name=name)
            # Only where there was I/O: on a standby gateway, or at 4,096 namespaces, the rest is mostly zeros.
            totals = list(itertools.accumulate(histograms.get(name, {}).get(operation, ())))
            if totals and totals[-1]:
                labels = {"bdev_name": name, "operation": operation}
                for bound, total in zip(bounds, totals, strict=True):
                    families.add("bdev_latency_seconds", total, "_bucket", le=bound, **labels)
                families.add("bdev_latency_seconds", totals[-1], "_count", **labels)
                families.add("bdev_latency_seconds", seconds, "_sum", **labels)


def _add_target(families: _Families, readings: _Readings) -> None:
    stats = readings.answers["thread_get_stats"]
    for thread in stats["threads"]:
        if "poll" in thread["name"]:
            for mode in ("busy", "idle"):
                families.add("reactor_seconds_total", thread[mode] / stats["tick_rate"], name=thread["name"], mode=mode)
    for reason, count in readings.answers["gateway_get_osd_events"].items():
        families.add("osd_connection_events_total", count, reason=reason)
    cache = readings.answers["gateway_get_parent_cache"]
    for state in ("capacity", "used"):
        families.add("parent_cache_bytes", cache[f"{state}_bytes"], state=state)
    for outcome in ("hit", "missed"):
        families.add("parent_read_bytes_total", cache[f"{outcome}_bytes"], outcome=outcome)
    for row in readings.by_osd:
        if row.osd >= 0 and row.waits_for == "ceph":
            families.add("osd_oldest_command_seconds", row.age_ms / 1000, ceph_daemon=f"osd.{row.osd}")
    queue_memory = readings.answers["gateway_get_queue_memory"]
    for state in ("total", "reserved"):
        families.add("queue_memory_bytes", queue_memory[f"{state}_bytes"], state=state)
    for reason, count in queue_memory["refusals"].items():
        families.add("refused_controllers_total", count, reason=reason)
    for method, seconds in readings.seconds.items():
        families.add("rpc_method_seconds", seconds, method=method)


def serve_metrics(node: Node, callers: Callers) -> None:
    config, loop = node.config.gateway, asyncio.get_running_loop()
    if not config.enable_prometheus_exporter:
        return

    def gather(trusted: bool) -> Iterable[Metric]:
        families = _make_families(node, asyncio.run_coroutine_threadsafe(_read(node), loop).result(), trusted)
        families.add("refused_calls_total", callers.refusals)
        return families.by_name.values()

    def report(failure: str) -> None:
        node.metrics_failure = failure

    # cephadm's Prometheus scrapes the host's main address, which need not be the management one.
    management = names.parse_address(config.addr)
    address = str(management) if management.is_loopback else "0.0.0.0" if management.version == 4 else "::"
    tls = node.config.mtls if config.prometheus_exporter_ssl else None
    exporter.serve(address, config.prometheus_port, tls, callers, gather, report)
