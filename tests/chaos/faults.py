"""Each fault is a generator: it breaks something, yields while that lasts, and mends it."""

import contextlib
import functools
import itertools

from support.coded import CODED_POOLS
from support.direct import MIB, connections_to_ceph, direct_ports
from support.nvme import Controller

from control.model.records import QOS_LIMITS

from .checker import BLOCK, OBJECT_BLOCKS
from .cluster import OSDS
from .honesty import STUCK_S
from .hosts import QUEUES
from .troubles import TROUBLES

BACKLOG_MIB = 12
UNCHECKED_BLOCK = 6 * OBJECT_BLOCKS
SHORT_PG_LOG = {
    "osd_min_pg_log_entries": 10,
    "osd_max_pg_log_entries": 10,
    "osd_pg_log_dups_tracked": 10,
    "osd_pg_log_trim_min": 1,
}
MENDS = {
    "kill": "start",
    "kill-target": "start",
    "stop": "start",
    "pause": "resume",
    "cut-ceph": "heal",
    "cut-hosts": "heal",
    "drop-hosts": "heal",
}


def _on_gateways(chaos, actions):
    for gateway, action in actions:
        chaos.act(gateway, action)
    yield ", ".join(f"{action} {gateway}" for gateway, action in actions)
    for gateway, action in actions:
        gateway.act(MENDS[action])


def one_gateway(action, chaos, random):
    return _on_gateways(chaos, [(random.choice(chaos.lab.gateways), action)])


def two_gateways(chaos, random):
    gateways = random.sample(chaos.lab.gateways, 2)
    return _on_gateways(chaos, [(gateway, random.choice(list(MENDS))) for gateway in gateways])


def kill_all(chaos, random):
    return _on_gateways(chaos, [(gateway, "kill") for gateway in chaos.lab.gateways])


def one_osd(action, mend, chaos, random):
    index = random.randrange(OSDS)
    chaos.lab.osd(index, action)
    yield f"{action} osd.{index}"
    chaos.lab.osd(index, mend)


def osd_freeze(chaos, random):
    """Long enough for the check of health to begin."""
    chaos.hold_at_least(STUCK_S + 3)
    yield from one_osd("pause", "resume", chaos, random)


def osd_out(chaos, random):
    index = random.randrange(OSDS)
    chaos.lab.ceph("osd", "out", index)
    yield f"osd.{index} out"
    chaos.lab.ceph("osd", "in", index)


def mon_restart(chaos, random):
    chaos.round.harm.monitors = False
    chaos.lab.mon("kill")
    yield "kill mon"
    chaos.lab.mon("start")


