"""A namespace whose write waits for Ceph cannot move. That holds up nothing else, and has nobody fenced."""

import errno
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support.cold import OLD, ColdPool
from support.nvme import NvmeError
from support.roster import incarnations, read_roster
from support.waiting import wait_for
from support.writer import Writer

pytestmark = pytest.mark.lab(gateways=2)

NEW = b"n" * 512
# Longer than a gateway waits for a peer's part in a move.
OVERDUE_S = 18


def stuck_and_beside(lab):
    """A cold pool, a namespace in it, that one's host, and a healthy namespace of the same subsystem and ANA group."""
    cold = ColdPool(lab)
    stuck, host = cold.export(anagrpid=1)
    return cold, stuck, host, lab.export(nqn=stuck.nqn, anagrpid=1)


def begin_write(host, export):
    write = host.submit(host.write_command(export.nsid, 0, NEW))
    # It is answered after the write has been admitted.
    host.flush(export.nsid)
    return write


def held_up(lab):
    return {problem.object for problem in lab.gateway.api.get_status().problems if problem.kind == "move"}


def group_of(lab, export):
    (found,) = lab.gateway.api.list_namespaces(subsystem=export.nqn, nsid=export.nsid).namespaces
    return found.load_balancing_group


def keep_writing(seconds, *writers):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for writer in writers:
            writer.progress()


@pytest.mark.long
def test_a_drain_moves_what_it_can_names_the_rest_and_finishes_later(lab):
    first, second = lab.gateways
    cold, stuck, host, beside = stuck_and_beside(lab)
    apart = lab.export(anagrpid=1)
    before = incarnations(lab)
    cold.set_active(False)
    with Writer(lab.multipath(beside), beside.nsid) as near, Writer(lab.multipath(apart), apart.nsid) as far:
        # So recent that the drain begins, and has to be called off.
        write = begin_write(host, stuck)
        reply = first.raw.drain_gateway(drain=True)
        assert reply.status == errno.ETIMEDOUT
        assert f"{stuck.nqn}/{stuck.nsid}" in reply.error_message
        assert held_up(lab) == {f"{stuck.nqn}/{stuck.nsid}"}
        assert (lab.owner(beside), lab.owner(apart)) == (first, second)
        assert near.longest_stall_s < 3

        near.longest_stall_s = 0
        keep_writing(OVERDUE_S, near)
        assert near.longest_stall_s < 1

        cold.set_active(True)
        write.result(60).check()
        assert lab.connect(stuck, lab.owner(stuck, among=[second])).read(stuck.nsid, 0, 1) == NEW
    assert max(near.longest_stall_s, far.longest_stall_s) < 3
    assert incarnations(lab) == before
    assert not held_up(lab)


@pytest.mark.long
def test_a_change_of_group_is_undone_and_made_again_later(lab):
    first, second = lab.gateways
    cold, stuck, host, beside = stuck_and_beside(lab)
    before = incarnations(lab)
    cold.set_active(False)
    move = {"subsystem_nqn": stuck.nqn, "anagrpid": 2}
    with Writer(lab.multipath(beside), beside.nsid) as writer:
        write = begin_write(host, stuck)
        assert first.raw.namespace_change_load_balancing_group(nsid=stuck.nsid, **move).status == errno.ETIMEDOUT
        second.api.namespace_change_load_balancing_group(nsid=beside.nsid, **move)
        lab.owner(beside, among=[second])
        assert (group_of(lab, stuck), lab.owner(stuck)) == (1, first)
        # It is served again.
        wait_for(lambda: not host.execute(host.read_command(stuck.nsid, 1 << 16, 1)).status)
        assert not write.done()

        cold.set_active(True)
        write.result(60).check()
        new_path = lab.connect(stuck, lab.owner(stuck, among=[second]))
        assert wait_for(lambda: new_path.read(stuck.nsid, 0, 1), ignore=NvmeError) == NEW
    assert writer.longest_stall_s < 3
    assert incarnations(lab) == before


@pytest.mark.long
def test_a_change_of_group_that_the_operator_takes_back_is_not_made_again(lab):
    first = lab.gateways[0]
    cold = ColdPool(lab)
    stuck, host = cold.export(anagrpid=1)
    cold.set_active(False)
    write = begin_write(host, stuck)
    move = {"subsystem_nqn": stuck.nqn, "nsid": stuck.nsid}
    assert first.raw.namespace_change_load_balancing_group(anagrpid=2, **move).status == errno.ETIMEDOUT
    wait_for(lambda: held_up(lab) and group_of(lab, stuck) == 1)
    first.api.namespace_change_load_balancing_group(anagrpid=1, **move)
    cold.set_active(True)
    write.result(60).check()
    wait_for(lambda: not held_up(lab))
    end = time.monotonic() + 3
    while time.monotonic() < end:
        assert group_of(lab, stuck) == 1


