"""Upstream's clients work against our gateway, and scripts written for upstream's CLI work with ours."""

import errno
import json
import os
import time

import pytest
import yaml
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from support.commands import run
from support.credentials import dhchap_key, tls_key
from support.lab import MIB
from support.management import OTHER_HOST, admits, served, size_seen, stored
from support.nvme import HOST_NQN, NvmeError, Status

from control.api.proto import gateway_pb2
from control.cli.main import build_parser

NQN = "nqn.2016-06.io.spdk:scenario"
FIRST_FIELD_OF_OURS = 100
# What upstream has added since 1.8.2: test_newer_upstream.py has its use.
NEWER_FIELDS = {
    "create_subsystem_req": (11, 12),
    "subsystem": (14,),
    "subsystem_cli": (14,),
    "del_kmip_server_endpoints_req": (4,),
    "set_keep_host_connected_req": (3,),
    "namespace_cli": (27, 28),
}
NEWER_NAMES = ("unpin", "group_config_network_masks", "extended_io_statistics", "statistics_entry")
ADMISSION = ("-n", NQN, "-t", HOST_NQN)

# Runs in either program's interpreter: each command's flags, and whether each is required and takes values.
DESCRIBE = """
def describe(parser, path=""):
    flags, found = {}, {}
    for action in parser._actions:
        flags |= dict.fromkeys(action.option_strings, [action.required, action.nargs, action.option_strings[:1]])
        if not action.option_strings:
            for name, child in action.choices.items():
                found |= describe(child, f"{path} {name}".strip())
    return found | {path: flags}
"""


def in_upstream(program):
    environment = os.environ | {"PYTHONPATH": "/opt/upstream/src"}
    return run("/opt/upstream/bin/python", "-P", "-c", program, env=environment).stdout


@pytest.fixture(scope="module")
def upstream_commands():
    program = "import json; from control.cli import GatewayClient as G; print(json.dumps(describe(G.cli.parser)))"
    return json.loads(in_upstream(DESCRIBE + program))


def test_the_proto_is_upstreams_on_the_wire():
    def declarations(serialized):
        file = FileDescriptorProto.FromString(serialized)
        (service,) = file.service
        for message in file.message_type:
            newer = NEWER_FIELDS.get(message.name, ())
            for field in [each for each in message.field if each.number >= FIRST_FIELD_OF_OURS or each.number in newer]:
                if field.proto3_optional:  # Each has a oneof of its own, and ours come last.
                    message.oneof_decl.pop()
                message.field.remove(field)
        named = (*file.message_type, *file.enum_type, *service.method)
        named = [each for each in named if not any(part in each.name for part in NEWER_NAMES)]
        return file.package, file.syntax, service.name, {(type(each).__name__, each.name): each for each in named}

    theirs = in_upstream("from control.proto.gateway_pb2 import DESCRIPTOR as D; print(D.serialized_pb.hex())")
    ours = declarations(gateway_pb2.DESCRIPTOR.serialized_pb)
    assert ours == declarations(bytes.fromhex(theirs))
    assert sum(kind == "MethodDescriptorProto" for kind, _ in ours[-1]) == 46


def test_every_flag_and_abbreviation_of_upstreams_cli_means_the_same(upstream_commands):
    scope = {}
    exec(DESCRIBE, scope)
    ours = scope["describe"](build_parser())
    for command, flags in upstream_commands.items():
        assert {name: ours[command].get(name) for name in flags} == flags, command
        for prefix in {name[:length] for name in flags if name[1] == "-" for length in range(3, len(name))}:
            meant = [name for name in flags if name.startswith(prefix)]
            if len(meant) == 1 and prefix in ours[command]:
                assert ours[command][prefix] == flags[meant[0]], (command, prefix)
            elif len(meant) == 1:
                assert [name for name in ours[command] if name.startswith(prefix)] == meant, (command, prefix)


