"""ceph-csi makes a subsystem for each volume, so the limit on subsystems is the limit on volumes."""

import errno
import time

import pytest
from support.csi import add_volumes, volume_nqn
from support.nvme import Multipath, discover

COUNT = 1024


@pytest.mark.long
@pytest.mark.lab(gateways=2)
def test_a_group_takes_1024_subsystems(lab, wait_for):
    first, second = lab.gateways
    second.disturbed = True
    add_volumes(lab.gateways, range(COUNT))
    assert first.raw.create_subsystem(subsystem_nqn=volume_nqn(COUNT), enable_ha=True).status == errno.E2BIG

    expected = {(volume_nqn(number), gateway.addr) for number in range(COUNT) for gateway in lab.gateways}
    wait_for(lambda: expected <= {(each.subnqn, each.traddr) for each in discover(second.addr)}, "discovery")
    assert not [event.text for event in first.api.list_events(count=10_000).events if event.kind == "fence"]

    listed = first.api.list_namespaces(subsystem="*").namespaces
    seconds = [each.ns_subsystem_nqn for each in listed if each.load_balancing_group == 2]
    hosts = [lab.cleanups.enter_context(Multipath([first.addr, second.addr], each)) for each in seconds[::64]]
    for host in hosts:
        host.write(1, 0, b"x" * 512)
    wait_for(lambda: all(path.controller for host in hosts for path in host.paths), "both paths")
    second.kill()
    began = time.monotonic()
    assert all(host.read(1, 0, 1) == b"x" * 512 for host in hosts)
    failover_s = time.monotonic() - began
    print(f"The failover took {failover_s:.2f} s")
    assert failover_s < 3
