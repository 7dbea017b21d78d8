"""The SmartNIC agent, as its operator and a virtio driver see it."""

import errno
import json
import os
import signal
import socket
import struct
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import rbd
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from support.card import HOST_NQN, Card
from support.commands import run
from support.credentials import KeyServer, certificate, dhchap_key, tls_key
from support.vhost import DISCARD, READ, WRITE, DiskError, ReconnectingDisk
from support.waiting import wait_for
from support.writer import Writer

MIB = 1 << 20
NEWLINE = b"\n"
PLAINTEXT = b"the only copy of somebody's data" * 2048


@pytest.fixture
def card(lab):
    return Card(lab).start()


def refused(card, status, words, *arguments, **options):
    reply = card.attach(*arguments, check=False, **options)
    assert (reply["status"], words in reply["error_message"]) == (status, True), reply


def decrypt(image: bytes, key: bytes, offset: int, length: int, block=512) -> bytes:
    """OpenSSL's AES-XTS, as docs/smartnic.md describes it. SPDK uses ISA-L's."""
    return b"".join(
        Cipher(algorithms.AES(key), modes.XTS(bytes(8) + (at // block).to_bytes(8, "little")))
        .decryptor()
        .update(image[MIB + at : MIB + at + block])
        for at in range(offset, offset + length, block)
    )


def test_a_disk_keeps_its_identity_and_data_through_every_restart(lab, card):
    export = lab.export()
    volume = card.attach("data", export)
    assert (volume["state"], volume["uuid"], volume["size"]) == ("ok", export.uuid, str(64 * MIB))
    assert card.attach("data", export) == volume
    disk = card.disk("data")
    disk.write(4096, PLAINTEXT)
    assert lab.image_bytes(export.image)[4096:].startswith(PLAINTEXT)

    os.kill(agent := card.pid("nvmeof-nic"), signal.SIGKILL)
    while card.pid("nvmeof-nic") in (None, agent):
        assert disk.read(4096, 512) == PLAINTEXT[:512]
    card.wait_ready()
    card.wait_state("data")
    assert disk.read(4096, 512) == PLAINTEXT[:512]  # Still the same session.

    for restart in (lambda: card.kill("nic_tgt"), lambda: (card.power_off(), card.start())):
        disk.close()
        restart()
        assert card.wait_state("data") == volume
        disk = card.disk("data")
        assert (disk.serial, disk.read(4096, len(PLAINTEXT))) == ("data", PLAINTEXT)

    lab.gateway.api.namespace_resize(subsystem_nqn=export.nqn, nsid=export.nsid, new_size=128)
    wait_for(lambda: disk.size == 128 * MIB)
    disk.write(127 * MIB, PLAINTEXT)
    metrics = urllib.request.urlopen(f"http://{card.node.addr}:10009/metrics").read().decode()
    assert f'ceph_nvmeof_nic_volume_written_bytes_total{{volume="data"}} {len(PLAINTEXT)}.0' in metrics

    assert "plugged in" in card.detach("data")["error_message"]
    with pytest.raises(DiskError):
        disk.read(0, 512)
    disk.close()
    wait_for(lambda: not card.remains())


def test_a_refused_attach_says_why_and_leaves_nothing(lab, card):
    export = lab.export()
    absent = type("Gateway", (), {"addr": "192.0.2.99"})
    refused(card, errno.EHOSTUNREACH, "192.0.2.99:8009", "a", replace(export, gateways=[absent]))
    refused(card, errno.ENODEV, "no namespace 7", "a", replace(export, nsid=7))
    closed = lab.export(nqn=lab.subsystem(host="nqn.2016-06.io.spdk:other"), wait=False)
    refused(card, errno.EACCES, HOST_NQN, "a", closed)
    refused(card, errno.ENOPROTOOPT, "tcp only", "a", export, "--transport", "rdma")
    refused(card, errno.EINVAL, "1 to 64 letters", "../a", export)
    refused(card, errno.EINVAL, "name of a file", "a", export, "--key-file", "../state/volumes.json")
    refused(card, errno.EINVAL, "snap_socket", "a", export, front_end="snap-nvme")
    for front_end, path in (("vhost-user", card.disks / "busy"), ("vfio-user", card.disks / "busy/cntrl")):
        path.parent.mkdir(exist_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(path))
            listener.listen()
            refused(card, errno.EADDRINUSE, str(path), "busy", export, front_end=front_end)
            path.unlink()
    (card.disks / "busy").rmdir()
    assert card.remains() == []

    card.attach("a", export, front_end="vfio-user")
    refused(card, errno.EEXIST, "as volume a", "b", export)
    refused(card, errno.EEXIST, "another front_end", "a", export)
    assert card.detach("a") == {"status": 0, "error_message": ""}
    assert card.remains() == []


def test_a_volume_with_a_long_name_is_attached_by_uuid(lab, card):
    other = lab.export()
    export = lab.export(nqn=other.nqn)
    name, by_uuid = f"volume-{export.uuid}".ljust(64, "x"), replace(export, nsid=0, uuid=export.uuid.upper())
    volume = card.attach(name, by_uuid)
    assert (volume["nsid"], volume["uuid"]) == (export.nsid, export.uuid)
    assert card.attach(name, by_uuid) == card.attach(name, export) == volume
    disk = card.disk(name)
    disk.write(0, PLAINTEXT)
    assert (disk.serial, lab.image_bytes(export.image)[: len(PLAINTEXT)]) == (name[:20], PLAINTEXT)
    refused(card, errno.EEXIST, "the same", name[:21], other)
    refused(card, errno.EINVAL, "bare UUID", other.uuid, other)


@pytest.mark.long
def test_a_uuid_finds_only_a_free_namespace_of_the_subsystem_that_was_named(lab, card):
    first, second = (replace(lab.export(), nsid=0) for _ in range(2))
    card.attach("first", first)
    refused(card, errno.EEXIST, "as volume first", "again", first)
    refused(card, errno.EEXIST, "another uuid", "first", replace(first, uuid=second.uuid))
    refused(card, errno.EINVAL, "not a UUID", "second", replace(second, uuid="first"))
    refused(card, errno.EINVAL, "not both", "second", second, "--nsid", 1)
    neighbour = lab.export(nqn=first.nqn)
    wait_for(lambda: any(bdev["uuid"] == neighbour.uuid for bdev in card.spdk("bdev_get_bdevs")))
    refused(card, errno.ENODEV, neighbour.uuid, "second", replace(second, uuid=neighbour.uuid))
    key = ("--key-file", card.key("key", os.urandom(64)), "--init-encryption")
    card.attach("s" * 64, second, *key, front_end="vfio-user")
    volumes = card.volumes()
    card.kill("nic_tgt")
    wait_for(lambda: card.volumes() == volumes)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["namespace", "encrypted", "image"])
def test_a_read_only_volume_is_never_changed(lab, card, kind):
    lab.rbd("create", "data", "--size=8M")
    source = "data" if kind == "image" else lab.export(image="data")
    key = ("--key-file", card.key("key", os.urandom(64))) if kind == "encrypted" else ()
    card.attach("data", source, *key, *(["--init-encryption"] if key else []))
    with card.disk("data") as disk:
        disk.write(0, PLAINTEXT)
    refused(card, errno.EEXIST, "another read_only", "data", source, *key, "--read-only")
    card.detach("data")
    wait_for(lambda: not card.remains())
    before = lab.image_bytes("data")

    def stored_format():
        return json.loads((card.home / "state/volumes.json").read_text())["format"]

    assert card.attach("data", source, *key, "--read-only")["read_only"]
    assert stored_format() == 2, "the first release would make it writable"
    card.kill("nvmeof-nic")
    card.kill("nic_tgt")
    card.wait_state("data")
    with card.disk("data") as disk:
        for change in (
            lambda: disk.write(0, bytes(512)),
            lambda: disk.write_zeroes(0, 4096),
            lambda: disk.execute(DISCARD, 0, struct.pack("<QI4x", 0, 8192)),
        ):
            with pytest.raises(DiskError):
                change()
        assert disk.read(0, len(PLAINTEXT)) == PLAINTEXT
    assert lab.image_bytes("data") == before
    if kind == "image":
        with lab.image("data") as image:
            image.write(PLAINTEXT[::-1], 0)
        with card.disk("data") as disk:
            assert disk.read(0, len(PLAINTEXT)) == PLAINTEXT[::-1]
    card.detach("data")
    wait_for(lambda: not card.remains())
    assert stored_format() == 1


@pytest.mark.long
def test_a_detach_needs_force_while_the_host_does_io(lab, card):
    card.attach("data", lab.export())

    def assert_refused():
        reply = card.call("detach", "--name", "data", check=False)
        assert (reply["status"], "--force" in reply["error_message"]) == (errno.EBUSY, True)

    with ReconnectingDisk(card.disks / "data") as disk, Writer(disk, 1) as writer:
        writer.progress()
        assert_refused()
        writer.progress()
    disk = card.disk("data")
    with lab.osds_paused():
        disk.submit(WRITE, 0, PLAINTEXT)
        assert_refused()
    disk.wait()
    lab.gateway.kill()
    disk.submit(WRITE, 0, PLAINTEXT)
    card.wait_state("data", "waiting")
    assert_refused()
    card.detach("data", "--force")
    with pytest.raises(DiskError):
        disk.wait()


@pytest.mark.long
def test_a_new_agent_detaches_nothing_unasked_before_the_data_path_has_answered(lab, card):
    card.attach("data", lab.export())
    with ReconnectingDisk(card.disks / "data") as disk, Writer(disk, 1) as writer:
        writer.progress()
        os.kill(data_path := card.pid("nic_tgt"), signal.SIGSTOP)
        try:
            os.kill(agent := card.pid("nvmeof-nic"), signal.SIGKILL)
            wait_for(lambda: card.pid("nvmeof-nic") not in (None, agent), "a new agent")
            wait_for(lambda: card.call("status", check=False).get("problems"), "it to answer", interval_s=0.2)
            assert card.call("detach", "--name", "data", check=False)["status"] == errno.EBUSY
        finally:
            os.kill(data_path, signal.SIGCONT)
        card.wait_ready()
        writer.progress()


def test_encryption_hides_the_data_and_refuses_any_other_key(lab, card):
    export, key = lab.export(8 * MIB), os.urandom(64)
    right = ("--key-file", card.key("right", b"\xef\xbb\xbf" + key.hex().upper().encode() + b"\r\n"))
    wrong = ("--key-file", card.key("wrong", os.urandom(64)))
    refused(card, errno.ENODATA, "--init-encryption", "secret", export, *right)
    assert card.attach("secret", export, *right, "--init-encryption")["size"] == str(7 * MIB)
    disk = card.disk("secret")
    disk.write(0, PLAINTEXT * 32)
    disk.write(4 * MIB, PLAINTEXT, cuts=(100, 4196))  # A host's buffers need not end where blocks do.
    disk.write_zeroes(4096, 4096)
    assert disk.read(0, 12288, cuts=(24, 1000)) == PLAINTEXT[:4096] + bytes(4096) + PLAINTEXT[:4096]
    image = lab.image_bytes(export.image)
    assert PLAINTEXT[:16] not in image
    assert decrypt(image, key, MIB, MIB) == PLAINTEXT * 16
    assert decrypt(image, key, 4 * MIB, len(PLAINTEXT)) == PLAINTEXT
    lab.gateway.api.namespace_resize(subsystem_nqn=export.nqn, nsid=export.nsid, new_size=16)
    wait_for(lambda: disk.size == 15 * MIB)
    disk.close()

    card.key("right", os.urandom(64))
    card.kill("nic_tgt")
    wait_for(lambda: "Wrong key" in card.wait_state("secret", "down")["reason"])
    card.detach("secret")
    card.key("right", key)
    refused(card, errno.EKEYREJECTED, "Wrong key", "secret", export, *wrong, "--init-encryption")
    refused(card, errno.ENOKEY, "is encrypted", "secret", export)
    plain = lab.export(8 * MIB, nqn=export.nqn)
    lab.connect(plain).write(plain.nsid, 100, PLAINTEXT)
    refused(card, errno.ENOTEMPTY, "not encrypted", "plain", plain, *right, "--init-encryption")
    assert card.remains() == []
    assert lab.image_bytes(export.image)[: 8 * MIB] == image

    card.attach("secret", export, *right)
    assert card.disk("secret").read(4 * MIB, len(PLAINTEXT)) == PLAINTEXT
    kept = image + (card.home / "state/volumes.json").read_bytes() + card.node.logs().encode()
    assert key[:16] not in kept and key[:16].hex().encode() not in kept.lower()


@pytest.mark.long
@pytest.mark.lab(gateways=2)
def test_io_follows_the_gateways_and_waits_while_there_is_none(lab, card):
    export = lab.export()
    card.attach("data", export)
    card.wait_state("data", paths=2)
    disk = card.disk("data")
    disk.write(0, PLAINTEXT)
    first = lab.owner(export)
    (second,) = set(lab.gateways) - {first}
    first.kill()
    assert disk.read(0, len(PLAINTEXT)) == PLAINTEXT
    states = {path["address"]: path["state"] for path in card.wait_state("data", "degraded")["paths"]}
    assert states == {first.addr: "missing", second.addr: "active"}

    second.kill()
    disk.submit(WRITE, MIB, PLAINTEXT)
    card.wait_state("data", "waiting")
    # Until the agent has given up every connection, and with them the namespace's block device.
    wait_for(lambda: not card.spdk("bdev_nvme_get_controllers"))
    assert disk.size == 64 * MIB
    first.start()
    disk.wait()
    assert lab.image_bytes(export.image)[MIB:].startswith(PLAINTEXT)
    card.wait_state("data", "degraded", paths=2)
    card.call("forget_paths")
    card.wait_state("data", paths=1)


def test_a_namespace_that_reuses_the_nsid_gets_none_of_the_old_disks_io(lab, card):
    old = lab.export()
    card.attach("data", old)
    disk = card.disk("data")
    disk.write(0, PLAINTEXT)
    # Frozen, the card sees neither the removal nor the end of its connections.
    card.node.pause()
    lab.gateway.api.namespace_delete(subsystem_nqn=old.nqn, nsid=old.nsid)
    new = lab.export(nqn=old.nqn, nsid=old.nsid)
    lab.gateway.api.remove_host(subsystem_nqn=old.nqn, host_nqn="*")
    lab.gateway.api.add_host(subsystem_nqn=old.nqn, host_nqn="*")
    card.node.resume()
    card.wait_state("data", "waiting")
    disk.submit(WRITE, 0, PLAINTEXT[::-1])
    wait_for(lambda: any(bdev["uuid"] == new.uuid for bdev in card.spdk("bdev_get_bdevs")))
    assert not any(lab.image_bytes(new.image))
    lab.export(image=old.image, nqn=old.nqn, uuid=old.uuid)
    disk.wait()
    assert lab.image_bytes(old.image).startswith(PLAINTEXT[::-1])


def test_an_image_on_the_card_is_locked_against_other_writers(lab, card):
    lab.rbd("create", "own", "--size", "16M")
    refused(card, errno.ENOENT, "absent", "a", "absent")
    assert card.remains() == []
    volume = card.attach("own", "own")
    disk = card.disk("own")

    def went_direct():
        disk.write(0, PLAINTEXT)
        return card.spdk("bdev_rbd_get_images")[0]["direct_ios"]

    wait_for(went_direct)
    with lab.image("own") as other, pytest.raises(rbd.ReadOnlyImage):
        other.write(b"intruder", 0)
    disk.close()

    (holder,) = (each["address"] for each in json.loads(lab.rbd("lock", "ls", "own", "--format=json")))
    card.kill("nic_tgt")
    assert card.wait_state("own") == volume
    assert holder in lab.ceph("osd", "blocklist", "ls")
    disk = card.disk("own")
    assert disk.read(0, len(PLAINTEXT)) == PLAINTEXT
    disk.close()
    card.detach("own")
    wait_for(lambda: not card.remains())
    with lab.image("own") as other:
        other.lock_acquire(rbd.RBD_LOCK_MODE_EXCLUSIVE)
        refused(card, errno.EBUSY, "lock", "own", "own")
    assert card.remains() == []


@pytest.mark.long
def test_an_image_on_the_card_can_be_encrypted_grown_and_snapshotted(lab, card):
    lab.rbd("create", "own", "--size", "16M")
    card.attach("own", "own", "--key-file", card.key("key", key := os.urandom(32)), "--init-encryption")
    disk = card.disk("own")
    disk.write(0, PLAINTEXT)
    lab.rbd("snap", "create", "own@before")
    lab.rbd("resize", "own", "--size", "32M")
    wait_for(lambda: disk.size == 31 * MIB)
    disk.write(0, PLAINTEXT[::-1])
    assert decrypt(lab.image_bytes("own@before"), key, 0, len(PLAINTEXT)) == PLAINTEXT
    assert decrypt(lab.image_bytes("own"), key, 0, len(PLAINTEXT)) == PLAINTEXT[::-1]


@pytest.mark.parametrize("tls", [True, pytest.param(False, marks=pytest.mark.long)])
def test_paths_authenticate(lab, card, tls):
    nqn = lab.subsystem(gateways=[], host=None)
    keys = {"dhchap_key": dhchap_key(), "dhchap_ctrlr_key": dhchap_key()} | ({"psk": tls_key()} if tls else {})
    lab.gateway.api.add_host(subsystem_nqn=nqn, host_nqn=HOST_NQN, **keys)
    lab.gateway.api.create_listener(nqn=nqn, host_name="gw0", traddr=lab.gateway.addr, trsvcid=4420, secure=tls)
    export = lab.export(nqn=nqn, wait=False)

    def flags(**changes):
        chosen = {role: key for role, key in (keys | changes).items() if key}
        return [
            f"--{role.replace('_', '-')}-file={card.key(role, key.encode() + NEWLINE)}" for role, key in chosen.items()
        ]

    refused(card, errno.ECONNREFUSED, "refused", "data", export, *flags(dhchap_key=dhchap_key()))
    if tls:
        refused(card, errno.ENOPROTOOPT, "TLS", "data", export, *flags(psk=None))
        refused(card, errno.ECONNREFUSED, "refused", "data", export, *flags(psk=tls_key()))
    else:
        refused(card, errno.ENOPROTOOPT, "tcp only", "data", export, *flags(psk=tls_key()))
        refused(card, errno.ECONNREFUSED, "refused", "data", export, *flags(dhchap_ctrlr_key=dhchap_key()))
    assert card.remains() == []
    card.attach("data", export, *flags())
    card.disk("data").write(0, PLAINTEXT * 16)
    assert lab.image_bytes(export.image).startswith(PLAINTEXT * 16)
    kept = (card.home / "state/volumes.json").read_text() + card.node.logs()
    assert not any(key[16:40] in kept for key in keys.values())


@pytest.mark.long
def test_the_key_can_come_from_kmip_and_the_api_can_need_mtls(lab):
    card, folder = Card(lab), lab.shared
    server = KeyServer(folder / "kmip/vault")
    lab.cleanups.callback(server.stop)
    server.start()
    certificate(folder / "server.key", folder / "server.cert", "server", [card.node.addr])
    certificate(folder / "client.key", folder / "client.cert", "client")
    files = ("server.key", "server.cert", "client.cert")
    config = {f"mtls.{name.replace('.', '_')}": folder / name for name in files} | {"nic.enable_auth": True}
    config |= {"nic.kmip_servers": f"vault@{server.address}", "kmip.cert_dir": folder / "kmip/{server_name}"}
    card.cli_options = [f"--{name.replace('.', '-')}={folder / name}" for name in ("client.key", *files[1:])]
    card.start(config)
    export, key = lab.export(8 * MIB, block_size=4096), os.urandom(64)
    refused(card, errno.ENOKEY, "KMIP", "secret", export, "--kmip-key", "404", "--init-encryption")
    card.attach("secret", export, "--kmip-key", server.store(key.hex()), "--init-encryption")
    card.disk("secret").write(8192, PLAINTEXT, cuts=(512,))
    assert decrypt(lab.image_bytes(export.image), key, 8192, len(PLAINTEXT), block=4096) == PLAINTEXT
    card.cli_options = ()
    assert card.call("detach", "--name", "secret", check=False)["status"] == errno.EINVAL


@pytest.mark.long
def test_a_limit_slows_one_volume_and_can_be_lifted(lab, card):
    export = lab.export()
    card.attach("data", export, "--rw-megabytes-per-second", 2)
    disk, started = card.disk("data"), time.monotonic()
    for _ in range(64):
        disk.execute(READ, 0, PLAINTEXT)
    assert time.monotonic() - started > 1.5
    card.attach("data", export)
    assert not any(card.spdk("bdev_get_bdevs", name="data")[0]["assigned_rate_limits"].values())


@pytest.mark.long
@pytest.mark.lab(gateways=2)
def test_deep_queues_outlast_a_frozen_gateway_and_a_detach_needs_no_path(lab, card):
    export = lab.export()
    other = lab.export(nqn=export.nqn)
    card.attach(
        "deep", export, "--key-file", card.key("key", os.urandom(64)), "--init-encryption", front_end="vfio-user"
    )
    card.attach("other", other, "--key-file", "key", "--init-encryption")
    card.wait_state("deep", paths=2)
    transport = f"trtype:VFIOUSER traddr:{card.disks}/deep subnqn:nqn.2016-06.io.spdk:nic:deep"
    command = ["nice", "spdk_nvme_perf", "--no-huge", "-s256", "-r", transport, "-wrandrw", "-M50", "-o65536", "-q128"]

    def writes():
        return card.spdk("bdev_get_iostat", name="deep")["bdevs"][0]["num_write_ops"]

    with ThreadPoolExecutor() as pool:
        initiator = pool.submit(run, *command, "-t10")
        wait_for(lambda: writes() > 500)
        lab.owner(export).pause()
        result = initiator.result()
    assert "Total" in result.stdout and "completed with error" not in result.stdout + result.stderr

    for gateway in lab.gateways:
        gateway.pause()
    disk = card.disk("other")
    disk.submit(WRITE, 0, PLAINTEXT)
    card.wait_state("other", "waiting")
    card.detach("other", "--force")
    with pytest.raises(DiskError):
        disk.wait()
    disk.close()
    card.detach("deep")
    wait_for(lambda: not card.remains())
