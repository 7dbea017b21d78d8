"""Virtual machines that live on a card's disks: they boot from them, run under libvirt, and migrate."""

import errno
import os
import uuid

import pytest
from support.card import HOST_NQN, Card
from support.machines import Hypervisor, Qemu
from support.waiting import holds, wait_for

from control.cli.nic import LIBVIRT_MEMORY

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]
# SPDK by itself waits 4 s for each disk's I/O, and then lets the migration go on.
BEYOND_SPDKS_PATIENCE_S = 14


@pytest.fixture
def hypervisor(lab):
    hypervisor = Hypervisor(lab)
    hypervisor.clone_golden_image("root")
    return hypervisor


def wait_for_io(card, *names):
    """Until each disk has completed more reads and writes than can have been in flight."""

    def counts():
        disks = [card.spdk("bdev_get_iostat", name=name)["bdevs"][0] for name in names]
        return [disk[kind] for disk in disks for kind in ("num_read_ops", "num_write_ops")]

    before = counts()
    wait_for(lambda: all(now > then + 40 for now, then in zip(counts(), before, strict=True)), "I/O", 180, (), 0.3)


@pytest.mark.lab(gateways=2)
@pytest.mark.parametrize("front_end", ["vhost-user", "vfio-user"])
def test_a_guest_boots_from_a_clone_and_outlives_a_gateway(lab, hypervisor, front_end):
    card, export = Card(lab).start(), lab.export(image="root")
    name = f"volume-{export.uuid}"
    machine = Qemu(lab, "machine", [card.attach(name, export, front_end=front_end)])
    machine.wait_booted()
    card.wait_state(name, paths=2)
    machine.start_fio("/data")
    wait_for_io(card, name)
    assert card.call("detach", "--name", name, check=False)["status"] == errno.EBUSY
    lab.owner(export).kill()
    wait_for_io(card, name)
    machine.stop_fio()
    machine.run(f"echo {(note := uuid.uuid4())} >/note; sync")
    assert str(note).encode() in lab.image_bytes("root")


def test_libvirt_boots_a_guest_and_plugs_a_disk_in_with_the_printed_xml(lab, hypervisor):
    card, root = Card(lab).start(), lab.export(image="root")
    hypervisor.start_libvirt()
    boot = card.attach("root", root)["libvirt_xml"].replace('"vdb"', '"vda"')
    nvme = card.attach("nvme", lab.export(nqn=root.nqn), front_end="vfio-user")["libvirt_xml"]
    machine = hypervisor.create("machine", LIBVIRT_MEMORY, devices=boot, extras=nvme)
    machine.wait_booted()
    added = card.attach("added", lab.export(nqn=root.nqn))["libvirt_xml"]
    hypervisor.virsh("attach-device", "machine", xml=added)
    machine.start_fio("/data", "/dev/nvme0n1", machine.find_disk("added"))
    wait_for_io(card, "root", "nvme", "added")
    with pytest.raises(RuntimeError, match="ivshmem"):
        hypervisor.virsh("save", "machine", hypervisor.home / "saved")
    machine.stop_fio()
    hypervisor.virsh("detach-device", "machine", xml=added)
    wait_for(lambda: "vdb" not in hypervisor.virsh("domblklist", "machine").stdout, interval_s=1)
    assert card.detach("added")["error_message"] == ""


def test_a_writable_image_is_refused_to_a_second_card_so_no_migration_can_begin(lab):
    here, there = (Card(lab, node).start() for node in (15, 14))
    for name in ("own", "shared"):
        lab.rbd("create", name, "--size=8M")
    here.attach("own", "own")
    assert there.attach("own", "own", check=False)["status"] == errno.EBUSY
    assert there.remains() == []
    here.disk("own").write(0, bytes(512))
    for card in (here, there):
        card.attach("shared", "shared", "--read-only")
        assert card.disk("shared").read(0, 512) == bytes(512)


def test_qemu_refuses_to_migrate_a_guest_with_a_vfio_user_disk(lab):
    volume = Card(lab).start().attach("disk", lab.export(), front_end="vfio-user")
    machine = Qemu(lab, "machine", [volume])
    with pytest.raises(AssertionError, match="Migration is disabled"):
        machine.qmp("migrate", uri=f"file:{machine.home}/state")
    assert machine.is_running() and not (machine.home / "state").exists()
    machine.power_off()

    # Once QEMU refuses by itself, the blocker can go.
    bare = Qemu(lab, "bare", [volume | {"qemu_migration_blocker": []}])
    assert "blocked-reasons" not in bare.qmp("query-migrate")


def begin_migration(lab, source, name, volumes) -> Qemu:
    destination = Qemu(lab, name, volumes, "-incoming", "defer")
    destination.qmp("migrate-incoming", uri=(address := f"unix:{destination.home}/migration"))
    source.qmp("migrate-set-parameters", **{"downtime-limit": 2000})
    source.qmp("migrate", uri=address)
    return destination


def finish_migration(source, destination, card):
    wait_for(destination.is_running, "the migration", 240, interval_s=0.5)
    source.power_off()
    wait_for_io(card, "root", "secret")


def test_a_guest_migrates_between_two_cards_and_never_ahead_of_its_io(lab, hypervisor):
    here, there = (Card(lab, node).start({"nic.host_nqn": f"{HOST_NQN}{node}"}) for node in (15, 14))
    root, key = lab.export(image="root"), os.urandom(64)
    secret, volumes = lab.export(nqn=root.nqn), {}
    for card in (here, there):
        encryption = ("--key-file", card.key("key", key), "--init-encryption")
        volumes[card] = [card.attach("root", root), card.attach("secret", secret, *encryption)]
    first = Qemu(lab, "first", volumes[here])
    first.wait_booted()
    first.start_fio("/data", first.find_disk("secret"))
    wait_for_io(here, "root", "secret")
    second = begin_migration(lab, first, "second", volumes[there])
    finish_migration(first, second, there)

    # The way back, while the source's card holds I/O that it cannot send.
    there.node.drop_hosts()
    wait_for(lambda: there.spdk("bdev_get_bdevs", name="root")[0]["driver_specific"]["waiting_ios"], "I/O to wait")
    third = begin_migration(lab, second, "third", volumes[here])
    wait_for(lambda: not second.is_running(), "the guest to stop", 240, interval_s=0.5)
    assert holds(lambda: third.qmp("query-status")["status"] == "inmigrate", BEYOND_SPDKS_PATIENCE_S)
    there.node.heal()
    finish_migration(second, third, here)
    third.stop_fio()
