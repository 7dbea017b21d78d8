"""Applies faults one at a time. After each, it checks all data, all paths, the fences and the bystanders' waits."""

import collections
import contextlib
import itertools
import math
import random
import time
from dataclasses import dataclass

import grpc
import rbd
from support.coded import CODED_POOLS, OPTIMIZED_POOL
from support.direct import assert_object_map_is_right
from support.lab import MIB
from support.spdk import SpdkError
from support.waiting import wait_for

from .checker import BLOCK, OBJECT_BLOCKS, Region
from .clones import CloneUser, make_golden
from .cluster import OSDS, SECURE_OSD, Cluster
from .faults import FAULTS
from .fences import FenceCheck
from .honesty import HealthCheck
from .hosts import Host, Totals, read_command
from .limits import Harm, Verdicts, Wait
from .tenants import KEY_CONFIG, Tenants
from .troubles import TROUBLES
from .workloads import Owner, ReservingSuccession, Sharer, Succession

SHAPE = {"gateways": 3, "osds": OSDS + 1, "store": "bluestore", "config": KEY_CONFIG}
WORKLOADS = ("owners", "sharers", "deaths", "reservations")
# The checked images. Those that are named after an erasure-coded pool have their data in it.
IMAGES = ("unlocked", "clone", "plain", *CODED_POOLS, "reserved")
SHARED_IMAGES = ("clone", "plain", OPTIMIZED_POOL)
OWNERS_PER_IMAGE = 2
SHARERS = 3
IMAGE_BYTES = 32 * MIB
HOLDS_S = (0.1, 0.5, 1, 1, 2, 3, 5)  # Before, during and after a takeover.
LONG_HOLD_S = 2
NOTABLE_S = 3
FAILBACK_S = 1


@dataclass
class Round:
    """The one being played. Its fault adds to this."""

    harm: Harm
    hold_s: float
    # The fault is then held until every bystander that has a limit is served, or has missed it.
    outlasts_waits: bool


