"""A clone whose parent is flattened or migrated while it is exported, after which the old data is removed."""

import random
import struct

import pytest
from support.direct import BLOCK, OBJECT, Disk
from support.modelled import Layout, ModelledImage

SIZE = 6 * OBJECT


@pytest.mark.parametrize(
    "direct", [pytest.param(each, marks=pytest.mark.lab(config={"spdk.direct_path": each})) for each in (True, False)]
)
def test_reads_and_copy_ups_find_the_parents_data_and_zeros(lab, direct):
    """The flatten makes no objects for the zeros, which hide older data."""
    oldest = ModelledImage(lab, "oldest", Layout(), SIZE)
    oldest.write(0, random.Random(0).randbytes(SIZE))
    grandparent = ModelledImage(lab, "grandparent", Layout(), parent=oldest)
    grandparent.write(OBJECT, bytes(2 * OBJECT) + random.Random(1).randbytes(2 * OBJECT))
    parent = ModelledImage(lab, "parent", Layout(), parent=grandparent)
    clone = ModelledImage(lab, "clone", Layout(), parent=parent)
    disk = Disk(lab, clone.name)
    clone.check_read(0, disk.read(0, BLOCK))

    parent.flatten()
    parent.remove_origin()
    grandparent.remove()
    for offset in (OBJECT, 3 * OBJECT):
        disk.write(offset, b"n" * BLOCK)
        clone.data[offset : offset + BLOCK] = b"n" * BLOCK
    for offset in range(0, SIZE, OBJECT):
        clone.check_read(offset, disk.read(offset, OBJECT))
    clone.verify()


@pytest.mark.long
def test_a_copy_up_finds_zeros_while_a_flatten_removes_the_grandparent(lab):
    """The flatten is done by hand, to stop before its last step. It has no data to copy."""
    oldest = ModelledImage(lab, "oldest", Layout(), OBJECT)
    oldest.write(0, b"o" * OBJECT)
    grandparent = ModelledImage(lab, "grandparent", Layout(), parent=oldest)
    grandparent.write(0, bytes(OBJECT))
    parent = ModelledImage(lab, "parent", Layout(), parent=grandparent)
    disk = Disk(lab, ModelledImage(lab, "clone", Layout(), parent=parent).name)

    with grandparent.open() as above, parent.open() as flattened:
        child = struct.pack("<qI", lab.ioctx.get_pool_id(), len(flattened.id())) + flattened.id().encode() + bytes(4)
        arguments = struct.pack("<QBBI", above.snap_get_id(parent.origin), 2, 1, len(child)) + child
        lab.ioctx.execute(f"rbd_header.{above.id()}", "rbd", "child_detach", arguments)
    grandparent.remove()
    disk.write(0, b"n" * BLOCK)
    assert disk.read(0, 2 * BLOCK) == b"n" * BLOCK + bytes(BLOCK)


@pytest.mark.long
@pytest.mark.parametrize("options", [(), ("--flatten",)])
def test_reads_and_copy_ups_follow_a_migration_of_the_parent(lab, options):
    """The clone's users hear only that it is prepared."""
    oldest = ModelledImage(lab, "oldest", Layout(), SIZE)
    oldest.write(0, random.Random(0).randbytes(5 * OBJECT))
    parent = ModelledImage(lab, "parent", Layout(), parent=oldest)
    parent.write(OBJECT, bytes(OBJECT) + random.Random(1).randbytes(2 * OBJECT))
    clone = ModelledImage(lab, "clone", Layout(), parent=parent)
    disk = Disk(lab, clone.name)
    for step in (("prepare", *options, "parent"), ("execute", "--no-progress"), ("commit", "--no-progress", "--force")):
        lab.rbd("migration", *step, "moved", "--rbd-default-clone-format=2")
        for offset in range(0, SIZE, OBJECT):
            clone.check_read(offset, disk.read(offset, OBJECT))
    for offset in range(0, SIZE, OBJECT):
        disk.write(offset, b"n" * BLOCK)
        clone.data[offset : offset + BLOCK] = b"n" * BLOCK
    clone.verify()
