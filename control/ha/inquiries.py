"""What health asks of Ceph and of key servers, on demand. Any of them may never answer, so no caller waits long."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, TypeVar

from control.model.errors import GatewayError
from control.model.records import KmipEndpoint, Namespace
from control.store import condition
from control.store.ceph import Cluster, Threads
from control.store.configuration import Store
from control.store.roster import RosterStore

T = TypeVar("T")

_WAIT_SEC = 0.3
# However many callers there are, monitors and key servers are asked no more often than this.
_REST_SEC = 2
_CONNECT_SEC = 3


class Inquiry(Generic[T]):
    """One question, with its latest answer. It is never asked twice at once, so callers cannot use up the threads."""

    def __init__(self, ask: Callable[[], Awaitable[T]], answer: T, rest_sec: float = 0) -> None:
        self.answer = answer
        # Why the latest attempt failed, or "".
        self.failure = ""
        self._ask = ask
        self._rest_sec = rest_sec
        self._task: asyncio.Task[None] | None = None
        self._began = -math.inf

    async def renew(self) -> None:
        now = time.monotonic()
        if self._task is None or (self._task.done() and now - self._began >= self._rest_sec):
            self._task, self._began = asyncio.create_task(self._run()), now
        await asyncio.wait([self._task], timeout=max(self._began + _WAIT_SEC - now, 0))

    async def _run(self) -> None:
        try:
            self.answer, self.failure = await self._ask(), ""
        except GatewayError as error:
            self.failure = str(error)


class Inquiries:
    def __init__(self, cluster: Cluster, store: Store, rosters: RosterStore) -> None:
        self._store = store
        threads = Threads("health", 4)
        self.configuration = Inquiry[object](store.fresh, None)
        self.roster = Inquiry[object](rosters.look, None)
        self.awaited_osds = Inquiry[dict[str, int]](lambda: threads(condition.awaited_osds, cluster), {}, _REST_SEC)
        self.full_pools = Inquiry[set[str]](lambda: threads(condition.full_pools, cluster), set(), _REST_SEC)
        self.inactive_placement_groups = Inquiry[dict[str, int]](
            lambda: threads(condition.inactive_placement_groups, cluster), {}, _REST_SEC
        )
        self.osd_map = Inquiry[dict[str, Any]](lambda: threads(condition.osd_map, cluster), {})
        # By address and port, why each cannot be reached.
        self.dead_key_servers = Inquiry[dict[tuple[str, int], str]](self._probe_key_servers, {}, _REST_SEC)

    async def renew(self, ceph_is_slow: bool) -> None:
        """The costly questions serve only to explain a wait."""
        routine = (self.configuration, self.roster, self.full_pools, self.dead_key_servers)
        asked = (*routine, self.awaited_osds, self.inactive_placement_groups) if ceph_is_slow else routine
        await asyncio.gather(*(each.renew() for each in asked))

    def key_servers_in_use(self) -> Iterable[KmipEndpoint]:
        for scope in self._store.state.subsystems():
            if scope.count(KmipEndpoint) and any(each.encryption for each in scope.all(Namespace)):
                yield from scope.all(KmipEndpoint)

    async def _probe_key_servers(self) -> dict[tuple[str, int], str]:
        servers = list({(each.address, each.port) for each in self.key_servers_in_use()})
        failures = await asyncio.gather(*(_connection_failure(*server) for server in servers))
        return {server: failure for server, failure in zip(servers, failures, strict=True) if failure}


async def _connection_failure(address: str, port: int) -> str:
    try:
        async with asyncio.timeout(_CONNECT_SEC):
            _, writer = await asyncio.open_connection(address.strip("[]"), port)
    except TimeoutError:
        return "No answer"
    except (OSError, UnicodeError) as error:
        return os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else str(error)
    writer.close()
    return ""
