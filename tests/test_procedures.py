"""Rollback and migration: the host keeps its disk, and no crash loses or mixes data."""

import contextlib
import errno
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import rbd
from support.cold import ColdPool
from support.full import full
from support.management import STATE_OBJECT, size_seen, stored
from support.nvme import HOST_NQN
from support.waiting import wait_for
from support.writer import Writer

from control.model.roster import INCARNATION_PREFIX
from control.store.ceph import OmapObject

FAILOVER_S = 3
CHANGED_NAMESPACES_LOG = 4
MIB = 1 << 20
OLD, NEW, NEWEST = b"o" * MIB, b"n" * MIB, b"!" * MIB
BLOCKS = MIB // 512
ROLLED_BACK = OLD * 8 + bytes(8 * MIB)


class Data:
    """Compares like bytes, and spares pytest a diff of megabytes."""

    def __init__(self, content):
        self.content = content

    def __eq__(self, other):
        return self.content == other

    def __repr__(self):
        return f"<its MiBs begin with {self.content[::MIB]}>"


def place(export):
    return {"subsystem_nqn": export.nqn, "nsid": export.nsid}


def run(gateway, action, export, *flags, **options):
    return gateway.cli("namespace", action, "-n", export.nqn, "--nsid", export.nsid, *flags, **options)


def reach(gateway, export, step, percent=0):
    """The empty step is success."""

    def reached():
        now = gateway.api.get_procedure(**place(export))
        assert not now.failure, now.failure
        return now.step == step and now.percent >= percent

    wait_for(reached, f"step {step!r}", timeout_s=90, interval_s=0.02)


def outcomes(gateway, export):
    events = gateway.api.list_events().events
    return [each for each in events if each.kind == "volume" and f"{export.nqn}/" in each.text]


def slow_image(lab, mib, content, features="layering,exclusive-lock,object-map,fast-diff"):
    """Its many objects are handled one at a time, which leaves time for a fault."""
    lab.rbd("create", f"--size={mib}M", "--object-size=4K", f"--image-feature={features}", "slow")
    with lab.image("slow") as image:
        image.write(content, 0)
        image.metadata_set("conf_rbd_concurrent_management_ops", "1")
    return "slow"


def snapshots(lab, image):
    return [each["name"] for each in json.loads(lab.rbd("snap", "ls", "--all", "--format=json", image))]


def read_all(host, export, mib):
    return Data(b"".join(host.read(export.nsid, n * BLOCKS, BLOCKS) for n in range(mib)))


@pytest.fixture
def pool(lab):
    lab.ceph("osd", "pool", "create", "other", "4")
    lab.rbd("pool", "init", "other")
    return "other"


def test_a_rollback_keeps_the_disk_its_mask_and_its_reservation(lab):
    export = lab.export(8 * MIB, no_auto_visible=True, wait=False)
    lab.gateway.api.namespace_add_host(**place(export), host_nqn=HOST_NQN)
    host, stranger = lab.connect(export), lab.connect(export, host_nqn=f"{HOST_NQN[:-1]}f")
    host.register(export.nsid, 7)
    host.write(export.nsid, 0, OLD)
    lab.rbd("snap", "create", "--no-progress", f"{export.image}@before")
    host.write(export.nsid, 0, NEW)
    host.write(export.nsid, 5 * BLOCKS, NEW)
    identity, reservations = host.identify(3, export.nsid), host.reservations(export.nsid)

    assert run(lab.gateway, "rollback", export, "--snapshot=absent", check=False).returncode == errno.ENOENT
    begun = lab.gateway.api.namespace_rollback(**place(export), snapshot="before", force=True)
    while lab.gateway.api.get_procedure(**place(export)).id == begun.id:
        assert (host.identify(3, export.nsid), stranger.namespaces()) == (identity, [])

    assert read_all(lab.multipath(export), export, 8) == OLD + bytes(7 * MIB)
    assert host.reservations(export.nsid) == reservations
    assert snapshots(lab, export.image) == ["before"]


