"""Connections that go nowhere cost nothing, and give back what they took."""

import concurrent.futures
import contextlib
import socket
import struct

import pytest
from support.nvme import Admin, Command, Io, NvmeError, Status
from support.nvme.controller import CONFIGURATION, CONTROLLER_STATUS, PROPERTY_GET, PROPERTY_SET
from support.nvme.queue_pair import connection_request
from support.scene import MIB

DISABLE = Command(Admin.FABRICS, PROPERTY_SET, (0, CONFIGURATION, 0x460000))


def stall_a_write(scene, io):
    """Call it with the OSDs paused. The flush of another namespace is refused at once, behind the write."""
    io.send(io.capsule(Command(Io.WRITE, scene.nsid, (), b"w" * 512), 1))
    assert io.execute(Command(Io.FLUSH, 0)).status == Status.INVALID_NAMESPACE


def test_an_oversized_write_leaves_nothing_behind(scene):
    oversized = Command(Io.WRITE, scene.nsid, (0, 0, 4095), bytes(2 * MIB))
    assert scene.io_queue().execute(oversized).status == Status.INVALID_FIELD
    gone = scene.io_queue()
    gone.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    gone.send(gone.capsule(oversized))
    gone.close()


def test_a_terminated_connection_that_keeps_sending_does_not_spin(scene):
    queue = scene.io_queue()
    with contextlib.suppress(ConnectionError):
        queue.send(b"\xff" * 4096)
    scene.assert_idle()


def test_a_host_that_overruns_its_queue_and_does_not_read_is_disconnected(scene):
    io = scene.io_queue()
    read = Command(Io.READ, scene.nsid, (0, 0, 255), read_length=128 << 10)
    with pytest.raises(ConnectionError):
        for identifier in range(2000):
            io.send(io.capsule(read, identifier))
            scene.bystander.read(scene.nsid, 0, 1)


def test_connections_that_end_behind_a_stalled_osd_do_not_spin(scene):
    closed, garbled = scene.io_queue(), scene.io_queue()
    admin = scene.admin_queue()
    reset = scene.raw().connect(scene.nqn, cntlid=admin.cntlid, queue_id=1)
    with scene.lab.osds_paused():
        for io in (closed, garbled, reset):
            stall_a_write(scene, io)
        closed.close()
        garbled.send(b"\xff" * 4096)
        admin.execute(DISABLE).check()
        scene.assert_idle()
        reset.send(reset.capsule(Command(Io.FLUSH, scene.nsid)) * 2)
        scene.assert_idle()


@pytest.mark.long
def test_a_slow_reset_fails_no_other_hosts_command(scene, wait_for):
    admin = scene.admin_queue()
    io = scene.raw().connect(scene.nqn, cntlid=admin.cntlid, queue_id=1)
    status = Command(Admin.FABRICS, PROPERTY_GET, (0, CONTROLLER_STATUS))
    with scene.lab.osds_paused():
        stall_a_write(scene, io)
        admin.execute(DISABLE).check()
        wait_for(lambda: not admin.execute(status).result & 1, "the reset to give up")
        write = scene.bystander.submit(scene.bystander.write_command(scene.nsid, 8, bytes(512)))
        concurrent.futures.wait([write], 1)
    assert write.result(60).status == Status.SUCCESS


@pytest.mark.long
def test_a_connection_that_never_connects_is_closed(scene):
    mute, halting, negotiated, refused = (scene.raw(negotiate=each) for each in (False, False, True, True))
    halting.send(connection_request(0)[:40])
    with pytest.raises(NvmeError):
        refused.connect("nqn.2016-06.io.spdk:absent")
    connected = scene.admin_queue()
    for queue in (mute, halting, negotiated, refused):
        queue.socket.settimeout(60)
        assert queue.read_until_closed() == []
    connected.execute(Command(Admin.KEEP_ALIVE)).check()


@pytest.mark.long
def test_half_a_fused_pair_gives_its_buffers_back(scene):
    pool = scene.gateway.spdk("framework_get_config", name="iobuf")[0]["params"]
    first_half = Command(Io.COMPARE, scene.nsid, (0, 0, 2047), bytes(MIB), fuse=1)
    for _ in range(pool["large_pool_count"] * pool["large_bufsize"] // MIB + 1):
        with scene.connections:
            io = scene.io_queue()
            io.send(io.capsule(first_half))
            io.send(io.data_for(io.receive(), first_half.data))
            io.socket.shutdown(socket.SHUT_WR)
            assert io.read_until_closed() == []
