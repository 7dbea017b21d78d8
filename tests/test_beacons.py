"""What the Ceph monitor shows of gateways that it was told of, as cephadm tells it."""

import json

import pytest


def blocklist(lab):
    entries = json.JSONDecoder().raw_decode(lab.ceph("osd", "blocklist", "ls", "--format=json").lstrip())[0]
    return {entry["addr"] for entry in entries}


def name(gateway):
    return f"client.nvmeof.{gateway.host}"


@pytest.mark.lab(gateways=2)
def test_the_monitor_follows_a_gateway_from_its_start_to_its_removal(lab, wait_for):
    def availability():
        entries = lab.ceph_json("nvme-gw", "show", lab.pool, "")["Created Gateways:"]
        return [entry["Availability"] for entry in entries]

    def namespace_counts():
        shown = lab.ceph_json("nvme-gw", "show", lab.pool, "")
        return [each.get("num-namespaces") for each in (shown, *shown["Created Gateways:"])]

    def warnings():
        return {check for check in lab.ceph_json("health")["checks"] if check.startswith("NVMEOF_GATEWAY")}

    def settle(*states):
        wait_for(lambda: availability() == list(states), f"the monitor to show {states}", interval_s=0.5)

    first, second = lab.gateways
    export = lab.export(anagrpid=2)
    host = lab.multipath(export)
    for gateway in lab.gateways:
        lab.ceph("nvme-gw", "create", name(gateway), lab.pool, "")
    settle("AVAILABLE", "AVAILABLE")
    listeners = lab.ceph_json("nvme-gw", "listeners", lab.pool, "")["Created listeners"][export.nqn]
    assert [listener["address"] for listener in listeners] == [first.addr, second.addr]
    wait_for(lambda: namespace_counts() == [1, 0, 1], "the monitor to count the namespace", interval_s=0.5)

    # The dead gateway's entry stays available for a while, and must not pass for an upstream gateway's.
    from_earlier_tests = blocklist(lab)
    second.kill()
    for block in range(1 << 16):
        assert "upstream" not in {problem.object for problem in first.api.get_status().problems}
        host.write(export.nsid, block, b"x" * 512)
        if warnings():
            break
    assert warnings() == {"NVMEOF_GATEWAY_DOWN"}
    assert {address.split(":")[0] for address in blocklist(lab) - from_earlier_tests} == {second.ceph_addr}

    second.start()
    settle("AVAILABLE", "AVAILABLE")
    wait_for(lambda: not warnings())

    second.stop()
    lab.ceph("nvme-gw", "delete", name(second), lab.pool, "")
    settle("AVAILABLE")
    wait_for(lambda: not warnings())
    wait_for(lambda: [each.name for each in first.api.get_status().gateways] == [name(first)])
    wait_for(lambda: first.api.list_namespaces(subsystem=export.nqn).namespaces[0].load_balancing_group == 1)
    assert host.read(export.nsid, 0, 1) == b"x" * 512