class Chaos:
    def __init__(self, lab, seed, workloads=WORKLOADS, verdicts=None, add_gateway=None):
        """`add_gateway` starts one more gateway like those that are running."""
        self.lab, self.seed, self.verdicts = lab, seed, verdicts or Verdicts()
        self._add_gateway = add_gateway or (lambda: lab.add_gateway(KEY_CONFIG))
        self.newcomer = None
        self.totals = Totals()
        self.io_counts = collections.defaultdict(collections.Counter)  # By volume, and by data path.
        self._last_counts = {}
        self._delays = []  # What made this round long.
        self.cluster = Cluster(lab)
        self.exports = self._export_images()
        self.tenants = Tenants(lab)
        self.host = self._lasting_host("owner")
        self.workloads = list(self._make_workloads(workloads))
        self.regions = list(dict.fromkeys(each.region for each in self.workloads))
        # What the faults on one flow or one namespace aim at.
        self.contested = [each for each in self.regions if self._is_shared(each)] or self.regions
        steady = [*self.workloads, *self.tenants.bystanders]
        hosts = {each.host for each in steady if not isinstance(each, Succession)}
        golden = make_golden(lab, seed)
        self.clone_users = {gateway: CloneUser(self, golden, gateway) for gateway in lab.gateways}
        self._threads = [*steady, *self.clone_users.values(), HealthCheck(lab.gateways, hosts, self.totals)]
        for thread in self._threads:
            lab.cleanups.callback(thread.ending.set)
            thread.start()
        self._settle()
        self.fences = FenceCheck(self.cluster)
        for bystander in self.tenants.bystanders:
            bystander.begin_round()

    def _export_images(self):
        lab, size = self.lab, f"--size={IMAGE_BYTES // MIB}M"
        lab.rbd("create", size, "--image-feature=layering", "unlocked")
        lab.rbd("create", size, "parent")
        lab.rbd("snap", "create", "parent@base")
        lab.rbd("clone", "--rbd-default-clone-format=2", "parent@base", "clone")
        for name in IMAGES[2:]:
            rbd.RBD().create(lab.ioctx, name, IMAGE_BYTES, data_pool=name if name in CODED_POOLS else None)
        nqn = lab.subsystem()
        return [lab.export(image=image, nqn=nqn, block_size=BLOCK) for image in IMAGES]

    def _new_host(self, name):
        return Host(name, self.exports[0], self.totals)

    def _lasting_host(self, name):
        return self.lab.cleanups.enter_context(self._new_host(name))

    def _make_workloads(self, names):
        *unreserved, reserved = (export.nsid for export in self.exports)
        shared = [Region(each.nsid, OWNERS_PER_IMAGE, 8) for each in self.exports if each.image in SHARED_IMAGES]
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

    def harm(self, gateway, action):
        """Records what a fault does to a gateway. See limits.py for the actions that count."""
        self.round.harm.add(gateway.addr, action)
        if self.round.harm.may_be_fenced(gateway.addr):
            self.fences.excuse(gateway.addr)

    def act(self, gateway, action):
        self.harm(gateway, action)
        gateway.act(action)

    def hold_at_least(self, seconds):
        self.round.hold_s = max(self.round.hold_s, seconds)

    def start_newcomer(self):
        """A fourth gateway, which is none of the hosts' paths and no fault's victim."""
        self.newcomer = self._add_gateway()
        self.lab.gateways.remove(self.newcomer)
        return self.newcomer

    def export_of(self, region):
        return next(export for export in self.exports if export.nsid == region.nsid)

    def owner(self, region):
        path, *_ = self.wait(lambda: self.host.optimized(region.nsid), f"a path to namespace {region.nsid}")
        return self.lab.gateways[self.host.paths.index(path)]

    def data_pool(self, region):
        image = self.export_of(region).image
        return image if image in CODED_POOLS else self.lab.pool

    def objects(self, region):
        with self.lab.image(self.export_of(region).image, read_only=True) as image:
            return [f"{image.block_name_prefix()}.{region.blocks[end] // OBJECT_BLOCKS:016x}" for end in (0, -1)]

    def primary(self, region, choices):
        """Of one of the region's objects."""
        name = choices.choice(self.objects(region))

        def found():
            return [osd] if (osd := self.cluster.primary(self.data_pool(region), name)) >= 0 else []

        return self.wait(found, f"a primary for {name}")[0]

    def _check(self):
        """Returns the time up to which every region is checked."""
        checked_until = min(region.check() for region in self.regions)
        for thread in self._threads:
            if thread.error:
                raise thread.error
        return checked_until

    def wait(self, condition, what, ignore=grpc.RpcError):
        def checked():
            self._check()
            return condition()

        started = time.monotonic()
        result = wait_for(checked, what, timeout_s=120, ignore=ignore, interval_s=0.1)
        if (took_s := time.monotonic() - started) > NOTABLE_S:
            self._delays.append(f"{took_s:.0f} s for {what}")
        return result

    def _is_connected(self):
        return all(path.states and path.controller.connected for path in self.host.paths)

    def _paths_are_back(self):
        if not self._is_connected():
            return False
        # A gateway that serves nothing has not taken its share back.
        return all(len(self.host.optimized(export.nsid)) == 1 for export in self.exports) and all(
            any(path.serves(export.nsid) for export in self.exports) for path in self.host.paths
        )

    def wait_for_paths(self):
        """A failback waits for an instant at which no host is coming or going. If it finds none, the deaths pause."""
        self.wait(self._is_connected, "every path to return")
        deadline = time.monotonic() + FAILBACK_S
        self.wait(lambda: self._paths_are_back() or time.monotonic() > deadline, "a failback")
        if self._paths_are_back():
            return
        successions = [each for each in self.workloads if isinstance(each, Succession)]
        self.totals.add("failbacks for which the deaths of hosts paused", bool(successions))
        for succession in successions:
            succession.paused = True
        self.wait(self._paths_are_back, "every gateway to take its share, with one optimized path for each namespace")
        for succession in successions:
            succession.paused = False

    def _settle(self):
        self.wait(self.cluster.has_recovered, "Ceph to recover")
        self.cluster.track_ops()
        self.wait_for_paths()
        self.wait(self.tenants.hogs_have_gone, "the hogs' writes to end", ignore=(OSError, SpdkError))
        for bystander in self.tenants.bystanders:
            self.wait(bystander.is_in_place, f"the paths of {bystander.name} to return")
        for thread, goal in [(each, each.steps + each.steps_to_settle) for each in self._threads]:
            self.wait(lambda thread=thread, goal=goal: thread.steps >= goal, f"{thread.name} to advance")

    def _wait_for_heartbeats(self):
        """A silenced gateway can be fenced until its next beat, which must not count against the next round."""
        earlier = self.fences.beats().items()
        self.wait(lambda: earlier.isdisjoint(self.fences.beats().items()), "the gateways' heartbeats")

    def _outlast_waits(self):
        """Otherwise the end of a short fault would hide a wait without end."""

        def is_over(bystander, goal):
            limit_s = self.verdicts.limit_s(self.round.harm.wait_of(bystander.served_by))
            return bystander.steps >= goal or limit_s == math.inf or bystander.longest_wait_s > limit_s

        goals = {bystander: bystander.steps + 2 for bystander in self.tenants.bystanders}
        self.wait(lambda: all(itertools.starmap(is_over, goals.items())), "the bystanders")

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
        self.wait(lambda: self._check() > now, "the commands in flight")

    def _count_io(self):
        """A restart loses a target's counters, so this is a sample: what they gained between two rounds."""
        volumes = [(export.image, export) for export in self.exports]
        volumes += [(user.name, user.export) for user in self.clone_users.values()]
        for gateway in self.lab.gateways:
            pid = gateway.target_pid
            with contextlib.suppress(grpc.RpcError):
                listed = gateway.raw.list_data_paths().namespaces
                for (name, export), each in itertools.product(volumes, listed):
                    if (each.subsystem_nqn, each.nsid) != (export.nqn, export.nsid):
                        continue
                    for path, count in (("direct", each.direct_ios), ("librbd", each.librbd_ios)):
                        key = pid, export.uuid, path
                        self.io_counts[name][path] += max(0, count - self._last_counts.get(key, 0))
                        self._last_counts[key] = count

    def _judge(self, played):
        harm = self.round.harm
        waits = [(each.name, harm.wait_of(each.served_by), each.longest_wait_s) for each in self.tenants.bystanders]
        for bystander in self.tenants.bystanders:
            bystander.begin_round()
        fences = self.fences.needless()
        self.totals.add("healthy gateways fenced", len(fences))
        longest = {wait: max(seconds for _, each, seconds in waits if each is wait) for _, wait, _ in waits}
        figures = [f"{longest[wait]:.1f} s ({wait.name.lower()})" for wait in Wait if wait in longest]
        print(f"; bystanders waited {', '.join(figures)}", *fences, sep="; ", flush=True)
        self.verdicts.judge(played, waits, fences)

    def play(self, number, fault):
        """Plays one round. The seed, its number and the fault's name decide what it does."""
        choices = random.Random(f"{self.seed} {number}")
        hold_s = choices.choice(HOLDS_S)
        self.round = Round(Harm({gateway.addr for gateway in self.lab.gateways}), hold_s, hold_s >= LONG_HOLD_S)
        for workload in self.workloads:
            workload.longest_step_s = 0
        started, self._delays = time.monotonic(), []
        with contextlib.closing(FAULTS[fault](self, choices)) as steps:
            for description in steps:
                print(f"round {number}: {description}, for {self.round.hold_s} s", end="", flush=True)
                time.sleep(self.round.hold_s)
                if self.round.outlasts_waits:
                    self._outlast_waits()
        self._settle()
        if fault in TROUBLES:
            self.tenants.discard_hogs_data()
        self.verify()
        self._wait_for_heartbeats()
        # Closing discards what is unsent, and every gateway has since had a whole round to read the rest.
        for region in self.regions:
            region.nothing_is_on_its_way(given_up_before=started)
        self._count_io()
        for user in self.clone_users.values():
            user.tend()
        self.totals.add("rounds")
        longest_s = max(workload.longest_step_s for workload in self.workloads)
        print(f"; longest wait {longest_s:.1f} s, verified after {time.monotonic() - started:.0f} s", end="")
        if self._delays:
            print(f" ({', '.join(self._delays)})", end="")
        self._judge(f"round {number} ({fault})")

    def finish(self):
        """Ends the I/O, which leaves the images' locks free for Ceph's tools."""
        for thread in self._threads:
            thread.ending.set()
        for thread in self._threads:
            thread.join()
        self._check()
        for user in self.clone_users.values():
            user.retire()
        for image in IMAGES[1:]:
            assert_object_map_is_right(self.lab, image)

    @property
    def direct_shares(self):
        return {name: each["direct"] / each.total() for name, each in self.io_counts.items() if each.total()}

    def assert_io_was_direct(self):
        # The one has no direct writes, and the other's few writes seldom earn a grant.
        shares = {name: share for name, share in self.direct_shares.items() if name not in ("unlocked", "reserved")}
        assert min(shares.values(), default=1) > 0.5, f"most I/O should have taken the direct path: {shares}"
        modes = self.cluster.direct_modes(SECURE_OSD)
        assert modes == {"secure"}, f"the direct connections to osd.{SECURE_OSD} should be secure: {modes}"


def schedule(seed, faults):
    """Yields faults without end, going through the whole list before it starts again."""
    shuffler = random.Random(seed)
    while True:
        yield from shuffler.sample(faults, len(faults))
