"""Anybody can watch the state object, which is what an upstream gateway does."""

import os
import signal
import subprocess
import sys
import time

import pytest
from support.roster import read_roster

from control.model.roster import machine_of

# Opens an image, prints its address, and writes when it is told to.
BYSTANDER = """
import sys, rados, rbd
with rados.Rados(conffile="/etc/ceph/ceph.conf") as ceph, rbd.Image(ceph.open_ioctx("rbd"), sys.argv[1]) as image:
    print(ceph.get_addrs(), flush=True)
    sys.stdin.read()
    image.write(b"b", 4096)
"""


@pytest.mark.lab(gateways=0)
@pytest.mark.parametrize("registered", [0, pytest.param(2, marks=pytest.mark.long)])
def test_a_watcher_stops_no_io_and_has_nobody_blocklisted(lab, registered):
    for index in range(registered):  # The second one is down.
        lab.ceph("nvme-gw", "create", f"client.nvmeof.gw{index}", lab.pool, "")
    lab.add_gateway()
    export = lab.export()
    host = lab.connect(export)
    blocklist = lab.ceph("osd", "blocklist", "ls")
    notices = []
    with lab.image(export.image), lab.ioctx.watch("nvmeof.state", lambda *_: notices.append(1)):
        # The gateway looks for upstream's once a second, with a notice.
        deadline = time.monotonic() + 30
        while len(notices) < 4:
            assert time.monotonic() < deadline
            host.write(export.nsid, 0, bytes(512))
        assert read_roster(lab).upstream is None
    assert lab.ceph("osd", "blocklist", "ls") == blocklist


@pytest.mark.long
@pytest.mark.lab(gateways=0)
def test_an_upstream_gateway_that_the_monitor_does_not_know_is_found_in_the_service_map(lab, wait_for):
    lab.add_gateway(upstream=True)
    lab.ceph("nvme-gw", "delete", "client.nvmeof.gw0", lab.pool, "")
    wait_for(lambda: not lab.ceph_json("nvme-gw", "show", lab.pool, "").get("Created Gateways:"))
    lab.add_gateway()
    wait_for(lambda: read_roster(lab).upstream is not None)


@pytest.mark.long
@pytest.mark.lab(gateways=0)
def test_the_swap_blocklists_upstreams_target_and_no_other_client_of_its_images(lab, wait_for):
    upstream = lab.add_gateway(upstream=True)
    export = lab.export(wait=False)
    with lab.image(export.image, read_only=True) as image:
        (nonce,) = {watcher["addr"] for watcher in image.watchers_list()}
    command = ["nsenter", f"--net={upstream.netns}", sys.executable, "-c", BYSTANDER, export.image]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as on_its_machine,
        lab.image(export.image) as elsewhere,
    ):
        assert machine_of(on_its_machine.stdout.readline()) == machine_of(nonce)
        ours = lab.add_gateway()
        ours.api.create_listener(nqn=export.nqn, host_name=ours.host, traddr=ours.addr, trsvcid=4420)
        wait_for(lambda: read_roster(lab).upstream is not None)
        before = set(lab.ceph("osd", "blocklist", "ls").splitlines())
        upstream.pause()
        wait_for(lambda: read_roster(lab).upstream is None, timeout_s=90)
        lab.owner(export, among=[ours])
        added = set(lab.ceph("osd", "blocklist", "ls").splitlines()) - before
        assert [line.split()[0].rpartition("/")[2] for line in added if "/" in line] == [nonce.rpartition("/")[2]]
        elsewhere.write(b"e", 0)
    assert on_its_machine.returncode == 0


@pytest.mark.long
@pytest.mark.lab(gateways=0)
def test_ours_stand_by_while_upstreams_target_outlives_its_control_plane(lab, wait_for):
    upstream = lab.add_gateway(upstream=True)
    export = lab.export(wait=False)
    address = {"trtype": "TCP", "adrfam": "IPv4", "traddr": upstream.addr, "trsvcid": "4420"}
    upstream.spdk(
        "nvmf_subsystem_listener_set_ana_state", nqn=export.nqn, listen_address=address, ana_state="optimized"
    )
    lab.ceph("nvme-gw", "create", "client.nvmeof.gw1", lab.pool, "")
    ours = lab.add_gateway()
    ours.api.create_listener(nqn=export.nqn, host_name=ours.host, traddr=ours.addr, trsvcid=4420)
    wait_for(lambda: read_roster(lab).upstream is not None)
    old_path = lab.connect(export, upstream)
    target = upstream.target_pid
    for pid in upstream.processes().keys() - {target}:
        os.kill(pid, signal.SIGSTOP)
    deadline = time.monotonic() + 15
    while time.monotonic() < deadline:
        old_path.write(export.nsid, 0, b"u" * 512)
        assert read_roster(lab).upstream is not None

    os.kill(target, signal.SIGSTOP)
    assert lab.connect(export, lab.owner(export, among=[ours])).read(export.nsid, 0, 1) == b"u" * 512
    assert any(fence.clients for fence in read_roster(lab).fences)