@pytest.mark.long
def test_a_rollback_needs_force_only_while_hosts_write(lab):
    export = lab.export(8 * MIB)
    lab.rbd("snap", "create", "--no-progress", f"{export.image}@blank")
    lab.gateway.cli("namespace", "resize", "-n", export.nqn, "--nsid", export.nsid, "--size=12M")
    watcher = lab.connect(export)
    host = lab.multipath(export)
    with Writer(host, export.nsid):
        refused = run(lab.gateway, "rollback", export, "--snapshot=blank", check=False)
    assert (refused.returncode, "--force" in refused.stderr) == (errno.EBUSY, True)
    with lab.image(export.image):
        assert run(lab.gateway, "rollback", export, "--snapshot=blank", check=False).returncode == errno.EBUSY
    assert "Successful" in run(lab.gateway, "rollback", export, "--snapshot=blank").stdout
    assert read_all(host, export, 8) == bytes(8 * MIB)
    watcher.wait_for_event(CHANGED_NAMESPACES_LOG)
    assert size_seen(watcher, export.nsid) == 8 * MIB
    assert [bool(each.error) for each in outcomes(lab.gateway, export)] == [True, False]


@pytest.mark.long
@pytest.mark.parametrize("change", ["compare and write", "write zeroes", "stuck write"])
def test_every_kind_of_write_stops_a_rollback_without_force(lab, change):
    cold = ColdPool(lab)
    export, host = cold.export(anagrpid=1)
    lab.rbd("snap", "create", "--no-progress", f"{export.image}@before")
    host.write(export.nsid, 0, NEW[:512])
    if change == "stuck write":
        cold.set_active(False)
        stuck = host.submit(host.write_command(export.nsid, 0, NEW[:512]))
    lab.gateway.api.namespace_rollback(**place(export), snapshot="before")
    while (now := lab.gateway.api.get_procedure(**place(export))).step == "checking":
        if change == "compare and write":
            host.compare_and_write(export.nsid, 0, NEW[:512], NEW[:512])
        elif change == "write zeroes":
            host.execute(host.write_zeroes_command(export.nsid, 1, 1))
    assert (now.failure_code, "--force" in now.failure) == (errno.EBUSY, True)
    if change == "stuck write":
        cold.set_active(True)
        stuck.result(60).check()


@pytest.mark.long
def test_a_rollback_without_monitors_is_called_off_and_hosts_go_on(lab):
    export = lab.export(8 * MIB)
    host = lab.multipath(export)
    lab.rbd("snap", "create", "--no-progress", f"{export.image}@blank")
    host.write(export.nsid, 0, NEW)
    lab.mon("pause")
    lab.gateway.api.namespace_rollback(**place(export), snapshot="blank", force=True)
    assert lab.connect(export).read(export.nsid, 0, 1) == NEW[:512], "the disk is not closed meanwhile"
    result = run(lab.gateway, "rollback", export, "--snapshot=blank", "--force", check=False, timeout=30)
    assert (result.returncode, "monitor" in result.stderr) == (errno.ETIMEDOUT, True)
    assert read_all(host, export, 1) == NEW
    assert ["monitor" in each.error for each in outcomes(lab.gateway, export)] == [True]
    lab.mon("resume")
    wait_for(lambda: lab.gateway.api.get_procedure(**place(export)).step == "failed", "the cleaning")
    assert read_all(host, export, 1) == NEW


@pytest.mark.long
def test_a_rollback_does_not_begin_long_after_it_was_asked_for(lab):
    export = lab.export(8 * MIB)
    host = lab.multipath(export)
    lab.rbd("snap", "create", "--no-progress", f"{export.image}@blank")
    host.write(export.nsid, 0, NEW)
    with lab.osds_paused():
        reply = lab.gateway.raw.namespace_rollback(**place(export), snapshot="blank", force=True, timeout=15)
    assert reply.status == errno.ETIMEDOUT
    assert not lab.gateway.api.get_procedure(**place(export)).id
    assert read_all(host, export, 1) == NEW


@contextlib.contextmanager
def commits_delayed(lab):
    """Unlike a frozen OSD, upstream's lock on the state object lets the checks pass, and hosts go on."""
    lock = STATE_OBJECT, "omap_file_lock", "test"
    lab.ioctx.lock_exclusive(*lock)
    try:
        yield
    finally:
        lab.ioctx.unlock(*lock)


def assert_called_off_as_late(lab, export, host):
    wait_for(lambda: lab.gateway.api.get_procedure(**place(export)).step in ("failed", ""), "the end")
    assert read_all(host, export, 1) == NEW
    assert lab.gateway.api.get_procedure(**place(export)).failure_code == errno.ETIMEDOUT


