"""The agent's SNAP front ends, against a stand-in: there is no BlueField in the lab."""

import errno
import os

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