class Script:
    """Runs one CLI, and notes which commands it has been through."""

    def __init__(self, lab, program):
        self.lab, self.gateway, self.program, self.touched = lab, lab.gateway, program, set()

    def __call__(self, *words, status=0, format="text"):
        self.touched |= {words[0], " ".join(words[:2])}
        result = self.gateway.cli("--output=stdio", f"--format={format}", *words, program=self.program, check=False)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    def read(self, *words):
        """Upstream's CLI checks a reply only when it prints text, so that runs too."""
        assert self(*words).strip()
        reply = json.loads(self(*words, format="json"))
        if self.program != "nvmeof-cli" and not any("stat" in word for word in words[:2]):
            ours = self.gateway.cli_json(*words)
            for row in (*ours.get("namespaces", ()), *ours.get("connections", ())):
                for unknown_there in ("pinned", "host_traddr", "host_trsvcid", "gateway"):
                    row.pop(unknown_there, None)
            assert ours == reply
        return reply


def gateway_commands(cli):
    assert cli.read("version")["version"] == cli.read("gateway", "version")["version"] == "1.8.2"
    info = cli.read("gateway", "info")
    assert (info["hostname"], info["load_balancing_group"], info["bool_status"]) == ("gw0", 1, True)
    assert yaml.safe_load(cli("gateway", "info", format="yaml")) == info
    cli("gateway", "set_log_level", "-l", "WARNING")
    assert cli.read("gateway", "get_log_level")["log_level"] == "warning"
    cli("spdk_log_level", "set", "--level", "error", "--print", "warning", "-e", "bdev")
    logs = cli.read("spdk_log_level", "get", "--all")
    assert (logs["log_level"], logs["log_print_level"]) == ("ERROR", "WARNING")
    assert {"nvmf", "bdev"} <= {flag["name"] for flag in logs["nvmf_log_flags"] if flag["enabled"]}
    assert cli.gateway.spdk("log_get_level") == "ERROR"
    cli("spdk_log_level", "disable", "-e", "bdev")
    assert not any(cli.gateway.spdk("log_get_flags").values())


def export_and_connect(cli):
    address = cli.gateway.addr
    assert f"Adding subsystem {NQN}: Successful" in cli("subsystem", "add", "-n", NQN, "-s", "SERIAL1", "-m", 32)
    cli("subsystem", "add", "-n", NQN, status=errno.EEXIST)
    cli("listener", "add", "-n", NQN, "--host-name", "gw0", "--traddr", address, "--trsvcid", 4420)
    cli("namespace", "add", "-n", NQN, "--rbd-pool", "rbd", "--rbd-image", "disk", "--size", "16M", "--rbd-create")
    assert not admits(address, NQN)
    cli("host", "add", "-n", NQN, "--host", "*")
    assert admits(address, NQN, host_nqn=OTHER_HOST)
    cli("host", "del", "-n", NQN, "--host", "*")
    cli("host", "add", *ADMISSION)
    assert not admits(address, NQN, host_nqn=OTHER_HOST)
    host = served(cli.lab, address, NQN)
    assert (host.data.serial, host.data.model) == ("SERIAL1", "Ceph bdev Controller")
    (subsystem,) = cli.read("subsystem", "list")["subsystems"]
    assert (subsystem["namespace_count"], subsystem["max_namespaces"]) == (1, 32)
    assert [each["nqn"] for each in cli.read("host", "list", "-n", NQN)["hosts"]] == [HOST_NQN]
    (listener,) = cli.read("listener", "list", "-n", NQN)["listeners"]
    assert (listener["traddr"], listener["active"], listener["manual"]) == (address, True, True)
    (own,) = cli.read("gateway", "listener_info", "-n", NQN)["gw_listeners"]
    assert {"grp_id": 1, "state": "OPTIMIZED"} in own["lb_states"]
    (reported,) = json.loads(cli("get_subsystems").split("\n", 1)[1])["subsystems"]
    assert reported["namespaces"][0]["uuid"] == str(host.namespace_uuid(1))
    return host


def statistics(cli, host):
    (connection,) = cli.read("connection", "list", "-n", NQN)["connections"]
    assert (connection["traddr"], connection["controller_id"]) == (cli.gateway.addr, host.cntlid)
    cli("gateway", "set_io_stats_mode", "--disable")
    assert not cli.gateway.api.get_gateway_info().io_stats_enabled
    cli("gateway", "set_io_stats_mode", "--enable")
    for block in range(10):
        host.write(1, 8 * block, b"w" * 4096)
    assert cli.read("connection", "get_io_statistics", *ADMISSION)["total_num_ios"] == "10"
    cli("connection", "reset_io_statistics", *ADMISSION)
    assert not cli.gateway.api.get_connection_io_statistics(subsystem_nqn=NQN, host_nqn=HOST_NQN).total_num_ios
    (counters,) = cli.read("namespace", "get_io_stats", "-n", NQN, "--nsid", 1)["namespaces"]
    assert (counters["num_write_ops"], counters["bytes_written"]) == ("10", "40960")
    assert sum(int(group["completed_nvme_io"]) for group in cli.read("gateway", "get_stats")["poll_groups"]) >= 10
    assert any(int(thread["busy"]) for thread in cli.read("gateway", "get_thread_stats")["threads"])


