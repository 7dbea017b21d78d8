"""What hosts see when Ceph stalls, fills or loses things, and what the target costs meanwhile."""

import concurrent.futures
import contextlib
import errno
import os
import resource
import socket
import struct
import threading
import time
import uuid
from pathlib import Path

import pytest
import rbd
from support.load import flooded, reactor_load
from support.nvme import Admin, Command, Io, Status
from support.spdk import SpdkError

MIB = 1 << 20
# Long enough for a cache to acknowledge, or for a spinning reactor to show.
OBSERVATION_S = 1


def stays_pending(*futures):
    return not concurrent.futures.wait(futures, OBSERVATION_S, concurrent.futures.FIRST_COMPLETED).done


def open_image(gateway, name, **overrides):
    """Opens an image in the target, behind the control plane's back."""
    client = gateway.spdk("bdev_get_bdevs")[0]["driver_specific"]["rbd"]["cluster_name"]
    params = {"name": name, "uuid": str(uuid.uuid4()), "cluster_name": client, "pool_name": "rbd", "rbd_name": name}
    return gateway.spdk("bdev_rbd_create", **params | {"block_size": 512} | overrides)


@pytest.mark.parametrize("policy", ["writearound", "writeback"])
def test_no_write_is_acknowledged_while_the_osd_is_frozen(lab, policy):
    settings = {"rbd_cache": "true", "rbd_cache_policy": policy, "rbd_cache_writethrough_until_flush": "false"}
    for name, value in settings.items():
        lab.rbd("config", "global", "set", "global", name, value)
    lab.gateway.restart()
    nqn = lab.subsystem()
    exports = [lab.export(nqn=nqn)]
    rbd.RBD().create(lab.ioctx, "cached", 4 * MIB)
    with lab.image("cached") as image:
        for name, value in settings.items():
            image.metadata_set(f"conf_{name}", value)
    exports.append(lab.export(image="cached", nqn=nqn))
    for name, value in settings.items():
        rbd.RBD().pool_metadata_set(lab.ioctx, f"conf_{name}", value)
    exports.append(lab.export(nqn=nqn))
    host = lab.connect(exports[0])
    for export in exports:
        host.write(export.nsid, 0, b"a" * 8192)
        host.flush(export.nsid)
    with lab.osds_paused():
        writes = [host.submit(host.write_command(export.nsid, 0, b"b" * 4096)) for export in exports]
        writes += [host.submit(Command(Io.WRITE_ZEROES, export.nsid, (8, 0, 7))) for export in exports]
        assert stays_pending(*writes)
    assert [write.result(60).status for write in writes] == [0] * 6
    assert all(lab.image_bytes(export.image)[:8192] == b"b" * 4096 + bytes(4096) for export in exports)


def test_a_forced_cache_is_dropped_at_takeover(lab):
    rbd.RBD().create(lab.ioctx, "cached", 4 * MIB, features=rbd.RBD_FEATURE_LAYERING)
    with lab.image("cached") as image:
        image.metadata_set("conf_rbd_cache", "true")
        image.metadata_set("conf_rbd_cache_policy", "writeback")
    export = lab.export(image="cached")
    host, name = lab.connect(export), f"bdev_{export.uuid}"
    host.write(export.nsid, 0, b"a" * 4096)
    assert host.read(export.nsid, 0, 8) == b"a" * 4096
    lab.gateway.spdk("bdev_rbd_withdraw", name=name)
    assert host.execute(host.read_command(export.nsid, 0, 8)).status == Status.ANA_TRANSITION
    with lab.image("cached") as image:
        image.write(b"b" * 4096, 0)
    lab.gateway.spdk("bdev_rbd_serve", name=name, fenced=[])
    assert host.read(export.nsid, 0, 8) == b"b" * 4096


