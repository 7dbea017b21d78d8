"""Reservations are stored before they are acknowledged, and follow their namespace everywhere."""

import concurrent.futures
import json
import struct

import pytest
import rbd
from support.nvme import Command, Io, Status

WRITE_EXCLUSIVE, EXCLUSIVE_ACCESS, WRITE_EXCLUSIVE_ALL_REGISTRANTS = 1, 2, 5
PREEMPT_AND_ABORT = 2
BIG_KEY = (1 << 64) - 3
BLOCK = b"x" * 512


def hosts_of(lab, export, gateway=None):
    return [lab.connect(export, gateway, host_nqn=f"nqn.2016-06.io.spdk:{name}") for name in ("first", "second")]


def write_status(host, nsid):
    return host.execute(host.write_command(nsid, 0, BLOCK)).status


def reserve(lab, export, kind=WRITE_EXCLUSIVE, persist=None):
    first, second = hosts_of(lab, export)
    first.register(export.nsid, BIG_KEY, persist=persist)
    second.register(export.nsid, 2)
    first.acquire(export.nsid, BIG_KEY, kind)
    return first, second


def assert_first_holds(lab, export, gateway=None):
    first, second = hosts_of(lab, export, gateway)
    assert write_status(second, export.nsid) == Status.RESERVATION_CONFLICT
    first.write(export.nsid, 0, BLOCK)
    report = second.reservations(export.nsid)
    assert (report.keys, report.holders) == ({first.host_id: BIG_KEY, second.host_id: 2}, {first.host_id})
    return report


def test_a_reservation_stops_every_kind_of_change(lab):
    export = lab.export()
    (_, second), nsid = reserve(lab, export), export.nsid
    changes = [
        second.write_command(nsid, 0, BLOCK),
        Command(Io.WRITE_ZEROES, nsid),
        Command(Io.DATASET_MANAGEMENT, nsid, (0, 4), struct.pack("<4xIQ", 8, 0)),
        Command(Io.COPY, nsid, (1, 0, 0), bytes(32)),
    ]
    assert {second.execute(command).status for command in changes} == {Status.RESERVATION_CONFLICT}
    assert second.compare_and_write(nsid, 0, bytes(512), BLOCK) == (Status.RESERVATION_CONFLICT,) * 2
    assert second.read(nsid, 0, 1) == bytes(512)


def test_nothing_is_acknowledged_before_it_is_stored(lab):
    export = lab.export()
    host = lab.connect(export)
    with lab.osds_paused():
        register = host.submit(Command(Io.RESERVATION_REGISTER, export.nsid, (0,), struct.pack("<QQ", 0, 7)))
        assert not concurrent.futures.wait([register], 1).done
        assert host.namespaces() == [export.nsid], "the reactors are still running"
    assert register.result(60).status == 0
    with lab.image(export.image) as image:
        assert [each["rkey"] for each in json.loads(image.metadata_get("reservation_key"))["registrants"]] == [7]


@pytest.mark.lab(gateways=2)
def test_reservations_follow_a_failover_and_a_failback(lab, wait_for):
    export = lab.export()
    home, nsid = lab.owner(export), export.nsid
    before = reserve(lab, export, EXCLUSIVE_ACCESS)[0].reservations(nsid)
    home.kill()
    peer = lab.owner(export, [each for each in lab.gateways if each is not home])
    assert assert_first_holds(lab, export, peer) == before
    hosts_of(lab, export, peer)[1].acquire(nsid, 2, WRITE_EXCLUSIVE, action=PREEMPT_AND_ABORT, preempted=BIG_KEY)
    home.start()
    first, second = hosts_of(lab, export, home)
    lab.owner(export, [home])
    assert (write_status(first, nsid), write_status(second, nsid)) == (Status.RESERVATION_CONFLICT, 0)
    second.release(nsid, 2, clear=True)
    home.stop()
    first, _ = hosts_of(lab, export, lab.owner(export, [peer]))
    assert (write_status(first, nsid), first.reservations(nsid).keys) == (0, {})


