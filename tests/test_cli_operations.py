"""The commands that upstream's CLI lacks."""

import errno
import os
import pty
import subprocess
import threading

import pytest
import yaml
from support.credentials import dhchap_key
from support.lab import MIB
from support.management import OTHER_HOST, admits, served, size_seen, stored
from support.nvme import HOST_NQN

NQN = "nqn.2016-06.io.spdk:applied"
FILE = f"""
subsystems:
- nqn: {NQN}
  hosts:
  - {HOST_NQN}
  - {{nqn: "{OTHER_HOST}", dhchap_key: "@other.key"}}
  listeners:
  - {{host_name: gw0, address: 192.0.2.10}}
  - {{host_name: gw0, address: "2001:DB8:1::10", port: 4422}}
  kmip_servers:
  - {{name: keys, address: 192.0.2.1}}
  namespaces:
  - pool: rbd
    image: new
    size: 16M
    trash_image: true
    auto_visible: false
    hosts: ["{HOST_NQN}"]
    qos: {{rw_ios_per_second: 20500}}
  - {{nsid: 1, pool: rbd, image: old, size: 12M, block_size: 4096, load_balancing_group: 1}}
"""


@pytest.fixture
def apply(lab, tmp_path):
    (tmp_path / "other.key").write_text(dhchap_key())

    def apply(text, *flags, **options):
        (tmp_path / "group.yaml").write_text(text)
        return lab.gateway.cli("apply", "-f", tmp_path / "group.yaml", *flags, **options)

    lab.rbd("import", "--no-progress", "-", "old", input="o" * 8 * MIB)
    return apply


def test_apply_builds_what_the_file_says_and_then_has_nothing_to_do(lab, apply):
    before = stored(lab)
    assert f"+ {NQN}: namespace (rbd/new), 16M" in apply(FILE, "--dry-run").stdout
    assert stored(lab) == before
    apply(FILE)
    host = served(lab, lab.gateway.addr, NQN, 2)
    assert (host.read(1, 0, 1), size_seen(host, 1), size_seen(host, 2)) == (b"o" * 4096, 12 * MIB, 16 * MIB)
    assert admits(lab.gateway.addr6, NQN, 4422)
    applied = stored(lab)
    exported = lab.gateway.cli("export").stdout
    for text in (FILE, exported, lab.gateway.cli("--format=json", "export").stdout):
        assert apply(text, "--prune").stdout == "Nothing to change\n"
    assert stored(lab) == applied

    changed = apply(FILE.replace("16M", "20M").replace("{rw_ios_per_second: 20500}", "{}"), "--rekey").stdout
    assert changed.endswith("Changes made: 3\n")
    assert size_seen(host, 2) == 20 * MIB
    apply(exported)
    assert lab.gateway.cli("export").stdout == exported.replace("16M", "20M")


def test_an_export_rebuilds_the_group_with_the_same_identities(lab, apply):
    apply(FILE.replace("trash_image: true", "trash_image: false"))
    exported = lab.gateway.cli("export").stdout
    apply("subsystems: []", "--prune")
    assert yaml.safe_load(lab.gateway.cli("export").stdout) == {"subsystems": []}
    refusal = apply(exported, check=False)
    assert (refusal.returncode, "none is stored" in refusal.stderr) == (errno.EINVAL, True)
    assert not lab.gateway.api.list_subsystems().subsystems
    apply(exported.replace("'-'", "'@other.key'"))
    assert lab.gateway.cli("export").stdout == exported


def test_apply_deletes_only_when_told_to(lab, apply):
    apply(FILE)
    before = stored(lab)
    assert "--prune" in apply("subsystems: []").stderr
    assert apply("subsystems: []", "--prune", check=False).returncode == errno.EINVAL
    assert stored(lab) == before
    apply(f"subsystems: [{{nqn: '{NQN}'}}]", "--prune", "--i-am-sure")
    assert [key for key in stored(lab) if NQN in key] == [f"subsystem_{NQN}"]
    assert lab.rbd("ls") == "old\n"


def test_apply_stops_at_a_refusal_and_resumes(lab, apply):
    failed = apply(FILE.replace("pool: rbd\n", "pool: absent\n"), check=False)
    assert (failed.returncode, "apply again" in failed.stderr) == (errno.ENODEV, True)
    assert f"+ {NQN}: subsystem" not in apply(FILE).stdout
    assert served(lab, lab.gateway.addr, NQN, 2).namespaces() == [1, 2]


def test_tables_fit_a_terminal(lab, apply):
    apply(FILE)
    served(lab, lab.gateway.addr, NQN).read(1, 0, 1)
    for command in ("status", "subsystem list", "ns list", "ns get_io_stats", "ns list_data_paths", "connection list"):
        reader, terminal = pty.openpty()
        words = ["nvmeof-cli", "--server-address", lab.gateway.addr, *command.split()]
        with subprocess.Popen(words, stdout=terminal, env=os.environ | {"COLUMNS": "80"}), open(reader) as screen:
            os.close(terminal)
            lines = []
            with pytest.raises(OSError, match="Input/output"):
                lines.extend(screen)
        # A title is left for the terminal to wrap.
        widths = [len(line.rstrip()) for line in lines if line[0] in "│╒ "]
        assert widths and max(widths) <= 80, command
        assert NQN in "".join(lines) or command in ("status", "ns get_io_stats"), command


@pytest.mark.lab(gateways=2)
def test_top_status_and_drain_cover_the_whole_group(lab, wait_for):
    first, second = lab.gateways
    exports = [lab.export(anagrpid=1), lab.export(anagrpid=2)]
    wait_for(lambda: [lab.owner(export) for export in exports] == lab.gateways)
    hosts, done = [lab.connect(export) for export in exports], threading.Event()

    def load():
        while not done.is_set():
            hosts[0].read(1, 0, 8)
            hosts[1].write(1, 0, bytes(8192))

    (loader := threading.Thread(target=load)).start()
    try:
        rows = {row["image"]: row for row in first.cli_json("top", "--interval=1")["namespaces"]}
    finally:
        done.set()
        loader.join()
    reader, writer = (rows[f"rbd/{export.image}"] for export in exports)
    assert reader["read_bytes_per_second"] / reader["read_iops"] == pytest.approx(4096)
    assert writer["write_bytes_per_second"] / writer["write_iops"] == pytest.approx(8192)
    assert writer["write_latency_ms"] > 0 == reader["write_iops"]
    assert "healthy" in first.cli("status").stdout

    first.cli("gateway", "drain", "--gateway", second.host)
    assert lab.owner(exports[1]) is first
    states = [(each["state"], each["namespaces_served"]) for each in second.cli_json("status")["gateways"]]
    assert states == [("up", 2), ("draining", 0)]
    second.cli("gateway", "undrain")
    wait_for(lambda: lab.owner(exports[1]) is second)

    second.kill()
    wait_for(lambda: "DEGRADED" in first.cli("status").stdout)
    assert "not counted: client.nvmeof.gw1" in first.cli("top", "--interval=1").stdout


def test_an_error_points_to_the_list_of_nqns_only_if_the_nqn_is_the_trouble(lab):
    export = lab.export()

    def refusal(nqn):
        move = ("namespace", "change_location", "-n", nqn, "--nsid", export.nsid, "--location", "east")
        return lab.gateway.cli(*move, check=False).stderr

    assert "`namespace list`" in refusal(export.nqn + "-mistyped")
    assert refusal(export.nqn) == "No gateway is at location 'east'\n"
