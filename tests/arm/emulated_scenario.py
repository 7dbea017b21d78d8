"""The arm64 images, and the amd64 ones on an x86-64-v2 processor, each beside a native gateway. See tests/arm/run."""

import errno
import os
from pathlib import Path

import pytest
from support.card import Card
from support.gateway import Gateway
from support.writer import Writer

pytestmark = pytest.mark.long

MACHINES = {"emulated-arm": 183, "emulated-nehalem": 62}  # ELF's numbers.
PYTHON = ["/emulator", "/opt/nvmeof/bin/python3"]


@pytest.mark.parametrize("image", MACHINES)
def test_an_emulated_gateway_serves_and_fails_over_with_a_native_one(lab, wait_for, image):
    native = lab.gateway
    emulated = lab.add_gateway({"spdk.tgt_path": "/emulated-target"}, image=image, wait=False)
    emulated.wait_ready(timeout_s=600)
    [pid] = [pid for pid, line in emulated.processes().items() if line[:2] == ["/emulator", "/usr/local/bin/nvmf_tgt"]]
    assert Path(f"/proc/{pid}/root/usr/local/bin/nvmf_tgt").read_bytes()[18] == MACHINES[image]

    export = lab.export(anagrpid=emulated.api.get_gateway_info().load_balancing_group)
    lab.owner(export, among=[emulated])
    # Digests run the CRC code that is chosen for the processor.
    host = lab.multipath(export, digests=True)
    large = os.urandom(1 << 20)
    with Writer(host, export.nsid) as writer:
        host.write(export.nsid, 8 << 11, large)
        assert host.read(export.nsid, 8 << 11, 2048) == large
        [path] = emulated.api.list_data_paths().namespaces
        assert path.serving and path.direct_ios

        native.kill()
        writer.progress()
        other = emulated.api.namespace_add(
            subsystem_nqn=export.nqn, rbd_pool_name=lab.pool, rbd_image_name="other", block_size=512,
            create_image=True, size=1 << 24, anagrpid=1,
        )  # fmt: skip
        host.write(other.nsid, 0, large)

        native.start()
        emulated.kill()
        writer.progress()
        assert host.read(other.nsid, 0, 2048) == large
    assert host.completed[emulated.addr] and host.completed[native.addr]
    assert lab.image_bytes(export.image)[8 << 20 : 9 << 20] == large


def test_the_arm64_command_line_manages_a_gateway(lab, wait_for):
    nqn, command = "nqn.2016-06.io.spdk:from-arm", [*PYTHON, "/opt/nvmeof/bin/nvmeof-cli"]
    command += ["--server-address", lab.gateway.addr, "subsystem", "add", "-n", nqn]
    client = Gateway(1)
    lab.gateway.restart({"gateway.allowed_clients": client.addr})
    client.start({}, image="emulated-arm-cli", command=command)
    wait_for(lambda: [each.nqn for each in lab.gateway.api.list_subsystems().subsystems] == [nqn], timeout_s=180)


def emulated_card(lab, image):
    command = [*PYTHON, "/emulated_daemon.py", "control.nic_daemon", "-c", "/src/ceph-nvmeof.conf"]
    return Card(lab).start({"nic.tgt_path": "/emulated-target"}, image=image, command=command)


def test_an_agent_without_aes_instructions_refuses_encryption_and_serves_the_rest(lab):
    card = emulated_card(lab, "emulated-nehalem-nic")
    plain, secret, data = lab.export(), lab.export(), os.urandom(1 << 20)
    card.attach("plain", plain)
    disk = card.disk("plain")
    key = card.key("key", os.urandom(64))
    reply = card.attach("secret", secret, "--key-file", key, "--init-encryption", check=False)
    assert reply["status"] == errno.ENOTSUP and "AES instructions" in reply["error_message"]
    assert not any(lab.image_bytes(secret.image))
    disk.write(0, data)
    assert disk.read(0, len(data)) == data


def test_the_arm64_agent_presents_gateway_encrypted_and_rbd_volumes(lab):
    card = emulated_card(lab, "emulated-arm-nic")
    plain, secret, data = lab.export(), lab.export(), os.urandom(1 << 20)
    lab.rbd("create", "--size=16M", "local")
    card.attach("plain", plain)
    card.attach("secret", secret, "--key-file", card.key("key", os.urandom(64)), "--init-encryption")
    card.attach("local", "local")
    for name in ("plain", "secret", "local"):
        disk = card.disk(name)
        disk.write(0, data)
        assert disk.read(0, len(data)) == data
    assert lab.image_bytes(plain.image).startswith(data) and lab.image_bytes("local").startswith(data)

    # What Arm's cipher code wrote, x86's has to read.
    card.power_off()
    card.start().wait_state("secret")
    assert card.disk("secret").read(0, len(data)) == data
    assert data[:64] not in lab.image_bytes(secret.image)
