"""One run of one workload on one side."""

import contextlib
import os
import subprocess
import time
from dataclasses import dataclass

from ..fio import total_iops
from ..processes import cpu_s, initiator, profiling, spdk_perf, usage
from .sides import TUNED_CLIENT, TUNED_PREFIX, Side, Target
from .workloads import Workload

WARMUP_S = 1
READ_PERCENT = 70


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


def _observe(pids: list[int], method: Method) -> tuple[float, int, float]:
    """Cores in use, threads and memory, from the end of the warm-up to just before the end of the run."""
    time.sleep(WARMUP_S)
    with profiling(pids) if method.profile else contextlib.nullcontext():
        started, spent_s = time.monotonic(), cpu_s(pids)
        time.sleep(method.seconds - 0.1)
        cores = (cpu_s(pids) - spent_s) / (time.monotonic() - started)
        memory_mib, threads, _ = usage(pids)
        return cores, threads, memory_mib


def initiator_command(side: Target, workload: Workload, method: Method) -> list[str]:
    transport = f"trtype:TCP adrfam:IPv4 traddr:{side.gateway.addr} trsvcid:4420 subnqn:{side.nqn(workload.layout)}"
    load = workload.pattern, workload.io_bytes, workload.depth
    if workload.one_queue:
        values = transport, hex(1 << method.initiator_cpu), *load, WARMUP_S, method.seconds
        return ["nvme_spread", *map(str, values)]
    command = spdk_perf(transport, method.initiator_cpu, *load, method.seconds, memory_mib=512)
    command += ["--no-shst-notification", "-a", str(WARMUP_S)]
    if workload.pattern == "randrw":
        command += ["-M", str(READ_PERCENT)]
    if workload.digests:
        command += ["-H", "-I"]
    return command


def _through_target(side: Target, workload: Workload, method: Method) -> Sample:
    side.wait_optimized(workload.layout)
    pids = list(side.gateway.processes())
    if workload.pattern == "idle":
        return Sample(0, *_observe(pids, method))
    command = initiator_command(side, workload, method)
    try:
        with initiator(command, method.seconds, f"{workload.name} on {side.name}") as load:
            observed = _observe(pids, method)
    except SystemExit as failure:
        raise SystemExit(f"{failure}\n{side.gateway.logs()[-3000:]}") from None
    return Sample(load.iops, *observed)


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
        observed = _observe([fio.pid], method)
        output = fio.communicate()[0]
    if fio.returncode:
        raise SystemExit(f"{workload.name} failed on {side.name}:\n{output[-3000:]}")
    return Sample(total_iops(output), *observed)


def applies(side: Side, workload: Workload) -> bool:
    return isinstance(side, Target) or (workload.layout.count == 1 and not workload.digests)


def measure(side: Side, workload: Workload, method: Method) -> Sample:
    with side.serving(workload.layout):
        if isinstance(side, Target):
            return _through_target(side, workload, method)
        return _through_fio(side, workload, method)
