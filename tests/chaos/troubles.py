"""Faults that must stay where they are, alone and together with a restart, a drain or a kill.

A trouble is a context manager. It gets the gateway to aim at, and one that no companion will touch, for its calls.
"""

import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor

from support.lab import MIB

from .checker import BLOCK
from .cluster import NEIGHBOURS_POOL
from .fences import ROSTER_OBJECT
from .storm import Storm
from .tenants import LUKS_IMAGES, Hog

SILENCE_S = 4  # Longer than peers wait for a heartbeat, and than a gateway waits for Ceph.
NEWCOMER_S = 14  # Longer than a new listener waits for its hosts.
RETURN_S = 6


@contextlib.contextmanager
def _running(*threads):
    with contextlib.ExitStack() as stack:
        for thread in threads:
            stack.callback(thread.join)
        for thread in threads:
            stack.callback(thread.ending.set)
            thread.start()
        yield
    for thread in threads:
        if thread.error:
            raise thread.error


@contextlib.contextmanager
def _hogging(chaos, hogs):
    with _running(*hogs):
        chaos.wait(lambda: all(hog.in_flight or hog.error for hog in hogs), "the hogs to write")
        yield
        chaos.totals.add("writes of hogs that were waiting when their fault ended", sum(hog.in_flight for hog in hogs))


@contextlib.contextmanager
def _stuck_writes(chaos, random, pool, aim):
    """A few on every gateway, and on one as many as four queues take."""
    io_bytes, neighbours = random.choice([BLOCK, MIB, MIB]), chaos.tenants.neighbours[pool]
    others = [Hog(export, BLOCK, queues=1, depth=4) for gateway, export in neighbours.items() if gateway is not aim]
    with _hogging(chaos, [Hog(neighbours[aim], io_bytes, queues=4), *others]):
        yield f"a hog of {io_bytes >> 10} KiB writes on {aim}"


@contextlib.contextmanager
def full_pool(chaos, random, aim, steady):
    """The gateways' own pool also holds the roster, and the checked images."""
    cluster, pool = chaos.cluster, random.choice([NEIGHBOURS_POOL, chaos.lab.pool])
    cluster.command("osd pool set-quota", pool=pool, field="max_objects", val="1")
    chaos.wait(lambda: cluster.is_full(pool), f"pool {pool} to be full")
    with _stuck_writes(chaos, random, pool, aim) as hog:
        yield f"pool {pool} is full, with {hog}"
    cluster.command("osd pool set-quota", pool=pool, field="max_objects", val="0")
    chaos.wait(lambda: not cluster.is_full(pool), f"pool {pool} to take writes")


@contextlib.contextmanager
def inactive_pg(chaos, random, aim, steady):
    cluster = chaos.cluster
    for name in ("size", "min_size"):
        cluster.set_pool(NEIGHBOURS_POOL, name, 2)
    chaos.wait(lambda: any("peered" in state for state in cluster.pg_states()), "a PG to turn inactive")
    with _stuck_writes(chaos, random, NEIGHBOURS_POOL, aim) as hog:
        yield f"the neighbours' PG is inactive, with {hog}"
    cluster.set_pool(NEIGHBOURS_POOL, "size", 1)  # It takes min_size down with it.


@contextlib.contextmanager
def throttled_hog(chaos, random, aim, steady):
    export, io_bytes = chaos.tenants.neighbours[NEIGHBOURS_POOL][aim], random.choice([BLOCK, MIB, MIB])
    namespace = {"subsystem_nqn": export.nqn, "nsid": export.nsid}
    for gateway in chaos.lab.gateways:  # Each has it in force when it answers.
        gateway.api.namespace_set_qos_limits(**namespace, rw_mbytes_per_second=1)
    with _hogging(chaos, [Hog(export, io_bytes, queues=4)]):
        yield f"a hog of {io_bytes >> 10} KiB writes is throttled on {aim}"
    steady.api.namespace_set_qos_limits(**namespace, rw_mbytes_per_second=0)


@contextlib.contextmanager
def slow_link(chaos, random, aim, steady):
    """The hog keeps about five seconds of writes in front of the link."""
    chaos.harm(aim, "slow-link")
    chaos.hold_at_least(SILENCE_S)
    aim.disturbed = True
    aim.on_node(
        "tc", "qdisc", "add", "dev", "ceph0", "root", "tbf", "rate", "100mbit", "burst", "256k", "latency", "20ms"
    )
    try:
        with _hogging(chaos, [Hog(chaos.tenants.neighbours[chaos.lab.pool][aim], MIB, queues=1, depth=64, only=aim)]):
            yield f"a hog fills the 100 Mbit/s link from {aim} to Ceph"
    finally:
        aim.on_node("tc", "qdisc", "del", "dev", "ceph0", "root")


@contextlib.contextmanager
def no_monitors(chaos, random, aim, steady):
    chaos.round.harm.monitors = False
    chaos.hold_at_least(SILENCE_S)
    chaos.lab.mon("pause")
    try:
        yield "the monitor hangs"
    finally:
        chaos.lab.mon("resume")


@contextlib.contextmanager
def connection_storm(chaos, random, aim, steady):
    storm = Storm(aim.addr, chaos.tenants.storm_nqn, chaos.totals)
    with _running(storm):
        chaos.wait(lambda: storm.steps or storm.error, "the storm's first wave")
        yield f"waves of hosts connect to {aim}"


