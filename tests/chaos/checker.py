"""Stamps blocks, and records what every host does to them."""

import collections
import hashlib
import itertools
import struct
import threading
import time
from dataclasses import dataclass, field

from .history import ZEROS, Access, Corruption, Fate, History

BLOCK = 4096
OBJECT_BLOCKS = 1024
STAMP = struct.Struct("<IQQ")  # Namespace, block, generation.


def stamped(nsid: int, block: int, generation: int) -> bytes:
    if generation == ZEROS:
        return bytes(BLOCK)
    stamp = STAMP.pack(nsid, block, generation)
    return stamp + hashlib.shake_128(stamp).digest(BLOCK - len(stamp))


def generation_of(data: bytes, nsid: int, block: int, source: str) -> int:
    stamp = STAMP.unpack_from(data)
    if data != stamped(nsid, block, stamp[2]):
        whole = "an intact" if data == stamped(*stamp) else "a damaged"
        found = "{} generation {} of namespace {} block {}".format(whole, stamp[2], *stamp[:2])
        raise Corruption(f"namespace {nsid} block {block}, read {source}, holds {found}")
    return stamp[2]


@dataclass(eq=False)
class Attempt:
    """A command, from just before it is sent."""

    accesses: dict[int, Access]  # By block.
    began_at: float = field(default_factory=time.monotonic)
    ended_at: float | None = None


class Region:
    """Some blocks that straddle an object boundary. Any thread records; one thread checks."""

    def __init__(self, nsid: int, index: int, length: int):
        first = (2 * index + 1) * OBJECT_BLOCKS - length // 2
        self.nsid, self.blocks = nsid, range(first, first + length)
        self._histories = {block: History(f"namespace {nsid} block {block}") for block in self.blocks}
        self._generations = itertools.count(ZEROS + 1)
        self._events = collections.deque()  # The order of appending is the order in time.
        self._unconfirmed: list[Attempt] = []
        self._lock = threading.Lock()

    def new_generation(self) -> int:
        with self._lock:
            return next(self._generations)

    def data(self, blocks: range, generation: int) -> bytes:
        return b"".join(stamped(self.nsid, block, generation) for block in blocks)

    def begin(self, host: str, path: str, blocks: range, expects=None, writes=None) -> Attempt:
        note = f"through {path} at {time.strftime('%T')}"
        attempt = Attempt({block: Access(host, expects, writes, note=note) for block in blocks})
        self._events.append((History.sent, attempt))
        return attempt

    def end(self, attempt: Attempt, fate: Fate, received: bool = False) -> None:
        for access in attempt.accesses.values():
            access.fate = fate
        attempt.ended_at = time.monotonic()
        self._events.append((History.ended, attempt))
        if fate is Fate.UNANSWERED and received:
            self._events.append((History.received, attempt))
        elif fate is Fate.UNANSWERED:
            with self._lock:
                self._unconfirmed.append(attempt)

    def end_read(self, attempt: Attempt, data: bytes | None) -> list[int]:
        """Returns the generations found. A read that failed has no data."""
        if data is not None:
            assert len(data) == len(attempt.accesses) * BLOCK
            for index, (block, access) in enumerate(attempt.accesses.items()):
                access.expects = generation_of(data[index * BLOCK : (index + 1) * BLOCK], self.nsid, block, access.note)
        self.end(attempt, Fate.REFUSED if data is None else Fate.DONE)
        return [access.expects for access in attempt.accesses.values()]

    def nothing_is_on_its_way(self, given_up_before: float) -> None:
        """Has those writes count as received."""
        with self._lock:
            old = [each for each in self._unconfirmed if each.ended_at < given_up_before]
            self._unconfirmed = [each for each in self._unconfirmed if each not in old]
        self._events.extend([(History.received, attempt) for attempt in old])

    def check(self) -> float:
        """Checks up to the first command still in flight. Returns a time before which all that ended is checked."""
        now = time.monotonic()
        for _ in range(len(self._events)):
            event, attempt = self._events[0]
            if attempt.ended_at is None:
                return attempt.began_at
            for block, access in attempt.accesses.items():
                event(self._histories[block], access)
            self._events.popleft()
        return now