def namespace_commands(cli, host):
    first = ("-n", NQN, "--nsid", 1)
    cli("namespace", "resize", *first, "--size", "32MB")
    assert size_seen(host, 1) == 32 * MIB
    cli("namespace", "resize", *first, "--size", "8", status=errno.EINVAL)
    cli("namespace", "set_auto_resize", *first, "--auto-resize-enabled", "no")
    cli.lab.rbd("resize", "disk", "--size", "48")
    cli("namespace", "change_load_balancing_group", *first, "-l", 1)
    cli("namespace", "change_location", *first)
    assert size_seen(host, 1) == 32 * MIB
    cli("namespace", "refresh_size", *first)
    assert size_seen(host, 1) == 48 * MIB

    cli("namespace", "set_qos", *first, "--rw-ios-per-second", 900, "--w-megabytes-per-second", 50)
    started = time.monotonic()
    for _ in range(600):
        host.read(1, 0, 1)
    assert time.monotonic() - started > 0.5
    (listed,) = cli.read("namespace", "list", *first)["namespaces"]
    assert (listed["rw_ios_per_second"], listed["w_mbytes_per_second"]) == ("900", "50")
    assert (listed["rbd_image_size"], listed["disable_auto_resize"]) == (str(48 * MIB), True)
    assert cli.read("namespace", "list_locations")["namespaces"] == [listed]

    cli("namespace", "change_visibility", *first, "--auto-visible", "no", "--force")
    assert host.namespaces() == []
    cli("namespace", "add_host", *first, "-t", HOST_NQN)
    assert host.read(1, 0, 8) == b"w" * 4096
    assert cli.read("namespace", "list_hosts", *first)["namespaces"][0]["hosts"] == [HOST_NQN]
    cli("namespace", "del_host", *first, "-t", HOST_NQN)
    with pytest.raises(NvmeError) as refusal:
        host.read(1, 0, 8)
    assert refusal.value.completion.status == Status.INVALID_NAMESPACE

    cli("namespace", "set_rbd_trash_image", *first, "--rbd-trash-image-on-delete", "yes")
    cli("namespace", "del", *first, status=errno.EINVAL)
    cli("namespace", "del", *first, "--i-am-sure")
    assert cli.lab.rbd("ls") == ""


def key_commands(cli):
    def keys():
        host = next(each for each in cli.gateway.api.list_hosts(subsystem=NQN).hosts if each.nqn == OTHER_HOST)
        return host.use_psk, host.use_dhchap, gateway_pb2.DHCHAPControllerKeyOrigin.Name(host.dhchap_controller_origin)

    other = ("-n", NQN, "-t", OTHER_HOST)
    cli("host", "del", *ADMISSION)
    cli("host", "add", *other, "--psk", tls_key())
    cli("host", "change_key", *other, "-k", dhchap_key())
    cli("host", "change_controller_key", *other, "-c", dhchap_key())
    assert keys() == (True, True, "host_specific")
    cli("host", "del_controller_key", *other)
    cli("subsystem", "change_key", "-n", NQN, "-k", dhchap_key())
    assert keys() == (True, True, "subsystem_implicit")
    cli("subsystem", "del_key", "-n", NQN)
    cli("host", "del_key", *other)
    assert keys() == (True, False, "no_key")

    server = ("-n", NQN, "--server-name", "keys", "--address", "192.0.2.1")
    cli("subsystem", "add_kmip_server_endpoint", *server)
    assert cli.read("subsystem", "list_kmip_server_endpoints")["endpoints"][0]["port"] == 5696
    cli("subsystem", "del_kmip_server_endpoint", *server)
    assert not cli.gateway.api.list_kmip_server_endpoints(subsystem_nqn=NQN).endpoints


