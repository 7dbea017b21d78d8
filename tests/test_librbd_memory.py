"""What a few small commands can make librbd do: copy a clone's objects up, and encrypt gigabytes of zeros."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import rbd
from support.credentials import KeyServer
from support.direct import BLOCK, KIB, MIB, Disk
from support.management import served

GIB = 1 << 30
OBJECT = 4 * MIB
LUKS = pytest.mark.lab(store="bluestore", config={"kmip.cert_dir": "/lab/shared/{server_name}"})


def growth_mib(gateway, action):
    """How far the target's resident memory rises at most during the action."""
    process = Path(f"/proc/{gateway.target_pid}")

    def peak_mib():
        return int((process / "status").read_text().split("VmHWM:")[1].split()[0]) >> 10

    (process / "clear_refs").write_text("5")
    before = peak_mib()
    action()
    return peak_mib() - before


@pytest.mark.long
@pytest.mark.parametrize("how", ["deallocate", "writes"])
def test_copy_ups_take_bounded_memory(lab, how):
    objects, data = 192, os.urandom(OBJECT)
    rbd.RBD().create(lab.ioctx, "parent", objects * OBJECT)
    with lab.image("parent") as parent:
        for number in range(objects):
            parent.write(data, number * OBJECT)
        parent.create_snap("golden")
    rbd.RBD().clone(lab.ioctx, "parent", "golden", lab.ioctx, "clone", clone_format=2)
    lab.rbd("snap", "create", "clone@daily")  # So that even a whole object is copied up before it is discarded.
    lab.disturb_cluster()
    disk = Disk(lab, "clone", {"io_queues": 2, "timeout_s": 240})

    def change():
        if how == "deallocate":
            blocks = 8 * OBJECT // BLOCK
            disk.host.deallocate(disk.nsid, *((number * blocks, blocks) for number in range(objects // 8)))
        else:
            writes = [disk.start_write(number * OBJECT, bytes(4 * KIB), 1 + number % 2) for number in range(objects)]
            assert {each.result(240).status for each in writes} == {0}

    assert growth_mib(lab.gateway, change) < 256
    for number in range(0, objects, 7):
        rest = data[4 * KIB : 8 * KIB] if how == "writes" else bytes(4 * KIB)
        assert disk.read(number * OBJECT, 8 * KIB) == bytes(4 * KIB) + rest


@pytest.fixture
def export_luks(lab):
    """Exports an image whose layers have these formats, and returns a host."""
    server = KeyServer(lab.shared / "keys")
    lab.cleanups.callback(server.stop)
    server.start()

    def export(image, *formats):
        nqn, key = lab.subsystem(), server.store("passphrase")
        lab.gateway.cli("subsystem", "add_kmip_server_endpoint", "-n", nqn, "-s", "keys", "-a", server.address)
        entries = [{"format": each, "key_id": key} for each in formats]
        lab.export(image=image, nqn=nqn, encryption_entries=entries)
        return served(lab, lab.gateway.addr, nqn, 1)

    return export


def format_luks(lab, name):
    with lab.image(name) as image:
        image.encryption_format(rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "passphrase")


def stored_bytes(lab, name):
    with lab.image(name, read_only=True) as image:
        prefix = image.block_name_prefix()
    return sum(each.stat()[0] for each in lab.ioctx.list_objects() if each.key.startswith(prefix))


def read(host, offset, length=256 * KIB):
    return host.read(1, offset // BLOCK, length // BLOCK)


@pytest.mark.long
@LUKS
@pytest.mark.parametrize("features", [None, rbd.RBD_FEATURE_LAYERING], ids=["object-map", "plain"])
def test_deallocating_encrypted_blocks_zeroes_them_and_allocates_nothing(lab, export_luks, features):
    rbd.RBD().create(lab.ioctx, "secret", 4 * GIB, features=features)
    format_luks(lab, "secret")
    host, data = export_luks("secret", "luks1"), os.urandom(256 * KIB)
    host.timeout_s = 240
    offsets = [0, OBJECT - 128 * KIB, 8 * MIB - 128 * KIB, GIB - 128 * KIB, 2 * GIB + 512, 3 * GIB - 128 * KIB]
    for offset in offsets:
        host.write(1, offset // BLOCK, data)
    host.write(1, 64 * MIB // BLOCK, (data[: 4 * KIB] + bytes(4 * KIB)) * 128)
    before = stored_bytes(lab, "secret")

    ranges = [(1, GIB // BLOCK - 1), *((GIB // BLOCK + n * 128 * MIB // BLOCK, 128 * MIB // BLOCK) for n in range(16))]
    assert growth_mib(lab.gateway, lambda: host.deallocate(1, *ranges)) < 256
    assert stored_bytes(lab, "secret") < before + 4 * KIB  # The OSD allocates in such units.
    assert read(host, 0) == data[:BLOCK] + bytes(256 * KIB - BLOCK)
    assert all(read(host, offset) == bytes(256 * KIB) for offset in offsets[1:-1])
    assert read(host, 64 * MIB, MIB) == bytes(MIB)
    assert read(host, offsets[-1]) == bytes(128 * KIB) + data[128 * KIB :]
    assert host.identify_namespace(1).dlfeat & 7 == 0  # A hole may read as anything.


@pytest.mark.long
@LUKS
def test_write_zeroes_on_an_encrypted_image_is_stored_and_takes_bounded_memory(lab, export_luks):
    rbd.RBD().create(lab.ioctx, "secret", GIB)
    format_luks(lab, "secret")
    host, before, blocks = export_luks("secret", "luks1"), stored_bytes(lab, "secret"), 32 * MIB // BLOCK

    def zero():
        commands = [host.submit(host.write_zeroes_command(1, number * blocks, blocks)) for number in range(16)]
        assert {each.result(240).status for each in commands} == {0}

    assert growth_mib(lab.gateway, zero) < 256
    assert stored_bytes(lab, "secret") == before + 512 * MIB


@pytest.mark.long
@LUKS
@pytest.mark.parametrize("formats", [["luks1"], ["luks1", "luks1"]], ids=["plain-parent", "encrypted-parent"])
def test_deallocating_an_encrypted_clone_hides_its_parents_data(lab, export_luks, formats):
    offsets, data = [0, 20 * MIB - 128 * KIB, 41 * MIB], os.urandom(256 * KIB)
    rbd.RBD().create(lab.ioctx, "parent", 96 * MIB)
    with lab.image("parent") as parent:
        if len(formats) == 2:
            parent.encryption_format(rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "passphrase")
        for offset in offsets:
            parent.write(data, offset)
        parent.create_snap("golden")
    rbd.RBD().clone(lab.ioctx, "parent", "golden", lab.ioctx, "clone", clone_format=2)
    format_luks(lab, "clone")
    host = export_luks("clone", *formats)
    assert all(read(host, offset) == data for offset in offsets)
    host.deallocate(1, (0, 64 * MIB // BLOCK))
    assert all(read(host, offset) == bytes(256 * KIB) for offset in offsets)


@pytest.mark.long
@LUKS
def test_an_encrypted_clone_can_be_snapshotted_while_it_is_deallocated(lab, export_luks):
    """Its parent has no object map, so librbd has to ask the OSDs what that holds."""
    offsets, data = [0, 20 * MIB - 128 * KIB, 501 * MIB], os.urandom(256 * KIB)
    rbd.RBD().create(lab.ioctx, "parent", GIB, features=rbd.RBD_FEATURE_LAYERING)
    with lab.image("parent") as parent:
        for offset in offsets:
            parent.write(data, offset)
        parent.create_snap("golden")
    lab.rbd(
        "clone",
        "--rbd-default-clone-format=2",
        "--image-feature=layering,exclusive-lock,object-map,fast-diff",
        "parent@golden",
        "clone",
    )
    format_luks(lab, "clone")
    host = export_luks("clone", "luks1")
    host.write(1, 300 * MIB // BLOCK, data)
    with ThreadPoolExecutor(1) as pool:
        snapshots = pool.submit(lambda: [lab.rbd("snap", "create", f"clone@{number}") for number in range(5)])
        while not snapshots.done():
            host.deallocate(1, (0, 1000 * MIB // BLOCK))
    snapshots.result()
    assert all(read(host, offset) == bytes(256 * KIB) for offset in [*offsets, 300 * MIB])


@pytest.mark.long
@LUKS
def test_short_deallocations_of_encrypted_blocks_take_short_shares(lab, export_luks):
    """Or they would go a few at a time, with the namespace's writes waiting behind them."""
    rbd.RBD().create(lab.ioctx, "secret", 64 * MIB)
    format_luks(lab, "secret")
    host = export_luks("secret", "luks1")
    host.write(1, 0, os.urandom(256 * KIB))
    host.deallocate(1, *((8 * number, 8) for number in range(16)))
    assert read(host, 0, 64 * KIB) == bytes(64 * KIB)
    (image,) = lab.gateway.spdk("bdev_rbd_get_images")
    assert not image["waits"].get("librbd_share")
