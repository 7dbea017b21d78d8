"""Checks data through seeded rounds of faults."""

import argparse
import contextlib
import itertools
import math
import random
import re
import shlex
import sys
import traceback

from support.lab import Lab
from support.sanitizers import IMAGES, add_sanitized_gateway, assert_no_findings

from . import evidence
from .faults import DEFAULT_MIX, FAULTS
from .limits import Miss, Verdicts, Wait
from .rounds import SHAPE, WORKLOADS, Chaos, schedule


def some_of(known, default=None):
    def names(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"unknown name {unknown.pop()!r}: choose from {', '.join(known)}")
        return text.split(",")

    return {"type": names, "default": default or list(known), "help": f"of {', '.join(known)}"}


def setting(text):
    if not re.match(r"[\w-]+\.\w+=", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not SECTION.KEY=VALUE")
    return text.split("=", 1)


def scale(text):
    if not 1 <= (value := float(text)) <= 20:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 1 and 20")
    return value


def parse():
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 20))
    parser.add_argument("--rounds", type=int, default=200, help="the number of the last round")
    parser.add_argument("--first", type=int, default=1, help="the number of the first round")
    parser.add_argument("--faults", **some_of(FAULTS, DEFAULT_MIX))
    parser.add_argument("--workloads", **some_of(WORKLOADS))
    parser.add_argument("--librbd", action="store_true", help="turn the direct path off")
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="SECTION.KEY=VALUE")
    parser.add_argument("--scale-limits", type=scale, default=1, metavar="FACTOR", help="for the bystanders' waits")
    parser.add_argument("--keep-going", action="store_true", help="list long waits and needless fences at the end")
    code = parser.add_mutually_exclusive_group()
    code.add_argument("--image", default="", metavar="STAGE", help="run the gateways from this image stage")
    code.add_argument("--sanitizer", choices=IMAGES, help="run sanitized targets, on 8 reactors")
    code.add_argument("--release", default="", metavar="COMMIT", help="run the gateways of this commit")
    options = parser.parse_args()
    if not 1 <= options.first <= options.rounds:
        parser.error("--first must be between 1 and --rounds")
    return options


def add_gateway(lab, options):
    config = SHAPE["config"] | dict(options.set) | ({"spdk.direct_path": False} if options.librbd else {})
    if options.sanitizer:
        return add_sanitized_gateway(lab, config, sanitizer=options.sanitizer)
    return lab.add_gateway(config, image=options.image, release=options.release)


def print_totals(chaos):
    print()
    for name, share in chaos.direct_shares.items():
        print(f"{share:>10.0%} of I/O took the direct path on {name}")
    for name, count in sorted(chaos.totals.copy().items()):
        print(f"{count:>10,} {name}")
    print("\nThe longest wait of a bystander when")
    for wait in Wait:
        limit_s = chaos.verdicts.limit_s(wait)
        limit = "no limit" if limit_s == math.inf else f"limit {limit_s:g} s"
        longest = chaos.verdicts.longest.get(wait)
        print(f"  {wait.description} ({limit}):", "{:.1f} s in {}".format(*longest) if longest else "did not occur")


def main():
    options = parse()
    print(f"seed {options.seed}", flush=True)
    rounds = enumerate(schedule(options.seed, options.faults), 1)
    number, chaos = options.first, None
    verdicts = Verdicts(options.scale_limits, options.keep_going)
    with contextlib.closing(Lab()) as lab:
        lab.reset(**SHAPE | {"gateways": 0})
        evidence.prepare(lab)
        for _ in range(SHAPE["gateways"]):
            add_gateway(lab, options)
        earlier_logs = {gateway: len(gateway.logs()) for gateway in lab.gateways}
        try:
            chaos = Chaos(lab, options.seed, options.workloads, verdicts, lambda: add_gateway(lab, options))
            for number, fault in itertools.islice(rounds, options.first - 1, options.rounds):
                chaos.play(number, fault)
            if not (options.librbd or options.release):
                chaos.assert_io_was_direct()
            chaos.finish()
            for gateway, start in earlier_logs.items():
                assert_no_findings(gateway, start)
            if chaos.newcomer:
                assert_no_findings(chaos.newcomer)
            if verdicts.misses:
                raise Miss("\n".join(["no acknowledged write was lost, but:", *verdicts.misses]))
        except Exception:
            traceback.print_exc()
            gateways = list(filter(None, [*lab.gateways, chaos and chaos.newcomer]))
            if chaos:
                evidence.report_state(chaos.cluster, gateways)
            evidence.save_logs(gateways)
            replay = shlex.join([*sys.argv[1:], f"--seed={options.seed}", f"--rounds={number}"])
            sys.exit(f'The state and the logs are in {evidence.FOLDER}. To replay: make chaos ARGS="{replay}"')
        finally:
            if chaos:
                print_totals(chaos)
    print("No acknowledged write was lost, no healthy gateway was fenced, and no bystander waited beyond its limit.")


main()
