"""What the direct path knows of an image's objects: from the stored object map, and only while that is true."""

import pytest
from support.direct import BLOCK, KIB, OBJECT, Disk, assert_object_map_is_right, create_image, lockers
from support.waiting import holds, wait_for

OLD, NEW = b"o" * BLOCK, b"n" * BLOCK
PAGE_OF_MAP = 256 * KIB * OBJECT


def changed_objects(lab, name, snapshot):
    found = set()
    with lab.image(name, read_only=True) as image:
        image.diff_iterate(0, image.size(), snapshot, lambda at, _, __: found.add(at // OBJECT), whole_object=True)
    return found


def test_objects_that_are_dirty_already_go_direct_at_their_first_write(lab):
    used = [number * OBJECT for number in range(2, 40, 2)]
    with lab.image(create_image(lab, "image", 3 * PAGE_OF_MAP)) as image:
        image.write(OLD, OBJECT)
        image.create_snap("s")
        for place in used + [2 * PAGE_OF_MAP + place for place in used]:
            image.write(OLD, place)
    disk = Disk(lab, "image")
    for page in (0, 2 * PAGE_OF_MAP):
        disk.write_until_direct(NEW, page)
        untouched = iter(used)
        wait_for(lambda: disk.goes_direct(lambda: disk.write(page + next(untouched), NEW)))  # noqa: B023
        assert disk.goes_direct(lambda: [disk.write(page + place, NEW) for place in untouched])  # noqa: B023
    for clean_or_absent in (OBJECT, 3 * OBJECT):
        assert not disk.goes_direct(lambda: disk.write(clean_or_absent, NEW))  # noqa: B023
    assert changed_objects(lab, "image", "s") >= {0, 1, 2, 3}
    assert 5 not in changed_objects(lab, "image", "s")


def test_a_map_that_is_flagged_invalid_is_not_believed(lab):
    with lab.image(create_image(lab, "image")) as image:
        name = f"rbd_object_map.{image.id()}"
        empty_map = lab.ioctx.read(name)
        image.write(OLD, OBJECT)
    lab.rbd("feature", "disable", "image", "fast-diff", "object-map")
    lab.rbd("feature", "enable", "image", "object-map")
    lab.ioctx.write_full(name, empty_map)
    disk = Disk(lab, "image")
    disk.write_until_direct(NEW, 0)
    assert {disk.read(OBJECT, BLOCK) for _ in range(100)} == {OLD}


def test_reads_take_a_free_lock_and_see_what_the_next_holder_writes(lab):
    disk = Disk(lab, create_image(lab, "image"))
    for place in (0, OBJECT):
        wait_for(lambda: disk.read(place, BLOCK) and lockers(lab, "image"), interval_s=0.01)  # noqa: B023
        assert {disk.read(place, BLOCK) for _ in range(100)} == {bytes(BLOCK)}
        with lab.image("image") as stranger:
            stranger.write(NEW, place)
            assert {disk.read(place, BLOCK) for _ in range(20)} == {NEW}
            assert {disk.read(3 * OBJECT, BLOCK) for _ in range(100)} == {bytes(BLOCK)}
            assert stranger.is_exclusive_lock_owner()


def test_a_read_only_namespace_never_takes_the_lock(lab):
    disk = Disk(lab, create_image(lab, "image"), read_only=True)
    assert {disk.read_until_direct(0, BLOCK) for _ in range(100)} == {bytes(BLOCK)}
    assert not lockers(lab, "image")


def test_every_kind_of_change_ends_an_objects_absence(lab):
    disk = Disk(lab, create_image(lab, "image"))
    disk.write_until_direct(NEW, 0)
    block = OBJECT // BLOCK
    changes = [
        lambda: disk.write(OBJECT, NEW),
        lambda: disk.host.compare_and_write(disk.nsid, block, bytes(BLOCK), NEW),
    ]
    for change in changes * 2:
        assert disk.read_until_direct(OBJECT, BLOCK) == bytes(BLOCK)
        change()
        assert disk.read_until_direct(OBJECT, BLOCK) == NEW
        disk.host.deallocate(disk.nsid, (block + 1, 8))
        assert disk.read_until_direct(OBJECT, BLOCK) == NEW
        disk.host.deallocate(disk.nsid, (block, block))
    assert_object_map_is_right(lab, "image")


@pytest.mark.lab(gateways=2)
def test_a_fenced_gateway_never_answers_from_the_map_or_the_cache(lab):
    with lab.image(create_image(lab, "golden")) as image:
        image.write(OLD, 0)
        image.create_snap("s")
    lab.rbd("clone", "--rbd-default-clone-format=2", "golden@s", "image")
    disk = Disk(lab, "image")
    disk.write_until_direct(NEW, 2 * OBJECT)
    for _ in range(50):
        assert disk.read_until_direct(0, BLOCK) + disk.read_until_direct(OBJECT, BLOCK) == OLD + bytes(BLOCK)

    disk.gateway.cut_ceph()
    peer = lab.connect(disk.export, lab.owner(disk.export, among=[g for g in lab.gateways if g is not disk.gateway]))
    for place in (0, OBJECT):
        peer.write(disk.nsid, place // BLOCK, NEW)
    reads = [disk.start_read(place, BLOCK) for place in (0, OBJECT)]
    disk.gateway.heal()
    for read in reads:
        assert read.exception(60) or read.result().path_error or read.result().data == NEW


@pytest.mark.long
@pytest.mark.lab(osds=2)
def test_reads_go_on_while_the_rosters_osd_is_frozen(lab):
    """That ends the lease. It lasts for over a minute, when librbd is due to see a read."""
    lab.ceph("config", "set", "global", "osd_heartbeat_grace", 300)
    lab.ceph("osd", "pool", "set", lab.pool, "size", 1, "--yes-i-really-mean-it")
    lab.ceph("osd", "crush", "set", "osd.1", 1, "root=apart", "host=own")
    lab.ceph("osd", "crush", "rule", "create-replicated", "apart", "apart", "host")
    lab.ceph("osd", "pool", "create", "apart", 1, 1, "replicated", "apart", "--size=1", "--yes-i-really-mean-it")
    lab.rbd("pool", "init", "apart")
    lab.rbd("create", "--size=4M", f"--object-size={OBJECT}", "apart/image")
    disk = Disk(lab, "image", rbd_pool_name="apart")
    disk.write_until_direct(NEW, 0)

    def read(place):
        return disk.start_read(place, BLOCK).result(5).check().data

    assert read(OBJECT) == bytes(BLOCK)
    lab.osd(0, "pause")
    lab.cleanups.callback(lab.osd, 0, "resume")
    for _ in range(2):
        assert holds(lambda: read(0) + read(OBJECT) == NEW + bytes(BLOCK), 32)
