"""What the SmartNIC agent reads from the network, from key files and from volumes."""

import asyncio
import contextlib
import errno
import random
import struct

import pytest

from control.model.errors import GatewayError
from control.nic import discovery, label
from control.nic.records import Path
from control.nic.store import Store

NQN = "nqn.2016-06.io.spdk:one"


def record(transport=3, address=b"192.0.2.7", port=b"4420", kind=2, security=0):
    fields = transport, 1, kind, port.ljust(32), NQN.encode(), address.ljust(256), security
    return struct.pack("<BBB29x32s192x256s256sB255x", *fields)


def test_discovery_entries_that_cannot_be_used_are_skipped():
    good = record() + record(1, b"2001:DB8::0:1", security=1) + record(address=b"0.0.0.0", security=2)
    bad = record(2) + record(kind=3) + record(address=b"gw.example") + record(port=b"70000") + record()[:1000]
    assert discovery.parse_entries(good + bad, "192.0.2.9") == {
        (NQN, "tcp", Path("192.0.2.7", 4420), False),
        (NQN, "rdma", Path("2001:db8::1", 4420), False),
        (NQN, "tcp", Path("192.0.2.9", 4420), True),
    }


def test_a_discovery_service_that_talks_nonsense_is_just_unreachable():
    dice = random.Random(1)

    def pdu(kind, length):
        body = dice.choice((bytes, dice.randbytes))(max(length - 8, 0))
        return struct.pack("<BBBBI", kind, dice.randrange(256), 24, dice.randrange(256), length) + body

    async def babble(reader, writer):
        lengths = (0, 23, 24, 24, 24, 1048, 1 << 17)
        writer.write(pdu(1, 128) + b"".join(pdu(dice.choice((3, 5, 5, 7)), dice.choice(lengths)) for _ in range(8)))
        writer.write_eof()
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await reader.read()

    async def ask_repeatedly():
        async with await asyncio.start_server(babble, "127.0.0.1") as server:
            for _ in range(100):
                with pytest.raises(GatewayError) as failure:
                    await discovery.read_once(Path(*server.sockets[0].getsockname()), NQN)
                assert failure.value.code == errno.EHOSTUNREACH

    asyncio.run(ask_repeatedly())


def test_no_damage_to_a_label_lets_a_wrong_key_or_block_size_in():
    dice = random.Random(2)
    key, other = dice.randbytes(64), dice.randbytes(64)
    intact = label.make(key, 512).ljust(512, b"\0")
    label.verify(intact, key, 512)
    for _ in range(2000):
        block = bytearray(intact)
        for _ in range(dice.randrange(3)):
            block[dice.randrange(200)] = dice.randrange(256)
        for wrong in ((other, 512), (key, 4096)):
            with pytest.raises(GatewayError):
                label.verify(bytes(block), *wrong)


def test_a_damaged_state_file_is_reported_and_kept(tmp_path):
    (tmp_path / "volumes.json").write_text('{"format": 1, "host')
    with pytest.raises(GatewayError, match="Cannot load"):
        Store(tmp_path)
    assert (tmp_path / "volumes.json").read_text() == '{"format": 1, "host'


def test_one_state_folder_has_one_agent(tmp_path):
    Store(tmp_path)
    with pytest.raises(GatewayError, match="Another agent"):
        Store(tmp_path)
