"""The parts of the command line that need no gateway."""

import contextlib
import errno
import itertools
import pty
import random
import socket
import subprocess
import sys
from argparse import ArgumentTypeError
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

import grpc
import pytest

from control.api.proto import gateway_pb2 as pb
from control.api.proto.operations_pb2 import procedure_status
from control.cli import schema, values
from control.cli.client import METHODS, Refused
from control.cli.plan import Plan
from control.cli.table import Column, render, text_width
from control.cli.top import COLUMNS, Rates, summed_rates

NQN = "nqn.2016-06.io.spdk:a"
HOST = "nqn.2016-06.io.spdk:host"
KEY = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:"


@pytest.fixture
def cli():
    """Runs against a port of ours where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        server = ["--server-address=127.0.0.1", f"--server-port={reserved.getsockname()[1]}"]
        command = [sys.executable, "-m", "control.cli", *server]
        yield lambda line, stderr=subprocess.PIPE: subprocess.run(
            command + line.split(), stdout=subprocess.PIPE, stderr=stderr, text=True, check=False
        )


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("", 255, "commands:"),
        ("namespace", 2, "list_hosts"),
        ("gw info", errno.EINVAL, "--server-address"),
        ("--format json ns list", errno.EINVAL, '"status": 22'),
        ("get_subsystems", 2, "No answer"),
        ("--server-cert /dev/null gw info", 2, "--client-key"),
        ("ns add -n x -p p -i i --size 1G", 2, "--rbd-create-image"),
        ("ns add -n x -p p -i i -c --size 10737418240", 2, "10737418240B is bytes"),
        ("ns list --format json", errno.EINVAL, '"status": 22'),
        ("ns list --formats", 2, "unrecognized"),
        ("--version", 0, "CLI version: 1.8.2 (package 2."),
        ("--ver listener add --ver -n x -t gw -a ::1", errno.EINVAL, "No answer"),
        ("gw drain --server-address 127.0.0.1,::1", 2, "--gateway"),
        ("ns del -n x --nsid 4294967296", 2, "4294967295"),
        ("listener add -n x -t gw -a ::1 -f ipv4", 2, "not an ipv4"),
        ("host add -n x -t a -k @/absent", 2, "cannot read /absent"),
        (f"host add -n x -t a b -k {KEY}", 2, "one host"),
        (f"host list -n x {KEY}", 2, "<key>"),
        ("completion", 0, "change_load_balancing_group"),
    ],
)
def test_exit_codes_and_messages(cli, line, status, text):
    result = cli(line)
    assert result.returncode == status
    assert text in result.stdout + result.stderr
    assert KEY not in result.stdout + result.stderr


def test_results_go_to_standard_output_unless_log_is_asked_for(cli):
    assert cli("version").stdout == cli("--output log version").stderr == "CLI version: 1.8.2\n"


def test_sizes():
    sizes = {"20": 20 << 20, "20G": 20 << 30, " 2 gib ": 2 << 30, "2048KB": 2 << 20, "1048576B": 1 << 20, "1P": 1 << 50}
    sizes |= {"1.5T": 3 << 39, "10Gi": 10 << 30, "0.1G": 103 << 20, "20000000M": 20000000 << 20}
    assert {text: values.size(text) for text in sizes} == sizes
    assert all(values.size(values.exact_size(size)) == size for size in sizes.values())
    for text in ("", "0", "-1", "1.5", "0.0G", "1,5G", "104857600", "1K", "G", "16384P", "1E", "1_0"):
        with pytest.raises(ArgumentTypeError):
            values.size(text)


@pytest.mark.parametrize("seed", range(20))
def test_a_table_fits_and_loses_no_text_of_a_column_that_must_stay(seed):
    rng = random.Random(seed)

    def sentence():
        return " ".join("".join(rng.choices("ab名\x1b", k=3)) for _ in range(rng.randrange(8)))

    rows = [["x" * rng.randrange(60), *(sentence() for _ in range(5))] for _ in range(4)]
    columns = [Column("h", itemgetter(i), rng.randrange(3) if i in (1, 2, 3) else i // 5) for i in range(6)]
    room = rng.randrange(60, 200)
    text = render(columns, rows, seed % 2 == 0, room)
    assert max(map(text_width, text.splitlines())) <= room
    assert all(row[0] in text.split() for row in rows if row[0])
    assert "\x1b" not in text


def test_top_keeps_whole_names_at_80_columns():
    nqn = "nqn.2014-08.org.nvmexpress:uuid:6f1c1f0e-7a54-4a0e-9d3c-0c6f1e2b3a4d"
    lines = render(COLUMNS["namespace"], [Rates(nqn, nsid, "rbd/disk") for nsid in (1, 2)], False, 80).splitlines()
    assert (lines[1], [line.split()[0] for line in lines[2:]]) == (nqn, ["1", "2"])
    assert max(map(len, lines)) <= 80
    assert "NSID" in render(COLUMNS["namespace"], [], False, 80)


@pytest.fixture
def mute_address():
    """Takes connections and says nothing, like a frozen gateway."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


