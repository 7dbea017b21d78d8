"""Gateways, each run as cephadm would run it, on a node whose network outlives its container."""

import configparser
import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

from . import ceph, images, network
from .containers import HOSTS, Container
from .machine import STATE, LabError, engine, run, ulimits, wait_until

MAX_GATEWAYS = 16
GRPC_PORT = 5500
MANAGING_ADDRESSES = (network.ipv4("hosts", network.HOSTS_NODE), network.ipv6("hosts", network.HOSTS_NODE))
# What cephadm renders, but for the monitor client, which Debian does not build, and for polling.
UPSTREAM_SETTINGS = {
    "gateway": {"enable_monitor_client": "False", "state_update_notify": "True", "state_update_interval_sec": "5"},
    "spdk": {
        "tgt_path": "/opt/stock/nvmf_tgt",
        "tgt_cmd_extra_args": "-m 0x1 --interrupt-mode",
        "mem_size": "4096",
        "cluster_connections": "32",
        "enable_dsa_acceleration": "False",
        "transport_tcp_options": '{"in_capsule_data_size": 8192, "max_io_qpairs_per_ctrlr": 7}',
    },
}


@dataclass(frozen=True)
class Launch:
    """What a start may vary. A plain start repeats the last one."""

    settings: tuple[str, ...] = ()  # SECTION.KEY=VALUE
    upstream: bool = False
    cpus: str = ""
    image: str = ""
    command: tuple[str, ...] = ()
    release: str = ""  # A commit to build the image from, in place of the checkout.
    memory_mib: int = 0

    def build(self) -> str:
        if self.upstream and self.release:
            raise LabError("--upstream and --release exclude each other")
        if self.upstream:
            return images.build(self.image or "lab-tools")
        return images.build(self.image or "gateway", self.release or os.environ.get("NVMEOF_RELEASE", ""))


