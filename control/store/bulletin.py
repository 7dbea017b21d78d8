"""Hints between the gateways of a group. They only make things quicker: a lost one is made up for by polling."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable
from typing import Any

import msgspec

from control.model.errors import GatewayError
from control.store.ceph import Cluster, Threads, ceph_errors

log = logging.getLogger(__name__)


class Hint(msgspec.Struct, frozen=True):
    """Either a commit to the configuration, with its values (None for a removed key), or a changed roster."""

    format: int = 1
    version: int = 0
    values: dict[str, str | None] = msgspec.field(default_factory=dict)


class Bulletin:
    def __init__(self, cluster: Cluster) -> None:
        # Not the state object: whoever watches that may be taken for an upstream gateway.
        self._object = cluster.group_object("gateways")
        self.readers: list[Callable[[Hint], None]] = []
        # Kept when `listen` is cancelled: freeing it would block the event loop for as long as the pool is full.
        self._watch: Any = None

    def post(self, hint: Hint) -> None:
        with contextlib.suppress(GatewayError):
            # The binding counts characters, not bytes, so the text has to be ASCII.
            self._object.notify(json.dumps(msgspec.to_builtins(hint)))

    async def listen(self) -> None:
        loop = asyncio.get_running_loop()
        threads = Threads("watch", 1)
        lost = asyncio.Event()

        def notified(_notify: int, _notifier: int, _watch: int, data: bytes | None) -> None:
            loop.call_soon_threadsafe(self._deliver, data or b"")

        def watch() -> Any:
            self._object.create()
            with ceph_errors(f"watch {self._object.name}"):
                return self._object.ioctx.watch(
                    self._object.name, notified, lambda *_: loop.call_soon_threadsafe(lost.set)
                )

        while True:
            try:
                lost.clear()
                self._watch = await threads(watch)
                await lost.wait()
                with ceph_errors(f"stop watching {self._object.name}"):
                    await threads(self._watch.close)
            except GatewayError as error:
                log.warning("%s", error)
                await asyncio.sleep(1)

    def _deliver(self, data: bytes) -> None:
        with contextlib.suppress(msgspec.DecodeError):
            hint = msgspec.json.decode(data, type=Hint)
            if hint.format == Hint().format:
                for reader in self.readers:
                    reader(hint)
