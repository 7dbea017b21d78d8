"""Sweeps a real gateway's settings beside direct librbd, and draws the charts."""

# This runs on a user's own host, so it imports nothing that needs the lab.

import argparse
import contextlib
import json
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .arguments import positives
from .fio import total_iops

T = TypeVar("T")

JOBS = Path(__file__).resolve().parents[1] / "jobs"
NQN = "nqn.2016-06.io.spdk:sweep"
MARK = "nvmeof_sweep"
# The [spdk] line that each axis gives a value.
AXES: dict[str, Callable[[int], str]] = {
    "reactors": lambda count: f"tgt_cmd_extra_args = -m {(1 << count) - 1:#x}",
    "client-threads": lambda count: (
        "ceph_client_options = "
        + json.dumps(dict.fromkeys(("ms_async_op_threads", "librados_thread_count"), str(count)))
    ),
    "bdevs-per-cluster": lambda count: f"bdevs_per_cluster = {count}",
    "images": lambda _: "",
}

# By axis, job and side: the IOPS at each of the axis's values.
Results = dict[str, dict[str, dict[str, dict[int, float]]]]


class SweepError(Exception):
    pass


def run(*command: str, stdin: str = "") -> str:
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SweepError(f"{' '.join(command)} failed: {result.stderr.strip() or result.stdout.strip()}")
    return result.stdout


def wait_for(what: str, attempt: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        with contextlib.suppress(SweepError, OSError):
            if result := attempt():
                return result
        time.sleep(0.5)
    raise SweepError(f"gave up waiting for {what}")


@dataclass(frozen=True)
class Image:
    pool: str
    name: str
    id: str

    @property
    def uuid(self) -> str:
        """Devices are found by this, never by name, so no other disk can be taken for ours."""
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self.pool}/{self.name}/{self.id}"))

    def through_librbd(self) -> str:
        return f"ioengine=rbd\npool={self.pool}\nrbdname={self.name}"

    def through_gateway(self) -> str | None:
        for identity in Path("/sys/block").glob("nvme*/uuid"):
            device = Path("/dev", identity.parent.name)
            if identity.read_text().strip() == self.uuid and device.is_block_device():
                return f"ioengine=libaio\nfilename={device}"
        return None


