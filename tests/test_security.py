"""Who gets in: mTLS for management, keys for hosts with Linux's own initiator, and LUKS."""

import base64
import errno
import json
import shlex

import pytest
import rbd
from support.credentials import certificate, dhchap_key, tls_key
from support.lab import MIB
from support.management import OTHER_HOST, admits, served, size_seen, stored
from support.nvme import HOST_NQN

STRANGER = ("--hostnqn", OTHER_HOST, "--hostid", "6c616200-0000-4000-8000-0000000000ff")


def traces(lab, *secrets):
    """The places outside the gateways' memory that hold one of these in clear text."""
    places = {"state": repr(stored(lab))}
    for gateway in lab.gateways:
        files = (path for path in gateway.directory.rglob("*") if path.is_file() and path.stat().st_size < 16 * MIB)
        places |= {str(path): path.read_text(errors="replace") for path in files}
        places[f"{gateway} log"] = gateway.logs()
        places[f"{gateway} processes"] = repr(gateway.processes())
        places[f"{gateway} export"] = gateway.cli("export").stdout
    return [
        place for place, text in places.items() if any(secret.strip(":").split(":")[-1] in text for secret in secrets)
    ]


def refused_for(lab):
    return lab.gateway.api.list_refused_hosts().hosts[0].reason


def test_mtls_admits_only_the_pinned_client(lab, wait_for):
    gateway, folder = lab.gateway, lab.shared
    certificate(folder / "server.key", folder / "server.cert", "server", [gateway.addr])
    for name in ("client", "stranger"):
        certificate(folder / f"{name}.key", folder / f"{name}.cert", name, [gateway.addr])
    files = {
        f"mtls.{side}_{kind}": folder / f"{side}.{kind}" for side in ("server", "client") for kind in ("key", "cert")
    }
    gateway.start({"gateway.enable_auth": True, "mtls.root_ca_cert": "/root.ca.cert", **files}, wait=False)

    def call(*words, client="client", server="server", program="nvmeof-cli"):
        tls = [f"--client-{kind}={folder}/{client}.{kind}" for kind in ("key", "cert")]
        tls = [*tls, f"--server-cert={folder}/{server}.cert"] if client else []
        return gateway.cli(*tls, *words, program=program, check=False).returncode

    add = ("subsystem", "add", "-n", "nqn.2016-06.io.spdk:mtls")
    wait_for(lambda: call("subsystem", "list") == 0)
    assert [call(*add, client=None), call(*add, client="stranger"), call(*add, server="stranger")] == [errno.EINVAL] * 3
    assert call(*add, program="upstream-cli") == 0
    assert call(*add) == errno.EEXIST


class Kernel:
    """Tries to use one namespace from the guest."""

    def __init__(self, lab, guest, export, port=4420):
        self.lab, self.guest, self.export, self.port = lab, guest, export, port

    def gets_in(self, *options):
        if self.guest.connect(self.lab.gateway, self.export.nqn, *options, port=self.port, check=False).returncode:
            return False
        device = self.guest.device(self.export.uuid)
        script = f"head -c 64K /dev/urandom | tee /tmp/data | dd of={device} bs=64K iflag=fullblock oflag=direct"
        written = self.guest.run(f"{script}; nvme disconnect-all >&2; base64 /tmp/data").stdout
        with self.lab.image(self.export.image, read_only=True) as image:
            assert image.read(0, 65536) == base64.b64decode(written)
        return True


def test_dhchap_one_way_mutual_and_key_change(lab, guest):
    api, keys = lab.gateway.api, [dhchap_key() for _ in range(4)]
    first, second, controller, shared = keys
    api.set_gateway_log_level(log_level="debug")
    export = lab.export(nqn=lab.subsystem(host=None), wait=False)
    host, kernel = {"subsystem_nqn": export.nqn, "host_nqn": guest.host_nqn}, Kernel(lab, guest, export)
    (key_file := lab.shared / "key").write_text(f"\ufeff{first}\r\n")
    lab.gateway.cli("host", "add", "-n", export.nqn, "-t", guest.host_nqn, "--dhchap-key", f"@{key_file}")
    assert kernel.gets_in("-S", first)
    assert not kernel.gets_in()
    assert refused_for(lab) == "no_key"
    assert not kernel.gets_in("-S", second)
    assert refused_for(lab) == "wrong_key"
    assert not kernel.gets_in("-S", first, "-C", controller)
    assert refused_for(lab) == "controller_key"
    assert not kernel.gets_in("-S", first, *STRANGER)

    api.change_host_key(**host, dhchap_key=second, dhchap_ctrlr_key=controller)
    assert kernel.gets_in("-S", second, "-C", controller)
    assert not kernel.gets_in("-S", first, "-C", controller)
    assert not kernel.gets_in("-S", second, "-C", shared)
    assert refused_for(lab) == "controller_key"

    api.change_host_key(**host, dhchap_key="-")
    api.change_subsystem_key(subsystem_nqn=export.nqn, dhchap_key=shared)
    assert traces(lab, *keys) == []
    lab.gateway.restart()
    assert not kernel.gets_in("-S", second, "-C", controller)
    assert kernel.gets_in("-S", second, "-C", shared)

    api.remove_host(**host)
    assert not kernel.gets_in("-S", second, "-C", shared)


