"""Every opcode, feature, log page and Identify structure gets the specification's status, and Identify is true."""

import itertools
import struct

import pytest
from support.nvme import Admin, Command, Io, Status
from support.nvme.controller import CAPABILITIES, CONNECT, ENABLE, PROPERTY_GET, PROPERTY_SET, connect_command
from support.nvme.wire import ControllerData, number
from support.scene import BYSTANDER, LOCKED_OUT, MIB

ALL_NAMESPACES = 0xFFFFFFFF
TO_CONTROLLER, TO_HOST, BOTH_WAYS = 1, 2, 3  # An opcode's two low bits.
AUTHENTICATION_SEND, AUTHENTICATION_RECEIVE = 5, 6
SUPPORTED_LOGS, COMMAND_EFFECTS, FEATURE_EFFECTS = 0x00, 0x05, 0x12
VOLATILE_CACHE, NUMBER_OF_QUEUES, KEEP_ALIVE_TIMER, HOST_BEHAVIOUR = 0x06, 0x07, 0x0F, 0x16
HOST_IDENTIFIER, RESERVATION_PERSISTENCE = 0x81, 0x83
BOTH_KINDS = pytest.mark.parametrize("discovery", [False, True], ids=["io", "discovery"])


def identify(structure, nsid=0, command_set=0):
    return Command(Admin.IDENTIFY, nsid, (structure, command_set << 24), read_length=4096)


def get_log(page, offset=0, dwords=1024, length=4096, by_index=False):
    count = dwords - 1
    fields = (page | (count & 0xFFFF) << 16, count >> 16, offset & 0xFFFFFFFF, offset >> 32, by_index << 23)
    return Command(Admin.GET_LOG_PAGE, 0, fields, read_length=length)


def advertised(admin, page, start=0):
    """The numbers that one of the logs of what is supported marks so."""
    log = admin.execute(get_log(page)).check().data
    return {each for each in range(256) if log[start + 4 * each] & 1}


def plain(opcode, nsid=0):
    """A command with one block of data, in the direction that its opcode says."""
    data = bytes(512) if opcode & 3 == TO_CONTROLLER else b""
    return Command(opcode, nsid, data=data, read_length=512 * (opcode & 3 == TO_HOST))


def copy(nsid, *ranges, destination=4096):
    data = b"".join(struct.pack("<8xQH14x", lba, blocks - 1) for lba, blocks in ranges)
    return Command(Io.COPY, nsid, (destination, 0, len(ranges) - 1), data)


def test_the_opcodes_that_work_are_those_advertised(scene):
    admin, discovery, io = scene.admin_queue(), scene.admin_queue(discovery=True), scene.io_queue()
    opcodes = set(range(256)) - {Admin.FABRICS}

    def known(queue, opcodes, nsid=0):
        return {each for each in opcodes if queue.execute(plain(each, nsid)).status != Status.INVALID_OPCODE}

    answered = opcodes - {Admin.ASYNC_EVENT}
    assert known(admin, answered) | {Admin.ASYNC_EVENT} == advertised(admin, COMMAND_EFFECTS)
    assert advertised(admin, COMMAND_EFFECTS) == set(Admin) - {Admin.FABRICS}
    assert known(discovery, answered) == set(Admin) - {Admin.FABRICS, Admin.ASYNC_EVENT, Admin.ABORT}
    assert known(io, opcodes, scene.nsid) == advertised(admin, COMMAND_EFFECTS, 1024) == set(Io)
    data = ControllerData(admin.execute(identify(1)).data)
    assert data.oacs == 0
    assert data.oncs == 0b11_0010_1101, "Copy as one write, reservations, Write Zeroes, Dataset Management and Compare"
    assert data.sgls == 1 | 3 << 20, "data in the capsule or by the transport, and of exactly the right length"

    def known_fabrics(queue):
        commands = {kind: Command(Admin.FABRICS, kind, (0, 1)) for kind in range(256)}
        return {kind for kind, each in commands.items() if queue.execute(each).status != Status.INVALID_OPCODE}

    authentication = {AUTHENTICATION_SEND, AUTHENTICATION_RECEIVE}
    assert known_fabrics(admin) == known_fabrics(discovery) == {PROPERTY_SET, PROPERTY_GET} | authentication
    assert known_fabrics(io) == authentication


