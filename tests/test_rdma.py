"""RDMA over soft-RoCE. Only the guest's kernel has it, so whatever speaks it runs there."""

import errno
import random
import shlex
import shutil
from pathlib import Path

import pytest
from support import vhost
from support.card import Card
from support.guest_daemons import SMALL_MEMORY, START_TIMEOUT_S, add_soft_roce, start_agent, start_gateway
from support.management import served
from support.nvme import discover
from support.waiting import wait_for

RDMA, TCP = 1, 3
LISTENING = 'transports = tcp rdma\ntransport_rdma_options = {"max_queue_depth": 32, "max_srq_depth": 256}\n'
MESSENGER = [
    "ms_type = async+rdma",
    "ms_async_rdma_device_name = rxe0",
    "ms_async_rdma_gid_idx = 1",
    # Every client pins its buffers, 1.1 GiB by default.
    "ms_async_rdma_receive_queue_len = 64",
    "ms_async_rdma_send_buffers = 64",
    # Or else each one spins, on the guest's only CPU.
    "ms_async_rdma_polling_us = 0",
]
HOST = """
import os, sys, time
from support import vhost
disks, data = [vhost.VirtioDisk(f"/run/nvmeof-nic/disks/{name}") for name in sys.argv[1:]], open("data", "rb").read()
for disk in disks:
    disk.write(0, data, cuts=[100])
print("written", flush=True)
while not os.path.exists("go-on"):
    time.sleep(0.2)
assert all(disk.read(0, len(data), cuts=[100]) == data for disk in disks)
print("verified")
"""


def test_without_a_device_an_rdma_listener_is_refused_and_not_stored(lab):
    gateway, nqn = lab.gateway, lab.subsystem()
    add = ("listener", "add", "-n", nqn, "--host-name", gateway.host, "--traddr", gateway.addr, "--rdma")
    refusal = gateway.cli(*add, check=False)
    assert refusal.returncode == errno.ENODEV
    assert "no RDMA device" in refusal.stderr
    assert [each.trtype for each in gateway.api.list_listeners(subsystem=nqn).listeners] == ["TCP"]


@pytest.fixture
def rdma_export(lab, guest, ceph_in_guest):
    """A gateway in the guest, and an export that it serves over RDMA. The lab's gateway stands by over TCP."""
    add_soft_roce(guest)
    gateway = start_gateway(lab, guest, SMALL_MEMORY + LISTENING)
    export = lab.export(anagrpid=2, wait=False)
    gateway.call("listener", "add", "-n", export.nqn, "--host-name", "guest", "--traddr", guest.addr, "--rdma")
    paths = {(lab.gateway.addr, TCP), (guest.addr, RDMA)}
    wait_for(lambda: {(each.traddr, each.trtype) for each in discover(lab.gateway.addr)} == paths)
    wait_for(lambda: [each.namespaces_served for each in lab.gateway.api.get_status().gateways] == [0, 1])
    return gateway, export


def connection_types(gateway, export):
    listed = gateway.call("connection", "list", "--local", "-n", export.nqn)["connections"]
    return [each["trtype"] for each in listed]


@pytest.mark.long
def test_verified_io_over_soft_roce_with_discovery_and_failover_to_tcp(lab, guest, rdma_export):
    (gateway, export), peer = rdma_export, lab.gateway
    guest.run(f"nvme connect -t rdma -a {guest.addr} -s 4420 -n {export.nqn} --keep-alive-tmo 30 --queue-size 32")
    guest.connect(peer, export.nqn, "--keep-alive-tmo", 30)
    device = guest.device(export.uuid)
    assert guest.run("cat /sys/class/nvme/nvme*/transport | sort").stdout.split() == ["rdma", "tcp"]
    assert connection_types(gateway, export) == ["RDMA"]

    fio = f"fio --name=check --filename={device} --size=4M --rw=randwrite --bsrange=4k-256k --direct=1 --verify=crc32c"
    guest.run(fio)
    (counters,) = gateway.call("namespace", "get_io_stats", "--local", "-n", export.nqn)["namespaces"]
    assert int(counters["bytes_written"]) > 0
    gateway.kill()
    guest.run(f"{fio} --verify_only && {fio}")
    assert peer.api.namespace_get_io_stats(subsystem_nqn=export.nqn, nsid=export.nsid).bytes_written > 0


