"""Other clients ask for the image's lock, break it and change the image while writes go direct."""

import concurrent.futures
import contextlib

import pytest
import rbd
from support.direct import (
    BLOCK,
    OBJECT,
    Disk,
    assert_object_map_is_right,
    create_image,
    direct_traffic_held,
    socket_queues,
    start_held_write,
)
from support.nvme import NvmeError
from support.waiting import wait_for

FIRST, GATEWAYS, STRANGERS = b"1" * BLOCK, b"g" * BLOCK, b"s" * BLOCK


@pytest.fixture
def disk(lab):
    disk = Disk(lab, create_image(lab, "image"))
    disk.write_until_direct(FIRST, 0, OBJECT)
    return disk


def test_the_lock_is_handed_over_only_after_writes_in_flight(lab, disk):
    with concurrent.futures.ThreadPoolExecutor() as pool, lab.image("image") as stranger:
        with direct_traffic_held(disk.gateway) as ports:
            write = start_held_write(disk, ports, 0, GATEWAYS)
            strangers_write = pool.submit(stranger.write, STRANGERS, 0)
            concurrent.futures.wait([strangers_write], timeout=1.5)
        write.result(60).check()
        strangers_write.result(60)
        assert stranger.read(0, BLOCK) == STRANGERS
    assert disk.read(0, BLOCK) == STRANGERS


def test_writes_in_flight_survive_the_start_of_direct_writes(lab):
    """The lock is released and taken again at that moment, and librbd refuses the writes in between."""
    disk = Disk(lab, create_image(lab, "image"))

    def write_on(number):
        while disk.path.direct_ios < 100:
            for _ in range(10):
                disk.start_write(number * OBJECT, GATEWAYS).result(20).check()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(write_on, range(8)))
    assert lab.image_bytes("image")[: 8 * OBJECT : OBJECT] == GATEWAYS[:8]


