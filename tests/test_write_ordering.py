"""On one gateway, a write from a host's old connection never lands after one from its new connection."""

import concurrent.futures
import contextlib
import socket
import struct
import threading

import pytest
from support.nvme import Command, Controller, Io

OLD, NEW = b"o" * 512, b"n" * 512
SECOND_PORT = 4430


class Relay:
    """A stretch of network between a host and a gateway that can stall, and then deliver what it held."""

    def __init__(self, address):
        self.to_target, self.to_host = threading.Event(), threading.Event()
        self.holding = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = [self._listener]
        self.resume()
        threading.Thread(target=self._accept, args=(address,), daemon=True).start()

    def stall(self):
        self.to_target.clear()
        self.to_host.clear()

    def resume(self):
        self.to_target.set()
        self.to_host.set()

    def close(self):
        self.resume()
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self, address):
        with contextlib.suppress(OSError):
            while True:
                host, target = self._listener.accept()[0], socket.create_connection((address, 4420))
                self._sockets += [host, target]
                for ends in ((host, target, self.to_target), (target, host, self.to_host)):
                    threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source, sink, is_open):
        """The end of the stream is never passed on, which is the harder case for the target."""
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not is_open.is_set():
                    self.holding.set()
                is_open.wait()
                sink.sendall(data)


def export_on_two_listeners(lab):
    export = lab.export()
    gateway = lab.gateway
    gateway.api.create_listener(nqn=export.nqn, host_name=gateway.host, traddr=gateway.addr, trsvcid=SECOND_PORT)
    return export


@pytest.fixture
def export(lab):
    return export_on_two_listeners(lab)


@pytest.fixture
def relay(lab):
    with contextlib.closing(Relay(lab.gateway.addr)) as relay:
        yield relay


def second_path(lab, export, wait_for, **options):
    """Through another listener. Queues go to the reactors in turn, so two of them cover both."""
    host = lab.connect(export, lab.gateway, port=SECOND_PORT, io_queues=2, **options)
    wait_for(lambda: not host.execute(host.read_command(export.nsid, 0, 1)).status)
    return host


def completed_commands(gateway):
    return sum(group["completed_nvme_io"] for group in gateway.spdk("nvmf_get_stats")["poll_groups"])


@pytest.mark.parametrize("connected_before", [False, True])
def test_commands_stuck_behind_an_osd_land_first(lab, export, wait_for, connected_before):
    old, nsid = lab.connect(export, io_queues=2), export.nsid
    old.write(nsid, 0, OLD * 64)
    old.write(nsid, 0, OLD * 64)
    new = second_path(lab, export, wait_for) if connected_before else None
    with lab.osds_paused():
        # A copy reads before it writes, so nothing but the gateway can keep it ahead of a later write.
        old.submit(Command(Io.COPY, nsid, (32, 0, 0), struct.pack("<8xQH14x", 0, 0)))
        for lba in range(32):
            old.submit(old.write_command(nsid, lba, OLD), 1 + lba % 2)
        for queue in (1, 2):
            old.execute(Command(Io.FLUSH, nsid), queue)
        old.close()
        new = new or lab.connect(export, lab.gateway, port=SECOND_PORT, io_queues=2)
        writes = [new.submit(new.write_command(nsid, lba, NEW), 2 - lba % 2) for lba in range(33)]
        for queue in (1, 2):
            new.execute(Command(Io.FLUSH, nsid), queue)
    assert [write.result(60).status for write in writes] == [0] * 33
    wait_for(lambda: len(lab.gateway.spdk("nvmf_subsystem_get_controllers", nqn=export.nqn)) == 1)
    assert lab.image_bytes(export.image)[: 33 * 512] == NEW * 33


@pytest.mark.parametrize("connected_before", [False, True])
def test_a_write_held_up_in_the_network_is_dropped(lab, export, relay, wait_for, connected_before):
    nsid = export.nsid
    new = second_path(lab, export, wait_for) if connected_before else None
    with Controller("127.0.0.1", export.nqn, relay.port) as old:
        old.write(nsid, 0, b"a" * 512)
        relay.stall()
        ghost = old.submit(old.write_command(nsid, 0, OLD))
        assert relay.holding.wait(10)
        assert not concurrent.futures.wait([ghost], 0.3).done  # The host's time-out.
    new = new or second_path(lab, export, wait_for)
    new.write(nsid, 0, NEW)
    before = completed_commands(lab.gateway)
    relay.resume()
    wait_for(lambda: completed_commands(lab.gateway) > before, "the old write to be answered")
    assert new.read(nsid, 0, 1) == NEW


def test_a_write_whose_data_outlasts_a_reconnection_is_refused(lab, export, relay, wait_for):
    nsid = export.nsid
    with Controller("127.0.0.1", export.nqn, relay.port) as old:
        old.block_size(nsid)
        relay.to_host.clear()  # The target's request for the data.
        ghost = old.submit(old.write_command(nsid, 0, OLD * 512))
        assert relay.holding.wait(10)
        new = second_path(lab, export, wait_for)
        new.write(nsid, 0, NEW)
        relay.resume()
        assert ghost.result(30).path_error
        assert new.read(nsid, 0, 1) == NEW
        old.write(nsid, 0, OLD)


def test_two_live_connections_of_one_host_both_keep_working(lab, export, wait_for):
    nsid = export.nsid
    hosts = [lab.connect(export), lab.connect(export), second_path(lab, export, wait_for)]
    for turn in range(60):
        data = bytes([turn]) * 512
        hosts[turn % 3].write(nsid, 0, data)
        assert hosts[(turn + 1) % 3].read(nsid, 0, 1) == data
        if turn % 20 == 10:
            hosts[turn % 3].close()
            hosts[turn % 3] = lab.connect(export)
    assert all(host.connected for host in hosts)


def test_linux_spreads_verified_io_over_two_listeners(lab, export, guest):
    guest.connect(lab.gateway, export.nqn)
    guest.connect(lab.gateway, export.nqn, port=SECOND_PORT)
    device = guest.device(export.uuid)
    controllers = lab.gateway.spdk("nvmf_subsystem_get_controllers", nqn=export.nqn)
    guest.run(f"""
        for policy in /sys/class/nvme-subsystem/*/iopolicy; do echo round-robin >$policy; done
        job="--filename={device} --direct=1 --ioengine=libaio --rw=write --verify=crc32c --verify_state_save=0"
        timeout 20 fio $job --name=slow --size=32k --bs=4k --thinktime=150ms
        fio $job --name=quick --size=4m --bs=8k --iodepth=16
    """)
    assert len(controllers) == 2
    assert lab.gateway.spdk("nvmf_subsystem_get_controllers", nqn=export.nqn) == controllers
