"""Our daemons run in the guest, for what only its kernel has: RDMA devices and huge pages."""

import json
import shutil

from .commands import run
from .waiting import wait_for

# Everything is slow under emulation.
START_TIMEOUT_S = 600
ALLOW_HOSTS = "allowed_clients = 192.0.2.1\n"
# RDMA pins all of a program's memory.
SMALL_MEMORY = 'mem_size = 768\niobuf_options = {"small_pool_count": 4096, "large_pool_count": 1024}\n'


def add_soft_roce(guest):
    guest.run("modprobe -a rdma_rxe rdma_ucm nvme_rdma && rdma link add rxe0 type rxe netdev eth0")


class GuestDaemon:
    """It ends when the guest is powered off."""

    def __init__(self, lab, guest, name, command, config, port=5500):
        self.guest, self.name, self.port = guest, name, port
        stem = lab.shared / name
        stem.with_suffix(".conf").write_text(config)
        guest.run(f"""
            ulimit -l unlimited
            cd /tmp
            setsid {command} -c {stem}.conf >{stem}.log 2>&1 &
            echo $! >/tmp/{name}.pid
        """)
        lab.cleanups.callback(lambda: print(stem.with_suffix(".log").read_text()))

    def call(self, *arguments) -> dict:
        server = ("--server-address", self.guest.addr, "--server-port", self.port)
        return json.loads(run("nvmeof-cli", *server, "--format=json", "--output=stdio", *arguments).stdout)

    def wait_until(self, field, *arguments):
        wait_for(lambda: self.call(*arguments).get(field), self.name, START_TIMEOUT_S, RuntimeError, interval_s=2)

    def kill(self):
        self.guest.run(f"kill -9 $(cat /tmp/{self.name}.pid)")


def _copy_program(lab, pid, name):
    return shutil.copy(f"/proc/{pid}/root/usr/local/bin/{name}", lab.shared)


def start_gateway(lab, guest, spdk_settings="", ceph_config="/etc/ceph/ceph.conf") -> GuestDaemon:
    """Named `guest`. It runs the target of the lab's first gateway."""
    target = _copy_program(lab, lab.gateway.target_pid, "nvmf_tgt")
    config = f"[gateway]\nname = guest\naddr = {guest.addr}\n{ALLOW_HOSTS}[discovery]\naddr = {guest.addr}\n"
    config += f"[ceph]\nconfig_file = {ceph_config}\n"
    config += f"[spdk]\ntgt_path = {target}\ntimeout = {START_TIMEOUT_S}\n{spdk_settings}"
    lab.disturb_cluster()
    gateway = GuestDaemon(lab, guest, "gateway", "python3 -m control", config)
    gateway.wait_until("gateway_initialization_over", "gateway", "info")
    return gateway


def start_agent(lab, guest, card) -> GuestDaemon:
    """It runs the data path of that card."""
    target, port = _copy_program(lab, card.pid("nic_tgt"), "nic_tgt"), 5600
    config = f"[nic]\naddr = {guest.addr}\nport = {port}\ntgt_path = {target}\npoll_us = 1000\n{ALLOW_HOSTS}"
    config += f"[spdk]\n{SMALL_MEMORY}"
    agent = GuestDaemon(lab, guest, "agent", "nvmeof-nic", config, port)
    agent.wait_until("ready", "nic", "status")
    return agent
