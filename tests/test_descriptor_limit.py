"""A target that is out of descriptors refuses work, keeps the hosts that it has, and recovers."""

import contextlib
import os
import resource

import pytest
from support.load import reactor_load
from support.nvme import Admin, Command, Io, Status
from support.nvme.controller import CONFIGURATION, CONTROLLER_STATUS, PROPERTY_GET, PROPERTY_SET, connect_command
from support.nvme.raw import RawQueue
from support.waiting import wait_for

pytestmark = pytest.mark.long


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def set_limit(pid, limit):
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, resource.prlimit(pid, resource.RLIMIT_NOFILE)[1]))


def test_an_add_with_no_descriptor_left_harms_nothing(lab):
    export = lab.export()
    host, gateway, pid = lab.connect(export), lab.gateway, lab.gateway.target_pid
    host.write(export.nsid, 0, b"a" * 512)
    gateway.disturbed = True
    set_limit(pid, 3)
    image = {"rbd_pool_name": "rbd", "rbd_image_name": "more", "create_image": True, "size": 1 << 20}
    add = {"subsystem_nqn": export.nqn, "nsid": 9, "block_size": 512, **image}
    refused = gateway.raw.namespace_add(**add).status  # Ceph may need a new connection for it.
    assert host.read(export.nsid, 0, 1) == b"a" * 512
    wait_for(lambda: reactor_load(gateway, 0.2) < 0.1, "the reactors to rest", 10)
    set_limit(pid, 1024)
    if refused:
        gateway.api.namespace_add(**add)
    wait_for(lambda: 9 in host.namespaces() and not host.execute(host.write_command(9, 0, bytes(512))).status)
    assert (gateway.target_pid, host.connected) == (pid, True)


def test_a_reset_with_no_descriptor_left_does_not_spin(lab):
    export, gateway = lab.export(), lab.gateway
    gateway.disturbed = True
    with RawQueue(gateway.addr) as admin, RawQueue(gateway.addr) as io:
        io.connect(export.nqn, cntlid=admin.connect(export.nqn).cntlid, queue_id=1)
        write = Command(Io.WRITE, export.nsid, (), bytes(512))
        io.execute(write).check()
        with lab.osds_paused():
            io.send(io.capsule(write, 1))
            assert io.execute(Command(Io.FLUSH, 0)).status == Status.INVALID_NAMESPACE
            set_limit(gateway.target_pid, 3)
            admin.execute(Command(Admin.FABRICS, PROPERTY_SET, (0, CONFIGURATION, 0x460000))).check()
            status = Command(Admin.FABRICS, PROPERTY_GET, (0, CONTROLLER_STATUS))
            wait_for(lambda: not admin.execute(status).result & 1, "the reset to end", 5)
            set_limit(gateway.target_pid, 1024)
    wait_for(lambda: not gateway.spdk("gateway_get_queue_memory")["reserved_bytes"], "the controller to go", 10)
    wait_for(lambda: reactor_load(gateway, 0.2) < 0.1, "the reactors to rest", 10)


def test_controllers_timers_leave_the_reserve_alone(lab):
    """Each keep-alive timer takes a descriptor too, after its socket has been let in."""
    nqn, gateway, pid = lab.export().nqn, lab.gateway, lab.gateway.target_pid
    gateway.disturbed = True
    limit = 4 * descriptors(pid)
    set_limit(pid, limit)
    sockets = []
    with contextlib.suppress(ConnectionError):
        for _ in range(limit):
            sockets.append(lab.cleanups.enter_context(RawQueue(gateway.addr)))
    for socket in sockets[:5]:
        socket.close()
    wait_for(lambda: descriptors(pid) <= limit - limit // 8 - 5)
    statuses = {socket.execute(connect_command(nqn, keep_alive_ms=60_000)).status for socket in sockets[5:]}
    assert statuses == {Status.SUCCESS, Status.CONNECT_BUSY}
    assert descriptors(pid) <= limit - limit // 8 + 2
