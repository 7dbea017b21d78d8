"""One run of one workload on one side."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from support.commands import lab_command, run

from .sides import TUNED_CLIENT, TUNED_PREFIX, Side, Target
from .workloads import Workload

WARMUP_S = 1
READ_PERCENT = 70
INITIATOR_OUTPUT = Path("/lab/log/initiator.out")


@dataclass(frozen=True)
class Sample:
    iops: float
    cores: float
    threads: int
    memory_mib: float

    @property
    def cpu_us(self) -> float:
        return self.cores * 1e6 / self.iops if self.iops else 0


@dataclass(frozen=True)
class Method:
    seconds: int
    initiator_cpu: int
    profile: bool


def _cpu_s(pids: list[int]) -> float:
    """User and system time of all threads, from each process's CPU clock (see clock_getcpuclockid)."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


@contextlib.contextmanager
def _profiling(pids: list[int]) -> Iterator[None]:
    with tempfile.NamedTemporaryFile() as data:
        command = ["perf", "record", "-q", "-e", "cpu-clock", "-o", data.name, "-p", ",".join(map(str, pids))]
        with subprocess.Popen(command) as recorder:
            yield
            recorder.terminate()
        for keys, lines in (("comm,dso", 12), ("dso,symbol", 45)):
            report = run("perf", "report", "-q", "--stdio", "-i", data.name, "--sort", keys).stdout
            print(*(line[:150].rstrip() for line in report.splitlines()[:lines]), "", sep="\n", file=sys.stderr)


def _observe(pids: list[int], method: Method) -> tuple[float, int, float]:
    """Cores in use, threads and memory, from the end of the warm-up to just before the end of the run."""
    time.sleep(WARMUP_S)
    with _profiling(pids) if method.profile else contextlib.nullcontext():
        started, spent_s = time.monotonic(), _cpu_s(pids)
        time.sleep(method.seconds - 0.1)
        cores = (_cpu_s(pids) - spent_s) / (time.monotonic() - started)
        processes = [psutil.Process(pid) for pid in pids]
        memory_mib = sum(each.memory_info().rss for each in processes) / (1 << 20)
        return cores, sum(each.num_threads() for each in processes), memory_mib


def _initiator(side: Target, workload: Workload, method: Method) -> list[str]:
    transport = f"trtype:TCP adrfam:IPv4 traddr:{side.gateway.addr} trsvcid:4420 subnqn:{side.nqn(workload.layout)}"
    mask = hex(1 << method.initiator_cpu)
    values = [transport, mask, workload.pattern, workload.io_bytes, workload.depth, WARMUP_S, method.seconds]
    if workload.one_queue:
        return ["nvme_spread", *map(str, values)]
    command = ["spdk_nvme_perf", "--no-huge", "-s", "512", "--no-shst-notification"]
    for flag, value in zip("rcwoqat", values, strict=True):
        command += [f"-{flag}", str(value)]
    return command + ["-M", str(READ_PERCENT)] * (workload.pattern == "randrw") + ["-H", "-I"] * workload.digests


def _through_target(side: Target, workload: Workload, method: Method) -> Sample:
    side.wait_optimized(workload.layout)
    pids = list(side.gateway.processes())
    if workload.pattern == "idle":
        return Sample(0, *_observe(pids, method))
    # The initiator spins, so it gets only the time that the OSD leaves on their core.
    # That policy holds within one control group alone, so it runs in Ceph's container.
    command = ["timeout", "-sKILL", str(method.seconds + 30), "chrt", "--idle", "0", "stdbuf", "-oL"]
    command += _initiator(side, workload, method)
    INITIATOR_OUTPUT.unlink(missing_ok=True)
    os.mkfifo(INITIATOR_OUTPUT)
    lab_command("spawn", INITIATOR_OUTPUT.stem, "sh", "-c", '"$@"; echo "exit status $?"', "sh", *command)
    with INITIATOR_OUTPUT.open() as initiator:
        output = ""
        while "Launching workers" not in output and (line := initiator.readline()):
            output += line
        usage = _observe(pids, method)
        output += initiator.read()
    total = re.search(r"^Total\s*:\s*([0-9.]+)", output, re.MULTILINE)
    if not (output.endswith("exit status 0\n") and total and float(total[1])) or "completed with error" in output:
        raise SystemExit(f"{workload.name} failed on {side.name}:\n{output[-3000:]}\n{side.gateway.logs()[-3000:]}")
    return Sample(float(total[1]), *usage)


def _through_fio(side: Side, workload: Workload, method: Method) -> Sample:
    job = {
        "name": "job",
        "ioengine": "rbd",
        "pool": side.lab.pool,
        "rbdname": side.images[workload.layout][0],
        "rw": workload.pattern,
        "rwmixread": READ_PERCENT,
        "bs": workload.io_bytes,
        "iodepth": workload.depth,
        "iodepth_batch_complete_max": workload.depth,
        "ramp_time": WARMUP_S + 1,
        "runtime": method.seconds + 1,
    }
    command = ["taskset", "-c", side.cpus, *TUNED_PREFIX, "fio", "--output-format=json", "--thread", "--time_based"]
    command += ["--norandommap", "--gtod_reduce=1", *(f"--{key}={value}" for key, value in job.items())]
    environment = os.environ | {"CEPH_ARGS": " ".join(f"--{key}={value}" for key, value in TUNED_CLIENT.items())}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as fio:
        time.sleep(1)  # fio does not say when its I/O starts, so the window keeps clear of that.
        usage = _observe([fio.pid], method)
        output = fio.communicate()[0]
    if fio.returncode:
        raise SystemExit(f"{workload.name} failed on {side.name}:\n{output[-3000:]}")
    result = json.loads(output[output.index("{") :])["jobs"][0]
    return Sample(result["read"]["iops"] + result["write"]["iops"], *usage)


def applies(side: Side, workload: Workload) -> bool:
    return isinstance(side, Target) or (workload.layout.count == 1 and not workload.digests)


def measure(side: Side, workload: Workload, method: Method) -> Sample:
    with side.serving(workload.layout):
        if isinstance(side, Target):
            return _through_target(side, workload, method)
        return _through_fio(side, workload, method)
