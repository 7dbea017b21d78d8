"""Copy with many ranges and across namespaces, whose source may belong to another gateway."""

import json
import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import rbd
from support import waiting
from support.full import full
from support.nvme import HOST_NQN, Admin, Command, Status
from support.waiting import wait_for

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
BLOCKS = MIB // 512
OTHER_HOST = f"{HOST_NQN[:-1]}f"
HOST_BEHAVIOR = 0x16
EXCLUSIVE_ACCESS, PREEMPT = 2, 1
# By reservation type: whether a stranger, and a registrant that does not hold it, may read.
READERS = {1: (True, True), 2: (False, False), 3: (True, True), 4: (False, True), 5: (True, True), 6: (False, True)}

two_gateways = pytest.mark.lab(gateways=2)


def pair(lab, size=16 * MIB, **source_fields):
    """A source and a destination, on different gateways if there are two."""
    nqn = lab.subsystem()
    source = lab.export(size, nqn=nqn, anagrpid=len(lab.gateways), **source_fields)
    return source, lab.export(size, nqn=nqn, anagrpid=1)


def status_of(host, destination, lba, *ranges, form=2):
    return host.execute(host.copy_command(destination.nsid, lba, *ranges, form=form)).status


def holds(lab, export, expected):
    """Spares pytest a diff of megabytes."""
    return lab.image_bytes(export.image) == expected


def extents(lab, export):
    found = []
    with lab.image(export.image, read_only=True) as image:
        image.diff_iterate(0, image.size(), None, lambda offset, length, _: found.append((offset, length)))
    return found


def whole(source, lba=0, mib=16):
    return [(source.nsid, lba + n * BLOCKS, BLOCKS) for n in range(mib)]


