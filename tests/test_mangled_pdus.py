"""A connection that breaks the transport's rules gets a status or is closed, and leaves nothing behind."""

import contextlib
import random
import socket
import struct

import pytest
from support.nvme import Admin, Command, Io, Status
from support.nvme.controller import ENABLE, connect_command
from support.nvme.queue_pair import Pdu, connection_request, frame
from support.nvme.raw import BY_TRANSPORT, IN_CAPSULE, RawQueue
from support.scene import LOCKED_OUT, MIB, SECRET

# Where the fields lie in a PDU.
HEADER_LENGTH, DATA_OFFSET, LENGTH = (2, "B"), (3, "B"), (4, "I")
TAG, TRANSFER_OFFSET, TRANSFER_LENGTH = (10, "H"), (12, "I"), (16, "I")
POINTER_ADDRESS, POINTER_LENGTH, POINTER_TYPE = (32, "Q"), (40, "I"), (47, "B")
EDGES = [0, 1, 2, 3, 4, 7, 8, 24, 28, 72, 76, 127, 128, 129, 152, 153, 255, 0xFFFF, MIB, 0xFFFFFFFC, 0xFFFFFFFF]
SEEDS = [(1, 250), *(pytest.param(seed, 4000, marks=pytest.mark.long) for seed in range(2, 6))]


def changed(pdu, field, value):
    offset, kind = field
    mangled = bytearray(pdu)
    struct.pack_into("<" + kind, mangled, offset, value % 256 ** struct.calcsize(kind))
    return bytes(mangled)


def write(nsid, blocks, **fields):
    return Command(Io.WRITE, nsid, (0, 0, blocks - 1), b"w" * 512 * blocks, **fields)


def start_write(io, nsid):
    """Returns the target's request for the data of a write of 256 KiB."""
    io.send(io.capsule(write(nsid, 512)))
    return io.receive()


def assert_terminated(queue, *pdus):
    with contextlib.suppress(ConnectionError):
        queue.send(*pdus)
    assert [pdu[0] for pdu in queue.read_until_closed()] == [Pdu.TERMINATION]


def test_a_bad_header_ends_the_connection(scene):
    capsule = scene.raw().capsule(write(scene.nsid, 2))
    mangled = [
        *(changed(capsule, (0, "B"), kind) for kind in (0, 1, 3, 5, 7, 9, 10, 255)),
        *(changed(capsule, HEADER_LENGTH, length) for length in (0, 71, 255)),
        *(changed(capsule, DATA_OFFSET, offset) for offset in (0, 4, 8, 68, 76, 132, 255)),
        *(changed(capsule, LENGTH, length) for length in (0, 71, 73, 0xFFFFFFFF)),
        *(changed(capsule, POINTER_LENGTH, length) for length in (0, 512, 0xFFFFFFFF)),
        *(changed(capsule, POINTER_TYPE, kind) for kind in (0x00, BY_TRANSPORT)),
        changed(capsule, POINTER_ADDRESS, 4),
        scene.raw().capsule(write(scene.nsid, 33), pointer=(IN_CAPSULE, 33 * 512)),
    ]
    for pdu in mangled:
        assert_terminated(scene.io_queue(), pdu)
    assert_terminated(scene.raw(negotiate=False), capsule)
    io = scene.io_queue(digests=True)
    assert_terminated(io, changed(io.capsule(write(scene.nsid, 1)), (72, "I"), 0))
    assert scene.lab.image_bytes(scene.export.image) == bytes(scene.size)


def test_bad_data_for_a_write_ends_the_connection(scene):
    half = 128 << 10
    faults = [
        *([(TAG, tag)] for tag in (0, 77, 129, 0xFFFF)),
        *([(TRANSFER_OFFSET, offset)] for offset in (0, half + 4, 0xFFFFFFFC)),
        *([(TRANSFER_LENGTH, length)] for length in (0, 4, half + 4)),
        *([(TRANSFER_LENGTH, length), (LENGTH, 24 + length)] for length in (0, half + 4, (1 << 32) - half)),
    ]
    for changes in faults:
        io = scene.io_queue()
        first = io.data_for(start_write(io, scene.nsid), b"w" * half)
        second = changed(first, TRANSFER_OFFSET, half)
        for field, value in changes:
            second = changed(second, field, value)
        assert_terminated(io, first, second)
    assert scene.lab.image_bytes(scene.export.image) == bytes(scene.size)


