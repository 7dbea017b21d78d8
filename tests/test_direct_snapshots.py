"""Snapshots that other clients take while writes go direct."""

import concurrent.futures
import itertools
import struct
import threading

import pytest
import rbd
from support.direct import (
    BLOCK,
    OBJECT,
    Disk,
    assert_object_map_is_right,
    create_image,
    direct_traffic_held,
    start_held_write,
)
from support.waiting import wait_for

OLD, NEW = b"o" * BLOCK, b"n" * BLOCK
either_way = pytest.mark.parametrize("flags", [0, rbd.RBD_SNAP_CREATE_SKIP_QUIESCE], ids=["quiesce", "skip-quiesce"])


def read_snapshot(lab, image, snapshot, *offsets):
    with lab.image(image, snapshot=snapshot, read_only=True) as opened:
        return [opened.read(offset, BLOCK) for offset in offsets]


@either_way
def test_a_write_in_flight_cannot_change_a_finished_snapshot(lab, flags):
    disk = Disk(lab, create_image(lab, "image"))
    disk.write_until_direct(OLD, 0)

    def take_and_read():
        with lab.image("image") as image:
            image.create_snap("s", flags)
        return read_snapshot(lab, "image", "s", 0)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        with direct_traffic_held(disk.gateway) as ports:
            write = start_held_write(disk, ports, 0, NEW)
            snapshot = pool.submit(take_and_read)
            concurrent.futures.wait([snapshot], timeout=1.5)  # Time enough to finish, if nothing waits for the write.
        write.result(60).check()
        assert snapshot.result(60) == read_snapshot(lab, "image", "s", 0)
    assert disk.read(0, BLOCK) == NEW


@either_way
def test_writes_after_a_snapshot_miss_it_and_show_in_the_diff(lab, flags):
    disk = Disk(lab, create_image(lab, "image"))
    disk.write_until_direct(OLD, 0, OBJECT, 2 * OBJECT)
    with lab.image("image") as image:
        image.create_snap("s", flags)
    disk.write_until_direct(NEW, 2 * OBJECT)
    disk.write(0, NEW)
    assert read_snapshot(lab, "image", "s", 0, OBJECT, 2 * OBJECT) == [OLD] * 3
    changed = []
    with lab.image("image", read_only=True) as image:
        image.diff_iterate(0, image.size(), "s", lambda offset, *_: changed.append(offset), whole_object=True)
    assert changed == [0, 2 * OBJECT]
    assert_object_map_is_right(lab, "image")


class OrderedWriter:
    """Writes a rising number to one object after another, each write after the last one's acknowledgement.

    The first object's goes through librbd, as a compare-and-write, so that the two paths alternate.
    """

    OFFSETS = tuple(range(0, 4 * OBJECT, OBJECT))

    def __init__(self, disk):
        self.disk, self.stopped = disk, threading.Event()

    @staticmethod
    def block(number):
        return struct.pack("<Q", number) * (BLOCK // 8)

    def run(self):
        for number in itertools.takewhile(lambda _: not self.stopped.is_set(), itertools.count(1)):
            statuses = self.disk.host.compare_and_write(self.disk.nsid, 0, self.block(number - 1), self.block(number))
            assert statuses == (0, 0)
            for offset in self.OFFSETS[1:]:
                self.disk.write(offset, self.block(number))


@either_way
def test_snapshots_under_ordered_writes_are_consistent_and_final(lab, flags):
    disk = Disk(lab, create_image(lab, "image"))
    writer, first_seen = OrderedWriter(disk), {}
    with concurrent.futures.ThreadPoolExecutor() as pool, lab.image("image") as image:
        writing = pool.submit(writer.run)
        try:
            for name in map(str, range(8)):
                target = disk.path.direct_ios + 12
                wait_for(lambda target=target: writing.done() or disk.path.direct_ios > target, interval_s=0.01)
                image.create_snap(name, flags)
                first_seen[name] = read_snapshot(lab, "image", name, *writer.OFFSETS)
        finally:
            writer.stopped.set()
        writing.result()
    for name, blocks in first_seen.items():
        numbers = [struct.unpack_from("<Q", block)[0] for block in blocks]
        assert numbers == sorted(numbers, reverse=True), f"snapshot {name} has a write without an earlier one"
        assert numbers[0] - numbers[-1] <= 1, f"snapshot {name} has a write without an earlier one"
        assert read_snapshot(lab, "image", name, *writer.OFFSETS) == blocks
    assert_object_map_is_right(lab, "image")