def pg_num(chaos, random):
    count, coded = random.choice([8, 12, 16, 24, 32]), random.choice(CODED_POOLS)
    chaos.cluster.set_pool(chaos.lab.pool, "pg_num", count)
    chaos.cluster.set_pool(coded, "pg_num", count // 4)
    yield f"pg_num {count}, and {count // 4} in pool {coded}"


def socket_failures(chaos, random):
    one_in = random.choice([50, 200, 1000])
    # The mask leaves the bystanders' OSD out.
    chaos.lab.ceph("config", "set", "osd/host:shared", "ms_inject_socket_failures", one_in)
    yield f"one in {one_in} of the OSDs' socket calls fails"
    chaos.lab.ceph("config", "rm", "osd/host:shared", "ms_inject_socket_failures")


def osd_crash(chaos, random):
    """Requests pile up for a primary, and all of them are then resent to another, in no particular order."""
    index = chaos.primary(random.choice(chaos.contested), random)
    chaos.lab.osd(index, "pause")
    yield f"osd.{index} hangs before it dies"
    chaos.lab.osd(index, "kill")
    chaos.lab.osd(index, "start")


@contextlib.contextmanager
def _dropping(gateway, hook, match):
    """TCP delivers afterwards what was dropped."""
    gateway.disturbed = True
    gateway.on_node("nft", f"table inet stall {{ chain c {{ type filter hook {hook} priority 0; {match} drop; }}; }}")
    try:
        yield
    finally:
        gateway.on_node("nft", "delete table inet stall")


def _direct_flow(chaos, region, random):
    """The region's gateway, one of its OSDs, the port of a connection between them, and whether that is direct."""
    osd, gateway = chaos.primary(region, random), chaos.owner(region)
    addresses = chaos.cluster.command("osd find", id=osd)["addrs"]["addrvec"]
    peer = next(each["addr"] for each in addresses if each["type"] == "v2")
    # librbd's connections look like busy direct ones. If no direct one shows, one of those will do.
    for _ in range(10):
        ports = sorted(port for port, (_, _, rest) in connections_to_ceph(gateway).items() if peer in rest)
        if direct := sorted(direct_ports(gateway).intersection(ports)):
            break
    else:
        chaos.harm(gateway, "stall-any-flow")  # It may be the heartbeat's.
    return gateway, osd, random.choice(direct or ports or [0]), bool(direct)


def stall_flow(replies, chaos, random):
    gateway, osd, port, direct = _direct_flow(chaos, random.choice(chaos.contested), random)
    with _dropping(gateway, *(("input", f"tcp dport {port}") if replies else ("output", f"tcp sport {port}"))):
        chaos.totals.add("stalls of a direct connection", direct)
        yield f"one flow of {gateway} and osd.{osd} loses its {'replies' if replies else 'requests'}"


def late_resend(chaos, random):
    """A connection loses its replies and then breaks, by which time the OSD has forgotten what it did."""
    region = random.choice(chaos.contested)
    gateway, osd, port, direct = _direct_flow(chaos, region, random)
    with _dropping(gateway, "input", f"tcp dport {port}"):
        yield f"one flow of {gateway} and osd.{osd} loses its replies, and will resend too late"
        if direct:  # librbd's compare-and-write cannot be done twice.
            _overrun_pg_logs(chaos, region, osd)
            gateway.on_node("ss", "-HtK", "src", f"{gateway.ceph_addr}:{port}")
            chaos.totals.add("direct connections broken after the OSD forgot", port not in connections_to_ceph(gateway))


def _overrun_pg_logs(chaos, region, osd):
    """It takes thousands of writes to a PG, unless its log is cut short meanwhile."""
    for name, value in SHORT_PG_LOG.items():
        chaos.cluster.command("config set", who=f"osd.{osd}", name=name, value=str(value))
    with chaos.lab.rados.open_ioctx(chaos.data_pool(region)) as neighbour:
        for _, name in itertools.product(range(6), chaos.objects(region)):
            neighbour.set_locator_key(name)
            for write in [neighbour.aio_write(f"neighbour{number}", b"x") for number in range(8)]:
                write.wait_for_complete()
    for name in SHORT_PG_LOG:
        chaos.cluster.command("config rm", who=f"osd.{osd}", name=name)


def stall_host(chaos, random):
    workload = random.choice([each for each in chaos.workloads if each.region in chaos.contested])
    host, gateway = workload.host, chaos.owner(workload.region)
    controller = host.paths[gateway.index].controller
    port = controller.queues[random.choice(QUEUES)].local_port if controller else 0
    lost, hook, side = random.choice([("commands", "input", "sport"), ("answers", "output", "dport")])
    with _dropping(gateway, hook, f"tcp {side} {port} tcp {'dport' if side == 'sport' else 'sport'} 4420"):
        chaos.totals.add("stalls of a host's connection")
        yield f"one queue of {host.name} on {gateway} loses its {lost}"


@contextlib.contextmanager
def _throttled(chaos, region, limit, value):
    """A host of its own builds a backlog, away from the checked blocks."""
    export, gateway = chaos.export_of(region), chaos.owner(region)
    namespace = {"subsystem_nqn": export.nqn, "nsid": export.nsid}
    gateway.api.namespace_set_qos_limits(**namespace, **{limit: value})
    chaos.totals.add("QoS limits")
    with Controller(gateway.addr, export.nqn, host_nqn="nqn.2016-06.io.spdk:backlog") as host:
        for index in range(BACKLOG_MIB):
            lba = UNCHECKED_BLOCK + index % 8 * MIB // BLOCK
            if limit == "r_mbytes_per_second":
                host.submit(host.read_command(export.nsid, lba, MIB // BLOCK))
            else:
                host.submit(host.write_command(export.nsid, lba, bytes(MIB)))
        yield gateway
        gateway.api.namespace_set_qos_limits(**namespace, **{limit: 0})


def qos(chaos, random):
    region, limit = random.choice(chaos.contested), random.choice(QOS_LIMITS)
    value = 1000 if limit == "rw_ios_per_second" else random.choice([1, 2, 4])
    with _throttled(chaos, region, limit, value):
        yield f"{limit} {value} on namespace {region.nsid}"


def qos_drain(chaos, random):
    """The limit is lifted only after the failback, so that whatever still waits behind it could land."""
    region = random.choice(chaos.contested)
    with _throttled(chaos, region, random.choice(["w_mbytes_per_second", "rw_mbytes_per_second"]), 1) as gateway:
        yield f"namespace {region.nsid} is throttled before {gateway} drains and returns"
        gateway.api.drain_gateway(drain=True)
        gateway.api.drain_gateway(drain=False)
        chaos.wait_for_paths()
        chaos.totals.add("drains and failbacks under a QoS limit")


_SINGLE = {
    **{action: functools.partial(one_gateway, action) for action in MENDS},
    "two-gateways": two_gateways,
    "kill-all": kill_all,
    "osd-restart": functools.partial(one_osd, "kill", "start"),
    "osd-pause": functools.partial(one_osd, "pause", "resume"),
    "osd-freeze": osd_freeze,
    "osd-out": osd_out,
    "mon-restart": mon_restart,
    "pg-num": pg_num,
    "socket-failures": socket_failures,
    "osd-crash": osd_crash,
    "stall-requests": functools.partial(stall_flow, False),
    "stall-replies": functools.partial(stall_flow, True),
    "late-resend": late_resend,
    "stall-host": stall_host,
    "qos": qos,
    "qos-drain": qos_drain,
}
FAULTS = _SINGLE | TROUBLES
# The troubles take longer, and each comes in four forms.
DEFAULT_MIX = [*_SINGLE] * 3 + [*TROUBLES]
