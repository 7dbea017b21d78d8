"""Managing a group whose pool is full."""

import time

import pytest
from support.full import full
from support.roster import incarnations
from support.waiting import wait_for

pytestmark = pytest.mark.long

QUICK_BALANCE = {"gateway.rebalance_period_sec": 0.2}


def set_quota(lab, pool, objects):
    lab.ceph("osd", "pool", "set-quota", pool, "max_objects", str(objects))
    wait_for(lambda: ("POOL_FULL" in lab.ceph_json("health")["checks"]) == bool(objects), timeout_s=60, interval_s=0.5)


def groups(lab, nqn):
    return {each.nsid: each.load_balancing_group for each in lab.gateway.api.list_namespaces(subsystem=nqn).namespaces}


@pytest.mark.lab(gateways=2, config=QUICK_BALANCE)
def test_no_namespace_is_rebalanced_until_there_is_room(lab):
    nqn = lab.subsystem()
    for _ in range(4):
        lab.export(nqn=nqn)
    placed, before = groups(lab, nqn), incarnations(lab)
    kept = {nsid: group for nsid, group in placed.items() if group == 2}
    assert len(kept) == 2
    lab.ceph("osd", "pool", "create", "small", "1")
    lab.rbd("pool", "init", "small")
    set_quota(lab, "small", 1)

    for nsid in placed.keys() - kept:
        lab.gateway.api.namespace_delete(subsystem_nqn=nqn, nsid=nsid, i_am_sure=True)
    ten_periods_on = time.monotonic() + 2
    while time.monotonic() < ten_periods_on:
        assert groups(lab, nqn) == kept

    set_quota(lab, "small", 0)
    wait_for(lambda: set(groups(lab, nqn).values()) == {1, 2})
    assert incarnations(lab) == before


def test_a_gateway_that_starts_on_a_full_pool_keeps_its_records_and_removes_an_image(lab):
    export = lab.export(trash_image=True)
    lab.connect(export).write(export.nsid, 0, b"x" * 512)
    lab.gateway.stop()
    wait_for(lambda: not lab.gateway.running)
    with lab.image(export.image, read_only=True) as image:
        wait_for(lambda: not list(image.watchers_list()))
    set_quota(lab, lab.pool, 1)
    lab.gateway.start()
    lab.gateway.api.namespace_delete(subsystem_nqn=export.nqn, nsid=export.nsid, i_am_sure=True)
    assert not lab.rbd("ls")
    assert not groups(lab, export.nqn)


def test_a_gateway_stops_promptly_while_its_own_pool_is_full(lab):
    lab.export()
    with full(lab):
        lab.gateway.stop()
        wait_for(lambda: not lab.gateway.running, "the gateway to stop", 15)