class Sweep:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.images: list[Image] = []

    def cli(self, *arguments: str) -> Any:
        return json.loads(run("nvmeof-cli", "--server-address", self.options.gateway, "--format", "json", *arguments))

    def fio(self, job: str, targets: list[str], timed: bool) -> float:
        settings = (JOBS / f"{job}.fio").read_text() + "group_reporting=1\nexitall_on_error=1\n"
        if timed:
            settings += f"time_based=1\nruntime={self.options.seconds}\nramp_time={self.options.seconds // 5}\n"
        sections = "".join(f"[image{number}]\n{target}\n" for number, target in enumerate(targets))
        # Without librbd's cache, which would acknowledge writes that the gateway waits for.
        output = run(
            "env", "CEPH_ARGS=--rbd_cache=false", "fio", "--output-format=json", "-", stdin=settings + sections
        )
        return total_iops(output)

    def prepare_images(self, count: int) -> None:
        """Reuses only those that carry our mark. It holds the image's ID, so that a copy's does not count."""
        pool = self.options.pool
        existing = json.loads(run("rbd", "ls", "--format=json", pool))
        for name in (f"nvmeof-sweep-{number}" for number in range(count)):
            spec = f"{pool}/{name}"
            if name not in existing:
                run("rbd", "create", "--size", self.options.size, spec)
            image = Image(pool, name, json.loads(run("rbd", "info", "--format=json", spec))["id"])
            if name not in existing:
                run("rbd", "image-meta", "set", spec, MARK, image.id)
            marks = json.loads(run("rbd", "image-meta", "list", "--format=json", spec))
            if marks.get(MARK) != image.id:
                raise SweepError(f"refusing to write to {spec}, which this command did not create")
            if marks.get(f"{MARK}_filled") != "yes":
                print(f"Filling {spec}", file=sys.stderr)
                self.fio("precondition", [image.through_librbd()], timed=False)
                run("rbd", "image-meta", "set", spec, f"{MARK}_filled", "yes")
            self.images.append(image)

    def configure(self, line: str) -> None:
        run("sh", "-c", self.options.restart, stdin=f"[spdk]\n{line}\n")
        wait_for("the gateway", lambda: self.cli("gateway", "info").get("gateway_initialization_over"))

    @contextlib.contextmanager
    def attached(self, images: list[Image]) -> Iterator[list[str]]:
        address, subsystem = self.options.traddr or self.options.gateway, ("--subsystem", NQN)
        with contextlib.ExitStack() as undo:
            self.cli("subsystem", "add", "--no-group-append", *subsystem)
            undo.callback(self.cli, "subsystem", "del", "--force", *subsystem)
            for image in images:
                source = ("--rbd-pool", image.pool, "--rbd-image", image.name)
                self.cli("namespace", "add", "--uuid", image.uuid, *source, *subsystem)
            self.cli("host", "add", "--host-nqn", Path("/etc/nvme/hostnqn").read_text().strip(), *subsystem)
            host_name = self.cli("gateway", "info")["hostname"]
            self.cli("listener", "add", "--host-name", host_name, "--traddr", address, *subsystem)
            run("nvme", "connect", "-t", "tcp", "-a", address, "-s", "4420", "-n", NQN)
            undo.callback(run, "nvme", "disconnect", "-n", NQN)
            yield [wait_for(f"a device for {image.name}", image.through_gateway) for image in images]

    def measure(self, axis: str, value: int) -> Iterator[tuple[str, str, float]]:
        images = self.images[:value] if axis == "images" else self.images
        with self.attached(images) as devices:
            for job in self.options.jobs:
                yield job, "gateway", self.fio(job, devices, timed=True)
        for job in self.options.jobs:
            yield job, "librbd", self.fio(job, [image.through_librbd() for image in images], timed=True)

    def sweep(self) -> Results:
        results: Results = {}
        self.prepare_images(max(self.options.images))
        with contextlib.ExitStack() as undo:
            for axis, setting in reversed(AXES.items()):
                for value in getattr(self.options, axis.replace("-", "_")):
                    if line := setting(value):
                        undo.pop_all()
                        undo.callback(self.configure, "")
                        self.configure(line)
                    for job, side, iops in self.measure(axis, value):
                        print(f"{axis}={value} {job} {side}: {iops:,.0f} IOPS", flush=True)
                        results.setdefault(axis, {}).setdefault(job, {}).setdefault(side, {})[value] = iops
        return results


def draw(results: Results, folder: Path) -> None:
    from matplotlib.figure import Figure

    for axis, jobs in results.items():
        figure = Figure(figsize=(4 * len(jobs), 3.2), layout="constrained")
        for panel, (job, sides) in zip(figure.subplots(1, len(jobs), squeeze=False)[0], jobs.items(), strict=True):
            for side, points in sides.items():
                panel.plot(list(map(str, points)), list(points.values()), marker="o", label=side)
            panel.set(title=job, xlabel=axis, ylabel="IOPS", ylim=(0, None))
            panel.legend()
        figure.savefig(folder / f"{axis}.png")


def main() -> None:
    jobs = sorted(path.stem for path in JOBS.glob("*.fio") if path.stem != "precondition")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gateway", required=True, help="its management address")
    parser.add_argument("--traddr", help="its address for I/O, if that is another")
    parser.add_argument("--pool", required=True)
    parser.add_argument("--size", default="20G", help="of each image (default %(default)s)")
    parser.add_argument("--seconds", type=int, default=30, help="of each run (default %(default)s)")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--restart", help="a shell command that restarts the gateway with the drop-in on its input")
    for axis in AXES:
        parser.add_argument(f"--{axis}", type=positives, default=[1, 4, 16] if axis == "images" else [], metavar="N,N…")
    parser.add_argument("--output", type=Path, default=Path("sweep-results"), help="default %(default)s")
    options = parser.parse_args()
    if not options.restart and (options.reactors or options.client_threads or options.bdevs_per_cluster):
        parser.error("sweeping a setting needs --restart")
    options.output.mkdir(parents=True, exist_ok=True)
    try:
        results = Sweep(options).sweep()
    except (SweepError, OSError) as error:
        sys.exit(f"sweep: {error}")
    (options.output / "results.json").write_text(json.dumps(results, indent=2))
    draw(results, options.output)
