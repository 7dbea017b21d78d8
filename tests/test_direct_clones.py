"""A clone's missing objects are read from its ancestors, through the cache of parents."""

import random

import pytest
import rbd
from support.direct import BLOCK, KIB, MIB, OBJECT, Disk, assert_object_map_is_right, create_image, lockers
from support.modelled import differences
from support.waiting import wait_for

SIZE = 8 * OBJECT
DATA = random.Random(0).randbytes(4 * KIB)


def fill(lab, name, *places, length=OBJECT):
    with lab.image(name) as image:
        for place in places:
            image.write(random.Random(f"{name}{place}").randbytes(length), place)


def clone(lab, parent, child, *options):
    lab.rbd("snap", "create", "--no-progress", f"{parent}@s")
    lab.rbd("clone", "--rbd-default-clone-format=2", *options, f"{parent}@s", child)
    return child


@pytest.fixture
def golden(lab):
    """Its odd objects are holes."""
    fill(lab, create_image(lab, "golden", SIZE), *range(0, SIZE, 2 * OBJECT))
    return "golden"


def read_all_direct(disk, size=SIZE, step=60 * KIB):
    return b"".join(disk.read_until_direct(at, min(step, size - at)) for at in range(0, size, step))


def cache(lab):
    return lab.gateway.spdk("gateway_get_parent_cache")


def hold_lock_by_reading(lab, disk):
    wait_for(lambda: disk.read(0, BLOCK) and lockers(lab, disk.image), "reads to take the lock", interval_s=0.01)


def answers_with_osds_paused(lab, disk, offset, length=4 * KIB):
    with lab.osds_paused():
        read = disk.start_read(offset, length)
        try:
            return read.result(0.2).check().data
        except TimeoutError:
            return None


def test_a_line_through_namespaces_object_sizes_stripes_and_overlaps(lab):
    lab.rbd("namespace", "create", "rbd/base")
    lab.rbd("create", f"--size={SIZE}B", "--object-size=128K", "--stripe-unit=32K", "--stripe-count=3", "rbd/base/g")
    with lab.rados.open_ioctx("rbd") as pool:
        pool.set_namespace("base")
        with rbd.Image(pool, "g") as image:
            image.write(random.Random(1).randbytes(SIZE - 3 * OBJECT), OBJECT + BLOCK)
    clone(lab, "rbd/base/g", "rbd/middle", "--object-size=64K", "--image-feature=layering")
    fill(lab, "middle", 3 * OBJECT - BLOCK, length=KIB)
    lab.rbd("resize", "--allow-shrink", "--no-progress", f"--size={5 * OBJECT + 1000}B", "middle")
    lab.rbd("resize", "--no-progress", f"--size={SIZE}B", "middle")
    fill(lab, "middle", 7 * OBJECT, length=KIB)
    unstriped = "--object-size=512K", "--stripe-unit=512K", "--stripe-count=1"
    clone(lab, "middle", "top", *unstriped, "--image-feature=layering,exclusive-lock,object-map")
    fill(lab, "middle", 0, 3 * OBJECT)  # After the snapshot.
    disk = Disk(lab, "top")
    disk.write(2 * OBJECT, DATA)
    expected = lab.image_bytes("top")
    assert read_all_direct(disk) == expected
    missed = cache(lab)["missed_bytes"]
    assert read_all_direct(disk, 5 * OBJECT, step=3 * BLOCK * 7) == expected[: 5 * OBJECT]
    assert cache(lab)["missed_bytes"] == missed


def test_clones_share_the_cache_and_then_ask_no_osd(lab, golden):
    first = Disk(lab, clone(lab, golden, "first"))
    lab.rbd("clone", "--rbd-default-clone-format=2", "golden@s", "second")
    second, expected = Disk(lab, "second"), lab.image_bytes(golden)
    assert read_all_direct(first) == expected
    assert cache(lab)["used_bytes"] >= SIZE // 2
    missed = cache(lab)["missed_bytes"]
    hold_lock_by_reading(lab, second)
    assert wait_for(lambda: second.read(0, BLOCK) and answers_with_osds_paused(lab, second, 2 * OBJECT - 2 * KIB))
    assert read_all_direct(second) == expected
    assert cache(lab)["missed_bytes"] == missed
    second.write(BLOCK, DATA)
    assert second.read(0, 8 * KIB) == expected[:BLOCK] + DATA + expected[BLOCK + len(DATA) : 8 * KIB]
    assert first.read(0, 8 * KIB) == expected[: 8 * KIB]


