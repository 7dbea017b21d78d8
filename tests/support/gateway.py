"""One gateway of the lab, as a test sees it."""

import json
import re
from pathlib import Path

import grpc
from google.protobuf.message_factory import GetMessageClass

from control.api.proto import gateway_pb2, operations_pb2

from .commands import lab_command, run
from .spdk import spdk_call
from .waiting import wait_for

METHODS = {
    method.name: method
    for module in (gateway_pb2, operations_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
]
# Calls and commands whose effect outlives the subsystems, so that the next test needs new gateways.
LASTING = re.compile(r"^(set_|disable|drain|undrain)|log_level|io_stats_mode")


class ApiError(Exception):
    def __init__(self, method, reply):
        super().__init__(f"{method}: {reply.error_message} ({reply.status})")
        self.status, self.message = reply.status, reply.error_message


class Api:
    """`api.create_subsystem(subsystem_nqn=...)`, or with a request message, for every RPC of both services."""

    def __init__(self, gateway, check):
        self._gateway, self._check = gateway, check

    def __getattr__(self, name):
        if name not in METHODS:
            raise AttributeError(name)
        method = METHODS[name]
        request_type, reply_type = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        path = f"/{method.containing_service.full_name}/{name}"

        def call(request=None, /, timeout=60, **fields):
            self._gateway.disturbed |= bool(LASTING.search(name))
            stub = self._gateway.channel.unary_unary(path, request_type.SerializeToString, reply_type.FromString)
            reply = stub(request_type(**fields) if request is None else request, timeout=timeout)
            if self._check and getattr(reply, "status", 0):
                raise ApiError(name, reply)
            return reply

        return call


class Gateway:
    def __init__(self, index):
        self.index, self.host, self.port = index, f"gw{index}", 5500
        self.addr, self.addr6 = f"192.0.2.{10 + index}", f"2001:db8:1::{10 + index}"
        self.ceph_addr = f"198.51.100.{10 + index}"
        self.directory = Path("/lab") / self.host
        self.channel = None
        self._reconnect()
        self.api = Api(self, check=True)  # Raises ApiError unless the status is 0.
        self.raw = Api(self, check=False)
        self.disturbed = False

    def __repr__(self):
        return self.host

    def _reconnect(self):
        self.channel = grpc.insecure_channel(f"{self.addr}:{self.port}", CHANNEL_OPTIONS)

    def act(self, action, *options):
        self.disturbed = True
        return lab_command("gateway", self.index, action, *options)

    def stop(self):
        self.act("stop")

    def kill(self):
        self.act("kill")

    def kill_target(self):
        self.act("kill-target")

    def pause(self):
        self.act("pause")

    def resume(self):
        self.act("resume")

    def cut_ceph(self):
        self.act("cut-ceph")

    def cut_hosts(self):
        self.act("cut-hosts")

    def drop_hosts(self):
        self.act("drop-hosts")

    def heal(self):
        self.act("heal")

    def start(self, config=None, *, upstream=False, cpus="", image="", release="", command=(), memory_mib=0, wait=True):
        """Starts it as it last ran, or with any argument replaces it. `config` is {"section.key": value}."""
        options = [f"--set={name}={value}" for name, value in (config or {}).items()]
        options += [f"--cpus={cpus}", f"--image={image}", f"--release={release}", f"--memory={memory_mib}"]
        if config is not None:
            options.append("--defaults")
        if upstream:
            options.append("--upstream")
        if command:
            options += ["--run", *command]
        self.act("start", *options)
        self._reconnect()
        if wait and not command:
            self.wait_ready()

    def restart(self, config=None, **options):
        self.stop()
        self.start(config, **options)

    def wait_ready(self, timeout_s=120):
        def ready():
            try:
                return self.raw.get_gateway_info(timeout=2).gateway_initialization_over
            except grpc.RpcError:
                assert self.running, f"{self.host} ended:\n{self.logs()[-4000:]}"
                return False

        wait_for(ready, f"{self.host} to be ready", timeout_s)

    def cli(self, *arguments, program="nvmeof-cli", **options):
        """Returns a CompletedProcess, and raises on failure unless check=False."""
        self.disturbed |= any(LASTING.search(str(argument)) for argument in arguments)
        return run(program, "--server-address", self.addr, "--server-port", self.port, *arguments, **options)

    def cli_json(self, *arguments, **options):
        return json.loads(self.cli("--format", "json", "--output", "stdio", *arguments, **options).stdout)

    def spdk(self, method, /, **params):
        return spdk_call(self.directory / "run/spdk.sock", method, **params)

    def logs(self):
        return lab_command("gateway", self.index, "logs")

    def _details(self):
        gateways = lab_command("env", "--details")["gateways"]
        return next((each for each in gateways if each["host"] == self.host), {"processes": {}})

    def processes(self):
        """Command lines by process id; /proc shows them here."""
        return {int(pid): line for pid, line in self._details()["processes"].items()}

    @property
    def running(self):
        return bool(self.processes())

    @property
    def target_pid(self):
        return next((pid for pid, line in self.processes().items() if line and line[0].endswith("nvmf_tgt")), None)

    def target_threads(self, name) -> list[int]:
        names = Path(f"/proc/{self.target_pid}/task").glob("*/comm")
        return [int(each.parent.name) for each in names if each.read_text().strip() == name]

    @property
    def netns(self) -> str:
        return self._details()["netns"]

    def on_node(self, *command, **options):
        """Runs a program, such as ip or tc, in its network namespace. The devices are hosts0 and ceph0."""
        return run("nsenter", f"--net={self.netns}", *command, **options)