@pytest.mark.long
def test_a_rollback_that_is_stored_late_takes_no_later_write(lab):
    export = lab.export(8 * MIB)
    host = lab.multipath(export)
    lab.rbd("snap", "create", "--no-progress", f"{export.image}@blank")
    with ThreadPoolExecutor() as pool, commits_delayed(lab):
        begun = pool.submit(lab.gateway.api.namespace_rollback, **place(export), snapshot="blank", force=True)
        time.sleep(21)
        host.write(export.nsid, 0, NEW)
    begun.result()
    assert_called_off_as_late(lab, export, host)


@pytest.mark.long
def test_a_rollback_without_force_takes_no_write_that_comes_while_its_commit_waits(lab):
    export = lab.export(8 * MIB)
    host = lab.multipath(export)
    lab.rbd("snap", "create", "--no-progress", f"{export.image}@blank")
    lab.gateway.api.namespace_rollback(**place(export), snapshot="blank")
    wait_for(lambda: f'"worker": "{INCARNATION_PREFIX}' in str(stored(lab)), "a worker")
    with commits_delayed(lab):
        time.sleep(11)
        host.write(export.nsid, 0, NEW)
    assert_called_off_as_late(lab, export, host)


def begin_slow_rollback(lab, **options):
    image = slow_image(lab, 16, OLD * 8, **options)
    with lab.image(image) as handle:
        handle.create_snap("before")
        handle.write(NEW * 16, 0)
    export = lab.export(image=image)
    worker = lab.owner(export)
    worker.api.namespace_rollback(**place(export), snapshot="before", force=True)
    reach(worker, export, "rolling_back")
    with lab.image(image, read_only=True) as handle:
        first = f"{handle.block_name_prefix()}.{0:016x}"
    wait_for(lambda: lab.ioctx.read(first, 1) == OLD[:1], "the first object to be rolled back", interval_s=0.005)
    return export, worker


@pytest.mark.long
@pytest.mark.lab(gateways=2)
def test_a_frozen_worker_is_replaced_and_cannot_undo_later_writes(lab):
    # With no lock of RBD's own, only the fence stops the worker.
    export, worker = begin_slow_rollback(lab, features="layering")
    worker.pause()
    assert NEW[:512] in lab.image_bytes(export.image), "it was frozen half-way"
    (heir,) = (each for each in lab.gateways if each is not worker)
    host = lab.multipath(export)
    assert host.read(export.nsid, 7 * BLOCKS, BLOCKS) == OLD
    reach(heir, export, "")
    assert read_all(host, export, 16) == ROLLED_BACK
    for n in range(16):
        host.write(export.nsid, n * BLOCKS, NEWEST)
    old_target = worker.target_pid
    worker.resume()
    wait_for(lambda: worker.target_pid not in (None, old_target), "the worker to rejoin")
    worker.wait_ready()
    assert Data(lab.image_bytes(export.image)) == NEWEST * 16


@pytest.mark.long
@pytest.mark.parametrize("fault", ["none", "older release", "snapshot removed"])
def test_a_lone_gateway_that_is_killed_never_serves_half_a_rollback(lab, fault):
    export, gateway = begin_slow_rollback(lab)
    gateway.kill()
    assert "rolling_back" in str(stored(lab))
    if fault == "older release":
        gateway.start(release="46e3a42")
        assert lab.connect(export, gateway).namespaces() == []
    elif fault == "snapshot removed":
        with lab.image(export.image) as image:
            image.lock_break(rbd.RBD_LOCK_MODE_EXCLUSIVE, next(iter(image.lock_get_owners()))["owner"])
            image.remove_snap("before")
    gateway.start({})
    expected = NEW * 16 if fault == "snapshot removed" else ROLLED_BACK
    assert read_all(lab.multipath(export), export, 16) == expected
    wait_for(lambda: snapshots(lab, export.image) in (["before"], []), "the cleaning")


@pytest.mark.long
def test_a_namespace_cannot_be_deleted_while_its_rollback_is_tried_again(lab):
    export, gateway = begin_slow_rollback(lab)
    gateway.kill()
    ((key, value),) = (each for each in stored(lab).items() if b"rolling_back" in each[1])
    record = json.loads(value)
    record["procedure"]["error"] = "An earlier try failed"
    OmapObject(lab.ioctx, STATE_OBJECT).write({}, {key: json.dumps(record).encode()})
    gateway.start()
    wait_for(lambda: not gateway.api.get_procedure(**place(export)).error, "the next try", interval_s=0.02)
    assert gateway.api.get_procedure(**place(export)).step == "rolling_back"
    assert gateway.raw.namespace_delete(**place(export)).status == errno.EBUSY
    assert read_all(lab.multipath(export), export, 16) == ROLLED_BACK


