"""CPU per I/O on a SmartNIC and in all, with librbd on the card, the direct path on the card, and a gateway."""

import argparse
import contextlib
import json
import os
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median

from support.card import NODE, Card
from support.gateway import Gateway
from support.lab import Export, Lab

from .arguments import names, positive
from .datapath import mixes
from .datapath.layouts import Layout
from .datapath.measure import Method, load_command
from .datapath.sides import Side
from .datapath.workloads import GROUPS, WORKLOADS, Suite, Workload, chosen_suites
from .images import OBJECT
from .processes import Load, confine_ceph, cpu_list, cpu_s, initiator, profiling
from .setup import in_turn
from .tables import print_heading, print_row, with_spread

# The agent's calls at the two ends of a window take time, and must fall inside the run.
MARGIN_S = 0.1


@dataclass(frozen=True)
class Sample:
    iops: float
    p99_us: float
    card_us: float  # The reactor's busy time, and all of every other thread's.
    card_process_us: float
    total_us: float  # card_us, and all of the gateway's.


@dataclass(frozen=True)
class Reading:
    busy_s: float
    reactor_s: float
    reactor_queued_s: float
    card_s: float
    gateway_s: float
    wall_s: float


Results = dict[str, dict[str, list[Sample]]]  # By workload, then by set-up.


