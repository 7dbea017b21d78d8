"""A short run of `make chaos`. Its checker's own tests are in unit/test_chaos_checker.py."""

import pytest
from chaos.history import Corruption
from chaos.rounds import SHAPE, Chaos


@pytest.mark.lab(**SHAPE)
def test_nothing_acknowledged_is_lost(lab):
    chaos = Chaos(lab, seed=1)
    for number, fault in enumerate(["kill", "stall-requests", "pause", "qos-drain", "cut-ceph", "osd-crash"], 1):
        chaos.play(number, fault)
    assert chaos.totals["writes of unknown fate, from dead hosts, confirmed"]
    assert chaos.totals["compare-and-writes that won"]

    # The checker is live: an old generation put back behind its back fails the run.
    workload = chaos.workloads[0]
    workload.ending.set()
    workload.join()
    region, first = workload.region, workload.region.blocks[:1]
    chaos.host.write_stamps(region, first)
    old = chaos.host.read(region.nsid, first.start, 1)
    chaos.host.write_stamps(region, first)
    chaos.host.write(region.nsid, first.start, old)
    with pytest.raises(Corruption):
        chaos.verify()
