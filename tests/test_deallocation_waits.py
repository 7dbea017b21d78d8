"""Each range of a deallocation takes a bdev request. One that waits for its share of them never lands late."""

import pytest
from support.nvme import Command, Io, Status
from test_preempt_and_abort import deliver
from test_reservations import BIG_KEY, BLOCK, WRITE_EXCLUSIVE, reserve

RANGES = 256  # The most in one command.
PREEMPT = 1

pytestmark = pytest.mark.lab(config={"spdk.tgt_cmd_extra_args": "-m 0x1"})


def use_up_share(lab, export, host):
    """With deallocations that wait behind a throttled write. Returns the call that lets them go."""
    name = f"bdev_{export.uuid}"
    lab.gateway.spdk("bdev_rbd_set_limits", name=name, written_bytes=1)
    host.write(export.nsid, 100, BLOCK)
    deliver(host, host.write_command(export.nsid, 100, BLOCK * 16))
    while not lab.gateway.spdk("bdev_rbd_get_images", name=name)[0]["waits"]:
        deliver(host, host.deallocate_command(export.nsid, *((100 + number % 16, 1) for number in range(RANGES))))
    return lambda: lab.gateway.spdk("bdev_rbd_set_limits", name=name)


@pytest.mark.long
@pytest.mark.parametrize("fate", ["closed", "preempted"])
def test_it_is_dropped_if_its_host_is_gone(lab, wait_for, fate):
    export = lab.export()
    first, second = reserve(lab, export)
    first.write(export.nsid, 0, BLOCK)
    let_go = use_up_share(lab, export, first)
    deallocation = deliver(first, first.deallocate_command(export.nsid, (0, 1), (1, 1)))
    if fate == "closed":
        first.close()
        assert second.execute(Command(Io.FLUSH, 0)).status == Status.INVALID_NAMESPACE
    else:
        second.acquire(export.nsid, 2, WRITE_EXCLUSIVE, action=PREEMPT, preempted=BIG_KEY)
    let_go()
    if fate == "closed":
        wait_for(lambda: len(lab.gateway.spdk("nvmf_subsystem_get_controllers", nqn=export.nqn)) == 1, timeout_s=90)
    else:
        assert deallocation.result(90).status == Status.RESERVATION_CONFLICT
    assert second.read(export.nsid, 0, 1) == BLOCK


def test_another_namespace_does_not_wait(lab):
    stuck, export = lab.export(), lab.export()
    host = lab.connect(export, timeout_s=10)
    use_up_share(lab, stuck, lab.connect(stuck))
    host.write(export.nsid, 0, BLOCK * 20)
    host.deallocate(export.nsid, *((lba, 1) for lba in range(0, 20, 2)))
    assert host.read(export.nsid, 0, 20) == (bytes(512) + BLOCK) * 10
    lab.gateway.spdk("bdev_rbd_withdraw", name=f"bdev_{stuck.uuid}")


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
