"""Direct requests that are in flight while connections, OSDs and maps fail or change."""

import concurrent.futures
import json
import resource

import pytest
import rbd
from support.direct import (
    BLOCK,
    OBJECT,
    Disk,
    assert_object_map_is_right,
    connections_to_ceph,
    create_image,
    direct_traffic_held,
    socket_queues,
    start_held_write,
)
from support.waiting import wait_for

OLD, NEW, MARK = b"o" * BLOCK, b"n" * BLOCK, b"m" * BLOCK
OFFSETS = range(0, 16 * OBJECT, OBJECT)
three_osds = pytest.mark.lab(osds=3, store="bluestore")


@pytest.fixture
def disk(lab):
    disk = Disk(lab, create_image(lab, "image"))
    disk.write_until_direct(OLD, *OFFSETS)
    return disk


def object_name(lab, offset):
    with lab.image("image", read_only=True) as image:
        return f"{image.block_name_prefix()}.{offset // OBJECT:016x}"


def placement(lab, offset):
    return lab.ceph_json("osd", "map", lab.pool, object_name(lab, offset))


def start_writes(disk):
    return [disk.start_write(offset, NEW) for offset in OFFSETS]


def assert_written(lab, disk, writes):
    for write in writes:
        write.result(90).check()
    data = lab.image_bytes("image")
    assert {data[offset : offset + BLOCK] for offset in OFFSETS} == {NEW}
    disk.write_until_direct(OLD, *OFFSETS)


def test_a_resent_write_is_not_applied_twice(lab, disk):
    name, before = object_name(lab, 0), disk.path
    with direct_traffic_held(disk.gateway, replies=True):
        write = disk.start_write(0, NEW)
        wait_for(lambda: lab.ioctx.read(name, BLOCK) == NEW, "the first copy to land")
        lab.ioctx.write(name, MARK)  # A second execution would show by replacing this.
        lab.ceph("osd", "down", "0")
        write.result(60).check()
    assert lab.ioctx.read(name, BLOCK) == MARK
    assert disk.path.librbd_ios == before.librbd_ios