def test_nothing_works_before_connect_or_before_enabling(scene):
    queue = scene.raw()
    commands = [plain(opcode) for opcode in range(256) if opcode & 3 != BOTH_WAYS]
    fabrics = [Command(Admin.FABRICS, kind) for kind in range(256) if kind != CONNECT]
    assert {queue.execute(each).status for each in commands + fabrics} == {Status.COMMAND_SEQUENCE_ERROR}
    queue.connect(scene.nqn, enable=False)
    assert {queue.execute(each).status for each in commands} == {Status.COMMAND_SEQUENCE_ERROR}
    io_connect = connect_command(scene.nqn, cntlid=queue.cntlid, queue_id=1)
    assert scene.raw().execute(io_connect).status == Status.CONNECT_INVALID_PARAMETERS
    queue.execute(ENABLE).check()
    scene.raw().execute(io_connect).check()


def test_nothing_works_before_authentication(scene):
    queue = scene.raw().connect(scene.nqn, LOCKED_OUT, enable=False)
    commands = [ENABLE, *(plain(opcode) for opcode in range(256) if opcode & 3 != BOTH_WAYS)]
    assert {queue.execute(each).status for each in commands} == {Status.AUTHENTICATION_REQUIRED}


def test_bad_connects_are_refused(scene):
    nqn, cntlid = scene.nqn, scene.admin_queue().cntlid
    scene.raw().connect(nqn, cntlid=cntlid, queue_id=1)
    good = connect_command(nqn)
    expected = {
        Status.INVALID_FIELD: [Command(Admin.FABRICS, CONNECT, good.dwords, good.data[:size]) for size in (0, 4, 1020)],
        Status.CONNECT_INCOMPATIBLE_FORMAT: [Command(Admin.FABRICS, CONNECT, (1, 31), good.data)],
        Status.INVALID_QUEUE_ID: [connect_command(nqn, cntlid=cntlid, queue_id=each) for each in (1, 9, 0xFFFF)],
        Status.CONNECT_INVALID_PARAMETERS: [
            *(connect_command(name) for name in ("", nqn + "x", "n" * 256)),
            connect_command(nqn, "n" * 256),
            *(connect_command(nqn, entries=entries) for entries in (1, 129, 0x10000)),
            connect_command(nqn, cntlid=cntlid),
            connect_command(nqn, cntlid=0xFFFF, queue_id=1),
            connect_command(nqn, cntlid=scene.bystander.cntlid, queue_id=8),
            connect_command(nqn, BYSTANDER, cntlid=cntlid, queue_id=2),
        ],
    }
    for status, commands in expected.items():
        assert [scene.raw().execute(each).status for each in commands] == [status] * len(commands)


def test_a_queue_takes_one_connect(scene):
    for _ in range(10):
        cntlid = scene.admin_queue().cntlid
        connects = [connect_command(scene.nqn, cntlid=cntlid, queue_id=queue_id) for queue_id in (1, 2)]
        first, *others = scene.raw().statuses(*connects, connect_command(scene.nqn))
        assert first == Status.SUCCESS
        assert set(others) <= {Status.COMMAND_SEQUENCE_ERROR, Status.INVALID_OPCODE}


