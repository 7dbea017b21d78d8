"""A full pool or cluster can be read and emptied, whatever happens to a gateway. Writes wait for room."""

import concurrent.futures
import contextlib
import itertools
import struct
import threading

import pytest
import rados
import rbd
from support.direct import (
    BLOCK,
    MIB,
    OBJECT,
    Disk,
    assert_object_map_is_right,
    create_image,
    direct_traffic_held,
    start_held_write,
)
from support.full import full
from support.nvme import Command, Io, Status
from support.roster import incarnations
from support.waiting import wait_for
from test_reservations import BIG_KEY, WRITE_EXCLUSIVE, reserve

OLD, NEW, ZEROS = b"o" * BLOCK, b"n" * BLOCK, bytes(BLOCK)
PREEMPT_AND_ABORT = 2
long = pytest.mark.long


def exists(lab, image, number):
    with lab.image(image, read_only=True) as opened:
        name = f"{opened.block_name_prefix()}.{number:016x}"
    with contextlib.suppress(rados.ObjectNotFound):
        return bool(lab.ioctx.stat(name))
    return False


def waiting_write(disk, offset, data=NEW):
    before = disk.path.waiting
    write = disk.start_write(offset, data)
    wait_for(lambda: disk.path.waiting > before, "the write to wait")
    return write


@contextlib.contextmanager
def filled_behind(lab, disk, start):
    """The pool fills while the command that `start` sends is on its way to the OSD."""
    disk.gateway.cut_ceph()
    command = start()
    with full(lab, unaware=[disk.gateway]):
        disk.gateway.heal()
        disk.gateway.spdk("rbd_wait_for_osdmap")
        yield command