def network_commands(cli):
    address = cli.gateway.addr
    cli("host", "add", *ADMISSION)
    cli("listener", "del", "-n", NQN, "-t", "gw0", "-a", address, "-s", 4420, "--force")
    assert not admits(address, NQN)
    cli("subsystem", "add_network", "-n", NQN, "--network-mask", "192.0.2.0/24")
    assert admits(address, NQN)
    cli("gateway", "refresh_network", "-n", NQN)
    cli("subsystem", "del_network", "-n", NQN, "--network-mask", "192.0.2.0/24")
    assert not admits(address, NQN)
    cli("subsystem", "del", "-n", NQN)
    assert not [key for key in stored(cli.lab) if NQN in key]


@pytest.mark.parametrize("program", ["upstream-cli", "nvmeof-cli"])
def test_a_script_that_uses_every_command(lab, upstream_commands, program):
    cli = Script(lab, program)
    host = export_and_connect(cli)
    statistics(cli, host)
    namespace_commands(cli, host)
    key_commands(cli)
    network_commands(cli)
    gateway_commands(cli)
    aliases = ("gw", "ns")
    assert {name for name in upstream_commands if name and name.split()[0] not in aliases} <= cli.touched


def test_the_status_codes_that_ceph_csi_branches_on(lab):
    raw, address = lab.gateway.raw, lab.gateway.addr
    subsystem = {"subsystem_nqn": NQN, "enable_ha": True, "no_group_append": True, "network_mask": ["192.0.2.0/24"]}
    assert [raw.create_subsystem(**subsystem).status for _ in range(2)] == [0, errno.EEXIST]
    assert [(each.traddr, each.manual) for each in raw.list_listeners(subsystem=NQN).listeners] == [(address, False)]

    listener = {"nqn": NQN, "host_name": "gw0", "traddr": address, "trsvcid": 4430}
    assert [raw.create_listener(**listener).status for _ in range(2)] == [0, errno.EEXIST]
    assert raw.create_listener(**listener | {"host_name": "gw7", "traddr": "192.0.2.17"}).status in (0, errno.EREMOTE)
    assert [raw.delete_listener(**listener).status for _ in range(2)] == [0, errno.ENOENT]

    host = {"subsystem_nqn": NQN, "host_nqn": HOST_NQN}
    assert [raw.add_host(**host).status for _ in range(2)] == [0, errno.EEXIST]

    lab.rbd("namespace", "create", "rbd/csi")
    lab.rbd("create", "rbd/csi/volume", "--size", "8")
    volume = {"rbd_pool_name": "rbd", "rados_namespace_name": "csi", "rbd_image_name": "volume", "block_size": 4096}
    assert [raw.namespace_add(subsystem_nqn=NQN, **volume).status for _ in range(2)] == [0, errno.EEXIST]
    (listed,) = raw.list_namespaces(subsystem=NQN).namespaces
    assert {name: getattr(listed, name) for name in volume} == volume
    node = served(lab, address, NQN)
    assert (str(node.namespace_uuid(1)), node.block_size(1)) == (listed.uuid, 4096)

    namespace = {"subsystem_nqn": NQN, "nsid": 1}
    lab.rbd("config", "image", "set", "rbd/csi/volume", "rbd_qos_iops_limit", "5000")
    assert raw.namespace_set_qos_limits(**namespace, rw_ios_per_second=1000).status == errno.EEXIST
    assert raw.namespace_set_qos_limits(**namespace, rw_ios_per_second=1000, force=True).status == 0

    assert [raw.remove_host(**host).status for _ in range(2)] == [0, errno.ENOENT]
    assert not admits(address, NQN)
    assert [raw.namespace_delete(**namespace).status for _ in range(2)] == [0, errno.ENODEV]
    assert raw.namespace_add(subsystem_nqn=NQN, **volume).status == 0
    assert [raw.delete_subsystem(subsystem_nqn=NQN, force=True).status for _ in range(2)] == [0, errno.ENOENT]
    assert raw.namespace_delete(**namespace).status in (errno.ENOENT, errno.ENODEV)
    assert raw.delete_listener(**listener).status == raw.remove_host(**host).status == errno.ENOENT
    assert lab.rbd("ls", "rbd/csi") == "volume\n"
