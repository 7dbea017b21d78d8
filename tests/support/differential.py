"""Random I/O and image operations, against a model and against what librbd makes of the image afterwards."""

import itertools
import random

import rbd

from .direct import BLOCK, KIB, MIB, OBJECT, Disk, assert_object_map_is_right, create_image
from .nvme import Status
from .waiting import wait_for

LARGEST = 4 * MIB


class Subject:
    """One image with its model. Cloning gives another."""

    def __init__(self, lab, generator, name, data):
        self.lab, self.random, self.name, self.data = lab, generator, name, bytearray(data)
        self.disk = Disk(lab, name, {"io_queues": 2, "digests": generator.random() < 0.5})
        self.admin = lab.cleanups.enter_context(lab.image(name))
        self.snapshots: dict[str, bytes] = {}
        self.parents = set()
        self.names = (f"s{number}" for number in itertools.count())

    def extent(self, longest=128 * KIB):
        length = self.random.choice([BLOCK, 4 * KIB, self.random.randrange(BLOCK, longest + 1, BLOCK)])
        length = min(length, len(self.data))
        offset = self.random.randrange(0, len(self.data), BLOCK)
        if self.random.random() < 0.3:
            offset = max(0, offset // OBJECT * OBJECT - self.random.randrange(0, length + 1, BLOCK))
        return min(offset, len(self.data) - length), length

    def burst(self):
        """Reads and writes in flight together, none of which overlap."""
        taken, started = [], []
        for _ in range(16):
            offset, length = self.extent(self.random.choice([16 * KIB] * 6 + [128 * KIB, 600 * KIB]))
            if any(offset < end and start < offset + length for start, end in taken):
                continue
            taken.append((offset, offset + length))
            queue = self.random.randint(1, 2)
            if self.random.random() < 0.4:
                started.append((self.disk.start_read(offset, length, queue), self.data[offset : offset + length]))
            else:
                data = bytes(length) if self.random.random() < 0.1 else self.random.randbytes(length)
                self.data[offset : offset + length] = data
                started.append((self.disk.start_write(offset, data, queue), b""))
        for future, expected in started:
            right = future.result(60).check().data == expected
            assert right, "a read differs from the model"

    def zero(self):
        offset, length = self.extent(self.random.choice([64 * KIB, 3 * OBJECT]))
        if self.random.random() < 0.5:
            self.disk.host.deallocate(self.disk.nsid, (offset // BLOCK, length // BLOCK))
        else:
            self.disk.host.write_zeroes(self.disk.nsid, offset // BLOCK, length // BLOCK)
        self.data[offset : offset + length] = bytes(length)

    def compare_and_write(self):
        offset, data = self.random.randrange(0, len(self.data), BLOCK), self.random.randbytes(BLOCK)
        matching = self.random.random() < 0.7
        expected = bytes(self.data[offset : offset + BLOCK]) if matching else self.random.randbytes(BLOCK)
        statuses = self.disk.host.compare_and_write(self.disk.nsid, offset // BLOCK, expected, data)
        assert statuses == ((0, 0) if matching else (Status.COMPARE_FAILURE, Status.ABORTED_FAILED_FUSED))
        if matching:
            self.data[offset : offset + BLOCK] = data

    def resize(self):
        size = self.random.randrange(2 * MIB, LARGEST + 1, 4 * KIB)
        self.admin.resize(size)
        self.data = self.data[:size].ljust(size, b"\0")
        last_block = self.disk.host.read_command(self.disk.nsid, size // BLOCK - 1, 1)
        wait_for(lambda: self.disk.host.execute(last_block).status == 0, "the new size")

    def snapshot(self):
        name = next(self.names)
        self.admin.create_snap(name, self.random.choice([0, rbd.RBD_SNAP_CREATE_SKIP_QUIESCE]))
        self.snapshots[name] = bytes(self.data)
        return name

    def remove_snapshot(self):
        if removable := sorted(self.snapshots.keys() - self.parents):
            name = self.random.choice(removable)
            self.admin.remove_snap(name)
            del self.snapshots[name]

    def sparsify(self):
        """Of an object that was last written direct, with zeros, so that it goes."""
        offset = self.random.randrange(len(self.data) // OBJECT) * OBJECT
        self.disk.write_until_direct(bytes(OBJECT), offset)
        self.data[offset : offset + OBJECT] = bytes(OBJECT)
        self.admin.sparsify(4 * KIB)

    def flatten(self):
        if self.admin.overlap():
            self.admin.flatten()

    def clone(self):
        self.parents.add(snapshot := self.snapshot())
        rbd.RBD().clone(self.lab.ioctx, self.name, snapshot, self.lab.ioctx, self.name + "c", clone_format=2)
        return Subject(self.lab, self.random, self.name + "c", self.data)

    def exercise(self, rounds):
        operations = [self.snapshot, self.resize, self.snapshot, self.sparsify, self.remove_snapshot, self.snapshot]
        schedule = list(itertools.islice(itertools.cycle(operations), rounds))
        self.random.shuffle(schedule)
        schedule.insert(self.random.randint(rounds // 2, rounds), self.flatten)
        for operation in schedule:
            for step in self.random.choices([self.burst, self.zero, self.compare_and_write], [8, 1, 1], k=30):
                step()
            operation()
        self.burst()

    def verify(self):
        lab, copy = self.lab, create_image(self.lab, self.name + "-copy")
        versions = [(f"@{name}", data) for name, data in self.snapshots.items()] + [("", bytes(self.data))]
        since = []
        for suffix, data in versions:
            right = lab.image_bytes(self.name + suffix) == data
            assert right, f"{self.name}{suffix} differs from the model"
            assert_object_map_is_right(lab, self.name + suffix)
            # --whole-object takes the changes from the object maps.
            diff = lab.rbd("export-diff", "--whole-object", *since, self.name + suffix, "-", text=False)
            lab.rbd("import-diff", "-", copy, input=diff, text=False)
            with lab.image(copy, read_only=True) as rebuilt:
                right = rebuilt.read(0, rebuilt.size()) == data
            assert right, f"the chain of diffs does not rebuild {self.name}{suffix}"
            since = ["--from-snap", suffix[1:]]


def run_differential(lab, seed, rounds, generations):
    subjects = [Subject(lab, random.Random(seed), create_image(lab, "subject", 3 * MIB), bytes(3 * MIB))]
    subjects[0].exercise(rounds)
    for _ in range(generations - 1):
        subjects.append(subjects[-1].clone())
        subjects[-2].burst()  # Must not show in the clone.
        subjects[-1].exercise(rounds)
    for subject in subjects:
        subject.verify()
        path = subject.disk.path
        assert path.direct_ios > path.librbd_ios
