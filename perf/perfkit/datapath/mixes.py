"""The mixes of commands that perf/spread sends."""

from dataclasses import dataclass, replace

from ..images import KIB, OBJECT
from .layouts import BOOTING, FLEET, GOLDEN, USED_CLONE, USED_THIN, Layout

SIZES = {4 * KIB: 0.6, 16 * KIB: 0.3, 64 * KIB: 0.1}
READS = 0.7
HOT_OBJECTS, HOT_COMMANDS = 0.2, 0.8
PARENT_READS = 0.5  # Of a clone's reads.
GROWTH = 0.001  # Of writes: those to an object that the volume does not have yet.


@dataclass(frozen=True)
class Stream:
    """Commands of one kind, spread evenly over the first `span_bytes` of some objects of some namespaces."""

    operation: str
    weight: float
    nsids: range
    objects: range
    span_bytes: int = OBJECT
    io_bytes: int = 4 * KIB

    def __str__(self) -> str:
        places = self.nsids.start, len(self.nsids), self.objects.start, len(self.objects), self.span_bytes
        return ":".join(map(str, (self.operation, self.weight, self.io_bytes, *places)))


Mix = tuple[Stream, ...]


def _nsids(layout: Layout) -> range:
    return range(1, len(layout.images) + 1)


def uniform(layout: Layout, operation: str, io_bytes: int) -> Mix:
    """Over all the data of a layout whose images are alike."""
    image = layout.images[0]
    return (Stream(operation, 1, _nsids(layout), image.objects, image.data_bytes, io_bytes),)


def _with_hot_spots(stream: Stream) -> list[Stream]:
    hot = round(len(stream.objects) * HOT_OBJECTS)
    return [
        replace(stream, weight=stream.weight * HOT_COMMANDS, objects=stream.objects[:hot]),
        replace(stream, weight=stream.weight * (1 - HOT_COMMANDS), objects=stream.objects[hot:]),
    ]


def _in_all_sizes(streams: list[Stream]) -> Mix:
    return tuple(
        replace(stream, weight=stream.weight * share, io_bytes=size)
        for stream in streams
        for size, share in SIZES.items()
    )


def fleet() -> Mix:
    every = _nsids(FLEET)
    first_clone = FLEET.images.index(USED_CLONE)
    thin, clones = every[:first_clone], every[first_clone:]
    own = USED_THIN.objects, USED_THIN.data_bytes
    used = [
        Stream("read", READS / 2, thin, *own),
        Stream("read", READS / 2 * (1 - PARENT_READS), clones, *own),
        Stream("read", READS / 2 * PARENT_READS, clones, GOLDEN.objects),
        Stream("write", (1 - READS) * (1 - GROWTH), every, *own),
    ]
    # These create an object in a thin volume, and copy one up in a clone.
    growth = Stream("write", (1 - READS) * GROWTH, every, GOLDEN.objects)
    return _in_all_sizes([*(part for stream in used for part in _with_hot_spots(stream)), growth])


def boot_storm() -> Mix:
    return _in_all_sizes([Stream("read", 1, _nsids(BOOTING), GOLDEN.objects)])
