"""Runs ours and its peers in turn, on the same Ceph, CPUs and initiator."""

import argparse
import contextlib
import itertools
import os
import sys
import time
from pathlib import Path
from typing import Any

from support.lab import Lab

from ..arguments import names, positive, setting, settings
from ..processes import confine_ceph
from ..setup import in_turn
from . import report, sides
from .layouts import Life
from .measure import Method, applies, measure
from .workloads import GROUPS, WORKLOADS, Suite, chosen_suites


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="perf/bench", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="3 rounds of 3 s, in place of 5 rounds of 5 s")
    add("--json", action="store_true", help="print the medians as JSON")
    add("--workloads", type=names([*GROUPS, *WORKLOADS]), default=["main"], help=f"names, or of {', '.join(GROUPS)}")
    add("--sides", type=names(sides.SIDES), help=f"of {', '.join(sides.SIDES)}; default: ours,stock,tuned")
    add("--release", default="", metavar="COMMIT", help="adds the side `release`: our gateway as of this commit or tag")
    add("--rounds", type=positive)
    add("--seconds", type=positive, help="of each run, after a second's warm-up")
    add("--cores", type=positive, default=1, help="for the side under test; Ceph and the initiator get the rest")
    add("--osds", type=positive, default=1)
    add("--store", choices=["memstore", "bluestore"], default="memstore")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--set", **repeated, type=setting, metavar="SECTION.KEY=VALUE", help="for our gateway, and the release's")
    trial = "adds a side `trialN`: tuned, with these options of Ceph's client, or clients=N"
    add("--trial", **repeated, type=settings, metavar="KEY=VALUE,…", help=trial)
    add("--profile", action="store_true", help="print where each run's CPU time goes")
    add("--output", default="perf/results/bench", metavar="STEM", help="in the checkout, for .json, .md and .png")
    options = parser.parse_args()
    options.sides = options.sides or ["ours", "stock", "tuned"]
    if options.release and "release" not in options.sides:
        options.sides.append("release")
    if "release" in options.sides and not options.release:
        parser.error("the side `release` needs --release")
    options.trial = {f"trial{number}": changes for number, changes in enumerate(options.trial, 1)}
    options.sides += options.trial
    options.rounds = options.rounds or (3 if options.quick else 5)
    options.seconds = options.seconds or (3 if options.quick else 5)
    if options.cores >= len(os.sched_getaffinity(0)):
        parser.error("Ceph and the initiator need a CPU besides those of --cores")
    return options


def _run_suite(lab: Lab, suite: Suite, options: argparse.Namespace, cpus: list[int]) -> report.Results:
    own_cpus, other_cpus = cpus[: options.cores], cpus[options.cores :]
    began = time.monotonic()
    suite.start_cluster(lab, options.osds, options.store)
    chosen = sides.Settings(dict(options.set), options.trial, options.release)
    started = [sides.start(lab, name, own_cpus, chosen) for name in options.sides]
    confine_ceph(other_cpus)
    method = Method(options.seconds, other_cpus[-1], options.profile)
    results: report.Results = {}
    # The OSD's first use of new memory is slow, and would count against whichever side came first.
    for workload, side in itertools.product(suite.workloads, started):
        if workload.layout.life is Life.SINGLE_USE and applies(side, workload):
            measure(side, workload, method)
    for turn in range(options.rounds):
        for workload in suite.workloads:
            for side in in_turn(started, turn):
                if not applies(side, workload):
                    continue
                sample = measure(side, workload, method)
                results.setdefault(workload.name, {}).setdefault(side.name, []).append(sample)
                run = f"{time.monotonic() - began:3.0f} s {turn + 1}/{options.rounds} {workload.name:26} {side.name:12}"
                print(run, sample, file=sys.stderr)
    for gateway in lab.gateways:
        gateway.kill()
    return results


def main() -> None:
    options = _options()
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cpus[options.cores :])
    results: report.Results = {}
    with contextlib.closing(Lab()) as lab:
        for suite in chosen_suites(options.workloads):
            results |= _run_suite(lab, suite, options, cpus)
    print(report.summary(results) if options.json else report.table(results))
    if {"ours", "release"} <= set(options.sides):
        print(f"\n{report.against_release(results, options.release)}", file=sys.stderr if options.json else sys.stdout)
    report.save(results, vars(options), Path(options.output))


if __name__ == "__main__":
    main()
