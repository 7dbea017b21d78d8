"""For each fault, `status` soon names the cause and what it affects, `health` says how bad it is, and both clear."""

import contextlib
import errno
import json
import threading
import time
import urllib.request

import pytest
import rbd
from support.cold import ColdPool
from support.credentials import dhchap_key
from support.direct import BLOCK, Disk, create_image
from support.full import full
from support.lab import MIB
from support.modelled import Layout, ModelledImage
from support.nvme import HOST_NQN, NvmeError
from support.waiting import wait_for

OK, WARNING, ERROR = range(3)
NOTICE_S = 10
DATA = b"d" * BLOCK
two_gateways = pytest.mark.lab(gateways=2)


def named(gateway, kind, name, *words):
    """Waits for `status` to list this problem, with these words in its reason."""
    listed = []

    def find():
        listed[:] = gateway.api.get_status(timeout=2).problems
        matches = (each for each in listed if (each.kind, each.object) == (kind, name))
        return next((each for each in matches if all(word in each.reason for word in words)), None)

    with contextlib.suppress(TimeoutError):
        return wait_for(find, kind, NOTICE_S, interval_s=0.2)
    pytest.fail(f"no {kind} {name} with {words} among {listed}")


def health(gateway, *flags):
    return gateway.cli("health", *flags, check=False).returncode


def assert_clears(lab):
    for gateway in lab.gateways:
        wait_for(lambda gateway=gateway: not gateway.api.get_status().problems, "the problems to clear", 30)
        assert health(gateway) == OK


def metrics(gateway):
    with urllib.request.urlopen(f"http://{gateway.addr}:10008/metrics", timeout=5) as reply:
        return reply.read().decode()


def name_of(export):
    return f"{export.nqn}/{export.nsid}"


def direct_disk(lab):
    disk = Disk(lab, create_image(lab, "image"))
    disk.write_until_direct(DATA, 0)
    return disk


@contextlib.contextmanager
def repeating(action):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            action()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def assert_answers_promptly_and_gives_its_age(gateway):
    def timed(*words):
        began = time.monotonic()
        return gateway.cli(*words, check=words != ("health",)).stdout, time.monotonic() - began

    # Starting the program takes as long as the machine is busy.
    start_s = max(timed("version")[1] for _ in range(2))
    for command in ("status", "health", "top", "doctor"):
        text, seconds = timed(command)
        assert seconds - start_s < 1.7, command
        assert "Ceph has not answered for" in text, command


@pytest.mark.long
def test_a_frozen_osd(lab):
    disk, gateway = direct_disk(lab), lab.gateway
    with lab.osds_paused():
        writes = [disk.start_write(offset, DATA) for offset in (0, BLOCK, 2 * BLOCK)]
        assert named(gateway, "stuck", name_of(disk.export), "rbd/image", "osd.0").age_seconds >= 5
        named(gateway, "ceph", "nvmeof.gateways", "osd.0")
        assert (health(gateway), gateway.cli("status").returncode) == (ERROR, 0)
        assert_answers_promptly_and_gives_its_age(gateway)
        for by in ("namespace", "host", "osd"):
            (row,) = gateway.cli_json("top", "--by", by)[f"{by}s"]
            assert (row["in_flight"], row["osd"], row["host_nqn"], row["image"]) == (3, 0, HOST_NQN, "rbd/image")
            assert row["oldest_ms"] > 5000
            assert "osd.0" in gateway.cli("top", "--by", by).stdout
        scraped = metrics(gateway)
        assert "ceph_nvmeof_health_status 2" in scraped
        assert f'ceph_nvmeof_degraded{{kind="stuck",object="{name_of(disk.export)}"}} 1' in scraped
        assert f'ceph_nvmeof_bdev_commands_in_flight{{bdev_name="bdev_{disk.export.uuid}"}} 3' in scraped
        assert 'ceph_nvmeof_osd_oldest_command_seconds{ceph_daemon="osd.0"}' in scraped
    for write in writes:
        write.result(60).check()
    assert_clears(lab)


@pytest.mark.long
def test_a_slow_osd(lab):
    disk = direct_disk(lab)

    def stutter():
        with lab.osds_paused():
            time.sleep(1.5)

    with repeating(lambda: disk.write(0, DATA)), repeating(stutter):
        named(lab.gateway, "slow", name_of(disk.export), "rbd/image", "osd.0")
        wait_for(lambda: health(lab.gateway) == WARNING, timeout_s=NOTICE_S)
    assert_clears(lab)


@pytest.mark.long
@two_gateways
def test_a_full_pool(lab):
    disk = direct_disk(lab)
    with full(lab):
        named(lab.gateway, "pool", "rbd", "full")
        write = disk.start_write(0, DATA)
        for gateway in lab.gateways:
            named(gateway, "full", name_of(disk.export), "pool rbd")
            assert health(gateway) == ERROR
            (row,) = gateway.cli_json("top")["namespaces"]
            assert (row["in_flight"], row["waits_for"]) == (1, "room")
    write.result(60).check()
    disk.host.close()
    assert_clears(lab)