@contextlib.contextmanager
def luks_opens(chaos, random, aim, steady):
    """Every gateway derives each image's key, which takes seconds of CPU."""
    tenants = chaos.tenants
    namespace = {"subsystem_nqn": tenants.shared_nqn, "rbd_pool_name": chaos.lab.pool, "block_size": BLOCK}
    namespace |= {
        "anagrpid": tenants.groups[aim],
        "encryption_entries": [{"format": "luks1", "key_id": tenants.luks_key}],
    }
    with ThreadPoolExecutor() as pool:
        additions = [pool.submit(steady.api.namespace_add, **namespace, rbd_image_name=name) for name in LUKS_IMAGES]
        yield f"{len(additions)} LUKS images are opened"
    for addition in additions:
        steady.api.namespace_delete(subsystem_nqn=tenants.shared_nqn, nsid=addition.result().nsid)
        chaos.totals.add("LUKS namespaces added")


@contextlib.contextmanager
def flatten(chaos, random, aim, steady):
    user = chaos.clone_users[aim]
    image = random.choice([user.leaf, user.middle])
    image.remove_origin()  # So the ancestors' objects go as the flatten ends.
    with ThreadPoolExecutor() as pool:
        flattened = pool.submit(user.flatten, image)
        yield f"{image.name} is flattened under its host on {aim}"
    flattened.result()
    chaos.totals.add("flattens")


@contextlib.contextmanager
def new_gateway(chaos, random, aim, steady):
    """It listens for every subsystem, but no host learns of it. It is then removed as the docs say."""
    newcomer, tenants = chaos.start_newcomer(), chaos.tenants
    steady.raw.drain_gateway(gateway=newcomer.host, drain=False)  # From its last removal.
    subsystems = (chaos.exports[0].nqn, tenants.shared_nqn, tenants.apart_nqn)
    listener = {"host_name": newcomer.host, "traddr": newcomer.addr, "trsvcid": 4420}
    for nqn in subsystems:
        newcomer.api.create_listener(nqn=nqn, **listener)
    yield f"{newcomer} joins with no host connected, and then leaves"
    steady.api.drain_gateway(gateway=newcomer.host, drain=True)
    for nqn in subsystems:
        newcomer.api.delete_listener(nqn=nqn, force=True, **listener)
    chaos.fences.excuse_newcomer(newcomer.addr)
    newcomer.stop()
    chaos.wait(lambda: not newcomer.running, f"{newcomer} to stop")


@contextlib.contextmanager
def _restart(chaos, gateway):
    chaos.act(gateway, "stop")
    gateway.act("start")  # It waits for the stop to end.
    # So that its failback happens during the trouble. It cannot start without a monitor.
    deadline = time.monotonic() + RETURN_S * chaos.round.harm.monitors
    path = chaos.host.paths[gateway.index]
    chaos.wait(lambda: path.states or time.monotonic() > deadline, f"{gateway} to listen")
    yield f"{gateway} restarts"


@contextlib.contextmanager
def _drain(chaos, gateway):
    with ThreadPoolExecutor() as pool:
        drained = pool.submit(gateway.raw.drain_gateway, drain=True)  # A stuck write can keep it waiting, or fail it.
        yield f"{gateway} drains"
    drained.result()
    gateway.api.drain_gateway(drain=False)


@contextlib.contextmanager
def _kill(chaos, gateway):
    chaos.act(gateway, "kill")
    yield f"{gateway} is killed"
    gateway.act("start")


def _together(trouble, companion, chaos, random):
    """The companion begins after the trouble, and is mended after it."""
    victim, other, steady = random.sample(chaos.lab.gateways, 3)
    chaos.round.outlasts_waits = True
    chaos.round.hold_s = min(chaos.round.hold_s, 2)
    chaos.hold_at_least(NEWCOMER_S if trouble is new_gateway and not companion else 1)
    with (
        contextlib.ExitStack() as later,
        trouble(chaos, random, random.choice([victim, victim, other]), steady) as what,
    ):
        yield f"{what}; {later.enter_context(companion(chaos, victim))}" if companion else what


def no_monitors_or_roster(chaos, random):
    """As when one machine holds both."""
    osd = chaos.cluster.primary(chaos.lab.pool, ROSTER_OBJECT)
    chaos.round.outlasts_waits = True
    with no_monitors(chaos, random, None, None):
        chaos.lab.osd(osd, "pause")
        yield f"the monitor and osd.{osd}, which has the roster, hang"
        chaos.lab.osd(osd, "resume")


_TROUBLES = (
    full_pool,
    inactive_pg,
    slow_link,
    no_monitors,
    connection_storm,
    throttled_hog,
    luks_opens,
    flatten,
    new_gateway,
)
_COMPANIONS = {"": None, "+restart": _restart, "+drain": _drain, "+kill": _kill}
TROUBLES = {
    trouble.__name__.replace("_", "-") + suffix: functools.partial(_together, trouble, companion)
    for trouble in _TROUBLES
    for suffix, companion in _COMPANIONS.items()
} | {"no-monitors-or-roster": no_monitors_or_roster}