def test_a_deallocation_waits_for_the_direct_writes_to_its_objects_alone(lab, disk):
    def start_deallocation(offset):
        return disk.host.submit(disk.host.deallocate_command(disk.nsid, (offset // BLOCK, OBJECT // BLOCK)))

    with direct_traffic_held(disk.gateway) as ports:
        write = start_held_write(disk, ports, 0, NEW)
        same_object = start_deallocation(0)
        start_deallocation(OBJECT).result(10).check()
        assert not concurrent.futures.wait([same_object], timeout=0.5).done
    write.result(60).check()
    same_object.result(60).check()
    assert lab.image_bytes("image")[: 2 * OBJECT] == bytes(2 * OBJECT)
    assert_object_map_is_right(lab, "image")


def test_a_read_that_a_flatten_overtakes_gets_the_parents_data(lab):
    """The OSD finds no object, and the image has no parent any more when its answer arrives."""
    with lab.image(create_image(lab, "parent")) as parent:
        parent.write(OLD, OBJECT)
        parent.create_snap("s")
    rbd.RBD().clone(lab.ioctx, "parent", "s", lab.ioctx, "clone", clone_format=2)
    disk = Disk(lab, "clone")
    disk.write(0, NEW)
    disk.read_until_direct(0, BLOCK)
    with direct_traffic_held(disk.gateway, replies=True) as ports:
        read = disk.start_read(OBJECT, BLOCK)
        wait_for(lambda: socket_queues(disk.gateway, ports)[1], "the read to be sent")
        lab.rbd("flatten", "--no-progress", "clone")
        lab.rbd("info", "clone")  # Takes longer than the gateway does to read the new header.
    assert read.result(60).check().data == OLD


def test_io_takes_librbd_while_there_is_no_descriptor_for_a_connection(lab):
    disk = Disk(lab, create_image(lab, "image"))
    lab.gateway.disturbed = True
    disk.write(0, OLD)
    limits = resource.prlimit(lab.gateway.target_pid, resource.RLIMIT_NOFILE)
    resource.prlimit(lab.gateway.target_pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    assert {disk.read(0, BLOCK) for _ in range(20)} == {OLD}
    assert lab.gateway.api.list_data_paths().namespaces[0].direct_ios == 0
    resource.prlimit(lab.gateway.target_pid, resource.RLIMIT_NOFILE, limits)
    assert disk.read_until_direct(0, BLOCK) == OLD


@pytest.mark.long
def test_a_pg_split_resends_writes_and_redoes_reads(lab, disk):
    with direct_traffic_held(disk.gateway) as ports:
        writes = [start_held_write(disk, ports, 0, NEW), *start_writes(disk)[1:]]
        read = disk.start_read(BLOCK, BLOCK)
        lab.ceph("osd", "pool", "set", lab.pool, "pg_num", "24")
        assert read.result(25).check().data == bytes(BLOCK)  # Sooner than a stall would be noticed.
        assert_written(lab, disk, writes)


@pytest.mark.long
@pytest.mark.parametrize(
    ("stop", "resume"),
    [
        ("osd pause", "osd unpause"),
        ("osd pool set-quota rbd max_objects 1", "osd pool set-quota rbd max_objects 0"),
    ],
    ids=["paused", "full"],
)
def test_writes_wait_while_the_pool_takes_none(lab, disk, stop, resume):
    with direct_traffic_held(disk.gateway) as ports:
        writes = [start_held_write(disk, ports, offset, NEW) for offset in OFFSETS]
        lab.ceph(*stop.split())
        wait_for(lambda: not ports & connections_to_ceph(disk.gateway).keys(), "the map to arrive", 25)
    assert not concurrent.futures.wait(writes, timeout=1).done
    lab.ceph(*resume.split())
    assert_written(lab, disk, writes)


@pytest.mark.long
def test_a_connection_that_swallows_requests_is_replaced(lab, disk):
    with direct_traffic_held(disk.gateway):
        assert_written(lab, disk, start_writes(disk))


@pytest.mark.long
@three_osds
def test_a_slow_osd_holds_up_only_its_own_requests(lab, disk):
    primaries = {offset: placement(lab, offset)["acting_primary"] for offset in OFFSETS[:8]}
    slow = primaries[0]
    lab.osd(slow, "pause")
    stuck = [disk.start_read(0, BLOCK) for _ in range(32)]
    others = [offset for offset, primary in primaries.items() if primary != slow]
    assert others
    assert disk.goes_direct(lambda: [disk.start_read(offset, BLOCK).result(5).check() for offset in others])
    assert not any(read.done() for read in stuck)
    lab.osd(slow, "resume")
    assert {read.result(60).check().data for read in stuck} == {OLD}


@pytest.mark.long
@three_osds
def test_writes_follow_their_pgs_to_other_osds(lab, disk):
    victim, before = placement(lab, 0)["acting_primary"], disk.path
    lab.osd(victim, "pause")
    writes = start_writes(disk)
    lab.osd(victim, "kill")
    concurrent.futures.wait(writes, timeout=60)
    assert disk.path.librbd_ios == before.librbd_ios
    assert_written(lab, disk, writes)


@pytest.mark.long
@three_osds
def test_writes_that_an_osd_backs_off_are_sent_again(lab, disk):
    """A PG with fewer replicas than min_size tells clients to back off, and drops their requests."""
    lab.ceph("osd", "pool", "set", lab.pool, "min_size", "2")
    pg = placement(lab, 0)
    replica = pg["acting"][1]
    lab.osd(replica, "pause")
    write = disk.start_write(0, NEW)
    lab.osd(replica, "kill")
    wait_for(lambda: "peered" in lab.ceph("pg", "stat"), "the PG to stop serving")
    second = disk.start_write(BLOCK, NEW)
    assert not concurrent.futures.wait([write, second], timeout=1).done
    lab.ceph("osd", "pool", "set", lab.pool, "min_size", "1")
    assert not concurrent.futures.wait([write, second], timeout=15).not_done  # Sooner than a stall would be noticed.
    assert disk.read(0, 2 * BLOCK) == NEW + NEW


@pytest.mark.long
@pytest.mark.lab(osds=3)
@pytest.mark.parametrize("any_monitor", [False, True], ids=["its monitor", "every monitor"])
def test_maps_come_from_osds_while_a_monitor_is_silent(lab, disk, any_monitor):
    gateway = disk.gateway
    ports = ", ".join(str(port) for port, (_, _, rest) in connections_to_ceph(gateway).items() if ":3300" in rest)
    rule = "tcp sport 3300 drop" if any_monitor else f"tcp dport {{ {ports} }} drop"
    # Not the primary of the roster, so that the heartbeat goes on.
    roster_osd = lab.ceph_json("osd", "map", lab.pool, "nvmeof.gateways")["acting_primary"]
    victim = next(osd for offset in OFFSETS if (osd := placement(lab, offset)["acting_primary"]) != roster_osd)
    gateway.disturbed = True
    gateway.on_node("nft", f"table inet mon {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}")
    try:
        lab.osd(victim, "pause")  # Its machine dies without a word, and its peers report it.
        lab.ceph("osd", "down", victim)
        writes = start_writes(disk)
        assert not concurrent.futures.wait(writes, timeout=20).not_done  # Sooner than a stall would be noticed.
    finally:
        gateway.on_node("nft", "delete table inet mon")
    assert_written(lab, disk, writes)


@pytest.mark.long
def test_a_write_that_is_stranded_when_the_osds_turn_secure_is_answered(lab, disk):
    lab.ceph("config", "set", "osd", "ms_service_mode", "secure")
    wait_for(lambda: "crc" not in lab.ceph("tell", "osd.0", "config", "get", "ms_service_mode"), "the OSD to hear")
    with direct_traffic_held(disk.gateway) as ports:
        write = start_held_write(disk, ports, 0, NEW)
        wait_for(lambda: not ports & connections_to_ceph(disk.gateway).keys(), "the stall to be noticed")
    write.result(45).check()
    assert disk.read(0, BLOCK) == NEW
    lab.rbd("snap", "create", "image@after", timeout=30)  # It waits for every direct write.
    disk.write(0, MARK)
    assert lab.ioctx.read(object_name(lab, 0), BLOCK) == MARK


@pytest.mark.long
def test_a_stranded_write_is_redone_through_librbd_when_its_pool_gets_a_cache_tier(lab, disk):
    lab.ceph("osd", "pool", "create", "cache", "1")
    with direct_traffic_held(disk.gateway) as ports:
        write = start_held_write(disk, ports, 0, NEW)
        lab.ceph("osd", "tier", "add", lab.pool, "cache")
        lab.ceph("osd", "tier", "cache-mode", "cache", "writeback", "--yes-i-really-mean-it")
        lab.ceph("osd", "tier", "set-overlay", lab.pool, "cache")
        write.result(25).check()
        disk.write(0, MARK)
    assert disk.path.fallbacks["connection_lost"] == 1
    assert disk.read(0, BLOCK) == lab.image_bytes("image")[:BLOCK] == MARK


def test_ceph_counts_direct_writes_as_writes_alone(lab, disk):
    def counters():
        osd = json.loads(lab.ceph("tell", "osd.0", "perf", "dump", "osd"))["osd"]
        return osd["op_w"], osd["op_rw"], disk.path.direct_ios

    before = counters()
    for _ in range(1000):
        disk.write(0, NEW)
    writes, read_writes, direct = (after - earlier for after, earlier in zip(counters(), before, strict=True))
    assert min(writes, direct) > 900
    assert read_writes < 200  # Heartbeats.
