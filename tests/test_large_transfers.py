"""Large transfers: answers whose buffers the kernel keeps until the packets have left, and writes that come slowly."""

import contextlib
import os

import pytest
from support.load import reactor_load
from support.nvme import Command, Io
from support.nvme.raw import RawQueue

KIB = 1 << 10
LARGE = 512 * KIB


def read(export, length):
    return Command(Io.READ, export.nsid, (0, 0, length // 512 - 1), read_length=length)


@contextlib.contextmanager
def io_queue(lab, export):
    with RawQueue(lab.gateway.addr) as admin, RawQueue(lab.gateway.addr) as queue:
        admin.connect(export.nqn)
        yield queue.connect(export.nqn, cntlid=admin.cntlid, queue_id=1)


@contextlib.contextmanager
def slow_link(gateway):
    """Packets to hosts wait inside the gateway, where the lab's links have not yet copied them."""
    narrow = "tbf", "rate", "4mbit", "burst", "96k", "limit", "8m"
    gateway.on_node("tc", "qdisc", "add", "dev", "hosts0", "root", *narrow)
    try:
        yield
    finally:
        gateway.on_node("tc", "qdisc", "del", "dev", "hosts0", "root")


@pytest.mark.lab(gateways=0)
@pytest.mark.parametrize("slow", [False, pytest.param(True, marks=pytest.mark.long)], ids=["unread", "slow-link"])
def test_a_host_whose_connection_is_ended_never_gets_anothers_data(lab, slow):
    gateway = lab.add_gateway(cpus="0")
    own, secret = lab.export(), lab.export()
    lab.connect(own).write(own.nsid, 0, b"a" * LARGE)
    lab.connect(secret).write(secret.nsid, 0, b"b" * LARGE)
    link = slow_link(gateway) if slow else contextlib.nullcontext()
    with io_queue(lab, own) as victim, io_queue(lab, secret) as other, link:
        victim.send(victim.capsule(read(own, LARGE)))
        received = victim.socket.recv(4 * KIB)
        victim.send(b"\xff" * 128)
        # After these round trips, the ended queue's buffers are the next to be used, if they are free.
        for _ in range(2):
            other.execute(read(secret, 512)).check()
        other.send(*(other.capsule(read(secret, LARGE), identifier) for identifier in range(2)))
        assert other.completion()[1].data == b"b" * LARGE
        with contextlib.suppress(ConnectionError):
            while more := victim.socket.recv(LARGE):
                received += more
        assert b"a" * 64 in received
        assert b"b" * 64 not in received


@pytest.mark.long
def test_a_full_queue_waits_at_rest_for_the_buffers_of_answers_that_have_arrived(lab):
    export = lab.export()
    lab.connect(export).write(export.nsid, 0, b"a" * LARGE)
    with io_queue(lab, export) as queue:
        # The answers come together, so the end of the first send is still in the gateway when the host reads its start.
        with lab.osds_paused():
            queue.send(*(queue.capsule(read(export, 64 * KIB), identifier) for identifier in range(128)))
        identifier, _ = queue.completion()
        queue.send(queue.capsule(read(export, 64 * KIB), identifier))
        assert reactor_load(lab.gateway) < 0.1
        assert all(queue.completion()[1].data == b"a" * 64 * KIB for _ in range(128))


def test_a_large_write_ends_however_its_data_trickles_in(lab, wait_for):
    """The gateway sleeps until much of the data is there, but never for more than is still to come."""
    export = lab.export()
    with io_queue(lab, export) as queue:
        for last_bytes in (1, 32 * KIB - 1, 32 * KIB, 100 * KIB, 300 * KIB):
            data = os.urandom(LARGE)
            queue.send(queue.capsule(Command(Io.WRITE, export.nsid, (0, 0, LARGE // 512 - 1), data)))
            pdu = queue.data_for(queue.receive(), data)
            for part in (pdu[:KIB], pdu[KIB:-last_bytes], pdu[-last_bytes:]):
                wait_for(lambda: reactor_load(lab.gateway, 0.02) < 0.05, "the gateway to rest")
                queue.send(part)
            queue.completion()[1].check()
            assert queue.execute(read(export, LARGE)).data == data
