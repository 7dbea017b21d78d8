"""The Python host against stock SPDK, so that the other tests can trust it."""

import random

import pytest
from support.nvme import DISCOVERY_NQN, Ana, Controller, Multipath, NvmeError, Status, discover
from support.waiting import wait_for

NQN = "nqn.2016-06.io.spdk:stock"
STOCK = ["/opt/stock/nvmf_tgt", "--no-huge", "-s", "1024", "--interrupt-mode", "-r", "/var/tmp/spdk.sock"]


def listener(gateway, port=4420):
    return {"trtype": "tcp", "adrfam": "ipv4", "traddr": gateway.addr, "trsvcid": str(port)}


@pytest.fixture(scope="module")
def stock(session_lab):
    session_lab.reset(gateways=0)
    gateway = session_lab.add_gateway(image="lab-tools", command=STOCK)
    wait_for(lambda: gateway.spdk("framework_wait_init"), ignore=OSError)
    gateway.spdk("nvmf_create_transport", trtype="tcp")
    gateway.spdk("bdev_malloc_create", name="disk", num_blocks=8192, block_size=512)
    gateway.spdk("nvmf_create_subsystem", nqn=NQN, allow_any_host=True, ana_reporting=True, max_namespaces=4)
    gateway.spdk("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "disk", "anagrpid": 1})
    gateway.spdk("nvmf_subsystem_add_listener", nqn=NQN, listen_address=listener(gateway))
    gateway.spdk("nvmf_subsystem_add_listener", nqn=DISCOVERY_NQN, listen_address=listener(gateway, 8009))
    return gateway


@pytest.mark.parametrize("digests", [False, True])
def test_data_commands(stock, digests):
    data = random.Random(digests).randbytes(128 * 1024)
    with Controller(stock.addr, NQN, digests=digests, io_queues=2) as host:
        assert (host.namespaces(), host.identify_namespace(1).size) == ([1], 8192 * 512)
        assert str(host.namespace_uuid(1)) == stock.spdk("bdev_get_bdevs")[0]["uuid"]
        host.write(1, 8, data)
        reads = [host.submit(host.read_command(1, 8 + 4 * each, 4), 1 + each % 2) for each in range(64)]
        assert b"".join(read.result().check().data for read in reads) == data
        host.write_zeroes(1, 8, 1)
        host.deallocate(1, (10, 1))
        host.flush(1)
        assert host.read(1, 8, 3) == bytes(512) + data[512:1024] + bytes(512)
        assert host.compare_and_write(1, 8, bytes(512), b"x" * 512) == (0, 0)
        refused = Status.COMPARE_FAILURE, Status.ABORTED_FAILED_FUSED
        assert host.compare_and_write(1, 8, bytes(512), b"y" * 512) == refused
        assert host.execute(host.read_command(1, 8192, 1)).status == Status.LBA_OUT_OF_RANGE


def test_reservations(stock):
    with Controller(stock.addr, NQN) as first, Controller(stock.addr, NQN, host_nqn="nqn.2016-06.io.spdk:b") as second:
        first.register(1, 7)
        first.acquire(1, 7, 1)
        report = second.reservations(1)
        assert (report.type, report.keys, report.holders) == (1, {first.host_id: 7}, {first.host_id})
        with pytest.raises(NvmeError, match="RESERVATION_CONFLICT"):
            second.write(1, 0, bytes(512))
        first.release(1, 7, clear=True)
        second.write(1, 0, bytes(512))


def test_discovery(stock):
    assert (NQN, stock.addr, "4420") in {(each.subnqn, each.traddr, each.trsvcid) for each in discover(stock.addr)}


def test_multipath_follows_ana_events(stock):
    def set_state(state):
        stock.spdk("nvmf_subsystem_listener_set_ana_state", nqn=NQN, listen_address=listener(stock), ana_state=state)

    with Multipath([stock.addr], NQN) as host:
        host.write(1, 0, b"a" * 512)
        set_state("inaccessible")
        wait_for(lambda: host.paths[0].states == {1: Ana.INACCESSIBLE})
        set_state("optimized")
        assert host.read(1, 0, 1) == b"a" * 512
        host.paths[0].controller.close()
        assert host.read(1, 0, 1) == b"a" * 512
