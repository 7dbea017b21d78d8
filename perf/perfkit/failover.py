"""Times from a fault until every namespace that must move accepts a write through another gateway."""

import argparse
import contextlib
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from support.gateway import Gateway
from support.lab import MIB, Lab
from support.nvme import Ana, Command, Controller, Io, NvmeError
from support.waiting import wait_for

from .arguments import names
from .tables import aligned

MENDS = {"stop": "start", "kill": "start", "pause": "resume", "cut-ceph": "heal", "cut-hosts": "heal"}
PER_SUBSYSTEM = 500
BATCH = 100
POLL_S = 0.01
LIMIT_S = 120


def _write(host: Controller, nsids: list[int]) -> list[int]:
    """Returns the namespaces that answered with a path error."""
    refused = []
    for start in range(0, len(nsids), BATCH):
        batch = nsids[start : start + BATCH]
        writes = [host.submit(Command(Io.WRITE, nsid, (0, 0, 7), b"x" * 4096)) for nsid in batch]
        for nsid, write in zip(batch, writes, strict=True):
            completion = write.result(LIMIT_S)
            if completion.path_error:
                refused.append(nsid)
            else:
                completion.check()
    return refused


def _served(gateway: Gateway, nqns: list[str]) -> dict[str, list[int]]:
    served = {}
    for nqn in nqns:
        with Controller(gateway.addr, nqn, io_queues=0, timeout_s=5) as host:
            if nsids := [nsid for nsid, state in host.ana_states().items() if state == Ana.OPTIMIZED]:
                served[nqn] = nsids
    return served


def _wait_balanced(lab: Lab, nqns: list[str], count: int) -> None:
    def balanced() -> bool:
        shares = [sum(map(len, _served(gateway, nqns).values())) for gateway in lab.gateways]
        return sum(shares) == count and max(shares) - min(shares) <= len(nqns)

    wait_for(balanced, "each gateway to serve its share", 300, (OSError, NvmeError), interval_s=0.3)


def _time_one(victim: Gateway, heir: Gateway, nqns: list[str], fault: str) -> float:
    moving = _served(victim, nqns)
    with contextlib.ExitStack() as stack:
        for nqn, nsids in moving.items():  # The victim dies holding every image's lock, with a host connected.
            if _write(stack.enter_context(Controller(victim.addr, nqn)), nsids):
                raise SystemExit(f"{victim} refused a write to a namespace that it reports optimized")
        hosts = {nqn: stack.enter_context(Controller(heir.addr, nqn)) for nqn in moving}
        # Quiet, and at a random phase of the gateways' timers and of the monitor's proposals.
        time.sleep(1 + random.random())
        started = time.monotonic()
        victim.act(fault)
        for nqn, nsids in moving.items():
            # Polling one namespace until it answers leaves the CPUs to the gateways.
            while nsids := (nsids if _write(hosts[nqn], nsids[:1]) else _write(hosts[nqn], nsids[1:])):
                if time.monotonic() - started > LIMIT_S:
                    raise SystemExit(f"no failover {LIMIT_S} s after {fault}:\n{heir.logs()[-3000:]}")
                time.sleep(POLL_S)
        return time.monotonic() - started


def _populate(lab: Lab, count: int) -> list[str]:
    nqns = [lab.subsystem() for _ in range(0, count, PER_SUBSYSTEM)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: lab.export(4 * MIB, nqn=nqns[index // PER_SUBSYSTEM], wait=False), range(count)))
    return nqns


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="perf/failover", description=__doc__)
    parser.add_argument("--faults", type=names(MENDS), default=",".join(MENDS), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--namespaces", type=int, default=2, help="in all; half of them move")
    parser.add_argument("--json", action="store_true", help="print every time, as JSON")
    options = parser.parse_args()
    if options.rounds < 1 or options.namespaces < 2:
        parser.error("it takes at least one round and two namespaces")
    return options


def main() -> None:
    options = _options()
    times: dict[str, list[float]] = {fault: [] for fault in options.faults}
    with contextlib.closing(Lab()) as lab:
        lab.reset(gateways=2)
        nqns = _populate(lab, options.namespaces)
        for turn in range(options.rounds):
            for fault, samples in times.items():
                _wait_balanced(lab, nqns, options.namespaces)
                victim, heir = lab.gateways[turn % 2], lab.gateways[1 - turn % 2]
                samples.append(_time_one(victim, heir, nqns, fault))
                print(f"{turn + 1}/{options.rounds} {fault:10} {samples[-1]:6.2f} s", file=sys.stderr)
                victim.act(MENDS[fault])
    if options.json:
        print(json.dumps({"namespaces": options.namespaces, "seconds": times}))
        return
    rows = [[fault, *(f"{each(samples):.2f} s" for each in (median, min, max))] for fault, samples in times.items()]
    print(aligned([["Fault", "Median", "Fastest", "Slowest"], *rows]))


if __name__ == "__main__":
    main()
