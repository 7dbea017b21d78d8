"""Seeded commands made of edge values: each is refused for a fault that it has, or else does just what it says."""

import dataclasses
import random
import struct

import pytest
from support.nvme import Admin, Command, Io, Status
from support.nvme.raw import BY_TRANSPORT, IN_CAPSULE
from support.scene import MIB, SECRET, Scene

ALL_NAMESPACES = 0xFFFFFFFF
TO_CONTROLLER, TO_HOST, BOTH_WAYS = 1, 2, 3  # An opcode's two low bits.
BLOCKS = Scene.size // 512
ONE_PIECE, LONGEST_COPY = 256, 0xFFFF
LBAS = [0, 1, 255, BLOCKS - 256, BLOCKS - 1, BLOCKS, 1 << 32, 1 << 55, (1 << 64) - 1]
COUNTS = [1, 2, 8, 33, 256, 257, 2048, 2049, 0x10000]
DWORDS = [0, 1, 2, 4, 0xFF, 0xFFFF, 0x10000, 1 << 31, 0xFFFFFFFC, 0xFFFFFFFF]
OTHER_POINTERS = [0x00, 0x0F, 0x10, 0x20, 0x30, 0x40, 0x50, 0xFF]
RESERVATION_COMMANDS = {each for each in Io if each.name.startswith("RESERVATION")}
SEEDS = [(1, 1500), *(pytest.param(seed, 20_000, marks=pytest.mark.long) for seed in range(2, 6))]


def rarely(chance, usual, others):
    return chance.choice(others) if chance.random() < 0.15 else usual


def with_pointer(chance, command, needed):
    """Gives a command its data and data pointer, usually the right ones, and the faults that a transport sees."""
    direction = command.opcode & 3
    length = rarely(chance, needed, [0, 4, max(needed - 4, 0), needed + 512, 4096, MIB, MIB + 4, 0xFFFFFFFC])
    inline = direction == TO_CONTROLLER and chance.random() < 0.5
    kind = rarely(chance, IN_CAPSULE if inline else BY_TRANSPORT, [IN_CAPSULE] * 4 + OTHER_POINTERS)
    if not length or (kind == IN_CAPSULE and length > 8192):
        kind = BY_TRANSPORT
    data = command.data[:length].ljust(min(length, MIB), b"\0")
    fuse = rarely(chance, 0, [0, 0, 2, 3])
    moves_data = direction in (TO_CONTROLLER, TO_HOST)
    faults = {
        Status.INVALID_OPCODE: direction == BOTH_WAYS,
        Status.SGL_TYPE_INVALID: direction != TO_CONTROLLER
        if kind == IN_CAPSULE
        else moves_data and kind != BY_TRANSPORT,
        Status.INVALID_FIELD: fuse == 3 or (moves_data and length > MIB),
        Status.ABORTED_MISSING_FUSED: fuse == 2,
    }
    command = dataclasses.replace(command, data=data, fuse=fuse)
    return command, (kind, length), {status for status, applies in faults.items() if applies}


def io_command(chance, nsids):
    """A command, and the length of data that it needs."""
    opcode = rarely(chance, chance.choice(list(Io)), [each for each in range(256) if each != Admin.FABRICS])
    nsid, lba, count = rarely(chance, nsids[0], nsids), chance.choice(LBAS), chance.choice(COUNTS)
    dwords = (lba & 0xFFFFFFFF, lba >> 32, count - 1 | chance.choice([0, 1 << 25, 1 << 30, 1 << 31]))
    if opcode in (Io.READ, Io.WRITE, Io.COMPARE):
        data = bytes([chance.choice([0, chance.randrange(256)])]) * min(count * 512, MIB)
        return Command(opcode, nsid, dwords, data), count * 512
    if opcode == Io.DATASET_MANAGEMENT:
        data = struct.pack("<4xIQ", chance.choice([0, *COUNTS, 0xFFFFFFFF]), lba)
        return Command(opcode, nsid, (0, chance.choice([4, 7, 3])), data), 16
    if opcode == Io.COPY:
        data = struct.pack("<8xQH14x", chance.choice(LBAS), count - 1)
        return Command(opcode, nsid, (*dwords[:2], rarely(chance, 0, [1 << 8, 0xF << 8])), data), 32
    if opcode == Io.WRITE_ZEROES:
        return Command(opcode, nsid, dwords), 0
    return Command(
        opcode, nsid, tuple(chance.choices(DWORDS, k=6)), struct.pack("<QQ", *chance.choices([0, 1], k=2))
    ), 16


def span(lba, count):
    return slice(lba * 512, (lba + count) * 512)


def foresee(command, length, model):
    """The faults of a command to a namespace that is there. If it has none: what it returns, and what it changes."""
    opcode, dwords, data = command.opcode, command.dwords, command.data.ljust(32, b"\0")
    lba, count = dwords[0] | dwords[1] << 32, (dwords[-1] & 0xFFFF) + 1
    source, faults = 0, {Status.INVALID_OPCODE: opcode not in set(Io)}
    if opcode in (Io.READ, Io.WRITE, Io.COMPARE):
        faults[Status.SGL_LENGTH_INVALID] = length != count * 512
        faults[Status.COMPARE_FAILURE] = opcode == Io.COMPARE and data != model[span(lba, count)]
    elif opcode == Io.DATASET_MANAGEMENT and dwords[1] & 4:
        count, lba = struct.unpack_from("<4xIQ", data)
        faults[Status.SGL_LENGTH_INVALID] = length < 16
    elif opcode == Io.COPY:
        source, more = struct.unpack_from("<8xQH", data)
        count = more + 1
        faults[Status.SGL_LENGTH_INVALID] = length != 32
        faults[Status.INVALID_FIELD] = dwords[2] != 0
        faults[Status.SIZE_LIMIT_EXCEEDED] = count > LONGEST_COPY
        faults[Status.OVERLAPPING_RANGE] = count > ONE_PIECE and abs(source - lba) < count
    elif opcode != Io.WRITE_ZEROES:
        lba = count = 0
    faults[Status.LBA_OUT_OF_RANGE] = max(lba, source) + count > BLOCKS
    if found := {status for status, applies in faults.items() if applies}:
        return found, b"", None
    blocks = span(lba, count)
    content = {Io.READ: model[blocks], Io.WRITE: data, Io.COMPARE: data, Io.COPY: model[span(source, count)]}
    return found, model[blocks] if opcode == Io.READ else b"", (blocks, content.get(opcode, bytes(count * 512)))