def test_withdrawal_waits_for_writes_and_frees_the_lock(lab):
    export = lab.export()
    host = lab.connect(export)
    host.write(export.nsid, 0, b"a" * 512)
    with concurrent.futures.ThreadPoolExecutor() as pool, lab.osds_paused():
        write = host.submit(host.write_command(export.nsid, 0, b"b" * 512))
        host.flush(export.nsid)
        withdrawal = pool.submit(lab.gateway.spdk, "bdev_rbd_withdraw", name=f"bdev_{export.uuid}")
        assert stays_pending(write, withdrawal)
        assert host.compare_and_write(export.nsid, 0, bytes(512), bytes(512)) == (Status.ANA_TRANSITION,) * 2
    assert (withdrawal.result(), write.result(10).status) == (True, 0)
    with lab.image(export.image) as image:
        assert (image.list_lockers(), image.read(0, 512)) == ([], b"b" * 512)


def test_a_full_pool_holds_writes_until_there_is_room(lab, wait_for):
    lab.ceph("osd", "pool", "create", "small", "1")
    lab.rbd("pool", "init", "small")
    export = lab.export(rbd_data_pool_name="small")
    other = lab.export(nqn=export.nqn)
    host = lab.connect(export)
    host.write(export.nsid, 0, b"a" * MIB)
    lab.ceph("osd", "pool", "set-quota", "small", "max_bytes", "1024")
    wait_for(lambda: "full_quota" in lab.ceph("osd", "pool", "ls", "detail"), interval_s=0.5)
    lab.gateway.spdk("rbd_wait_for_osdmap")
    write = host.submit(host.write_command(export.nsid, 8192, b"b" * 512))
    assert stays_pending(write)
    assert host.read(export.nsid, 0, 1) == b"a" * 512
    host.write(other.nsid, 0, b"c" * 512)
    lab.ceph("osd", "pool", "set-quota", "small", "max_bytes", "0")
    assert write.result(60).status == 0
    assert host.read(export.nsid, 8192, 1) == b"b" * 512


@pytest.mark.lab(gateways=2)
def test_a_full_pool_can_be_read_after_a_failover(lab, wait_for):
    lab.ceph("osd", "pool", "create", "small", "1")
    lab.rbd("pool", "init", "small")
    export = lab.export(rbd_pool_name="small")
    host = lab.multipath(export, give_up_s=20, io_timeout_s=20)
    host.write(export.nsid, 0, b"x" * 512)
    lab.ceph("osd", "pool", "set-quota", "small", "max_objects", "1")
    wait_for(lambda: "full_quota" in lab.ceph("osd", "pool", "ls", "detail"), interval_s=0.5)
    lab.owner(export).kill()
    assert host.read(export.nsid, 0, 1) + host.read(export.nsid, 16384, 1) == b"x" * 512 + bytes(512)


def test_an_open_that_hangs_delays_nothing_else(lab):
    lab.ceph("osd", "crush", "add-bucket", "nowhere", "root")
    lab.ceph("osd", "crush", "rule", "create-replicated", "unplaceable", "nowhere", "osd")
    lab.ceph("osd", "pool", "create", "stuck", "1", "1", "replicated", "unplaceable")
    export = lab.export()
    lab.gateway.disturbed = True
    with concurrent.futures.ThreadPoolExecutor() as pool:
        hung = [pool.submit(open_image, lab.gateway, f"hung{each}", pool_name="stuck") for each in range(4)]
        try:
            assert stays_pending(*hung)
            second = lab.export(nqn=export.nqn)
            host = lab.connect(second)
            for each in (export, second):
                host.write(each.nsid, 0, b"a" * 512)
            assert not any(each.done() for each in hung)
        finally:
            lab.gateway.kill()


