"""Preempt and Abort succeeds only when no write of the preempted host can land, whatever happens meanwhile."""

import concurrent.futures

import pytest
from support.load import reactor_load
from support.nvme import Command, Io, Status
from test_reservation_rules import PREEMPT_AND_ABORT, WRITE_EXCLUSIVE, acquire, register
from test_reservations import BIG_KEY, BLOCK, assert_first_holds, reserve, write_status


@pytest.fixture
def lab(sanitized_lab):
    target = sanitized_lab.gateway.target_pid
    with sanitized_lab.cleanups:
        yield sanitized_lab
    assert sanitized_lab.gateway.target_pid == target, sanitized_lab.gateway.logs()[-6000:]


@pytest.fixture
def background():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield pool.submit


def deliver(host, command, queue_id=1):
    """Returns the command's future once the target has it, as shown by the refusal of the next one."""
    future = host.submit(command, queue_id)
    assert host.execute(Command(Io.FLUSH, 0), queue_id).status == Status.INVALID_NAMESPACE
    return future


def preemption(export):
    return acquire(export.nsid, PREEMPT_AND_ABORT, 2, WRITE_EXCLUSIVE, preempted=BIG_KEY)


def stays_pending(future, seconds=1):
    return not concurrent.futures.wait([future], seconds).done


@pytest.mark.parametrize(
    ("hangs_up", "stall_s"),
    [(True, 1), pytest.param(False, 12, marks=pytest.mark.long)],  # SPDK would give up after 10 s.
)
def test_it_waits_for_the_preempted_hosts_write(lab, wait_for, hangs_up, stall_s):
    pool = f"data{stall_s}"
    lab.ceph("osd", "pool", "create", pool, "1")
    lab.rbd("pool", "init", pool)
    export = lab.export(rbd_data_pool_name=pool)
    first, second = reserve(lab, export)
    first.write(export.nsid, 0, bytes(512))
    # There is one OSD, so the data stalls while the image's header, in another pool, does not.
    lab.ceph("osd", "pool", "set", pool, "size", "2")
    lab.ceph("osd", "pool", "set", pool, "min_size", "2")
    lab.gateway.spdk("rbd_wait_for_osdmap")
    deliver(first, first.write_command(export.nsid, 0, BLOCK))
    if hangs_up:
        first.close()
    fence = deliver(second, preemption(export))
    again = lab.connect(export, host_nqn=first.host_nqn)
    wait_for(lambda: again.execute(Command(Io.FLUSH, export.nsid)).status == Status.RESERVATION_CONFLICT)
    assert stays_pending(fence, stall_s)
    assert reactor_load(lab.gateway, 0.2) < 0.1
    lab.ceph("osd", "pool", "set", pool, "min_size", "1")
    fence.result(60).check()
    assert second.read(export.nsid, 0, 1) == BLOCK


def test_it_does_not_wait_for_a_report_that_waits_for_it(lab):
    export = lab.export()
    first, second = reserve(lab, export)
    with lab.osds_paused():
        fence = deliver(second, preemption(export))
        report = deliver(first, Command(Io.RESERVATION_REPORT, export.nsid, (1023, 1), read_length=4096))
    assert (fence.result(8).status, report.result(8).status) == (0, 0)


def test_it_holds_though_its_sender_hangs_up(lab, wait_for):
    export = lab.export()
    first, second = reserve(lab, export)
    with lab.osds_paused():
        deliver(second, preemption(export))
        second.close()
    wait_for(lambda: first.reservations(export.nsid).keys == {second.host_id: 2})
    assert write_status(first, export.nsid) == Status.RESERVATION_CONFLICT


def test_a_withdrawal_undoes_one_that_is_not_stored(lab, wait_for, background):
    export = lab.export()
    first, second = reserve(lab, export)
    name = f"bdev_{export.uuid}"
    with lab.osds_paused():
        ahead = deliver(second, register(export.nsid, 0, 0, 2, persist=3))
        fence = deliver(second, preemption(export))
        withdrawal = background(lab.gateway.spdk, "bdev_rbd_withdraw", name=name)
        wait_for(lambda: first.execute(Command(Io.FLUSH, export.nsid)).path_error)
    withdrawal.result(60)
    assert ahead.result(60).status in (Status.SUCCESS, Status.ANA_TRANSITION)
    assert fence.result(60).status == Status.ANA_TRANSITION
    lab.gateway.spdk("bdev_rbd_serve", name=name, fenced=[])
    assert_first_holds(lab, export)
    second.execute(preemption(export)).check()


def test_one_that_cannot_be_stored_fails(lab):
    export = lab.export()
    _, second = reserve(lab, export)
    with lab.image(export.image) as image:
        header = f"rbd_header.{image.id()}"
    lab.ioctx.remove_object(header)
    assert second.execute(preemption(export)).status in (Status.INTERNAL_ERROR, Status.NAMESPACE_NOT_READY)


@pytest.mark.parametrize("queue_id", [1, 2], ids=["one-reactor", "another"])
@pytest.mark.parametrize("call", ["nvmf_subsystem_remove_ns", "nvmf_delete_subsystem"])
def test_a_removal_waits_for_it(lab, background, call, queue_id):
    export = lab.export()
    second = lab.connect(export, host_nqn=reserve(lab, export)[1].host_nqn, io_queues=2)
    arguments = {"nsid": export.nsid} if call == "nvmf_subsystem_remove_ns" else {}
    with lab.osds_paused():
        deliver(second, preemption(export), queue_id)
        removal = background(lab.gateway.spdk, call, nqn=export.nqn, **arguments)
        assert reactor_load(lab.gateway, 0.3) < 0.3
        assert not removal.done()
    assert removal.result(60)
