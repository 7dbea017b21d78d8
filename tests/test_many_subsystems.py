"""ceph-csi makes a subsystem for each volume, so the limit on subsystems is the limit on volumes."""

import errno
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.nvme import HOST_NQN, Multipath, discover

COUNT, TIMED = 1024, 8


def nqn(number):
    return f"nqn.2016-06.io.ceph:subsystem.0001-0009-rook-ceph-0000000000000003-{number:036d}"


def add_volume(lab, number):
    """Returns the seconds that the namespace took, and those of all its calls."""
    api, began = lab.gateway.api, time.monotonic()
    api.create_subsystem(subsystem_nqn=nqn(number), enable_ha=True)
    for gateway in lab.gateways:
        api.create_listener(nqn=nqn(number), host_name=gateway.host, traddr=gateway.addr, trsvcid=4420)
    api.add_host(subsystem_nqn=nqn(number), host_nqn=HOST_NQN)
    image = {"rbd_pool_name": lab.pool, "rbd_image_name": f"volume{number}", "create_image": True, "size": 1 << 20}
    adding = time.monotonic()
    api.namespace_add(subsystem_nqn=nqn(number), block_size=512, **image)
    return time.monotonic() - adding, time.monotonic() - began


@pytest.mark.long
@pytest.mark.lab(gateways=2)
def test_a_group_takes_1024_subsystems(lab, wait_for):
    first, second = lab.gateways
    second.disturbed = True
    early = [add_volume(lab, number) for number in range(TIMED)]
    with ThreadPoolExecutor(64) as pool:
        list(pool.map(lambda number: add_volume(lab, number), range(TIMED, COUNT - TIMED)))
    late = [add_volume(lab, number) for number in range(COUNT - TIMED, COUNT)]
    for column, what in enumerate(("A namespace", "A volume's five calls")):
        before, after = (statistics.median(each[column] for each in times) for times in (early, late))
        print(f"{what}: {before:.3f} s at first, {after:.3f} s at last")
    assert first.raw.create_subsystem(subsystem_nqn=nqn(COUNT), enable_ha=True).status == errno.E2BIG

    expected = {(nqn(number), gateway.addr) for number in range(COUNT) for gateway in lab.gateways}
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
