"""Writers that know what every one of their blocks must hold."""

import hashlib
import random
import struct
import threading
import time

from support.nvme import Command, Io, Multipath

BLOCK = 4096
OBJECT_BLOCKS = 1024
REGION_BLOCKS = 64
MAX_EXTENT = 16
STAMP = struct.Struct("<IQQ")  # Namespace, block, generation.
ZEROS = 0  # The generation of a block that was never written, or was zeroed.
SLOW_S = 0.25


class Corruption(AssertionError):
    pass


def stamped(nsid: int, block: int, generation: int) -> bytes:
    if generation == ZEROS:
        return bytes(BLOCK)
    stamp = STAMP.pack(nsid, block, generation)
    return stamp + hashlib.shake_128(stamp).digest(BLOCK - len(stamp))


def describe(data: bytes) -> str:
    if data == bytes(BLOCK):
        return "zeros"
    nsid, block, generation = STAMP.unpack_from(data)
    whole = "an intact" if data == stamped(nsid, block, generation) else "a damaged"
    return f"{whole} generation {generation} of namespace {nsid} block {block}"


class Region:
    """The acknowledged generation of each of some blocks, which straddle an object boundary."""

    def __init__(self, nsid: int, index: int):
        self.nsid = nsid
        self.first = (2 * index + 1) * OBJECT_BLOCKS - REGION_BLOCKS // 2
        self.generations = dict.fromkeys(range(self.first, self.first + REGION_BLOCKS), ZEROS)

    def check(self, first: int, count: int, data: bytes, source: str) -> None:
        assert len(data) == count * BLOCK
        for block in range(first, first + count):
            found = data[(block - first) * BLOCK :][:BLOCK]
            expected = stamped(self.nsid, block, self.generations[block])
            if found != expected:
                place = f"namespace {self.nsid} block {block} through {source}"
                raise Corruption(f"{place} holds {describe(found)}, not {describe(expected)}")


class Writer(threading.Thread):
    """Does one command at a time on a region of its own. The host retries until it is acknowledged."""

    def __init__(self, host: Multipath, region: Region, seed: str, pace_s: float):
        super().__init__(daemon=True)
        self.host, self.region, self.pace_s = host, region, pace_s
        self.random = random.Random(seed)
        self.generation = 0
        self.longest_write_s = 0.0
        self.error: Exception | None = None
        self.at_rest = threading.Lock()  # Held during a step.
        self.ending = threading.Event()

    def run(self) -> None:
        try:
            while not self.ending.wait(self.pace_s):
                with self.at_rest:
                    self._step()
        except Exception as error:  # The main thread raises it.
            self.error = error

    def _step(self) -> None:
        region = self.region
        count = self.random.choice([1, 1, 2, 4, self.random.randint(1, MAX_EXTENT)])
        first = region.first + self.random.randint(0, REGION_BLOCKS - count)
        # Reading first means that no wrong block is overwritten unseen.
        region.check(first, count, self.host.read(region.nsid, first, count), "the multipath host")
        if self._write(first, count, zeros=self.random.random() < 0.005) > SLOW_S:
            # A copy of that write may still be held in a gateway: give it something newer to destroy.
            self._write(first, count, zeros=False)

    def _write(self, first: int, count: int, zeros: bool) -> float:
        nsid, blocks = self.region.nsid, range(first, first + count)
        generation = ZEROS if zeros else self.generation + 1
        started = time.monotonic()
        if zeros:
            self.host.execute(nsid, lambda _: Command(Io.WRITE_ZEROES, nsid, (first, 0, count - 1)))
        else:
            self.host.write(nsid, first, b"".join(stamped(nsid, block, generation) for block in blocks))
        self.region.generations.update(dict.fromkeys(blocks, generation))
        self.generation += 1
        self.longest_write_s = max(self.longest_write_s, elapsed_s := time.monotonic() - started)
        return elapsed_s
