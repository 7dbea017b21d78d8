"""The SmartNIC agent's handlers and metrics."""

import asyncio
import contextlib

from msgspec.structs import astuple
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from control import VERSION
from control.api import exporter
from control.api.callers import Callers
from control.api.proto import nic_pb2 as pb
from control.api.registry import Registry
from control.model import names
from control.model.errors import GatewayError, require
from control.nic import health, images, records
from control.nic.agent import Agent, Remote, Request
from control.nic.health import Health
from control.nic.records import Access, FrontEnd, Limits, Path, Volume

_DISCOVERY_PORT = 8009
_IOPS_STEP = 1000
_SCRAPE_WAIT_SEC = 8
_LIMITS = ("rw_ios_per_second", "rw_mbytes_per_second", "r_mbytes_per_second", "w_mbytes_per_second")
_REMOTE_FIELDS = {"discovery_address", "discovery_port", "subsystem_nqn", "nsid", "transport", "psk_file"}
_REMOTE_FIELDS |= {"dhchap_key_file", "dhchap_ctrlr_key_file", "uuid"}
_COUNTERS = {
    "reads_completed": ("num_read_ops", "Reads completed"),
    "writes_completed": ("num_write_ops", "Writes completed"),
    "read_bytes": ("bytes_read", "Bytes read"),
    "written_bytes": ("bytes_written", "Bytes written"),
    "read_seconds": ("read_latency_ticks", "The sum of all reads' latencies"),
    "write_seconds": ("write_latency_ticks", "The sum of all writes' latencies"),
}

rpc = Registry()


def _parse_remote(request: pb.attach_volume_req) -> Remote:
    complete = request.discovery_address and request.subsystem_nqn and (request.nsid or request.uuid)
    require(complete, "Give a discovery address, a subsystem and an NSID or a UUID, or else an RBD image")
    require(not (request.nsid and request.uuid), "Give an NSID or a UUID, not both")
    names.check_nqn("The subsystem's NQN", request.subsystem_nqn, strict=False)
    names.check_port(port := request.discovery_port or _DISCOVERY_PORT)
    keys = request.dhchap_key_file, request.dhchap_ctrlr_key_file, request.psk_file
    access = Access(request.transport.lower() or "tcp", *keys)
    require(access.transport in ("tcp", "rdma"), f"Transport {request.transport!r} is neither tcp nor rdma")
    require(not access.psk or access.transport == "tcp", "TLS needs the tcp transport")
    require(access.dhchap_key or not access.dhchap_ctrlr_key, "A controller key needs a host key too")
    return Remote(Path(str(names.parse_address(request.discovery_address)), port), request.subsystem_nqn, access)