def test_a_hosts_termination_request_closes_the_connection(scene):
    for status in range(8):
        queue = scene.admin_queue()
        queue.send(frame(0, Pdu.HOST_TERMINATION, struct.pack("<H14x", status), bytes(24)))
        assert {pdu[0] for pdu in queue.read_until_closed()} <= {Pdu.TERMINATION}


def test_data_with_a_bad_digest_is_not_written(scene):
    io, nsid = scene.io_queue(digests=True), scene.nsid

    def spoilt(pdu):
        return pdu[:-4] + bytes(4)

    io.send(spoilt(io.data_for(request := start_write(io, nsid), b"w" * (256 << 10))))
    assert io.completion()[1].status == Status.TRANSIENT_TRANSPORT_ERROR
    # The same tag comes up again, so the data can be there before the target has asked for it.
    io.send(io.capsule(write(nsid, 1), pointer=(BY_TRANSPORT, 512)), spoilt(io.data_for(request, b"w" * 512)))
    assert io.receive()[0] == Pdu.READY_TO_TRANSFER
    assert io.completion()[1].status == Status.TRANSIENT_TRANSPORT_ERROR

    pair = Command(Io.COMPARE, nsid, (), bytes(512), fuse=1), write(nsid, 1, fuse=2)
    halves = [io.capsule(command, identifier) for identifier, command in enumerate(pair)]
    for bad in (0, 1):
        io.send(*(spoilt(half) if index == bad else half for index, half in enumerate(halves)))
        statuses = {index: completion.status for index, completion in (io.completion(), io.completion())}
        assert statuses == {bad: Status.TRANSIENT_TRANSPORT_ERROR, 1 - bad: Status.ABORTED_MISSING_FUSED}
        unchanging = pair[0], Command(Io.WRITE, nsid, (), bytes(512), fuse=2)
        assert io.statuses(*unchanging) == [0, 0]
    assert scene.lab.image_bytes(scene.export.image) == bytes(scene.size)


def test_a_command_in_the_data_of_another_is_not_run(scene):
    io = scene.io_queue()
    smuggled = io.capsule(write(scene.nsid, 1), 7)
    for opcode in (Io.FLUSH, Io.READ, 0x83):
        refusal = Status.INVALID_OPCODE if opcode == 0x83 else Status.SGL_TYPE_INVALID
        assert io.statuses(Command(opcode, scene.nsid, (), smuggled), Command(Io.FLUSH, scene.nsid)) == [refusal, 0]
    assert scene.lab.image_bytes(scene.export.image) == bytes(scene.size)


def test_aborting_a_write_whose_host_hangs_up(scene):
    admin = scene.admin_queue()
    io = scene.raw().connect(scene.nqn, cntlid=admin.cntlid, queue_id=1)
    start_write(io, scene.nsid)
    admin.send(admin.capsule(Command(Admin.ABORT, 0, (1,)), 1))
    admin.execute(Command(Admin.GET_FEATURES, 0, (1,)))
    io.close()
    admin.completion()[1].check()


def authentication(chance):
    """One step of DH-HMAC-CHAP, with the right shape and the wrong content."""
    negotiate = struct.pack("<BB2xHBB4B30s30s", 0, 0, 1, 0, 1, 1, 0, 1, 1, b"\1", bytes([chance.choice([0, 1])]))
    key = chance.randbytes(chance.choice([0, 4, 256]))
    reply = struct.pack("<BB2xHBxBxHI64x", 1, 2, 1, 32, chance.randrange(3), len(key), 1) + key
    message = chance.choice([negotiate, negotiate, reply, struct.pack("<BB2xH10x", 1, 4, 1), b"\0\xf0" + bytes(6), b""])
    protocol, room = 0xE9010100, chance.choice([0, 4, 16, 4096, 4096, MIB])
    return [
        Command(Admin.FABRICS, 5, (protocol, len(message)), message),
        Command(Admin.FABRICS, 6, (protocol, room), b"", room),
    ]