def test_properties(scene):
    admin = scene.admin_queue()
    wide = {CAPABILITIES, 0x28, 0x30}
    narrow = {0x08, 0x14, 0x1C, 0x20, 0x24, 0x68} | wide | {offset + 4 for offset in wide}
    for size, offset in itertools.product(range(8), [*range(0x80), 0xFFFFFFF8, 0xFFFFFFFC, 0xFFFFFFFF]):
        exists = offset in {0: narrow, 1: wide}.get(size, ())
        status = admin.execute(Command(Admin.FABRICS, PROPERTY_GET, (size, offset))).status
        assert status == (Status.SUCCESS if exists else Status.INVALID_FIELD), (size, offset)
        for value in (0, 0xFFFFFFFF, 0x464001):
            status = admin.execute(Command(Admin.FABRICS, PROPERTY_SET, (size, offset, value, value))).status
            assert status == Status.INVALID_FIELD or (exists and status == Status.SUCCESS), (size, offset, value)


@BOTH_KINDS
def test_the_features_that_work_are_those_advertised(scene, discovery):
    admin = scene.admin_queue(discovery)
    features = advertised(admin, FEATURE_EFFECTS)
    assert KEEP_ALIVE_TIMER in features
    assert VOLATILE_CACHE not in features
    fixed = {HOST_IDENTIFIER: Status.COMMAND_SEQUENCE_ERROR, RESERVATION_PERSISTENCE: Status.FEATURE_NOT_CHANGEABLE}
    for feature in range(256):
        nsid = scene.nsid if feature in (0x05, 0x82, RESERVATION_PERSISTENCE) and not discovery else 0
        gets = [Command(Admin.GET_FEATURES, nsid, (feature | select << 8, 1), read_length=512) for select in range(8)]
        current = admin.execute(gets[0])
        assert current.status == (Status.SUCCESS if feature in features else Status.INVALID_FIELD), feature
        assert set(admin.statuses(*gets[1:])) == {Status.INVALID_FIELD}, "ONCS offers no selection"

        value = {KEEP_ALIVE_TIMER: 600_000, RESERVATION_PERSISTENCE: 1}.get(feature, current.result)
        data = current.data if feature == HOST_BEHAVIOUR else b""
        sets = [Command(Admin.SET_FEATURES, nsid, (feature | save << 31, value), data) for save in (0, 1)]
        plain_status, saving_status = admin.statuses(*sets)
        assert plain_status == (fixed.get(feature, 0) if feature in features else Status.INVALID_FIELD), feature
        assert saving_status == Status.FEATURE_NOT_SAVEABLE or saving_status == plain_status == Status.INVALID_FIELD
        if feature in features:
            assert admin.execute(gets[0]).result == (value if plain_status == 0 else current.result), feature
    if not discovery:
        for nsid in (scene.nsid, scene.bystander.data.nn):
            refusal = admin.execute(Command(Admin.SET_FEATURES, nsid, (NUMBER_OF_QUEUES,)))
            assert refusal.status == Status.FEATURE_NOT_NAMESPACE_SPECIFIC


def test_the_longest_keep_alive_time_outs_stay_long(scene):
    for milliseconds in (4_294_968, 3 * 4_294_968, 536_870_900, 2_748_779_100, 0xFFFFFFFF):
        admin = scene.raw().connect(scene.nqn, keep_alive_ms=milliseconds)
        assert admin.execute(Command(Admin.GET_FEATURES, 0, (KEEP_ALIVE_TIMER,))).result >= milliseconds
        admin.execute(Command(Admin.SET_FEATURES, 0, (KEEP_ALIVE_TIMER, milliseconds))).check()
        assert admin.execute(Command(Admin.GET_FEATURES, 0, (KEEP_ALIVE_TIMER,))).result >= milliseconds