@pytest.mark.long
def test_a_key_change_leaves_a_connected_host_working(lab, guest):
    export, old, new = lab.export(nqn=lab.subsystem(host=None), wait=False), dhchap_key(), dhchap_key()
    host = {"subsystem_nqn": export.nqn, "host_nqn": guest.host_nqn}
    lab.gateway.api.add_host(**host, dhchap_key=old)
    read = f"timeout 20 dd if={guest.attach(export, '-S', old)} of=/dev/null bs=4K count=1 iflag=direct"
    lab.gateway.api.change_host_key(**host, dhchap_key=new)
    guest.run(f"{read}; printf {shlex.quote(new)} > $(ls /sys/class/nvme/nvme*/dhchap_secret); {read}")


@pytest.mark.lab(config={"gateway.force_tls": True})
def test_tls_with_a_pre_shared_key_and_force_tls(lab, guest):
    gateway, right, wrong = lab.gateway, tls_key(), tls_key()
    export = lab.export(nqn=lab.subsystem(gateways=[], host=None), wait=False)
    host = {"subsystem_nqn": export.nqn, "host_nqn": guest.host_nqn}
    listener = {"nqn": export.nqn, "host_name": gateway.host, "traddr": gateway.addr}
    assert gateway.raw.create_listener(**listener).status == errno.EINVAL
    assert gateway.raw.add_subsystem_network(subsystem_nqn=export.nqn, network_mask="192.0.2.0/24").status
    assert gateway.raw.add_host(**host).status == errno.ENOKEY
    gateway.api.create_listener(**listener, secure=True)
    assert gateway.raw.add_host(subsystem_nqn=export.nqn, host_nqn="*").status
    gateway.api.add_host(**host, psk=right)
    guest.run("modprobe tls; tlshd -s >/tmp/tlshd.log 2>&1 &")
    kernel = Kernel(lab, guest, export, 4421)

    def gets_in(key, host_nqn=guest.host_nqn, *options):
        insert = f"nvme check-tls-key --insert --identity 0 -n {host_nqn} -c {export.nqn} -d {key}"
        guest.run(insert)
        return kernel.gets_in("--tls", *options)

    assert not gets_in(wrong)
    assert refused_for(lab) == "wrong_psk"
    assert gets_in(right)
    assert not admits(gateway.addr, export.nqn, 4421, host_nqn=guest.host_nqn)
    assert not gets_in(right, OTHER_HOST, *STRANGER)
    assert traces(lab, right) == []
    gateway.api.remove_host(**host)
    assert not gets_in(right)
    guest.run("kill $(pgrep tlshd)")


def test_a_gateway_with_another_key_file_locks_the_host_out(lab, wait_for):
    export = lab.export(nqn=lab.subsystem(host=HOST_NQN))
    lab.gateway.api.add_host(subsystem_nqn=export.nqn, host_nqn=OTHER_HOST, dhchap_key=dhchap_key())
    before = stored(lab)
    # Upstream's derivation would give two RSA keys of one size the same cipher, nearly always.
    certificate(lab.shared / "other.key", lab.shared / "unused", "other")
    lab.gateway.restart({"gateway.encryption_key": lab.shared / "other.key"})
    served(lab, lab.gateway.addr, export.nqn).write(1, 0, bytes(512))
    assert [host["nqn"] for host in lab.gateway.spdk("nvmf_get_subsystems", nqn=export.nqn)[0]["hosts"]] == [HOST_NQN]
    wait_for(lambda: any(OTHER_HOST in problem.object for problem in lab.gateway.api.get_status().problems))
    assert stored(lab) == before


@pytest.mark.long
@pytest.mark.lab(config={"kmip.cert_dir": "/lab/shared/{server_name}"})
def test_luks_with_passphrases_from_a_key_server_that_comes_and_goes(lab, key_server, wait_for):
    gateway, passphrase, data = lab.gateway, "correct horse battery", b"plain text here!" * 256
    nqn = lab.export().nqn
    gateway.cli("subsystem", "add_kmip_server_endpoint", "-n", nqn, "-s", "keys", "-a", key_server.address)
    key_id, wrong_id = key_server.store(passphrase), key_server.store("wrong")
    add = ("namespace", "add", "-n", nqn, "-p", "rbd", "-i", "secret", "--encryption-format", "LUKS1", "--key-id")
    assert gateway.cli(*add, "404", "-c", "--size", "32", check=False).returncode == errno.ENOKEY
    assert "secret" not in lab.rbd("ls")
    gateway.cli(*add, key_id, "-c", "--size", "32", "--encryption-algorithm", "aes128")
    host = served(lab, gateway.addr, nqn, 2)
    host.write(2, 0, data)
    gateway.api.namespace_resize(subsystem_nqn=nqn, nsid=2, new_size=48)
    assert size_seen(host, 2) == 48 * MIB
    assert data[:16] not in lab.image_bytes("secret")
    with lab.image("secret", read_only=True) as image:
        image.encryption_load(rbd.RBD_ENCRYPTION_FORMAT_LUKS1, passphrase)
        assert image.read(0, len(data)) == data
    assert not gateway.api.list_data_paths().namespaces[1].direct
    assert traces(lab, passphrase) == []

    key_server.stop()
    gateway.restart()
    host = served(lab, gateway.addr, nqn)
    host.write(1, 0, data)
    assert host.namespaces() == [1]
    wait_for(lambda: "KMIP" in json.dumps(gateway.cli_json("status")["problems"]))
    key_server.start()
    assert served(lab, gateway.addr, nqn, 2).read(2, 0, 8) == data
    wait_for(lambda: not gateway.api.get_status().problems)

    gateway.api.namespace_delete(subsystem_nqn=nqn, nsid=2)
    assert gateway.cli(*add, wrong_id, check=False).returncode
    assert len(gateway.api.list_namespaces(subsystem=nqn).namespaces) == 1
    assert "secret" in lab.rbd("ls")