def test_a_mute_gateway_times_out(cli, mute_address):
    result = cli(f"status --server-address {mute_address} --timeout 0.2")
    assert (result.returncode, "0.2 s" in result.stderr) == (errno.ETIMEDOUT, True)


@contextlib.contextmanager
def scripted_gateway(replies, *calls):
    """Gives these calls of one service the replies in turn. Yields its address."""
    answer = grpc.unary_unary_rpc_method_handler(lambda _request, _context: next(replies).SerializeToString())
    service = METHODS[calls[0]].containing_service.name
    handler = grpc.method_handlers_generic_handler(service, dict.fromkeys(calls, answer))
    server = grpc.server(ThreadPoolExecutor(), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None)


def test_the_first_gateway_that_answers_is_used(cli, mute_address):
    with scripted_gateway(itertools.repeat(pb.gateway_info(version="7.7.7")), "get_gateway_info") as address:
        result = cli(f"--server-address 127.0.0.1,{mute_address},{address} --timeout 1 gw version")
    assert (result.returncode, result.stdout) == (0, "Gateway's version: 7.7.7\n")


def test_a_migration_shows_its_progress_on_a_terminal_and_outlasts_a_silent_gateway(cli):
    copying = [procedure_status(id="a", step="copying", percent=percent) for percent in (10, 50)]
    replies = iter([copying[0], procedure_status(status=errno.ETIMEDOUT), copying[1], procedure_status()])
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "wb") as stderr:
        with scripted_gateway(replies, "namespace_migrate", "get_procedure") as address:
            result = cli(f"--server-address {address} ns migrate -n {NQN} --nsid 1 -p fast", stderr)
        assert (result.returncode, result.stdout) == (0, f"Migrating namespace 1 in {NQN} to fast: Successful\n")
        assert f"[{'#' * 15}{'.' * 15}] copying 50%" in shown.read(4096).decode()


def test_top_sums_gateways_and_ignores_one_that_restarted():
    def counters(seconds, reads, latency_ms):
        bdev = {"bdev_name": "b", "num_read_ops": reads, "bytes_read": reads * 10, "read_latency_ticks": latency_ms}
        return pb.list_namespaces_io_stats_info(tick_rate=1000, ticks=seconds * 1000, namespaces=[bdev])

    samples = [
        (counters(10, 100, 100), counters(12, 700, 700)),
        (counters(50, 0, 0), counters(52, 200, 1000)),
        (counters(90, 5000, 5000), counters(92, 3, 3)),
    ]
    (row,) = summed_rates([pb.namespace_cli(bdev_name="b")], samples)
    assert (row.read_iops, row.read_bytes_per_second, row.read_latency_ms, row.write_iops) == (400, 4000, 2, 0)


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "group.yaml").write_bytes(text.encode(encoding))
        return schema.load(str(tmp_path / "group.yaml"))

    return load


def subsystem(body):
    return f"subsystems:\n- nqn: {NQN}\n  {body}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_values_stay_as_written(load, tmp_path, encoding):
    (tmp_path / "host.key").write_text(KEY + "\n")
    text = subsystem(f"""Hosts: [{{nqn: "{HOST}", dhchap-key: "@host.key"}}]

  namespaces:
  - &usual {{pool: rbd, image: 007, location: no, size: 2 GiB, read_only: YES}}
  - {{<<: *usual, image: 1e3, nsid: 010}}""")
    (loaded,) = load(text.replace("\n", "\r\n"), encoding)
    usual = {"pool": "rbd", "image": "007", "location": "no", "size": 2 << 30, "read_only": True}
    assert loaded["namespaces"] == [usual, usual | {"image": "1e3", "nsid": 10}]
    assert loaded["hosts"] == [{"nqn": HOST, "dhchap_key": KEY}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("subsystems:\n", "lacks `subsystems`"),
        ("subsystems: []\n---\nsubsystems: []\n", "line 3: a second YAML document"),
        pytest.param("subsystems: " + "[" * 10**6, "nest", id="brackets"),
        pytest.param("subsystems:\n" + "- " * 10**6, "nest", id="dashes"),
        pytest.param(
            "x-0: &a0 {}\n" + "".join(f"x-{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 50}]}}\n" for n in range(8)),
            "aliases written out",
            id="aliases",
        ),
        (subsystem('dhchap_key: "@/dev/zero"'), "longer than 4 KiB"),
        ("subsystems: [{nqn: disk1}]", "line 1: nqn"),
        (subsystem("dhchap_key:"), "line 3: `dhchap_key` has no value"),
        (subsystem("hosts: [*]"), "quotes"),
        (subsystem("namespace: []"), "line 3: an entry of subsystems has no key `namespace`; try namespaces"),
        (subsystem(f"nqn: {NQN}"), "twice"),
        (subsystem("namespaces: [{pool: a, image: b}, {pool: a, image: b}]"), "image a/b twice"),
        (subsystem("namespaces: [{pool: a, image: b, size: 1.5}]"), "not a size"),
        (subsystem("namespaces: [&a {<<: *a}]"), "nested"),
        (subsystem("listeners: [{host_name: a, address: 1.2.3}]"), "not an IP address"),
        (subsystem(f'dhchap_key: "{KEY.replace("AAAC", "AABC")}"'), "checksum"),
    ],
)
def test_bad_yaml_is_refused_with_its_cause(load, text, cause):
    with pytest.raises(Refused) as refusal:
        load(text)
    assert cause in str(refusal.value)
    assert "AAAAAAAA" not in str(refusal.value)


