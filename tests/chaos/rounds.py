"""Applies faults one at a time, and checks all data and all paths after each."""

import collections
import contextlib
import json
import random
import time

import grpc
from support.lab import MIB
from support.waiting import wait_for

from .checker import BLOCK, OBJECT_BLOCKS, Region
from .faults import FAULTS, GATEWAY_FAULTS, OSDS, ceph_recovered
from .hosts import Host, Totals, read_command
from .workloads import Owner, ReservingSuccession, Sharer, Succession

SHAPE = {"gateways": 3, "osds": OSDS, "store": "bluestore"}
WORKLOADS = ("owners", "sharers", "deaths", "reservations")
OWNERS_PER_IMAGE = 2
SHARERS = 3
IMAGE_BYTES = 32 * MIB
HOLDS_S = (0.1, 0.5, 1, 1, 2, 3, 5)  # Before, during and after a takeover.
TICKET_LIFE_S = 60


class Chaos:
    def __init__(self, lab, seed, workloads=WORKLOADS):
        self.lab, self.seed = lab, seed
        self.totals = Totals()
        self.io_counts = collections.Counter()  # By data path.
        self._last_counts = {}
        for option in ("auth_mon_ticket_ttl", "auth_service_ticket_ttl"):
            lab.ceph("config", "set", "global", option, TICKET_LIFE_S)
        lab.ceph("config", "set", "global", "mgr_stats_period", 1)  # Each round waits for the PGs' states.
        self.exports = self._export_images()
        self.host = self._lasting_host("owner")
        self.workloads = list(self._make_workloads(workloads))
        self.regions = list(dict.fromkeys(each.region for each in self.workloads))
        # What the faults on one flow or one namespace aim at.
        self.contested = [each for each in self.regions if self._is_shared(each)] or self.regions
        for workload in self.workloads:
            lab.cleanups.callback(workload.ending.set)
            workload.start()
        self._settle()

    def _export_images(self):
        lab, size = self.lab, f"--size={IMAGE_BYTES // MIB}M"
        lab.rbd("create", size, "--image-feature=layering", "unlocked")
        lab.rbd("create", size, "parent")
        lab.rbd("snap", "create", "parent@base")
        lab.rbd("clone", "--rbd-default-clone-format=2", "parent@base", "clone")
        nqn = lab.subsystem()
        images = ["unlocked", "clone", None, None, None, None]
        return [lab.export(IMAGE_BYTES, image=image, nqn=nqn, block_size=BLOCK) for image in images]

    def _new_host(self, name):
        return Host(name, self.exports[0], self.totals)

    def _lasting_host(self, name):
        return self.lab.cleanups.enter_context(self._new_host(name))

    def _make_workloads(self, names):
        *unreserved, reserved = (export.nsid for export in self.exports)
        shared = [Region(nsid, OWNERS_PER_IMAGE, 8) for nsid in unreserved[1:3]]  # The clone, and a plain image.
        if "owners" in names:
            for nsid in unreserved:
                yield from (Owner(self.host, Region(nsid, index, 64), self.seed) for index in range(OWNERS_PER_IMAGE))
        if "sharers" in names:
            for number in range(SHARERS):
                host = self._lasting_host(f"sharer{number}")
                yield from (Sharer(host, region, self.seed) for region in shared)
        if "deaths" in names:
            yield Succession(self._new_host, shared[1], self.seed)
        if "reservations" in names:
            yield ReservingSuccession(self._new_host, Region(reserved, 0, 16), self.seed)

    def _is_shared(self, region):
        return any(each.region is region and not isinstance(each, Owner) for each in self.workloads)

    def command(self, prefix, manager=False, **arguments):
        """Asks the monitor or the manager, without the time that `ceph` takes to start."""
        ask = self.lab.rados.mgr_command if manager else self.lab.rados.mon_command
        request = json.dumps({"prefix": prefix, "format": "json"} | arguments)
        status, output, message = ask(request, b"")
        assert status == 0, f"{prefix}: {message}"
        return json.loads(output) if output else None

    def export_of(self, region):
        return next(export for export in self.exports if export.nsid == region.nsid)

    def owner(self, region):
        path, *_ = self._wait(lambda: self.host.optimized(region.nsid), f"a path to namespace {region.nsid}")
        return self.lab.gateways[self.host.paths.index(path)]

    def objects(self, region):
        with self.lab.image(self.export_of(region).image, read_only=True) as image:
            return [f"{image.block_name_prefix()}.{region.blocks[end] // OBJECT_BLOCKS:016x}" for end in (0, -1)]

    def primary(self, region, choices):
        """Of one of the region's objects."""
        name = choices.choice(self.objects(region))
        return self._wait(
            lambda: [osd for osd in self.command("osd map", pool=self.lab.pool, object=name)["acting"] if osd >= 0],
            f"a primary for {name}",
        )[0]

    def _check(self):
        """Returns the time up to which every region is checked."""
        checked_until = min(region.check() for region in self.regions)
        for workload in self.workloads:
            if workload.error:
                raise workload.error
        return checked_until

    def _wait(self, condition, what):
        def checked():
            self._check()
            return condition()

        return wait_for(checked, what, timeout_s=120, ignore=grpc.RpcError, interval_s=0.1)

    def _paths_are_back(self):
        if not all(path.states and path.controller.connected for path in self.host.paths):
            return False
        # A gateway that serves nothing has not taken its share back.
        return all(len(self.host.optimized(export.nsid)) == 1 for export in self.exports) and all(
            any(path.serves(export.nsid) for export in self.exports) for path in self.host.paths
        )

    def wait_for_paths(self):
        self._wait(self._paths_are_back, "every path to return, with one optimized for each namespace")

    def _settle(self):
        self._wait(lambda: ceph_recovered(self), "Ceph to recover")
        self.wait_for_paths()
        for workload, goal in [(each, each.steps + each.steps_to_settle) for each in self.workloads]:
            what = f"{workload.host.name} to advance on namespace {workload.region.nsid}"
            self._wait(lambda workload=workload, goal=goal: workload.steps >= goal, what)

    def _read_through_every_path(self, region):
        self.host.read_generations(region, region.blocks)
        for path in self.host.paths:
            attempt, data = region.begin("the checker", path.address, region.blocks), None
            with contextlib.suppress(ConnectionError):
                completion = path.controller.execute(read_command(region, region.blocks))
                data = None if completion.path_error else completion.check().data
            region.end_read(attempt, data)

    def verify(self):
        for export in self.exports:
            with self.lab.image(export.image, read_only=True) as image:
                for region in (each for each in self.regions if each.nsid == export.nsid):
                    self._read_through_every_path(region)
                    attempt = region.begin("the checker", "librbd", region.blocks)
                    region.end_read(attempt, image.read(region.blocks.start * BLOCK, len(region.blocks) * BLOCK))
        now = time.monotonic()
        self._wait(lambda: self._check() > now, "the commands in flight")

    def _count_io(self):
        """A restart loses a target's counters, so this is a sample: what they gained between two rounds."""
        for gateway in self.lab.gateways:
            pid = gateway.target_pid
            with contextlib.suppress(grpc.RpcError):
                for each in gateway.raw.list_data_paths().namespaces:
                    for path, count in (("direct", each.direct_ios), ("librbd", each.librbd_ios)):
                        key = pid, each.nsid, path
                        self.io_counts[path] += max(0, count - self._last_counts.get(key, 0))
                        self._last_counts[key] = count

    def play(self, number, fault):
        """Plays one round. The seed, its number and the fault's name decide what it does."""
        choices = random.Random(f"{self.seed} {number}")
        hold_s = choices.choice(HOLDS_S)
        for workload in self.workloads:
            workload.longest_step_s = 0
        started, targets = time.monotonic(), {gateway: gateway.target_pid for gateway in self.lab.gateways}
        for description in FAULTS[fault](self, choices):
            print(f"round {number}: {description}, for {hold_s} s", end="", flush=True)
            time.sleep(hold_s)
        self._settle()
        self.verify()
        # Closing discards what is unsent, and every gateway has since had a whole round to read the rest.
        for region in self.regions:
            region.nothing_is_on_its_way(given_up_before=started)
        self._count_io()
        self.totals.add("rounds")
        # It crashed, or it was fenced, as can happen on a busy machine. Its log says which.
        for gateway in (
            each for each, pid in targets.items() if fault not in GATEWAY_FAULTS and each.target_pid != pid
        ):
            self.totals.add("targets that ended with no fault on a gateway")
            print(f"; the target of {gateway} ended", end="")
        longest_s = max(workload.longest_step_s for workload in self.workloads)
        print(f"; longest wait {longest_s:.1f} s, verified after {time.monotonic() - started:.0f} s", flush=True)

    @property
    def direct_share(self):
        return self.io_counts["direct"] / max(1, self.io_counts.total())


def schedule(seed, faults):
    """Yields faults without end, each once before any repeats."""
    shuffler = random.Random(seed)
    while True:
        yield from shuffler.sample(faults, len(faults))
