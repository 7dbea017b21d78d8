"""Who is connected and who was refused, for the whole group."""

import socket

import pytest
from support.credentials import dhchap_key, tls_key
from support.management import OTHER_HOST, admits
from support.nvme import HOST_NQN
from support.nvme.controller import ENABLE, connect_command
from support.nvme.queue_pair import Pdu, connection_request, frame
from support.nvme.raw import RawQueue
from support.tls import start_tls

HOSTS_ADDRESS = "192.0.2.1"
FIRST, SECOND = "client.nvmeof.gw0", "client.nvmeof.gw1"
pytestmark = pytest.mark.lab(gateways=2)


def refusals(gateway):
    hosts = gateway.cli_json("connection", "list_refused")["hosts"]
    return {(each["reason"], each["host_nqn"], each["subsystem_nqn"], each["gateway"]): each for each in hosts}


def test_a_refused_host_is_listed_with_its_address_and_the_reason(lab, wait_for):
    first, second = lab.gateways
    nqn, elsewhere = lab.subsystem(host=HOST_NQN), lab.subsystem(gateways=[first])
    stranger, missing = "nqn.2016-06.io.spdk:100%ünknown", f"{nqn}-missing"
    first.api.add_host(subsystem_nqn=nqn, host_nqn=OTHER_HOST, dhchap_key=dhchap_key())
    for _ in range(3):
        assert not admits(second.addr, nqn, host_nqn=stranger)
    assert not admits(first.addr, missing)
    assert not admits(second.addr, elsewhere)
    assert not admits(first.addr, nqn, host_nqn=OTHER_HOST)
    unlisted = ("not_listed", stranger, nqn, SECOND)
    expected = {
        unlisted,
        ("unknown_subsystem", HOST_NQN, missing, FIRST),
        ("no_listener", HOST_NQN, elsewhere, SECOND),
        ("no_key", OTHER_HOST, nqn, FIRST),
    }
    entry = wait_for(lambda: (found := refusals(first)).keys() >= expected and found)[unlisted]
    assert (entry["host_address"], entry["listener"], entry["count"]) == (HOSTS_ADDRESS, f"{second.addr}:4420", "3")
    assert "host list" in first.cli("connection", "list_refused").stdout

    second.api.create_listener(nqn=elsewhere, host_name=second.host, traddr=second.addr)
    lab.connect(elsewhere, second)
    assert [each.reason for each in second.api.list_refused_hosts().hosts if each.admitted] == ["no_listener"]


def test_one_address_cannot_push_the_others_out_of_the_list(lab):
    gateway, nqn = lab.gateway, lab.subsystem(host=None)
    gateway.api.create_listener(nqn=nqn, host_name=gateway.host, traddr=gateway.addr6)
    assert not admits(gateway.addr6, nqn)
    for number in range(150):
        with RawQueue(gateway.addr) as queue:
            assert queue.execute(connect_command(nqn, f"{OTHER_HOST}{number}")).status
    listed = [each.host_nqn for each in gateway.api.list_refused_hosts().hosts if each.subsystem_nqn == nqn]
    assert sorted(listed) == sorted([HOST_NQN, *(f"{OTHER_HOST}{number}" for number in range(134, 150))])


def test_failed_tls_handshakes_are_listed_and_disturb_no_other_host(lab, wait_for):
    gateway, key = lab.gateway, tls_key()
    nqn = lab.subsystem(gateways=[lab.gateway], host=None)
    gateway.api.create_listener(nqn=nqn, host_name=gateway.host, traddr=gateway.addr, secure=True)
    gateway.api.add_host(subsystem_nqn=nqn, host_nqn=HOST_NQN, psk=key)
    bystander = start_tls(lab, 4421, key, nqn)

    def exchange(pdu, answer_length):
        bystander.stdin.write(pdu)
        bystander.stdin.flush()
        assert len(bystander.stdout.read(answer_length)) == answer_length

    def execute(command):
        exchange(frame(0, Pdu.COMMAND, command.encode(0, bool(command.data)), command.data), 24)

    exchange(connection_request(0), 128)
    execute(connect_command(nqn))
    socket.create_connection((gateway.addr, 4421)).close()
    assert not admits(gateway.addr, nqn, 4421)
    for attempt in ((4421, tls_key(), nqn), (4421, key, nqn, OTHER_HOST), (4420, key, nqn)):
        assert start_tls(lab, *attempt).wait(10)
        execute(ENABLE)
    execute(ENABLE)
    found = refusals(gateway)
    assert found["no_tls", "", "", FIRST]["count"] == "1"
    assert found["wrong_psk", HOST_NQN, nqn, FIRST]["host_address"] == HOSTS_ADDRESS
    assert found.keys() >= {("unknown_psk", OTHER_HOST, nqn, FIRST), ("unexpected_tls", "", "", FIRST)}


def test_lists_and_statistics_cover_the_group(lab, wait_for):
    first, second = lab.gateways
    nqn = lab.subsystem(host=HOST_NQN)
    first.api.add_host(subsystem_nqn=nqn, host_nqn=OTHER_HOST)
    exports = [lab.export(nqn=nqn, anagrpid=group) for group in (1, 2)]
    hosts = [lab.connect(nqn, gateway) for gateway in lab.gateways]
    for host, export, writes in zip(hosts, exports, (20, 30), strict=True):
        assert lab.owner(export).addr == host.address
        for _ in range(writes):
            host.write(export.nsid, 0, bytes(4096))

    rows = first.cli_json("connection", "list")["connections"]
    assert [(row["nqn"], row.get("gateway"), row["traddr"]) for row in rows] == [
        (HOST_NQN, FIRST, first.addr),
        (HOST_NQN, SECOND, second.addr),
        (OTHER_HOST, None, "<n/a>"),
    ]
    assert (rows[1]["host_traddr"], rows[1]["host_trsvcid"]) == (HOSTS_ADDRESS, hosts[1].queues[0].local_port)
    assert [row.get("gateway") for row in first.cli_json("connection", "list", "--local")["connections"]] == [
        FIRST,
        None,
    ]
    assert [each.active for each in first.api.list_listeners(subsystem=nqn).listeners] == [True, True]

    counters = first.cli_json("namespace", "get_io_stats", "-n", nqn)["namespaces"]
    assert sorted(each["num_write_ops"] for each in counters) == ["20", "30"]
    assert all(0 < int(each["min_write_latency_ticks"]) <= int(each["max_write_latency_ticks"]) for each in counters)
    host = ("-n", nqn, "-t", HOST_NQN)
    statistics = first.cli_json("connection", "get_io_statistics", *host)
    assert [each["write"]["io_count"] for each in statistics["buckets"] if each["size"] == 4] == ["50"]
    first.cli("connection", "reset_io_statistics", *host)
    assert not second.api.get_connection_io_statistics(subsystem_nqn=nqn, host_nqn=HOST_NQN).total_num_ios

    second.cut_hosts()
    assert f"Not included: {SECOND}" in first.cli("connection", "list").stderr
    wait_for(lambda: [each.active for each in first.api.list_listeners(subsystem=nqn).listeners] == [True, False])