def test_two_writers_take_turns(lab, disk):
    def write_blocks(write, start):
        for number in range(40):
            write(start + number % 4 * OBJECT + number * BLOCK, bytes([number + 1]) * BLOCK)

    with concurrent.futures.ThreadPoolExecutor() as pool, lab.image("image") as stranger:
        writing = pool.submit(write_blocks, lambda offset, data: stranger.write(data, offset), OBJECT // 2)
        write_blocks(disk.write, 0)
        writing.result(120)
    data = lab.image_bytes("image")
    for start in (0, OBJECT // 2):
        assert [data[start + number % 4 * OBJECT + number * BLOCK] for number in range(40)] == list(range(1, 41))
    assert_object_map_is_right(lab, "image")
    disk.write_until_direct(GATEWAYS, 0)


def test_a_stranger_that_keeps_the_lock_makes_writes_fail(lab, disk):
    with lab.image("image") as stranger:
        stranger.lock_acquire(rbd.RBD_LOCK_MODE_EXCLUSIVE)
        with pytest.raises(NvmeError, match="WRITE_PROTECTED"):
            disk.write(0, GATEWAYS)
        stranger.write(STRANGERS, OBJECT)
        assert disk.read_until_direct(0, BLOCK) + disk.read(OBJECT, BLOCK) == FIRST + STRANGERS
    disk.write_until_direct(GATEWAYS, 0)


def test_serving_breaks_the_lock_of_a_fenced_address_and_no_other(lab, disk):
    """The holder here is alive and refuses to yield, so librbd alone would never get the lock."""
    name = f"bdev_{disk.export.uuid}"

    def serve_again(fenced):
        disk.gateway.spdk("bdev_rbd_withdraw", name=name)
        disk.gateway.spdk("bdev_rbd_serve", name=name, fenced=[fenced])

    with lab.image("image") as holder:
        holder.lock_acquire(rbd.RBD_LOCK_MODE_EXCLUSIVE)
        serve_again(fenced="198.51.100.1:0/1")
        with pytest.raises(NvmeError, match="WRITE_PROTECTED"):
            disk.write(0, GATEWAYS)
        serve_again(fenced=lab.rados.get_addrs())
        disk.write_until_direct(GATEWAYS, 0)


def test_a_rollback_by_a_stranger_is_seen_and_written_over(lab, disk):
    with lab.image("image") as stranger:
        stranger.create_snap("s")
        disk.write_until_direct(GATEWAYS, 0, 2 * OBJECT)
        stranger.lock_acquire(rbd.RBD_LOCK_MODE_EXCLUSIVE)
        stranger.rollback_to_snap("s")
    assert disk.read(0, BLOCK) + disk.read(2 * OBJECT, BLOCK) == FIRST + bytes(BLOCK)
    disk.write(2 * OBJECT + BLOCK, GATEWAYS)
    assert lab.image_bytes("image")[2 * OBJECT :][: 2 * BLOCK] == bytes(BLOCK) + GATEWAYS
    assert lab.image_bytes("image@s")[2 * OBJECT :][: 2 * BLOCK] == bytes(2 * BLOCK)
    assert_object_map_is_right(lab, "image")


def test_breaking_the_lock_fences_a_write_that_is_on_its_way(lab, disk):
    """The gateway is frozen, so only the OSD can stop the write, and it knows no address but librbd's."""
    with lab.image("image") as stranger:
        with direct_traffic_held(disk.gateway) as ports:
            start_held_write(disk, ports, 0, GATEWAYS)
            disk.gateway.pause()
            (owner,) = stranger.lock_get_owners()
            stranger.lock_break(owner["mode"], owner["owner"])
            stranger.write(STRANGERS, 0)
        wait_for(lambda: socket_queues(disk.gateway, ports)[0], "the OSD's answer to the write")
        assert stranger.read(0, BLOCK) == STRANGERS
    disk.gateway.resume()
    assert lab.multipath(disk.export).read(disk.nsid, 0, 1) == STRANGERS


def test_a_write_to_an_object_that_sparsify_removed_is_not_lost(lab, disk):
    disk.write_until_direct(bytes(BLOCK), 0)
    with concurrent.futures.ThreadPoolExecutor() as pool, lab.image("image") as stranger:
        with direct_traffic_held(disk.gateway) as ports:
            write = start_held_write(disk, ports, 0, GATEWAYS)
            sparsifying = pool.submit(stranger.sparsify, 4096)
            name = stranger.block_name_prefix() + "." + "0" * 16
            wait_for(lambda: name not in {each.key for each in lab.ioctx.list_objects()}, "the object to go")
        write.result(60).check()
        sparsifying.result(60)
    assert_object_map_is_right(lab, "image")
    assert lab.image_bytes("image")[:BLOCK] == GATEWAYS


def test_features_change_under_the_gateway(lab, disk):
    lab.rbd("feature", "enable", "image", "journaling")
    wait_for(lambda: "journaling" in disk.path.reason, "the image to leave the direct path")
    assert not disk.goes_direct(lambda: disk.read(0, BLOCK))
    assert not disk.goes_direct(lambda: disk.write(0, GATEWAYS))
    lab.rbd("feature", "disable", "image", "journaling", "fast-diff", "object-map", "exclusive-lock")
    wait_for(lambda: "exclusive-lock" in disk.path.reason, "reads to return to the direct path")
    assert disk.read_until_direct(0, BLOCK) == GATEWAYS
    assert not any(disk.goes_direct(lambda: disk.write(0, STRANGERS)) for _ in range(20))
    lab.rbd("feature", "enable", "image", "exclusive-lock")
    disk.write_until_direct(FIRST, OBJECT)
    assert lab.image_bytes("image")[:BLOCK] == STRANGERS


def test_a_namespace_can_be_deleted_under_direct_writes(lab, disk):
    writes = [disk.start_write(number * BLOCK, GATEWAYS) for number in range(64)]
    disk.gateway.api.namespace_delete(subsystem_nqn=disk.export.nqn, nsid=disk.nsid, i_am_sure=True)
    with lab.image("image", read_only=True) as image:
        wait_for(lambda: not list(image.watchers_list()) and not list(image.list_lockers()), "the image to be let go")
        for number, write in enumerate(writes):
            with contextlib.suppress(NvmeError):
                write.result(60).check()
                assert image.read(number * BLOCK, BLOCK) == GATEWAYS
