"""The direct path on erasure-coded data pools. The differential test and chaos cover them too."""

import contextlib

import pytest
from support.coded import CODED_POOLS, create_coded_pool
from support.direct import BLOCK, OBJECT, Disk, create_image, direct_traffic_held, start_held_write
from support.full import full
from support.waiting import wait_for

pytestmark = [pytest.mark.long, pytest.mark.lab(osds=3, store="bluestore")]
OLD, NEW, MARK = b"o" * BLOCK, b"n" * BLOCK, b"m" * BLOCK
OFFSETS = range(0, 16 * OBJECT, OBJECT)


@pytest.fixture(params=CODED_POOLS)
def pool(lab, request):
    return create_coded_pool(lab, request.param)


@pytest.fixture
def disk(lab, pool):
    disk = Disk(lab, create_image(lab, "image", data_pool=pool))
    disk.write_until_direct(OLD, *OFFSETS)
    return disk


@pytest.fixture
def objects(lab, pool):
    return lab.cleanups.enter_context(lab.rados.open_ioctx(pool))


@pytest.fixture
def first_object(lab, disk):
    with lab.image(disk.image, read_only=True) as image:
        return f"{image.block_name_prefix()}.{0:016x}"


def test_writes_follow_the_primary_from_shard_to_shard(lab, pool, disk, objects, first_object):
    """Shard 1 takes over from shard 0. With optimizations it is unfit, so a pg_temp then names shard 2."""
    osd, before = lab.ceph_json("osd", "map", pool, first_object)["acting_primary"], disk.path
    with direct_traffic_held(disk.gateway, replies=True):
        writes = [disk.start_write(offset, NEW) for offset in OFFSETS]
        wait_for(lambda: objects.read(first_object, BLOCK) == NEW, "the first copy to land")
        objects.write(first_object, MARK)  # A second execution would show by replacing this.
        lab.osd(osd, "kill")
    for write in writes:
        write.result(60).check()
    assert disk.path.librbd_ios == before.librbd_ios
    assert [disk.read_until_direct(offset, BLOCK) for offset in OFFSETS] == [MARK] + [NEW] * (len(OFFSETS) - 1)
    disk.write_until_direct(OLD, *OFFSETS)

    lab.osd(osd, "start")
    wait_for(lambda: lab.ceph_json("osd", "map", pool, first_object)["acting_primary"] == osd, "shard 0 to return", 90)
    assert {disk.read_until_direct(offset, BLOCK) for offset in OFFSETS} == {OLD}
    disk.write_until_direct(NEW, *OFFSETS)
    assert lab.image_bytes(disk.image) == NEW.ljust(OBJECT, b"\0") * len(OFFSETS)


def test_a_direct_write_creates_no_object(lab, disk, objects, first_object):
    """After the snapshot, the removal leaves a whiteout."""
    for _ in range(2):
        with direct_traffic_held(disk.gateway) as ports:
            write, before = start_held_write(disk, ports, 0, NEW), disk.path
            objects.remove_object(first_object)
        write.result(60).check()
        assert disk.path.librbd_ios == before.librbd_ios + 1
        assert disk.read(0, BLOCK) == NEW
        with lab.image(disk.image) as image:
            image.create_snap(f"s{len(list(image.list_snaps()))}")
            objects.set_self_managed_snap_write([each["id"] for each in image.list_snaps()])
        disk.write_until_direct(OLD, 0)


def test_a_write_that_a_full_pool_drops_is_called_off_and_done_later(lab, pool, disk):
    with contextlib.ExitStack() as stack:
        with direct_traffic_held(disk.gateway) as ports:
            write = start_held_write(disk, ports, 0, NEW)
            stack.enter_context(full(lab, pool))
        wait_for(lambda: disk.path.waiting == 1, "the write to come back to admission")
        assert disk.read_until_direct(OBJECT, BLOCK) == OLD
    write.result(60).check()
    assert disk.read_until_direct(0, BLOCK) == NEW
