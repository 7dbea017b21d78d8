"""What upstream has added since 1.8.2: its stored records, and its client's calls."""

import errno
import json

import pytest
import rados
import yaml
from support.gateway import ApiError
from support.management import OTHER_HOST, STATE_OBJECT, admits, served, stored
from support.nvme import HOST_NQN

NQN = "nqn.2016-06.io.spdk:newer"
CONFIG = {
    "gateway.listener_network_masks": "192.0.2.0/24, 203.0.113.0/24",
    "gateway.rebalance_period_sec": 0.3,
    "gateway.max_namespaces_with_netmask": 1,
    "kmip.cert_dir": "/lab/shared/{server_name}",
}
pytestmark = [pytest.mark.long, pytest.mark.lab(gateways=2, config=CONFIG)]


def store_as_upstream(lab, changes):
    values = stored(lab)
    put = {key: json.dumps(json.loads(values[key]) | fields).encode() for key, fields in changes.items()}
    put["omap_version"] = b"%d" % (int(values["omap_version"]) + 1)
    with rados.WriteOpCtx() as operation:
        lab.ioctx.set_omap(operation, tuple(put), tuple(put.values()))
        lab.ioctx.operate_write_op(operation, STATE_OBJECT)


def test_its_records_are_served_and_kept(lab, wait_for):
    first, second = lab.gateways
    first.api.create_subsystem(subsystem_nqn=NQN, enable_ha=True, max_namespaces=64, network_mask=["192.0.2.0/24"])
    first.api.add_host(subsystem_nqn=NQN, host_nqn="*")
    exports = [lab.export(1 << 20, nqn=NQN) for _ in range(6)]
    host = lab.multipath(exports[0])
    for export in exports:
        host.write(export.nsid, 0, bytes([export.nsid]) * 512)
    host.close()
    for gateway in lab.gateways:
        gateway.stop()
        wait_for(lambda gateway=gateway: not gateway.running)
    groups = {f"namespace_{NQN}_{nsid}": {"anagrpid": group} for nsid, group in enumerate((-2, -2, -2, -2, 64, 255), 1)}
    subsystem = {"model_name": "Newer Model", "use_group_config_network_masks": True, "network_mask": []}
    store_as_upstream(lab, groups | {f"subsystem_{NQN}": subsystem})
    for gateway in lab.gateways:
        gateway.start()

    def placed():
        listed = first.api.list_namespaces(subsystem=NQN).namespaces
        return [(each.load_balancing_group, each.pinned, each.degraded) for each in listed]

    wait_for(lambda: placed() == [(2, True, False)] * 4 + [(1, False, False)] * 2, "the parked ones to be placed")
    host = lab.multipath(exports[0])
    assert [host.read(export.nsid, 0, 1)[0] for export in exports] == [1, 2, 3, 4, 5, 6]
    assert served(lab, second.addr, NQN).data.model == "Newer Model"
    first.api.namespace_set_rbd_trash_image(subsystem_nqn=NQN, nsid=1, trash_image=True)
    record = json.loads(stored(lab)[f"namespace_{NQN}_1"])
    assert (record["anagrpid"], "pinned" in record) == (-2, False)
    (exported,) = yaml.safe_load(first.cli("export").stdout)["subsystems"]
    assert (exported["model_name"], exported["use_group_masks"]) == ("Newer Model", True)
    assert exported["namespaces"][0]["load_balancing_group"] == 2

    first.cli("namespace", "unpin", "-n", NQN, "--nsid", 1)
    wait_for(lambda: placed()[0] == (1, False, False), "the balancer")
    assert [first.raw.namespace_unpin(subsystem_nqn=NQN, nsid=n).status for n in (1, 9)] == [errno.EINVAL, errno.ENODEV]
    second.stop()
    wait_for(lambda: not first.raw.delete_gateway(gateway=second.host).status)
    wait_for(lambda: placed() == [(1, False, False)] * 6, "the removed gateway's to move")
    assert host.read(4, 0, 1)[0] == 4


def test_a_namespace_placed_by_hand_can_be_unpinned(lab, wait_for):
    api, nqn = lab.gateway.api, lab.subsystem()
    export, _ = (lab.export(1 << 20, nqn=nqn, anagrpid=2) for _ in range(2))

    def listed():
        (namespace,) = api.list_namespaces(subsystem=nqn, uuid=export.uuid.replace("-", "")).namespaces
        return namespace.load_balancing_group, namespace.pinned

    assert listed() == (2, True)
    api.namespace_unpin(subsystem_nqn=nqn, nsid=export.nsid)
    wait_for(lambda: listed() == (1, False), "the balancer")