@dataclass(frozen=True)
class Gateway:
    index: int

    @property
    def host(self) -> str:
        return f"gw{self.index}"

    @property
    def container(self) -> Container:
        return Container(self.host)

    @property
    def holder(self) -> Container:
        return Container(f"{self.host}-node")

    @property
    def directory(self) -> Path:
        return STATE / self.host

    @property
    def node(self) -> int:
        return network.FIRST_GATEWAY_NODE + self.index

    def describe(self) -> dict[str, object]:
        return {"host": self.host, "addr": network.ipv4("hosts", self.node), "port": GRPC_PORT}

    def details(self) -> dict[str, object]:
        return self.describe() | {
            "addr6": network.ipv6("hosts", self.node),
            "ceph_addr": network.ipv4("ceph", self.node),
            "netns": f"/proc/{self.holder.pid}/ns/net",
            "processes": self.container.processes(),
        }

    def last_launch(self) -> Launch:
        record = self.directory / "launch.json"
        return Launch(**json.loads(record.read_text())) if record.exists() else Launch()

    def _write_config(self, launch: Launch) -> None:
        address = network.ipv4("hosts", self.node)
        config = configparser.ConfigParser(interpolation=None)
        identity = {"name": f"client.nvmeof.{self.host}", "group": "", "addr": address, "port": str(GRPC_PORT)}
        config["gateway"] = identity | {"enable_auth": "False", "encryption_key": "/encryption.key"}
        config["discovery"] = {"addr": address, "port": "8009"}
        config["ceph"] = {"pool": ceph.POOL, "config_file": "/etc/ceph/ceph.conf", "id": ceph.GATEWAY_USER}
        config["spdk"] = {"rpc_socket_dir": "/var/tmp/", "rpc_socket_name": "spdk.sock"}
        if launch.upstream:
            config.read_dict(UPSTREAM_SETTINGS)
        for setting in launch.settings:
            name, equals, value = setting.partition("=")
            section, dot, key = name.partition(".")
            if not (equals and dot):
                raise LabError(f"{setting!r} is not SECTION.KEY=VALUE")
            config.read_dict({section: {key: value}})
        # The hosts manage the lab whatever else is allowed, through gateways and through a SmartNIC's agent.
        for section in ("gateway", "nic"):
            allowed = [*MANAGING_ADDRESSES, config.get(section, "allowed_clients", fallback="")]
            config.read_dict({section: {"allowed_clients": " ".join(allowed)}})
        with (self.directory / "ceph-nvmeof.conf").open("w") as file:
            config.write(file)
        if launch.upstream:
            name, group = config["gateway"]["name"], config["gateway"]["group"]
            run(*HOSTS.enter(), "ceph", "nvme-gw", "create", name, ceph.POOL, group)

    def _mounts(self) -> list[str]:
        mounts = {
            self.directory / "ceph-nvmeof.conf": "/src/ceph-nvmeof.conf:ro",
            self.directory / "run": "/var/tmp",
            self.directory / "log": "/var/log/ceph",
            STATE / "gateway.ceph.conf": "/etc/ceph/ceph.conf:ro",
            STATE / "gateway.keyring": "/etc/ceph/keyring:ro",
            STATE / "encryption.key": "/encryption.key:ro",
            STATE / "shared": "/lab/shared",
        }
        return [f"--volume={source}:{destination}" for source, destination in mounts.items()]

    def start(self, launch: Launch | None = None) -> None:
        """With a launch, replaces a running gateway. Without, leaves one alone unless it is on its way out."""
        stopping = self.directory / "stopping"
        if stopping.exists():
            wait_until(lambda: not self.container.pid, f"{self.host} to stop", 120)
            stopping.unlink()
        if launch is None and self.container.pid:
            return
        launch = launch or self.last_launch()
        image = launch.build()
        for folder in ("run", "log"):
            (self.directory / folder).mkdir(parents=True, exist_ok=True)
        self._write_config(launch)
        (self.directory / "launch.json").write_text(json.dumps(vars(launch)))
        if not self.holder.pid:
            self.holder.start("--network=none", f"--hostname={self.host}", images.build("runtime"), "sleep", "infinity")
            network.attach(self.holder, self.host, self.node)
        options = [f"--network=container:{self.holder.name}", "--cap-add=SYS_NICE"]
        options += [f"--ulimit={limit}" for limit in ulimits(open_files=10240)]
        if engine() == "podman":  # docker takes the name from the holder, and refuses another.
            options.append(f"--hostname={self.host}")
        if launch.cpus:
            options.append(f"--cpuset-cpus={launch.cpus}")
        if launch.memory_mib:
            options.append(f"--memory={launch.memory_mib}m")
        command = launch.command or (("upstream-gateway", "-c", "/src/ceph-nvmeof.conf") if launch.upstream else ())
        if command:
            options.append(f"--entrypoint={command[0]}")
        self.container.start(*options, *self._mounts(), image, *command[1:])

    def wait_ready(self) -> None:
        def ready() -> bool:
            if not self.container.pid:
                raise LabError(f"{self.host} ended:\n{self.container.logs()[-4000:]}")
            server = f"--server-address={self.describe()['addr']}"
            command = ("timeout", "10", "nvmeof-cli", server, "--format=json", "--output=stdio", "gateway", "info")
            return '"gateway_initialization_over": true' in run(*HOSTS.enter(), *command, check=False)

        wait_until(ready, f"{self.host} to be ready")

    def act(self, action: str) -> None:
        if not self.holder.pid:
            raise LabError(f"there is no gateway {self.index}")
        container = self.container
        if action in ("stop", "kill"):
            (self.directory / "stopping").touch()
        match action:
            case "stop":
                container.signal(signal.SIGTERM, [pid] if (pid := container.pid) else [])
                container.signal(signal.SIGCONT)
            case "kill":
                container.signal(signal.SIGKILL)
            case "kill-target":
                container.signal(signal.SIGKILL, container.find("nvmf_tgt"))
            case "pause" | "resume":
                container.signal(signal.SIGSTOP if action == "pause" else signal.SIGCONT)
            case "cut-ceph":
                network.drop(self.host, "ceph")
            case "cut-hosts":
                network.unplug(self.host, "hosts")
            case "drop-hosts":
                network.drop(self.host, "hosts")
            case "heal":
                network.heal(self.host)


def existing() -> list[Gateway]:
    return [gateway for gateway in map(Gateway, range(MAX_GATEWAYS)) if gateway.holder.pid]