def test_reads_of_the_same_bytes_at_once_ask_for_them_once(lab, golden):
    disk, expected = Disk(lab, clone(lab, golden, "image")), lab.image_bytes(golden)
    hold_lock_by_reading(lab, disk)
    wait_for(lambda: disk.read(0, BLOCK) and answers_with_osds_paused(lab, disk, 0, BLOCK))
    missed = cache(lab)["missed_bytes"]
    with lab.osds_paused():
        reads = [disk.start_read(2 * OBJECT, 4 * KIB) for _ in range(20)]
        assert disk.read(0, BLOCK) == expected[:BLOCK]  # So those have arrived.
    assert {read.result(60).check().data for read in reads} == {expected[2 * OBJECT :][: 4 * KIB]}
    assert cache(lab)["missed_bytes"] == missed + 4 * KIB


@pytest.mark.long
@pytest.mark.parametrize("megabytes", [0, 1])
def test_a_cache_that_is_off_or_too_small_changes_no_data(lab, megabytes):
    lab.gateway.restart({"spdk.parent_cache_mb": megabytes})
    fill(lab, create_image(lab, "large", 4 * MIB), 0, length=4 * MIB)
    disk = Disk(lab, clone(lab, "large", "image"))
    for _ in range(2):
        assert read_all_direct(disk, 4 * MIB) == lab.image_bytes("large")
    assert megabytes * MIB // 2 <= cache(lab)["used_bytes"] <= cache(lab)["capacity_bytes"] <= megabytes * MIB


def test_a_parents_map_that_is_made_anew_is_not_believed(lab, golden):
    """It is empty until it is rebuilt."""
    expected = lab.image_bytes(clone(lab, golden, "image"))
    lab.rbd("feature", "disable", golden, "fast-diff", "object-map")
    lab.rbd("feature", "enable", golden, "object-map")
    assert differences(read_all_direct(Disk(lab, "image")), expected) == []


def test_a_resize_cuts_the_parent_off(lab, golden):
    disk, expected = Disk(lab, clone(lab, golden, "image")), lab.image_bytes(golden)
    assert read_all_direct(disk) == expected
    lab.rbd("resize", "--allow-shrink", "--no-progress", f"--size={2 * OBJECT + 8 * KIB}B", "image")
    lab.rbd("resize", "--no-progress", f"--size={SIZE}B", "image")
    wait_for(lambda: disk.path.image_size == SIZE)
    assert read_all_direct(disk) == expected[: 2 * OBJECT + 8 * KIB].ljust(SIZE, b"\0")


def test_a_flatten_and_the_removal_of_the_parent(lab, golden):
    disk, expected = Disk(lab, clone(lab, golden, "image")), lab.image_bytes(golden)
    hold_lock_by_reading(lab, disk)
    lab.rbd("snap", "rm", "--no-progress", "golden@s")  # It stays in the trash until the flatten.
    fill(lab, golden, 0, OBJECT, 2 * OBJECT)
    assert read_all_direct(disk, 2 * OBJECT) == expected[: 2 * OBJECT]
    lab.rbd("flatten", "--no-progress", "image")
    lab.rbd("rm", "--no-progress", golden)
    assert read_all_direct(disk) == expected
    disk.host.deallocate(disk.nsid, (0, OBJECT // BLOCK))
    assert disk.read_until_direct(0, 4 * KIB) == bytes(4 * KIB)
    assert_object_map_is_right(lab, "image")


@pytest.mark.parametrize("features", ["layering", "layering,exclusive-lock,object-map,deep-flatten"])
def test_a_flatten_of_the_parent_and_the_removal_of_its_own(lab, golden, features):
    """Nobody tells the users of the clone."""
    expected = lab.image_bytes(golden)
    clone(lab, golden, "middle", f"--image-feature={features},deep-flatten")
    disk = Disk(lab, clone(lab, "middle", "image"))
    assert disk.read_until_direct(0, BLOCK) + disk.read_until_direct(2 * OBJECT, BLOCK)
    lab.rbd("flatten", "--no-progress", "middle")
    lab.rbd("snap", "rm", "--no-progress", "golden@s")
    lab.rbd("rm", "--no-progress", golden)
    disk.write(4 * OBJECT, expected[4 * OBJECT :][:BLOCK])
    assert disk.read(2 * OBJECT, OBJECT) == expected[2 * OBJECT :][:OBJECT]
    assert read_all_direct(disk) == expected == lab.image_bytes("image")


def test_a_second_miss_fetches_its_surroundings(lab, golden):
    disk, expected = Disk(lab, clone(lab, golden, "image")), lab.image_bytes(golden)
    disk.read_until_direct(0, BLOCK)
    before = cache(lab)["missed_bytes"]
    for offset, missed in (8 * KIB, 4 * KIB), (100 * KIB, 132 * KIB), (40 * KIB, 132 * KIB):
        assert disk.read(2 * OBJECT + offset, 4 * KIB) == expected[2 * OBJECT + offset :][: 4 * KIB]
        assert cache(lab)["missed_bytes"] == before + missed