@pytest.mark.long
def test_a_restart_beside_an_inactive_placement_group_ends_no_other_target(lab):
    first, second = lab.gateways
    cold, nqn = ColdPool(lab), lab.subsystem()
    stuck = [cold.export(nqn=nqn, anagrpid=group) for group in (1, 2)]
    beside, apart = lab.export(nqn=nqn, anagrpid=1), lab.export(anagrpid=1)
    survivor = incarnations(lab)["client.nvmeof.gw1"]
    cold.set_active(False)
    with Writer(lab.multipath(beside), beside.nsid) as near, Writer(lab.multipath(apart), apart.nsid) as far:
        wait([begin_write(host, export) for export, host in stuck], 3)
        first.stop()
        # Its host tries again on the other path, so the failback is stuck too.
        export = stuck[0][0]
        again = begin_write(lab.connect(export, lab.owner(export, among=[second])), export)
        wait_for(lambda: not first.running)
        first.start()
        before = incarnations(lab)
        assert before["client.nvmeof.gw1"] == survivor
        lab.owner(apart, among=[first])
        keep_writing(OVERDUE_S, near, far)
        assert (incarnations(lab), lab.owner(beside)) == (before, second)

        cold.set_active(True)
        again.result(60).check()
        lab.owner(beside, among=[first])
    assert incarnations(lab) == before
    assert near.longest_stall_s < 5
    assert far.longest_stall_s < 3


@pytest.mark.long
def test_a_gateway_that_cannot_drain_and_has_lost_its_hosts_has_itself_fenced(lab):
    first, second = lab.gateways
    cold, stuck, host, beside = stuck_and_beside(lab)
    before = incarnations(lab)
    cold.set_active(False)
    begin_write(host, stuck)
    first.cut_hosts()
    lab.connect(beside, lab.owner(beside, among=[second])).write(beside.nsid, 0, NEW)
    assert before["client.nvmeof.gw0"] in {fence.incarnation for fence in read_roster(lab).fences}
    assert incarnations(lab)["client.nvmeof.gw1"] == before["client.nvmeof.gw1"]
    cold.set_active(True)
    assert lab.connect(stuck, second).read(stuck.nsid, 0, 1) == OLD


@pytest.mark.lab(gateways=1)
def test_a_withdrawal_that_is_called_off_leaves_the_lock_alone(lab):
    export = lab.export()
    host, name = lab.connect(export), f"bdev_{export.uuid}"
    host.write(export.nsid, 0, OLD)
    with ThreadPoolExecutor() as pool, lab.osds_paused():
        write = begin_write(host, export)
        wait_for(lambda: lab.gateway.spdk("bdev_rbd_get_stuck", age_ms=200) == [name])
        assert lab.gateway.spdk("bdev_rbd_get_stuck", age_ms=60_000) == []
        withdrawal = pool.submit(lab.gateway.spdk, "bdev_rbd_withdraw", name=name)
        wait_for(lambda: not lab.gateway.spdk("bdev_rbd_get_images", name=name)[0]["serving"])
        lab.gateway.spdk("bdev_rbd_call_off_withdrawal", name=name)
        assert "called off" in str(withdrawal.exception(10))
    write.result(30).check()
    lab.gateway.spdk("bdev_rbd_serve", name=name, fenced=[])
    assert host.read(export.nsid, 0, 1) == NEW
    assert lab.gateway.spdk("bdev_rbd_get_stuck", age_ms=0) == []
    with lab.image(export.image, read_only=True) as image:
        assert image.list_lockers()


@pytest.mark.long
@pytest.mark.lab(gateways=1)
def test_a_gateway_of_the_first_release_waits_for_a_move_that_is_called_off(lab):
    first, old = lab.gateway, lab.add_gateway(release="46e3a42")
    cold, stuck, host, beside = stuck_and_beside(lab)
    apart = lab.export(anagrpid=1)
    before = incarnations(lab)
    cold.set_active(False)
    with Writer(lab.multipath(beside), beside.nsid) as writer:
        write = begin_write(host, stuck)
        assert first.raw.drain_gateway(drain=True).status == errno.ETIMEDOUT
        lab.owner(apart, among=[old])
        keep_writing(OVERDUE_S, writer)
        cold.set_active(True)
        write.result(60).check()
        lab.owner(beside, among=[old])
    assert writer.longest_stall_s < 3
    assert incarnations(lab) == before
