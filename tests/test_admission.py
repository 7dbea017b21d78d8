"""Overlapping changes take effect in the order of their admission, and QoS waits where a withdrawal can see it."""

import concurrent.futures
import contextlib
import itertools
import struct
import time

import pytest
from support.direct import BLOCK, KIB, MIB, Disk, create_image, direct_traffic_held, start_held_write
from support.management import OTHER_HOST
from support.nvme import Command, Io, Status
from support.waiting import wait_for

OLD, HELD, LATER, ZEROS = b"o" * BLOCK, b"h" * BLOCK, b"l" * BLOCK, bytes(BLOCK)
SOURCE, ELSEWHERE = 100, 200  # Blocks.
QUEUES = (1, 2)  # They go to the reactors in turn.
WRITE_EXCLUSIVE, PREEMPT = 1, 1

# Each gives the commands for block 0, and what they leave there if they follow the held write.
CHANGES = {
    "write": lambda host, nsid: ([host.write_command(nsid, 0, LATER)], LATER),
    "write zeroes": lambda host, nsid: ([Command(Io.WRITE_ZEROES, nsid)], ZEROS),
    "deallocate": lambda host, nsid: ([host.deallocate_command(nsid, (0, 1))], ZEROS),
    "copy": lambda host, nsid: ([Command(Io.COPY, nsid, (0, 0, 0), struct.pack("<8xQH14x", SOURCE, 0))], LATER),
    "compare and write": lambda host, nsid: (swap(host, nsid, HELD, LATER), LATER),
}


def swap(host, nsid, expected, data):
    return [host.write_command(nsid, 0, expected, Io.COMPARE, 1), host.write_command(nsid, 0, data, Io.WRITE, 2)]


@pytest.fixture
def disk(lab):
    disk = Disk(lab, create_image(lab, "image", 64 * MIB))
    disk.write(SOURCE * BLOCK, LATER)
    disk.write_until_direct(OLD * 2, 0)
    return disk


@pytest.fixture
def other(lab, disk):
    return lab.connect(disk.export, host_nqn=OTHER_HOST, io_queues=len(QUEUES))


@contextlib.contextmanager
def write_held(disk, other):
    """Holds a write to block 0 in its socket. Gives its future, and the other host's queue that still reaches Ceph."""
    with direct_traffic_held(disk.gateway) as ports:
        write = start_held_write(disk, ports, 0, HELD)
        probes = {other.submit(other.read_command(disk.nsid, ELSEWHERE, 1), queue): queue for queue in QUEUES}
        yield write, other.queues[probes[next(concurrent.futures.as_completed(probes, 20))]]


def comes_to_wait(disk, future, waiting=1):
    """Whether admission holds the command back, as one of that many."""
    wait_for(lambda: future.done() or disk.path.waiting >= waiting, "the command to wait or end", 20, interval_s=0.01)
    return not future.done()


def statuses(futures):
    return {future.result(60).status for future in futures}


def stored(lab, disk, block=0, count=1):
    with lab.image(disk.image, read_only=True) as image:
        return image.read(block * BLOCK, count * BLOCK)


def wait_for_the_dead_hosts_writes(disk):
    """Its controller lasts until Ceph has answered them."""
    controllers = lambda: disk.gateway.spdk("nvmf_subsystem_get_controllers", nqn=disk.export.nqn)  # noqa: E731
    wait_for(lambda: {each["hostnqn"] for each in controllers()} == {OTHER_HOST}, "the dead host's controller to go")


def set_limits(disk, **limits):
    disk.gateway.api.namespace_set_qos_limits(subsystem_nqn=disk.export.nqn, nsid=disk.nsid, **limits)


def start_backlog(disk):
    """Half a minute of writes under a limit, well away from block 0."""
    set_limits(disk, w_mbytes_per_second=1)
    # Lower than the API goes, since only writes that fit in their capsule are admitted so far ahead of a limit.
    disk.gateway.spdk("bdev_rbd_set_limits", name=f"bdev_{disk.export.uuid}", written_bytes=16 * KIB)
    writes = [disk.start_write((1 + index) * MIB, bytes(16 * KIB)) for index in range(32)]
    assert comes_to_wait(disk, writes[-1], 20)
    return writes