def dialogue(chance, scene, admin, queue_id):
    """A connection that has come some way, and the PDUs that it might send next."""
    stage, nsid = chance.choice(["new", "negotiated", "admin", "locked", "io", "io", "data"]), scene.nsid
    queue = RawQueue(scene.gateway.addr, digests=chance.random() < 0.2, negotiate=stage != "new")
    identify, event = Command(Admin.IDENTIFY, 0, (1,), read_length=4096), Command(Admin.ASYNC_EVENT)
    commands = [connect_command(scene.nqn), ENABLE, identify]
    pdus = [connection_request(queue.digests)] if stage == "new" else []
    if stage in ("admin", "locked"):
        queue.connect(scene.nqn) if stage == "admin" else queue.connect(scene.nqn, LOCKED_OUT, enable=False)
        reset = Command(Admin.FABRICS, 0, (0, 0x14, chance.choice([0, 0x464001])))
        commands = [event, *authentication(chance), *authentication(chance), identify, reset]
    elif stage in ("io", "data"):
        connect = connect_command(scene.nqn, cntlid=admin.cntlid, queue_id=queue_id, entries=128)
        queue.execute(connect)  # Refused if the last user of this queue ID is still there, which is a stage too.
        compare = Command(Io.COMPARE, nsid, (), bytes(512), fuse=1)
        read = Command(Io.READ, nsid, (0, 0, 7), read_length=4096)
        commands = [write(nsid, 2), read, compare, write(nsid, 1, fuse=2), write(nsid, 64), Command(Io.CANCEL, nsid)]
        if stage == "data":
            pdus = [queue.data_for(start_write(queue, nsid), b"w" * (256 << 10))]
    pdus += [queue.capsule(command, identifier) for identifier, command in enumerate(commands, 1)]
    return queue, [*pdus, frame(0, Pdu.HOST_TERMINATION, bytes(16), bytes(24))][: len(pdus) + chance.randrange(2)]


def mangle(chance, pdus):
    for _ in range(chance.randint(1, 3)):
        index = chance.randrange(len(pdus))
        pdu, how = pdus[index], chance.randrange(10)
        if how == 0:
            pdus.insert(chance.randrange(len(pdus)), pdu)
        elif how == 1:
            pdus[index] = pdu[: chance.randrange(len(pdu) + 1)]
        elif len(pdu) >= 24:
            anywhere = chance.randrange(min(len(pdu), 96) - 3), chance.choice("BHI")
            fields = [(0, "B"), (1, "B"), HEADER_LENGTH, DATA_OFFSET, LENGTH, TAG, TRANSFER_OFFSET, TRANSFER_LENGTH]
            pdus[index] = changed(pdu, anywhere if how < 7 else chance.choice(fields), chance.choice(EDGES))
    return pdus


@pytest.mark.parametrize(("seed", "rounds"), SEEDS)
def test_mangled_dialogues(scene, seed, rounds):
    chance, admin = random.Random(seed), scene.admin_queue()
    for index in range(rounds):
        queue, pdus = dialogue(chance, scene, admin, 1 + index % 8)
        with contextlib.suppress(ConnectionError):
            queue.send(*mangle(chance, pdus))
        if index >= rounds - 8:  # These stay open while the scene looks for a spinning reactor.
            scene.connections.enter_context(queue)
            continue
        with queue:
            if chance.random() < 0.7:
                with contextlib.suppress(OSError):
                    queue.socket.shutdown(socket.SHUT_WR)
                assert SECRET not in b"".join(queue.read_until_closed())