@pytest.mark.long
@two_gateways
def test_an_inactive_placement_group(lab):
    cold = ColdPool(lab)
    export, host = cold.export(anagrpid=2)
    cold.set_active(False)
    write = host.submit(host.write_command(export.nsid, 0, DATA))
    for gateway in lab.gateways:
        assert named(gateway, "stuck", name_of(export), "pool cold").gateway == "client.nvmeof.gw1"
        named(gateway, "ceph", "placement groups", "peered")
        assert health(gateway) == ERROR
    cold.set_active(True)
    write.result(60).check()
    assert_clears(lab)


@pytest.mark.long
def test_no_monitors(lab):
    disk = direct_disk(lab)
    lab.mon("pause")
    named(lab.gateway, "monitors", "client.nvmeof.gw0", "fail over")
    disk.write(0, DATA)
    assert health(lab.gateway) == WARNING
    lab.gateway.api.diagnose(timeout=2)
    lab.mon("resume")
    assert_clears(lab)


@pytest.mark.long
@two_gateways
def test_a_gateway_that_is_cut_off_from_ceph(lab):
    first, second = lab.gateways
    lab.export(anagrpid=2)
    second.cut_ceph()
    named(second, "ceph", "network", "cut off")
    named(first, "gateway", "client.nvmeof.gw1", "down")
    assert health(second) == ERROR
    wait_for(lambda: health(first) == WARNING, timeout_s=NOTICE_S)
    assert_answers_promptly_and_gives_its_age(second)
    second.heal()
    wait_for(lambda: all(each.state == "up" for each in first.api.get_status().gateways))
    assert_clears(lab)


@pytest.mark.long
@two_gateways
def test_a_missing_path(lab):
    first, second = lab.gateways
    export = lab.export(anagrpid=1)
    lab.connect(export, first)
    named(second, "one-path", f"{export.nqn}/{HOST_NQN}", "gw0")
    assert (health(first), health(first, "--ignore", "one-path")) == (WARNING, OK)
    first.api.drain_gateway(drain=True)
    named(first, "path", f"{export.nqn}/{HOST_NQN}", "gw1")
    assert health(first) == ERROR
    lab.connect(export, second)
    assert_clears(lab)


@pytest.mark.long
def test_a_wrong_key(lab, guest):
    gateway, key = lab.gateway, dhchap_key()
    export = lab.export(nqn=lab.subsystem(host=None), wait=False)
    assert guest.connect(gateway, export.nqn, check=False).returncode
    wait_for(lambda: gateway.api.list_refused_hosts().hosts)
    assert health(gateway) == OK, "a stranger's refusal is no problem"
    gateway.api.add_host(subsystem_nqn=export.nqn, host_nqn=guest.host_nqn, dhchap_key=key)
    assert guest.connect(gateway, export.nqn, "-S", dhchap_key(), check=False).returncode
    named(gateway, "refused", f"{export.nqn}/{guest.host_nqn}", guest.addr, "key is wrong")
    assert health(gateway) == ERROR
    guest.connect(gateway, export.nqn, "-S", key)
    assert_clears(lab)


def test_a_listener_whose_address_is_gone(lab):
    gateway, address = lab.gateway, "192.0.2.110"
    gateway.disturbed = True
    export = lab.export()
    gateway.on_node("ip", "address", "add", f"{address}/24", "dev", "hosts0")
    try:
        gateway.api.create_listener(nqn=export.nqn, host_name=gateway.host, traddr=address, trsvcid=4420)
    finally:
        gateway.on_node("ip", "address", "del", f"{address}/24", "dev", "hosts0")
    named(gateway, "listener", f"{export.nqn}/{address}:4420", "is gone")
    assert health(gateway) == WARNING
    gateway.api.delete_listener(nqn=export.nqn, host_name=gateway.host, traddr=address, trsvcid=4420)
    assert_clears(lab)