@pytest.mark.long
def test_health_is_an_error_while_a_rollback_keeps_the_disk_closed(lab):
    export, gateway = begin_slow_rollback(lab)
    status = gateway.api.get_status()
    assert gateway.api.get_procedure(**place(export)).step == "rolling_back"
    assert ("image", "error") in [(each.kind, each.severity) for each in status.problems]
    assert status.health == "error"
    reach(gateway, export, "")
    wait_for(lambda: gateway.api.get_status().health == "ok", "the error to clear")


@pytest.mark.long
def test_a_procedure_of_a_newer_format_is_left_alone(lab):
    export, gateway = begin_slow_rollback(lab)
    gateway.kill()
    ((key, value),) = (each for each in stored(lab).items() if b"rolling_back" in each[1])
    record = json.loads(value)
    record["procedure"]["format"] = 2
    newer = json.dumps(record).encode()
    OmapObject(lab.ioctx, STATE_OBJECT).write({}, {key: newer})
    gateway.start()
    assert ("record", key) in [(each.kind, each.object) for each in gateway.api.get_status().problems]
    other = lab.export(4 * MIB, nqn=export.nqn)
    assert lab.connect(other).namespaces() == [other.nsid] != [export.nsid]
    assert gateway.raw.namespace_rollback(**place(export), snapshot="before", force=True).status
    gateway.kill()
    assert stored(lab)[key] == newer
    assert NEW[:512] in lab.image_bytes(export.image), "it is still half-way"

    OmapObject(lab.ioctx, STATE_OBJECT).write({}, {key: value})
    gateway.start()
    reach(gateway, export, "")
    assert read_all(lab.multipath(export), export, 16) == ROLLED_BACK


@pytest.mark.long
def test_a_migration_takes_snapshots_and_reservations_along_and_leaves_nothing(lab, pool):
    export = lab.export(16 * MIB)
    host, admin = lab.multipath(export), lab.connect(export)
    admin.register(export.nsid, 7)
    reservations = admin.reservations(export.nsid)
    host.write(export.nsid, 8 * BLOCKS, OLD)
    lab.rbd("snap", "create", "--no-progress", f"{export.image}@before")
    host.write(export.nsid, 8 * BLOCKS, NEW)
    lab.rbd("snap", "create", "--no-progress", f"{export.image}@kept")
    lab.rbd("snap", "protect", f"{export.image}@kept")

    backup = lab.export(image=f"{export.image}@before", nqn=export.nqn, read_only=True)
    assert run(lab.gateway, "migrate", export, "-p", pool, check=False).returncode == errno.EOPNOTSUPP
    lab.gateway.api.namespace_delete(**place(backup))
    assert run(lab.gateway, "migrate", export, "-p", "absent", check=False).returncode == errno.ENODEV
    lab.rbd("create", "--size=1M", f"{pool}/taken")
    assert run(lab.gateway, "migrate", export, "-p", pool, "-i", "taken", check=False).returncode == errno.EEXIST

    with Writer(host, export.nsid):
        for destination in pool, lab.pool:
            assert "Successful" in run(lab.gateway, "migrate", export, "-p", destination).stdout
            (listed,) = lab.gateway.api.list_namespaces(subsystem=export.nqn).namespaces
            assert (listed.rbd_pool_name, listed.uuid) == (destination, export.uuid)
    assert (host.read(export.nsid, 8 * BLOCKS, BLOCKS), admin.reservations(export.nsid)) == (NEW, reservations)
    assert snapshots(lab, export.image) == ["before", "kept"]
    with lab.image(export.image, snapshot="before") as image:
        assert (image.is_protected_snap("before"), image.is_protected_snap("kept")) == (False, True)
        assert Data(image.read(0, 16 * MIB)) == bytes(8 * MIB) + OLD + bytes(7 * MIB)
    assert [lab.rbd("ls", pool).split(), *(lab.rbd("trash", "ls", "--all", p) for p in (pool, lab.pool))] == [
        ["taken"],
        "",
        "",
    ]
    assert lab.gateway.api.list_data_paths().namespaces[0].direct


