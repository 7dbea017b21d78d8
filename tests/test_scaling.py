"""A group that shrinks and grows, held to what Ceph's qa/workunits/nvmeof/scalability_test.sh asks of the monitor."""

import itertools

import pytest
from support.direct import BLOCK
from support.waiting import wait_for

GATEWAYS, SUBSYSTEMS, NAMESPACES = 4, 3, 20
# How long that script waits after each change.
SETTLING_S = 50


def register(lab, gateway, verb):
    lab.ceph("nvme-gw", verb, f"client.nvmeof.{gateway.host}", lab.pool, "")


def wait_until_even(lab, gateways):
    def check():
        shown = lab.ceph_json("nvme-gw", "show", lab.pool, "")
        entries, total = shown["Created Gateways:"], SUBSYSTEMS * NAMESPACES
        assert (shown["num gws"], shown.get("num-namespaces")) == (gateways, total), shown
        assert [entry["Availability"] for entry in entries] == ["AVAILABLE"] * gateways
        counts = [entry["num-namespaces"] for entry in entries]
        assert all(abs(count - total // gateways) <= 1 for count in counts), counts
        return True

    wait_for(check, f"{gateways} gateways with even shares", SETTLING_S, AssertionError, 2)


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.lab(gateways=GATEWAYS)
def test_namespaces_placed_by_hand_spread_evenly_as_gateways_go_and_return(lab):
    for gateway in lab.gateways:
        register(lab, gateway, "create")
    groups, disks = itertools.cycle(range(1, GATEWAYS + 1)), []
    for _ in range(SUBSYSTEMS):
        nqn = lab.subsystem()
        exports = [lab.export(1 << 20, nqn=nqn, anagrpid=next(groups), wait=False) for _ in range(NAMESPACES)]
        host = lab.multipath(exports[0])
        disks += [(host, export.nsid, export.uuid.encode().ljust(BLOCK)) for export in exports]
    for host, nsid, content in disks:
        host.write(nsid, 0, content)
    wait_until_even(lab, GATEWAYS)

    for indices in ((0, 1), (1, 3)):
        leavers = [lab.gateways[index] for index in indices]
        for gateway in leavers:
            gateway.stop()
            wait_for(lambda gateway=gateway: not gateway.running, f"{gateway} to stop", interval_s=0.5)
            register(lab, gateway, "delete")
        wait_until_even(lab, GATEWAYS - len(leavers))
        for gateway in leavers:
            register(lab, gateway, "create")
            gateway.start()
        wait_until_even(lab, GATEWAYS)
        assert all(host.read(nsid, 0, 1) == content for host, nsid, content in disks)