@pytest.mark.long
def test_the_agent_reads_and_writes_over_soft_roce(lab, guest, rdma_export):
    gateway, export = rdma_export
    card = Card(lab).start()
    agent = start_agent(lab, guest, card)
    card.power_off()
    encrypted = lab.export(nqn=export.nqn, anagrpid=2, wait=False)
    guest.run("umask 077; mkdir -p /etc/nvmeof-nic/keys; openssl rand -hex 64 >/etc/nvmeof-nic/keys/key")
    source = ("--transport", "rdma", "--discovery-address", lab.gateway.addr, "--subsystem", export.nqn)
    volumes = {"plain": (export.nsid,), "secret": (encrypted.nsid, "--key-file", "key", "--init-encryption")}
    for name, options in volumes.items():
        agent.call("nic", "attach", "--name", name, "--front-end", "vhost-user", *source, "--nsid", *options)
    assert connection_types(gateway, export) == ["RDMA"]
    data = random.Random(0).randbytes(256 << 10)
    (lab.shared / "data").write_bytes(data)
    shutil.copytree(Path(vhost.__file__).parent, lab.shared / "support")
    (lab.shared / "host.py").write_text(HOST)
    guest.run(f"cd {lab.shared}; python3 -B host.py {' '.join(volumes)} >host.log 2>&1 &")
    wait_for(lambda: "written" in (lab.shared / "host.log").read_text(), "the host's writes", 120)
    assert lab.image_bytes(export.image)[: len(data)] == data
    assert data[:64] not in lab.image_bytes(encrypted.image)

    # The path has to connect anew while the host's memory is mapped.
    listener = ("-n", export.nqn, "--host-name", "guest", "--traddr", guest.addr, "--rdma")
    gateway.call("listener", "del", *listener, "--trsvcid", 4420, "--force")
    wait_for(lambda: not connection_types(gateway, export))
    (lab.shared / "go-on").touch()
    gateway.call("listener", "add", *listener)
    wait_for(lambda: "verified" in (lab.shared / "host.log").read_text(), "the host's reads", 120)
    for name in volumes:
        agent.call("nic", "detach", "--name", name)
    wait_for(lambda: not connection_types(gateway, export))


@pytest.mark.long
def test_a_gateway_reaches_ceph_through_its_rdma_messenger(lab, guest):
    lab.cleanups.callback(guest.power_off)
    add_soft_roce(guest)
    script = shutil.copy(Path(__file__).parent / "data/other-ceph", lab.shared)
    guest.run(
        f"ulimit -l unlimited; {script} /tmp/ceph {guest.addr} {shlex.join(MESSENGER)} >/lab/log/other.out 2>&1 &"
    )
    wait_for(lambda: guest.run("test -e /tmp/ceph/ready"), "Ceph", START_TIMEOUT_S, RuntimeError, interval_s=5)
    gateway, nqn = start_gateway(lab, guest, SMALL_MEMORY, "/tmp/ceph/ceph.conf"), "nqn.2016-06.io.spdk:one"
    gateway.call("subsystem", "add", "-n", nqn)
    gateway.call("host", "add", "-n", nqn, "--host-nqn", "*")
    gateway.call("listener", "add", "-n", nqn, "--host-name", "guest", "--traddr", guest.addr)
    gateway.call("namespace", "add", "-n", nqn, "-p", "rbd", "-i", "image", "--rbd-create-image", "--size", "4M")
    data = random.Random(0).randbytes(256 << 10)
    host = served(lab, guest.addr, nqn)
    host.write(1, 0, data)
    assert host.read(1, 0, len(data) // 512) == data
    guest.run(f"ulimit -l unlimited; rbd -c /tmp/ceph/ceph.conf export image {lab.shared}/exported")
    assert (lab.shared / "exported").read_bytes()[: len(data)] == data
    (path,) = gateway.call("namespace", "list_data_paths")["namespaces"]
    assert "ms_type" in path["reason"]
    owners = "for pid in $(rdma resource show qp | grep -oP 'pid \\K\\d+'); do readlink /proc/$pid/exe; done"
    assert "nvmf_tgt" in guest.run(owners).stdout