def start_throttled_write(disk):
    write = disk.start_write(0, HELD)
    disk.host.flush(disk.nsid)  # It waits for nothing, so it shows that the target has the write.
    assert not write.done()
    return write


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_waits_for_another_hosts_write(lab, disk, other, change):
    commands, expected = CHANGES[change](other, disk.nsid)
    with write_held(disk, other) as (write, free_queue):
        futures = free_queue.submit(*commands)
        waited = comes_to_wait(disk, futures[-1])
    assert statuses([write, *futures]) == {0}
    assert stored(lab, disk) == expected
    assert waited
    assert disk.path.waiting == 0


@pytest.mark.parametrize("preempt", [False, True])
def test_a_dead_hosts_write_lands_before_its_heirs(lab, disk, other, preempt):
    if preempt:
        disk.host.register(disk.nsid, 1)
        other.register(disk.nsid, 2)
        disk.host.acquire(disk.nsid, 1, WRITE_EXCLUSIVE)
        disk.write_until_direct(OLD, 0)
    with write_held(disk, other) as (_, free_queue):
        disk.host.close()
        if preempt:
            other.acquire(disk.nsid, 2, WRITE_EXCLUSIVE, action=PREEMPT, preempted=1)
        (write,) = free_queue.submit(other.write_command(disk.nsid, 0, LATER))
        waited = comes_to_wait(disk, write)
    write.result(60).check()
    wait_for_the_dead_hosts_writes(disk)
    assert stored(lab, disk) == LATER
    assert waited


@pytest.mark.parametrize("opcode", [Io.READ, Io.COMPARE], ids=["read", "compare"])
def test_a_read_waits_for_a_dead_hosts_write(disk, other, opcode):
    """Or else the block could change under an heir that has only read it."""
    read = other.read_command(disk.nsid, 0, 1)
    command = read if opcode == Io.READ else other.write_command(disk.nsid, 0, HELD, opcode)

    def waiting_command():
        (future,) = free_queue.submit(command)
        return comes_to_wait(disk, future) and future

    with write_held(disk, other) as (_, free_queue):
        disk.host.close()
        future = wait_for(waiting_command, "the target to notice the death", 10)
    assert future.result(60).check().data == (HELD if opcode == Io.READ else b"")


@pytest.mark.parametrize("sign", ["it is preempted", "it connects again"])
def test_a_read_waits_for_the_write_of_a_host_that_may_have_died_silently(lab, disk, other, sign):
    disk.host.register(disk.nsid, 1)
    other.register(disk.nsid, 2)
    disk.write_until_direct(OLD, 0)
    with write_held(disk, other) as (_, free_queue):
        if sign == "it is preempted":
            other.acquire(disk.nsid, 2, WRITE_EXCLUSIVE, action=PREEMPT, preempted=1)
        else:
            lab.connect(disk.export, disk.gateway)
        (read,) = free_queue.submit(other.read_command(disk.nsid, 0, 1))
        comes_to_wait(disk, read)
    assert read.result(60).check().data == HELD


def test_nothing_else_waits_for_a_live_hosts_write(disk, other):
    def answer(command):
        return free_queue.submit(command)[0].result(10).check()

    with write_held(disk, other) as (write, free_queue):
        assert answer(other.read_command(disk.nsid, 0, 1)).data == OLD
        answer(other.write_command(disk.nsid, 0, OLD, Io.COMPARE))
        answer(other.write_command(disk.nsid, 1, LATER))
        answer(Command(Io.FLUSH, disk.nsid))
        assert not write.done()
    write.result(60).check()
    assert disk.read(0, 2 * BLOCK) == HELD + LATER


def test_a_write_waits_for_one_that_is_itself_waiting(lab, disk, other):
    with write_held(disk, other) as (write, free_queue):
        (second,) = free_queue.submit(other.write_command(disk.nsid, 0, ZEROS * 2))
        assert comes_to_wait(disk, second)
        (third,) = free_queue.submit(other.write_command(disk.nsid, 1, LATER))
        assert comes_to_wait(disk, third, 2)
    assert statuses([write, second, third]) == {0}
    assert stored(lab, disk, 0, 2) == ZEROS + LATER


