"""Queues cost little while they are idle, and no number of them or of their commands exhausts the gateway."""

import contextlib
import random
import re
import resource
import struct
from pathlib import Path

import pytest
from support.nvme import DISCOVERY_NQN, Admin, Command, Io, NvmeError, Status
from support.nvme.controller import ENABLE, NUMBER_OF_QUEUES, connect_command
from support.nvme.queue_pair import connection_request
from support.nvme.raw import RawQueue
from support.sampling import timing
from support.waiting import wait_for

KIB, MIB = 1 << 10, 1 << 20
DEPTH, CAPSULE = 128, 16 * KIB
IN_CAPSULE = (0x01, CAPSULE)
LIBRBD_BUDGET = 256 * MIB


@pytest.fixture(autouse=True)
def many_sockets():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def resident(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * KIB


def host_name(index):
    return f"nqn.2016-06.io.spdk:host{index}"


def asking_for(queues):
    return Command(Admin.SET_FEATURES, 0, (NUMBER_OF_QUEUES, (queues - 1) * 0x10001))


def connect(stack, gateway, nqn, host_nqn, wanted=8):
    """A controller's I/O queues, as many as it is offered."""
    admin = stack.enter_context(RawQueue(gateway.addr)).connect(nqn, host_nqn)
    offered = (admin.execute(asking_for(wanted)).check().result & 0xFFFF) + 1
    shape = {"cntlid": admin.cntlid, "entries": DEPTH}
    return [
        stack.enter_context(RawQueue(gateway.addr)).connect(nqn, host_nqn, queue_id=1 + index, **shape)
        for index in range(offered)
    ]


def until_refused(connect_one):
    results = []
    with pytest.raises(NvmeError) as refusal:
        for index in range(1000):
            results.append(connect_one(index))
    assert refusal.value.status == Status.CONNECT_BUSY
    return results


def stamp(index):
    return (b"%15d " % index) * (CAPSULE // 16)


def fill(queue, nsid, first):
    """Sends as many writes as the queue holds, each with a full capsule and a place of its own."""
    blocks = CAPSULE // 512
    for index in range(first, first + DEPTH):
        write = Command(Io.WRITE, nsid, (index * blocks, 0, blocks - 1), stamp(index))
        queue.send(queue.capsule(write, index - first, pointer=IN_CAPSULE))


def assert_all_written(queue):
    assert {queue.completion()[1].status for _ in range(DEPTH)} == {Status.SUCCESS}


def reserved(gateway):
    return gateway.spdk("gateway_get_queue_memory")["reserved_bytes"]


def test_a_socket_costs_next_to_nothing_and_an_idle_queue_little(lab):
    export = lab.export()
    gateway, pid = lab.gateway, lab.gateway.target_pid
    before = resident(pid)
    for _ in range(500):
        lab.cleanups.enter_context(RawQueue(gateway.addr))
    assert resident(pid) - before < 500 * 32 * KIB
    before = resident(pid)
    queues = [queue for index in range(25) for queue in connect(lab.cleanups, gateway, export.nqn, host_name(index))]
    assert len(queues) == 200
    assert resident(pid) - before < len(queues) * 64 * KIB


def test_a_host_gets_the_queues_that_it_asks_for_and_no_more(lab):
    export = lab.export()
    admin = lab.cleanups.enter_context(RawQueue(lab.gateway.addr)).connect(export.nqn)
    assert [admin.execute(asking_for(each)).check().result for each in (1, 1000, 2)] == [0, 0x7_0007, 0x1_0001]
    for queue_id, status in (2, Status.SUCCESS), (3, Status.INVALID_QUEUE_ID):
        queue = lab.cleanups.enter_context(RawQueue(lab.gateway.addr))
        assert queue.execute(connect_command(export.nqn, cntlid=admin.cntlid, queue_id=queue_id)).status == status


@pytest.mark.long
def test_a_queue_that_was_full_gives_its_memory_back(lab):
    export = lab.export(size=DEPTH * CAPSULE)
    gateway, pid = lab.gateway, lab.gateway.target_pid
    before = resident(pid)
    queues = [queue for index in range(16) for queue in connect(lab.cleanups, gateway, export.nqn, host_name(index))]
    for _ in range(2):  # The second time with requests that were given back.
        with lab.osds_paused():
            for queue in queues:
                fill(queue, export.nsid, 0)
            wait_for(lambda: resident(pid) - before > len(queues) * DEPTH * CAPSULE, "the queues to fill")
        for queue in queues:
            assert_all_written(queue)
        wait_for(lambda: resident(pid) - before < len(queues) * 256 * KIB, "the memory to return", 20)
    assert lab.image_bytes(export.image) == b"".join(map(stamp, range(DEPTH)))


@pytest.mark.long
@pytest.mark.parametrize("direct", [False, True])
def test_full_queues_of_stalled_writes_fit_into_a_memory_limit(lab, direct):
    gateway = lab.gateway
    gateway.restart({"spdk.direct_path": direct}, memory_mib=2048)
    export = lab.export(size=1024 * MIB)
    pid, nqn = gateway.target_pid, export.nqn
    before = resident(pid)
    with contextlib.ExitStack() as stack:
        hosts = until_refused(lambda index: connect(stack, gateway, nqn, host_name(index)))
        assert (len(hosts[0]), len(hosts[-1])) == (8, 1)
        queues = [queue for host in hosts for queue in host]
        for _ in range(2):  # Only an object's later writes take the direct path.
            with lab.osds_paused():
                for index, queue in enumerate(queues):
                    fill(queue, export.nsid, index * DEPTH)
                wait_for(lambda: resident(pid) - before > len(queues) * DEPTH * CAPSULE, "the queues to fill")
            for queue in queues:
                assert_all_written(queue)
        assert resident(pid, "VmHWM") - before < reserved(gateway) + LIBRBD_BUDGET
    wait_for(lambda: reserved(gateway) == 0, "the controllers to go")
    assert len(connect(lab.cleanups, gateway, nqn, host_name(0))) == 8
    assert gateway.target_pid == pid


@pytest.mark.long
@pytest.mark.lab(store="bluestore")
def test_a_mix_of_the_most_expensive_commands_fits_into_a_memory_limit(lab):
    """Every queue is full of copy-ups, long deallocations, or large commands that their host ignores."""
    objects, blocks = 256, 4 * MIB // 512
    lab.rbd("create", f"--size={4 * objects}M", "parent")
    with lab.image("parent") as parent:
        for number in range(objects):
            parent.write(stamp(number) * (4 * MIB // CAPSULE), number * 4 * MIB)
        parent.create_snap("golden")
    gateway, exports = lab.gateway, []
    gateway.restart(memory_mib=2048)
    for name in ("first", "second"):
        lab.rbd("clone", "--rbd-default-clone-format=2", "parent@golden", name)
        lab.rbd("snap", "create", f"{name}@daily")
        exports.append(lab.export(image=name, nqn=exports[0].nqn if exports else None))
    lab.disturb_cluster()
    pid, nqn, chance = gateway.target_pid, exports[0].nqn, random.Random(1)

    def place():
        return chance.randrange(objects) * blocks + chance.randrange(blocks // 2)

    def deallocation():
        ranges = b"".join(struct.pack("<IIQ", 0, 8, place()) for _ in range(256))
        return Command(Io.DATASET_MANAGEMENT, 2, (255, 4), ranges), (0x01, len(ranges))

    kinds = [
        lambda: (Command(Io.WRITE, 1, (place(), 0, CAPSULE // 512 - 1), stamp(0)), IN_CAPSULE),
        lambda: (Command(Io.READ, 1, (place(), 0, 2047), read_length=MIB), None),
        lambda: (Command(Io.WRITE, 2, (place(), 0, 2047)), (0x5A, MIB)),
        lambda: (Command(Io.COPY, 1, (place(), 0, 0), struct.pack("<8xQH14x", place(), 255)), None),
        deallocation,
    ]

    def copied_up():
        return lab.ceph_json("df")["pools"][0]["stats"]["objects"] > 2 * objects

    with contextlib.ExitStack() as stack:
        hosts = until_refused(lambda index: connect(stack, gateway, nqn, host_name(index)))
        with lab.osds_paused():
            for index, queue in enumerate(queue for host in hosts for queue in host):
                command, pointer = kinds[index % len(kinds)]()
                for number in range(DEPTH):
                    if command.opcode != Io.DATASET_MANAGEMENT:
                        command, pointer = kinds[index % len(kinds)]()
                    queue.send(queue.capsule(command, number, pointer=pointer))
        wait_for(lambda: gateway.target_pid != pid or copied_up(), "the copy-ups", 240, interval_s=1)
        assert gateway.target_pid == pid
        assert resident(pid, "VmHWM") < 1700 * MIB


@pytest.mark.long
def test_neither_one_host_nor_discovery_takes_all_queues(lab):
    gateway = lab.gateway
    gateway.restart(memory_mib=2048)
    nqn = lab.export().nqn
    until_refused(lambda _: connect(lab.cleanups, gateway, nqn, host_name(0)))
    until_refused(
        lambda index: lab.cleanups.enter_context(RawQueue(gateway.addr, 8009)).connect(DISCOVERY_NQN, host_name(index))
    )
    assert connect(lab.cleanups, gateway, nqn, host_name(1))
    refusals = gateway.spdk("gateway_get_queue_memory")["refusals"]
    assert refusals == {"memory": 0, "host_share": 1, "discovery_share": 1, "descriptors": 0}


def open_at_once(stack, gateway, count):
    queues = [stack.enter_context(RawQueue(gateway.addr, negotiate=False)) for _ in range(count)]
    for queue in queues:
        queue.send(connection_request(0))
    for queue in queues:
        queue.receive()
    return queues


def execute_at_once(queues, commands):
    for queue, command in zip(queues, commands, strict=False):
        queue.send(queue.capsule(command))
    return [queue.completion()[1] for queue in queues]


def storm(stack, gateway, export, count):
    """Takes all hosts through each step of connecting together, and then through a read. Returns how many got in."""
    admins = open_at_once(stack, gateway, count)
    connects = [connect_command(export.nqn, host_name(index), keep_alive_ms=120_000) for index in range(count)]
    answers = execute_at_once(admins, connects)
    assert {answer.status for answer in answers} <= {Status.SUCCESS, Status.CONNECT_BUSY}
    cntlids = {index: answer.result & 0xFFFF for index, answer in enumerate(answers) if not answer.status}
    admins = [admins[index] for index in cntlids]
    queues = open_at_once(stack, gateway, len(admins))
    joins = [connect_command(export.nqn, host_name(i), cntlid=cntlid, queue_id=1) for i, cntlid in cntlids.items()]
    for where, commands in (
        (admins, [ENABLE] * count),
        (admins, [asking_for(1)] * count),
        (queues, joins),
        (queues, [Command(Io.READ, export.nsid, (), read_length=512)] * count),
    ):
        assert {answer.status for answer in execute_at_once(where, commands)} == {Status.SUCCESS}
    return len(admins)


@pytest.mark.long
@pytest.mark.lab(gateways=2)
@pytest.mark.parametrize("memory_mib", [0, 2048])
def test_a_storm_leaves_connected_hosts_alone(lab, memory_mib):
    if memory_mib:
        for gateway in lab.gateways:
            gateway.restart(memory_mib=memory_mib)
    export = lab.export(anagrpid=1)
    gateway, bystander = lab.owner(export), lab.connect(export)
    bystander.write(export.nsid, 0, bytes(512))
    pids = [each.target_pid for each in lab.gateways]
    pid = gateway.target_pid
    before, alone = resident(pid), reserved(gateway)
    with timing(lambda: bystander.read(export.nsid, 0, 1), interval_s=0.005) as waits:
        with contextlib.ExitStack() as stack:
            served = storm(stack, gateway, export, 2000)
            assert len(gateway.api.list_connections(subsystem=export.nqn).connections) == served + 1
        wait_for(lambda: reserved(gateway) == alone, "the controllers to go")
    assert served >= 30
    assert max(waits) < 1
    assert ([each.target_pid for each in lab.gateways], bystander.connected) == (pids, True)
    wait_for(lambda: resident(pid) - before < 32 * MIB, "the memory to return", 20)
