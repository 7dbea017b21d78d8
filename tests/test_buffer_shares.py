"""Commands that wait, for whatever reason, leave buffers for everybody else."""

import os
import time

import pytest
from support.direct import BLOCK, KIB, MIB, Disk, create_image
from support.nvme import Status
from support.nvme.raw import RawQueue
from support.waiting import wait_for

# One reactor, so that everybody competes, and a quarter of the usual buffers, so that few commands could take them all.
POOLS = '{"small_pool_count": 2048, "large_pool_count": 512}'
CONFIG = {"spdk.tgt_cmd_extra_args": "-m 0x1", "spdk.iobuf_options": POOLS}
DEPTH = 127
DATA = os.urandom(MIB)

pytestmark = pytest.mark.lab(config=CONFIG)


def hog(lab, name, host="hog", queues=2, **fields):
    options = {"io_queues": queues, "host_nqn": f"nqn.2016-06.io.spdk:{host}"}
    return Disk(lab, name, options, size=4 * MIB, **fields)


def flood(disk, start):
    """Fills every queue, and returns once the target has all of the commands."""
    queues = range(1, len(disk.host.queues))
    commands = [start(queue) for queue in queues for _ in range(DEPTH - 1)]
    for queue in queues:
        assert disk.host.execute(disk.host.deallocate_command(0, (0, 1)), queue).status == Status.INVALID_NAMESPACE
    return commands


def bystander(lab, **fields):
    return Disk(lab, None, {"timeout_s": 10}, size=4 * MIB, **fields)


def assert_is_served(disk, offset=0, length=MIB):
    writes = [disk.start_write(offset, DATA[:length]) for _ in range(4)]
    assert [each.result(10).status for each in writes] == [0] * 4
    for size in (length, 4 * KIB):
        reads = [disk.start_read(offset, size) for _ in range(32)]
        assert all(each.result(10).data == DATA[:size] for each in reads)


def limit(disk, **limits):
    disk.gateway.api.namespace_set_qos_limits(subsystem_nqn=disk.export.nqn, nsid=disk.nsid, **limits)


@pytest.mark.parametrize("direction", ["read", "write"])
def test_beside_a_throttled_namespace(lab, direction):
    other, slow = bystander(lab), hog(lab, None)
    limit(slow, rw_mbytes_per_second=1)
    if direction == "read":
        waiting = flood(slow, lambda queue: slow.start_read(0, 256 * KIB, queue))
    else:
        waiting = flood(slow, lambda queue: slow.start_write(0, DATA[: 256 * KIB], queue))
    assert_is_served(other)
    assert sum(each.done() for each in waiting) < len(waiting) / 2
    (path,) = lab.gateway.api.list_data_paths(subsystem_nqn=slow.export.nqn).namespaces
    assert path.waits["buffer_share"] > DEPTH

    limit(slow, rw_mbytes_per_second=0)
    assert {each.result(30).status for each in waiting} == {0}


