"""Each of the doctor's findings that the lab can provoke."""

import os

import pytest
from support.load import flooded
from support.waiting import wait_for


def findings(gateway):
    return {finding.kind: finding for finding in gateway.api.diagnose().findings}


@pytest.mark.lab(gateways=2)
def test_a_sound_idle_group_has_only_the_labs_own_faults(lab):
    lab.export()
    assert findings(lab.gateway).keys() <= {"open-management-port", "too-few-placement-groups"}


@pytest.mark.lab(
    config={
        "spdk.tgt_cmd_extra_args": "-m 0x3",
        "spdk.librbd_core_mask": "0x2",
        "spdk.transport_tcp_options": '{"max_io_qpairs_per_ctrlr": 1}',
        "spdk.direct_path": False,
    }
)
def test_poor_settings_are_named_with_what_to_change(lab):
    lab.ceph("osd", "pool", "create", "narrow", "1")
    lab.export(rbd_pool_name="narrow")
    found = findings(lab.gateway)
    expected = {"overlapping-cores", "too-few-queues", "too-few-placement-groups", "not-direct", "one-path"}
    assert found.keys() == expected | {"open-management-port"}
    printed = lab.gateway.cli("doctor").stdout
    assert all(finding.observation in printed and finding.advice in printed for finding in found.values())
    assert "narrow" in found["too-few-placement-groups"].observation


@pytest.mark.long
@pytest.mark.lab(config={"spdk.tgt_cmd_extra_args": "-m 0x1", "spdk.iobuf_options": '{"large_pool_count": 128}'})
def test_exhausted_buffers(lab):
    export = lab.export(1 << 30)
    lab.connect(export).write(export.nsid, 0, b"x" * 512)
    with flooded(lab.gateway, export, 1 << 20):
        wait_for(lambda: "exhausted-buffers" in findings(lab.gateway))


@pytest.mark.long
@pytest.mark.parametrize("limited", ["namespace", "subsystem"])
def test_a_qos_limit_is_not_taken_for_a_lack_of_buffers(lab, limited):
    export, gateway = lab.export(), lab.gateway
    if limited == "namespace":
        gateway.api.namespace_set_qos_limits(subsystem_nqn=export.nqn, nsid=export.nsid, rw_mbytes_per_second=20)
    else:
        gateway.api.set_subsystem_qos(subsystem_nqn=export.nqn, rw_mbytes_per_second=20)
    with flooded(gateway, export, 1 << 20):
        wait_for(lambda: gateway.spdk("bdev_rbd_get_images")[0]["waits"].get("buffer_share"))
        assert not findings(gateway).keys() & {"exhausted-buffers", "slow-target"}


@pytest.mark.long
@pytest.mark.lab(gateways=0)
def test_a_saturated_reactor_and_a_starved_ceph_thread(lab):
    """librbd answers reads of absent objects itself, so the gateway's one CPU is the limit and not the lab's OSD."""
    gateway = lab.add_gateway({"spdk.direct_path": False}, cpus="0")
    export = lab.export(1 << 30)
    lab.connect(export).write(export.nsid, 0, b"x" * 512)
    with flooded(gateway, export, 512):
        wait_for(lambda: "saturated-reactor" in findings(gateway))
        for thread in gateway.target_threads("io_context_pool"):
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        wait_for(lambda: "saturated-ceph-thread" in findings(gateway))
    wait_for(lambda: not any(kind.startswith("saturated") for kind in findings(gateway)))
