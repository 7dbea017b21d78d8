"""A gateway that was given up on can neither write nor answer with old data."""

import contextlib
import os
import subprocess
import time
from concurrent.futures import wait

import pytest
import rbd
from support.nvme import Ana
from support.waiting import wait_for

pytestmark = pytest.mark.lab(gateways=2)

OLD, GHOST, NEW = (letter * 4096 for letter in (b"o", b"g", b"n"))
BLOCKS = 8
OBJECT_BLOCKS = (4 << 20) // 512


def other(lab, gateway):
    return next(each for each in lab.gateways if each is not gateway)


def has_delivered_everything(gateway):
    """Nothing waits in its sockets to Ceph, including those of a process that has ended."""
    sockets = gateway.on_node("ss", "-Htn", "src", gateway.ceph_addr).stdout.splitlines()
    return all(line.split()[2] == "0" for line in sockets)


@pytest.mark.parametrize(
    ("fault", "release", "features"),
    [
        ("cut_ceph", "heal", rbd.RBD_FEATURE_LAYERING),
        ("pause", "resume", None),
        pytest.param("cut_ceph", "heal", None, marks=pytest.mark.long),
        pytest.param("pause", "resume", rbd.RBD_FEATURE_LAYERING, marks=pytest.mark.long),
    ],
)
def test_a_write_held_in_the_old_owner_never_lands(lab, fault, release, features):
    rbd.RBD().create(lab.ioctx, "disk", 64 << 20, features=features)
    export = lab.export(image="disk", anagrpid=1)
    first = lab.owner(export, among=[lab.gateway])
    old_path = lab.connect(export, first)
    for _ in range(2):  # The second one can go by the direct path.
        old_path.write(export.nsid, 0, OLD)
    fenced_target = first.target_pid

    getattr(first, fault)()
    ghost = old_path.submit(old_path.write_command(export.nsid, 0, GHOST))
    new_path = lab.connect(export, lab.owner(export, among=[other(lab, first)]))
    new_path.write(export.nsid, 0, GHOST)
    new_path.write(export.nsid, 0, NEW)
    getattr(first, release)()

    wait_for(lambda: first.target_pid not in (None, fenced_target), "the fenced gateway to start a new target")
    wait_for(lambda: has_delivered_everything(first))
    wait([ghost], 30)
    assert ghost.exception() or ghost.result().path_error
    with lab.image("disk", read_only=True) as image:
        assert image.read(0, len(NEW)) == NEW
    new_path.close()
    assert lab.connect(export, lab.owner(export, among=[first])).read(export.nsid, 0, BLOCKS) == NEW


@pytest.mark.parametrize(("fault", "release"), [("cut_ceph", "heal"), ("pause", "resume")])
def test_a_host_still_on_the_old_owner_never_reads_old_data_or_zeros(lab, fault, release):
    export = lab.export(anagrpid=1)
    first = lab.owner(export, among=[lab.gateway])
    straggler = lab.connect(export, first)
    # It now holds the lock and the object map, by which the second object does not exist.
    straggler.write(export.nsid, 0, OLD)
    places = (0, OBJECT_BLOCKS)
    assert [straggler.read(export.nsid, lba, BLOCKS) for lba in places] == [OLD, bytes(4096)]

    getattr(first, fault)()
    new_path = lab.connect(export, lab.owner(export, among=[other(lab, first)]))
    for lba in places:
        new_path.write(export.nsid, lba, NEW)
    reads = [straggler.submit(straggler.read_command(export.nsid, lba, BLOCKS)) for lba in places]
    wait(reads, 1)
    getattr(first, release)()

    assert not wait(reads, 60).not_done
    for read in reads:
        assert read.exception() or read.result().path_error or read.result().data == NEW


def test_a_takeover_costs_one_osd_map_however_many_images_were_locked(lab):
    first, second = lab.gateways
    nqn = lab.subsystem()
    exports = [lab.export(nqn=nqn, anagrpid=1) for _ in range(4)]
    old_path = lab.connect(exports[0], lab.owner(exports[0], among=[first]))
    for export in exports:
        old_path.write(export.nsid, 0, OLD)
    epoch = lab.ceph_json("osd", "stat")["epoch"]
    first.kill()
    new_path = lab.connect(exports[0], lab.owner(exports[0], among=[second]))
    for export in exports:
        new_path.write(export.nsid, 0, NEW)
    assert lab.ceph_json("osd", "stat")["epoch"] - epoch < len(exports)


def test_a_gateway_cut_from_ceph_sends_its_hosts_elsewhere(lab):
    export = lab.export(anagrpid=1)
    host = lab.connect(export, lab.owner(export, among=[lab.gateway]))
    lab.gateway.cut_ceph()
    wait_for(lambda: host.ana_states()[export.nsid] == Ana.INACCESSIBLE)


def test_set_ana_state_cannot_open_a_standby_gateway(lab):
    export = lab.export()
    standby = other(lab, lab.owner(export))
    states = [{"nqn": export.nqn, "states": [{"grp_id": group, "state": "OPTIMIZED"} for group in (1, 2)]}]
    assert standby.raw.set_ana_state(states=states).status == 1
    host = lab.connect(export, standby)
    wait_for(lambda: export.nsid in host.namespaces())
    assert host.ana_states()[export.nsid] == Ana.INACCESSIBLE
    assert host.execute(host.write_command(export.nsid, 0, NEW)).path_error


@contextlib.contextmanager
def expecting_no_failover(lab, export):
    """Yields a host on the owner, and checks afterwards that no target was replaced and no path changed."""
    owner = lab.owner(export)
    host, standby = lab.connect(export, owner), lab.connect(export, other(lab, owner))
    host.write(export.nsid, 0, OLD)
    targets, blocklist = [gateway.target_pid for gateway in lab.gateways], lab.ceph("osd", "blocklist", "ls")
    yield host
    # Longer than a gateway takes to give up on a peer.
    settled = time.monotonic() + 4
    while time.monotonic() < settled:
        host.write(export.nsid, 0, NEW)
    assert [gateway.target_pid for gateway in lab.gateways] == targets
    assert lab.ceph("osd", "blocklist", "ls") == blocklist
    assert standby.ana_states()[export.nsid] == Ana.INACCESSIBLE
    assert host.events.empty()


@pytest.mark.parametrize("seconds", [5, pytest.param(20, marks=pytest.mark.long)])
def test_paused_osds_cause_no_failover(lab, seconds):
    export = lab.export()
    with expecting_no_failover(lab, export) as host:
        with lab.osds_paused():
            write = host.submit(host.write_command(export.nsid, 0, NEW))
            assert wait([write], seconds).not_done
        write.result(60).check()


@pytest.mark.long
def test_saturated_cores_cause_no_failover(lab):
    export = lab.export()
    with expecting_no_failover(lab, export) as host:
        spinners = [
            subprocess.Popen(["timeout", "60", "sh", "-c", "while :; do :; done"]) for _ in range(4 * os.cpu_count())
        ]
        while any(spinner.poll() is None for spinner in spinners):
            host.write(export.nsid, 0, NEW)
