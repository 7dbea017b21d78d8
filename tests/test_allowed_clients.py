"""Without mTLS, who may manage a gateway or an agent, and who sees hosts' NQNs in the metrics."""

import contextlib
import errno
import resource
import socket
import ssl
import urllib.request
from pathlib import Path

import grpc
import psutil
import pytest
from support.card import Card
from support.commands import lab_command, run
from support.credentials import certificate, dhchap_key
from support.gateway import METHODS, Gateway
from support.management import OTHER_HOST, stored
from support.nvme import HOST_NQN
from support.waiting import wait_for

from control.cli.client import METHODS as ALL_METHODS
from control.cli.client import Client
from control.cli.values import endpoint

STRANGER, STRANGER6 = "192.0.2.99", "2001:db8:1::99"
MONITOR = "198.51.100.1"


@contextlib.contextmanager
def calling_from(source, destination, bridge="hosts"):
    """New connections from the hosts' network namespace to `destination` come from another address."""
    run("ip", "address", "add", source, "dev", bridge, *["nodad"] * (":" in source))
    try:
        run("ip", "route", "add", destination, "dev", bridge, "src", source)
        yield
    finally:
        run("ip", "route", "del", destination, "dev", bridge, check=False)
        run("ip", "address", "del", source, "dev", bridge)


def call(address, *words, program="nvmeof-cli"):
    """The exit status and the output, over a new connection."""
    result = run(program, "--server-address", address, *words, check=False)
    return result.returncode, result.stdout + result.stderr


def gets_in(address):
    return {0: True, errno.EACCES: False}[call(address, "gateway", "info")[0]]


def scrape(address, port=10008):
    return urllib.request.urlopen(f"http://{address}:{port}/metrics", timeout=30).read().decode()


def test_a_stranger_is_refused_every_call_and_told_what_to_do(lab):
    export, address = lab.export(), lab.gateway.addr
    before = stored(lab)
    with calling_from(STRANGER, address):
        stranger = Gateway(0)
        for name in METHODS.keys() - {"get_subsystems", "set_ana_state"}:
            reply = getattr(stranger.raw, name)()
            assert [field.name for field, _ in reply.ListFields()] == ["status", "error_message"], name
            assert reply.status == errno.EACCES, name
        for name in ("get_subsystems", "set_ana_state"):
            with pytest.raises(grpc.RpcError) as refusal:
                getattr(stranger.raw, name)()
            assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED
        assert stranger.raw.create_subsystem(subsystem_nqn="x" * (3 << 20)).status == errno.EACCES
        delete = ("namespace", "del", "-n", export.nqn, "--nsid", export.nsid)
        ours = [call(address, *words) for words in (delete, ("status",), ("export",), ("get_subsystems",))]
        for status, text in (*ours, call(address, *delete, program="upstream-cli")):
            assert status == errno.EACCES and STRANGER in text and "[gateway] allowed_clients" in text, text
    assert stored(lab) == before
    assert f"ceph_nvmeof_refused_calls_total {len(METHODS) + 6}.0" in scrape(address)


@pytest.mark.lab(gateways=2, config={"gateway.addr": "::", "gateway.allowed_clients": "192.0.2.96/31,2001:db8:1::96"})
def test_who_is_admitted_by_a_gateway_that_serves_both_families(lab):
    gateway, peer = lab.gateways
    assert gets_in(gateway.ceph_addr), f"the monitor, at {MONITOR}"
    for node, address in ((gateway, "::1"), (gateway, gateway.addr), (peer, gateway.addr6), (peer, gateway.ceph_addr)):
        wait_for(lambda: node.on_node("nvmeof-cli", "--server-address", address, "status"), ignore=RuntimeError)  # noqa: B023
    for source, address, admitted in (
        ("192.0.2.97", gateway.addr, True),
        ("2001:db8:1::96", gateway.addr6, True),
        (STRANGER, gateway.addr, False),
        (STRANGER6, gateway.addr6, False),
    ):
        with calling_from(source, address):
            status, text = call(address, "gateway", "info")
        assert status == 0 if admitted else f"Calls from {source} are not allowed" in text


@pytest.mark.long
@pytest.mark.lab(config={"gateway.addr": "0.0.0.0"})
def test_trust_follows_the_manager_and_needs_no_answer_from_ceph(lab):
    address, moved = lab.gateway.ceph_addr, "198.51.100.99"

    def move_manager(to):
        for pid, line in lab_command("env", "--details")["processes"].items():
            if line and line[0].endswith("ceph-mgr"):
                run("kill", "-9", pid)
        lab.ceph("mgr", "fail")
        lab_command("spawn", "mgr.a", "ceph-mgr", "-i", "a", "--foreground", "--public-addr", to)

    with calling_from(moved, address, "ceph"):
        assert not gets_in(address)
        move_manager(moved)
        wait_for(lambda: gets_in(address))
    assert gets_in(address), "the monitor, alone at its address now"
    move_manager(MONITOR)
    with calling_from(moved, address, "ceph"):
        wait_for(lambda: not gets_in(address))

    lab.mon("pause")
    lab.cleanups.callback(lab.mon, "resume")
    with lab.osds_paused():
        assert call(address, "gateway", "get_log_level")[0] == 0
        with calling_from(moved, address, "ceph"):
            assert not gets_in(address)


