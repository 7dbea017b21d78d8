"""A SmartNIC: the agent's own image, on a node of the lab."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

from .commands import run
from .gateway import Gateway
from .spdk import spdk_call
from .vhost import VirtioDisk
from .waiting import wait_for

NODE = 15
HOST_NQN = "nqn.2016-06.io.spdk:card"


class Card:
    def __init__(self, lab, node=NODE):
        self.lab = lab
        self.node = Gateway(node)
        self.home = lab.shared / f"card{node}"
        self.keys, self.disks = self.home / "keys", self.home / "run/disks"
        self.cli_options = ()
        shutil.rmtree(self.home, ignore_errors=True)
        self.keys.mkdir(parents=True)
        lab.cleanups.callback(self._discard)

    def _discard(self):
        if self.node.running:
            self.power_off()
            print("The card's log:", *self.node.logs().splitlines()[-25:], sep="\n", file=sys.stderr)

    def start(self, config=None, cpus="", wait=True, image="nic", command=None, release=""):
        """Powers it on. The agent is started again whenever it ends, as a service manager would."""
        settings = {
            "nic.addr": self.node.addr,
            "nic.host_nqn": HOST_NQN,
            "nic.state_dir": self.home / "state",
            "nic.run_dir": self.home / "run",
            "nic.key_dir": self.keys,
            "nic.poll_us": 50,
            "spdk.tgt_cmd_extra_args": f"-m [{max(os.sched_getaffinity(0))}]",
        }
        script = "while :; do nvmeof-nic -c /src/ceph-nvmeof.conf; sleep 0.2; done"
        command = command or ["sh", "-c", script]
        self.node.start(settings | (config or {}), cpus=cpus, image=image, release=release, command=command)
        if wait:
            self.wait_ready()
        return self

    def wait_ready(self):
        wait_for(lambda: self.call("status", check=False).get("ready"), "the agent", interval_s=0.2)

    def power_off(self):
        self.node.kill()
        wait_for(lambda: not self.node.running, "the card to stop")

    def pid(self, program):
        lines = self.node.processes().items()
        return next((pid for pid, line in lines if any(word.endswith(f"/{program}") for word in line[:2])), None)

    def kill(self, program):
        """Returns once its successor is ready."""
        os.kill(pid := self.pid(program), signal.SIGKILL)
        wait_for(lambda: self.pid(program) not in (None, pid), f"a new {program}")
        self.wait_ready()

    def cli(self, *arguments, **options) -> subprocess.CompletedProcess:
        return run("nvmeof-cli", "--server-address", self.node.addr, *self.cli_options, *arguments, **options)

    def call(self, *arguments, **options) -> dict:
        return json.loads(self.cli("--format=json", "--output=stdio", "nic", *arguments, **options).stdout)

    def attach(self, name, export, *arguments, front_end="vhost-user", **options) -> dict:
        """`export` may be an image's name, and without an NSID is found by UUID.

        Returns the volume, or with check=False the whole reply.
        """
        if isinstance(export, str):
            source = ["--rbd", f"{self.lab.pool}/{export}"]
        else:
            source = ["--discovery-address", export.gateways[0].addr, "--subsystem", export.nqn]
            source += ["--nsid", export.nsid] if export.nsid else ["--uuid", export.uuid]
        reply = self.call("attach", "--name", name, "--front-end", front_end, *source, *arguments, **options)
        return reply if options else reply["volumes"][0]

    def detach(self, name, *flags) -> dict:
        return self.call("detach", "--name", name, *flags)

    def volumes(self) -> dict[str, dict]:
        return {volume["volume"]: volume for volume in self.call("list")["volumes"]}

    def wait_state(self, name, state="ok", paths=None) -> dict:
        def reached():
            volume = self.volumes()[name]
            assert volume["state"] == state and paths in (None, len(volume["paths"])), volume
            return volume

        return wait_for(reached, f"{name} to be {state}", ignore=AssertionError, interval_s=0.2)

    def disk(self, name) -> VirtioDisk:
        return self.lab.cleanups.enter_context(VirtioDisk(self.disks / name))

    def key(self, name, content: bytes) -> str:
        (self.keys / name).write_bytes(content)
        (self.keys / name).chmod(0o600)
        return name

    def spdk(self, method, /, **params):
        return spdk_call(self.home / "run/private/spdk.sock", method, **params)

    def remains(self) -> list:
        """Everything that any volume has left anywhere."""
        calls = "bdev_get_bdevs bdev_nvme_get_controllers vhost_get_controllers keyring_get_keys accel_crypto_keys_get"
        state = json.loads((self.home / "state/volumes.json").read_text())
        found = [entry for call in calls.split() for entry in self.spdk(call)]
        found += [each for each in self.spdk("nvmf_get_subsystems") if each["subtype"] != "Discovery"]
        return [*found, *self.disks.iterdir(), *state["volumes"], *state["links"]]


def qmp(command, path="/lab/guest.qmp", timeout_s=60, /, **arguments):
    """One command to QEMU: by default the guest's."""
    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(timeout_s)
        channel.connect(str(path))
        replies = (reply for reply in map(json.loads, channel.makefile()) if {"return", "error"} & reply.keys())
        for request in ({"execute": "qmp_capabilities"}, {"execute": command, "arguments": arguments}):
            channel.sendall(json.dumps(request).encode())
            reply = next(replies)
            assert "error" not in reply, reply
        return reply["return"]


def qemu_arguments(volume) -> list[str]:
    return volume["qemu_arguments"] + volume["qemu_migration_blocker"]


def plug(volume):
    """Gives the running guest the arguments that `attach` printed."""
    words = qemu_arguments(volume)
    for option, value in zip(words[::2], words[1::2], strict=True):
        if value.startswith("{"):
            qmp({"-object": "object-add", "-device": "device_add"}[option], **json.loads(value))
        else:
            command = {"-chardev": "chardev-add", "-device": "device_add"}[option]
            assert not (output := qmp("human-monitor-command", **{"command-line": f"{command} {value}"})), output
