"""Namespaces stay where their hosts can reach them, and `status` names a host that cannot."""

import pytest
from support.credentials import certificate, dhchap_key
from support.load import verified_io
from support.management import OTHER_HOST
from support.nvme import HOST_NQN, Multipath
from support.roster import incarnations, read_roster
from support.waiting import holds, wait_for

pytestmark = pytest.mark.lab(gateways=2)

QUICK_BALANCE = {"gateway.rebalance_period_sec": 0.2}


def served(gateway):
    return [each.namespaces_served for each in gateway.api.get_status().gateways]


def problems(gateway):
    return [(each.gateway, each.kind, each.object) for each in gateway.api.get_status().problems]


def listen(gateway, nqn):
    gateway.api.create_listener(nqn=nqn, host_name=gateway.host, traddr=gateway.addr, trsvcid=4420)


def connect_all(lab, export, gateways, **options):
    host = lab.cleanups.enter_context(Multipath([each.addr for each in gateways], export.nqn, **options))
    wait_for(lambda: all(path.states for path in host.paths))
    return host


@pytest.mark.parametrize("watched_s", [2, pytest.param(20, marks=pytest.mark.long)])
@pytest.mark.lab(config=QUICK_BALANCE)
def test_a_new_gateway_gets_namespaces_only_while_the_host_has_a_path_to_it(lab, watched_s):
    first, nqn = lab.gateway, lab.subsystem()
    exports = [lab.export(nqn=nqn) for _ in range(3)]
    host = connect_all(lab, exports[0], lab.gateways, give_up_s=10)
    third = lab.add_gateway(QUICK_BALANCE)
    with verified_io(host, 1, 2, 3):
        listen(third, nqn)
        lab.export(nqn=nqn)
        assert holds(lambda: served(first) == [2, 2, 0], watched_s)
        assert {each.load_balancing_group for each in first.api.list_namespaces(subsystem=nqn).namespaces} == {1, 2}
        assert not problems(first)

        host.paths += connect_all(lab, exports[0], [third]).paths
        wait_for(lambda: served(first)[2])
        host.paths.pop().close()
        wait_for(lambda: not served(first)[2], "the namespaces to follow the host", 10)
        host.read(4, 0, 1)
    wait_for(lambda: not problems(first))


def test_a_host_without_a_path_is_named_by_a_drain_and_by_status(lab):
    first, second = lab.gateways
    export = lab.export(anagrpid=1)
    lab.connect(export, first)
    warning = second.api.drain_gateway(gateway=first.host, drain=True).error_message
    assert f"{HOST_NQN} has no path to gateway client.nvmeof.gw1" in warning
    for gateway in lab.gateways:
        expected = [("client.nvmeof.gw1", "path", f"{export.nqn}/{HOST_NQN}")]
        wait_for(lambda gateway=gateway, expected=expected: problems(gateway) == expected)
    lab.connect(export, second)
    wait_for(lambda: not problems(first))

    # An undrain does not take the namespace from a host that has only the second.
    other = lab.connect(export, second, host_nqn=OTHER_HOST)
    first.api.drain_gateway(drain=False)
    assert holds(lambda: served(first) == [0, 1], 1)
    other.close()
    wait_for(lambda: served(first) == [1, 0])
    assert not first.api.drain_gateway(drain=True).error_message


@pytest.mark.long
def test_masked_namespaces_follow_their_own_hosts(lab):
    first, second = lab.gateways
    nqn = lab.subsystem()
    hosts = []
    for group, gateway, host_nqn in ((1, second, HOST_NQN), (2, first, OTHER_HOST)):
        export = lab.export(nqn=nqn, anagrpid=group, no_auto_visible=True, wait=False)
        first.api.namespace_add_host(subsystem_nqn=nqn, nsid=export.nsid, host_nqn=host_nqn)
        hosts.append(Multipath([gateway.addr], nqn, host_nqn=host_nqn, give_up_s=20))
    for nsid, host in enumerate(hosts, 1):
        lab.cleanups.enter_context(host).write(nsid, 0, bytes(512))
    wait_for(lambda: {kind for _, kind, _ in problems(first)} <= {"one-path"})
    assert read_roster(lab).owners[nqn] == {1: "client.nvmeof.gw1", 2: "client.nvmeof.gw0"}


@pytest.mark.long
def test_a_gateway_that_can_decrypt_no_hosts_key_leaves_the_subsystem_to_its_peer(lab):
    first, second = lab.gateways
    closed, partly_open = lab.subsystem(host=None), lab.subsystem(host=HOST_NQN)
    for nqn in (closed, partly_open):
        first.api.add_host(subsystem_nqn=nqn, host_nqn=OTHER_HOST, dhchap_key=dhchap_key())
        lab.export(nqn=nqn, anagrpid=2, wait=False)
    certificate(lab.shared / "other.key", lab.shared / "unused", "other")
    second.restart({"gateway.encryption_key": lab.shared / "other.key"})
    wait_for(lambda: read_roster(lab).owners[partly_open][2] == "client.nvmeof.gw1")
    assert holds(lambda: read_roster(lab).owners[closed][2] == "client.nvmeof.gw0", 2)
    first.api.remove_host(subsystem_nqn=closed, host_nqn=OTHER_HOST)
    wait_for(lambda: served(first) == [0, 2])


@pytest.mark.long
@pytest.mark.lab(release="46e3a42", config=QUICK_BALANCE)
def test_a_new_gateway_beside_the_first_release_waits_for_the_host_too(lab):
    nqn = lab.subsystem()
    exports = [lab.export(nqn=nqn) for _ in range(3)]
    host = connect_all(lab, exports[0], lab.gateways, give_up_s=10)
    third = lab.add_gateway(QUICK_BALANCE)
    before = incarnations(lab)
    with verified_io(host, 1, 2, 3):
        listen(third, nqn)
        assert holds(lambda: not served(third)[2], 20)
        assert incarnations(lab) == before
        for gateway in lab.gateways[:2]:
            third.cli("gateway", "ok-to-stop", "--gateway", gateway.host, "--wait", 60)
            gateway.restart(QUICK_BALANCE)
        # A stop hands over by the number of hosts too, so the third has had nothing.
        assert holds(lambda: not served(third)[2], 2)
        host.paths += connect_all(lab, exports[0], [third]).paths
        wait_for(lambda: host.completed[third.addr])


@pytest.mark.long
def test_hosts_are_named_as_they_name_themselves_and_only_if_they_do_io(lab):
    export = lab.export()
    names = [HOST_NQN, "nqn.2016-06.io.spdk:50%41é"]
    for name in names:
        lab.connect(export, lab.gateway, host_nqn=name)
    lab.connect(export, lab.gateway, host_nqn=OTHER_HOST, io_queues=0)
    warning = lab.gateway.api.drain_gateway(drain=True).error_message
    assert sorted(line.split()[1] for line in warning.splitlines()) == sorted(names)
