"""Measures a host alone and beside a stuck or throttled neighbour, on ours and its peers in turn."""

import argparse
import contextlib
import os
import sys

from support.lab import Lab

from ..arguments import names, positive
from ..datapath import sides
from ..datapath.layouts import FILLED
from ..datapath.measure import Method, initiator_command
from ..datapath.workloads import WARMUP_S, WORKLOADS, Workload
from ..processes import Load, confine_ceph, initiator
from ..setup import in_turn, new_cluster
from . import report
from .neighbour import NEIGHBOURS, beside, create_pool
from .report import ALONE

SIDES = [side for side in sides.SIDES if side != "fio-rbd"]
READS = ["4k-randread", "1m-read"]
BYSTANDERS = [*READS, "4k-randwrite", "1m-write"]
STARVED_AFTER_S = WARMUP_S + 6  # The initiator's start is part of this.


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="perf/bystander", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="1 round in place of 3, with reads only and no full pool")
    add("--json", action="store_true", help="print the medians as JSON")
    add("--workloads", type=names(BYSTANDERS), help=f"the bystander's, of {', '.join(BYSTANDERS)}")
    add("--neighbours", type=names(NEIGHBOURS), help=f"of {', '.join(NEIGHBOURS)}")
    add("--sides", type=names(SIDES), default=["ours", "tuned"], help=f"of {', '.join(SIDES)}; default: ours,tuned")
    add("--release", default="", metavar="COMMIT", help="adds the side `release`: our gateway as of this commit or tag")
    add("--rounds", type=positive)
    add("--seconds", type=positive, default=3, help="of each run, after a second's warm-up")
    add("--queues", type=positive, default=16, help="the most that the neighbour opens; default: 16")
    options = parser.parse_args()
    if options.release and "release" not in options.sides:
        options.sides.append("release")
    if "release" in options.sides and not options.release:
        parser.error("the side `release` needs --release")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("Ceph and the hosts need a CPU besides the gateway's")
    options.rounds = options.rounds or (1 if options.quick else 3)
    options.workloads = options.workloads or (READS if options.quick else BYSTANDERS)
    # Ceph takes up to 10 s to act on a quota, and as long to let go.
    options.neighbours = options.neighbours or [
        name for name in NEIGHBOURS if not (options.quick and name.startswith("full"))
    ]
    return options


def _measure(side: sides.Target, workload: Workload, case: str, method: Method) -> Load:
    command = initiator_command(side, workload, method)
    starved_after_s = 0 if case == ALONE else STARVED_AFTER_S
    with initiator(command, method.seconds, f"{workload.name} on {side.name}, {case},", starved_after_s) as load:
        pass
    figures = f"{load.iops:9,.0f} IOPS, p99 {load.p99_us:9,.0f} µs"
    print(f"{workload.name:14}{side.name:12}{case:14}{figures}", file=sys.stderr)
    return load


def _run(lab: Lab, options: argparse.Namespace) -> report.Results:
    own_cpu, *other_cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, other_cpus)
    new_cluster(lab)
    create_pool(lab)
    started = [sides.start(lab, name, [own_cpu], sides.Settings(release=options.release)) for name in options.sides]
    confine_ceph(other_cpus)
    method = Method(options.seconds, other_cpus[-1], profile=False)
    cases = [ALONE, *options.neighbours]
    results: report.Results = {
        workload: {side: {case: [] for case in cases} for side in options.sides} for workload in options.workloads
    }
    for turn in range(options.rounds):
        print(f"round {turn + 1} of {options.rounds}", file=sys.stderr)
        # Alone twice, since every ratio rests on it.
        for case in [*in_turn(cases, turn), ALONE]:
            for side in in_turn(started, turn):
                assert isinstance(side, sides.Target)
                trouble = contextlib.nullcontext() if case == ALONE else beside(side, NEIGHBOURS[case], options.queues)
                with side.serving(FILLED):
                    side.wait_optimized(FILLED)
                    with trouble:
                        for name in options.workloads:
                            results[name][side.name][case].append(_measure(side, WORKLOADS[name], case, method))
    for gateway in lab.gateways:
        gateway.kill()
    return results


def main() -> None:
    options = _options()
    with contextlib.closing(Lab()) as lab:
        results = _run(lab, options)
    print(report.summary(results) if options.json else report.table(results))


if __name__ == "__main__":
    main()
