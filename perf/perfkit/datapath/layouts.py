"""The images that workloads run on."""

import enum
from dataclasses import dataclass

import rbd
from support.lab import Lab

from ..images import GIB, KIB, MIB, Contents

PASSPHRASE = "for the benchmark"


class Life(enum.Enum):
    KEPT = enum.auto()  # Each side has images of its own, and keeps them open.
    SINGLE_USE = enum.auto()  # Made anew for each run, which changes what the next one would measure.
    TAKEN_OVER = enum.auto()  # All sides share them. Each opens them for a run, knowing nothing of them.


@dataclass(frozen=True)
class Layout:
    """The images of one subsystem, in the order of their NSIDs."""

    name: str
    images: tuple[Contents, ...]
    life: Life = Life.KEPT
    # A write to each image's last block comes before a run. librbd uses the object map only once it has the lock.
    locked: bool = False
    luks: bool = False
    tls: bool = False

    def create(self, lab: Lab, side: str) -> list[str]:
        """Those that do not exist yet. Returns the names of all."""
        owner = "shared" if self.life is Life.TAKEN_OVER else side
        names = [f"{owner}-{self.name}-{index}" for index in range(len(self.images))]
        if names[0] in rbd.RBD().list(lab.ioctx):
            return names
        for name, contents in zip(names, self.images, strict=True):
            contents.create(lab, name)
            if self.luks:
                with lab.image(name) as image:
                    image.encryption_format(rbd.RBD_ENCRYPTION_FORMAT_LUKS2, PASSPHRASE)
        return names


def clone_of(parent: Contents) -> Contents:
    return Contents(parent.size, parent=parent)


def filled_images(count: int) -> Layout:
    return Layout(f"of{count}", (Contents.filled(GIB // count),) * count)


FILLED = Layout("filled", (Contents.filled(GIB),))
IDLE = Layout("idle", (Contents(GIB),) * 100)
CLONE = Layout("clone", (clone_of(Contents.filled(GIB)),), locked=True)

# Large enough that most of a run's writes are the first to their object.
NEW_IMAGE = Layout("new", (Contents(100 * GIB),), Life.SINGLE_USE)
# librbd copies all of a parent's object up, unless it is all zeros.
NEW_CLONE = Layout("copy", (clone_of(Contents.filled(4 * GIB, data_bytes=4 * KIB, padded=True)),), Life.SINGLE_USE)

GOLDEN = Contents(4 * GIB, range(128))
USED_THIN = Contents(GOLDEN.size, range(128, 256), data_bytes=128 * KIB)
USED_CLONE = Contents(GOLDEN.size, USED_THIN.objects, USED_THIN.data_bytes, parent=GOLDEN)
FLEET = Layout("fleet", (USED_THIN,) * 32 + (USED_CLONE,) * 32, Life.TAKEN_OVER)
BOOTING = Layout("booting", (clone_of(GOLDEN),) * 64, Life.TAKEN_OVER, locked=True)

# So much larger than any cache that reads miss.
VAST_PARENT = Contents.filled(128 * GIB, data_bytes=0, padded=True)
COLD_CLONE = Layout("cold", (clone_of(VAST_PARENT),), locked=True)
EMPTY = Layout("empty", (Contents(100 * GIB),), locked=True)
LARGE = Layout("large", (Contents.filled(256 * GIB, data_bytes=4 * KIB),), Life.TAKEN_OVER)

SMALL = Contents.filled(256 * MIB)
