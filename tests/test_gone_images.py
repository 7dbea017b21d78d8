"""An image or a pool that is gone never reads as zeros, which is how Ceph reports missing objects."""

import concurrent.futures

import pytest
import rbd
from support.direct import BLOCK, OBJECT, Disk, create_image
from support.nvme import Status
from support.waiting import wait_for

DATA = b"d" * BLOCK
GONE = Status.NAMESPACE_NOT_READY, Status.ANA_TRANSITION, Status.INVALID_NAMESPACE
either_engine = pytest.mark.parametrize(
    "engine", ["direct", pytest.param("librbd", marks=pytest.mark.lab(config={"spdk.direct_path": False}))]
)


def create_pool(lab):
    lab.ceph("osd", "pool", "create", "doomed", "1")
    lab.rbd("pool", "init", "doomed")


def delete_pool(lab):
    lab.ceph("osd", "pool", "rm", "doomed", "doomed", "--yes-i-really-really-mean-it")


def write_behind_the_gateways_back(lab, name):
    lab.rbd("import", "--no-progress", "-", name, input=DATA * 2048, text=False)


def export_clone(lab):
    write_behind_the_gateways_back(lab, "doomed/golden")
    lab.rbd("snap", "create", "doomed/golden@s")
    lab.rbd("clone", "--rbd-default-clone-format=2", "doomed/golden@s", "rbd/middle")
    lab.rbd("snap", "create", "middle@s")
    lab.rbd("clone", "--rbd-default-clone-format=2", "middle@s", "image")
    return Disk(lab, "image")


def export_on_doomed_pool(lab, holding):
    create_pool(lab)
    if holding == "an ancestor":
        return export_clone(lab)
    lab.rbd("create", "--size=4M", *(["doomed/image"] if holding == "the image" else ["--data-pool=doomed", "image"]))
    disk = Disk(lab, "image", rbd_pool_name="doomed" if holding == "the image" else "rbd")
    disk.write(0, DATA)
    return disk


@either_engine
@pytest.mark.parametrize(
    "holding", ["the image", *(pytest.param(each, marks=pytest.mark.long) for each in ("its data", "an ancestor"))]
)
def test_no_read_gives_zeros_when_a_pool_is_deleted(lab, engine, holding):
    disk = export_on_doomed_pool(lab, holding)
    other = lab.export(nqn=disk.export.nqn)
    assert disk.read(0, BLOCK) == DATA
    disk.read(1 << 20 if holding != "an ancestor" else 0, BLOCK)  # Zeros that are right have been vouched for.

    def is_known_to_be_gone():
        answer = disk.start_read(0, BLOCK).result(20)
        assert answer.status or answer.data == DATA
        return answer.status in GONE

    with concurrent.futures.ThreadPoolExecutor() as pool:
        reading = pool.submit(wait_for, is_known_to_be_gone, "reads to fail", 20, interval_s=0)
        delete_pool(lab)
        if holding == "an ancestor":  # The first block is in the cache of parents, and stays right.
            lab.gateway.spdk("rbd_wait_for_osdmap")
            assert disk.start_read(BLOCK, BLOCK).result(20).status in GONE
        reading.result(60)
    disk.host.write(other.nsid, 0, DATA)

    # Neither the target nor the control plane hangs in librbd over it.
    lab.gateway.restart()
    lab.gateway.api.list_namespaces(subsystem=other.nqn, timeout=20)
    lab.multipath(other, give_up_s=20).write(other.nsid, 0, DATA)
    lab.export(nqn=other.nqn)
    lab.gateway.api.namespace_delete(subsystem_nqn=other.nqn, nsid=disk.nsid, i_am_sure=True, timeout=20)


def test_no_write_is_acknowledged_once_its_pool_is_deleted(lab):
    disk = export_on_doomed_pool(lab, "its data")
    delete_pool(lab)
    lab.gateway.spdk("rbd_wait_for_osdmap")
    assert disk.start_write(0, DATA).result(60).status == Status.NAMESPACE_NOT_READY


@pytest.mark.long
def test_a_flattened_clone_outlives_the_pool_of_its_ancestor(lab):
    create_pool(lab)
    disk = export_clone(lab)
    disk.write(0, bytes(BLOCK))
    assert disk.read(0, 2 * BLOCK) == bytes(BLOCK) + DATA
    lab.rbd("flatten", "--no-progress", "image")
    delete_pool(lab)
    lab.gateway.spdk("rbd_wait_for_osdmap")
    disk.write(2 * BLOCK, DATA)
    assert disk.read(0, 3 * BLOCK) == bytes(BLOCK) + 2 * DATA


@pytest.mark.long
@either_engine
@pytest.mark.parametrize("removal", ["complete", "half-way"])
def test_no_read_gives_zeros_when_the_image_was_removed_while_the_gateway_slept(lab, engine, removal):
    """Ceph removes no image that has a watcher, so the gateway has to miss its watches' time-out."""
    with lab.image(create_image(lab, "image")) as image:
        image.write(DATA, 0)
        image_id, first_object = image.id(), f"{image.block_name_prefix()}.{0:016x}"
    disk = Disk(lab, "image")
    assert disk.read(OBJECT, BLOCK) == bytes(BLOCK)
    if engine == "direct":
        disk.read_until_direct(0, BLOCK)
    assert_reads_fail_after_a_removal(lab, disk, removal, image_id, first_object)


@pytest.mark.long
def test_a_removed_clone_does_not_read_as_its_parent(lab):
    write_behind_the_gateways_back(lab, "golden")
    lab.rbd("snap", "create", "golden@s")
    lab.rbd("clone", "--rbd-default-clone-format=2", "golden@s", "image")
    with lab.image("image") as image:
        image.write(b"n" * BLOCK, 0)
        image_id, first_object = image.id(), f"{image.block_name_prefix()}.{0:016x}"
    disk = Disk(lab, "image")
    assert disk.read(0, BLOCK) == b"n" * BLOCK
    assert_reads_fail_after_a_removal(lab, disk, "half-way", image_id, first_object)


def assert_reads_fail_after_a_removal(lab, disk, removal, image_id, first_object):
    disk.gateway.pause()
    with lab.image("image", read_only=True) as image:
        wait_for(lambda: not list(image.watchers_list()), "the watches to time out", 60, interval_s=0.5)
    if removal == "complete":
        lab.rbd("rm", "--no-progress", "image")
    else:
        rbd.RBD().trash_move(lab.ioctx, "image")
        encoded_id = len(image_id).to_bytes(4, "little") + image_id.encode()
        lab.ioctx.execute(
            "rbd_trash", "rbd", "trash_state_set", encoded_id + bytes([2, 0])
        )  # To removing, from normal.
        lab.ioctx.remove_object(first_object)
    reads = [disk.start_read(0, BLOCK) for _ in range(8)]
    disk.gateway.resume()
    assert all(read.result(60).status for read in reads)
