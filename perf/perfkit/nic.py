"""CPU per I/O on a SmartNIC and in all, with librbd on the card, the direct path on the card, and a gateway."""

import argparse
import contextlib
import json
import os
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from support.card import NODE, Card
from support.lab import MIB, Lab

from .images import Contents
from .processes import confine_ceph, cpu_list, cpu_s, initiator, profiling, spdk_perf
from .setup import in_turn, new_cluster
from .tables import print_heading, print_row, with_spread

IMAGE_MIB = 256
WARMUP_S = 1
# Pattern, size and depth.
WORKLOADS = {
    "16k-randread": ("randread", 16384, 128),
    "16k-randwrite": ("randwrite", 16384, 128),
    "16k-randread-qd1": ("randread", 16384, 1),
    "16k-randwrite-qd1": ("randwrite", 16384, 1),
    "1m-read": ("read", MIB, 16),
    "1m-write": ("write", MIB, 16),
}


@dataclass(frozen=True)
class Sample:
    iops: float
    card_us: float  # The reactor's busy time, and all of every other thread's.
    card_process_us: float
    total_us: float  # card_us, and all of the gateway's.


@dataclass(frozen=True)
class Reading:
    io_bytes: int
    busy_s: float
    reactor_s: float
    reactor_queued_s: float
    card_s: float
    gateway_s: float
    wall_s: float


class Side:
    def __init__(self, name: str, card: Card, source: object, gateway_pids: list[int]) -> None:
        self.name, self.card, self._gateway_pids = name, card, gateway_pids
        self.folder = Path(card.attach(name, source, front_end="vfio-user")["device"]).parent
        self._pids, self.spdk_pid = list(card.node.processes()), card.pid("nic_tgt")

    def read(self) -> Reading:
        counters = self.card.spdk("bdev_get_iostat", name=self.name)["bdevs"][0]
        reactors = self.card.spdk("framework_get_reactors")
        busy_s = reactors["reactors"][0]["busy"] / reactors["tick_rate"]
        # The one reactor is the process's first thread.
        running_ns, queued_ns, _ = map(int, Path(f"/proc/{self.spdk_pid}/schedstat").read_text().split())
        io_bytes = counters["bytes_read"] + counters["bytes_written"]
        spent = cpu_s(self._pids), cpu_s(self._gateway_pids), time.monotonic()
        return Reading(io_bytes, busy_s, running_ns / 1e9, queued_ns / 1e9, *spent)


def _sample(before: Reading, after: Reading, request_bytes: int) -> Sample:
    spent = Reading(**{name: value - getattr(before, name) for name, value in asdict(after).items()})
    ios = spent.io_bytes / request_bytes  # The host splits a large one.
    # SPDK's busy time runs on while Ceph's threads have the core, so it is scaled to the reactor's own CPU time.
    busy_s = spent.busy_s * spent.reactor_s / (spent.reactor_s + spent.reactor_queued_s)
    working_s = spent.card_s - spent.reactor_s + busy_s
    costs = (seconds * 1e6 / ios for seconds in (working_s, spent.card_s, working_s + spent.gateway_s))
    return Sample(ios / spent.wall_s, *costs)


def _measure(side: Side, workload: str, cpu: int, options: argparse.Namespace) -> Sample:
    transport = f"trtype:VFIOUSER traddr:{side.folder} subnqn:nqn.2016-06.io.spdk:nic:{side.name}"
    command = spdk_perf(transport, cpu, *WORKLOADS[workload], WARMUP_S + options.seconds, memory_mib=256)
    with initiator(command, options.seconds, f"{workload} on {side.name}"):
        time.sleep(WARMUP_S - 0.2)
        with profiling([side.spdk_pid]) if options.profile else contextlib.nullcontext():
            before = side.read()
            time.sleep(options.seconds)
            after = side.read()
    return _sample(before, after, WORKLOADS[workload][1])


def _set_up(lab: Lab, card_cpu: int, other_cpus: list[int]) -> list[Side]:
    new_cluster(lab)
    gateway = lab.add_gateway(cpus=cpu_list(other_cpus))
    for name in ("librbd", "direct", "gateway"):
        Contents.filled(IMAGE_MIB * MIB).create(lab, name)
    config = {"nic.poll_us": "", "spdk.tgt_cmd_extra_args": ""}  # The shipped defaults.
    ours = Card(lab, NODE).start(config, str(card_cpu))
    peer = Card(lab, NODE - 1).start(config | {"spdk.direct_path": False}, str(card_cpu))
    confine_ceph(other_cpus)
    export = lab.export(image="gateway")
    return [
        Side("librbd", peer, "librbd", []),
        Side("direct", ours, "direct", []),
        Side("gateway", ours, export, list(gateway.processes())),
    ]


def _print_table(results: dict[str, dict[str, list[Sample]]]) -> None:
    print_heading(
        "Workload", "Set-up", "IOPS", "Card, µs", "Of librbd's", "Card's processes, µs", "Card and gateway, µs"
    )
    for workload, sides in results.items():
        for name, samples in sides.items():
            middle = Sample(*(median(getattr(each, field) for each in samples) for field in asdict(samples[0])))
            cost = with_spread([each.card_us for each in samples], 1)
            ratio = middle.card_us / median(each.card_us for each in sides["librbd"])
            totals = f"{middle.card_process_us:.1f}", f"{middle.total_us:.1f}"
            print_row(workload, name, f"{middle.iops:,.0f}", cost, f"{ratio:.2f}", *totals)


def main() -> None:
    parser = argparse.ArgumentParser(prog="perf/nic", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--seconds", type=int, choices=range(1, 600), default=1, metavar="N", help="after a warm-up")
    parser.add_argument("--profile", action="store_true", help="print where the card's CPU time goes")
    parser.add_argument("--json", action="store_true", help="print every sample as JSON")
    options = parser.parse_args()
    card_cpu, *other_cpus = sorted(os.sched_getaffinity(0))
    if not other_cpus:
        parser.error("the card needs a CPU to itself, and everything else another")
    results: dict[str, dict[str, list[Sample]]] = {}
    with contextlib.closing(Lab()) as lab:
        sides = _set_up(lab, card_cpu, other_cpus)
        os.sched_setaffinity(0, other_cpus)
        for turn in range(options.rounds):
            for workload in options.workloads:
                for side in in_turn(sides, turn):
                    sample = _measure(side, workload, other_cpus[-1], options)
                    results.setdefault(workload, {}).setdefault(side.name, []).append(sample)
                    figures = " ".join(f"{name} {value:<8.1f}" for name, value in asdict(sample).items())
                    print(f"{turn + 1}/{options.rounds} {workload:18} {side.name:8} {figures}", file=sys.stderr)
        (image,) = sides[1].card.spdk("bdev_rbd_get_images")
        print(
            f"The direct set-up sent {image['direct_ios']:,} requests direct, {image['librbd_ios']:,} to librbd",
            file=sys.stderr,
        )
        for side in sides[:2]:
            side.card.power_off()
    if options.json:
        print(json.dumps(results, default=asdict))
    else:
        _print_table(results)


if __name__ == "__main__":
    main()