@pytest.mark.parametrize("direction", ["read", "write"])
def test_beside_a_host_that_neither_sends_nor_takes_data(lab, direction):
    """On the very namespace that it has asked for."""
    disk = bystander(lab)
    address, nqn, name = lab.gateway.addr, disk.export.nqn, "nqn.2016-06.io.spdk:deaf"
    command = disk.host.read_command(1, 0, MIB // BLOCK) if direction == "read" else disk.host.write_command(1, 0, DATA)
    with RawQueue(address) as admin, RawQueue(address) as queue:
        admin.connect(nqn, name)
        queue.connect(nqn, name, cntlid=admin.cntlid, queue_id=1, entries=DEPTH + 1)
        queue.send(*(queue.capsule(command, number) for number in range(DEPTH)))
        wait_for(lambda: disk.path.waits.get("buffer_share", 0) > DEPTH / 2, "its commands to arrive", 10)
        assert_is_served(disk)
    assert_is_served(disk)


def test_a_withdrawal_ends_the_commands_that_wait_for_a_share(lab):
    slow = hog(lab, None)
    name = f"bdev_{slow.export.uuid}"
    lab.gateway.spdk("bdev_rbd_set_limits", name=name, bytes=1)
    slow.write(0, bytes(BLOCK))
    waiting = flood(slow, lambda queue: slow.start_write(0, DATA, queue))
    lab.gateway.disturbed = True
    lab.gateway.spdk("bdev_rbd_withdraw", name=name)
    lab.gateway.spdk("bdev_rbd_set_limits", name=name)
    lab.gateway.spdk("bdev_rbd_serve", name=name, fenced=[])
    assert {each.result(30).status for each in waiting} == {Status.ANA_TRANSITION}
    assert slow.read(0, MIB) == bytes(MIB)


def test_a_limit_holds_back_only_plain_reads_and_writes(lab):
    """ESXi's heartbeat is a compare-and-write, and need not bring its data in the capsule."""
    slow = hog(lab, None)
    limit(slow, rw_mbytes_per_second=1)
    flood(slow, lambda queue: slow.start_read(MIB, 16 * KIB, queue))
    other = lab.connect(slow.export, host_nqn=slow.host.host_nqn, timeout_s=5)
    other.queues[1].in_capsule_limit = 0
    lab.gateway.disturbed = True
    lab.gateway.spdk("bdev_rbd_set_limits", name=f"bdev_{slow.export.uuid}", bytes=1)
    assert other.compare_and_write(slow.nsid, 0, bytes(BLOCK), DATA[:BLOCK]) == (0, 0)
    other.deallocate(slow.nsid, (0, 1))
    other.compare(slow.nsid, 0, bytes(BLOCK))
    other.reservations(slow.nsid)
    lab.gateway.spdk("bdev_rbd_set_limits", name=f"bdev_{slow.export.uuid}")


@pytest.mark.long
def test_commands_that_get_their_share_do_not_vouch_for_a_silent_host(lab):
    """It has given one path up, on which reads wait and a write is still in the network."""
    disk = bystander(lab)
    address, nqn, name = lab.gateway.addr, disk.export.nqn, disk.host.host_nqn
    limit(disk, r_mbytes_per_second=2)
    with RawQueue(address) as admin, RawQueue(address) as queue:
        admin.connect(nqn, name)
        queue.connect(nqn, name, cntlid=admin.cntlid, queue_id=1, entries=DEPTH + 1)
        read = disk.host.read_command(1, MIB // BLOCK, 64 * KIB // BLOCK)
        write = queue.capsule(disk.host.write_command(1, 0, bytes(BLOCK)), DEPTH)
        disk.write(0, bytes(BLOCK))
        queue.send(write, *(queue.capsule(read, number) for number in range(DEPTH - 1)))
        while queue.completion()[0] != DEPTH:  # A new path is in doubt, until a write on it has gone through.
            pass
        disk.write(0, DATA[:BLOCK])
        for _ in range(4):
            queue.completion()
        queue.send(write)
        for _ in range(4):
            queue.completion()
    wait_for(lambda: len(lab.gateway.spdk("nvmf_subsystem_get_controllers", nqn=nqn)) == 1, "the path to close")
    assert disk.read(0, BLOCK) == DATA[:BLOCK]


def test_waiting_commands_do_not_slow_a_neighbours_reads(lab):
    quick, slow = Disk(lab, create_image(lab, "quick")), hog(lab, None)
    quick.write(0, DATA[:BLOCK])
    quick.read_until_direct(0, BLOCK)

    def read_s():
        began = time.perf_counter()
        quick.read(0, BLOCK)
        return time.perf_counter() - began

    lab.gateway.disturbed = True
    lab.gateway.spdk("gateway_set_pacing", max_delay_us=1_000_000)  # So that a gap stands out from any noise.
    limit(slow, r_mbytes_per_second=1)
    flood(slow, lambda queue: slow.start_read(0, 128 * KIB, queue))
    assert sum(read_s() > 0.1 for _ in range(600)) < 3


@pytest.mark.long
def test_beside_many_namespaces_whose_pool_is_inactive(lab):
    lab.ceph("osd", "pool", "create", "stuck", "1")
    lab.rbd("pool", "init", "stuck")
    other = bystander(lab)
    hogs = [hog(lab, None, f"hog{number}", 1, rbd_pool_name="stuck") for number in range(24)]
    lab.ceph("osd", "pool", "set", "stuck", "size", "2")
    lab.ceph("osd", "pool", "set", "stuck", "min_size", "2")
    wait_for(lambda: "peered" in lab.ceph("pg", "ls-by-pool", "stuck"), "the pool to stop", interval_s=0.5)
    waiting = []
    for number, disk in enumerate(hogs):
        size = 4 * KIB if number % 4 else MIB
        waiting += flood(disk, lambda queue, disk=disk, size=size: disk.start_read(0, size, queue))
    assert_is_served(other)

    lab.ceph("osd", "pool", "set", "stuck", "min_size", "1")
    assert {each.result(60).status for each in waiting} == {0}


@pytest.mark.long
@pytest.mark.lab(osds=3, config=CONFIG)
def test_beside_many_namespaces_that_wait_for_one_osd_of_the_same_pool(lab):
    def offset_on(disk, wanted):
        with lab.image(disk.image, read_only=True) as image:
            prefix = image.block_name_prefix()
        for number in range(64):
            if wanted(lab.ceph_json("osd", "map", "rbd", f"{prefix}.{number:016x}")["acting"]):
                disk.write(number * 256 * KIB, DATA[:BLOCK])
                disk.read_until_direct(number * 256 * KIB, BLOCK)
                return number * 256 * KIB
        raise AssertionError("no object is placed so")

    other = Disk(lab, create_image(lab, "other", 16 * MIB), {"timeout_s": 10})
    hogs = [hog(lab, create_image(lab, f"hog{number}", 16 * MIB), f"hog{number}", 1) for number in range(12)]
    offsets = [offset_on(disk, lambda acting: acting[0] == 0) for disk in hogs]
    free = offset_on(other, lambda acting: acting[0] != 0)
    other.write(free, DATA[: 256 * KIB])
    lab.ceph("osd", "set", "nodown")
    lab.osd(0, "pause")
    for disk, offset in zip(hogs, offsets, strict=True):
        flood(disk, lambda queue, disk=disk, offset=offset: disk.start_read(offset, 256 * KIB, queue))
    reads = [other.start_read(free, 256 * KIB) for _ in range(32)]
    assert all(each.result(10).data == DATA[: 256 * KIB] for each in reads)
    lab.osd(0, "resume")
