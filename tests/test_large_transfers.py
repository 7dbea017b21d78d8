"""Large transfers: answers whose buffers the kernel keeps until the packets have left, and writes that come slowly."""

import contextlib
import os
import random

import pytest
from support.credentials import tls_key
from support.load import reactor_load
from support.nvme import HOST_NQN, Command, Controller, Io
from support.nvme.raw import RawQueue
from support.tls import start_tunnel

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


@pytest.mark.parametrize("digests", [False, True])
def test_transfers_of_any_size_cross_tls_whole(lab, digests):
    """The host is slower than the target, so sends stop half-way through records."""
    gateway, key, choices = lab.gateway, tls_key(), random.Random(0)
    export = lab.export(nqn=lab.subsystem(gateways=[gateway], host=None), wait=False)
    gateway.api.create_listener(nqn=export.nqn, host_name=gateway.host, traddr=gateway.addr, secure=True)
    gateway.api.add_host(subsystem_nqn=export.nqn, host_nqn=HOST_NQN, psk=key)
    lab.owner(export)
    extents, block = {}, 0
    for blocks in choices.choices([1, 7, 8, 31, 32, 33, 100, 257, 1024, 2048], k=64):
        extents[block] = choices.randbytes(512 * blocks)
        block += blocks
    port = start_tunnel(lab, 4421, key, export.nqn)
    with Controller("127.0.0.1", export.nqn, port, digests=digests) as host:
        for write in [host.submit(host.write_command(export.nsid, *each)) for each in extents.items()]:
            write.result(30).check()
        for _ in range(3):
            reads = [host.submit(host.read_command(export.nsid, at, len(data) // 512)) for at, data in extents.items()]
            assert all(read.result(30).check().data == data for read, data in zip(reads, extents.values(), strict=True))
