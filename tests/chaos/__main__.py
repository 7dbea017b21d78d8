"""Checks data through seeded rounds of faults."""

import argparse
import contextlib
import itertools
import random
import sys
import traceback
from pathlib import Path

from support.lab import Lab

from .faults import FAULTS
from .rounds import SHAPE, Chaos, schedule

EVIDENCE = Path("perf/results/chaos")


def parse():
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 20))
    parser.add_argument("--rounds", type=int, default=200, help="the number of the last round")
    parser.add_argument("--first", type=int, default=1, help="the number of the first round")
    parser.add_argument("--faults", default=",".join(FAULTS), help="default: %(default)s")
    parser.add_argument("--librbd", action="store_true", help="turn the direct path off")
    options = parser.parse_args()
    if unknown := set(options.faults.split(",")) - set(FAULTS):
        parser.error(f"unknown fault {unknown.pop()!r}: choose from {', '.join(FAULTS)}")
    if not 1 <= options.first <= options.rounds:
        parser.error("--first must be between 1 and --rounds")
    return options


def main():
    options = parse()
    print(f"seed {options.seed}", flush=True)
    rounds = enumerate(schedule(options.seed, options.faults.split(",")), 1)
    number = options.first
    with contextlib.closing(Lab()) as lab:
        lab.reset(**SHAPE, config={"spdk.direct_path": False} if options.librbd else None)
        try:
            chaos = Chaos(lab, options.seed)
            for number, fault in itertools.islice(rounds, options.first - 1, options.rounds):
                chaos.play(number, fault)
        except Exception:
            traceback.print_exc()
            EVIDENCE.mkdir(parents=True, exist_ok=True)
            for gateway in lab.gateways:
                (EVIDENCE / f"{gateway}.log").write_text(gateway.logs())
            replay = f"--seed {options.seed} --rounds {number} --faults {options.faults}" + " --librbd" * options.librbd
            sys.exit(f'The gateways\' logs are in {EVIDENCE}. To replay: make chaos ARGS="{replay}"')
    writes = sum(writer.generation for writer in chaos.writers)
    print(f"{writes:,} acknowledged writes, none lost; {chaos.direct_share:.0%} of I/O took the direct path")
    if chaos.direct_share <= 0.5 and not options.librbd:
        sys.exit("Most I/O should have taken the direct path.")


main()