def test_anchors_may_be_kept_under_keys_of_their_own(load):
    text = "x-usual: &usual {pool: rbd}\n" + subsystem("namespaces: [{<<: *usual, image: a}]") + "---\n"
    assert load(text) == [{"nqn": NQN, "namespaces": [{"pool": "rbd", "image": "a"}]}]


def present(**settings):
    namespace = {"nsid": 1, "pool": "rbd", "image": "a", "size": 2 << 20, "auto_visible": False, "hosts": [HOST]}
    namespace |= {"auto_resize": True, "trash_image": False, "location": "", "qos": {"rw_ios_per_second": 1000}}
    return [{"nqn": NQN, "hosts": [{"nqn": HOST, "dhchap_key": "-"}], "namespaces": [namespace | settings]}]


def test_what_a_file_omits_is_left_alone(load):
    plan = Plan().compare(load(subsystem("namespaces: [{pool: rbd, image: a, size: 1M}]")), present())
    assert (plan.steps, plan.conflicts, plan.unnamed) == ([], [], 2)
    assert "never shrinks" in plan.notes[0]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("namespaces: [{nsid: 1, pool: rbd, image: b}]", "image cannot change"),
        ("namespaces: [{nsid: 2, pool: rbd, image: a}]", "nsid cannot change"),
        ("namespaces: [{pool: rbd, image: a, read_only: yes}]", "read_only cannot change"),
        (f"namespaces: [{{pool: rbd, image: new, hosts: ['{HOST}']}}]", "auto_visible"),
        (f"hosts: [{{nqn: '{HOST}2', dhchap_key: '-'}}]", "none is stored"),
        (f"namespaces: [{{pool: rbd, image: a, hosts: ['{HOST}t']}}]", f"did you mean {HOST}?"),
        ("hosts: [laptop]", "not of the form"),
    ],
)
def test_what_cannot_be_done_is_found_before_anything_is(load, body, cause):
    assert cause in Plan().compare(load(subsystem(body)), present()).conflicts[0]


def test_pruning_an_image_needs_confirmation():
    assert Plan().compare([], present(trash_image=True)).steps == []
    assert "--i-am-sure" in Plan(prune=True).compare([], present(trash_image=True)).conflicts[0]


UUID = "6f1c1f0e-7a54-4a0e-9d3c-0c6f1e2b3a4d"


@pytest.mark.parametrize(
    ("more", "settings", "ending", "creates"),
    [
        ("", {"missing_images": {"rbd/b"}}, "1M, creates image", True),
        ("", {"missing_images": set()}, "1M", False),
        ("", {}, "1M, creates image if it is missing", True),
        (f", uuid: {UUID}", {"missing_images": set()}, "1M", False),
        (f", uuid: {UUID}", {}, "1M", False),
        (f", uuid: {UUID}", {"missing_images": {"rbd/b"}, "create_blank_images": True}, "1M, creates image", True),
    ],
)
def test_an_image_is_created_only_where_the_plan_says_so(load, more, settings, ending, creates):
    wanted = load(subsystem(f"namespaces: [{{pool: rbd, image: b, size: 1M{more}}}]"))
    plan = Plan(**settings).compare(wanted, present())
    (step,) = plan.steps
    assert (step.text.endswith(ending), bool(step.fields["create_image"]), plan.conflicts) == (True, creates, [])


def test_an_image_that_the_plan_itself_removes_counts_as_missing(load):
    wanted = load(subsystem(f"namespaces: [{{pool: rbd, image: a, size: 1M, uuid: {UUID}, force: yes}}]"))
    plan = Plan(prune=True, i_am_sure=True, missing_images=set()).compare(wanted, present(trash_image=True))
    assert "--create-blank-images" in plan.conflicts[0]
