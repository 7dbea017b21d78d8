"""A QEMU guest with the kernel's NVMe initiator. It boots the lab image at first use and then stays."""

import base64
import fcntl
import json
import secrets
import signal
import socket
import time
from typing import Any

from . import network
from .containers import HOSTS
from .machine import STATE, LabError, run, say, wait_until

QEMU = "qemu-system-x86_64"
HOST_ID = "6c616200-0000-4000-8000-000000000002"
SOCKET = STATE / "guest.sock"


def _boot() -> None:
    say("booting the guest")
    SOCKET.unlink(missing_ok=True)
    run(*HOSTS.enter(), "ip", "link", "delete", "guest", check=False)
    run(*HOSTS.enter(), "ip", "tuntap", "add", "guest", "mode", "tap")
    HOSTS.ip(f"link set guest mtu {network.MTU} master hosts up")
    addresses = (
        f"ipv4={network.ipv4('hosts', network.GUEST_NODE)}/24 ipv6={network.ipv6('hosts', network.GUEST_NODE)}/64"
    )
    share = "local,security_model=none,multidevs=remap"
    options = [
        "-accel tcg -cpu max -m 4G -nodefaults -display none -no-reboot -serial file:/lab/log/guest.log",
        # Shared memory and QMP let a test plug in a vfio-user or vhost-user disk.
        "-object memory-backend-memfd,id=ram,size=4G,share=on -machine memory-backend=ram",
        "-qmp unix:/lab/guest.qmp,server=on,wait=off",
        "-kernel /usr/local/lib/guest/vmlinuz -initrd /usr/local/lib/guest/initrd",
        f"-virtfs {share},path=/,mount_tag=image,readonly=on -virtfs {share},path=/lab,mount_tag=lab",
        "-netdev tap,id=net,ifname=guest,script=no,downscript=no -device virtio-net-pci,netdev=net,romfile=",
        "-chardev socket,id=agent,path=/lab/guest.sock,server=on,wait=off -device virtio-serial-pci"
        " -device virtserialport,chardev=agent",
    ]
    kernel_options = f"console=ttyS0 loglevel=5 panic=-1 mitigations=off cryptomgr.notests {addresses} hostid={HOST_ID}"
    HOSTS.spawn("qemu", QEMU, *" ".join(options).split(), "-append", kernel_options)
    wait_until(SOCKET.exists, "QEMU to start; see log/qemu.out", 30)


def power_off() -> None:
    HOSTS.signal(signal.SIGKILL, HOSTS.find(QEMU))
    wait_until(lambda: not HOSTS.find(QEMU), "QEMU to end")


def _call(method: str, arguments: dict[str, object]) -> Any:
    """One exchange with the guest agent, which serves one connection at a time."""
    with (STATE / "guest.lock").open("w") as lock, socket.socket(socket.AF_UNIX) as channel:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not HOSTS.find(QEMU):
            _boot()
        identity = secrets.token_hex(8)
        channel.settimeout(300)
        try:
            channel.connect(str(SOCKET))
            channel.sendall(json.dumps({"execute": method, "arguments": arguments, "id": identity}).encode() + b"\n")
            for line in channel.makefile():
                if identity in line:  # Anything else answers a caller that went away.
                    reply = json.loads(line)
                    if "error" in reply:
                        raise LabError(f"guest: {reply['error']['desc']}")
                    return reply["return"]
        except OSError as error:
            raise LabError(f"the guest does not answer ({error}): see {STATE}/log/guest.log") from error
    raise LabError(f"the guest ended: see {STATE}/log/guest.log")


def execute(command: list[str]) -> tuple[int, bytes, bytes]:
    """Returns the exit status, the output and the error output."""
    process = _call("guest-exec", {"path": command[0], "arg": command[1:], "capture-output": True})
    delay_s = 0.02
    while not (result := _call("guest-exec-status", process))["exited"]:
        time.sleep(delay_s)
        delay_s = min(delay_s * 1.5, 0.3)
    status = result["exitcode"] if "exitcode" in result else 128 + result["signal"]
    return status, base64.b64decode(result.get("out-data", "")), base64.b64decode(result.get("err-data", ""))
