"""Checks data through seeded rounds of faults."""

import argparse
import contextlib
import itertools
import random
import re
import shlex
import sys
import traceback
from pathlib import Path

from support.lab import Lab
from support.sanitizers import IMAGES, add_sanitized_gateway, assert_no_findings

from .faults import FAULTS
from .rounds import SHAPE, WORKLOADS, Chaos, schedule

EVIDENCE = Path("perf/results/chaos")


def some_of(known):
    def names(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"unknown name {unknown.pop()!r}: choose from {', '.join(known)}")
        return text.split(",")

    return {"type": names, "default": ",".join(known), "help": "default: %(default)s"}


def setting(text):
    if not re.match(r"[\w-]+\.\w+=", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not SECTION.KEY=VALUE")
    return text.split("=", 1)


def parse():
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 20))
    parser.add_argument("--rounds", type=int, default=200, help="the number of the last round")
    parser.add_argument("--first", type=int, default=1, help="the number of the first round")
    parser.add_argument("--faults", **some_of(FAULTS))
    parser.add_argument("--workloads", **some_of(WORKLOADS))
    parser.add_argument("--librbd", action="store_true", help="turn the direct path off")
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="SECTION.KEY=VALUE")
    code = parser.add_mutually_exclusive_group()
    code.add_argument("--image", default="", metavar="STAGE", help="run the gateways from this image stage")
    code.add_argument("--sanitizer", choices=IMAGES, help="run sanitized targets, on 8 reactors")
    code.add_argument("--release", default="", metavar="COMMIT", help="run the gateways of this commit")
    options = parser.parse_args()
    if not 1 <= options.first <= options.rounds:
        parser.error("--first must be between 1 and --rounds")
    return options


def start_gateways(lab, options):
    config = dict(options.set) | ({"spdk.direct_path": False} if options.librbd else {})
    code = {name: value for name in ("image", "release") if (value := getattr(options, name))}
    lab.reset(**SHAPE | {"gateways": 0})
    for _ in range(SHAPE["gateways"]):
        if options.sanitizer:
            add_sanitized_gateway(lab, config, sanitizer=options.sanitizer)
        else:
            lab.add_gateway(config, **code)


def print_totals(chaos):
    print(f"\n{chaos.direct_share:>10.0%} of I/O took the direct path")
    for name, count in sorted(chaos.totals.copy().items()):
        print(f"{count:>10,} {name}")


def main():
    options = parse()
    print(f"seed {options.seed}", flush=True)
    rounds = enumerate(schedule(options.seed, options.faults), 1)
    number, chaos = options.first, None
    with contextlib.closing(Lab()) as lab:
        start_gateways(lab, options)
        earlier_logs = {gateway: len(gateway.logs()) for gateway in lab.gateways}
        try:
            chaos = Chaos(lab, options.seed, options.workloads)
            for number, fault in itertools.islice(rounds, options.first - 1, options.rounds):
                chaos.play(number, fault)
            for gateway, start in earlier_logs.items():
                assert_no_findings(gateway, start)
        except Exception:
            traceback.print_exc()
            EVIDENCE.mkdir(parents=True, exist_ok=True)
            for gateway in lab.gateways:
                (EVIDENCE / f"{gateway}.log").write_text(gateway.logs())
            replay = shlex.join([*sys.argv[1:], f"--seed={options.seed}", f"--rounds={number}"])
            sys.exit(f'The gateways\' logs are in {EVIDENCE}. To replay: make chaos ARGS="{replay}"')
        finally:
            if chaos:
                print_totals(chaos)
    if chaos.direct_share <= 0.5 and not options.librbd:
        sys.exit("Most I/O should have taken the direct path.")
    print("No acknowledged write was lost.")


main()