@pytest.mark.parametrize(
    ("overrides", "code", "cause"),
    [
        ({"rbd_name": "absent"}, errno.ENOENT, "rbd/absent"),
        ({"pool_name": "absent"}, errno.ENOENT, "pool absent"),
        ({"cluster_name": "absent"}, errno.ENODEV, "absent"),
        ({"block_size": 520}, errno.EINVAL, "520"),
        ({"uuid": "x"}, errno.EINVAL, "uuid"),
        ({"colour": "red"}, errno.EINVAL, "colour"),
        ({"encryption": [{"format": "luks2", "passphrase": "secret"}]}, errno.EINVAL, "unlock"),
        ({"rbd_name": "logged"}, errno.ENOTSUP, "rbd_persistent_cache_mode"),
    ],
)
def test_an_image_that_cannot_be_served_is_refused_with_its_cause(lab, overrides, code, cause):
    export = lab.export()
    rbd.RBD().create(lab.ioctx, "logged", MIB)
    with lab.image("logged") as image:
        image.metadata_set("conf_rbd_persistent_cache_mode", "ssd")
    with pytest.raises(SpdkError, match=cause) as refusal:
        open_image(lab.gateway, "refused", **{"rbd_name": export.image} | overrides)
    assert refusal.value.code == -code
    assert len(lab.gateway.spdk("bdev_rbd_get_images")) == 1


