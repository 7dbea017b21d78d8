"""What is measured, in suites that each get a cluster of their own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from support.lab import Lab

from ..images import KIB, MIB
from ..setup import new_cluster
from . import clusters, layouts, mixes
from .layouts import FILLED, SMALL, Layout, Life

WARMUP_S = 1


@dataclass(frozen=True)
class Workload:
    name: str
    layout: Layout
    depth: int = 128  # Of each connection.
    # Either a pattern for spdk_nvme_perf, or a mix for nvme_spread. With neither, the side is idle.
    pattern: str = ""
    io_bytes: int = 0
    digests: bool = False
    mix: mixes.Mix = ()
    connections: int = 1
    snapshots: bool = False  # One a second, of each image in turn.

    @property
    def warmup_s(self) -> int:
        return 0 if self.layout.life is Life.TAKEN_OVER else WARMUP_S


@dataclass(frozen=True)
class Suite:
    workloads: list[Workload]
    least_osds: int = 1
    prepare: Callable[[Lab], None] | None = None  # Before any side connects.

    def start_cluster(self, lab: Lab, osds: int = 1, store: str = "memstore") -> None:
        new_cluster(lab, osds=max(osds, self.least_osds), store=store)
        if self.prepare:
            self.prepare(lab)


def _plain(name: str, pattern: str, io_bytes: int, depth: int = 128, layout: Layout = FILLED) -> Workload:
    return Workload(name, layout, depth, pattern, io_bytes)


def _both(size_name: str, io_bytes: int, depth: int = 128, order: str = "rand") -> list[Workload]:
    return [_plain(f"{size_name}-{order}{verb}", order + verb, io_bytes, depth) for verb in ("read", "write")]


def _both_4k_on(layout: Layout) -> list[Workload]:
    return [replace(each, name=f"{each.name}-{layout.name}", layout=layout) for each in _both("4k", 4 * KIB)]


def _uniform(name: str, operation: str, io_bytes: int, layout: Layout, depth: int = 128) -> Workload:
    return Workload(name, layout, depth, mix=mixes.uniform(layout, operation, io_bytes))


_ZEROED = Layout("zeroed", (SMALL,))
SUITES = {
    "main": Suite(
        [
            *_both("4k", 4 * KIB),
            *_both("16k", 16 * KIB),
            *_both("1m", MIB, 16, order=""),
            _plain("16k-randread-qd1", "randread", 16 * KIB, 1),
        ]
    ),
    "volumes": Suite(
        [
            Workload("fleet", layouts.FLEET, 4, mix=mixes.fleet(), connections=32, snapshots=True),
            Workload("boot-storm", layouts.BOOTING, 4, mix=mixes.boot_storm(), connections=32),
            _plain("4k-randread-cold-clone", "randread", 4 * KIB, layout=layouts.COLD_CLONE),
            _plain("4k-randread-empty", "randread", 4 * KIB, layout=layouts.EMPTY),
            _uniform("4k-randwrite-256g", "write", 4 * KIB, layouts.LARGE),
        ]
    ),
    "coded": Suite(
        [
            each
            for pool in clusters.CODED_POOLS
            for each in _both_4k_on(Layout(pool, (replace(SMALL, data_pool=pool),)))
        ],
        least_osds=3,
        prepare=clusters.add_coded_pools,
    ),
    "secure": Suite(_both_4k_on(replace(FILLED, name="secure")), prepare=clusters.require_secure_mode),
    "features": Suite(
        [
            *_both_4k_on(Layout("tls", (SMALL,), tls=True)),
            *_both_4k_on(Layout("luks", (SMALL,), luks=True)),
            # librbd ignores a deallocation of less.
            _uniform("64k-deallocate", "deallocate", 64 * KIB, _ZEROED, 32),
            _uniform("64k-write-zeroes", "write-zeroes", 64 * KIB, _ZEROED, 32),
            _uniform("512b-compare-and-write", "compare-and-write", 512, Layout("compared", (SMALL,)), 32),
        ]
    ),
    "first-writes": Suite(
        [
            _plain("4k-randwrite-empty", "randwrite", 4 * KIB, layout=layouts.NEW_IMAGE),
            _plain("4k-randwrite-clone", "randwrite", 4 * KIB, layout=layouts.NEW_CLONE),
        ]
    ),
    "other": Suite(
        [
            *_both("512b", 512),
            *_both("64k", 64 * KIB, 64),
            *_both("128k", 128 * KIB, 32),
            *_both("4k", 4 * KIB, order=""),
            _plain("4k-70-30", "randrw", 4 * KIB),
            _plain("4k-randread-qd8", "randread", 4 * KIB, 8),
            _plain("4k-randread-qd16", "randread", 4 * KIB, 16),
            _plain("16k-randwrite-qd1", "randwrite", 16 * KIB, 1),
            _plain("4k-randread-clone", "randread", 4 * KIB, layout=layouts.CLONE),
        ]
    ),
    # Apart, since one digest makes the peers poll for good, which would count against them in every later run.
    "digests": Suite([replace(each, name=f"{each.name}-digests", digests=True) for each in _both("16k", 16 * KIB)]),
    "images": Suite(
        [
            _uniform(f"4k-rand{verb}-{count}-images", verb, 4 * KIB, layouts.filled_images(count))
            for count in (1, 64, 256)
            for verb in ("read", "write")
        ]
    ),
    "idle": Suite([Workload("idle-100-images", layouts.IDLE)]),
}
WORKLOADS = {workload.name: workload for suite in SUITES.values() for workload in suite.workloads}
# Those with a bar to meet.
_TARGETS = {"4k-randread", "4k-randwrite", "16k-randread", "1m-read", "1m-write", "volumes", "coded", "secure"}
GROUPS = ["targets", *SUITES]


def chosen_suites(names: list[str], fits: Callable[[Workload], bool] = lambda _: True) -> Iterator[Suite]:
    """Each cut down to the workloads that are named, by themselves or by a group."""
    wanted = set(names) | (_TARGETS if "targets" in names else set())
    for name, suite in SUITES.items():
        if chosen := [each for each in suite.workloads if {name, each.name} & wanted and fits(each)]:
            yield replace(suite, workloads=chosen)
