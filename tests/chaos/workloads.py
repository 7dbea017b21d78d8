"""What the hosts do while the faults go on."""

import itertools
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from support.nvme import Status

from .checker import Region
from .hosts import ACQUIRE, PREEMPT, PREEMPT_AND_ABORT, QUEUES, Host, ends_with

MAX_EXTENT = 16
SLOW_S = 0.25


class Repeater(threading.Thread):
    """Repeats a step until it is told to end, or fails."""

    pace_s = 0.03
    steps_to_settle = 5
    paused = False

    def __init__(self, name: str):
        super().__init__(name=name, daemon=True)
        self.steps = 0
        self.longest_step_s = 0.0
        self.error: Exception | None = None
        self.ending = threading.Event()

    def run(self) -> None:
        try:
            while not self.ending.wait(self.pace_s):
                if self.paused:
                    continue
                started = time.monotonic()
                self.step()
                self.steps += 1
                self.longest_step_s = max(self.longest_step_s, time.monotonic() - started)
        except Exception as error:  # The main thread raises it.
            self.error = error

    def step(self) -> None:
        raise NotImplementedError


class Workload(Repeater):
    """Every step reads its blocks too, so that a wrong one is seldom overwritten unseen."""

    def __init__(self, host: Host, region: Region, seed: int):
        super().__init__(f"{host.name} on namespace {region.nsid}")
        self.host, self.region = host, region
        self.random = random.Random(f"{seed} {host.name} {region.nsid} {region.blocks}")

    def extent(self, length: int) -> range:
        first = self.random.choice(self.region.blocks[: len(self.region.blocks) - length + 1])
        return range(first, first + length)


class Owner(Workload):
    """Has its region to itself."""

    def step(self) -> None:
        blocks = self.extent(self.random.choice([1, 1, 2, 4, self.random.randint(1, MAX_EXTENT)]))
        self.host.read_generations(self.region, blocks)
        started = time.monotonic()
        if self.random.random() < 0.005:
            self.host.zero(self.region, blocks, 1, deallocate=False)
        else:
            self.host.write_stamps(self.region, blocks)
        if time.monotonic() - started > SLOW_S:
            # A copy of that write may still be held in a gateway: give it something newer to destroy.
            self.host.write_stamps(self.region, blocks)


class Sharer(Workload):
    """Competes with other hosts for a few blocks."""

    def step(self) -> None:
        blocks, queue = self.extent(self.random.choice([1, 1, 1, 2, 3])), self.random.choice(QUEUES)
        found = self.host.read_generations(self.region, blocks, queue)
        choice = self.random.random()
        if choice < 0.01:
            self.host.zero(self.region, blocks, queue, deallocate=choice < 0.005)
        elif choice < 0.35:
            self.host.compare_and_write(self.region, blocks.start, found[0], queue)
        else:
            self.host.write_stamps(self.region, blocks, queue)
            self.host.totals.add("plain writes to shared blocks")


class Succession(Workload):
    """A line of hosts. Each dies with writes in flight, and the next writes the same blocks at once."""

    pace_s = 0.4
    steps_to_settle = 1

    def __init__(self, new_host: Callable[[str], Host], region: Region, seed: int):
        self._hosts = (new_host(f"heir{region.nsid}.{number}") for number in itertools.count(1))
        super().__init__(next(self._hosts), region, seed)
        self.heir = next(self._hosts)

    def run(self) -> None:
        super().run()
        self.host.close()
        self.heir.close()

    def step(self) -> None:
        blocks = self.random.sample(self.region.blocks, 4)
        self.host.die_writing(self.region, {block: self.random.choice(QUEUES) for block in blocks})
        self.host, self.heir = self.heir, next(self._hosts)
        self.take_over()
        # Side by side, so that a write on a stalled flow does not hold the others back.
        with ThreadPoolExecutor(len(blocks)) as pool:
            extents = [range(block, block + 1) for block in blocks]
            queues = self.random.choices(QUEUES, k=len(blocks))
            list(pool.map(self.host.write_stamps, itertools.repeat(self.region), extents, queues))
        self.host.read_generations(self.region, self.region.blocks)

    def take_over(self) -> None:
        pass


class ReservingSuccession(Succession):
    """Each host holds a reservation when it dies, and the next must preempt it."""

    key = 0  # The holder's.

    def take_over(self) -> None:
        host, nsid, dead_key = self.host, self.region.nsid, self.key
        self.key += 1
        host.register(nsid, self.key)
        if dead_key:
            self._assert_reserved(dead_key, [dead_key, self.key])
            refused = ends_with(Status.RESERVATION_CONFLICT, lambda: host.write_stamps(self.region, self.extent(1)))
            assert refused, f"{host.name} wrote to namespace {nsid} under another host's reservation"
            host.totals.add("writes that a reservation refused")
        action = self.random.choice([PREEMPT, PREEMPT_AND_ABORT]) if dead_key else ACQUIRE
        host.acquire(nsid, self.key, action, dead_key)
        self._assert_reserved(self.key, [self.key])
        host.totals.add("Preempts", action == PREEMPT)
        host.totals.add("Preempts with Abort", action == PREEMPT_AND_ABORT)

    def _assert_reserved(self, holder: int, registered: list[int]) -> None:
        report = self.host.reservations(self.region.nsid)
        found = [report.keys[each] for each in report.holders], sorted(report.keys.values())
        assert found == ([holder], registered), f"key {holder} of {registered} should hold the reservation: {report}"