def test_keep_alives_are_answered_while_a_pause_waits_for_the_osd(lab):
    export = lab.export()
    host = lab.connect(export)
    host.write(export.nsid, 0, b"a" * 512)
    with concurrent.futures.ThreadPoolExecutor() as pool, lab.osds_paused():
        write = host.submit(host.write_command(export.nsid, 0, b"b" * 512))
        host.flush(export.nsid)
        removal = pool.submit(lab.gateway.spdk, "nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=export.nsid)
        assert stays_pending(write, removal)
        assert host.submit(Command(Admin.KEEP_ALIVE), 0).result(10).status == 0
    lab.gateway.disturbed = True


def test_idle_namespaces_with_limits_cost_nothing_and_stay_limited(lab, wait_for):
    nqn = lab.subsystem()
    exports = [lab.export(MIB * 4, nqn=nqn, wait=False) for _ in range(20)]
    for export in exports:
        lab.gateway.api.namespace_set_qos_limits(subsystem_nqn=nqn, nsid=export.nsid, w_mbytes_per_second=2)
    host, nsid = lab.connect(exports[-1]), exports[-1].nsid
    for _ in range(2):
        wait_for(lambda: reactor_load(lab.gateway) < 0.03, timeout_s=10)
        started = time.monotonic()
        for _ in range(9):
            host.write(nsid, 0, bytes(MIB // 8))
        assert time.monotonic() - started > 0.45


def filled_export(lab):
    """Its reads have to ask the OSD."""
    export = lab.export(4 * MIB)
    lab.connect(export).write(export.nsid, 0, b"x" * 512)
    return export


@pytest.mark.lab(gateways=0)
@pytest.mark.parametrize(("config", "expected"), [({}, True), ({"spdk.max_batch_delay_us": 0}, False)])
def test_a_busy_reactor_leaves_gaps_unless_told_not_to(lab, wait_for, config, expected):
    gateway = lab.add_gateway(config, cpus="0")
    export, (reactor,) = filled_export(lab), gateway.target_threads("reactor_0")

    def reads():
        return gateway.api.namespace_get_io_stats(subsystem_nqn=export.nqn, nsid=export.nsid).num_read_ops

    def is_in_a_gap():
        return "nanosleep" in Path(f"/proc/{reactor}/wchan").read_text()

    with flooded(gateway, export, 4096):
        wait_for(reads)
        if expected:
            wait_for(is_in_a_gap, interval_s=0.001)
        else:
            enough = reads() + 20_000
            assert wait_for(lambda: "a gap" if is_in_a_gap() else reads() > enough, interval_s=0.001) != "a gap"


@pytest.mark.lab(gateways=0)
def test_commands_that_wait_for_a_limit_leave_no_gaps_for_a_neighbour(lab, wait_for):
    gateway = lab.add_gateway(cpus="0")
    quick, limited, (reactor,) = lab.export(), lab.export(), gateway.target_threads("reactor_0")
    gateway.api.namespace_set_qos_limits(subsystem_nqn=limited.nqn, nsid=limited.nsid, r_mbytes_per_second=1)
    host, hog = lab.connect(quick), lab.connect(limited)
    waiting = [hog.submit(hog.read_command(limited.nsid, 0, 2048)) for _ in range(64)]
    hog.flush(limited.nsid)
    waits = set()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reading = pool.submit(lambda: [host.read(quick.nsid, 0, 1) for _ in range(3000)])
        wait_for(lambda: waits.add(Path(f"/proc/{reactor}/wchan").read_text()) or reading.done(), interval_s=0.001)
    assert sum(not each.done() for each in waiting) > 32
    assert not any("nanosleep" in place for place in waits)
    gateway.api.namespace_set_qos_limits(subsystem_nqn=limited.nqn, nsid=limited.nsid, r_mbytes_per_second=0)


@pytest.mark.lab(gateways=0)
@pytest.mark.long
def test_a_host_that_is_answered_without_ceph_gets_no_gaps_from_a_busy_neighbour(lab, wait_for):
    gateway = lab.add_gateway(cpus="0")
    busy, quick, (reactor,) = filled_export(lab), lab.export(), gateway.target_threads("reactor_0")
    host = lab.connect(quick)
    host.write(quick.nsid, 0, b"x" * 512)  # With the lock, the object map answers for the other objects.

    def is_in_a_gap():
        return "nanosleep" in Path(f"/proc/{reactor}/wchan").read_text()

    def gaps_after_reads(count):
        gaps = 0
        for _ in range(count):
            assert host.read(quick.nsid, 8 * MIB // 512, 1) == bytes(512)
            gaps += is_in_a_gap()
        return gaps

    with flooded(gateway, busy, 16384):
        wait_for(is_in_a_gap, interval_s=0.001)
        gaps_after_reads(200)
        assert gaps_after_reads(1000) < 10


def test_an_idle_host_with_digests_costs_nothing(lab, wait_for):
    export = lab.export()
    host = lab.connect(export, digests=True)
    host.write(export.nsid, 0, b"x" * 4096)
    assert host.read(export.nsid, 0, 8) == b"x" * 4096
    wait_for(lambda: reactor_load(lab.gateway) < 0.03, timeout_s=10)


def test_a_host_that_stops_reading_or_hangs_up_mid_command_costs_nothing(lab, wait_for):
    export = lab.export()
    with socket.create_connection((lab.gateway.addr, 4420)) as broken:
        broken.sendall(struct.pack("<4BI", 0, 0, 128, 0, 128) + bytes(40))
    host = lab.connect(export)
    host.block_size(export.nsid)
    reading = threading.Event()
    try:
        with lab.osds_paused():
            # A callback runs on the thread that reads the connection.
            host.submit(host.write_command(export.nsid, 1 << 16, bytes(512))).add_done_callback(
                lambda _: reading.wait()
            )
        wait_for(lambda: lab.gateway.spdk("bdev_get_iostat")["bdevs"][0]["num_write_ops"])
        reads = [host.submit(host.read_command(export.nsid, 0, 2048)) for _ in range(48)]
        wait_for(lambda: lab.gateway.spdk("bdev_get_iostat")["bdevs"][0]["num_read_ops"] == len(reads))
        assert reactor_load(lab.gateway) < 0.1
    finally:
        reading.set()
    assert all(read.result(30).data == bytes(MIB) for read in reads)


@pytest.mark.lab(config={"spdk.mem_size": 512, "spdk.transport_tcp_options": '{"in_capsule_data_size": 8192}'})
def test_a_small_memory_size_still_serves_more_than_its_buffers_hold(lab):
    export = lab.export()
    host = lab.connect(export, io_queues=2)
    reads = [host.submit(host.read_command(export.nsid, 0, 2048), 1 + each % 2) for each in range(240)]
    assert all(read.result(60).check().data == bytes(MIB) for read in reads)
    assert host.data.ioccsz * 16 - 64 == 8192


def test_connections_leave_descriptors_for_ceph_and_management(lab, wait_for):
    def offered_queues(host):
        return (host.execute(Command(Admin.SET_FEATURES, 0, (7, 0x7_0007)), 0).check().result & 0xFFFF) + 1

    def connect_silently():
        connection = lab.cleanups.enter_context(socket.create_connection((lab.gateway.addr, 4420), 10))
        with contextlib.suppress(ConnectionError):
            connection.sendall(struct.pack("<4BI120x", 0, 0, 128, 0, 128))
            return bool(connection.recv(128))
        return False

    export = lab.export()
    host, early, late = lab.connect(export), *(lab.connect(export, io_queues=0) for _ in range(2))
    pid, lab.gateway.disturbed = lab.gateway.target_pid, True
    limit = 2 * len(os.listdir(f"/proc/{pid}/fd"))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limit))
    assert offered_queues(early) == 8
    accepted = [connect_silently() for _ in range(limit)]
    assert limit // 4 < sum(accepted) < limit // 2
    assert offered_queues(late) == 1
    added = lab.export(nqn=export.nqn, wait=False)
    wait_for(lambda: not host.execute(host.write_command(added.nsid, 0, bytes(512))).status)

    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit // 2, limit))  # Now there is none at all.
    assert not connect_silently()
    wait_for(lambda: reactor_load(lab.gateway) < 0.1, timeout_s=10)
    assert (lab.gateway.target_pid, host.read(added.nsid, 0, 1)) == (pid, bytes(512))


def threads_of(gateway):
    """Each lasting thread's name and CPUs."""
    found = []
    for task in Path(f"/proc/{gateway.target_pid}/task").iterdir():
        try:
            found.append(((task / "comm").read_text().strip(), os.sched_getaffinity(int(task.name))))
        except (FileNotFoundError, ProcessLookupError):
            continue
    return [each for each in found if each[0] != "ceph-call"]


def clients_of(gateway):
    return [each["driver_specific"]["rbd"]["cluster_name"] for each in gateway.spdk("bdev_get_bdevs")]


def test_threads_and_descriptors_do_not_follow_images(lab, wait_for):
    def footprint():
        return len(threads_of(lab.gateway)), len(os.listdir(f"/proc/{lab.gateway.target_pid}/fd"))

    def add_and_use(count):
        exports = [lab.export(MIB, nqn=nqn, wait=False) for _ in range(count)]
        with lab.connect(exports[-1]) as host:
            for export in exports:
                host.write(export.nsid, 0, bytes(512))

    nqn = lab.subsystem()
    add_and_use(4)
    threads, descriptors = footprint()
    add_and_use(40)
    wait_for(lambda: footprint()[0] <= threads and footprint()[1] <= descriptors + 4)
    everywhere = os.sched_getaffinity(next(iter(lab.gateway.processes())))
    assert all(cpus == everywhere for name, cpus in threads_of(lab.gateway) if name.startswith(("msgr", "io_context")))


@pytest.mark.parametrize(
    ("config", "images_per_client"),
    [
        ({"spdk.bdevs_per_cluster": 2}, [1, 2, 2]),
        ({"spdk.flat_bdevs_per_cluster": 3}, [2, 3]),
        ({"spdk.cluster_connections": 1}, [5]),
    ],
)
def test_images_share_clients_as_configured_on_the_chosen_cores(lab, config, images_per_client):
    cpu = max(os.sched_getaffinity(0))
    lab.gateway.restart(config | {"spdk.librbd_core_mask": hex(1 << cpu)})
    nqn = lab.subsystem()
    exports = [lab.export(MIB, nqn=nqn) for _ in range(5)]
    host = lab.connect(exports[0])
    for export in exports:
        host.write(export.nsid, 0, b"a" * 512)
    clients = clients_of(lab.gateway)
    assert sorted(clients.count(each) for each in set(clients)) == images_per_client
    workers = [cpus for name, cpus in threads_of(lab.gateway) if name.startswith("io_context")]
    assert len(workers) >= len(images_per_client)
    assert all(cpus == {cpu} for cpus in workers)