def test_reads_and_deallocations_pass_the_writes_that_wait(lab):
    disk = Disk(lab, create_image(lab, "disk"))
    disk.write_until_direct(OLD, 0, OBJECT, 2 * OBJECT)
    doomed = Disk(lab, None, trash_image=True)
    with full(lab):
        writes = [waiting_write(disk, 5 * OBJECT), waiting_write(disk, 0), waiting_write(disk, 0, b"2" * BLOCK)]
        in_the_way = waiting_write(disk, 2 * OBJECT)
        assert disk.read(0, BLOCK) == OLD
        disk.host.deallocate(disk.nsid, (OBJECT // BLOCK, 2 * OBJECT // BLOCK))
        assert in_the_way.result(10).status == Status.ANA_TRANSITION
        assert not exists(lab, "disk", 1) and not exists(lab, "disk", 2)

        withdrawn = waiting_write(doomed, 0)
        lab.gateway.api.namespace_delete(subsystem_nqn=doomed.export.nqn, nsid=doomed.nsid, i_am_sure=True)
        assert withdrawn.result(10).status == Status.ANA_TRANSITION
        assert lab.rbd("ls").split() == ["disk"]
        assert not any(write.done() for write in writes)
    assert [write.result(20).status for write in writes] == [0, 0, 0]
    assert [disk.read(number * OBJECT, BLOCK) for number in (0, 2, 5)] == [b"2" * BLOCK, ZEROS, NEW]
    assert disk.path.failures["no_space"] >= 3 and disk.path.failures["gave_way"] == 1
    assert_object_map_is_right(lab, "disk")


@long
@pytest.mark.lab(gateways=2)
@pytest.mark.parametrize("cause", ["quota", "ratio"])
def test_it_is_read_and_emptied_after_a_drain_a_failover_and_a_restart(lab, cause):
    export = lab.export(image=create_image(lab, "disk"))
    host = lab.multipath(export, give_up_s=60, io_timeout_s=30)
    for number in range(4):
        host.write(export.nsid, number * OBJECT // BLOCK, OLD)

    def read_and_empty(number):
        lba = number * OBJECT // BLOCK
        assert host.read(export.nsid, lba, 1) == OLD
        assert (
            host.execute(export.nsid, lambda c: c.deallocate_command(export.nsid, (lba, OBJECT // BLOCK))).status == 0
        )
        assert not exists(lab, "disk", number)

    with full(lab, cause=cause):
        owner, before = lab.owner(export), incarnations(lab)
        with lab.connect(export) as single:
            write = single.submit(single.write_command(export.nsid, 0, NEW))
            wait_for(lambda: owner.spdk("bdev_rbd_get_images")[0]["waiting"])
            owner.cli("gateway", "drain")
            assert write.result(10).status == Status.ANA_TRANSITION
        read_and_empty(0)
        assert incarnations(lab) == before
        owner.cli("gateway", "undrain")
        lab.owner(export, among=[owner]).kill()
        read_and_empty(1)
        for gateway in lab.gateways:
            gateway.kill()
        for gateway in lab.gateways:
            gateway.start()
        read_and_empty(2)
    host.write(export.nsid, 0, NEW)
    assert [host.read(export.nsid, number * OBJECT // BLOCK, 1) for number in range(4)] == [NEW, ZEROS, ZEROS, OLD]
    assert_object_map_is_right(lab, "disk")


@long
def test_a_direct_write_that_the_osd_drops_holds_up_no_deletion(lab):
    disk = Disk(lab, None, trash_image=True)
    disk.write_until_direct(OLD, 0)
    with contextlib.ExitStack() as stack:
        with direct_traffic_held(disk.gateway) as ports:
            write = start_held_write(disk, ports, 0, NEW)
            stack.enter_context(full(lab))
        wait_for(lambda: disk.path.waiting == 1, "the write to come back to admission")
        lab.gateway.api.namespace_delete(subsystem_nqn=disk.export.nqn, nsid=disk.nsid, i_am_sure=True)
        assert write.result(10).status == Status.ANA_TRANSITION
        assert not lab.rbd("ls")


@long
def test_waiting_writes_hold_up_neither_a_preemption_nor_the_reads_after_their_host(lab):
    export = lab.export()
    first, second = reserve(lab, export)
    first.write(export.nsid, 0, OLD)

    def start_write(host):
        write = host.submit(host.write_command(export.nsid, 0, NEW))
        wait_for(lambda: lab.gateway.spdk("bdev_rbd_get_images")[0]["waiting"])
        return write

    with full(lab):
        write = start_write(first)
        second.acquire(export.nsid, 2, WRITE_EXCLUSIVE, action=PREEMPT_AND_ABORT, preempted=BIG_KEY)
        assert write.result(10).status != 0
        start_write(second)
        second.close()
        wait_for(lambda: len(lab.gateway.spdk("nvmf_subsystem_get_controllers", nqn=export.nqn)) == 1)
        assert first.read(export.nsid, 0, 1) == OLD
    assert first.read(export.nsid, 0, 1) == OLD


def make_clone(lab, size):
    create_image(lab, "parent", size)
    with lab.image("parent") as parent:
        parent.write(b"p" * size, 0)
        parent.create_snap("base")
    rbd.RBD().clone(lab.ioctx, "parent", "base", lab.ioctx, "clone", clone_format=2)
    return "clone"


@long
def test_a_deallocation_on_a_clone_frees_what_it_can_and_waits_for_the_rest(lab):
    disk = Disk(lab, make_clone(lab, 16 * MIB))
    disk.write(63 * OBJECT, NEW)
    with full(lab):
        deallocation = disk.host.submit(disk.host.deallocate_command(disk.nsid, (0, 16 * MIB // BLOCK)))
        wait_for(lambda: disk.path.waiting, "the deallocation to wait")
        assert disk.read(63 * OBJECT, BLOCK) == ZEROS
        assert not deallocation.done()
    assert deallocation.result(20).status == 0
    assert lab.image_bytes("clone") == bytes(16 * MIB)
    assert_object_map_is_right(lab, "clone")


@long
@pytest.mark.parametrize("kind", ["clone", "data_pool", "late_journal"])
def test_no_write_fails_or_is_lost_while_the_pool_fills_and_empties(lab, kind):
    size, pool, background = 16 * MIB, lab.pool, b"p" if kind == "clone" else b"\0"
    name = make_clone(lab, size) if kind == "clone" else "disk"
    if kind == "clone":
        lab.rbd("snap", "create", "clone@before")
    elif kind == "data_pool":
        lab.ceph("osd", "pool", "create", pool := "data", "1")
        create_image(lab, name, size, data_pool=pool)
    else:
        create_image(lab, name, size)
    disk = Disk(lab, name, {"timeout_s": 120})
    model, stop, failures = bytearray(background * size), threading.Event(), []

    def write(first):
        # Each makes its object longer, or copies it up.
        for count in itertools.takewhile(lambda _: not stop.wait(0.01), itertools.count(first, 4)):
            offset = (count % 64 * OBJECT + count // 64 * BLOCK) % size
            model[offset : offset + BLOCK] = data = count.to_bytes(4) * (BLOCK // 4)
            if status := disk.start_write(offset, data).result(120).status:
                failures.append(status)

    writers = [threading.Thread(target=write, args=(first,), daemon=True) for first in range(4)]
    for writer in writers:
        writer.start()
    try:
        if kind == "late_journal":
            wait_for(lambda: disk.path.fallbacks.get("first_write"), "the lock to be taken for direct writes")
            lab.rbd("feature", "enable", name, "journaling")
        with full(lab, pool):
            wait_for(lambda: disk.path.waiting, "writes to wait")
    finally:
        stop.set()
    for writer in writers:
        writer.join(60)
    assert not failures and not any(writer.is_alive() for writer in writers)
    assert lab.image_bytes(name) == model
    assert_object_map_is_right(lab, name)


@long
@pytest.mark.parametrize("kind", ["plain", "journal", "late_journal", "cache"])
def test_a_write_that_librbd_has_when_the_pool_fills_lands_once_there_is_room(lab, kind):
    create_image(lab, "disk")
    if kind == "journal":
        lab.rbd("feature", "enable", "disk", "journaling")
    if kind == "cache":
        lab.rbd("config", "image", "set", "disk", "rbd_cache", "true")
    disk = Disk(lab, "disk")
    if kind == "late_journal":
        disk.write_until_direct(OLD, 0)
        lab.rbd("feature", "enable", "disk", "journaling")
        with lab.image("disk", read_only=True) as image:
            wait_for(lambda: len(list(image.watchers_list())) == 3, "the gateway to open the image again")
    disk.write(0, OLD)
    with filled_behind(lab, disk, lambda: disk.start_write(OBJECT, NEW)) as write:
        if kind == "plain":
            wait_for(lambda: disk.path.waiting, "the write to come back to admission")
        assert not concurrent.futures.wait([write], timeout=2).done
    assert write.result(30).status == 0
    disk.write(2 * OBJECT, NEW)
    assert lab.image_bytes("disk")[: 3 * OBJECT : OBJECT] == b"onn"


@long
def test_a_copy_that_is_refused_half_way_does_not_read_its_own_writes(lab):
    disk = Disk(lab, create_image(lab, "disk"))
    source = OBJECT // BLOCK - 2
    disk.write(source * BLOCK, OLD + NEW)
    one_range = struct.pack("<8xQH14x", source, 1)
    copy = Command(Io.COPY, disk.nsid, (source + 1, 0, 0), one_range)
    with filled_behind(lab, disk, lambda: disk.host.submit(copy)) as command:
        wait_for(lambda: disk.path.waiting, "the copy to come back to admission")
        assert disk.read(source * BLOCK, 3 * BLOCK) == OLD + OLD + ZEROS
    assert command.result(30).status == 0
    assert disk.read(source * BLOCK, 3 * BLOCK) == OLD + OLD + NEW


@long
def test_what_other_clients_ask_of_the_lock_owner_ends_and_harms_no_data(lab):
    disk = Disk(lab, make_clone(lab, 4 * MIB))
    lab.rbd("snap", "create", "clone@old")
    disk.write_until_direct(NEW, 0)
    expected = NEW + b"p" * (4 * MIB - BLOCK)
    with full(lab), lab.rados.open_ioctx(lab.pool) as ioctx:
        ioctx.set_osdmap_full_try()
        lab.rbd("snap", "rm", "--no-progress", "clone@old")
        with rbd.Image(ioctx, "clone") as image:
            with pytest.raises(rbd.DiskQuotaExceeded):
                image.flatten()
            image.create_snap("new")
            image.resize(64 * MIB)
    disk.write(OBJECT, OLD)
    wait_for(lambda: disk.start_write(63 * MIB, NEW).result(10).status == 0, "the namespace to grow")
    assert lab.image_bytes("clone")[63 * MIB :].rstrip(b"\0") == NEW
    lab.rbd("object-map", "rebuild", "--no-progress", "clone@new")  # There was no room for it.
    with lab.image("clone", snapshot="new", read_only=True) as snapshot:
        assert snapshot.read(0, 4 * MIB) == expected
    assert disk.read(0, MIB) == expected[:OBJECT] + OLD + expected[OBJECT + BLOCK : MIB]


@long
def test_a_flatten_whose_copy_up_is_refused_leaves_the_parents_data(lab):
    """The OSD refuses the large call and takes the small one behind it, as one does that finds room in between."""
    data = b"p" * (16 * MIB)
    rbd.RBD().create(lab.ioctx, "parent", len(data), order=23)
    with lab.image("parent") as parent:
        parent.write(data, 0)
        parent.create_snap("base")
    rbd.RBD().clone(lab.ioctx, "parent", "base", lab.ioctx, "clone", order=23, clone_format=2)
    lab.rbd("snap", "create", "clone@old")
    disk = Disk(lab, "clone")
    disk.write_until_direct(NEW, 0)
    expected = NEW + data[BLOCK:]
    lab.ceph("tell", "osd.0", "config", "set", "osd_max_write_size", "4")
    with lab.image("clone") as image, pytest.raises(rbd.Error):
        image.flatten()
    assert disk.read(8 * MIB, MIB) == data[:MIB]

    lab.ceph("tell", "osd.0", "config", "set", "osd_max_write_size", "90")
    lab.rbd("flatten", "--no-progress", "clone")
    assert lab.image_bytes("clone") == expected
    assert_object_map_is_right(lab, "clone")
    disk.write_until_direct(NEW, 8 * MIB)
    assert lab.image_bytes("clone@old") == data
    assert_object_map_is_right(lab, "clone@old")


@contextlib.contextmanager
def data_held(gateway, byte):
    """Stalls a connection to Ceph in the middle of a write that consists of this byte."""
    rule = f"ip saddr {gateway.ceph_addr} meta l4proto tcp @th,256,64 0x{byte.hex() * 8} counter drop"
    gateway.on_node("nft", f"table inet data {{ chain c {{ type filter hook output priority 0; {rule}; }}; }}")
    try:
        yield lambda: "packets 0 " not in gateway.on_node("nft", "list table inet data").stdout
    finally:
        gateway.on_node("nft", "delete table inet data")


@long
@pytest.mark.parametrize("snapshot_is_older", [True, False])
def test_a_write_that_outlasts_a_full_pool_does_not_land_without_its_copy_up(lab, snapshot_is_older):
    name, data = make_clone(lab, 4 * MIB), b"n" * (OBJECT // 2)
    if snapshot_is_older:
        lab.rbd("snap", "create", "clone@before")
    disk = Disk(lab, name, {"timeout_s": 120})
    if not snapshot_is_older:
        lab.rbd("snap", "create", "clone@before")
    disk.write(3 * OBJECT - BLOCK, OLD + NEW)
    with (
        data_held(disk.gateway, b"n") as is_held,
        filled_behind(lab, disk, lambda: disk.start_write(OBJECT, data)) as write,
    ):
        wait_for(lambda: is_held() or disk.path.waiting, "the write to be held up", timeout_s=60)
    assert write.result(60).status == 0
    expected = bytearray(b"p" * (4 * MIB))
    with lab.image(name, snapshot="before", read_only=True) as snapshot:
        assert snapshot.read(0, 4 * MIB).count(b"p") == 4 * MIB
    expected[OBJECT : OBJECT + len(data)] = data
    expected[3 * OBJECT - BLOCK : 3 * OBJECT + BLOCK] = OLD + NEW
    assert lab.image_bytes(name) == expected
    assert_object_map_is_right(lab, name)


def test_writes_and_copies_reach_every_object_of_a_striped_clone_with_a_snapshot(lab):
    make_clone(lab, 4 * MIB)
    rbd.RBD().clone(
        lab.ioctx, "parent", "base", lab.ioctx, "striped", stripe_unit=16384, stripe_count=4, clone_format=2
    )
    lab.rbd("snap", "create", "striped@before")
    disk, expected = Disk(lab, "striped"), bytearray(b"p" * (4 * MIB))
    disk.write(MIB - BLOCK, OLD * 256)
    one_range = struct.pack("<8xQH14x", MIB // BLOCK, 63)
    assert disk.host.execute(Command(Io.COPY, disk.nsid, (3 * MIB // BLOCK - 1, 0, 0), one_range)).status == 0
    expected[MIB - BLOCK : MIB + 255 * BLOCK] = OLD * 256
    expected[3 * MIB - BLOCK : 3 * MIB + 63 * BLOCK] = OLD * 64
    assert lab.image_bytes("striped") == expected
    with lab.image("striped", snapshot="before", read_only=True) as snapshot:
        assert snapshot.read(0, 4 * MIB).count(b"p") == 4 * MIB