def test_reservations_survive_a_restart_and_belong_to_one_namespace(lab):
    export = lab.export()
    twin = lab.export(image=export.image, force=True)
    reserve(lab, export, persist=True)
    shared = reserve(lab, twin, WRITE_EXCLUSIVE_ALL_REGISTRANTS)[0].reservations(twin.nsid)
    with lab.image(export.image) as image:
        image.create_snap("base")
        image.protect_snap("base")
    rbd.RBD().clone(lab.ioctx, export.image, "base", lab.ioctx, "clone")
    with lab.image("clone") as clone:
        clone.metadata_remove("NVME_IMAGE_IDENTIFICATION")
    clone = lab.export(image="clone")
    lab.gateway.kill()
    lab.gateway.start()
    assert assert_first_holds(lab, export).persists
    assert lab.connect(twin).reservations(twin.nsid) == shared
    assert write_status(lab.connect(twin), twin.nsid) == Status.RESERVATION_CONFLICT
    assert lab.connect(clone).reservations(clone.nsid).keys == {}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "[]",
        lambda text: text + " " * 5000,
        lambda text: json.dumps(json.loads(text) | {"rtype": 77}),
        lambda text: json.dumps(json.loads(text) | {"registrants": json.loads(text)["registrants"] * 9}),
    ],
    ids=["cut", "array", "long", "type", "registrants"],
)
def test_a_damaged_record_falls_back_on_its_copy(lab, damage):
    export = lab.export()
    reserve(lab, export)
    lab.gateway.spdk("bdev_rbd_withdraw", name=f"bdev_{export.uuid}")
    with lab.image(export.image) as image:
        image.metadata_set("reservation_key", damage(image.metadata_get("reservation_key")))
    lab.gateway.spdk("bdev_rbd_serve", name=f"bdev_{export.uuid}", fenced=[])
    assert_first_holds(lab, export)


def test_a_namespace_that_is_deleted_and_added_again_starts_unreserved(lab):
    export = lab.export()
    reserve(lab, export, persist=True)
    lab.gateway.api.namespace_delete(subsystem_nqn=export.nqn, nsid=export.nsid)
    export = lab.export(image=export.image, uuid=export.uuid)
    assert lab.connect(export).reservations(export.nsid).keys == {}


def test_upstreams_target_and_ours_read_each_others_reservations(lab, wait_for):
    export = lab.export()
    reserve(lab, export, persist=True)
    name, nsid = f"bdev_{export.uuid}", export.nsid
    lab.gateway.spdk("bdev_rbd_withdraw", name=name)

    command = ["/opt/stock/nvmf_tgt", "--no-huge", "-s", "1024", "--interrupt-mode", "-r", "/var/tmp/spdk.sock"]
    stock = lab.add_gateway(image="lab-tools", command=command)
    wait_for(lambda: stock.spdk("framework_wait_init"), ignore=OSError)
    stock.spdk("nvmf_create_transport", trtype="tcp")
    stock.spdk("bdev_rbd_register_cluster", name="ceph", user_id="nvmeof")
    image = {"cluster_name": "ceph", "pool_name": lab.pool, "rbd_name": export.image, "block_size": 512}
    stock.spdk("bdev_rbd_create", name=name, uuid=export.uuid, passphrase=[], encryption_format=[], **image)
    stock.spdk("nvmf_create_subsystem", nqn=export.nqn, allow_any_host=True)
    stock.spdk("nvmf_subsystem_add_ns", nqn=export.nqn, namespace={"bdev_name": name, "ptpl_file": "PTPL"})
    address = {"trtype": "tcp", "adrfam": "ipv4", "traddr": stock.addr, "trsvcid": "4420"}
    stock.spdk("nvmf_subsystem_add_listener", nqn=export.nqn, listen_address=address)
    assert_first_holds(lab, export, stock)
    hosts_of(lab, export, stock)[1].acquire(nsid, 2, EXCLUSIVE_ACCESS, action=1, preempted=BIG_KEY)
    stock.stop()

    lab.gateway.spdk("bdev_rbd_serve", name=name, fenced=[])
    first, second = hosts_of(lab, export, lab.gateway)
    report = second.reservations(nsid)
    assert (report.type, report.keys, report.holders) == (EXCLUSIVE_ACCESS, {second.host_id: 2}, {second.host_id})
    assert first.execute(first.read_command(nsid, 0, 1)).status == Status.RESERVATION_CONFLICT
