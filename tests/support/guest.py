"""The QEMU guest, with Linux's own NVMe initiator."""

import shlex
import subprocess

from .commands import checked, lab_command
from .waiting import wait_for


class Guest:
    host_nqn = "nqn.2014-08.org.nvmexpress:uuid:6c616200-0000-4000-8000-000000000002"
    addr = "192.0.2.2"

    def run(self, script, check=True) -> subprocess.CompletedProcess:
        """Runs a bash script, which stops at its first failure. A background job must redirect its output."""
        result = subprocess.CompletedProcess(script, *lab_command("guest", "bash", "-euo", "pipefail", "-c", script))
        return checked(result) if check else result

    def connect(self, gateway, nqn, *options, port=4420, check=True):
        words = shlex.join(["-t", "tcp", "--traddr", gateway.addr, "-s", str(port), "-n", nqn, *map(str, options)])
        return self.run(f"nvme connect {words}", check)

    def device(self, uuid) -> str:
        """Waits for the namespace with this UUID, and returns its block device."""
        script = f"grep -l {shlex.quote(str(uuid))} /sys/block/nvme*/uuid | cut -d/ -f4 | grep -v c"
        return "/dev/" + wait_for(lambda: self.run(script, check=False).stdout.strip(), f"namespace {uuid}")

    def attach(self, export, *options) -> str:
        """Connects to each of an export's gateways, and returns the block device."""
        for gateway in export.gateways:
            self.connect(gateway, export.nqn, "--reconnect-delay=1", *options)
        return self.device(export.uuid)

    def reset(self):
        """Disconnects, or cuts the power if that is not enough: the next command then boots it afresh."""
        script = "! grep -q nvme /proc/mounts && ! pgrep 'fio|tlshd|staf|stac' && timeout 10 nvme disconnect-all"
        if self.run(script, check=False).returncode:
            self.power_off()

    def power_off(self):
        lab_command("guest-off")
