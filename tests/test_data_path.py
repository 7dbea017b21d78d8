"""The NVMe command set against real images, as a host sees it."""

import random
import struct

import pytest
import rbd
from support.coded import CODED_POOL, create_coded_pool
from support.nvme import Command, Io, Status

KIB, MIB = 1 << 10, 1 << 20
CHANGED_NAMESPACES_LOG = 0x04


def copy_command(nsid, source, destination, blocks):
    return Command(Io.COPY, nsid, (destination, 0, 0), struct.pack("<8xQH14x", source, blocks - 1))


def status_of(host, command):
    return host.execute(command).status


def exercise(host, nsid, model, seed, steps=150):
    """Applies random commands to the namespace and to `model`, and checks every answer."""
    chance, size = random.Random(seed), host.block_size(nsid)
    blocks = len(model) // size
    for _ in range(steps):
        count = min(chance.choice([1, 2, 7, 33, 255, 2048]), MIB // size)
        near_boundary = max(0, chance.randrange(len(model) // MIB) * MIB // size - chance.randrange(count + 1))
        lba = min(chance.choice([near_boundary, chance.randrange(blocks)]), blocks - count)
        span = slice(lba * size, (lba + count) * size)
        match chance.choice(["write"] * 3 + ["read", "compare", "zero", "deallocate", "copy", "swap", "flush"]):
            case "write":
                model[span] = chance.randbytes(count * size)
                host.write(nsid, lba, model[span])
            case "read":
                assert host.read(nsid, lba, count) == model[span]
            case "compare":
                host.compare(nsid, lba, model[span])
                model[span.stop - 1] ^= 1
                assert status_of(host, host.write_command(nsid, lba, model[span], Io.COMPARE)) == Status.COMPARE_FAILURE
                model[span.stop - 1] ^= 1
            case "zero":
                model[span] = bytes(count * size)
                host.write_zeroes(nsid, lba, count, deallocate=chance.random() < 0.5)
            case "deallocate":
                model[span], model[:size] = bytes(count * size), bytes(size)
                host.deallocate(nsid, (lba, count), (0, 1))
            case "copy":
                count = min(count, 128 * KIB // size)
                source = chance.randrange(blocks - count)
                model[lba * size : (lba + count) * size] = model[source * size : (source + count) * size]
                host.execute(copy_command(nsid, source, lba, count)).check()
            case "swap":
                old, new = bytes(model[span][:size]), chance.randbytes(size)
                assert host.compare_and_write(nsid, lba, new, new) == (
                    Status.COMPARE_FAILURE,
                    Status.ABORTED_FAILED_FUSED,
                )
                assert host.compare_and_write(nsid, lba, old, new) == (0, 0)
                model[lba * size : (lba + 1) * size] = new
            case "flush":
                host.flush(nsid)
    assert b"".join(host.read(nsid, at // size, MIB // size) for at in range(0, len(model), MIB)) == model


@pytest.mark.parametrize(("block_size", "digests"), [(512, False), (4096, True)])
def test_every_command_matches_a_model(lab, block_size, digests):
    export, model = lab.export(12 * MIB, block_size=block_size), bytearray(12 * MIB)
    exercise(lab.connect(export, digests=digests), export.nsid, model, block_size)
    assert lab.image_bytes(export.image) == model


@pytest.mark.parametrize(
    "options",
    [
        {"features": rbd.RBD_FEATURE_LAYERING},
        {"order": 20, "stripe_unit": 64 * KIB, "stripe_count": 3},
        {"features": rbd.RBD_FEATURE_EXCLUSIVE_LOCK | rbd.RBD_FEATURE_JOURNALING},
    ],
    ids=["no-lock", "striped", "journaled"],
)
def test_other_image_layouts(lab, options):
    rbd.RBD().create(lab.ioctx, "unusual", 9 * MIB, **options)
    export, model = lab.export(image="unusual"), bytearray(9 * MIB)
    exercise(lab.connect(export), export.nsid, model, 1, steps=60)
    assert lab.image_bytes("unusual") == model


def test_a_clone_shows_its_parent_and_leaves_it_alone(lab):
    original = random.Random(2).randbytes(12 * MIB)
    rbd.RBD().create(lab.ioctx, "parent", len(original))
    with lab.image("parent") as parent:
        parent.write(original, 0)
        parent.create_snap("base")
        parent.protect_snap("base")
    rbd.RBD().clone(lab.ioctx, "parent", "base", lab.ioctx, "clone")
    export, model = lab.export(image="clone"), bytearray(original)
    exercise(lab.connect(export), export.nsid, model, 3, steps=40)
    assert (lab.image_bytes("clone"), lab.image_bytes("parent")) == (model, original)


def test_a_rados_namespace_keeps_images_of_one_name_apart(lab):
    rbd.RBD().namespace_create(lab.ioctx, "tenant")
    plain = lab.export(MIB)
    lab.rbd("create", "--size=4M", f"rbd/tenant/{plain.image}")
    export, model = lab.export(image=plain.image, rados_namespace_name="tenant"), bytearray(4 * MIB)
    exercise(lab.connect(export), export.nsid, model, 4, steps=20)
    assert lab.image_bytes(f"rbd/tenant/{plain.image}") == model
    assert lab.image_bytes(plain.image) == bytes(MIB)


@pytest.mark.lab(osds=3, store="bluestore")
def test_an_erasure_coded_data_pool(lab):
    export, model = lab.export(8 * MIB, rbd_data_pool_name=create_coded_pool(lab, CODED_POOL)), bytearray(8 * MIB)
    exercise(lab.connect(export), export.nsid, model, 5, steps=40)
    assert lab.image_bytes(export.image) == model
    (path,) = lab.gateway.api.list_data_paths().namespaces
    assert path.direct_ios and "osd_error" not in path.fallbacks
    with lab.rados.open_ioctx(CODED_POOL) as coded:
        assert any(each.key.startswith("rbd_data.") for each in coded.list_objects())


def test_deallocating_everything_frees_every_object(lab):
    export = lab.export(8 << 30, block_size=4096)
    host, blocks = lab.connect(export), (8 << 30) // 4096
    for lba in (0, blocks // 3, blocks - 1):
        host.write(export.nsid, lba, b"x" * 4096)
    host.deallocate(export.nsid, (0, blocks))
    assert host.read(export.nsid, blocks - 1, 1) == bytes(4096)
    assert not [each.key for each in lab.ioctx.list_objects() if each.key.startswith("rbd_data.")]


def test_commands_past_the_end_are_refused(lab):
    export = lab.export(MIB)
    host, nsid, last = lab.connect(export), export.nsid, MIB // 512 - 1
    commands = [
        host.read_command(nsid, last, 2),
        host.write_command(nsid, last, b"x" * 1024),
        Command(Io.WRITE_ZEROES, nsid, (last, 0, 1)),
        Command(Io.DATASET_MANAGEMENT, nsid, (0, 4), struct.pack("<4xIQ", 2, last)),
        copy_command(nsid, last, 0, 2),
        copy_command(nsid, 0, last, 2),
    ]
    assert {status_of(host, command) for command in commands} == {Status.LBA_OUT_OF_RANGE}
    assert lab.image_bytes(export.image) == bytes(MIB)


def test_a_read_only_namespace_refuses_every_change(lab):
    rbd.RBD().create(lab.ioctx, "golden", MIB)
    with lab.image("golden") as image:
        image.write(b"g" * MIB, 0)
    export = lab.export(image="golden", read_only=True)
    host, nsid = lab.connect(export), export.nsid
    changes = [
        host.write_command(nsid, 0, bytes(512)),
        Command(Io.WRITE_ZEROES, nsid),
        Command(Io.DATASET_MANAGEMENT, nsid, (0, 4), struct.pack("<4xIQ", 8, 0)),
        copy_command(nsid, 0, 1, 1),
    ]
    assert {status_of(host, command) for command in changes} == {Status.WRITE_PROTECTED}
    assert host.compare_and_write(nsid, 0, b"g" * 512, bytes(512))[1] == Status.WRITE_PROTECTED
    host.flush(nsid)
    assert host.identify_namespace(nsid).nsattr & 1
    assert host.read(nsid, 0, MIB // 512) == lab.image_bytes("golden") == b"g" * MIB


@pytest.mark.parametrize("read_only", [False, True])
def test_a_host_hears_of_growth_and_can_use_it(lab, read_only):
    rbd.RBD().create(lab.ioctx, "growing", 4 * MIB)
    export = lab.export(image="growing", read_only=read_only)
    host = lab.connect(export)
    with lab.image("growing") as image:
        image.resize(9 * MIB)
        image.write(b"e" * 512, 9 * MIB - 512)
    host.wait_for_event(CHANGED_NAMESPACES_LOG)
    assert host.changed_namespaces() == [export.nsid]
    assert host.identify_namespace(export.nsid).size == 9 * MIB
    assert host.read(export.nsid, 9 * MIB // 512 - 1, 1) == b"e" * 512


def test_a_write_across_the_end_of_a_shrunk_image_is_not_acknowledged(lab, wait_for):
    export = lab.export(8 * MIB)
    host, end = lab.connect(export), 4 * MIB // 512
    lab.rbd("resize", "--allow-shrink", "--size=4M", export.image)
    wait_for(lambda: lab.gateway.spdk("bdev_rbd_get_images")[0]["shrunk"])
    assert status_of(host, host.write_command(export.nsid, end - 1, b"x" * 1024)) == Status.LBA_OUT_OF_RANGE
    assert status_of(host, host.read_command(export.nsid, end, 1)) == Status.LBA_OUT_OF_RANGE
    host.write(export.nsid, end - 1, b"x" * 512)


@pytest.mark.parametrize(
    ("block_size", "options", "boundary"),
    [(512, {}, 4 * MIB), (4096, {"order": 23}, 8 * MIB), (512, {"stripe_unit": 32 * KIB, "stripe_count": 4}, 32 * KIB)],
)
def test_identify_data_is_true_to_the_image(lab, block_size, options, boundary):
    rbd.RBD().create(lab.ioctx, "shaped", 32 * MIB, **options)
    export = lab.export(image="shaped", block_size=block_size)
    host = lab.connect(export)
    namespace = host.identify_namespace(export.nsid)
    assert host.data.vwc & 1 == 0
    assert host.data.raw[343] & 0x40 == 0, "namespaces do change their ANA group"
    assert 4096 << host.data.mdts == MIB
    assert (namespace.size, namespace.block_size, namespace.noiob * block_size) == (32 * MIB, block_size, boundary)
    assert [(each + 1) * block_size for each in (namespace.npwg, namespace.npdg, namespace.nows)] == [
        4 * KIB,
        min(64 * KIB, boundary),
        min(MIB, boundary),
    ]
    assert (namespace.nawupf, namespace.nacwu, namespace.dlfeat & 7) == (0, 0, 1)


def test_a_mebibyte_reaches_ceph_whole(lab):
    export = lab.export()
    host, data = lab.connect(export), random.Random(6).randbytes(MIB)

    def large_writes():
        """The OSD's write counts by size; the gateway's own heartbeats are tiny."""
        histogram = lab.ceph_json("tell", "osd.0", "perf", "histogram", "dump")["osd"][
            "op_w_latency_in_bytes_histogram"
        ]
        counts = [sum(row[column] for row in histogram["values"]) for column in range(len(histogram["values"][0]))]
        sizes = [each.get("min", 0) for each in histogram["axes"][1]["ranges"]]
        return [size for size, count in zip(sizes, counts, strict=True) if size >= 32 * KIB for _ in range(count)]

    before = large_writes()
    for lba in (0, 2048, 0):
        host.write(export.nsid, lba, data)
    assert large_writes() == sorted([*before, MIB, MIB, MIB])


def test_a_controller_reset_by_linux_loses_nothing(lab, guest):
    export = lab.export(4 * MIB)
    device = guest.attach(export)
    guest.run(f"""
        test "$(cat /sys/block/{device[5:]}/queue/write_cache)" = "write through"
        fio --name=reset --filename={device} --direct=1 --ioengine=libaio --iodepth=8 --rw=randwrite --bs=16k \
            --verify=crc32c --verify_state_save=0 --loops=2 >/tmp/fio.log 2>&1 &
        nvme reset /dev/$(ls /sys/class/nvme | head -1)
        wait $!
        blkdiscard --force {device}
    """)
    assert lab.image_bytes(export.image) == bytes(4 * MIB)
