"""Load is not death: the heartbeat has a Ceph client of its own."""

import time
from concurrent.futures import wait

import pytest
from support.lab import MIB
from support.roster import incarnations, read_roster
from support.waiting import wait_for

pytestmark = pytest.mark.lab(gateways=2)


@pytest.mark.long
def test_deep_writes_over_a_narrow_link_fence_nobody(lab):
    export = lab.export(size=1 << 30, anagrpid=1)
    host = lab.connect(export, lab.owner(export, among=[lab.gateway]), timeout_s=60)
    host.write(export.nsid, 0, bytes(512))
    before = incarnations(lab)
    narrow = ["tbf", "rate", "100mbit", "burst", "256k", "latency", "20ms"]
    lab.gateway.on_node("tc", "qdisc", "add", "dev", "ceph0", "root", *narrow)
    lab.cleanups.callback(lab.gateway.on_node, "tc", "qdisc", "del", "dev", "ceph0", "root")
    # Each round is five seconds' worth.
    for _ in range(3):
        writes = [host.submit(host.write_command(export.nsid, n * 2048, b"y" * MIB)) for n in range(64)]
        assert not wait(writes, 60).not_done
        assert incarnations(lab) == before
        for write in writes:
            write.result().check()


def test_a_gateway_whose_data_client_alone_is_blocklisted_does_not_go_on_reading_zeros(lab):
    """The lease outlives that client, and by its object map the second object does not exist."""
    export = lab.export(anagrpid=1)
    host = lab.connect(export, lab.owner(export, among=[lab.gateway]))
    for _ in range(2):
        host.write(export.nsid, 0, bytes(512))
    assert host.read(export.nsid, 4 * MIB // 512, 1) == bytes(512)
    with lab.image(export.image) as image:
        (holder,) = image.list_lockers()["lockers"]
        recorded = read_roster(lab).members["client.nvmeof.gw0"].clients
        assert sum(holder[2] in address for address in recorded) == 1 < len(recorded)
        lab.ceph("osd", "blocklist", "add", holder[2])
        lab.rados.wait_for_latest_osdmap()
        image.break_lock(*holder[:2])
        image.write(b"n" * 512, 4 * MIB)
    lab.gateway.disturbed = True
    # A claimant would wait the lease out.
    lease_end = time.monotonic() + 1.3
    wait_for(lambda: time.monotonic() > lease_end)
    try:
        read = host.execute(host.read_command(export.nsid, 4 * MIB // 512, 1))
    except OSError:
        return
    assert read.path_error or read.data == b"n" * 512