@pytest.mark.long
@pytest.mark.lab(osds=3, store="bluestore")
def test_a_dead_hosts_writes_are_not_resent_over_its_heirs_when_an_osd_dies(lab):
    disk = Disk(lab, create_image(lab, "image"), {"io_queues": len(QUEUES)})
    heir = lab.connect(disk.export, host_nqn=OTHER_HOST, io_queues=len(QUEUES))
    disk.write_until_direct(OLD, 0)
    wait_for(lambda: disk.goes_direct(lambda: disk.start_write(0, OLD, 2).result(60)), "both reactors to connect")
    primary = lab.ceph_json("osd", "map", lab.pool, first_object(lab))["acting_primary"]
    pairs = list(itertools.product(QUEUES, QUEUES))

    def send(host, data, side):
        commands = [(host.write_command(disk.nsid, block, data), pair[side]) for block, pair in enumerate(pairs)]
        writes = [host.submit(*each) for each in commands]
        assert statuses([host.submit(Command(Io.FLUSH, disk.nsid), queue) for queue in QUEUES]) == {0}
        return writes

    lab.osd(primary, "pause")
    send(disk.host, HELD, 0)
    disk.host.close()
    writes = send(heir, LATER, 1)
    lab.osd(primary, "kill")
    assert statuses(writes) == {0}
    wait_for_the_dead_hosts_writes(disk)
    assert stored(lab, disk, 0, len(pairs)) == LATER * len(pairs)


def first_object(lab):
    with lab.image("image", read_only=True) as image:
        return f"{image.block_name_prefix()}.{0:016x}"


@pytest.mark.long
def test_a_resend_that_the_osd_has_forgotten_undoes_nothing(lab, disk, other):
    name = first_object(lab)
    lab.disturb_cluster()
    with direct_traffic_held(disk.gateway, replies=True):
        write = disk.start_write(0, HELD)
        wait_for(lambda: lab.ioctx.read(name, BLOCK) == HELD, "the first copy to land")
        pair = other.queues[1].submit(*swap(other, disk.nsid, HELD, LATER))
        comes_to_wait(disk, pair[-1])
        with lab.rados.open_ioctx(lab.pool) as neighbour:  # Enough writes in the same PG to overrun its log.
            neighbour.set_locator_key(name)
            for _ in range(115):
                for each in [neighbour.aio_write(f"neighbour{number}", b"x") for number in range(100)]:
                    each.wait_for_complete()
        assert not write.done()
        write.result(90).check()  # Through a new connection, once the stall is noticed.
        assert statuses(pair) == {0}
    assert stored(lab, disk) == LATER


