"""NVMe/RDMA over soft-RoCE. Only the guest's kernel has it, so the RDMA gateway runs there, beside its host."""

import errno
import json
import shutil

import pytest
from support.commands import run
from support.nvme import discover
from support.waiting import wait_for

RDMA, TCP = 1, 3
RDMA_GATEWAY = """
[gateway]
name = guest
addr = {addr}
[discovery]
addr = {addr}
[spdk]
tgt_path = /lab/shared/nvmf_tgt
timeout = 300
transports = tcp rdma
mem_size = 768
iobuf_options = {{"small_pool_count": 4096, "large_pool_count": 1024}}
transport_rdma_options = {{"max_queue_depth": 32, "max_srq_depth": 256}}
"""


def test_without_a_device_an_rdma_listener_is_refused_and_not_stored(lab):
    gateway, nqn = lab.gateway, lab.subsystem()
    add = ("listener", "add", "-n", nqn, "--host-name", gateway.host, "--traddr", gateway.addr, "--rdma")
    refusal = gateway.cli(*add, check=False)
    assert refusal.returncode == errno.ENODEV
    assert "no RDMA device" in refusal.stderr
    assert [each.trtype for each in gateway.api.list_listeners(subsystem=nqn).listeners] == ["TCP"]


@pytest.fixture
def rdma_guest(lab, guest, ceph_in_guest):
    """Gives the guest a soft-RoCE device and a gateway of the group."""
    shutil.copy(f"/proc/{lab.gateway.target_pid}/root/usr/local/bin/nvmf_tgt", lab.shared)
    (lab.shared / "gateway.conf").write_text(RDMA_GATEWAY.format(addr=guest.addr))
    guest.run("""
        modprobe -a rdma_rxe rdma_ucm nvme_rdma && rdma link add rxe0 type rxe netdev eth0
        ulimit -l unlimited
        cd /tmp
        setsid python3 -m control -c /lab/shared/gateway.conf >/lab/shared/gateway.log 2>&1 &
        echo $! >/tmp/gateway.pid
    """)
    yield guest
    print((lab.shared / "gateway.log").read_text())
    lab.disturb_cluster()


@pytest.mark.long
def test_verified_io_over_soft_roce_with_discovery_and_failover_to_tcp(lab, rdma_guest):
    guest, peer = rdma_guest, lab.gateway

    def cli(*arguments, **options):
        return run("nvmeof-cli", "--server-address", guest.addr, "--format", "json", *arguments, **options)

    wait_for(lambda: 'over": true' in cli("gateway", "info", check=False).stdout, "the RDMA gateway", 600, interval_s=2)
    export = lab.export(anagrpid=2, wait=False)
    cli("listener", "add", "-n", export.nqn, "--host-name", "guest", "--traddr", guest.addr, "--rdma")
    wait_for(
        lambda: {(each.traddr, each.trtype) for each in discover(peer.addr)} == {(peer.addr, TCP), (guest.addr, RDMA)}
    )
    guest.run(f"nvme connect -t rdma -a {guest.addr} -s 4420 -n {export.nqn} --keep-alive-tmo 30 --queue-size 32")
    guest.connect(peer, export.nqn, "--keep-alive-tmo", 30)
    device = guest.device(export.uuid)
    assert guest.run("cat /sys/class/nvme/nvme*/transport | sort").stdout.split() == ["rdma", "tcp"]
    wait_for(lambda: [each.namespaces_served for each in peer.api.get_status().gateways] == [0, 1])
    listed = json.loads(cli("connection", "list", "-n", export.nqn).stdout)["connections"]
    assert [each["trtype"] for each in listed] == ["RDMA"]

    fio = f"fio --name=check --filename={device} --size=4M --rw=randwrite --bsrange=4k-256k --direct=1 --verify=crc32c"
    guest.run(fio)
    counters = json.loads(cli("namespace", "get_io_stats", "-n", export.nqn, "--nsid", export.nsid).stdout)
    assert '"bytes_written": "0"' not in json.dumps(counters)
    guest.run("kill -9 $(cat /tmp/gateway.pid)")
    guest.run(f"{fio} --verify_only && {fio}")
    assert peer.api.namespace_get_io_stats(subsystem_nqn=export.nqn, nsid=export.nsid).bytes_written > 0
