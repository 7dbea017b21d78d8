"""Another host, with its own subsystem and image, whose writes fill all its queues and hardly move."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from support.flood import Flood
from support.lab import Lab
from support.nvme import Admin, Command, Controller
from support.nvme.controller import NUMBER_OF_QUEUES
from support.waiting import wait_for

from ..datapath.layouts import Layout
from ..datapath.sides import Target
from ..images import KIB, MIB, OBJECT, Contents

POOL = "neighbour"
IMAGE_BYTES = 256 * MIB
LAYOUT = Layout("neighbour", (Contents.filled(IMAGE_BYTES, data_pool=POOL),))
HOST_NQN = "nqn.2016-06.io.spdk:neighbour"
BLOCK = 512
LIMIT_MIB_PER_S = 1


def create_pool(lab: Lab) -> None:
    """It wants two replicas and the lab has one OSD, so that `min_size` decides whether its PG is active."""
    lab.ceph("config", "set", "global", "mgr_stats_period", 1)  # Each run waits for the pool's state.
    lab.ceph("osd", "pool", "create", POOL, 1)
    lab.ceph("osd", "pool", "set", POOL, "size", 2)
    lab.ceph("osd", "pool", "set", POOL, "min_size", 1)
    lab.rbd("pool", "init", POOL)


def _set_inactive(side: Target, inactive: bool) -> None:
    def states() -> list[str]:
        return [
            state for pg in side.lab.ceph_json("pg", "ls-by-pool", POOL)["pg_stats"] for state in pg["state"].split("+")
        ]

    side.lab.ceph("osd", "pool", "set", POOL, "min_size", 2 if inactive else 1)
    wait_for(lambda: ("peered" if inactive else "active") in states(), "the neighbour's PG to change its state")


def _set_full(side: Target, full: bool) -> None:
    side.lab.ceph("osd", "pool", "set-quota", POOL, "max_objects", int(full))
    wait_for(lambda: ("full_quota" in side.lab.ceph("osd", "pool", "ls", "detail")) == full, "the pool's quota to act")


def _set_throttled(side: Target, throttled: bool) -> None:
    side.throttle(LAYOUT, LIMIT_MIB_PER_S if throttled else 0)


@dataclass(frozen=True)
class Neighbour:
    set_trouble: Callable[[Target, bool], None]
    io_bytes: int
    most_mib_per_s: float = 0  # More would show that its trouble is not real.


NEIGHBOURS = {
    f"{trouble}-{size}": Neighbour(set_trouble, io_bytes, most_mib_per_s)
    for trouble, set_trouble, most_mib_per_s in (
        ("inactive", _set_inactive, 0),
        ("full", _set_full, 0),
        ("throttled", _set_throttled, 3 * LIMIT_MIB_PER_S),
    )
    for size, io_bytes in (("4k", 4 * KIB), ("1m", MIB))
}


def _sending_has_ended() -> bool:
    """The target has taken all the data that it will take for now."""
    spent_s = time.process_time()
    time.sleep(0.2)
    return time.process_time() - spent_s < 0.04


def _queues_granted(side: Target, wanted: int) -> int:
    with Controller(side.gateway.addr, side.nqn(LAYOUT), host_nqn=HOST_NQN, io_queues=0) as host:
        request = Command(Admin.SET_FEATURES, 0, (NUMBER_OF_QUEUES, (wanted - 1) * 0x10001))
        return min(wanted, (host.admin(request).result & 0xFFFF) + 1)


@contextlib.contextmanager
def beside(side: Target, neighbour: Neighbour, most_queues: int) -> Iterator[None]:
    """Afterwards, none of its commands is left in the target."""
    nqn = side.nqn(LAYOUT)
    side.export(LAYOUT)
    side.wait_optimized(LAYOUT)
    queues = _queues_granted(side, most_queues)
    with Controller(side.gateway.addr, nqn, host_nqn=HOST_NQN, io_queues=queues) as host:
        # As on a volume in use: the gateway holds the lock, and has written to every object.
        for offset in range(0, IMAGE_BYTES, OBJECT):
            host.write(1, offset // BLOCK, b"n" * BLOCK)
        neighbour.set_trouble(side, True)
        flood = Flood(host, 1, BLOCK, IMAGE_BYTES, neighbour.io_bytes)
        flood.fill()
        wait_for(_sending_has_ended, "the neighbour's queues to fill")
        started, earlier_bytes = time.monotonic(), flood.written_bytes
        yield
        if failure := flood.error or flood.path_failure:
            raise SystemExit(f"a write of the neighbour failed on {side.name}: {failure}")
        rate = (flood.written_bytes - earlier_bytes) / MIB / (time.monotonic() - started)
        if rate > neighbour.most_mib_per_s:
            raise SystemExit(f"the neighbour on {side.name} was not held up: it wrote {rate:.2f} MiB/s")
    neighbour.set_trouble(side, False)
    wait_for(lambda: not side.gateway.spdk("nvmf_subsystem_get_controllers", nqn=nqn), "the neighbour's writes to end")