def test_a_withdrawal_fails_what_waits_and_outlasts_what_was_sent(lab, disk, other):
    disk.gateway.disturbed = True
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with write_held(disk, other) as (sent, free_queue):
            (behind,) = free_queue.submit(other.write_command(disk.nsid, 0, LATER))
            assert comes_to_wait(disk, behind)
            set_limits(disk, r_mbytes_per_second=1)
            throttled = free_queue.submit(*[other.read_command(disk.nsid, MIB // BLOCK, MIB // BLOCK)] * 32)
            assert comes_to_wait(disk, throttled[-1], 3)  # The rest wait for their share of buffers.
            withdrawal = pool.submit(disk.gateway.spdk, "bdev_rbd_withdraw", name=f"bdev_{disk.export.uuid}")
            assert not concurrent.futures.wait([behind, *throttled], 10).not_done
            assert statuses([behind, throttled[-1]]) == {Status.ANA_TRANSITION}
            assert (sent.done(), withdrawal.done(), disk.path.waiting) == (False, False, 0)
        sent.result(60).check()
        withdrawal.result(60)
    assert stored(lab, disk) == HELD


@pytest.mark.lab(gateways=2)
def test_a_throttled_write_does_not_land_after_a_failback(lab):
    disk = Disk(lab, create_image(lab, "image", 64 * MIB), anagrpid=1)
    home, peer = disk.gateway, next(each for each in lab.gateways if each is not disk.gateway)
    second_path = lab.connect(disk.export, peer)
    start_backlog(disk)
    throttled = start_throttled_write(disk)
    home.api.drain_gateway(drain=True)
    lab.owner(disk.export, [peer])
    second_path.write(disk.nsid, 0, LATER)
    home.api.drain_gateway(drain=False)
    lab.owner(disk.export, [home])
    set_limits(disk, w_mbytes_per_second=0)
    status = throttled.result(60).status
    assert stored(lab, disk) == LATER
    assert status == Status.ANA_TRANSITION


def test_a_throttled_write_keeps_its_place(lab, disk, other):
    """A deallocation carries no data, so the limit alone would let it pass."""
    backlog = start_backlog(disk)
    throttled = start_throttled_write(disk)
    deallocation = other.submit(other.deallocate_command(disk.nsid, (0, 1)))
    other.flush(disk.nsid)
    assert disk.read(0, BLOCK) == OLD
    set_limits(disk, w_mbytes_per_second=0)
    assert statuses([*backlog, throttled, deallocation]) == {0}
    assert stored(lab, disk) == ZEROS


class Load:
    """Keeps 4 KiB commands in flight, each on blocks of its own."""

    DEPTH, BYTES = 16, 4 * KIB

    def __init__(self, disk, opcodes):
        host, blocks = disk.host, self.BYTES // BLOCK
        self.host, self.answers, self.running = host, [], True
        for lba in range(0, self.DEPTH * blocks, blocks):
            kinds = {Io.READ: host.read_command(disk.nsid, lba, blocks)}
            kinds[Io.WRITE] = host.write_command(disk.nsid, lba, OLD * blocks)
            self._send(itertools.cycle([kinds[opcode] for opcode in opcodes]))

    def _send(self, commands):
        def answered(future):
            if self.running and not future.exception():
                self.answers.append(future.result().status)
                self._send(commands)

        self.host.submit(next(commands)).add_done_callback(answered)

    def rate(self, count):
        """Per second, over that many commands. Those already in flight may have passed the limit long before."""
        started, before = time.monotonic(), len(self.answers) + self.DEPTH
        wait_for(lambda: len(self.answers) >= before + count, f"{count} answers", interval_s=0.01)
        return (len(self.answers) - before) / (time.monotonic() - started)


@pytest.mark.parametrize(
    ("limit", "value", "per_second", "opcodes"),
    [
        ("rw_ios_per_second", 1000, 1000, [Io.READ, Io.WRITE]),
        ("rw_mbytes_per_second", 1, MIB // Load.BYTES, [Io.READ, Io.WRITE]),
        ("r_mbytes_per_second", 1, MIB // Load.BYTES, [Io.READ]),
        ("w_mbytes_per_second", 1, MIB // Load.BYTES, [Io.WRITE]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_limit_is_enforced_changed_and_lifted_while_commands_wait(disk, limit, value, per_second, opcodes):
    load = Load(disk, opcodes)
    try:
        for factor in (1, 2):
            allowed = factor * per_second
            set_limits(disk, **{limit: factor * value})
            wait_for(lambda: disk.path.waiting, "commands to wait for the limit")
            rates = []  # A busy machine can only lower them.
            while not rates or rates[-1] < 0.7 * allowed:
                rates.append(load.rate(allowed // 2))
                assert rates[-1] < 1.25 * allowed and len(rates) < 60, rates
        set_limits(disk, **{limit: 0})
        wait_for(lambda: load.rate(per_second) > 2.6 * per_second, "more than the limit allowed")
        assert (disk.path.waiting, set(load.answers)) == (0, {0})
    finally:
        load.running = False


@pytest.mark.parametrize(("limit", "opcode"), [("r_mbytes_per_second", Io.WRITE), ("w_mbytes_per_second", Io.READ)])
def test_a_limit_on_one_direction_leaves_the_other_alone(disk, limit, opcode):
    set_limits(disk, **{limit: 1})
    started = time.monotonic()
    for _ in range(16):
        disk.write(0, bytes(MIB)) if opcode == Io.WRITE else disk.read(0, MIB)
    assert time.monotonic() - started < 10
