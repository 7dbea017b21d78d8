"""Deallocations can use up SPDK's bdev requests. One that waits for them, outside admission, never lands late."""

import pytest
from support.nvme import Command, Io, Status
from test_preempt_and_abort import deliver
from test_reservations import BIG_KEY, BLOCK, WRITE_EXCLUSIVE, reserve

BDEV_REQUESTS = 65535
RANGES = 256  # In one command, each of which takes a bdev request.
PREEMPT = 1

pytestmark = pytest.mark.lab(config={"spdk.tgt_cmd_extra_args": "-m 0x1"})


def take_bdev_requests(lab, wait_for, leaving=0):
    """They wait behind a throttled write. Returns the call that gives them back."""
    export = lab.export()
    name = f"bdev_{export.uuid}"
    host = lab.connect(export, io_queues=4)
    lab.gateway.spdk("bdev_rbd_set_limits", name=name, bytes=1)
    host.write(export.nsid, 0, BLOCK)
    deliver(host, host.write_command(export.nsid, 0, BLOCK))
    wanted = BDEV_REQUESTS - leaving
    for number, taken in enumerate(range(1, wanted, RANGES)):
        host.submit(host.deallocate_command(export.nsid, *[(0, 1)] * min(RANGES, wanted - taken)), 1 + number % 4)
    wait_for(lambda: lab.gateway.spdk("bdev_rbd_get_images", name=name)[0]["waiting"] == wanted, "all to wait", 20)
    return lambda: lab.gateway.spdk("bdev_rbd_withdraw", name=name)


@pytest.mark.parametrize("fate", ["closed", "preempted"])
def test_it_is_dropped_if_its_host_is_gone(lab, wait_for, fate):
    export = lab.export()
    first, second = reserve(lab, export)
    first.write(export.nsid, 0, BLOCK)
    give_back = take_bdev_requests(lab, wait_for)
    deallocation = deliver(first, first.deallocate_command(export.nsid, (0, 1)))
    if fate == "closed":
        first.close()
        assert second.execute(Command(Io.FLUSH, 0)).status == Status.INVALID_NAMESPACE
    else:
        second.acquire(export.nsid, 2, WRITE_EXCLUSIVE, action=PREEMPT, preempted=BIG_KEY)
    give_back()
    if fate == "closed":
        wait_for(lambda: len(lab.gateway.spdk("nvmf_subsystem_get_controllers", nqn=export.nqn)) == 1)
    else:
        assert deallocation.result(20).status == Status.RESERVATION_CONFLICT
    assert second.read(export.nsid, 0, 1) == BLOCK


def test_it_reaches_every_range_with_few_requests(lab, wait_for):
    export = lab.export()
    host = lab.connect(export)
    give_back = take_bdev_requests(lab, wait_for, leaving=3)
    for _ in range(2):  # The second command begins at its own first range.
        host.write(export.nsid, 0, BLOCK * 20)
        host.deallocate(export.nsid, *((lba, 1) for lba in range(0, 20, 2)))
        assert host.read(export.nsid, 0, 20) == (bytes(512) + BLOCK) * 10
    give_back()


def test_a_burst_of_refused_ones_is_answered(lab):
    export = lab.export(read_only=True)
    host = lab.connect(export, io_queues=8)
    commands = [host.deallocate_command(export.nsid, *[(0, 1)] * RANGES)] * 127
    lab.gateway.pause()
    try:
        futures = [future for queue in host.queues[1:] for future in queue.submit(*commands)]
    finally:
        lab.gateway.resume()
    assert {future.result(60).status for future in futures} == {Status.WRITE_PROTECTED}
