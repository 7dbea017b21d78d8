"""A gateway on its defaults, on a host with huge pages as cephadm prepares one."""

import random

import pytest
from support.direct import MIB
from support.guest_daemons import start_gateway
from support.management import admits, served
from support.waiting import wait_for

PAGES = 1400


@pytest.mark.long
def test_it_uses_huge_pages_and_a_kill_frees_them(lab, guest, ceph_in_guest):
    def free_pages():
        return int(guest.run("cat /sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages").stdout)

    guest.run(f"sysctl vm.nr_hugepages={PAGES}; mkdir -p /dev/hugepages; mount -t hugetlbfs none /dev/hugepages")
    assert free_pages() == PAGES
    gateway = start_gateway(lab, guest)
    export = lab.export(anagrpid=2, wait=False)
    gateway.call("listener", "add", "-n", export.nqn, "--host-name", "guest", "--traddr", guest.addr)
    data = random.Random(0).randbytes(MIB)
    assert admits(guest.addr, export.nqn)
    host = served(lab, guest.addr, export.nqn)
    for _ in range(16):
        host.write(export.nsid, 0, data)
        assert host.read(export.nsid, 0, MIB // 512) == data
    assert free_pages() < PAGES - 100
    assert int(gateway.call("namespace", "list_data_paths")["namespaces"][0]["direct_ios"]) > 0
    assert lab.image_bytes(export.image)[:MIB] == data
    gateway.kill()
    wait_for(lambda: free_pages() == PAGES)
