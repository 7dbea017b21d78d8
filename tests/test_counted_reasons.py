"""The operator sees why requests left the direct path or failed, and why connections to OSDs ended."""

import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.card import Card
from support.direct import KIB, Disk, create_image
from support.nvme import Status
from support.waiting import wait_for

DATA = b"x" * 4 * KIB


def counted(address, port, name, **labels):
    """A metric's values by reason."""
    text = urllib.request.urlopen(f"http://{address}:{port}/metrics", timeout=30).read().decode()
    return {
        sample.labels["reason"]: sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"ceph_nvmeof_{name}_total" and labels.items() <= sample.labels.items()
    }


def test_a_gateway_shows_each_reason_with_its_count(lab):
    gateway = lab.gateway
    disk = Disk(lab, create_image(lab, "busy"))
    read_only = Disk(lab, create_image(lab, "protected"), nqn=disk.export.nqn, read_only=True)
    disk.write_until_direct(DATA, 0)
    for _ in range(3):
        disk.host.deallocate(disk.nsid, (1024, 8))
    for _ in range(2):
        assert read_only.start_write(0, DATA).result(30).status == Status.WRITE_PROTECTED

    busy, protected = gateway.api.list_data_paths().namespaces
    assert (busy.fallbacks["operation"], sum(busy.fallbacks.values())) == (3, busy.librbd_ios)
    assert (dict(busy.failures), dict(protected.failures)) == ({}, {"write_protected": 2})
    table = gateway.cli("namespace", "list_data_paths").stdout
    assert "operation: 3" in table and "write_protected: 2" in table
    assert gateway.cli_json("namespace", "list_data_paths")["namespaces"][1]["failures"] == {"write_protected": "2"}
    for each, shown in ((disk, busy), (read_only, protected)):
        for kind in ("fallbacks", "failures"):
            found = counted(gateway.addr, 10008, f"bdev_{kind}", bdev_name=f"bdev_{each.export.uuid}")
            assert found == dict(getattr(shown, kind))

    def events():
        return sum(counted(gateway.addr, 10008, "osd_connection_events").values())

    before = events()
    disk.read_until_direct(0, len(DATA))
    lab.ceph("osd", "down", "0")
    wait_for(lambda: disk.read(0, len(DATA)) and events() > before)


@pytest.mark.lab(gateways=0)
def test_a_card_shows_them_for_its_images(lab):
    card = Card(lab).start()
    card.attach("local", create_image(lab, "local"))
    disk = card.disk("local")
    for _ in range(3):
        disk.write_zeroes(0, len(DATA))
    assert counted(card.node.addr, 10009, "nic_volume_fallbacks", volume="local")["operation"] == 3
