"""Times the management interface: beside upstream's gateway, at the limits, and under a host's I/O."""

import argparse
import contextlib
import errno
import itertools
import multiprocessing
import os
import random
import resource
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import rbd
from support.commands import lab_command
from support.csi import add_volume, add_volumes
from support.gateway import Gateway
from support.lab import MIB, Lab
from support.nvme import Ana, Controller, NvmeError
from support.waiting import wait_for

from .processes import cpu_s, usage
from .setup import new_cluster, open_subsystem
from .tables import print_heading, print_row

HEALTH_SAMPLES = 100
TIMED_VOLUMES = 32
REST_S = 10
IMAGE_BYTES = 64 * MIB
PATIENCE_S = 900


def timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def shown(seconds: list[float]) -> str:
    scale, unit = (1, "s") if statistics.median(seconds) >= 1 else (1000, "ms")
    low, middle, high = (f"{scale * each(seconds):.1f}" for each in (min, statistics.median, max))
    return f"{middle} {unit}" + (f" ({low} to {high})" if len(seconds) > 1 else "")


def heading(*cells: str) -> None:
    print()
    print_heading(*cells)


class Side:
    """One gateway, alone in its group."""

    def __init__(self, lab: Lab, name: str) -> None:
        self.lab, self.name, self.upstream = lab, name, name == "upstream"
        self.config = {"gateway.group": name}
        self.gateway: Gateway = lab.add_gateway(self.config, upstream=self.upstream)
        self.counts: dict[str, int] = {}

    def subsystem(self) -> str:
        nqn = open_subsystem(self.gateway, f"nqn.2016-06.io.spdk:s{len(self.counts)}")
        self.counts[nqn] = 0
        return nqn

    def request(self, nqn: str) -> dict[str, Any]:
        self.counts[nqn] += 1
        image = f"{nqn.rpartition(':')[2]}-{self.counts[nqn]}"
        return {"subsystem_nqn": nqn, "rbd_pool_name": self.lab.pool, "rbd_image_name": image, "block_size": 512}

    def add(self, nqn: str, create: bool = True) -> float:
        request = self.request(nqn)
        if create:
            request |= {"create_image": True, "size": IMAGE_BYTES}
        else:
            rbd.RBD().create(self.lab.ioctx, request["rbd_image_name"], IMAGE_BYTES)
        return timed(lambda: self.gateway.api.namespace_add(**request))

    def fill(self, nqn: str, count: int) -> None:
        requests = [self.request(nqn) for _ in range(count - self.counts[nqn])]
        add = partial(self.gateway.api.namespace_add, create_image=True, size=IMAGE_BYTES)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda request: add(**request), requests))

    def stop(self) -> float:
        processes = [psutil.Process(pid) for pid in self.gateway.processes()]
        self.gateway.stop()
        return timed(lambda: wait_for(lambda: not any(p.is_running() for p in processes), "the end", PATIENCE_S))

    def start(self) -> float:
        """From the first process's birth, which leaves out the container engine, until a host has everything."""
        self.gateway.start(self.config, upstream=self.upstream, wait=False)
        born_s = min(_birth_s(pid) for pid in self.gateway.processes())
        for nqn in self.counts:
            wait_for(partial(self.complete, nqn), nqn, PATIENCE_S, ignore=(OSError, NvmeError), interval_s=0.1)
        return time.clock_gettime(time.CLOCK_BOOTTIME) - born_s

    def complete(self, nqn: str) -> bool:
        # Upstream's paths stay inaccessible without Ceph's monitor client, so it only has to list its namespaces.
        with Controller(self.gateway.addr, nqn, io_queues=int(not self.upstream)) as host:
            if len(nsids := host.namespaces()) < self.counts[nqn]:
                return False
            if not self.upstream:
                if set(host.ana_states().values()) != {Ana.OPTIMIZED}:
                    return False
                host.read(nsids[-1], 0, 1)
        return True

    def usage(self) -> tuple[int, int, int]:
        memory_mib, threads, open_files = usage(self.gateway.processes())
        return int(memory_mib), threads, open_files


def _birth_s(pid: int) -> float:
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")


