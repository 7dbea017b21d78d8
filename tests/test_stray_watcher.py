"""Anybody can watch the state object, which is what an upstream gateway does."""

import time

import pytest
from support.roster import read_roster


@pytest.mark.lab(gateways=0)
@pytest.mark.parametrize("registered", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_watcher_stops_no_io_and_has_nobody_blocklisted(lab, registered):
    if registered:
        lab.ceph("nvme-gw", "create", "client.nvmeof.gw0", lab.pool, "")
    lab.add_gateway()
    export = lab.export()
    host = lab.connect(export)
    blocklist = lab.ceph("osd", "blocklist", "ls")
    notices = []
    with lab.image(export.image), lab.ioctx.watch("nvmeof.state", lambda *_: notices.append(1)):
        # The gateway looks for upstream's once a second, with a notice.
        deadline = time.monotonic() + 30
        while len(notices) < 4:
            assert time.monotonic() < deadline
            host.write(export.nsid, 0, bytes(512))
        assert read_roster(lab).upstream is None
    assert lab.ceph("osd", "blocklist", "ls") == blocklist


@pytest.mark.long
@pytest.mark.lab(gateways=0)
def test_an_upstream_gateway_that_the_monitor_does_not_know_is_found_in_the_service_map(lab, wait_for):
    lab.add_gateway(upstream=True)
    lab.ceph("nvme-gw", "delete", "client.nvmeof.gw0", lab.pool, "")
    wait_for(lambda: not lab.ceph_json("nvme-gw", "show", lab.pool, "").get("Created Gateways:"))
    lab.add_gateway()
    wait_for(lambda: read_roster(lab).upstream is not None)
