"""The lab's containers. Signals and commands bypass the engine, so that a fault takes effect in a millisecond."""

import contextlib
import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .machine import NAME, STATE, LabError, engine, run

LABEL = f"nvmeof-lab={NAME}"
OPTIONS = ("--init", f"--label={LABEL}", "--pids-limit=-1", "--security-opt=label=disable")


def _start_time(pid: int | str) -> str | None:
    """Tells a process from a later one with the same id. A dead process has none."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


@dataclass(frozen=True)
class Container:
    role: str

    @property
    def name(self) -> str:
        return f"nvmeof-{NAME}.{self.role}"

    @property
    def _record(self) -> Path:
        return STATE / f"{self.role}.pid"

    @property
    def pid(self) -> int | None:
        """Its first process, if it is running."""
        if not self._record.exists():
            return None
        pid, started = self._record.read_text().split()
        return int(pid) if _start_time(pid) == started else None

    def running_pid(self) -> int:
        if pid := self.pid:
            return pid
        raise LabError(f"{self.role} is not running" if STATE.exists() else "no lab is running: try `deploy/lab up`")

    def start(self, *arguments: str) -> None:
        self.remove()
        self._record.write_text("0 never")  # A start that fails leaves a container to remove.
        run(engine(), "run", "--detach", f"--name={self.name}", *OPTIONS, *arguments)
        pid = run(engine(), "inspect", "--format={{.State.Pid}}", self.name)
        self._record.write_text(f"{pid} {_start_time(pid)}")

    def remove(self) -> None:
        if self._record.exists():
            self.signal(signal.SIGKILL)
            log = self.logs()
            (STATE / "log" / f"{self.role}.log").write_text(log)
            self._record.unlink()
            run(engine(), "rm", "--force", self.name, check=False)

    def logs(self) -> str:
        """The output of this container and of those that it replaced."""
        earlier = STATE / "log" / f"{self.role}.log"
        log = earlier.read_text() if earlier.exists() else ""
        if self._record.exists():
            command = [engine(), "logs", self.name]
            output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False).stdout
            log += output.decode(errors="replace")
        return log

    def processes(self) -> dict[int, list[str]]:
        """Command lines by the machine's process id."""
        found: dict[int, list[str]] = {}
        with contextlib.suppress(OSError):
            namespace = os.readlink(f"/proc/{self.pid}/ns/pid")
            for entry in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError):
                    if os.readlink(entry / "ns/pid") == namespace:
                        found[int(entry.name)] = (entry / "cmdline").read_text(errors="replace").split("\0")[:-1]
        return found

    def find(self, program: str, *arguments: str) -> list[int]:
        """The processes whose command line starts like this."""
        return [
            pid
            for pid, line in self.processes().items()
            if line and Path(line[0]).name == program and tuple(line[1 : 1 + len(arguments)]) == arguments
        ]

    def signal(self, number: int, pids: list[int] | None = None) -> None:
        for pid in self.processes() if pids is None else pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def enter(self) -> list[str]:
        """The prefix that runs a command inside."""
        pid = self.running_pid()
        environment = Path(f"/proc/{pid}/environ").read_text().split("\0")[:-1]
        namespaces = ("--mount", "--net", "--pid", "--uts", "--ipc", "--root", "--wd")
        return ["nsenter", f"--target={pid}", *namespaces, "/usr/bin/env", "-i", *environment]

    def spawn(self, log_name: str, *command: str) -> None:
        """Starts a daemon inside. It goes through the engine, to join the container's control group."""
        script = '"$@" </dev/null >>"/lab/log/$0.out" 2>&1 &'
        run(engine(), "exec", self.name, "setsid", "sh", "-c", script, log_name, *command)

    def ip(self, *commands: str) -> None:
        """Runs `ip` commands in its network namespace."""
        run("nsenter", f"--target={self.running_pid()}", "--net", "ip", "-batch", "-", stdin="\n".join(commands))


def remove_all() -> None:
    for record in STATE.glob("*.pid"):
        Container(record.stem).signal(signal.SIGKILL)
    names = run(engine(), "ps", "--all", f"--filter=label={LABEL}", "--format={{.Names}}").split()
    # A container that borrows another's network must go first.
    owners = [name for name in names if name.endswith((".hosts", "-node"))]
    for group in ([name for name in names if name not in owners], owners):
        if group:
            run(engine(), "rm", "--force", *group, check=False)


HOSTS = Container("hosts")
