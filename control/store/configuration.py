"""The group's configuration in upstream's state object: the one way to read and to change it."""

import asyncio
import contextlib
import errno
import logging
import struct
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace

from control.model.errors import GatewayError, require
from control.model.records import Record
from control.model.state import Change, State
from control.store import codec
from control.store.bulletin import Bulletin, Hint
from control.store.ceph import Cluster, Threads
from control.store.codec import VERSION_KEY

log = logging.getLogger(__name__)

Plan = Callable[[State], Change]
# Called with each change, and whether that is exactly one commit rather than the sum of several.
Observer = Callable[[Change, bool], None]

_HINT_WAIT_SEC = 0.02
_LOCK_WAIT_SEC = 30


def _lock_probe() -> tuple[str, str, bytes]:
    """Takes upstream's lock for one nanosecond, so that a commit fails while an upstream gateway holds it."""

    def text(value: str) -> bytes:
        return struct.pack("<I", len(value)) + value.encode()

    exclusive, duration, flags = b"\1", struct.pack("<II", 0, 1), b"\0"
    body = text("omap_file_lock") + exclusive + text(uuid.uuid4().hex) + text("") + text("") + duration + flags
    return "lock", "lock", struct.pack("<BBI", 1, 1, len(body)) + body


class Store:
    def __init__(self, cluster: Cluster, bulletin: Bulletin) -> None:
        self.state = State()
        # When `state` was last seen to be the stored one, by `time.monotonic`.
        self.answered = time.monotonic()
        self.observers: list[Observer] = []
        self.object = cluster.group_object("state")
        self._bulletin = bulletin
        self._threads = Threads("store", 8)
        self._values: dict[str, bytes] = {}
        self._records: dict[str, Record] = {}
        self._advanced = asyncio.Event()
        self._reloading = asyncio.Lock()
        self._requests: asyncio.Queue[tuple[Plan, asyncio.Future[Change]]] = asyncio.Queue()
        self._catching_up: asyncio.Task[State] | None = None
        bulletin.readers.append(self._take_hint)

    async def open(self) -> None:
        await self._threads(self.object.create)
        await self._threads(self.object.write, {VERSION_KEY: b""}, {VERSION_KEY: b"1"})
        await self._reload()

    async def fresh(self) -> State:
        """A state that holds every change acknowledged so far by any gateway."""
        version = await self._threads(self._stored_version)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HINT_WAIT_SEC):
                while self.state.version < version:
                    self._advanced.clear()
                    await self._advanced.wait()
        if self.state.version != version:
            async with self._reloading:
                # A lower stored version is either our own newer commit or a restored object.
                if self.state.version < version or await self._was_rewound():
                    await self._reload()
        self.answered = time.monotonic()
        return self.state

    async def _was_rewound(self) -> bool:
        known = self.state.version
        return await self._threads(self._stored_version) < known

    async def commit(self, plan: Plan) -> Change:
        """Stores what `plan` makes of the newest state, atomically. `plan` may be called more than once."""
        outcome: asyncio.Future[Change] = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((plan, outcome))
        return await outcome

    async def run_commits(self) -> None:
        """Requests that arrive together share one write, so none waits in line behind the others' round trips."""
        while True:
            batch = [await self._requests.get()]
            while not self._requests.empty():
                batch.append(self._requests.get_nowait())
            batch = [request for request in batch if not request[1].cancelled()]
            try:
                results = await self._commit_batch([plan for plan, _ in batch])
            except GatewayError as error:
                results = [error] * len(batch)
            for (_, outcome), result in zip(batch, results, strict=True):
                if outcome.cancelled():
                    continue
                if isinstance(result, Exception):
                    outcome.set_exception(result)
                else:
                    outcome.set_result(result)

    async def _commit_batch(self, plans: list[Plan]) -> list[Change | Exception]:
        deadline = time.monotonic() + _LOCK_WAIT_SEC
        while True:
            base = await self.fresh()
            results, values = self._run_plans(base, plans)
            if not values:
                return results
            put = {key: value for key, value in values.items() if value is not None}
            put[VERSION_KEY] = b"%d" % (base.version + 1)
            expect = {VERSION_KEY: b"%d" % base.version}
            if await self._threads(self.object.write, expect, put, values.keys() - put.keys(), _lock_probe()):
                self._advance(base.version + 1, values)
                texts = {key: None if value is None else value.decode() for key, value in values.items()}
                self._bulletin.post(Hint(version=base.version + 1, values=texts))
                with contextlib.suppress(GatewayError):
                    self.object.notify()
                return results
            if (await self.fresh()).version == base.version:
                require(time.monotonic() < deadline, f"Another gateway keeps {self.object.name} locked", errno.EAGAIN)
                await asyncio.sleep(0.01)

    def _run_plans(self, state: State, plans: list[Plan]) -> tuple[list[Change | Exception], dict[str, bytes | None]]:
        results: list[Change | Exception] = []
        values: dict[str, bytes | None] = {}
        for plan in plans:
            try:
                change = plan(state)
                own: dict[str, bytes | None] = {record.key: None for record in change.drop}
                for record in change.put:
                    key = record.key
                    require(key not in state.unreadable, f"The stored record {key} is unreadable", errno.EUCLEAN)
                    own[key] = codec.encode(record, own.get(key, values.get(key, self._values.get(key))))
            except Exception as error:  # One request's fault is handed to that request alone.
                results.append(error)
                continue
            results.append(change)
            values |= own
            if plan is not plans[-1]:
                state = state.changed(change)
        return results, values

    def _stored_version(self) -> int:
        text = self.object.get(VERSION_KEY).get(VERSION_KEY, b"")
        require(text.isdigit(), f"{self.object.name} has no valid {VERSION_KEY}", errno.EUCLEAN)
        return int(text)

    def _read_all(self) -> tuple[int, dict[str, bytes]]:
        while True:
            version = self._stored_version()
            values = self.object.all()
            if self._stored_version() == version:
                return version, values

    async def _reload(self) -> None:
        before = self.state.version
        version, stored = await self._threads(self._read_all)
        if self.state.version != before and self.state.version >= version:
            return
        values: dict[str, bytes | None] = dict.fromkeys(self._values.keys() - stored.keys())
        values.update((key, value) for key, value in stored.items() if self._values.get(key) != value)
        self._apply(version, values)

    def _take_hint(self, hint: Hint) -> None:
        self._advance(hint.version, {key: None if text is None else text.encode() for key, text in hint.values.items()})
        if hint.version > self.state.version and (self._catching_up is None or self._catching_up.done()):
            self._catching_up = asyncio.create_task(self.fresh())

    def _advance(self, version: int, values: Mapping[str, bytes | None]) -> None:
        if self.state.version and version == self.state.version + 1:
            self._apply(version, values)

    def _apply(self, version: int, values: Mapping[str, bytes | None]) -> None:
        put: list[Record] = []
        drop: list[Record] = []
        unreadable = dict(self.state.unreadable)
        for key, value in values.items():
            if key in codec.NOT_RECORDS:
                continue
            unreadable.pop(key, None)
            self._values.pop(key, None)
            if old := self._records.pop(key, None):
                drop.append(old)
            if value is None:
                continue
            self._values[key] = value
            try:
                self._records[key] = codec.decode(key, value)
                put.append(self._records[key])
            except codec.UnreadableRecord as error:
                log.warning("Ignoring stored key %r: %s", key, error)
                unreadable[key] = str(error)
        change = Change(tuple(put), tuple(drop))
        single = version == self.state.version + 1
        self.state = replace(self.state.changed(change), version=version, unreadable=unreadable)
        self._advanced.set()
        for observer in self.observers:
            observer(change, single)
