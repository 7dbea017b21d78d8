"""Placing, loading and timing the lab's processes."""

import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from support.commands import lab_command, run

_OUTPUT = Path("/lab/log/initiator.out")


def cpu_s(pids: list[int]) -> float:
    """User and system time of all threads, from each process's CPU clock (see clock_getcpuclockid)."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def cpu_list(cpus: list[int]) -> str:
    return ",".join(map(str, cpus))


def usage(pids: Iterable[int]) -> tuple[float, int, int]:
    """Resident MiB, threads, and the most open files of one process."""
    processes = [psutil.Process(pid) for pid in pids]
    memory_mib = sum(each.memory_info().rss for each in processes) / (1 << 20)
    return memory_mib, sum(each.num_threads() for each in processes), max(each.num_fds() for each in processes)


def confine_ceph(cpus: list[int]) -> None:
    for pid in lab_command("env", "--details")["processes"]:
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in psutil.Process(int(pid)).threads():
                os.sched_setaffinity(thread.id, cpus)


@contextlib.contextmanager
def profiling(pids: list[int]) -> Iterator[None]:
    with tempfile.NamedTemporaryFile() as data:
        command = ["perf", "record", "-q", "-e", "cpu-clock", "-o", data.name, "-p", ",".join(map(str, pids))]
        with subprocess.Popen(command) as recorder:
            yield
            recorder.terminate()
        for keys, lines in (("comm,dso", 12), ("dso,symbol", 45)):
            report = run("perf", "report", "-q", "--stdio", "-i", data.name, "--sort", keys).stdout
            print(*(line[:150].rstrip() for line in report.splitlines()[:lines]), "", sep="\n", file=sys.stderr)


def spdk_perf(
    transport: str, cpu: int, pattern: str, io_bytes: int, depth: int, seconds: int, memory_mib: int
) -> list[str]:
    """The command line of SPDK's initiator."""
    flags = {
        "-s": memory_mib,
        "-r": transport,
        "-c": hex(1 << cpu),
        "-w": pattern,
        "-o": io_bytes,
        "-q": depth,
        "-t": seconds,
    }
    return ["spdk_nvme_perf", "--no-huge", *(str(word) for flag in flags.items() for word in flag)]


@dataclass
class Load:
    """Known once it has ended."""

    iops: float = 0
    p99_us: float = math.inf  # Needs spdk_nvme_perf's -L.


@contextlib.contextmanager
def initiator(command: list[str], seconds: int, what: str, starved_after_s: int = 0) -> Iterator[Load]:
    """Enters when its I/O begins, and leaves when it has ended. Any I/O error ends the benchmark.

    So does a command that is never answered, unless `starved_after_s` says how much longer to wait for a result of 0.
    """
    # It spins, so it gets only the time that the OSD leaves on their core.
    # That policy holds within one control group alone, so it runs in Ceph's container.
    prefix = ["timeout", "-sKILL", str(seconds + (starved_after_s or 30)), "chrt", "--idle", "0", "stdbuf", "-oL"]
    _OUTPUT.unlink(missing_ok=True)
    os.mkfifo(_OUTPUT)
    lab_command("spawn", _OUTPUT.stem, "sh", "-c", '"$@"; echo "exit status $?"', "sh", *prefix, *command)
    load, output = Load(), ""
    with _OUTPUT.open() as stream:
        while "Launching workers" not in output and (line := stream.readline()):
            output += line
        yield load
        output += stream.read()
    total = re.search(r"^Total\s*:\s*([0-9.]+)", output, re.MULTILINE)
    errors = "completed with error" in output
    if starved_after_s and output.endswith(f"exit status {128 + signal.SIGKILL}\n") and not errors:
        return
    if errors or not (output.endswith("exit status 0\n") and total and float(total[1])):
        raise SystemExit(f"{what} failed:\n{output[-3000:]}")
    load.iops = float(total[1])
    if p99 := re.search(r"^\s*99\.0+% :\s*([0-9.]+)us", output, re.MULTILINE):
        load.p99_us = float(p99[1])
