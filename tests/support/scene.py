"""A namespace to send bad input to, on the sanitized target, beside a host that must notice nothing."""

import contextlib
import os

import pytest

from .credentials import dhchap_key
from .load import reactor_load
from .nvme import DISCOVERY_NQN, HOST_NQN, Controller
from .nvme.raw import RawQueue
from .waiting import wait_for

MIB = 1 << 20
SECRET = b"for the bystander's eyes only..."
BYSTANDER = "nqn.2016-06.io.spdk:bystander"
LOCKED_OUT = "nqn.2016-06.io.spdk:needs-a-key"


class Scene:
    size = 4 * MIB

    def __init__(self, lab):
        self.lab, self.gateway, self.connections = lab, lab.gateway, contextlib.ExitStack()
        self.nqn = lab.subsystem(host=HOST_NQN)
        self.gateway.api.add_host(subsystem_nqn=self.nqn, host_nqn=BYSTANDER)
        self.gateway.api.add_host(subsystem_nqn=self.nqn, host_nqn=LOCKED_OUT, dhchap_key=dhchap_key())
        self.export = lab.export(self.size, nqn=self.nqn)
        self.nsid = self.export.nsid
        self.hidden = lab.export(MIB, nqn=self.nqn, no_auto_visible=True)
        self.gateway.api.namespace_add_host(subsystem_nqn=self.nqn, nsid=self.hidden.nsid, host_nqn=BYSTANDER)
        self._pid = self.gateway.target_pid
        self.bystander = lab.connect(self.export, host_nqn=BYSTANDER, io_queues=4)
        # Every reactor opens what it needs for Ceph, and has the secret in its buffers of both sizes.
        for queue_id in range(1, 5):
            for nsid, data in (self.nsid, bytes(4096)), (self.hidden.nsid, SECRET * (MIB // len(SECRET))):
                self.bystander.execute(self.bystander.write_command(nsid, 0, data), queue_id).check()
            for blocks in (8, 2048):
                self.bystander.execute(self.bystander.read_command(self.hidden.nsid, 0, blocks), queue_id).check()
        self._wait_until_alone()
        self._descriptors = self._count_descriptors()

    def _count_descriptors(self):
        return len(os.listdir(f"/proc/{self._pid}/fd"))

    def _wait_until_alone(self):
        def queues():
            groups = self.gateway.spdk("nvmf_get_stats")["poll_groups"]
            return sum(group["current_admin_qpairs"] + group["current_io_qpairs"] for group in groups)

        wait_for(lambda: queues() == len(self.bystander.queues), "all other queues to go", 30)
        wait_for(lambda: len(self.gateway.spdk("nvmf_subsystem_get_controllers", nqn=self.nqn)) == 1, timeout_s=30)

    def host(self, **options) -> Controller:
        return self.connections.enter_context(Controller(self.gateway.addr, self.nqn, **options))

    def raw(self, port=4420, **options) -> RawQueue:
        return self.connections.enter_context(RawQueue(self.gateway.addr, port, **options))

    def admin_queue(self, discovery=False, **options) -> RawQueue:
        return self.raw(8009, **options).connect(DISCOVERY_NQN) if discovery else self.raw(**options).connect(self.nqn)

    def io_queue(self, **options) -> RawQueue:
        return self.raw(**options).connect(self.nqn, cntlid=self.admin_queue().cntlid, queue_id=1, entries=128)

    def assert_idle(self):
        wait_for(lambda: reactor_load(self.gateway, 0.2) < 0.05, "the reactors to rest", 5)

    def assert_unharmed(self):
        assert self.gateway.target_pid == self._pid, self.gateway.logs()[-6000:]
        self.assert_idle()
        self.connections.close()
        self._wait_until_alone()
        wait_for(lambda: self._count_descriptors() <= self._descriptors, "descriptors to be given back", 10)
        assert self.bystander.read(self.hidden.nsid, 0, 2048) == SECRET * (MIB // len(SECRET))
        # This pauses the subsystem, which hangs if the target has lost count of any command.
        self.gateway.api.namespace_delete(subsystem_nqn=self.nqn, nsid=self.nsid, timeout=20)
        assert self.bystander.namespaces() == [self.hidden.nsid]
        assert self.gateway.target_pid == self._pid, self.gateway.logs()[-6000:]


@pytest.fixture(scope="module")
def sanitized_lab(session_lab):
    """One gateway for the whole module. A finding of ASan or UBSan ends its target."""
    session_lab.reset(gateways=0)
    session_lab.add_gateway(image="gateway-sanitized")
    return session_lab


@pytest.fixture
def scene(sanitized_lab):
    with sanitized_lab.cleanups:
        scene = Scene(sanitized_lab)
        with scene.connections:
            yield scene
            scene.assert_unharmed()