def test_the_groups_masks_exclude_other_listeners(lab, wait_for):
    first, second = lab.gateways
    raw, where = first.raw, f"{first.addr}:4420"

    def use(value):
        return raw.set_subsystem_use_group_config_network_masks(subsystem_nqn=NQN, use_group_config_network_masks=value)

    for model in ("x" * 41, "é"):
        assert raw.create_subsystem(subsystem_nqn=NQN, enable_ha=True, model_name=model).status == errno.EINVAL
    first.cli("subsystem", "add", "-n", NQN, "--use-group-config-network-masks", "--model-name", "Disk", "--m", 8)
    first.api.add_host(subsystem_nqn=NQN, host_nqn="*")
    wait_for(lambda: admits(first.addr, NQN) and admits(second.addr, NQN))
    (listed,) = first.api.list_subsystems().subsystems
    assert (listed.model_number, listed.use_group_config_network_masks) == ("Disk", True)
    assert listed.network_mask == ["192.0.2.0/24", "203.0.113.0/24"]
    listener = {"nqn": NQN, "host_name": first.host, "traddr": first.addr, "trsvcid": 4430}
    mask = {"subsystem_nqn": NQN, "network_mask": "198.51.100.0/24"}
    assert raw.create_listener(**listener).status == raw.add_subsystem_network(**mask).status == errno.EINVAL
    again = use(True)
    assert (again.status, bool(again.error_message)) == (0, True)
    document = first.cli("export").stdout

    assert use(False).removed == [where]
    assert not admits(first.addr, NQN)
    assert b"use_group" not in stored(lab)[f"subsystem_{NQN}"]
    first.api.create_listener(**listener)
    assert use(True).status == errno.EINVAL
    first.api.delete_listener(**listener)
    first.api.add_subsystem_network(**mask)
    assert use(True).status == errno.EINVAL
    first.api.del_subsystem_network(**mask)
    assert use(True).added == [where]

    first.api.delete_subsystem(subsystem_nqn=NQN)
    first.cli("apply", "--file", "-", input=document)
    assert first.cli("export").stdout == document


def test_extended_statistics(lab):
    gateway, exports = lab.gateway, [lab.export(1 << 20, anagrpid=1) for _ in range(2)]
    # SPDK leaves out a queue that has had only a few.
    writes = [(exports[0], HOST_NQN, 10), (exports[0], OTHER_HOST, 20), (exports[1], HOST_NQN, 40)]
    for export, host_nqn, count in writes:
        host = lab.connect(export, host_nqn=host_nqn)
        # The Connect command counts too.
        gateway.api.get_connection_io_statistics(subsystem_nqn=export.nqn, host_nqn=host_nqn, reset=True)
        for _ in range(count):
            host.write(export.nsid, 0, bytes(4096))

    def counts(**fields):
        entries = gateway.api.get_connection_extended_io_statistics(**fields).statistics_entries
        return {
            (each.subsystem_nqn, each.host_nqn): (each.total_num_ios, sum(b.write.io_count for b in each.buckets))
            for each in entries
        }

    assert counts() == {("", ""): (70, 70)}
    assert counts(host_nqn=HOST_NQN) == {("", HOST_NQN): (50, 50)}
    assert counts(verbose=True) == {(export.nqn, host_nqn): (count, count) for export, host_nqn, count in writes}
    assert counts(subsystem_nqn=exports[0].nqn, reset=True) == {(exports[0].nqn, ""): (30, 0)}
    assert counts() == {("", ""): (40, 40)}
    absent = gateway.raw.get_connection_extended_io_statistics(subsystem_nqn=exports[1].nqn, host_nqn=OTHER_HOST)
    assert absent.status == errno.ENOTCONN


def test_a_host_can_be_told_not_to_keep_its_connection(lab):
    api, nqn = lab.gateway.api, lab.subsystem(host=HOST_NQN)
    host = {"subsystem_nqn": nqn, "host_nqn": HOST_NQN}
    api.set_keep_host_connected(**host)
    assert f"connected-del-host_{nqn}_{HOST_NQN}" in stored(lab)
    api.set_keep_host_connected(**host, keep_connected=False)
    assert f"connected-del-host_{nqn}_{HOST_NQN}" not in stored(lab)


def test_the_last_key_server_of_an_encrypted_namespace_goes_only_by_force(lab, key_server):
    gateway, nqn = lab.gateway, lab.subsystem()
    server = ("-n", nqn, "-s", "keys", "-a", key_server.address)
    gateway.cli("subsystem", "add_kmip_server_endpoint", *server)
    lab.export(16 << 20, nqn=nqn, encryption_entries=[{"format": "luks1", "key_id": key_server.store("secret")}])
    assert gateway.cli_json("namespace", "list")["namespaces"][0]["encryption_algorithm"] == "aes256"
    assert gateway.cli("subsystem", "del_kmip_server_endpoint", *server, check=False).returncode == errno.EBUSY
    gateway.cli("subsystem", "del_kmip_server_endpoint", *server, "--force")
    assert not gateway.api.list_kmip_server_endpoints().endpoints


def test_masked_namespaces_are_limited_in_each_subsystem(lab):
    for _ in range(2):
        export = lab.export(1 << 20, no_auto_visible=True, wait=False)
    with pytest.raises(ApiError) as refusal:
        lab.export(1 << 20, nqn=export.nqn, no_auto_visible=True, wait=False)
    assert refusal.value.status == errno.E2BIG