@pytest.mark.long
def test_a_read_during_a_migration_never_gets_a_snapshots_data(lab, pool):
    image = slow_image(lab, 4, OLD * 4)
    with lab.image(image) as handle:
        for name in "abc":
            handle.create_snap(name)
            handle.write((NEWEST if name == "c" else NEW) * 4, 0)
    export = lab.export(image=image)
    host = lab.multipath(export)
    lab.gateway.api.namespace_migrate(**place(export), rbd_pool_name=pool)
    reach(lab.gateway, export, "copying")
    with lab.rados.open_ioctx(pool) as other, rbd.Image(other, image) as handle, pytest.raises(rbd.ImageBusy):
        handle.remove_snap("b")
    backup = {"rbd_pool_name": pool, "rbd_image_name": f"{image}@b", "read_only": True, "block_size": 512}
    assert lab.gateway.raw.namespace_add(subsystem_nqn=export.nqn, **backup).status == errno.EBUSY
    assert host.read(export.nsid, 0, 1) == NEWEST[:512]
    assert lab.connect(export).compare_and_write(export.nsid, 4 * BLOCKS - 1, NEWEST[:512], NEWEST[:512]) == (0, 0)
    assert lab.gateway.api.get_procedure(**place(export)).step == "copying"
    while lab.gateway.api.get_procedure(**place(export)).step == "copying":
        assert set(read_all(host, export, 4).content) == set(b"!")
    reach(lab.gateway, export, "")
    with lab.rados.open_ioctx(pool) as other, rbd.Image(other, image, snapshot="a") as handle:
        assert Data(handle.read(0, 4 * MIB)) == OLD * 4


@pytest.mark.long
def test_a_migration_puts_the_data_in_a_pool_of_its_own(lab, pool):
    export = lab.export(8 * MIB)
    host = lab.multipath(export)
    host.write(export.nsid, 0, OLD)
    run(lab.gateway, "migrate", export, "-p", lab.pool, "-i", "moved", "--rbd-data-pool", pool)
    with lab.image("moved", read_only=True) as image:
        assert image.data_pool_id() == lab.rados.pool_lookup(pool)
    assert read_all(host, export, 1) == OLD


@pytest.mark.long
def test_a_clone_is_migrated_to_a_name_that_it_once_had(lab):
    lab.rbd("create", "--size=8M", "golden")
    with lab.image("golden") as image:
        image.write(OLD * 8, 0)
        image.create_snap("base")
    rbd.RBD().clone(lab.ioctx, "golden", "base", lab.ioctx, "disk", clone_format=2)
    export = lab.export(image="disk")
    host = lab.multipath(export)
    host.write(export.nsid, 5 * BLOCKS, NEW)
    lab.rbd("rename", "disk", "aside")
    wait_for(lambda: "aside" in str(stored(lab)), "the record to follow")
    assert "Successful" in run(lab.gateway, "migrate", export, "-p", lab.pool, "-i", "disk").stdout
    host.write(export.nsid, 0, NEWEST)
    expected = NEWEST + OLD * 4 + NEW + OLD * 2
    assert (read_all(host, export, 8), Data(lab.image_bytes("disk"))) == (expected, expected)
    assert (lab.rbd("ls").split(), lab.rbd("trash", "ls", "--all")) == (["disk", "golden"], "")


@pytest.mark.long
@pytest.mark.lab(config={"kmip.cert_dir": "/lab/shared/{server_name}"})
def test_an_encrypted_image_is_migrated(lab, pool, key_server):
    nqn = lab.subsystem()
    lab.gateway.cli("subsystem", "add_kmip_server_endpoint", "-n", nqn, "-s", "keys", "-a", key_server.address)
    lab.rbd("create", "--size=12M", "--object-size=8K", "secret")
    with lab.image("secret") as image:
        image.encryption_format(rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "word")
        image.write(OLD * 6, 0)
        image.metadata_set("conf_rbd_concurrent_management_ops", "1")
    export = lab.export(
        image="secret", nqn=nqn, encryption_entries=[{"format": "luks1", "key_id": key_server.store("word")}]
    )
    host = lab.multipath(export)
    lab.gateway.api.namespace_migrate(**place(export), rbd_pool_name=pool)
    reach(lab.gateway, export, "copying")
    host.write(export.nsid, 5 * BLOCKS + 1, NEW)
    expected = OLD * 5 + OLD[:512] + NEW[512:]
    assert read_all(host, export, 6) == expected
    reach(lab.gateway, export, "")
    assert read_all(host, export, 6) == expected
    with lab.rados.open_ioctx(pool) as other, rbd.Image(other, "secret") as image:
        assert OLD[:64] not in image.read(0, image.size())


