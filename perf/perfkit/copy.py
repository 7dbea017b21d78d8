"""Times the Copy command beside a host that reads the data and writes it back, and on a large sparse image."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from support.lab import Export, Lab
from support.nvme import Controller

from .arguments import positive
from .images import FILLER, GIB, MIB, OBJECT, Contents
from .processes import initiator, spdk_perf
from .setup import in_turn, new_cluster
from .tables import aligned, with_spread

BLOCK = 512
RANGE_BYTES = 16 * MIB
COPIES_AT_ONCE, HOST_DEPTH = 8, 16
LIMIT_S = 300
SPARSE = Contents(100 * GIB, range(64))
HOST = "A host reads and writes"

Method = Callable[[Lab, Export, Export, int], float]


def _by_copy(command_bytes: int) -> Method:
    def run(lab: Lab, source: Export, destination: Export, size: int) -> float:
        with Controller(lab.owner(destination).addr, destination.nqn, timeout_s=LIMIT_S) as host:

            def copy(offset: int) -> None:
                starts = range(offset, min(offset + command_bytes, size), RANGE_BYTES)
                ranges = [(source.nsid, start // BLOCK, RANGE_BYTES // BLOCK) for start in starts]
                host.copy(destination.nsid, offset // BLOCK, *ranges)

            began = time.monotonic()
            with ThreadPoolExecutor(COPIES_AT_ONCE) as threads:
                list(threads.map(copy, range(0, size, command_bytes)))
            seconds = time.monotonic() - began
            if host.read(destination.nsid, (OBJECT - BLOCK) // BLOCK, 1) != FILLER * BLOCK:
                raise SystemExit("The copy differs from its source")
        return seconds

    return run


def _by_host(lab: Lab, source: Export, destination: Export, size: int) -> float:
    """One pass of reads and one of writes, without the initiator's start."""
    seconds = 0.0
    for pattern, export in ("read", source), ("write", destination):
        place = f"traddr:{lab.owner(export).addr} trsvcid:4420 subnqn:{export.nqn} ns:{export.nsid}"
        cpu = max(os.sched_getaffinity(0))
        command = spdk_perf(f"trtype:TCP adrfam:IPv4 {place}", cpu, pattern, MIB, HOST_DEPTH, LIMIT_S, memory_mib=512)
        with initiator([*command, "--number-ios", str(size // MIB)], LIMIT_S, f"The host's {pattern}") as load:
            pass
        seconds += size / MIB / load.iops
    return seconds


def _time(lab: Lab, method: Method, source: Export, size: int, group: int) -> float:
    """Onto a new image."""
    destination = lab.export(size, nqn=source.nqn, anagrpid=group, trash_image=True)
    seconds = method(lab, source, destination, size)
    lab.gateway.api.namespace_delete(subsystem_nqn=source.nqn, nsid=destination.nsid, i_am_sure=True)
    return seconds


def _run(lab: Lab, options: argparse.Namespace) -> list[list[str]]:
    new_cluster(lab, store=options.store)
    for _ in range(2):
        lab.add_gateway()
    nqn, size = lab.subsystem(), options.mib * MIB
    Contents.filled(size).create(lab, "filled")
    SPARSE.create(lab, "sparse")
    filled, sparse = (lab.export(image=name, nqn=nqn, anagrpid=1) for name in ("filled", "sparse"))
    cases = {
        HOST: (_by_host, filled, size, 1),
        "Copy, one gateway": (_by_copy(RANGE_BYTES), filled, size, 1),
        "Copy, two gateways": (_by_copy(RANGE_BYTES), filled, size, 2),
        "Sparse 100 GiB, one gateway": (_by_copy(128 * MIB), sparse, SPARSE.size, 1),
        "Sparse 100 GiB, two gateways": (_by_copy(128 * MIB), sparse, SPARSE.size, 2),
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for turn in range(options.rounds):
        for name in in_turn(list(cases), turn):
            times[name].append(_time(lab, *cases[name]))
            print(f"{name}: {times[name][-1]:.2f} s", file=sys.stderr)
    rows = [["Case", "Seconds", "Speed to the host's"]]
    for name, seconds in times.items():
        ratio = f"{median(times[HOST]) / median(seconds):.2f}" if cases[name][1] is filled else ""
        rows.append([name, with_spread(seconds, 2), ratio])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="perf/copy", description=__doc__)
    parser.add_argument("--mib", type=positive, default=1024, help="of the filled image; default: 1024")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--store", choices=("memstore", "bluestore"), default="memstore")
    options = parser.parse_args()
    if options.mib * MIB % RANGE_BYTES:
        parser.error(f"--mib must be a multiple of {RANGE_BYTES // MIB}")
    with contextlib.closing(Lab()) as lab:
        print(aligned(_run(lab, options)))


if __name__ == "__main__":
    main()
