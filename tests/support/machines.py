"""Virtual machines that boot from a card's volume, under QEMU alone or under libvirt."""

import contextlib
import json
import re
import shutil
import socket
import subprocess

from .card import qemu_arguments, qmp
from .commands import run
from .gateway import Gateway
from .waiting import wait_for

NODE = 13
MEMORY_MIB = 320
BOOT_S = 100
FIO = (
    "fio --size=2M --rw=randwrite --bs=16k --iodepth=4 --ioengine=libaio --direct=1 --fsync=32 --verify=crc32c"
    " --verify_fatal=1 --verify_backlog=16 --time_based --runtime=1h --rate_iops=40 --thread --output-format=json"
)
# The container may not make control groups or namespaces, and has no user for QEMU.
QEMU_CONF = """
user = "root"
group = "root"
security_driver = "none"
dynamic_ownership = 0
remember_owner = 0
cgroup_controllers = []
namespaces = []
stdio_handler = "file"
max_core = 0
"""
DOMAIN = """
<domain type="qemu">
  <name>{name}</name>
  <memory unit="MiB">{memory_mib}</memory>
  {shared_memory}
  <os><type arch="x86_64" machine="pc">hvm</type><bios useserial="yes"/></os>
  <features><acpi/></features>
  <cpu mode="maximum"/>
  <devices>
    <controller type="usb" model="none"/>
    <memballoon model="none"/>
    <serial type="file"><source path="{home}/console"/></serial>
    <serial type="unix"><source mode="bind" path="{home}/commands"/></serial>
    {devices}
  </devices>
  {extras}
</domain>
"""


class Machine:
    """The golden image's system, however it was started."""

    def __init__(self, home):
        self.name, self.home = home.name, home
        self.home.mkdir(exist_ok=True)
        (self.home / "console").touch()

    def console(self) -> str:
        return (self.home / "console").read_text(errors="replace")

    def wait_booted(self):
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: re.search("takes commands|panic|No bootable", self.console()), "a boot", BOOT_S, (), 0.5)
        assert "takes commands" in self.console(), self.console()

    def run(self, line, check=True) -> str:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(180)
            channel.connect(str(self.home / "commands"))
            channel.sendall(f"{line}\n".encode())
            output = ""
            for answer in channel.makefile():
                if answer.startswith("status="):
                    assert not check or answer == "status=0\n", (line, output)
                    return output.strip()
                output += answer
        raise ConnectionError(f"{self.name} has ended: {self.console()}")

    def find_disk(self, serial) -> str:
        line = f"grep -l '^{serial}' /sys/block/*/serial 2>/dev/null | cut -d/ -f4"
        return "/dev/" + wait_for(lambda: self.run(line), f"disk {serial}", 120, interval_s=0.5)

    def start_fio(self, *files):
        jobs = " ".join(f"--name=job{number} --filename={file}" for number, file in enumerate(files))
        self.run(f"{FIO} --output=/tmp/fio.json {jobs} >/tmp/fio.log 2>&1 &")

    def stop_fio(self):
        """It must still be running, and have verified data without an error."""
        self.run("cat /tmp/fio.log; kill -INT $(pidof fio) && while pidof fio; do sleep 0.2; done")
        report = self.run("cat /tmp/fio.json")
        jobs = json.loads(report[report.index("{") :])["jobs"]
        assert {(job["error"], job["read"]["total_ios"] > 0) for job in jobs} == {(0, True)}, report
        assert not self.run("dmesg | grep -iE 'I/O error|EXT4-fs error|nvme.*(timeout|reset)'", check=False)


def qemu_command(home, volumes) -> list[str]:
    """With the arguments that `attach` printed."""
    options = (
        f"-accel tcg -cpu max -m {MEMORY_MIB} -nodefaults -display none -no-reboot"
        f" -object memory-backend-memfd,id=ram,size={MEMORY_MIB}M,share=on"
        " -machine q35,graphics=off,memory-backend=ram"
        f" -serial file:{home}/console -serial unix:{home}/commands,server=on,wait=off"
        f" -qmp unix:{home}/qmp,server=on,wait=off"
    )
    return ["qemu-system-x86_64", *options.split(), *(word for volume in volumes for word in qemu_arguments(volume))]


class Qemu(Machine):
    def __init__(self, lab, name, volumes, *extra):
        super().__init__(lab.shared / name)
        self.process = subprocess.Popen([*qemu_command(self.home, volumes), *extra])
        lab.cleanups.callback(self.power_off)
        wait_for(lambda: self.qmp("query-status"), "QEMU", ignore=OSError)

    def qmp(self, command, /, **arguments):
        return qmp(command, self.home / "qmp", **arguments)

    def is_running(self) -> bool:
        """QEMU answers nothing while it stops the guest's disks."""
        try:
            return qmp("query-status", self.home / "qmp", 3)["running"]
        except (TimeoutError, BlockingIOError):
            return False

    def power_off(self):
        self.process.kill()
        self.process.wait()


class Hypervisor:
    """A node with libvirt, which also has the golden image."""

    def __init__(self, lab):
        self.lab, self.node, self.home = lab, Gateway(NODE), lab.shared / "hypervisor"
        shutil.rmtree(self.home, ignore_errors=True)
        self.home.mkdir()
        (self.home / "qemu.conf").write_text(QEMU_CONF)
        self.node.start({}, image="hypervisor", command=["sleep", "infinity"])
        lab.cleanups.callback(self.node.kill)
        self._pid = wait_for(
            lambda: next((pid for pid, line in self.node.processes().items() if line[:1] == ["sleep"]), 0)
        )

    def run(self, *command):
        return run("nsenter", f"--target={self._pid}", "--mount", "--net", "--pid", "--root", "--wd", *command)

    def clone_golden_image(self, *names):
        self.run("cp", "--sparse=always", "/golden.img", self.home)
        self.lab.rbd("import", "--no-progress", self.home / "golden.img", "golden")
        self.lab.rbd("snap", "create", "golden@v1")
        self.lab.rbd("snap", "protect", "golden@v1")
        for name in names:
            self.lab.rbd("clone", "golden@v1", name)

    def start_libvirt(self):
        self.run(
            "sh", "-c", f"mkdir -p /etc/libvirt; cp {self.home}/qemu.conf /etc/libvirt/; libvirtd -d >/dev/null 2>&1"
        )
        wait_for(lambda: self.virsh("version"), "libvirt", 180, RuntimeError, 1)

    def virsh(self, *words, xml=""):
        (file := self.home / "request.xml").write_text(xml)
        return self.run("virsh", "--connect=qemu:///system", *words, *([file] if xml else []))

    def create(self, name, shared_memory, devices="", extras="") -> Machine:
        machine = Machine(self.lab.shared / name)
        parts = {"shared_memory": shared_memory, "devices": devices, "extras": extras}
        self.virsh("create", xml=DOMAIN.format(name=name, memory_mib=MEMORY_MIB, home=machine.home, **parts))
        return machine
