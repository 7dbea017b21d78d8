"""A clone whose ancestor is flattened or migrated while it is exported, after which the old data is removed."""

import concurrent.futures
import contextlib
import json
import random
import struct

import pytest
import rbd
from support.cold import ColdPool
from support.direct import BLOCK, OBJECT, Disk, export_encrypted
from support.modelled import Layout, ModelledImage
from support.nvme import NvmeError
from support.waiting import wait_for

SIZE = 6 * OBJECT
ON_BOTH_PATHS = pytest.mark.parametrize(
    "direct", [pytest.param(each, marks=pytest.mark.lab(config={"spdk.direct_path": each})) for each in (True, False)]
)
MIGRATION_STEPS = ("prepare", "execute", "commit")


def migrate(lab, name, steps=MIGRATION_STEPS):
    arguments = {"prepare": [name], "execute": ["--no-progress"], "commit": ["--no-progress", "--force"]}
    for step in steps:
        lab.rbd("migration", step, *arguments[step], f"{name}-moved", "--rbd-default-clone-format=2")


def make_line(lab, *names):
    """Each ancestor has an object of its own, and the oldest has the rest."""
    line = [ModelledImage(lab, names[0], Layout(), SIZE)]
    line[0].write(0, random.Random(0).randbytes(SIZE))
    for number, name in enumerate(names[1:], 1):
        line[-1].write(number * OBJECT, random.Random(number).randbytes(OBJECT))
        line.append(ModelledImage(lab, name, Layout(), parent=line[-1]))
    return line


def write_to_each_object(disk, clone):
    for offset in range(0, SIZE, OBJECT):
        disk.write(offset, b"n" * BLOCK)
        clone.data[offset : offset + BLOCK] = b"n" * BLOCK


def detach_as_a_flatten_does(lab, image):
    """Its last step but one. The image goes on naming its parent."""
    with image.parent.open() as above, image.open() as flattened:
        child = struct.pack("<qI", lab.ioctx.get_pool_id(), len(flattened.id())) + flattened.id().encode() + bytes(4)
        arguments = struct.pack("<QBBI", above.snap_get_id(image.origin), 2, 1, len(child)) + child
        lab.ioctx.execute(f"rbd_header.{above.id()}", "rbd", "child_detach", arguments)


def make_encrypted(lab, name, data, object_bytes=OBJECT):
    encrypted = ModelledImage(lab, name, Layout(object_bytes=object_bytes), 32 << 20)
    with encrypted.open() as image:
        image.encryption_format(rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "passphrase")
        image.write(data, 0)
    return encrypted


def read_decrypted(lab, name):
    with lab.image(name, read_only=True) as image:
        image.encryption_load(rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "passphrase")
        return image.read(0, BLOCK)


def prepare_import(lab, name, data, **options):
    """Returns the file that it is imported from."""
    source = lab.shared / f"{name}.raw"
    source.write_bytes(data)
    origin = {"type": "raw", "stream": {"type": "file", "file_path": str(source)}}
    rbd.RBD().migration_prepare_import(json.dumps(origin), lab.ioctx, name, order=OBJECT.bit_length() - 1, **options)
    return source


def header_of(lab, name):
    """librbd takes an empty notice on it for a change."""
    with lab.image(name, read_only=True) as image:
        return f"rbd_header.{image.id()}"


def relink_as_a_migration_does(lab, name, parent, snapshot):
    """A real one looks for clones in every pool, so it would wait for an inactive one."""
    header = header_of(lab, name)
    with parent.open() as image:
        spec = struct.pack("<qII", lab.ioctx.get_pool_id(), 0, len(image.id())) + image.id().encode()
        spec += struct.pack("<Q", image.snap_get_id(snapshot))
    arguments = struct.pack("<BBI", 1, 1, len(spec)) + spec + struct.pack("<Q?", len(parent.data), True)
    lab.ioctx.execute(header, "rbd", "parent_attach", arguments)
    lab.ioctx.notify(header)


