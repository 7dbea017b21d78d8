"""One run of one workload on one side."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ..fio import p99_us, total_iops
from ..processes import cpu_s, initiator, profiling, spdk_perf, usage
from . import keys, tuning
from .sides import PORT, TLS_PORT, Ours, Side, Target
from .snapshots import each_second
from .workloads import WARMUP_S, Workload

READ_PERCENT = 70


@dataclass(frozen=True)
class Sample:
    iops: float
    p99_us: float
    cores: float
    threads: int
    memory_mib: float

    @property
    def cpu_us(self) -> float:
        return self.cores * 1e6 / self.iops if self.iops else 0

    def __str__(self) -> str:
        return f"{self.iops:9,.0f} IOPS {self.cpu_us:7.1f} µs {self.cores:6.3f} cores, p99 {self.p99_us:9,.0f} µs"


@dataclass(frozen=True)
class Method:
    seconds: int
    initiator_cpu: int
    profile: bool


def _observe(pids: list[int], workload: Workload, method: Method) -> tuple[float, int, float]:
    """Cores in use, threads and memory, from the end of the warm-up to just before the end of the run."""
    time.sleep(workload.warmup_s)
    with profiling(pids) if method.profile else contextlib.nullcontext():
        started, spent_s = time.monotonic(), cpu_s(pids)
        time.sleep(method.seconds - 0.1)
        cores = (cpu_s(pids) - spent_s) / (time.monotonic() - started)
        memory_mib, threads, _ = usage(pids)
        return cores, threads, memory_mib


def initiator_command(side: Target, workload: Workload, method: Method) -> list[str]:
    layout = workload.layout
    transport = f"trtype:TCP adrfam:IPv4 traddr:{side.gateway.addr} subnqn:{side.nqn(layout)}"
    if not layout.tls:
        return load_command(f"{transport} trsvcid:{PORT}", workload, method)
    command = load_command(f"{transport} trsvcid:{TLS_PORT} hostnqn:{keys.TLS_HOST_NQN}", workload, method)
    return [*command, "-S", "ssl", "--psk-path", str(keys.tls_key_file())]


def load_command(transport: str, workload: Workload, method: Method) -> list[str]:
    if workload.mix:
        shape = workload.connections, workload.depth, workload.warmup_s, method.seconds
        return ["nvme_spread", transport, hex(1 << method.initiator_cpu), *map(str, (*shape, *workload.mix))]
    load = workload.pattern, workload.io_bytes, workload.depth
    command = spdk_perf(transport, method.initiator_cpu, *load, method.seconds, memory_mib=512)
    command += ["--no-shst-notification", "-L", "-a", str(workload.warmup_s)]
    if workload.pattern == "randrw":
        command += ["-M", str(READ_PERCENT)]
    if workload.digests:
        command += ["-H", "-I"]
    return command


def _through_target(side: Target, workload: Workload, method: Method) -> Sample:
    side.wait_optimized(workload.layout)
    if workload.layout.locked:
        side.take_locks(workload.layout)
    pids = list(side.gateway.processes())
    if not (workload.pattern or workload.mix):
        return Sample(0, 0, *_observe(pids, workload, method))
    command = initiator_command(side, workload, method)
    snapshots = each_second(side.lab, side.images[workload.layout]) if workload.snapshots else contextlib.nullcontext()
    try:
        with initiator(command, method.seconds, f"{workload.name} on {side.name}") as load, snapshots:
            observed = _observe(pids, workload, method)
    except SystemExit as failure:
        raise SystemExit(f"{failure}\n{side.gateway.logs()[-3000:]}") from None
    return Sample(load.iops, load.p99_us, *observed)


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
    command = ["taskset", "-c", side.cpus, *tuning.PREFIX, "fio", "--output-format=json", "--thread", "--time_based"]
    command += ["--norandommap", "--disable_slat=1", *(f"--{key}={value}" for key, value in job.items())]
    environment = os.environ | {
        "CEPH_ARGS": " ".join(f"--{key}={value}" for key, value in tuning.CLIENT_OPTIONS.items())
    }
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as fio:
        time.sleep(1)  # fio does not say when its I/O starts, so the window keeps clear of that.
        observed = _observe([fio.pid], workload, method)
        output = fio.communicate()[0]
    if fio.returncode:
        raise SystemExit(f"{workload.name} failed on {side.name}:\n{output[-3000:]}")
    return Sample(total_iops(output), p99_us(output), *observed)


@contextlib.contextmanager
def _printing_engines(side: Side) -> Iterator[None]:
    if not isinstance(side, Ours):
        yield
        return
    before = side.engine_counts()
    yield
    if counts := (side.engine_counts() - before).most_common():
        print("   ", ", ".join(f"{name} {count:,}" for name, count in counts), file=sys.stderr)


def applies(side: Side, workload: Workload) -> bool:
    layout = workload.layout
    needs_target = workload.digests or layout.tls or layout.luks or layout.locked or not workload.pattern
    return isinstance(side, Target) or not needs_target


def measure(side: Side, workload: Workload, method: Method) -> Sample:
    with side.serving(workload.layout), _printing_engines(side):
        if isinstance(side, Target):
            return _through_target(side, workload, method)
        return _through_fio(side, workload, method)