@BOTH_KINDS
def test_the_logs_that_work_are_those_advertised(scene, discovery):
    admin = scene.admin_queue(discovery)
    logs = advertised(admin, SUPPORTED_LOGS)
    assert {page for page in range(256) if admin.execute(get_log(page)).status == Status.SUCCESS} == logs
    assert {admin.execute(get_log(page)).status for page in set(range(256)) - logs} == {Status.INVALID_FIELD}
    for page in logs:
        whole = admin.execute(get_log(page, dwords=MIB // 4, length=MIB)).check().data
        assert not any(whole[MIB // 4 :])
        assert admin.execute(get_log(page, offset=4, dwords=2, length=8)).check().data == whole[4:12]
        bad = [
            get_log(page, offset=2),
            get_log(page, dwords=1025),
            get_log(page, dwords=1 << 32),
            get_log(page, length=0),
            get_log(page, by_index=True),
        ]
        if page != 0x80:  # An empty queue of reservation notices reads as zeros anywhere.
            bad += [get_log(page, offset) for offset in (MIB, 1 << 32, (1 << 64) - 4)]
        assert admin.statuses(*bad) == [Status.INVALID_FIELD] * len(bad), page


def test_identify_structures(scene):
    admin, discovery = scene.admin_queue(), scene.admin_queue(discovery=True)
    highest = scene.bystander.data.nn
    invalid, inactive = [0, highest + 1, ALL_NAMESPACES], [scene.hidden.nsid, highest]

    def known(queue, nsid):
        statuses = {each: queue.execute(identify(0xFFFF << 16 | each, nsid)).status for each in range(256)}
        assert set(statuses.values()) == {Status.SUCCESS, Status.INVALID_FIELD}
        return {each for each, status in statuses.items() if status == Status.SUCCESS}

    assert known(admin, scene.nsid) == {0, 1, 2, 3, 5, 6, 7, 8, 0x1C}
    assert known(discovery, 0) == {1}
    for structure, nsid in itertools.product((0, 3, 5, 8), invalid):
        assert admin.execute(identify(structure, nsid)).status == Status.INVALID_NAMESPACE
    for structure, nsid in itertools.product((0, 5, 8), inactive):
        assert admin.execute(identify(structure, nsid)).check().data == bytes(4096)
    for structure, command_set in itertools.product((5, 6, 7), (1, 2, 0xFF)):
        assert admin.execute(identify(structure, scene.nsid, command_set)).status == Status.INVALID_FIELD
    assert admin.execute(identify(2)).data == struct.pack("<I4092x", scene.nsid)
    for length in (0, 4, 4092):
        assert admin.execute(Command(Admin.IDENTIFY, 0, (1,), read_length=length)).status == Status.INVALID_FIELD


def test_both_descriptions_of_a_namespace_agree(scene):
    scene.lab.rbd("create", "--size=1M", "golden")
    golden = scene.lab.export(image="golden", nqn=scene.nqn, read_only=True)
    host = scene.host()
    for nsid, read_only in (scene.nsid, 0), (golden.nsid, 1):
        specific, independent = host.identify_namespace(nsid), host.identify(8, nsid)
        assert specific.nsattr == independent[8] == read_only
        assert specific.rescap == independent[2] == 0xFF, "every type of reservation, and PTPL"
        assert (specific.nmic, specific.anagrpid) == (independent[1], number(independent, 4, 4))
    scene.gateway.api.namespace_delete(subsystem_nqn=scene.nqn, nsid=golden.nsid)


def test_advertised_limits_are_reached_and_enforced(scene):
    host, nsid = scene.host(), scene.nsid
    namespace, limits = host.identify_namespace(nsid), host.identify(6)

    def statuses(*commands):
        return [host.execute(command).status for command in commands]

    blocks = (4096 << host.data.mdts) // 512
    assert statuses(host.read_command(nsid, 0, blocks), host.write_command(nsid, 0, b"x" * 512 * blocks)) == [0, 0]
    too_long = host.read_command(nsid, 0, blocks + 1), host.write_command(nsid, 0, bytes(512 * (blocks + 1)))
    assert statuses(*too_long) == [Status.INVALID_FIELD] * 2

    assert (host.data.fuses, host.data.acwu, namespace.nacwu) == (1, 0, 0)
    assert host.compare_and_write(nsid, 0, b"x" * 512, b"y" * 512) == (0, 0)
    refusal = Status.ATOMIC_WRITE_UNIT_EXCEEDED, Status.ABORTED_FAILED_FUSED
    assert host.compare_and_write(nsid, 1, b"x" * 1024, b"y" * 1024) == refusal
    assert (host.data.awun, host.data.awupf, namespace.nawun, namespace.nawupf) == (0, 0, 0, 0), "one block"

    longest_range, longest_copy, more_ranges = struct.unpack_from("<HIB", namespace.raw, 74)
    assert (longest_range, longest_copy * 512, more_ranges) == (0xFFFF, 128 * MIB, 255)
    assert statuses(copy(nsid, (0, 1), (1, 255)), copy(nsid, (0, longest_range + 1))) == [0, Status.SIZE_LIMIT_EXCEEDED]
    assert host.read(nsid, 4096, 257) == b"y" * 512 + b"x" * 512 * 255 + bytes(512)

    # With ONCS's bit set, the number of ranges is a recommendation. Nothing else has a limit.
    assert (limits[1], number(limits, 4, 12)) == (0, 0)
    host.deallocate(nsid, *((2 * each, 1) for each in range(256)))
    assert host.read(nsid, 0, 512) == (bytes(512) + b"x" * 512) * 256
    host.write_zeroes(nsid, 0, namespace.nsze)
    assert scene.lab.image_bytes(scene.export.image) == bytes(scene.size)
    assert statuses(Command(Io.FLUSH, ALL_NAMESPACES)) == [Status.INVALID_NAMESPACE]
    assert host.data.vwc == 0b100, "no cache, and no Flush of all namespaces"


def test_event_requests_have_a_limit_and_can_be_aborted(scene):
    admin, limit = scene.admin_queue(), scene.bystander.data.aerl + 1
    admin.send(*(admin.capsule(Command(Admin.ASYNC_EVENT), 100 + each) for each in range(limit)))
    assert admin.execute(Command(Admin.ASYNC_EVENT)).status == Status.EVENT_LIMIT_EXCEEDED
    admin.send(admin.capsule(Command(Admin.ABORT, 0, (100 << 16,))))
    completions = dict(admin.completion() for _ in range(2))
    assert (completions[100].status, completions[0].result) == (Status.ABORTED_BY_REQUEST, 0)


def test_only_a_compare_and_a_write_of_the_same_blocks_fuse(scene):
    io, nsid, block = scene.io_queue(), scene.nsid, b"x" * 512
    compare, write = Command(Io.COMPARE, nsid, (), bytes(512), fuse=1), Command(Io.WRITE, nsid, (), block, fuse=2)
    unrelated = [
        *((compare, Command(Io.WRITE, other, (), block, fuse=2)) for other in (0, scene.hidden.nsid, ALL_NAMESPACES)),
        (compare, Command(Io.CANCEL, ALL_NAMESPACES, fuse=2)),
        (compare, Command(Admin.FABRICS, nsid, fuse=2)),
        (Command(Io.WRITE, nsid, (), block, fuse=1), write),
    ]
    for pair in unrelated:
        assert io.statuses(*pair) == [Status.ABORTED_MISSING_FUSED] * 2, pair
    assert io.statuses(compare, Command(Io.FLUSH, nsid), write) == [
        Status.ABORTED_MISSING_FUSED,
        0,
        Status.ABORTED_MISSING_FUSED,
    ]
    elsewhere = Command(Io.WRITE, nsid, (1,), block, fuse=2)
    assert io.statuses(compare, elsewhere) == [Status.INVALID_FIELD, Status.ABORTED_FAILED_FUSED]
    for size in (0, 4, 1024):
        misfit = Command(Io.COMPARE, nsid, (), bytes(size), fuse=1)
        assert io.statuses(misfit, write) == [Status.SGL_LENGTH_INVALID, Status.ABORTED_FAILED_FUSED]
    assert scene.lab.image_bytes(scene.export.image) == bytes(scene.size)
    assert io.statuses(compare, write) == [0, 0]
