"""What is measured, and the images that it runs on."""

from dataclasses import dataclass

import rados
import rbd

from ..setup import create_image

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True)
class Layout:
    """The images of one subsystem."""

    name: str
    count: int = 1
    total_bytes: int = GIB
    filled: bool = True
    cloned: bool = False
    single_use: bool = False  # A run changes what the next one would measure.
    data_pool: str | None = None

    def create(self, ioctx: rados.Ioctx, prefix: str) -> list[str]:
        names = [f"{prefix}-{self.name}-{index}" for index in range(self.count)]
        size = self.total_bytes // self.count
        for name in names:
            if not self.cloned:
                create_image(ioctx, name, size, self.filled, self.data_pool)
                continue
            if (parent := f"parent-{size}") not in rbd.RBD().list(ioctx):
                create_image(ioctx, parent, size, filled=True)
                with rbd.Image(ioctx, parent) as image:
                    image.create_snap("base")
                    image.protect_snap("base")
            rbd.RBD().clone(ioctx, parent, "base", ioctx, name)
        return names


FILLED = Layout("filled")
# Large enough that most of a run's writes are the first to their object.
EMPTY = Layout("empty", total_bytes=100 * GIB, filled=False, single_use=True)
NEW_CLONE = Layout("copy", total_bytes=4 * GIB, cloned=True, single_use=True)


@dataclass(frozen=True)
class Workload:
    name: str
    pattern: str
    io_bytes: int
    depth: int = 128
    layout: Layout = FILLED
    digests: bool = False
    one_queue: bool = False  # Spread over the namespaces by nvme_spread.


def _both(size_name: str, io_bytes: int, depth: int = 128, order: str = "rand") -> list[Workload]:
    return [Workload(f"{size_name}-{order}{verb}", order + verb, io_bytes, depth) for verb in ("read", "write")]


SUITES = {
    "main": [
        *_both("4k", 4 * KIB),
        *_both("16k", 16 * KIB),
        *_both("1m", MIB, 16, order=""),
        Workload("16k-randread-qd1", "randread", 16 * KIB, 1),
    ],
    "other": [
        *_both("512b", 512),
        *_both("64k", 64 * KIB, 64),
        *_both("128k", 128 * KIB, 32),
        *_both("4k", 4 * KIB, order=""),
        Workload("4k-70-30", "randrw", 4 * KIB),
        Workload("16k-randwrite-qd1", "randwrite", 16 * KIB, 1),
        Workload("4k-randwrite-empty", "randwrite", 4 * KIB, layout=EMPTY),
        Workload("4k-randread-clone", "randread", 4 * KIB, layout=Layout("clone", cloned=True)),
        Workload("4k-randwrite-clone", "randwrite", 4 * KIB, layout=NEW_CLONE),
    ],
    # Apart, since one digest makes the peers poll for good, which would count against them in every later run.
    "digests": [
        Workload("16k-randread-digests", "randread", 16 * KIB, digests=True),
        Workload("16k-randwrite-digests", "randwrite", 16 * KIB, digests=True),
    ],
    "images": [
        Workload(f"4k-{pattern}-{count}-images", pattern, 4 * KIB, layout=Layout(f"of{count}", count), one_queue=True)
        for count in (1, 64, 256)
        for pattern in ("randread", "randwrite")
    ],
    "idle": [Workload("idle-100-images", "idle", 0, layout=Layout("idle", 100, 100 * GIB, filled=False))],
}
WORKLOADS = {workload.name: workload for suite in SUITES.values() for workload in suite}
