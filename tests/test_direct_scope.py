"""Which images go direct, and what the operator is told about the others."""

import functools
import random

import pytest
import rbd
from support.direct import (
    BLOCK,
    KIB,
    MIB,
    OBJECT,
    Disk,
    assert_object_map_is_right,
    assert_stays_on_librbd,
    create_image,
    export_encrypted,
)
from support.nvme import Status
from support.waiting import wait_for

DATA = random.Random(0).randbytes(4 * KIB)


def test_a_default_image_goes_direct(lab):
    lab.rbd("create", "--size=16M", "image")
    disk, data = Disk(lab, "image", block_size=512), random.Random(1).randbytes(MIB)
    assert (disk.path.direct, disk.path.reason) == (True, "")
    assert disk.read_until_direct(8 * MIB, 4 * KIB) == bytes(4 * KIB)  # No such object.
    across = 4 * MIB - 3 * BLOCK
    disk.write_until_direct(data, across)
    assert disk.read_until_direct(across, MIB) == data
    assert disk.read_until_direct(across + MIB - BLOCK, 2 * BLOCK) == data[-BLOCK:] + bytes(BLOCK)  # Past its end.
    assert lab.image_bytes("image") == bytes(across) + data + bytes(15 * MIB - across)
    (shown,) = lab.gateway.api.list_data_paths().namespaces
    assert (shown.direct, shown.direct_ios, shown.librbd_ios) == (True, disk.path.direct_ios, disk.path.librbd_ios)


def test_writes_with_digests_go_direct_however_they_are_cut(lab):
    """The OSD gets the host's digest as its CRC, and would refuse that of a part or of an earlier write for ever."""
    lab.rbd("create", "--size=16M", "image")
    disk, generator = Disk(lab, "image", {"digests": True, "timeout_s": 10}), random.Random(2)
    disk.write_until_direct(DATA, 0, 4 * MIB)
    disk.host.queues[1].max_data = 64 * KIB
    in_capsule, one_pdu, many_pdus, two_objects = (0, BLOCK), (0, 64 * KIB), (0, MIB), (4 * MIB - BLOCK, 4 * KIB)
    for offset, length in [in_capsule, one_pdu, many_pdus, two_objects] * 2:
        data = generator.randbytes(length)
        assert disk.goes_direct(functools.partial(disk.write, offset, data))
        assert disk.read(offset, length) == data


def test_rados_namespaces_are_kept_apart(lab):
    lab.rbd("namespace", "create", "rbd/tenant")
    lab.rbd("create", "--size=4M", "rbd/tenant/image")
    disk = Disk(lab, "image", rados_namespace_name="tenant")
    disk.write_until_direct(DATA[::-1], 0)
    assert disk.goes_direct(lambda: disk.write(0, DATA))
    assert disk.read_until_direct(0, len(DATA)) == lab.image_bytes("rbd/tenant/image")[: len(DATA)] == DATA


def test_a_shrunk_image_refuses_io_past_its_end(lab):
    disk = Disk(lab, create_image(lab, "image"))
    disk.write_until_direct(DATA, OBJECT + 8 * KIB)
    lab.rbd("resize", "--allow-shrink", f"--size={OBJECT + 8 * KIB}B", "image")
    read = disk.host.read_command(disk.nsid, (OBJECT + 8 * KIB) // BLOCK, 1)
    assert disk.host.execute(read).status == Status.LBA_OUT_OF_RANGE
    assert disk.start_write(OBJECT + 8 * KIB, DATA).result(60).status == Status.LBA_OUT_OF_RANGE


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--stripe-unit=64K", "--stripe-count=2"], "striped"),
        (["--image-feature=exclusive-lock,journaling"], "journaling"),
    ],
)
def test_unusual_layouts_stay_on_librbd(lab, options, reason):
    lab.rbd("create", "--size=16M", *options, "image")
    assert_stays_on_librbd(Disk(lab, "image"), reason)


def test_settings_take_an_image_off_the_direct_path_and_back(lab):
    disk = Disk(lab, create_image(lab, "image"))
    for name, value in [("rbd_qos_iops_limit", "100000"), ("rbd_read_from_replica_policy", "balance")]:
        disk.write_until_direct(DATA, 0)
        lab.rbd("config", "image", "set", "image", name, value)
        assert_stays_on_librbd(disk, name)
        lab.rbd("config", "image", "remove", "image", name)
    disk.write_until_direct(DATA, 0)


def test_a_mirrored_image_goes_direct_while_it_is_the_primary(lab):
    lab.rbd("mirror", "pool", "enable", "rbd", "image")
    lab.rbd("mirror", "pool", "peer", "add", "rbd", "client.admin@elsewhere")
    disk = Disk(lab, create_image(lab, "image"))
    disk.write_until_direct(DATA, 0, OBJECT)
    lab.rbd("mirror", "image", "enable", "image", "snapshot")
    disk.write_until_direct(DATA[::-1], 0)
    with lab.image("image") as image:
        taken = image.mirror_image_create_snapshot()
    disk.write_until_direct(DATA, 0)
    lab.rbd("mirror", "image", "demote", "image")
    assert disk.start_write(0, DATA[::-1]).result(60).status == Status.WRITE_PROTECTED
    wait_for(lambda: "not the primary" in disk.path.reason, "the demotion to show")
    assert disk.read(0, len(DATA)) == DATA
    lab.rbd("mirror", "image", "promote", "image")
    disk.write_until_direct(DATA, 2 * OBJECT)
    assert_object_map_is_right(lab, "image")
    with lab.image("image") as image:
        image.set_snap_by_id(taken)
        assert image.read(0, len(DATA)) + image.read(2 * OBJECT, BLOCK) == DATA[::-1] + bytes(BLOCK)


def test_an_encrypted_image_never_goes_direct(lab):
    with lab.image(create_image(lab, "secret", 32 * MIB)) as image:
        image.encryption_format(rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "passphrase")
    host, nsid = export_encrypted(lab, "secret")
    for _ in range(40):
        host.write(nsid, 0, DATA)
        assert host.read(nsid, 0, len(DATA) // BLOCK) == DATA
    (info,) = lab.gateway.spdk("bdev_rbd_get_images", name="secret")
    assert (info["direct"], info["direct_reason"], info["direct_ios"]) == (False, "the image is encrypted", 0)
    assert DATA[:64] not in lab.image_bytes("secret")


@pytest.mark.long
def test_a_replicated_data_pool_goes_direct(lab):
    lab.ceph("osd", "pool", "create", "data", "4")
    lab.rbd("create", "--size=4M", "--data-pool=data", "replicated")
    disk = Disk(lab, "replicated")
    disk.write_until_direct(DATA[::-1], 0)
    assert disk.goes_direct(lambda: disk.write(0, DATA))
    assert lab.image_bytes("replicated")[: len(DATA)] == DATA


@pytest.mark.lab(config={"spdk.direct_path": False})
def test_one_setting_turns_it_off(lab):
    assert_stays_on_librbd(Disk(lab, create_image(lab, "image")), "direct_path is off")
