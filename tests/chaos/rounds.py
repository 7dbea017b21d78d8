"""Applies faults one at a time, and checks all data and all paths after each."""

import collections
import contextlib
import random
import time

import grpc
from support.lab import MIB
from support.waiting import wait_for

from .checker import BLOCK, REGION_BLOCKS, Region, Writer
from .faults import FAULTS, OSDS, ceph_recovered

SHAPE = {"gateways": 3, "osds": OSDS, "store": "bluestore"}
WRITERS_PER_IMAGE = 2
IMAGE_BYTES = 32 * MIB
HOLDS_S = (0.1, 0.5, 1, 2, 3, 4, 6)  # Before, during and after a takeover.
TICKET_LIFE_S = 60


class Chaos:
    def __init__(self, lab, seed, pace_s=0.01):
        self.lab, self.seed = lab, seed
        self.io_counts = collections.Counter()  # By data path.
        self._last_counts = {}
        for option in ("auth_mon_ticket_ttl", "auth_service_ticket_ttl"):
            lab.ceph("config", "set", "global", option, TICKET_LIFE_S)
        self.exports = self._export_images()
        self.host = lab.multipath(self.exports[0])
        self.writers = [
            Writer(self.host, Region(export.nsid, index), f"{seed} {export.nsid} {index}", pace_s)
            for export in self.exports
            for index in range(WRITERS_PER_IMAGE)
        ]
        for writer in self.writers:
            lab.cleanups.callback(writer.ending.set)
            writer.start()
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

    def _wait(self, condition, what):
        def checked():
            for writer in self.writers:
                if writer.error:
                    raise writer.error
            return condition()

        wait_for(checked, what, timeout_s=120, ignore=grpc.RpcError, interval_s=0.2)

    def _paths_are_back(self):
        if not all(path.states and path.controller.connected for path in self.host.paths):
            return False
        # A gateway that serves nothing has not taken its share back.
        return all(len(self.host.optimized(export.nsid)) == 1 for export in self.exports) and all(
            any(path.serves(export.nsid) for export in self.exports) for path in self.host.paths
        )

    def _settle(self):
        self._wait(lambda: ceph_recovered(self.lab), "Ceph to recover")
        self._wait(self._paths_are_back, "every path to return, with one optimized for each namespace")
        goals = [(writer, writer.generation + 10) for writer in self.writers]
        self._wait(lambda: all(writer.generation >= goal for writer, goal in goals), "every writer to advance")

    def _verify_paths(self, region):
        region.check(region.first, REGION_BLOCKS, self.host.read(region.nsid, region.first, REGION_BLOCKS), "the host")
        for path in self.host.paths:
            controller = path.controller
            with contextlib.suppress(ConnectionError):
                completion = controller.execute(controller.read_command(region.nsid, region.first, REGION_BLOCKS))
                if not completion.path_error:
                    region.check(region.first, REGION_BLOCKS, completion.check().data, path.address)

    def verify(self):
        for export in self.exports:
            writers = [writer for writer in self.writers if writer.region.nsid == export.nsid]
            with contextlib.ExitStack() as stack:
                for writer in writers:
                    stack.enter_context(writer.at_rest)
                    if writer.error:
                        raise writer.error
                image = stack.enter_context(self.lab.image(export.image, read_only=True))
                for region in (writer.region for writer in writers):
                    self._verify_paths(region)
                    data = image.read(region.first * BLOCK, REGION_BLOCKS * BLOCK)
                    region.check(region.first, REGION_BLOCKS, data, "librbd")

    def _count_io(self):
        """A restart loses a target's counters, so this is a sample: what they gained between two rounds."""
        for gateway in self.lab.gateways:
            with contextlib.suppress(grpc.RpcError):
                for each in gateway.raw.list_data_paths().namespaces:
                    for path, count in (("direct", each.direct_ios), ("librbd", each.librbd_ios)):
                        key = gateway.target_pid, each.nsid, path
                        self.io_counts[path] += max(0, count - self._last_counts.get(key, 0))
                        self._last_counts[key] = count

    def play(self, number, fault):
        """Plays one round. The seed, its number and the fault's name decide what it does."""
        choices = random.Random(f"{self.seed} {number}")
        hold_s = choices.choice(HOLDS_S)
        for writer in self.writers:
            writer.longest_write_s = 0
        started = time.monotonic()
        for description in FAULTS[fault](self.lab, choices):
            print(f"round {number}: {description} for {hold_s} s", end="", flush=True)
            time.sleep(hold_s)
        self._settle()
        self.verify()
        self._count_io()
        longest_s = max(writer.longest_write_s for writer in self.writers)
        print(f"; longest write {longest_s:.1f} s, verified after {time.monotonic() - started:.0f} s", flush=True)

    @property
    def direct_share(self):
        return self.io_counts["direct"] / max(1, self.io_counts.total())


def schedule(seed, faults):
    """Yields faults without end, each once before any repeats."""
    shuffler = random.Random(seed)
    while True:
        yield from shuffler.sample(faults, len(faults))