@pytest.mark.long
def test_a_throttled_volume(lab):
    export = lab.export()
    host, namespace = lab.connect(export), {"subsystem_nqn": export.nqn, "nsid": export.nsid}
    lab.gateway.api.namespace_set_qos_limits(**namespace, w_mbytes_per_second=1)
    with repeating(lambda: host.write(export.nsid, 0, bytes(MIB // 8))):
        named(lab.gateway, "throttled", name_of(export), "1 MiB/s of writes")
        assert health(lab.gateway) == WARNING
    # A limit that is not reached is no problem.
    with repeating(lambda: host.read(export.nsid, 0, 1)):
        assert_clears(lab)


@pytest.mark.long
def test_a_removed_image(lab):
    disk, gateway = direct_disk(lab), lab.gateway
    gateway.stop()
    wait_for(lambda: not gateway.running)
    wait_for(lambda: lab.rbd("rm", "--no-progress", "image") == "", ignore=RuntimeError, interval_s=1)
    gateway.start()
    named(gateway, "namespace", name_of(disk.export), "rbd/image")
    assert health(gateway) == ERROR
    gateway.api.namespace_delete(subsystem_nqn=disk.export.nqn, nsid=disk.nsid)
    assert_clears(lab)


@pytest.mark.long
@pytest.mark.lab(config={"kmip.cert_dir": "/lab/shared/{server_name}"})
def test_a_dead_key_server(lab, key_server):
    gateway, nqn = lab.gateway, lab.subsystem()
    gateway.cli("subsystem", "add_kmip_server_endpoint", "-n", nqn, "-s", "keys", "-a", key_server.address)
    encryption = [{"format": "luks1", "key_id": key_server.store("correct horse battery")}]
    export = lab.export(nqn=nqn, encryption_entries=encryption)
    key_server.stop()
    named(gateway, "key-server", f"{nqn}/{key_server.address}:{key_server.port}", "keys", "refused")
    assert health(gateway) == WARNING
    gateway.restart()
    named(gateway, "namespace", name_of(export), "KMIP")
    assert health(gateway) == ERROR
    key_server.start()
    assert_clears(lab)


@pytest.mark.long
@two_gateways
def test_writes_that_fail(lab):
    disk = direct_disk(lab)
    lab.multipath(disk.export)
    backup = lab.export(image=create_image(lab, "backup"), nqn=disk.export.nqn, read_only=True)
    with pytest.raises(NvmeError, match="WRITE_PROTECTED"):
        lab.connect(backup).write(backup.nsid, 0, DATA)
    with lab.image("image") as stranger:
        stranger.lock_acquire(rbd.RBD_LOCK_MODE_EXCLUSIVE)
        with pytest.raises(NvmeError, match="WRITE_PROTECTED"):
            disk.write(0, DATA)
        for gateway in lab.gateways:
            named(gateway, "failing", name_of(disk.export), "rbd/image", "lock")
            assert health(gateway) == ERROR
            assert name_of(backup) not in [each.object for each in gateway.api.get_status().problems]
    disk.write(0, DATA)
    assert_clears(lab)


@pytest.mark.long
@pytest.mark.lab(config={"kmip.cert_dir": "/lab/shared/{server_name}"})
def test_an_encrypted_clone_that_has_lost_its_parents_keys(lab, key_server):
    gateway, nqn = lab.gateway, lab.subsystem()
    gateway.cli("subsystem", "add_kmip_server_endpoint", "-n", nqn, "-s", "keys", "-a", key_server.address)
    parent = ModelledImage(lab, "parent", Layout(), 32 * MIB)
    with parent.open() as image:
        image.encryption_format(rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "word")
        image.write(DATA, 0)
    ModelledImage(lab, "clone", Layout(), parent=parent)
    encryption = [{"format": "luks1", "key_id": key_server.store("word")}]
    export = lab.export(image="clone", nqn=nqn, encryption_entries=encryption)
    lab.rbd("migration", "prepare", "parent", "moved", "--rbd-default-clone-format=2")
    with pytest.raises(NvmeError):
        lab.connect(export).read(export.nsid, 0, 1)
    named(gateway, "failing", name_of(export), "rbd/clone", "decrypt")
    assert health(gateway) == ERROR
    assert gateway.spdk("bdev_rbd_get_failing", age_ms=0), "it is listed however long ago the host gave up"
    gateway.restart()
    assert lab.multipath(export).read(export.nsid, 0, 1) == DATA[:512]
    assert_clears(lab)


@pytest.mark.long
@two_gateways
def test_a_crashed_target(lab):
    lab.export(anagrpid=2)
    lab.gateways[1].kill_target()
    for gateway in lab.gateways:
        named(gateway, "restart", "client.nvmeof.gw1", "connect again")
        # It is an error until the old target has been fenced.
        wait_for(lambda gateway=gateway: health(gateway) == WARNING, timeout_s=NOTICE_S)
    assert_clears(lab)


def test_health_exits_with_a_code_for_monitoring_and_never_with_an_errno(lab):
    gateway = lab.gateway
    assert gateway.cli("health").stdout == "OK\n"
    export = lab.export(gateways=[], wait=False)
    result = gateway.cli("--format=json", "health", check=False)
    found = [(each["kind"], each["object"]) for each in json.loads(result.stdout)["problems"]]
    assert (result.returncode, found) == (ERROR, [("subsystem", export.nqn)])
    assert gateway.cli("--server-port=5501", "health", check=False).returncode == ERROR
    assert gateway.raw.get_load(by="pool").status == errno.EINVAL