@ON_BOTH_PATHS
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
@pytest.mark.parametrize("flattened", ["parent", "clone"])
def test_a_copy_up_finds_zeros_while_a_flatten_removes_the_image_above(lab, flattened):
    """The flatten is done by hand, to stop before its last step. It has no data to copy."""
    oldest = ModelledImage(lab, "oldest", Layout(), OBJECT)
    oldest.write(0, b"o" * OBJECT)
    zeroed = ModelledImage(lab, "zeroed", Layout(), parent=oldest)
    zeroed.write(0, bytes(OBJECT))
    below = ModelledImage(lab, flattened, Layout(), parent=zeroed)
    clone = below if flattened == "clone" else ModelledImage(lab, "clone", Layout(), parent=below)
    disk = Disk(lab, clone.name)

    detach_as_a_flatten_does(lab, below)
    zeroed.remove()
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
    write_to_each_object(disk, clone)
    clone.verify()


@pytest.mark.long
@ON_BOTH_PATHS
def test_reads_and_copy_ups_follow_migrations_of_older_ancestors(lab, direct):
    """Nobody tells the clone. The first migration is read at each step, and the second is first met by copy-ups."""
    *_, clone = make_line(lab, "oldest", "grandparent", "parent", "clone")
    disk = Disk(lab, clone.name)
    for step in MIGRATION_STEPS:
        migrate(lab, "grandparent", [step])
        clone.check_read(0, disk.read(0, BLOCK))
        for offset in range(0, SIZE, OBJECT):
            clone.check_read(offset, disk.read(offset, OBJECT))
    migrate(lab, "oldest")
    writes = {offset: disk.start_write(offset, b"n" * BLOCK) for offset in range(0, SIZE, OBJECT)}
    for offset, write in writes.items():
        write.result(60).check()
        clone.data[offset : offset + BLOCK] = b"n" * BLOCK
    clone.verify()


