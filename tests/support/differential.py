"""Random I/O and image operations on a chain of clones, against a model and against what librbd makes of it all."""

import errno
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import rbd

from .direct import BLOCK, KIB, MIB, OBJECT, Disk
from .modelled import Layout, ModelledImage
from .nvme import Status
from .waiting import wait_for

SMALLEST, LARGEST = 4 * MIB, 6 * MIB
SURVEY_BYTES = 96 * KIB  # So that some reads span two objects.
LAYOUTS = (
    Layout(),
    Layout(namespace="tenant", object_bytes=OBJECT // 2),
    Layout(object_bytes=2 * OBJECT),
    Layout(namespace="other"),
)


class Subject:
    """An exported image. It is changed in a few zones only, so that a clone goes on reading from its ancestors."""

    def __init__(self, lab, generator, image, subjects):
        """`subjects` is to list all that are in its subsystem."""
        self.random, self.image, self.subjects = generator, image, subjects
        host_options = {
            "io_queues": 2,
            "digests": generator.random() < 0.5,
            "host_nqn": f"nqn.2026-01.test:{image.name}",
        }
        nqn = subjects[0].disk.export.nqn if subjects else None
        self.disk = Disk(lab, image.name, host_options, nqn=nqn, **image.export_fields)
        self.zones = []
        for _ in range(3 if image.parent else 12):
            self.add_zone()

    @property
    def data(self):
        return self.image.data

    def add_zone(self):
        self.zones.append(self.random.randrange(0, LARGEST, OBJECT))

    def extent(self, longest=128 * KIB, anywhere=False):
        length = self.random.choice([BLOCK, 4 * KIB, self.random.randrange(BLOCK, longest + 1, BLOCK)])
        zone = self.random.randrange(0, len(self.data), OBJECT) if anywhere else self.random.choice(self.zones)
        offset = zone + self.random.randrange(0, OBJECT, BLOCK)
        if self.random.random() < 0.3:
            offset = max(0, zone - self.random.randrange(0, length + 1, BLOCK))
        return min(offset, len(self.data) - length), length

    def burst(self):
        """Reads and writes in flight together, none of which overlap."""
        taken, started = [], []
        for _ in range(16):
            reads, longest = self.random.random() < 0.4, self.random.choice([16 * KIB] * 6 + [128 * KIB, 600 * KIB])
            offset, length = self.extent(longest, anywhere=reads and self.random.random() < 0.5)
            if any(offset < end and start < offset + length for start, end in taken):
                continue
            taken.append((offset, offset + length))
            queue = self.random.randint(1, 2)
            if reads:
                started.append((offset, self.disk.start_read(offset, length, queue)))
            else:
                data = bytes(length) if self.random.random() < 0.1 else self.random.randbytes(length)
                self.data[offset : offset + length] = data
                started.append((offset, self.disk.start_write(offset, data, queue)))
        for offset, future in started:
            self.image.check_read(offset, future.result(60).check().data)

    def zero(self):
        offset, length = self.extent(self.random.choice([64 * KIB, 3 * OBJECT]))
        if self.random.random() < 0.5:
            self.disk.host.deallocate(self.disk.nsid, (offset // BLOCK, length // BLOCK))
        else:
            self.disk.host.write_zeroes(self.disk.nsid, offset // BLOCK, length // BLOCK)
        self.data[offset : offset + length] = bytes(length)

    def compare_and_write(self):
        offset, data = self.extent(BLOCK)[0], self.random.randbytes(BLOCK)
        matching = self.random.random() < 0.7
        expected = bytes(self.data[offset : offset + BLOCK]) if matching else self.random.randbytes(BLOCK)
        statuses = self.disk.host.compare_and_write(self.disk.nsid, offset // BLOCK, expected, data)
        assert statuses == ((0, 0) if matching else (Status.COMPARE_FAILURE, Status.ABORTED_FAILED_FUSED))
        if matching:
            self.data[offset : offset + BLOCK] = data

    def copy(self):
        """Ranges of any subjects, some long enough to be searched for holes. Those that would overlap are left out."""
        sources = self.random.choices(self.subjects, k=self.random.randint(1, 3))
        longest = self.random.choice([16 * KIB, OBJECT])
        ranges = [(source, *source.extent(longest, anywhere=True)) for source in sources]
        if self.random.random() < (0.1 if self.image.parent else 0.5):
            ranges = [(sources[0], self.random.randrange(0, SMALLEST // 2, BLOCK), MIB + OBJECT)]
        total = sum(length for _, _, length in ranges)
        at = min(self.extent()[0], len(self.data) - total)
        ranges = [(of, start, n) for of, start, n in ranges if of is not self or start + n <= at or start >= at + total]
        if ranges:
            blocks = [(of.disk.nsid, start // BLOCK, n // BLOCK) for of, start, n in ranges]
            self.disk.host.copy(self.disk.nsid, at // BLOCK, *blocks)
            data = b"".join(of.data[start : start + n] for of, start, n in ranges)
            self.data[at : at + len(data)] = data

    def resize(self, size=None):
        size = size or self.random.randrange(SMALLEST, LARGEST + 1, 4 * KIB)
        self.image.resize(size)
        last_block = self.disk.host.read_command(self.disk.nsid, size // BLOCK - 1, 1)
        wait_for(lambda: self.disk.host.execute(last_block).status == 0, "the new size")

    def shrink_and_grow(self):
        """What a clone loses reads as zeros afterwards, whatever its parent has there."""
        size = len(self.data)
        self.resize(size - self.random.randrange(4 * KIB, MIB, 4 * KIB))
        self.resize(size)

    def snapshot(self):
        self.image.snapshot(self.random.choice([0, rbd.RBD_SNAP_CREATE_SKIP_QUIESCE]))

    def remove_snapshot(self):
        if self.image.snapshots:
            self.image.remove_snapshot(self.random.choice(list(self.image.snapshots)))

    def sparsify(self):
        """Of an object that was last written direct, with zeros, so that it goes."""
        length = self.image.layout.object_bytes
        offset = self.random.randrange(len(self.data) // length) * length
        self.disk.write_until_direct(bytes(length), offset)
        self.data[offset : offset + length] = bytes(length)
        with self.image.open() as image:
            image.sparsify(4 * KIB)

    def survey(self):
        size = len(self.data)
        reads = [self.disk.start_read(at, min(SURVEY_BYTES, size - at)) for at in range(0, size, SURVEY_BYTES)]
        self.image.check_read(0, b"".join(each.result(60).check().data for each in reads))

    def survey_direct(self):
        if self.image.parent:
            self.survey()
        else:
            wait_for(lambda: self.disk.goes_direct(self.survey), f"all reads of {self.image.spec} to go direct")

    def exercise(self, rounds):
        operations = [self.snapshot, self.shrink_and_grow, self.sparsify, self.resize]
        operations += [self.snapshot, self.remove_snapshot, self.snapshot]
        schedule = list(itertools.islice(itertools.cycle(operations), rounds))
        self.random.shuffle(schedule)
        steps = self.burst, self.zero, self.compare_and_write, self.copy
        for operation in schedule:
            for step in self.random.choices(steps, [8, 1, 1, 2], k=24):
                step()
            operation()
            self.survey()
            if self.random.random() < 0.3:
                self.add_zone()
        self.burst()


def _flatten(image):
    """As the manual says, it is repeated if it is the first to meet a flattened ancestor. That mends the line."""
    try:
        image.flatten()
    except rbd.OSError as error:
        if error.errno != errno.ESTALE:
            raise
        image.flatten()


def _flatten_under_io(flattened, subjects):
    """The removal of the parent's snapshot takes effect as the flatten ends, so its objects go too."""
    flattened.image.remove_origin()
    for subject in subjects:
        subject.survey_direct()
    with ThreadPoolExecutor() as threads:
        flatten = threads.submit(_flatten, flattened.image)
        for subject in itertools.cycle(subjects):
            subject.burst()
            if flatten.done():
                break
    flatten.result()
    for subject in subjects:
        subject.survey_direct()


def run_differential(lab, seed, rounds, generations, layouts=LAYOUTS, between=lambda: None):
    """`between` is called after each generation's rounds, and may change the cluster."""
    generator, subjects, image = random.Random(seed), [], None
    for number, layout in zip(range(generations), itertools.cycle(layouts)):
        image = ModelledImage(lab, f"subject{number}", layout, LARGEST, parent=image)
        if subjects:  # Neither may show in the clone.
            subjects[-1].burst()
            subjects[-1].shrink_and_grow()
        subjects.append(Subject(lab, generator, image, subjects))
        subjects[-1].exercise(rounds)
        between()
    # One clone stays as it is, unless it is the only one, for the tools to check.
    for number in generator.sample(range(1, generations), max(generations - 2, generations == 2)):
        _flatten_under_io(subjects[number], subjects[number:])
    for subject in subjects:
        subject.survey_direct()
        subject.image.verify()
        path = subject.disk.path
        assert path.direct_ios > (0 if subject.image.parent else path.librbd_ios)
