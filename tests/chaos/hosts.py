"""A multipath host that tells the checker of each attempt that it makes."""

import collections
import concurrent.futures
import struct
import threading

from support.nvme import Command, Completion, Io, Multipath, NvmeError, Status
from support.nvme.wire import Reservations
from support.waiting import wait_for

from .checker import BLOCK, Region
from .history import ZEROS, Fate

QUEUES = (1, 2)  # They go to the reactors in turn.
KEEP_ALIVE_S = 10  # A gateway that missed a host's death soon forgets it.
FLUSH_WAIT_S = 1
FATES = {
    Status.SUCCESS: Fate.DONE,
    Status.COMPARE_FAILURE: Fate.MISCOMPARED,
    Status.RESERVATION_CONFLICT: Fate.REFUSED,
}
WRITE_EXCLUSIVE = 1
ACQUIRE, PREEMPT, PREEMPT_AND_ABORT = 0, 1, 2


def fate_of(completion: Completion | None) -> Fate:
    return FATES.get(completion.status, Fate.FAILED) if completion else Fate.UNANSWERED


def ends_with(status: Status, action) -> bool:
    """False if the action succeeds. Any other error is raised."""
    try:
        action()
    except NvmeError as error:
        if error.status != status:
            raise
        return True
    return False


def read_command(region: Region, blocks: range) -> Command:
    return Command(Io.READ, region.nsid, (blocks.start, 0, len(blocks) - 1), read_length=len(blocks) * BLOCK)


def data_command(region: Region, blocks: range, generation: int, opcode=Io.WRITE, fuse=0) -> Command:
    return Command(opcode, region.nsid, (blocks.start, 0, len(blocks) - 1), region.data(blocks, generation), fuse=fuse)


class Totals(collections.Counter):
    """Counts from many threads."""

    _lock = threading.Lock()

    def add(self, name: str, count: int = 1) -> None:
        with self._lock:
            self[name] += count


class Host(Multipath):
    """Each attempt at a write has a generation of its own, so the checker can tell which of them landed."""

    def __init__(self, name: str, export, totals: Totals):
        self.name, self.totals = name, totals
        options = {"host_nqn": f"nqn.2016-06.io.spdk:{name}", "io_queues": len(QUEUES), "keep_alive_s": KEEP_ALIVE_S}
        super().__init__([gateway.addr for gateway in export.gateways], export.nqn, **options)

    def read_generations(self, region: Region, blocks: range, queue: int = 1) -> list[int]:
        attempt = found = None

        def build(controller):
            nonlocal attempt
            attempt = region.begin(self.name, controller.address, blocks)
            return read_command(region, blocks)

        def attempted(completion):
            nonlocal found
            found = region.end_read(attempt, completion.data if fate_of(completion) is Fate.DONE else None)

        self.execute(region.nsid, build, queue, attempted)
        return found

    def _change(self, region: Region, blocks: range, queue: int, command, expects=None, zeros=False) -> None:
        attempt = None

        def build(controller):
            nonlocal attempt
            generation = ZEROS if zeros else region.new_generation()
            attempt = region.begin(self.name, controller.address, blocks, expects, generation)
            return command(generation)

        def attempted(completion):
            region.end(attempt, fate_of(completion))
            self.totals.add("writes of unknown fate, from live hosts", completion is None)

        self.execute(region.nsid, build, queue, attempted)
        self.totals.add("writes")

    def write_stamps(self, region: Region, blocks: range, queue: int = 1) -> None:
        self._change(region, blocks, queue, lambda generation: data_command(region, blocks, generation))

    def zero(self, region: Region, blocks: range, queue: int, deallocate: bool) -> None:
        if deallocate:
            ranges = struct.pack("<4xIQ", len(blocks), blocks.start)
            command = Command(Io.DATASET_MANAGEMENT, region.nsid, (0, 4), ranges)
        else:
            command = Command(Io.WRITE_ZEROES, region.nsid, (blocks.start, 0, len(blocks) - 1))
        self._change(region, blocks, queue, lambda _: command, zeros=True)
        self.totals.add("deallocations" if deallocate else "Write Zeroes")

    def compare_and_write(self, region: Region, block: int, expects: int, queue: int) -> None:
        blocks = range(block, block + 1)

        def pair(generation):
            compare = data_command(region, blocks, expects, Io.COMPARE, fuse=1)
            return compare, data_command(region, blocks, generation, fuse=2)

        lost = ends_with(Status.COMPARE_FAILURE, lambda: self._change(region, blocks, queue, pair, expects))
        self.totals.add("compare-and-writes that lost" if lost else "compare-and-writes that won")

    def die_writing(self, region: Region, queues: dict[int, int]) -> None:
        """Sends a write to each block, on its queue, and closes every connection without waiting for the answers."""
        path, *_ = wait_for(lambda: self.optimized(region.nsid), f"a path for {self.name}", self.give_up_s)
        controller, writes = path.controller, []
        for block, queue in queues.items():
            blocks, generation = range(block, block + 1), region.new_generation()
            attempt = region.begin(self.name, path.address, blocks, writes=generation)
            writes.append((attempt, queue, controller.submit(data_command(region, blocks, generation), queue)))
        # A Flush waits for nothing, so its answer shows that the target has the commands before it, and their data.
        assert controller.queues[1].in_capsule_limit >= BLOCK
        flushes = {controller.submit(Command(Io.FLUSH, region.nsid), queue): queue for queue in QUEUES}
        answered = concurrent.futures.wait(flushes, FLUSH_WAIT_S).done
        flushed = {flushes[each] for each in answered if not each.exception() and not each.result().status}
        self.close(wait=False)
        self.totals.add("deaths of hosts")
        for attempt, queue, future in writes:
            completion = None if future.exception() else future.result()
            # After a reconnection, the target may hold a write back, short of admission, until the host shows life.
            received = queue in flushed and path.connections == 1
            region.end(attempt, fate_of(completion), received)
            if not completion:
                self.totals.add(f"writes of unknown fate, from dead hosts, {'' if received else 'un'}confirmed")
            elif not completion.path_error and completion.status != Status.ABORTED_QUEUE_DELETED:
                completion.check()
                self.totals.add("writes")

    def register(self, nsid: int, key: int) -> None:
        self.execute(nsid, lambda _: Command(Io.RESERVATION_REGISTER, nsid, (0,), struct.pack("<QQ", 0, key)))

    def acquire(self, nsid: int, key: int, action: int, preempted: int = 0) -> None:
        """The caller reads the result from a report: a Preempt that is retried after it took effect is refused."""
        keys = struct.pack("<QQ", key, preempted)
        command = Command(Io.RESERVATION_ACQUIRE, nsid, (action | WRITE_EXCLUSIVE << 8,), keys)
        ends_with(Status.RESERVATION_CONFLICT, lambda: self.execute(nsid, lambda _: command))

    def reservations(self, nsid: int) -> Reservations:
        report = Command(Io.RESERVATION_REPORT, nsid, (1023, 1), read_length=4096)
        return Reservations.decode(self.execute(nsid, lambda _: report).data)