def test_many_ranges_of_several_namespaces_are_copied_and_bad_ones_refused(lab):
    source, destination = pair(lab)
    host, chance = lab.connect(destination), random.Random(1)
    theirs, own = chance.randbytes(MIB), chance.randbytes(MIB)
    host.write(source.nsid, 0, theirs)
    host.write(destination.nsid, 0, own)
    ranges = [
        (chance.choice([source, destination]).nsid, chance.randrange(2000), chance.randint(1, 8)) for _ in range(256)
    ]
    host.copy(destination.nsid, 4 * BLOCKS - 9, *ranges)
    expected = b"".join((theirs if nsid == source.nsid else own)[512 * lba :][: 512 * n] for nsid, lba, n in ranges)
    assert host.read(destination.nsid, 4 * BLOCKS - 9, len(expected) // 512) == expected
    assert status_of(host, destination, BLOCKS, (source.nsid, 3, 1), (0, 1, 300), form=0) == 0
    assert host.read(destination.nsid, BLOCKS, 301) == own[3 * 512 :][:512] + own[512:][: 300 * 512]

    coarse = lab.export(nqn=source.nqn, block_size=4096)
    lab.rbd("create", "--size=1M", "golden")
    protected = lab.export(image="golden", nqn=source.nqn, read_only=True)
    refusals = [
        (Status.INVALID_NAMESPACE, 0, [(0, 0, 1)]),
        (Status.INVALID_FIELD, 0, [(source.nsid, 0, 1), (host.data.nn, 0, 1)]),
        (Status.INCOMPATIBLE_NAMESPACE, 0, [(coarse.nsid, 0, 1)]),
        (Status.LBA_OUT_OF_RANGE, 0, [(source.nsid, 16 * BLOCKS - 1, 2)]),
        (Status.LBA_OUT_OF_RANGE, 16 * BLOCKS - 1, [(source.nsid, 0, 2)]),
        (Status.SIZE_LIMIT_EXCEEDED, 0, [(source.nsid, 0, 16 * BLOCKS)] * 9),
        (Status.OVERLAPPING_RANGE, 0, [(source.nsid, 0, 8), (destination.nsid, 8, 1)]),
    ]
    assert [status_of(host, destination, lba, *ranges) for _, lba, ranges in refusals] == [each[0] for each in refusals]
    assert status_of(host, protected, 0, (source.nsid, 0, 1)) == Status.WRITE_PROTECTED
    assert host.read(destination.nsid, 0, BLOCKS) == own
    assert status_of(host, destination, 0, (protected.nsid, 0, 1)) == 0

    host.admin(Command(Admin.SET_FEATURES, 0, (HOST_BEHAVIOR,), struct.pack("<4xH506x", 0b101)))
    assert host.admin(Command(Admin.GET_FEATURES, 0, (HOST_BEHAVIOR,), read_length=512)).data[4] == 0b100
    assert struct.unpack_from("<H", host.data.raw, 534) == (0b101,), "formats 0 and 2"


@pytest.mark.long
@pytest.mark.lab(config={"spdk.cnc_enable": False})
def test_it_can_be_turned_off(lab):
    source, destination = pair(lab)
    host = lab.connect(destination)
    assert struct.unpack_from("<H", host.data.raw, 534) == (1,)
    assert struct.unpack_from("<HIB", host.identify_namespace(destination.nsid).raw, 74) == (256, 256, 0)
    assert status_of(host, destination, 0, (source.nsid, 0, 1)) == Status.INVALID_FIELD
    assert status_of(host, destination, 0, (0, 1, 1), form=0) == 0


@pytest.mark.long
@two_gateways
@pytest.mark.parametrize("group", [1, 2], ids=["one gateway", "two gateways"])
def test_it_sees_each_acknowledged_write_and_keeps_holes(lab, group):
    nqn = lab.subsystem()
    source, destination = lab.export(32 * MIB, nqn=nqn, anagrpid=2), lab.export(32 * MIB, nqn=nqn, anagrpid=1)
    # The destination's gateway has had the source's lock, and an object map that is soon out of date.
    for each in 1, group:
        lab.gateway.api.namespace_change_load_balancing_group(subsystem_nqn=nqn, nsid=source.nsid, anagrpid=each)
        lab.multipath(source).write(source.nsid, 0, b"first".ljust(512))
    writer, host = lab.connect(source), lab.connect(destination)
    assert (writer.address == host.address) == (group == 1)
    host.write(destination.nsid, 13 * BLOCKS, b"x" * MIB)
    expected = bytearray(b"first".ljust(512).ljust(32 * MIB, b"\0"))
    for mib in 8, 20, 28, 8:
        data = random.randbytes(64 * KIB)
        writer.write(source.nsid, mib * BLOCKS, data)
        expected[mib * MIB : mib * MIB + len(data)] = data
        host.copy(destination.nsid, 0, *whole(source, mib=32))
        assert holds(lab, destination, expected)
    # Without the object map the rest of a MiB is zeroed, which makes the object longer and takes no space.
    assert extents(lab, destination) == [(mib * MIB, 64 * KIB if group == 1 else MIB) for mib in (0, 8, 20, 28)]


@pytest.mark.long
@two_gateways
def test_a_masked_or_reserved_source_is_refused(lab):
    source, destination = pair(lab)
    holder, host, theirs = lab.connect(source, host_nqn=OTHER_HOST), lab.connect(destination), lab.connect(source)
    holder.write(source.nsid, 0, b"s" * 512)
    holder.register(source.nsid, 1)

    def may_copy():
        host.write(destination.nsid, 0, bytes(512))
        status = status_of(host, destination, 0, (source.nsid, 0, 1))
        assert (status, host.read(destination.nsid, 0, 1)[0]) in ((0, ord("s")), (Status.RESERVATION_CONFLICT, 0))
        return status == 0

    for registered in False, True:
        if registered:
            theirs.register(source.nsid, 2)
        for kind, readers in READERS.items():
            holder.acquire(source.nsid, 1, kind)
            assert may_copy() == readers[registered], kind
            holder.release(source.nsid, 1, kind)
    theirs.acquire(source.nsid, 2, 2)
    assert may_copy()

    lab.connect(destination, host_nqn=OTHER_HOST).register(destination.nsid, 1)
    lab.connect(destination, host_nqn=OTHER_HOST).acquire(destination.nsid, 1, 1)
    assert status_of(host, destination, 0, (source.nsid, 0, 1)) == Status.RESERVATION_CONFLICT

    other = lab.export(nqn=source.nqn, anagrpid=1)
    lab.gateway.api.namespace_change_visibility(subsystem_nqn=source.nqn, nsid=source.nsid, force=True)
    assert status_of(host, other, 0, (source.nsid, 0, 1)) == Status.INVALID_FIELD
    lab.gateway.api.namespace_add_host(subsystem_nqn=source.nqn, nsid=source.nsid, host_nqn=HOST_NQN)
    assert status_of(host, other, 0, (source.nsid, 0, 1)) == 0


def begin_slow_copy(lab, source, destination, host):
    """Of 16 MiB, at a piece of 4 MiB a second. Returns once the first piece has landed."""
    content = random.randbytes(16 * MIB)
    with lab.image(source.image) as image:
        image.write(content, 0)
    lab.gateway.api.namespace_set_qos_limits(subsystem_nqn=source.nqn, nsid=destination.nsid, w_mbytes_per_second=4)
    copying = host.submit(host.copy_command(destination.nsid, 0, *whole(source)))
    wait_for(lambda: host.read(destination.nsid, 0, 1) == content[:512], "the first piece", interval_s=0.01)
    assert not copying.done()
    return content, copying


@pytest.mark.long
def test_a_later_write_is_not_overwritten_by_a_copys_last_piece(lab):
    source, destination = pair(lab)
    content, copying = begin_slow_copy(lab, source, destination, lab.connect(destination))
    lab.connect(destination, host_nqn=OTHER_HOST).write(destination.nsid, 16 * BLOCKS - 1, b"!" * 512)
    copying.result(30).check()
    assert holds(lab, destination, content[:-512] + b"!" * 512)


@pytest.mark.long
@two_gateways
@pytest.mark.parametrize("group", [1, 2], ids=["one gateway", "two gateways"])
def test_a_host_that_is_preempted_on_the_source_copies_nothing_written_afterwards(lab, group):
    nqn = lab.subsystem()
    source, destination = (lab.export(16 * MIB, nqn=nqn, anagrpid=each) for each in (group, 1))
    loser, winner = lab.connect(source), lab.connect(source, host_nqn=OTHER_HOST)
    loser.register(source.nsid, 1)
    loser.acquire(source.nsid, 1, EXCLUSIVE_ACCESS)
    winner.register(source.nsid, 2)
    _, copying = begin_slow_copy(lab, source, destination, lab.connect(destination))
    winner.acquire(source.nsid, 2, EXCLUSIVE_ACCESS, action=PREEMPT, preempted=1)
    winner.write(source.nsid, 16 * BLOCKS - 1, b"!" * 512)
    assert copying.result(30).status == Status.RESERVATION_CONFLICT
    assert lab.image_bytes(destination.image)[-512:] == bytes(512)


@pytest.mark.long
@two_gateways
def test_a_copy_comes_under_its_sources_limit_and_holds_no_write_back(lab):
    source, destination = pair(lab)
    host, limit = lab.connect(destination), lab.gateway.api.namespace_set_qos_limits
    with lab.image(source.image) as image:
        image.write(content := random.randbytes(8 * MIB), 0)
    limit(subsystem_nqn=source.nqn, nsid=source.nsid, r_mbytes_per_second=1)
    limit(subsystem_nqn=source.nqn, nsid=destination.nsid, w_mbytes_per_second=16)
    began = time.monotonic()
    copying = host.submit(host.copy_command(destination.nsid, 0, *whole(source, mib=8)))
    wait_for(lambda: host.read(destination.nsid, 0, 1) == content[:512], "the first piece", interval_s=0.01)
    host.write(destination.nsid, 8 * BLOCKS, b"w" * MIB)
    assert not copying.done() and time.monotonic() - began < 3, "the write waits for its own limit alone"
    copying.result(30).check()
    assert time.monotonic() - began > 3.5
    assert holds(lab, destination, (content + b"w" * MIB).ljust(16 * MIB, b"\0"))


@pytest.mark.long
@pytest.mark.parametrize("limit", ["r_mbytes_per_second", "w_mbytes_per_second"])
def test_short_copies_are_no_way_round_a_limit(lab, limit):
    export = lab.export(16 * MIB)
    host = lab.connect(export)
    lab.gateway.api.namespace_set_qos_limits(subsystem_nqn=export.nqn, nsid=export.nsid, **{limit: 1})
    began = time.monotonic()
    for _ in range(16):
        assert status_of(host, export, BLOCKS, (0, 0, BLOCKS // 8), form=0) == 0
    assert time.monotonic() - began > 1.5


@pytest.mark.long
@two_gateways
def test_copies_that_wait_for_a_frozen_osd_outlast_their_host_their_source_and_a_withdrawal(lab):
    source, destination = pair(lab)
    gateway, names = lab.gateway, [f"bdev_{each.uuid}" for each in (source, destination)]
    with lab.image(source.image) as image:
        image.write(content := random.randbytes(16 * MIB), 0)
    host, doomed = lab.connect(destination), lab.connect(destination, host_nqn=OTHER_HOST)
    gateway.disturbed = True

    def begin(by, at_mib, mib):
        return by.submit(by.copy_command(destination.nsid, at_mib * BLOCKS, *whole(source, at_mib * BLOCKS, mib)))

    with ThreadPoolExecutor() as threads:
        with lab.osds_paused():
            # One of each waits in its survey, and one in its read.
            kept = [begin(host, 0, 7), begin(host, 7, 1)]
            begin(doomed, 8, 7), begin(doomed, 15, 1)
            wait_for(lambda: names[1] in gateway.spdk("bdev_rbd_get_stuck", age_ms=200), "the copies to wait")
            doomed.close()
            gateway.spdk("nvmf_subsystem_remove_ns", nqn=source.nqn, nsid=source.nsid)
            deletion = threads.submit(gateway.spdk, "bdev_rbd_delete", name=names[0])
            withdrawal = threads.submit(gateway.spdk, "bdev_rbd_withdraw", name=names[1])
            assert waiting.holds(lambda: not (deletion.done() or withdrawal.done()), 1)
        assert deletion.result(30) and withdrawal.result(30)
    assert [each.result(30).status for each in kept] == [Status.ANA_TRANSITION, 0]
    written = lab.image_bytes(destination.image)
    for mib in range(16):
        part = slice(mib * MIB, (mib + 1) * MIB)
        assert written[part] == (content[part] if mib in (7, 15) else bytes(MIB)), mib


@pytest.mark.long
def test_a_source_that_is_replaced_in_mid_copy_fails_it(lab):
    source, destination = pair(lab)
    _, copying = begin_slow_copy(lab, source, destination, lab.connect(destination))
    lab.gateway.api.namespace_delete(subsystem_nqn=source.nqn, nsid=source.nsid)
    lab.export(16 * MIB, nqn=source.nqn, nsid=source.nsid)
    assert copying.result(30).status in (Status.INVALID_FIELD, Status.NAMESPACE_NOT_READY, Status.ANA_TRANSITION)
    rbd.RBD().remove(lab.ioctx, source.image)


@pytest.mark.long
def test_a_copy_waits_for_room_and_does_not_hold_its_source(lab):
    source, destination = pair(lab)
    spare = lab.export(16 * MIB, nqn=source.nqn)
    host = lab.connect(destination)
    for export in source, spare:
        host.write(export.nsid, BLOCKS, b"d" * MIB)
    with full(lab):
        kept = host.submit(host.copy_command(destination.nsid, 0, *whole(source, mib=8)))
        lost = host.submit(host.copy_command(destination.nsid, 8 * BLOCKS, *whole(spare, mib=8)))
        name = f"bdev_{destination.uuid}"
        wait_for(lambda: lab.gateway.spdk("bdev_rbd_get_images", name=name)[0]["waiting"] == 2, "both to wait")
        assert not lab.gateway.api.namespace_delete(subsystem_nqn=source.nqn, nsid=spare.nsid).error_message
    assert (kept.result(30).status, lost.result(30).status) == (0, Status.INVALID_FIELD)
    assert holds(lab, destination, bytes(MIB) + b"d" * MIB + bytes(14 * MIB))


@pytest.mark.long
@two_gateways
def test_linux_copies_within_a_gateway_across_two_and_through_a_failover(lab, guest):
    remote, destination = pair(lab)
    local = lab.export(16 * MIB, nqn=remote.nqn, anagrpid=1)
    device, doomed = guest.attach(destination), lab.owner(destination)
    assert lab.owner(local) is doomed is not lab.owner(remote)

    def command_for(source):
        content = random.randbytes(16 * MIB)
        for n in range(16):
            writer.write(source.nsid, n * BLOCKS, content[n * MIB : (n + 1) * MIB])
        halves = (
            f"--snsids={source.nsid},{source.nsid} --slbs={8 * BLOCKS},0 --blocks={8 * BLOCKS - 1},{8 * BLOCKS - 1}"
        )
        return f"nvme copy {device} --format=2 --sdlba=0 {halves}", content[8 * MIB :] + content[: 8 * MIB]

    writer = lab.multipath(remote)
    assert json.loads(guest.run(f"nvme id-ctrl -o json {device}").stdout)["ocfs"] == 0b101
    for source in local, remote:
        command, expected = command_for(source)
        guest.run(command)
        assert holds(lab, destination, expected)

    command, expected = command_for(remote)
    doomed.api.namespace_set_qos_limits(subsystem_nqn=remote.nqn, nsid=destination.nsid, w_mbytes_per_second=2)
    # Linux does not send a passed-through command again by itself.
    guest.run(f"rm -f /tmp/copied; (until {command}; do sleep 0.5; done; touch /tmp/copied) &>/tmp/copy.log &")
    wait_for(lambda: writer.read(destination.nsid, 0, 1) == expected[:512], "the first piece", timeout_s=60)
    doomed.kill()
    assert not holds(lab, destination, expected), "it was killed half-way"
    wait_for(lambda: guest.run("ls /tmp").stdout.count("copied"), "the copy", timeout_s=90, interval_s=1)
    assert holds(lab, destination, expected)