class CardSide(Side):
    """A vfio-user disk for each layout: of the image itself, or of a gateway's export of it."""

    def __init__(self, lab: Lab, name: str, card: Card, gateway: Gateway | None = None) -> None:
        super().__init__(lab, name, [])
        self.card, self._gateway = card, gateway
        self._pids, self.spdk_pid = list(card.node.processes()), card.pid("nic_tgt")
        self._gateway_pids = list(gateway.processes()) if gateway else []
        self.transports: dict[Layout, str] = {}

    def awake(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def attach(self, layout: Layout) -> None:
        (image,) = self.images[layout]
        source: str | Export = image
        if self._gateway:
            source = self.lab.export(image=image, nqn=self.lab.subsystem(subsystem_nqn=self.nqn(layout)))
        volume = f"{self.name}-{layout.name}"
        folder = Path(self.card.attach(volume, source, front_end="vfio-user")["device"]).parent
        self.transports[layout] = f"trtype:VFIOUSER traddr:{folder} subnqn:nqn.2016-06.io.spdk:nic:{volume}"

    def detach(self, layout: Layout) -> None:
        self.card.detach(f"{self.name}-{layout.name}")
        if self._gateway:
            self._gateway.api.delete_subsystem(subsystem_nqn=self.nqn(layout), force=True)

    def read(self) -> Reading:
        reactors = self.card.spdk("framework_get_reactors")
        busy_s = reactors["reactors"][0]["busy"] / reactors["tick_rate"]
        # The one reactor is the process's first thread.
        running_ns, queued_ns, _ = map(int, Path(f"/proc/{self.spdk_pid}/schedstat").read_text().split())
        spent = cpu_s(self._pids), cpu_s(self._gateway_pids), time.monotonic()
        return Reading(busy_s, running_ns / 1e9, queued_ns / 1e9, *spent)


def _sample(before: Reading, after: Reading, load: Load) -> Sample:
    spent = Reading(**{name: value - getattr(before, name) for name, value in asdict(after).items()})
    ios = load.iops * spent.wall_s
    # SPDK's busy time runs on while Ceph's threads have the core, so it is scaled to the reactor's own CPU time.
    busy_s = spent.busy_s * spent.reactor_s / (spent.reactor_s + spent.reactor_queued_s)
    working_s = spent.card_s - spent.reactor_s + busy_s
    costs = (seconds * 1e6 / ios for seconds in (working_s, spent.card_s, working_s + spent.gateway_s))
    return Sample(load.iops, load.p99_us, *costs)


def _take_lock(side: CardSide, workload: Workload, method: Method) -> None:
    last = workload.layout.images[0].size // OBJECT - 1
    writes = replace(workload, depth=1, mix=(mixes.Stream("write", 1, range(1, 2), range(last, last + 1)),))
    command = load_command(side.transports[workload.layout], writes, replace(method, seconds=1))
    with initiator(command, 1, f"taking the lock on {side.name}"):
        pass


def _measure(side: CardSide, workload: Workload, method: Method) -> Sample:
    is_new = workload.layout not in side.images
    with side.serving(workload.layout):
        if is_new and workload.layout.locked:
            _take_lock(side, workload, method)
        command = load_command(side.transports[workload.layout], workload, method)
        with initiator(command, method.seconds, f"{workload.name} on {side.name}") as load:
            time.sleep(workload.warmup_s)
            with profiling([side.spdk_pid]) if method.profile else contextlib.nullcontext():
                before = side.read()
                time.sleep(method.seconds - MARGIN_S)
                after = side.read()
    return _sample(before, after, load)


def _fits_a_disk(workload: Workload) -> bool:
    layout = workload.layout
    compares = any(stream.operation == "compare-and-write" for stream in workload.mix)
    return len(layout.images) == 1 and not (workload.digests or layout.tls or layout.luks or compares)


def _set_up(lab: Lab, card_cpu: int, other_cpus: list[int]) -> list[CardSide]:
    gateway = lab.add_gateway(cpus=cpu_list(other_cpus))
    config = {"nic.poll_us": "", "spdk.tgt_cmd_extra_args": ""}  # The shipped defaults.
    ours = Card(lab, NODE).start(config, str(card_cpu))
    peer = Card(lab, NODE - 1).start(config | {"spdk.direct_path": False}, str(card_cpu))
    confine_ceph(other_cpus)
    return [CardSide(lab, "librbd", peer), CardSide(lab, "direct", ours), CardSide(lab, "gateway", ours, gateway)]


def _run_suite(lab: Lab, suite: Suite, options: argparse.Namespace, cpus: list[int]) -> Results:
    card_cpu, *other_cpus = cpus
    suite.start_cluster(lab)
    sides = _set_up(lab, card_cpu, other_cpus)
    method = Method(options.seconds, other_cpus[-1], options.profile)
    results: Results = {}
    for turn in range(options.rounds):
        for workload in suite.workloads:
            for side in in_turn(sides, turn):
                sample = _measure(side, workload, method)
                results.setdefault(workload.name, {}).setdefault(side.name, []).append(sample)
                figures = " ".join(f"{name} {value:<8.1f}" for name, value in asdict(sample).items())
                print(f"{turn + 1}/{options.rounds} {workload.name:26} {side.name:8} {figures}", file=sys.stderr)
    for image in sides[1].card.spdk("bdev_rbd_get_images"):
        print(f"{image['name']}: {image['direct_ios']:,} direct, {image['librbd_ios']:,} to librbd", file=sys.stderr)
    for side in sides[:2]:
        side.card.power_off()
    return results


def _print_table(results: Results) -> None:
    costs = "Card, µs", "Of librbd's", "Card's processes, µs", "Card and gateway, µs"
    print_heading("Workload", "Set-up", "IOPS", "p99, µs", *costs)
    for workload, sides in results.items():
        for name, samples in sides.items():
            middle = Sample(*(median(getattr(each, field) for each in samples) for field in asdict(samples[0])))
            cost = with_spread([each.card_us for each in samples], 1)
            ratio = middle.card_us / median(each.card_us for each in sides["librbd"])
            totals = f"{middle.card_process_us:.1f}", f"{middle.total_us:.1f}"
            print_row(workload, name, f"{middle.iops:,.0f}", f"{middle.p99_us:,.0f}", cost, f"{ratio:.2f}", *totals)


def main() -> None:
    parser = argparse.ArgumentParser(prog="perf/nic", description=__doc__)
    parser.add_argument("--workloads", type=names([*GROUPS, *WORKLOADS]), default=["main"], help="as for perf/bench")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seconds", type=positive, default=1, help="after a warm-up")
    parser.add_argument("--profile", action="store_true", help="print where the card's CPU time goes")
    parser.add_argument("--json", action="store_true", help="print every sample as JSON")
    options = parser.parse_args()
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        parser.error("the card needs a CPU to itself, and everything else another")
    suites = list(chosen_suites(options.workloads, _fits_a_disk))
    if not suites:
        parser.error("a card's disk cannot run workloads with many images, digests, TLS, LUKS or compares")
    os.sched_setaffinity(0, cpus[1:])
    results: Results = {}
    with contextlib.closing(Lab()) as lab:
        for suite in suites:
            results |= _run_suite(lab, suite, options, cpus)
    if options.json:
        print(json.dumps(results, default=asdict))
    else:
        _print_table(results)


if __name__ == "__main__":
    main()
