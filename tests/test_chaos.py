"""A short run of `make chaos`. The tests of its checker and of its limits are in unit/."""

import pytest
from chaos.faults import FAULTS
from chaos.history import Corruption
from chaos.limits import Miss, Verdicts, Wait
from chaos.rounds import SHAPE, Chaos


def unrecorded_fault(chaos, random):
    chaos.lab.gateway.kill_target()
    chaos.round.hold_s = 0
    yield "a target is killed behind the checks' back"


@pytest.mark.lab(**SHAPE)
def test_nothing_acknowledged_is_lost(lab, request, monkeypatch):
    # The real limits need a quiet machine. Sanitized targets, with 24 reactors between them, even miss heartbeats.
    sanitized = request.config.getoption("sanitizer", None)
    chaos = Chaos(lab, seed=1, verdicts=Verdicts(keep_going=True) if sanitized else Verdicts(scale=4))
    for number, fault in enumerate(["kill", "stall-requests", "pause", "qos-drain", "cut-ceph", "osd-crash"], 1):
        chaos.play(number, fault)
    assert chaos.totals["writes of unknown fate, from dead hosts, confirmed"]
    assert chaos.totals["compare-and-writes that won"]

    # The bystanders' clocks and the check of fences are live.
    assert chaos.verdicts.longest[Wait.LOSS][0] > 0.5
    monkeypatch.setitem(FAULTS, "unrecorded", unrecorded_fault)
    chaos.verdicts = Verdicts(scale=4)
    with pytest.raises(Miss, match="the healthy target of gw0"):
        chaos.play(7, "unrecorded")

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