@pytest.mark.long
@pytest.mark.lab(config={"spdk.direct_path": False})
def test_reads_in_flight_are_right_while_the_line_changes(lab):
    _, _, grandparent, parent, clone = make_line(lab, "first", "second", "grandparent", "parent", "clone")
    disk = Disk(lab, clone.name)

    def change_line():
        migrate(lab, "first")
        migrate(lab, "second")
        parent.remove_origin()
        parent.flatten()
        grandparent.remove()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        changing, is_over = pool.submit(change_line), False
        while not is_over:
            is_over = changing.done()
            reads = {offset: disk.start_read(offset, BLOCK) for offset in range(0, SIZE, OBJECT // 8)}
            for offset, read in reads.items():
                answer = read.result(60)
                answer.check()
                clone.check_read(offset, answer.data)
        changing.result()


@pytest.mark.long
@pytest.mark.parametrize("policy", ["writearound", "writeback"])
def test_a_forced_cache_loses_no_write_to_a_migration_of_the_grandparent(lab, policy):
    *_, clone = make_line(lab, "grandparent", "parent", "clone")
    with clone.open() as image:
        for name, value in {"": "true", "_policy": policy, "_writethrough_until_flush": "false"}.items():
            image.metadata_set(f"conf_rbd_cache{name}", value)
    disk = Disk(lab, clone.name)
    migrate(lab, "grandparent")
    writes = {offset: disk.start_write(offset, b"n" * BLOCK) for offset in range(0, SIZE, OBJECT)}
    for offset, write in writes.items():
        write.result(60).check()
        clone.data[offset : offset + BLOCK] = b"n" * BLOCK
    clone.check_read(0, lab.image_bytes(clone.name))


@pytest.mark.long
def test_a_flatten_that_the_gateway_runs_stores_nothing_from_a_removed_source(lab):
    """It has the lock, and no host's request comes between the migration and the flatten."""
    *_, clone = make_line(lab, "grandparent", "parent", "clone")
    disk = Disk(lab, clone.name)
    disk.write(0, bytes(clone.data[:BLOCK]))
    migrate(lab, "grandparent")
    with contextlib.suppress(rbd.OSError):
        clone.flatten()
    clone.check_read(0, lab.image_bytes(clone.name))
    clone.flatten()
    clone.verify()


@pytest.mark.long
@pytest.mark.parametrize("migrated", ["parent", "grandparent"])
def test_an_encrypted_clone_refuses_what_it_inherits_once_it_has_lost_its_parents_keys(lab, migrated):
    data = random.Random(0).randbytes(BLOCK)
    grandparent = make_encrypted(lab, "grandparent", data)
    ModelledImage(lab, "clone", Layout(), parent=ModelledImage(lab, "parent", Layout(), parent=grandparent))
    host, nsid = export_encrypted(lab, "clone")
    assert host.read(nsid, 0, 1) == data

    migrate(lab, migrated)
    with pytest.raises(NvmeError):
        host.read(nsid, 0, 1)
    with pytest.raises(NvmeError):
        host.write(nsid, 1, b"n" * BLOCK)
    assert read_decrypted(lab, "clone") == data


@pytest.mark.long
def test_a_write_under_way_copies_no_ciphertext_up_from_a_parent_that_is_migrated(lab):
    """The refresh that swaps the parent also finds a snapshot, so it ends only after the write."""
    data, cold = random.Random(0).randbytes(BLOCK), ColdPool(lab)
    parent = make_encrypted(lab, "parent", data)
    origin, copy = parent.snapshot(), parent.snapshot()
    options = {"features": rbd.RBD_FEATURE_LAYERING, "data_pool": "cold", "clone_format": 2}
    rbd.RBD().clone(lab.ioctx, "parent", origin, lab.ioctx, "clone", **options)
    host, nsid = export_encrypted(lab, "clone")
    assert host.read(nsid, 0, 1) == data

    cold.set_active(False)
    write = host.submit(host.write_command(nsid, 1, b"n" * BLOCK), 1)
    wait_for(lambda: lab.gateway.spdk("bdev_rbd_get_stuck", age_ms=200) == ["clone"], "the write to be in librbd")
    with lab.rados.open_ioctx("cold") as data_pool:
        unannounced = struct.pack("<I1sQ", 1, b"s", data_pool.create_self_managed_snap())
    lab.ioctx.execute(header_of(lab, "clone"), "rbd", "snapshot_add", unannounced)
    relink_as_a_migration_does(lab, "clone", parent, copy)
    cold.set_active(True)
    write.result(60)
    assert read_decrypted(lab, "clone") == data


@pytest.mark.long
@pytest.mark.parametrize("kind", ["file", "image"])
def test_an_encrypted_import_keeps_the_keys_of_its_source(lab, kind):
    """librbd opens the source anew at each change of the header. `namespace migrate` imports an image."""
    data = random.Random(0).randbytes(BLOCK)
    original = make_encrypted(lab, "original", data, 4 << 20)  # librbd takes a file for objects of this size.
    if kind == "file":
        prepare_import(lab, "import", lab.image_bytes(original.name))
    else:
        origin = {"type": "native", "pool_name": "rbd", "image_name": original.name, "snap_name": original.snapshot()}
        rbd.RBD().migration_prepare_import(json.dumps(origin), lab.ioctx, "import", order=OBJECT.bit_length() - 1)
    host, nsid = export_encrypted(lab, "import")
    for _ in range(3):
        lab.ioctx.notify(header_of(lab, "import"))
        assert host.read(nsid, 0, 1) == data
    host.write(nsid, 1, b"n" * BLOCK)
    assert host.read(nsid, 0, 2) == data + b"n" * BLOCK
    assert read_decrypted(lab, "import") == data


@pytest.mark.long
def test_nothing_is_read_or_copied_up_while_the_parent_cannot_be_opened(lab):
    """A write and a read are in librbd already when that finds out."""
    data, cold = random.Random(0).randbytes(SIZE), ColdPool(lab)
    source = prepare_import(lab, "import", data, features=rbd.RBD_FEATURE_LAYERING, data_pool=b"cold")
    disk, header = Disk(lab, "import"), header_of(lab, "import")
    assert disk.read(0, BLOCK) == data[:BLOCK]

    cold.set_active(False)
    under_way = [disk.start_write(BLOCK, b"n" * BLOCK), disk.start_read(OBJECT, BLOCK)]
    wait_for(lambda: lab.gateway.spdk("bdev_rbd_get_stuck", age_ms=200), "the requests to be in librbd")
    kept = source.rename(source.with_suffix(".kept"))
    source.symlink_to(source.name)  # With ENOENT, the image would count as gone.
    lab.ioctx.notify(header)
    assert disk.start_read(0, BLOCK).result(10).status
    cold.set_active(True)
    assert all(request.result(60).status for request in under_way)
    with pytest.raises(NvmeError):
        disk.read(0, BLOCK)

    kept.replace(source)
    disk.write(BLOCK, b"n" * BLOCK)
    assert disk.read(0, 3 * BLOCK) == data[:BLOCK] + b"n" * BLOCK + data[2 * BLOCK : 3 * BLOCK]


@pytest.mark.long
def test_a_write_that_was_sent_again_leaves_nothing_to_replay_in_the_journal(lab):
    """A replay would begin with that write, and then find that the first compare matches."""
    *_, clone = make_line(lab, "grandparent", "parent", "clone")
    lab.rbd("feature", "enable", clone.name, "journaling")
    disk = Disk(lab, clone.name)
    migrate(lab, "grandparent")
    disk.write(OBJECT - BLOCK, b"n" * 2 * BLOCK)
    assert any(disk.host.compare_and_write(disk.nsid, 0, b"y" * BLOCK, b"z" * BLOCK))
    assert disk.host.compare_and_write(disk.nsid, 0, bytes(clone.data[:BLOCK]), b"y" * BLOCK) == (0, 0)
    clone.data[OBJECT - BLOCK : OBJECT + BLOCK] = b"n" * 2 * BLOCK
    clone.data[:BLOCK] = b"y" * BLOCK

    clone.write(SIZE - BLOCK, b"w" * BLOCK)  # Another client takes the lock.
    clone.check_read(0, lab.image_bytes(clone.name))


@pytest.mark.long
def test_an_encrypted_clone_of_plain_ancestors_deallocates_what_a_migration_has_moved(lab):
    """The search for what there is to deallocate is the first to meet the removed source."""
    data = random.Random(0).randbytes(2 * BLOCK)
    grandparent = ModelledImage(lab, "grandparent", Layout(), 32 << 20)
    grandparent.write(0, data)
    clone = ModelledImage(lab, "clone", Layout(), parent=ModelledImage(lab, "parent", Layout(), parent=grandparent))
    with clone.open() as image:
        image.encryption_format(rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "passphrase")
    host, nsid = export_encrypted(lab, "clone")
    migrate(lab, "grandparent")
    host.deallocate(nsid, (0, 1))
    assert host.read(nsid, 0, 2) == bytes(BLOCK) + data[BLOCK:]


@pytest.mark.long
def test_a_copy_between_clones_follows_a_migration_of_their_grandparent(lab):
    _, parent, source = make_line(lab, "grandparent", "parent", "source")
    destination = ModelledImage(lab, "destination", Layout(), parent=parent)
    reader = Disk(lab, source.name)
    disk = Disk(lab, destination.name, nqn=reader.export.nqn)
    migrate(lab, "grandparent")
    disk.host.copy(disk.nsid, 1, (reader.nsid, 3 * OBJECT // BLOCK, 2 * OBJECT // BLOCK))
    destination.data[BLOCK : BLOCK + 2 * OBJECT] = source.data[3 * OBJECT : 5 * OBJECT]
    destination.verify()
