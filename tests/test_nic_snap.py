"""The agent's SNAP front ends, against a stand-in: there is no BlueField in the lab."""

import errno
import os
import shutil

import pytest
from support.card import Card
from support.snap import FOREIGN_FUNCTION, NVME_FUNCTIONS, VIRTIO_FUNCTION, Snap
from support.waiting import wait_for

DATA = os.urandom(8192)


def start(lab):
    card = Card(lab)
    snap = Snap(card)
    card.start({"nic.snap_socket": snap.socket}, wait=False)
    snap.start()
    card.wait_ready()
    return card, snap


def test_snap_serves_both_kinds_of_disk_and_is_called_in_order(lab):
    card, snap = start(lab)
    plain = lab.export()
    secret, virtio = lab.export(nqn=plain.nqn), lab.export(nqn=plain.nqn)
    function = card.attach("plain", plain, front_end="snap-nvme")["device"]
    assert function == NVME_FUNCTIONS[0]
    assert [call for call in snap.history if not call.endswith("_list")] == [
        "nvme_subsystem_create",
        "nvme_namespace_create",
        "nvme_controller_create",
        "nvme_controller_attach_ns",
        "nvme_controller_resume",
    ]
    busy = card.attach("other", secret, "--device", FOREIGN_FUNCTION, front_end="snap-nvme", check=False)
    assert busy["status"] == errno.EADDRINUSE
    key = ("--key-file", card.key("key", os.urandom(64)), "--init-encryption")
    card.attach("secret", secret, "--device", function, *key, front_end="snap-nvme")
    card.attach("virtio", virtio, front_end="snap-virtio-blk")
    disks = {(function, 1): plain, (function, 2): secret, (VIRTIO_FUNCTION, 1): virtio}
    for (device, nsid), export in disks.items():
        snap.host(device).write(nsid, 0, DATA)
        assert (DATA in lab.image_bytes(export.image)) == (export is not secret)

    assert not snap.relay_admits_a_host_without_keys("secret")
    relay_keys = [file.read_text() for file in (card.keys / ".relay").iterdir()]
    assert len(set(relay_keys)) == 2 and not any(key[10:-1] in card.node.logs() for key in relay_keys)

    volumes = card.volumes()
    snap.stop()
    snap.start()
    card.wait_ready()
    wait_for(lambda: card.volumes() == volumes)
    for (device, nsid), export in disks.items():
        host = snap.host(device)
        assert (str(host.namespace_uuid(nsid)), host.read(nsid, 0, 16)) == (export.uuid, DATA)

    for name in volumes:
        assert card.detach(name)["error_message"] == ""
    assert snap.violations == []
    assert card.remains() == snap.spdk("bdev_get_bdevs") == snap.calls.virtio_blk_controller_list() == []
    assert snap.calls.nvme_subsystem_list()[0]["namespaces"] == []
    assert snap.spdk("keyring_get_keys") == list((card.keys / ".relay").iterdir()) == []


@pytest.mark.long
def test_the_relay_outlives_our_application_and_its_key_files(lab):
    card, snap = start(lab)
    key = ("--key-file", card.key("key", os.urandom(64)), "--init-encryption")
    host = snap.host(card.attach("secret", lab.export(), *key, front_end="snap-nvme")["device"])
    host.write(1, 0, DATA)
    card.kill("nic_tgt")
    assert host.read(1, 0, 16) == DATA
    shutil.rmtree(card.keys / ".relay")
    for program in ("nvmeof-nic", "nic_tgt"):
        card.kill(program)
        card.wait_state("secret")
        assert host.read(1, 0, 16) == DATA
        assert not snap.relay_admits_a_host_without_keys("secret")
    assert snap.violations == []


@pytest.mark.long
@pytest.mark.lab(gateways=2)
def test_snap_follows_each_gateway_in_turn_and_an_agent_restart(lab):
    card, snap = start(lab)
    export = lab.export()
    host = snap.host(card.attach("data", export, front_end="snap-nvme")["device"])
    assert host.block_size(1) == 512  # Now, since the stand-in passes an identify on to a gateway.
    for lba in (0, 16, 32):
        card.wait_state("data", paths=2)
        owner = lab.owner(export)
        owner.kill()
        host.write(1, lba, DATA)
        owner.start()
    card.kill("nvmeof-nic")
    card.wait_state("data", paths=2)
    assert host.read(1, 0, 48) == DATA * 3
    assert snap.violations == []