@pytest.mark.long
def test_a_migration_to_a_pool_that_does_not_answer_is_called_off(lab):
    export = lab.export(8 * MIB)
    lab.ceph("osd", "pool", "create", "small", "1")
    lab.rbd("pool", "init", "small")
    with Writer(lab.multipath(export), export.nsid) as writer:
        with full(lab, "small"):
            lab.gateway.api.namespace_migrate(**place(export), rbd_pool_name="small")
            reach(lab.gateway, export, "preparing")
            assert "migration has its image closed" in str(lab.gateway.api.get_status())
            wait_for(lambda: lab.gateway.api.get_procedure(**place(export)).failure, "the failure")
            writer.progress()
        wait_for(lambda: lab.gateway.api.get_procedure(**place(export)).step == "failed", "the cleaning")
    assert (lab.rbd("ls", "small"), snapshots(lab, export.image)) == ("", [])


@pytest.mark.long
@pytest.mark.parametrize("evidence", ["snapshot", "name", "destination"])
def test_a_migration_resumes_after_a_kill_while_it_is_prepared(lab, pool, evidence):
    export = lab.export(8 * MIB)
    host = lab.multipath(export)
    host.write(export.nsid, 0, OLD)
    with lab.rados.open_ioctx(pool) as other, lab.image(export.image, read_only=True) as image:
        header = OmapObject(lab.ioctx, f"rbd_header.{image.id()}")
        manager = int(Path(f"/proc/{lab.gateway.target_pid}/stat").read_text().split()[3])

        def prepared():
            if evidence == "snapshot":
                return header.page("snapshot_")
            if evidence == "name":
                return rbd.RBD().list(other)
            return any(
                OmapObject(other, f"rbd_header.{each['id']}").get("migration") for each in rbd.RBD().list2(other)
            )

        lab.gateway.api.namespace_migrate(**place(export), rbd_pool_name=pool)
        wait_for(prepared, evidence, interval_s=0.001)
        os.kill(manager, signal.SIGSTOP)
    lab.gateway.kill()
    assert "preparing" in str(stored(lab))
    lab.gateway.start()
    reach(lab.gateway, export, "")
    assert read_all(host, export, 8) == OLD + bytes(7 * MIB)
    assert (lab.rbd("ls"), lab.rbd("ls", pool).split()) == ("", [export.image])
    assert lab.rbd("trash", "ls", "--all", pool) == ""


@pytest.mark.long
@pytest.mark.lab(gateways=2)
def test_linux_verifies_its_data_through_a_migration_whose_gateway_is_killed(lab, pool, guest):
    content = os.urandom(16 * MIB)
    export = lab.export(image=slow_image(lab, 16, content))
    device, worker = guest.attach(export), lab.owner(export)
    (heir,) = (each for each in lab.gateways if each is not worker)
    job = (
        f"fio --name=v --filename={device} --offset=12M --size=4M --rw=randwrite --bs=16k --iodepth=4 --direct=1"
        " --ioengine=libaio --verify=crc32c --verify_fatal=1 --verify_backlog=32 --rate_iops=40 --time_based"
        " --runtime=1h --output-format=json --output=/tmp/fio.json"
    )
    guest.run(f"dmesg --clear; {job} &>/tmp/fio.log &")

    def io_on(gateway):
        def writes():
            return sum(each["num_write_ops"] for each in gateway.spdk("bdev_get_iostat")["bdevs"])

        goal = writes() + 64
        wait_for(lambda: writes() > goal, "fio's writes", timeout_s=60, interval_s=0.3)

    io_on(worker)
    heir.api.namespace_migrate(**place(export), rbd_pool_name=pool)
    reach(heir, export, "copying", percent=10)
    worker.kill()
    assert heir.api.get_procedure(**place(export)).step == "copying"
    reach(heir, export, "")
    io_on(heir)

    report = guest.run("kill -INT $(pgrep -ox fio); while pgrep -x fio; do sleep 0.2; done; cat /tmp/fio.json").stdout
    (result,) = json.loads(report[report.index("{") :])["jobs"]
    longest_s = max(result[kind]["lat_ns"]["max"] for kind in ("read", "write")) / 1e9
    print(f"The longest pause was {longest_s:.2f} s")
    assert (result["error"], result["read"]["total_ios"] > 0) == (0, True)
    assert longest_s < FAILOVER_S + 3
    assert guest.device(export.uuid) == device
    with lab.rados.open_ioctx(pool) as other, rbd.Image(other, export.image, read_only=True) as image:
        assert Data(image.read(0, 12 * MIB)) == content[: 12 * MIB]
    assert lab.rbd("ls") == lab.rbd("trash", "ls", "--all") == ""