def _parse(request: pb.attach_volume_req) -> Request:
    records.check_name("The volume's name", request.volume)
    require(request.front_end in list(FrontEnd), f"The front end must be one of {', '.join(FrontEnd)}")
    front_end = FrontEnd(request.front_end)
    if request.device and not front_end.is_snap:
        records.check_name("The socket's name", request.device)
    given = {field.name for field, _ in request.ListFields()}
    require(not (request.rbd and given & _REMOTE_FIELDS), "An RBD image takes none of the settings for a gateway")
    require(not (request.key_file and request.kmip_key), "Give a key file or a KMIP key, not both")
    require(request.key_file or request.kmip_key or not request.init_encryption, "Encryption needs a key")
    require(not (request.read_only and request.init_encryption), "Encryption cannot be started on a read-only volume")
    iops, *bandwidths = (getattr(request, name) for name in _LIMITS)
    require(max(iops, *bandwidths) < 1 << 43, "A QoS limit must be below 2**43")
    volume = Volume(
        request.volume,
        front_end,
        request.device.lower() if front_end.is_snap else request.device,
        nsid=request.nsid,
        wanted_uuid=request.uuid and records.parse_uuid(request.uuid),
        read_only=request.read_only,
        image=records.parse_image(request.rbd) if request.rbd else None,
        key_file=request.key_file,
        kmip_key=request.kmip_key,
        limits=Limits(-(-iops // _IOPS_STEP) * _IOPS_STEP, *bandwidths),
    )
    return Request(volume, None if request.rbd else _parse_remote(request), request.init_encryption)


def _describe(agent: Agent, found: Health) -> pb.nic_volume:
    volume, virtual = found.volume, agent.volumes.virtual
    message = pb.nic_volume(
        volume=volume.name,
        state=found.state,
        reason=found.reason,
        uuid=volume.uuid,
        size=found.disk.get("num_blocks", 0) * found.disk.get("block_size", 0),
        block_size=found.disk.get("block_size"),
        encrypted=volume.encrypted,
        nsid=volume.nsid,
        rbd=str(volume.image or ""),
        front_end=volume.front_end,
        device=volume.device if volume.front_end.is_snap else str(virtual.socket(volume)),
        disk_nsid=volume.disk_nsid,
        qemu_arguments=() if volume.front_end.is_snap else virtual.qemu_arguments(volume),
        qemu_migration_blocker=virtual.migration_blocker(volume),
        libvirt_xml="" if volume.front_end.is_snap else virtual.libvirt_xml(volume),
        read_only=volume.read_only or found.disk.get("driver_specific", {}).get("read_only"),
        **dict(zip(_LIMITS, astuple(volume.limits), strict=True)),
    )
    if link := agent.store.card.links.get(volume.link):
        message.subsystem_nqn = link.nqn
        transport = "tls" if link.access.psk else link.access.transport
        for path, (state, reason) in found.paths.items():
            message.paths.add(address=path.address, port=path.port, transport=transport, state=state, reason=reason)
    return message


async def _examine_all(agent: Agent) -> list[Health]:
    return await health.examine(agent, [volume for _, volume in sorted(agent.store.card.volumes.items())])


@rpc.change
async def attach_volume(agent: Agent, request: pb.attach_volume_req) -> pb.nic_volumes:
    (found,) = await health.examine(agent, [await agent.attach(_parse(request))])
    return pb.nic_volumes(volumes=[_describe(agent, found)])


@rpc.change
async def detach_volume(agent: Agent, request: pb.detach_volume_req) -> pb.nic_reply:
    records.check_name("The volume's name", request.volume)
    return pb.nic_reply(error_message=await agent.detach(request.volume, request.force))


@rpc.read
async def list_volumes(agent: Agent, request: pb.list_volumes_req) -> pb.nic_volumes:
    return pb.nic_volumes(volumes=[_describe(agent, found) for found in await _examine_all(agent)])


@rpc.read
async def get_nic_status(agent: Agent, request: pb.get_nic_status_req) -> pb.nic_status:
    problems = [paths.app.problem for paths in agent.initiators if not paths.app.running]
    volumes = [_describe(agent, found) for found in await _examine_all(agent)]
    ready = not problems
    if agent.metrics_failure:
        problems.append(agent.metrics_failure)
    return pb.nic_status(version=VERSION, host_nqn=agent.host_nqn, ready=ready, problems=problems, volumes=volumes)


@rpc.change
async def forget_paths(agent: Agent, request: pb.forget_paths_req) -> pb.nic_reply:
    return pb.nic_reply(error_message="" if agent.directory.forget_missing() else "No path was forgotten")


async def _gather_metrics(agent: Agent) -> list[Metric]:
    def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"ceph_nvmeof_nic_{name}", text, labels=labels)

    running = gauge("application_up", "1 while SPDK, or SNAP, answers the agent", "application")
    states = gauge("volume_state", "1 for the volume's present state", "volume", "state")
    sizes = gauge("volume_capacity_bytes", "The size that the host sees", "volume")
    paths = gauge("path_state", "1 for the path's present state", "volume", "path", "state")
    counters = {
        key: CounterMetricFamily(f"ceph_nvmeof_nic_volume_{name}", text, labels=["volume"])
        for name, (key, text) in _COUNTERS.items()
    }
    statistics = {}
    for initiator in agent.initiators:
        running.add_metric([initiator.app.title], initiator.app.running)
        with contextlib.suppress(GatewayError):
            answer = await initiator.app.call("bdev_get_iostat")
            for bdev in answer["bdevs"]:
                statistics[initiator, bdev["name"]] = bdev | {"tick_rate": answer["tick_rate"]}
    for found in await _examine_all(agent):
        name = found.volume.name
        states.add_metric([name, found.state], 1)
        for path, (state, _) in found.paths.items():
            paths.add_metric([name, str(path), state], 1)
        if found.disk:
            sizes.add_metric([name], found.disk["num_blocks"] * found.disk["block_size"])
            stats = statistics.get((agent.volumes.paths(found.volume), found.disk["name"]), {})
            for key in counters.keys() & stats.keys():
                counters[key].add_metric([name], stats[key] / (stats["tick_rate"] if "ticks" in key else 1))
    return [running, states, sizes, paths, *counters.values(), *await _count_reasons(agent)]


async def _count_reasons(agent: Agent) -> list[Metric]:
    """For `--rbd` volumes, as a gateway does for its namespaces."""

    def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"ceph_nvmeof_nic_{name}", f"{text}, by reason", labels=[*labels, "reason"])

    events = counter("osd_connection_events", "Direct connections to OSDs that were lost or not made")
    by_kind = {
        "fallbacks": counter("volume_fallbacks", "Requests that took librbd instead of the direct path", "volume"),
        "failures": counter("volume_failures", "Commands that failed, and writes that were resent", "volume"),
        "waits": counter("volume_waits", "Commands that waited for their share of memory", "volume"),
    }
    volumes = {images.bdev_name(each): each.name for each in agent.store.card.volumes.values() if each.image}
    # SPDK may be down, or be an earlier release's, which lacks the first call and the counts.
    with contextlib.suppress(GatewayError):
        for reason, count in (await agent.own.call("gateway_get_osd_events")).items():
            events.add_metric([reason], count)
        for facts in await agent.own.call("bdev_rbd_get_images"):
            if name := volumes.get(facts["name"]):
                for kind, family in by_kind.items():
                    for reason, count in facts[kind].items():
                        family.add_metric([name, reason], count)
    return [*by_kind.values(), events]


def serve_metrics(agent: Agent, callers: Callers) -> None:
    config, loop = agent.config.nic, asyncio.get_running_loop()
    if not config.enable_prometheus_exporter:
        return

    def gather(_trusted: bool) -> list[Metric]:
        """None of these names a host."""
        gathering = asyncio.wait_for(_gather_metrics(agent), _SCRAPE_WAIT_SEC)
        text = "Management calls refused for the address that they came from"
        refusals = CounterMetricFamily("ceph_nvmeof_nic_refused_calls", text, callers.refusals)
        return [*asyncio.run_coroutine_threadsafe(gathering, loop).result(), refusals]

    def report(failure: str) -> None:
        agent.metrics_failure = failure

    tls = agent.config.mtls if config.prometheus_exporter_ssl else None
    exporter.serve(str(names.parse_address(config.addr)), config.prometheus_port, tls, callers, gather, report)
