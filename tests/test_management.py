"""What management calls do to a host, beyond the scenario in test_upstream_clients.py."""

import errno
import os
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.credentials import dhchap_key, tls_key
from support.lab import MIB
from support.management import OTHER_HOST, admits, served, size_seen, stored
from support.nvme import HOST_NQN, Command, Io, NvmeError, Status

from control.api.proto import gateway_pb2

CHANGED_NAMESPACES = 0x04


def new_image(nqn, name):
    image = {"rbd_pool_name": "rbd", "rbd_image_name": name, "create_image": True, "size": 8 * MIB}
    return {"subsystem_nqn": nqn, "block_size": 512, **image}


def test_a_host_is_told_when_rbd_grows_its_image(lab, wait_for):
    export = lab.export(16 * MIB)
    host = lab.connect(export)
    lab.rbd("resize", export.image, "--size", "24")
    host.wait_for_event(CHANGED_NAMESPACES)
    assert size_seen(host, 1) == 24 * MIB
    host.write(1, 24 * MIB // 512 - 1, b"z" * 512)
    assert lab.image_bytes(export.image)[-512:] == b"z" * 512
    wait_for(lambda: lab.gateway.api.list_namespaces(subsystem=export.nqn).namespaces[0].rbd_image_size == 24 * MIB)


def test_a_shrunk_image_is_reported(lab, wait_for):
    export = lab.export(16 * MIB)
    lab.rbd("resize", export.image, "--size", "8", "--allow-shrink", "--no-progress")
    wait_for(lambda: lab.gateway.api.list_namespaces(subsystem=export.nqn).namespaces[0].image_was_shrunk)


def test_a_write_limit_slows_writes_until_it_is_lifted(lab):
    export = lab.export()
    host, namespace = lab.connect(export), {"subsystem_nqn": export.nqn, "nsid": 1}
    lab.gateway.api.namespace_set_qos_limits(**namespace, w_mbytes_per_second=2)
    started = time.monotonic()
    for _ in range(32):
        host.write(1, 0, bytes(65536))
    assert time.monotonic() - started > 0.8
    lab.gateway.api.namespace_set_qos_limits(**namespace, w_mbytes_per_second=0)
    assert lab.gateway.spdk("bdev_rbd_get_images")[0]["limits"] == {}


def test_a_namespace_with_a_waiting_write_is_masked_at_once(lab):
    export = lab.export()
    host, place = lab.connect(export), {"subsystem_nqn": export.nqn, "nsid": export.nsid}
    name, other = f"bdev_{export.uuid}", "nqn.2016-06.io.spdk:other"
    lab.gateway.spdk("bdev_rbd_set_limits", name=name, bytes=1)
    host.write(export.nsid, 0, bytes(512))
    write = host.submit(host.write_command(export.nsid, 0, b"x" * 512))
    host.flush(export.nsid)
    lab.gateway.api.namespace_change_visibility(auto_visible=False, force=True, timeout=10, **place)
    lab.gateway.api.namespace_add_host(host_nqn=other, timeout=10, **place)
    assert (host.namespaces(), lab.connect(export.nqn, lab.gateway, host_nqn=other).namespaces()) == ([], [export.nsid])
    lab.gateway.spdk("bdev_rbd_set_limits", name=name)
    write.result(10).check()


def test_a_masked_namespace_is_seen_by_its_hosts_alone_even_after_a_restart(lab):
    nqn = lab.export().nqn
    lab.export(nqn=nqn, no_auto_visible=True, wait=False)
    lab.gateway.api.namespace_add_host(subsystem_nqn=nqn, nsid=2, host_nqn=HOST_NQN)
    for restart in (lambda: None, lab.gateway.restart):
        restart()
        served(lab, lab.gateway.addr, nqn, 2).write(2, 0, b"m" * 512)
        stranger = served(lab, lab.gateway.addr, nqn, host_nqn=OTHER_HOST)
        assert stranger.namespaces() == [1]
        assert stranger.execute(Command(Io.READ, 2, (0, 0, 0), read_length=512)).status == Status.INVALID_NAMESPACE


def test_a_read_only_namespace_refuses_every_change(lab):
    lab.rbd("import", "--no-progress", "-", "golden", input="g" * MIB)
    host = lab.connect(lab.export(image="golden", read_only=True))
    assert host.read(1, 0, 1) == b"g" * 512
    changes = (
        lambda: host.write(1, 0, bytes(512)),
        lambda: host.write_zeroes(1, 0, 8),
        lambda: host.deallocate(1, (0, 8)),
    )
    for change in changes:
        with pytest.raises(NvmeError):
            change()
    assert lab.image_bytes("golden") == b"g" * MIB


@pytest.mark.lab(gateways=2)
class TestTwoGateways:
    def test_an_image_goes_with_its_namespace_only_if_the_gateway_made_it_for_that(self, lab):
        api, nqn = lab.gateway.api, lab.subsystem()
        lab.rbd("create", "mine", "--size", "8")
        api.namespace_add(**new_image(nqn, "mine"), trash_image=True)
        kept = lab.export(nqn=nqn)
        doomed = lab.export(nqn=nqn, trash_image=True)
        lab.connect(doomed).write(doomed.nsid, 0, bytes(512))
        assert lab.gateway.raw.delete_subsystem(subsystem_nqn=nqn, force=True).status == errno.EINVAL
        assert len(api.list_namespaces(subsystem=nqn).namespaces) == 3
        api.delete_subsystem(subsystem_nqn=nqn, force=True, i_am_sure=True)
        assert lab.rbd("ls").split() == [kept.image, "mine"]

    def test_deleting_one_of_two_exports_leaves_the_image_to_the_other(self, lab):
        first = lab.export(trash_image=True)
        second = lab.export(image=first.image, force=True)
        lab.gateway.raw.namespace_delete(subsystem_nqn=first.nqn, nsid=1, i_am_sure=True)
        lab.connect(second).write(1, 0, b"k" * 512)
        assert lab.image_bytes(first.image)[:512] == b"k" * 512

    def test_a_change_through_one_gateway_reaches_the_hosts_of_both(self, lab, wait_for):
        export = lab.export(16 * MIB, nqn=lab.subsystem(host=HOST_NQN))
        hosts = [lab.connect(export, gateway) for gateway in lab.gateways]
        lab.gateways[1].api.namespace_resize(subsystem_nqn=export.nqn, nsid=1, new_size=20)
        for gateway in lab.gateways:
            assert gateway.api.list_namespaces(subsystem=export.nqn).namespaces[0].rbd_image_size == 20 * MIB
        wait_for(lambda: size_seen(lab.connect(export), 1) == 20 * MIB)
        lab.gateways[1].api.remove_host(subsystem_nqn=export.nqn, host_nqn=HOST_NQN)
        wait_for(lambda: not any(host.connected for host in hosts))

    def test_a_network_mask_gives_each_gateway_listeners_that_follow_its_addresses(self, lab, wait_for):
        nqn = lab.subsystem(gateways=[], network_mask=["192.0.2.0/24", "2001:db8:1::/64"], port=4425)
        addresses = {address for gateway in lab.gateways for address in (gateway.addr, gateway.addr6)}
        assert {each.traddr for each in lab.gateway.api.list_listeners(subsystem=nqn).listeners} == addresses
        wait_for(lambda: all(admits(address, nqn, 4425) for address in addresses))
        assert not admits(lab.gateway.ceph_addr, nqn, 4425)
        for verb, present in (("add", True), ("del", False)):
            lab.gateway.on_node("ip", "address", verb, "192.0.2.99/24", "dev", "hosts0")
            lab.gateway.api.gw_refresh_network(subsystem_nqn=nqn)
            listed = {each.traddr for each in lab.gateway.api.list_listeners(subsystem=nqn).listeners}
            assert ("192.0.2.99" in listed) == present
            assert not present or admits("192.0.2.99", nqn, 4425)


def test_of_two_groups_that_ask_for_an_image_at_once_exactly_one_gets_it(lab):
    lab.add_gateway({"gateway.group": "second"})
    nqns = [
        each.api.create_subsystem(subsystem_nqn="nqn.2016-06.io.spdk:race", enable_ha=True).nqn for each in lab.gateways
    ]
    assert nqns[1] == "nqn.2016-06.io.spdk:race.second"

    def add(index, image, **fields):
        return lab.gateways[index].raw.namespace_add(**new_image(nqns[index], image), **fields).status

    with ThreadPoolExecutor(2) as pool:
        for image in (f"contested{number}" for number in range(20)):
            statuses = list(pool.map(lambda index, image=image: add(index, image), (0, 1)))
            assert sorted(statuses) == [0, errno.EEXIST]
    assert len(lab.rbd("ls").split()) == 20
    assert add(statuses.index(errno.EEXIST), image, force=True) == 0


@pytest.mark.parametrize("traddr", ["[2001:db8:1::10]", "2001:DB8:1:0::10", "::", "0.0.0.0"])
def test_ipv6_and_wildcard_listeners_carry_io(lab, traddr):
    gateway, ipv6 = lab.gateway, ":" in traddr
    export = lab.export(gateways=[], wait=False)
    listener = {"nqn": export.nqn, "host_name": "gw0", "traddr": traddr, "trsvcid": 4440}
    listener["adrfam"] = gateway_pb2.ipv6 if ipv6 else gateway_pb2.ipv4
    gateway.api.create_listener(**listener)
    address = gateway.addr6 if ipv6 else gateway.addr
    host = served(lab, address, export.nqn, port=4440)
    host.write(1, 0, b"6" * 512)
    assert host.read(1, 0, 1) == b"6" * 512
    (connection,) = gateway.api.list_connections(subsystem=export.nqn).connections
    assert (connection.connected, connection.adrfam) == (True, listener["adrfam"])
    assert gateway.raw.delete_listener(**listener).status == errno.ENOTEMPTY
    gateway.api.delete_listener(**listener, force=True)
    assert not admits(address, export.nqn, 4440)


@pytest.mark.lab(gateways=2)
def test_a_listener_for_a_peers_new_subsystem_is_acknowledged_only_once_it_listens(lab):
    slow = lab.gateways[1]
    target = slow.target_pid
    with ThreadPoolExecutor(1) as pool:
        os.kill(target, signal.SIGSTOP)
        try:
            nqn = lab.subsystem(gateways=[])
            added = pool.submit(slow.api.create_listener, nqn=nqn, host_name=slow.host, traddr=slow.addr, trsvcid=4420)
            assert not wait([added], timeout=0.3).done
        finally:
            os.kill(target, signal.SIGCONT)
        added.result()
    assert admits(slow.addr, nqn)


def test_a_removed_host_loses_its_connections_unless_they_are_kept(lab, wait_for):
    api, nqn = lab.gateway.api, lab.subsystem(host=HOST_NQN)
    api.add_host(subsystem_nqn=nqn, host_nqn=OTHER_HOST)
    export = lab.export(nqn=nqn)
    kept, dropped = lab.connect(export), lab.connect(export, host_nqn=OTHER_HOST)
    api.remove_host(subsystem_nqn=nqn, host_nqn=HOST_NQN, keep_connections=True)
    api.remove_host(subsystem_nqn=nqn, host_nqn=OTHER_HOST)
    wait_for(lambda: not dropped.connected)
    kept.write(1, 0, bytes(512))
    assert not admits(lab.gateway.addr, nqn)
    assert [(each.nqn, each.host_deleted) for each in api.list_connections(subsystem=nqn).connections] == [
        (HOST_NQN, True)
    ]


def test_bad_input_is_refused_with_its_cause_and_changes_nothing(lab):
    nqn = lab.subsystem(host=HOST_NQN)
    host = lab.connect(lab.export(16 * MIB, nqn=nqn))
    subsystem = {"subsystem_nqn": "nqn.2016-06.io.spdk:new", "enable_ha": True}
    image = new_image(nqn, "new")
    listener = {"nqn": nqn, "host_name": "gw0", "traddr": lab.gateway.addr, "trsvcid": 4450}
    other, first, key = {"subsystem_nqn": nqn, "host_nqn": OTHER_HOST}, {"subsystem_nqn": nqn, "nsid": 1}, dhchap_key()
    bad_nqns = [
        "",
        "disk1",
        "nqn.16-06.io.spdk:x",
        "nqn.2016-06.io.spdk:a_b",
        "nqn.2016-06.io.spdk:a\nb",
        nqn + "x" * 223,
    ]
    endpoints = [{"address": "192.0.2.1"}]
    cases = [
        *(("create_subsystem", subsystem | {"subsystem_nqn": bad}, "NQN") for bad in bad_nqns),
        *(("add_host", other | {"host_nqn": bad}, "NQN") for bad in bad_nqns),
        ("create_subsystem", subsystem | {"serial_number": "s" * 21}, "serial"),
        ("create_subsystem", subsystem | {"max_namespaces": 2**31}, "namespaces"),
        ("create_subsystem", subsystem | {"network_mask": ["192.0.2.0/33"]}, "mask"),
        ("create_subsystem", subsystem | {"dhchap_key": key[:-9]}, "key"),
        ("add_host", other | {"dhchap_key": key[:12] + key[12:20].swapcase() + key[20:]}, "checksum"),
        ("add_host", other | {"dhchap_key": tls_key()}, "DHHC-1"),
        ("add_host", other | {"psk": key}, "NVMeTLSkey-1"),
        ("change_host_key", other | {"host_nqn": HOST_NQN, "dhchap_key": "secret"}, "key"),
        ("namespace_add", image | {"size": 0}, "size"),
        ("namespace_add", image | {"size": MIB + 1}, "size"),
        ("namespace_add", image | {"size": 2**64 - MIB}, "size"),
        ("namespace_add", image | {"block_size": 0}, "size"),
        ("namespace_add", image | {"block_size": 520}, "size"),
        ("namespace_add", image | {"rbd_pool_name": "absent"}, "pool"),
        ("namespace_add", image | {"rbd_data_pool_name": "absent"}, "pool"),
        ("namespace_add", image | {"rados_namespace_name": "absent"}, "absent"),
        ("namespace_add", image | {"rbd_image_name": "a\0b"}, "image"),
        ("namespace_add", image | {"rbd_image_name": "a@b"}, "image"),
        ("namespace_add", image | {"create_image": False, "size": 0}, "image"),
        ("namespace_add", image | {"uuid": "1234"}, "UUID"),
        ("namespace_add", image | {"nsid": 1}, "NSID"),
        ("namespace_add", image | {"nsid": 2**32 - 1}, "NSID"),
        ("namespace_add", image | {"anagrpid": -1}, "group"),
        ("namespace_add", image | {"anagrpid": 9}, "group"),
        ("namespace_add", image | {"location": "nowhere"}, "location"),
        ("namespace_add", image | {"encryption_entries": [{"format": "luks2", "key_id": "1"}]}, "KMIP"),
        ("namespace_add", image | {"encryption_entries": [{"format": 7, "key_id": "1"}]}, "format"),
        ("namespace_resize", first | {"new_size": 8}, "size"),
        ("namespace_resize", first | {"new_size": 2**63}, "size"),
        ("namespace_set_qos_limits", first, "limit"),
        ("namespace_add_host", first | {"host_nqn": HOST_NQN}, "visible"),
        ("namespace_delete", first | {"nsid": 0}, "namespace"),
        ("create_listener", listener | {"traddr": "192.0.2"}, "address"),
        ("create_listener", listener | {"traddr": "192.0.2.77"}, "192.0.2.77"),
        ("create_listener", listener | {"adrfam": "ipv6"}, "address"),
        ("create_listener", listener | {"trsvcid": 65536}, "port"),
        ("create_listener", listener | {"trsvcid": lab.gateway.port}, "5500"),
        ("create_listener", listener | {"host_name": "gw 0"}, "host name"),
        ("add_kmip_server_endpoints", {"subsystem_nqn": nqn, "server_name": "../x", "endpoints": endpoints}, "name"),
        ("set_spdk_nvmf_logs", {"extra_log_flags": ["absent"]}, "absent"),
        ("set_gateway_log_level", {"log_level": 7}, "level"),
    ]

    def everything():
        records = stored(lab) | {"omap_version": None}
        return (
            records,
            lab.rbd("ls", "--long"),
            lab.gateway.spdk("nvmf_get_subsystems"),
            lab.gateway.spdk("log_get_flags"),
        )

    before, unexplained = everything(), []
    for method, fields, cause in cases:
        reply = getattr(lab.gateway.raw, method)(**fields)
        if not reply.status or cause.lower() not in reply.error_message.lower() or key[20:40] in reply.error_message:
            unexplained.append((method, fields, reply.status, reply.error_message))
    assert not unexplained, "\n".join(map(str, unexplained))
    assert everything() == before
    host.write(1, 0, bytes(512))
    assert host.execute(host.read_command(1, 16 * MIB // 512, 1)).status == Status.LBA_OUT_OF_RANGE


# The labels that Ceph's alerts and dashboards select on.
UPSTREAM_METRICS = {
    "gateway_info": "spdk_version version addr port name hostname group load_balancing_group",
    "bdev_metadata": "bdev_name pool_name namespace rbd_name block_size",
    **dict.fromkeys(("bdev_reads_completed_total", "bdev_writes_completed_total"), "bdev_name"),
    **dict.fromkeys(("bdev_read_seconds_total", "bdev_write_seconds_total"), "bdev_name"),
    **dict.fromkeys(("bdev_read_bytes_total", "bdev_written_bytes_total", "bdev_capacity_bytes"), "bdev_name"),
    "reactor_seconds_total": "name mode",
    "subsystem_metadata": "nqn serial_number model_number allow_any_host ha_enabled group",
    "subsystem_namespace_metadata": "nqn nsid bdev_name anagrpid rados_namespace_name",
    **dict.fromkeys(("subsystem_namespace_count", "subsystem_namespace_limit"), "nqn"),
    **dict.fromkeys(("subsystem_host_count", "subsystem_listener_count"), "nqn"),
    "host_connection_state": "gw_name nqn host_nqn host_addr",
    "host_keepalive_timeout": "gw_name nqn host_nqn",
    "subsystem_listener_iface_info": "device operstate duplex mac_address",
    "subsystem_listener_iface_speed_bytes": "device",
    "subsystem_listener_iface_nqn_info": "device nqn",
    "rpc_method_seconds": "method",
}


def scrape(gateway):
    with urllib.request.urlopen(f"http://{gateway.addr}:10008/metrics", timeout=30) as reply:
        samples = {}
        for family in text_string_to_metric_families(reply.read().decode()):
            for sample in family.samples:
                samples.setdefault(sample.name.removeprefix("ceph_nvmeof_"), []).append(sample)
    return samples


def test_metrics_have_upstreams_names_and_true_values(lab):
    assert scrape(lab.gateway)["gateway_info"][0].labels["group"] == "_null_"
    awkward = 'a "b" \\ c'
    nqn = lab.subsystem(host=HOST_NQN)
    lab.gateway.api.namespace_add(**new_image(nqn, awkward))
    host = served(lab, lab.gateway.addr, nqn)
    for _ in range(5):
        host.write(1, 0, bytes(4096))
    metrics = scrape(lab.gateway)
    labels = {name: set(metrics[name][0].labels) for name in UPSTREAM_METRICS if name in metrics}
    assert labels == {name: set(names.split()) for name, names in UPSTREAM_METRICS.items()}
    assert metrics["bdev_metadata"][0].labels["rbd_name"] == awkward
    expected = {"bdev_writes_completed_total": 5, "bdev_written_bytes_total": 20480, "bdev_capacity_bytes": 8 * MIB}
    expected |= {"host_connection_state": 1, "subsystem_namespace_count": 1, "host_keepalive_timeout": 0}
    assert {name: metrics[name][0].value for name in expected} == expected
    buckets = [sample for name in metrics if name.endswith("_bucket") and "bdev" in name for sample in metrics[name]]
    assert max(sample.value for sample in buckets) == 5


def test_a_host_that_falls_silent_is_flagged(lab, wait_for):
    export = lab.export(nqn=lab.subsystem(host=HOST_NQN))
    lab.connect(export, keep_alive_s=1, send_keep_alives=False)
    wait_for(lambda: lab.gateway.api.list_hosts(subsystem=export.nqn).hosts[0].disconnected_due_to_keepalive_timeout)
    assert scrape(lab.gateway)["host_keepalive_timeout"][0].value == 1


@pytest.mark.lab(config={"gateway.group": "mapped"})
def test_the_gateway_is_in_the_service_map_under_the_name_that_cephadm_expects(lab, wait_for):
    def metadata():
        found = lab.ceph_json("service", "dump")["services"]["nvmeof"]["daemons"]["gw0"]["metadata"]
        return found["group"] == "mapped" and found

    expected = {"id": "gw0", "pool_name": "rbd", "daemon_type": "gateway"}
    assert expected.items() <= wait_for(metadata, ignore=KeyError, interval_s=0.5).items()