def compare(lab: Lab, options: argparse.Namespace) -> None:
    sides = _, upstream = Side(lab, "ours"), Side(lab, "upstream")
    first = {side: side.subsystem() for side in sides}

    def report(what: str, rounds: int, measure: Callable[[Side], float]) -> None:
        mine, theirs = map(list, zip(*([measure(side) for side in sides] for _ in range(rounds)), strict=True))
        print_row(what, shown(mine), shown(theirs), f"{statistics.median(theirs) / statistics.median(mine):.1f}x")

    heading("Median (range)", "Ours", "Upstream", "Ratio")
    report("Add a namespace and create its image", options.adds, lambda side: side.add(first[side]))
    report("Add a namespace for an existing image", options.adds, lambda side: side.add(first[side], create=False))

    # Upstream would take minutes to add the rest, so our gateway stands in for it and stores the same records.
    upstream.stop()
    upstream.gateway.start(upstream.config)
    listed = max(options.namespaces // 2, 2 * options.adds)
    for side in sides:
        side.fill(first[side], listed)
        side.fill(side.subsystem(), listed)
    for side in sides:
        side.stop()

    def start(side: Side) -> float:
        if side.gateway.running:
            side.stop()
        return side.start()

    def list_namespaces(side: Side) -> None:
        assert len(side.gateway.api.list_namespaces(subsystem=first[side], timeout=PATIENCE_S).namespaces) == listed

    report(f"Start with {2 * listed} namespaces", options.restarts, start)
    upstream.gateway.wait_ready()
    report(f"List {listed} namespaces", 3, lambda side: timed(partial(list_namespaces, side)))
    print_row("Resident memory, threads", *("{} MiB, {}".format(*side.usage()) for side in sides), "")


def time_commands(gateway: Gateway, commands: Iterable[str], circumstance: str = "") -> None:
    for command in commands:
        seconds = [timed(partial(gateway.cli, *command.split())) for _ in range(3)]
        print_row(f"`nvmeof-cli {command}`{circumstance}", shown(seconds))


def time_health(lab: Lab, gateway: Gateway, nqns: list[str], connections: int) -> None:
    def busy_seconds() -> float:
        stats = gateway.spdk("thread_get_stats")
        return float(sum(thread["busy"] for thread in stats["threads"]) / stats["tick_rate"])

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        hosts = [
            stack.enter_context(Controller(gateway.addr, nqn, host_nqn=f"nqn.2016-06.io.spdk:host{number}"))
            for number, nqn in zip(range(connections), itertools.cycle(nqns))
        ]
        time_commands(gateway, ("version", "status", "health", "events"), f", with {connections} hosts connected")
        print_row("Their call alone", shown([timed(gateway.api.get_status) for _ in range(9)]))
        target = gateway.target_pid
        parts: dict[str, Callable[[], float]] = {
            "reactors": busy_seconds,
            "control plane": partial(cpu_s, list(gateway.processes().keys() - {target})),
        }
        spent = {name: read() for name, read in parts.items()}
        time.sleep(REST_S)
        for name, read in parts.items():
            print_row(f"Share of a core with no I/O: {name}", f"{(read() - spent[name]) / REST_S:.2%}")
        commands = [host.write_command(1, number, bytes(512)) for number, host in enumerate(hosts)]
        with lab.osds_paused():
            writes = [host.submit(command) for host, command in zip(hosts, commands, strict=True)]
            before = busy_seconds()
            for _ in range(HEALTH_SAMPLES):
                gateway.spdk("gateway_get_in_flight", by="namespace")
            sample = (busy_seconds() - before) / HEALTH_SAMPLES
        print_row("Reactors' time for each second's sample, with a write of each host stuck", shown([sample]))
        for write in writes:
            write.result(120).check()


def scale(lab: Lab, options: argparse.Namespace) -> None:
    side = Side(lab, "ours")
    nqns = [side.subsystem() for _ in range(options.subsystems)]
    empty = side.usage()
    adds = [side.add(nqn) for nqn in nqns[:2] for _ in range(32)]
    filling = sum(timed(partial(side.fill, nqn, 32)) for nqn in nqns[2:-2])
    adds += [side.add(nqn) for nqn in nqns[-2:] for _ in range(32)]
    total = sum(side.counts.values())
    heading(f"{total} namespaces in {len(nqns)} subsystems", "")
    print_row("The first 64 adds", shown(adds[:64]))
    print_row("The last 64 adds", shown(adds[-64:]))
    print_row("Ratio", f"{statistics.median(adds[-64:]) / statistics.median(adds[:64]):.2f}")
    print_row(f"The {total - len(adds)} between, 8 at a time", shown([filling]))
    print_row("List all", shown([timed(partial(side.gateway.api.list_namespaces, subsystem="*")) for _ in range(3)]))
    time_commands(side.gateway, ("status", "export", "namespace list"))
    print_row("Resident MiB, threads, open files: with no namespace", empty)
    print_row("The same with all", side.usage())
    time_health(lab, side.gateway, nqns, options.connections)
    if total == side.gateway.api.get_gateway_info().max_namespaces:
        images = rbd.RBD().list(lab.ioctx)
        reply = side.gateway.raw.namespace_add(**side.request(nqns[0]), create_image=True, size=IMAGE_BYTES)
        side.counts[nqns[0]] -= 1
        assert (reply.status, rbd.RBD().list(lab.ioctx)) == (errno.E2BIG, images)
        print_row("One more", f"E2BIG: {reply.error_message}")
    print_row("Stop", shown([side.stop()]))
    print_row("Start, until a host has them all", shown([side.start()]))
    print_row("Resident MiB, threads, open files after that", side.usage())
    assert not side.gateway.api.get_status().problems


def _volume_costs(lab: Lab, group: list[Gateway]) -> Callable[[int], dict[str, float]]:
    commands = {int(pid): words for pid, words in lab_command("env", "--details")["processes"].items()}
    for gateway in group:
        commands |= gateway.processes()
    programs = {
        f"CPU of {name}": [pid for pid, words in commands.items() if program in words[0]]
        for name, program in {"the control planes": "python", "the targets": "nvmf_tgt", "Ceph": "ceph-"}.items()
    }

    def add(number: int) -> dict[str, float]:
        before = {name: cpu_s(pids) for name, pids in programs.items()}
        namespace, volume = add_volume(group, number)
        used = {name: cpu_s(pids) - before[name] for name, pids in programs.items()}
        return {"Adding the namespace": namespace, "All five calls": volume} | used

    return add


def subsystems(lab: Lab, options: argparse.Namespace) -> None:
    """An empty group and a nearly full one take turns, so that a change in the machine's load falls on both."""
    full = [lab.add_gateway({"gateway.group": "full"}) for _ in range(2)]
    add_volumes(full, range(options.volumes - TIMED_VOLUMES))
    empty = [lab.add_gateway({"gateway.group": "empty"}) for _ in range(2)]
    add_first, add_last = (_volume_costs(lab, group) for group in (empty, full))
    turns = [
        (add_first(options.volumes + turn), add_last(options.volumes - TIMED_VOLUMES + turn))
        for turn in range(TIMED_VOLUMES)
    ]
    heading("A volume, median", f"The first {TIMED_VOLUMES}", f"The last of {options.volumes}", "Ratio")
    for name in turns[0][0]:
        first, last = (statistics.median(turn[side][name] for turn in turns) for side in (0, 1))
        print_row(name, shown([first]), shown([last]), f"{last / first:.2f}")


def _reader(address: str, nqn: str, pipe: Connection) -> None:
    """Reads 4 KiB at a time. Answers each message with the latencies since the last."""
    with Controller(address, nqn) as host:
        while True:
            latencies = []
            while not pipe.poll():
                latencies.append(timed(lambda: host.read(1, 8 * random.randrange(IMAGE_BYTES // 4096), 8)))
            pipe.recv()
            pipe.send(latencies)


def latency(lab: Lab, options: argparse.Namespace) -> None:
    side = Side(lab, "ours")
    side.add(nqn := side.subsystem())
    # The same adds through an unrelated gateway show what sharing the machine's cores and Ceph costs by itself.
    bystander = Side(lab, "other")
    unrelated = bystander.subsystem()
    wait_for(partial(side.complete, nqn))
    with Controller(side.gateway.addr, nqn) as host:
        for offset in range(0, IMAGE_BYTES, MIB // 8):
            host.write(1, offset // 512, os.urandom(MIB // 8))
    pipe, far_end = multiprocessing.Pipe()
    reader = multiprocessing.get_context("spawn").Process(target=_reader, args=(side.gateway.addr, nqn, far_end))
    reader.start()

    def during(action: Callable[[], object]) -> list[float]:
        action()
        pipe.send(None)
        return list(pipe.recv())

    def add_100(to: Side, subsystem: str) -> None:
        for _ in range(100):
            time.sleep(max(0, options.period - to.add(subsystem)))

    try:
        during(partial(time.sleep, 1))
        quiet, busy, nearby = [], [], []
        for _ in range(options.rounds):
            quiet += during(partial(time.sleep, 1.5))
            busy += during(partial(add_100, side, nqn))
            nearby += during(partial(add_100, bystander, unrelated))
    finally:
        reader.kill()
    heading("4 KiB reads, one at a time, ms", "Median", "p99", "Longest", "Reads", "Ratio of p99")
    adding = f"While {100 * options.rounds} namespaces are added to"
    samples = {"Quiet": quiet, f"{adding} that subsystem": busy, f"{adding} another group's gateway": nearby}
    for what, sample in samples.items():
        tail, quiet_tail = (statistics.quantiles(each, n=100)[-1] for each in (sample, quiet))
        times = (f"{1000 * each:.2f}" for each in (statistics.median(sample), tail, max(sample)))
        print_row(what, *times, len(sample), f"{tail / quiet_tail:.1f}")


def main() -> None:
    parts = {part.__name__: part for part in (compare, latency, scale, subsystems)}
    parser = argparse.ArgumentParser(prog="perf/control", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(parts), help="default: all")
    parser.add_argument("--adds", type=int, default=20, help="compare: timed adds of each kind")
    parser.add_argument("--namespaces", type=int, default=512, help="compare: how many to start with; half are listed")
    parser.add_argument("--restarts", type=int, default=1, help="compare: timed starts")
    parser.add_argument("--subsystems", type=int, default=128, help="scale: at least 4; each gets 32 namespaces")
    parser.add_argument("--connections", type=int, default=1000, help="scale: hosts, while `status` is timed")
    parser.add_argument("--volumes", type=int, default=1024, help="subsystems: each has one of its own")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 6), help="latency: each adds 100")
    parser.add_argument("--period", type=float, default=0, help="latency: seconds from one add to the next")
    options = parser.parse_args()
    with contextlib.closing(Lab()) as lab:
        for name in options.parts or parts:
            new_cluster(lab)
            parts[name](lab, options)


if __name__ == "__main__":
    main()
