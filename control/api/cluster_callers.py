"""Keeps a gateway's `Callers` told of its peers, and of Ceph's monitors and managers.

Each source has a loop of its own. One that hangs or fails leaves its last answer standing, and delays no other.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable

from control.api.callers import Callers
from control.ha.node import Node
from control.model.errors import GatewayError
from control.store import machines
from control.store.ceph import Threads

log = logging.getLogger(__name__)

_MEMORY_PERIOD_SEC = 0.5
_MANAGER_PERIOD_SEC = 1
_MONITOR_PERIOD_SEC = 5
_RESOLVE_AGAIN_SEC = 30
_RESOLVER_OUTAGE_SEC = 600
_FIRST_ANSWERS_SEC = 2


class ClusterCallers:
    def __init__(self, node: Node, callers: Callers) -> None:
        self._node, self._callers = node, callers
        self._sources: dict[str, tuple[Callable[[], Awaitable[list[str]]], float]] = {
            "the gateways": (self._gateways, _MEMORY_PERIOD_SEC),
            "the active manager": (self._manager, _MANAGER_PERIOD_SEC),
            "the monitors": (self._monitors, _MONITOR_PERIOD_SEC),
            "the host names": (self._named_hosts, _MONITOR_PERIOD_SEC),
        }
        self._answered = {source: asyncio.Event() for source in self._sources}
        self._threads = Threads("callers", len(self._sources))
        # For each host name, when it last resolved, and its addresses.
        self._resolved: dict[str, tuple[float, list[str]]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for source in self._sources:
                tasks.create_task(self._follow(source))

    async def until_known(self) -> None:
        """Spares the first callers a refusal, unless Ceph or the resolver is slow."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_ANSWERS_SEC):
                for answered in self._answered.values():
                    await answered.wait()

    async def _follow(self, source: str) -> None:
        read, period_sec = self._sources[source]
        last_failure = ""
        while True:
            try:
                self._callers.learn(source, await read())
                last_failure = ""
            except GatewayError as error:
                if str(error) != last_failure:
                    log.warning("Cannot learn the addresses of %s: %s", source, error)
                last_failure = str(error)
            self._answered[source].set()
            await asyncio.sleep(period_sec)

    async def _gateways(self) -> list[str]:
        if not self._node.roster.members:
            await self._node.rosters.look()
        members = self._node.roster.members.values()
        return [address for member in members for address in (member.addr, *member.report.addresses)]

    async def _manager(self) -> list[str]:
        return await self._threads(machines.active_manager_addresses, self._node.cluster)

    async def _monitors(self) -> list[str]:
        return await self._threads(machines.monitor_addresses, self._node.cluster)

    async def _named_hosts(self) -> list[str]:
        """Ceph knows only a machine's address on its own network, and a call may come from another."""
        host_names = await self._threads(machines.monitor_and_manager_hosts, self._node.cluster)
        self._resolved = {name: await self._resolve(name) for name in host_names}
        return [address for _, addresses in self._resolved.values() for address in addresses]

    async def _resolve(self, name: str) -> tuple[float, list[str]]:
        now = asyncio.get_running_loop().time()
        when, addresses = self._resolved.get(name, (0, []))
        if addresses and now - when < _RESOLVE_AGAIN_SEC:
            return when, addresses
        try:
            return now, [str(entry[4][0]) for entry in await self._threads(socket.getaddrinfo, name, None)]
        except (OSError, UnicodeError) as error:
            resolver_is_down = isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN
            return when, addresses if resolver_is_down and now - when < _RESOLVER_OUTAGE_SEC else []