@pytest.mark.long
def test_a_monitors_machine_is_admitted_at_the_address_of_its_name(lab):
    address = lab.gateway.addr
    hosts_file = Path(f"/proc/{lab.gateway.target_pid}/root/etc/hosts")
    original = hosts_file.read_text()
    lab.cleanups.callback(hosts_file.write_text, original)
    (name,) = lab.ceph_json("node", "ls", "mon")
    with calling_from(STRANGER, address):
        assert not gets_in(address)
        hosts_file.write_text(f"{original}\n{STRANGER} {name}\n")
        wait_for(lambda: gets_in(address))
        hosts_file.write_text(f"{original}\n192.0.2.98 {name}\n")
        wait_for(lambda: not gets_in(address), interval_s=1)


def test_a_stranger_gets_metrics_without_host_nqns_and_few_connections(lab):
    gateway = lab.gateway
    export = lab.export(nqn=lab.subsystem(host=HOST_NQN))
    gateway.api.add_host(subsystem_nqn=export.nqn, host_nqn=OTHER_HOST, dhchap_key=dhchap_key())
    # With another key file it cannot admit that host, and names it as degraded.
    certificate(lab.shared / "other.key", lab.shared / "unused", "other")
    gateway.restart({"gateway.encryption_key": lab.shared / "other.key"})
    lab.connect(export)
    wait_for(lambda: f'object="{export.nqn}/{OTHER_HOST}"' in scrape(gateway.addr))
    assert HOST_NQN in scrape(gateway.addr)

    with calling_from(STRANGER, gateway.addr):
        text = scrape(gateway.addr)
        assert HOST_NQN not in text and OTHER_HOST not in text
        assert all(part in text for part in ("bdev_capacity_bytes{", "keepalive_timeout{", 'degraded{kind="host"'))
        # Each gathering has its own timings, so equal answers were gathered once.
        assert len({scrape(gateway.addr) for _ in range(20)}) < 10
        silent = [lab.cleanups.enter_context(socket.create_connection((gateway.addr, 10008), 5)) for _ in range(5)]
        assert silent[-1].recv(1) == b""
        run("ip", "route", "del", gateway.addr)
        assert HOST_NQN in scrape(gateway.addr)


def test_a_gateway_outlives_running_out_of_descriptors(lab):
    export, target = lab.export(), lab.gateway.target_pid
    host, control_plane = lab.connect(export), psutil.Process(target).parent()
    limits = control_plane.rlimit(resource.RLIMIT_NOFILE)
    # As when strangers hold that many connections to its port, for longer than any of its periods.
    control_plane.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    with pytest.raises(TimeoutError):
        wait_for(lambda: lab.gateway.target_pid != target, "the target to end", timeout_s=6)
    control_plane.rlimit(resource.RLIMIT_NOFILE, limits)
    host.write(export.nsid, 0, b"x" * 512)
    assert gets_in(lab.gateway.addr)


def test_with_mtls_a_certificate_admits_from_anywhere_but_metrics_go_by_address(lab):
    gateway, folder = lab.gateway, lab.shared
    lab.export(nqn=lab.subsystem(host=HOST_NQN))
    for side in ("server", "client"):
        certificate(folder / f"{side}.key", folder / f"{side}.cert", side, [gateway.addr])
    files = {name: folder / name.replace("_", ".") for name in ("server_key", "server_cert", "client_cert")}
    settings = {"gateway.enable_auth": True, "gateway.prometheus_exporter_ssl": True}
    gateway.start(settings | {f"mtls.{name}": path for name, path in files.items()}, wait=False)
    tls = [f"--{name}={folder / name.replace('-', '.')}" for name in ("server-cert", "client-cert", "client-key")]
    context = ssl.create_default_context(cafile=folder / "server.cert")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT

    def scrape_securely():
        return (
            urllib.request.urlopen(f"https://{gateway.addr}:10008/metrics", timeout=5, context=context).read().decode()
        )

    with calling_from(STRANGER, gateway.addr):
        wait_for(lambda: call(gateway.addr, *tls, "subsystem", "list")[0] == 0)
        # It never begins its handshake, and holds up nobody.
        lab.cleanups.enter_context(socket.create_connection((gateway.addr, 10008)))
        assert HOST_NQN not in wait_for(lambda: "keepalive_timeout{" in (text := scrape_securely()) and text)
    assert HOST_NQN in scrape_securely()


@pytest.mark.lab(gateways=0)
def test_the_agent_admits_its_own_machine_and_the_allowed_clients(lab):
    card = Card(lab).start({"nic.allowed_clients": "192.0.2.96/31"})
    address = card.node.addr
    card.node.on_node("nvmeof-cli", "--server-address", address, "nic", "status")
    with calling_from("192.0.2.97", address):
        assert call(address, "nic", "status")[0] == 0
    with calling_from(STRANGER, address):
        client, methods = Client([endpoint(address, 5500)], None, 4, None), ALL_METHODS.keys() - METHODS.keys()
        assert {client.call(name, 10).status for name in methods} == {errno.EACCES}
        status, text = call(address, "nic", "status")
        assert status == errno.EACCES and STRANGER in text and "[nic] allowed_clients" in text
        assert f"ceph_nvmeof_nic_refused_calls_total {len(methods) + 1}.0" in scrape(address, 10009)
