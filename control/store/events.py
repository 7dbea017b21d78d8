"""The group's history. Recording only adds to a queue in memory, so nothing ever waits for it."""

import asyncio
import contextlib
import errno
import itertools
import logging
import time
from collections import deque
from collections.abc import Mapping

import msgspec

from control.logs import Complaints
from control.model.errors import GatewayError, require
from control.model.names import without_keys
from control.store.ceph import Cluster, Threads

log = logging.getLogger(__name__)

KEPT = 10_000

_FORMAT_KEY, _FORMAT = "format", b"1"
_LAST_KEY = "last"
_EVENT = "event."
_MOST_QUEUED = 2000
_BATCH = 200
_LONGEST_TEXT = 1000
_LONGEST_VALUE = 256
_RETRY_SEC = 1


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    # A Unix time, by its gateway's clock.
    time: float
    gateway: str
    kind: str
    text: str
    # These are for a call.
    caller: str = ""
    values: dict[str, str] = {}
    error: str = ""


def _key(number: int) -> str:
    return f"{_EVENT}{number:016d}"


def _fit(text: str, most: int) -> str:
    """A key that was typed into the wrong field must not be kept either."""
    text = without_keys(text).encode(errors="replace").decode()
    return text if len(text) <= most else text[: most - 3] + "..."


class Events:
    def __init__(self, cluster: Cluster, gateway: str) -> None:
        self._object = cluster.group_object("events")
        self._gateway = gateway
        self._writing, self._reading = Threads("events", 1), Threads("read-events", 2)
        self.unstored: deque[Event] = deque()
        self._lost = 0
        self._queued, self._stored = asyncio.Event(), asyncio.Event()

    def record(
        self, kind: str, text: str, caller: str = "", values: Mapping[str, str] | None = None, error: str = ""
    ) -> None:
        if len(self.unstored) >= _MOST_QUEUED:
            self._lost += 1
            return
        text, caller, error = (_fit(each, _LONGEST_TEXT) for each in (text, caller, error))
        kept = {name: _fit(value, _LONGEST_VALUE) for name, value in (values or {}).items()}
        self.unstored.append(Event(time.time(), self._gateway, kind, text, caller, kept, error))
        self._queued.set()

    async def run(self) -> None:
        complaints = Complaints(log)
        while True:
            await self._queued.wait()
            try:
                await self._store_batch()
                complaints.clear()
            except GatewayError as error:
                complaints.note(error)
                await asyncio.sleep(_RETRY_SEC)

    async def _store_batch(self) -> None:
        batch = list(itertools.islice(self.unstored, _BATCH))
        await self._writing(self._append, batch)
        for _ in batch:
            self.unstored.popleft()
        if lost := self._lost:
            self._lost = 0
            self.record("history", f"{lost} events were lost while the history could not be written")
        if not self.unstored:
            self._queued.clear()
        self._stored.set()

    async def until_stored(self, timeout_sec: float) -> None:
        """Waits, but not for what is recorded meanwhile."""
        latest = self.unstored[-1] if self.unstored else None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_sec):
                while any(each is latest for each in self.unstored):
                    self._stored.clear()
                    await self._stored.wait()

    def _last(self) -> int:
        header, name = self._object.get(_FORMAT_KEY, _LAST_KEY), self._object.name
        known = header.get(_FORMAT_KEY, _FORMAT) == _FORMAT
        require(known, f"{name} has a newer format: upgrade this gateway", errno.EPROTO)
        last = header.get(_LAST_KEY, b"0")
        require(last.isdigit(), f"{name} is corrupt: remove it to begin a new history", errno.EUCLEAN)
        return int(last)

    def _append(self, batch: list[Event]) -> None:
        """Numbers are given out by compare-and-write, so a follower never skips one that is stored late."""
        while True:
            if not (last := self._last()):
                self._object.create()
            numbered = dict(enumerate(batch, last + 1))
            put = {_key(number): msgspec.json.encode(event) for number, event in numbered.items()}
            put |= {_FORMAT_KEY: _FORMAT, _LAST_KEY: b"%d" % max(numbered)}
            drop = [_key(number - KEPT) for number in numbered if number > KEPT]
            if self._object.write({_LAST_KEY: b"%d" % last if last else b""}, put, drop):
                return

    async def read(self, after: int | None, most: int) -> dict[int, Event]:
        """By number: the first `most` beyond `after`, or else the latest."""
        return await self._reading(self._read, after, most)

    def _read(self, after: int | None, most: int) -> dict[int, Event]:
        last = self._last()
        # A number beyond the last one is from a history that has been removed.
        after = max(last - most, 0) if after is None else after if after <= last else 0
        found: dict[int, Event] = {}
        while after < last and len(found) < most and (page := self._object.page(_EVENT, _key(after))):
            for key, value in page.items():
                with contextlib.suppress(msgspec.DecodeError):
                    after = int(key.removeprefix(_EVENT))
                    found[after] = msgspec.json.decode(value, type=Event)
        return dict(itertools.islice(found.items(), most))