@pytest.mark.parametrize(("seed", "rounds"), SEEDS)
def test_io_commands(scene, seed, rounds):
    chance, model, io = random.Random(seed), bytearray(scene.size), scene.io_queue(digests=seed % 2 == 0)
    highest = scene.bystander.data.nn
    nsids = [scene.nsid, scene.hidden.nsid, 0, highest, highest + 1, ALL_NAMESPACES - 1, ALL_NAMESPACES]
    seen = set()
    for _ in range(rounds):
        command, pointer, faults = with_pointer(chance, *io_command(chance, nsids))
        own_faults, returned, change = foresee(command, pointer[1], model)
        faults |= own_faults
        if command.nsid != scene.nsid and (command.opcode, command.nsid) != (Io.CANCEL, ALL_NAMESPACES):
            faults.add(Status.INVALID_NAMESPACE)
        allowed = faults or {Status.SUCCESS}
        if command.opcode in RESERVATION_COMMANDS:  # These have a model of their own, in test_reservation_rules.py.
            allowed |= {Status.INVALID_FIELD, Status.RESERVATION_CONFLICT, Status.HOST_ID_INCONSISTENT_FORMAT}
        completion = io.execute(command, pointer=pointer)
        assert completion.status in allowed, (command, pointer)
        assert SECRET not in completion.data
        seen.add(completion.status)
        if completion.status == Status.SUCCESS and command.opcode not in RESERVATION_COMMANDS:
            assert completion.data == returned, (command, pointer)
            model[change[0]] = change[1]
    assert scene.lab.image_bytes(scene.export.image) == model
    assert {Status.SUCCESS, Status.SGL_LENGTH_INVALID, Status.LBA_OUT_OF_RANGE, Status.COMPARE_FAILURE} <= seen


@pytest.mark.parametrize(("seed", "rounds"), SEEDS)
def test_admin_commands(scene, seed, rounds):
    chance, queues = random.Random(seed), [scene.admin_queue(), scene.admin_queue(discovery=True)]
    nsids = [scene.nsid, scene.hidden.nsid, scene.bystander.data.nn + 1, ALL_NAMESPACES]
    known = set(Admin) - {Admin.FABRICS, Admin.ASYNC_EVENT}  # An event request is not answered.
    refusals = {
        Status.INVALID_FIELD,
        Status.INVALID_NAMESPACE,
        Status.COMMAND_SEQUENCE_ERROR,
        Status.KEEP_ALIVE_INVALID,
    }
    refusals |= {Status.FEATURE_NOT_SAVEABLE, Status.FEATURE_NOT_CHANGEABLE, Status.FEATURE_NOT_NAMESPACE_SPECIFIC}
    for _ in range(rounds):
        queue = rarely(chance, queues[0], queues)
        opcode = rarely(chance, chance.choice(sorted(known)), sorted(set(range(256)) - set(Admin)))
        subject = chance.choice([*range(0x20), 0x70, 0x80, 0x81, 0x82, 0x83, 0xFF])
        dwords = [rarely(chance, 0, DWORDS) for _ in range(6)]
        dwords[0] = subject | rarely(chance, chance.choice([0, 0x3FF << 16]), DWORDS) & ~0xFF
        command = Command(
            opcode, chance.choice([0, 0, *nsids]), tuple(dwords), rarely(chance, b"", [b"\1", b"\xff" * 512])
        )
        command, pointer, faults = with_pointer(chance, command, 512 if opcode == Admin.SET_FEATURES else 4096)
        if opcode not in known or (opcode == Admin.ABORT and queue is queues[1]):
            faults.add(Status.INVALID_OPCODE)
        completion = queue.execute(command, pointer=pointer)
        assert completion.status in refusals | (faults or {Status.SUCCESS}), (command, pointer)
        assert SECRET not in completion.data
        for each in queues:  # A command may have started their timers.
            each.execute(Command(Admin.KEEP_ALIVE)).check()


def test_a_burst_of_empty_ranges(scene):
    """There are more ranges than SPDK has requests or messages for. Only each command's last one has a block."""
    host, queues, depth = scene.host(io_queues=8), range(1, 9), 127
    host.write(scene.nsid, 0, b"x" * 512 * len(queues) * depth)
    commands = [host.deallocate_command(scene.nsid, *[(0, 0)] * 255, (lba, 1)) for lba in range(len(queues) * depth)]
    scene.gateway.pause()
    try:
        futures = [future for each in queues for future in host.queues[each].submit(*commands[each - 1 :: len(queues)])]
    finally:
        scene.gateway.resume()
    assert {future.result(60).status for future in futures} == {Status.SUCCESS}
    assert scene.lab.image_bytes(scene.export.image) == bytes(scene.size)
