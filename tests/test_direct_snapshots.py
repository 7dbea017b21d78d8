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
    thread_frozen,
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

    def __init__(self, disk, offsets):
        self.disk, self.offsets, self.stopped = disk, offsets, threading.Event()

    @staticmethod
    def block(number):
        return struct.pack("<Q", number) * (BLOCK // 8)

    def run(self):
        first, *others = self.offsets
        for number in itertools.takewhile(lambda _: not self.stopped.is_set(), itertools.count(1)):
            old, new = self.block(number - 1), self.block(number)
            assert self.disk.host.compare_and_write(self.disk.nsid, first // BLOCK, old, new) == (0, 0)
            for offset in others:
                self.disk.write(offset, new)


def assert_snapshots_are_consistent_and_final(lab, disk, offsets, flags, count):
    writer, first_seen = OrderedWriter(disk, offsets), {}
    with concurrent.futures.ThreadPoolExecutor() as pool, lab.image("image") as image:
        writing = pool.submit(writer.run)
        try:
            for name in map(str, range(count)):
                target = disk.path.direct_ios + 12
                wait_for(lambda target=target: writing.done() or disk.path.direct_ios > target, interval_s=0.01)
                image.create_snap(name, flags)
                first_seen[name] = read_snapshot(lab, "image", name, *offsets)
        finally:
            writer.stopped.set()
        writing.result()
    for name, blocks in first_seen.items():
        numbers = [struct.unpack_from("<Q", block)[0] for block in blocks]
        assert numbers == sorted(numbers, reverse=True), f"snapshot {name} has a write without an earlier one"
        assert numbers[0] - numbers[-1] <= 1, f"snapshot {name} has a write without an earlier one"
        assert read_snapshot(lab, "image", name, *offsets) == blocks


@either_way
def test_snapshots_under_ordered_writes_are_consistent_and_final(lab, flags):
    disk = Disk(lab, create_image(lab, "image"))
    assert_snapshots_are_consistent_and_final(lab, disk, range(0, 4 * OBJECT, OBJECT), flags, count=8)
    assert_object_map_is_right(lab, "image")


@pytest.mark.lab(osds=3, store="bluestore")
def test_a_snapshot_that_is_announced_late_is_consistent(lab):
    """Writes go on after the snapshot while the header's OSD and librbd's thread for update callbacks lag."""

    def osds_of(name):
        return lab.ceph_json("osd", "map", lab.pool, name)["acting"]

    # An update of an object map could wait for the slow OSD too.
    disk = Disk(lab, create_image(lab, "image", 64 * OBJECT, features=rbd.RBD_FEATURE_EXCLUSIVE_LOCK))
    with lab.image("image", read_only=True) as image:
        slow, prefix = osds_of(f"rbd_header.{image.id()}")[0], image.block_name_prefix()
    elsewhere = (number * OBJECT for number in range(64) if slow not in osds_of(f"{prefix}.{number:016x}"))
    offsets = list(itertools.islice(elsewhere, 3))
    for setting, value in [("duration", 0.05), ("probability", 1)]:
        lab.ceph("tell", f"osd.{slow}", "config", "set", f"osd_debug_inject_dispatch_delay_{setting}", value)
    with thread_frozen(disk.gateway, "tp_librbd"):
        assert_snapshots_are_consistent_and_final(lab, disk, offsets, rbd.RBD_SNAP_CREATE_SKIP_QUIESCE, count=2)


def test_a_write_through_librbd_is_not_acknowledged_before_older_direct_writes_have_left_a_snapshot(lab):
    disk = Disk(lab, create_image(lab, "image"))
    disk.write_until_direct(OLD, 0)
    with concurrent.futures.ThreadPoolExecutor() as pool, lab.image("image") as image:
        with direct_traffic_held(disk.gateway) as ports:
            direct = start_held_write(disk, ports, 0, NEW)
            snapshot = pool.submit(image.create_snap, "s", rbd.RBD_SNAP_CREATE_SKIP_QUIESCE)
            wait_for(lambda: lab.rbd("snap", "ls", "image"), "the snapshot to exist")
            through_librbd = disk.start_write(OBJECT, NEW)
            assert not concurrent.futures.wait([through_librbd], timeout=0.5).done
        snapshot.result(60)
    assert [direct.result(60).status, through_librbd.result(60).status] == [0, 0]
    assert read_snapshot(lab, "image", "s", OBJECT) == [bytes(BLOCK)]
