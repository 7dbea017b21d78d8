"""Keeps each link's paths in step with what its gateways' discovery services say."""

import asyncio
import contextlib
import errno
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from control.model.errors import GatewayError, require
from control.nic import discovery
from control.nic.discovery import Entry
from control.nic.records import Access, Link, Path
from control.nic.store import Store

_RETRY_SEC = 1
# A gateway that is starting, or that has lost Ceph, also leaves its own listeners out for a while.
_FORGET_SEC = 60


def usable_paths(entries: Iterable[Entry], nqn: str, access: Access) -> frozenset[Path]:
    """The subsystem's paths that suit `access`. With a PSK, those without TLS are left out."""
    wanted = nqn, access.transport, bool(access.psk)
    return frozenset(entry.path for entry in entries if (entry.nqn, entry.transport, entry.tls) == wanted)


async def look_up(service: Path, host_nqn: str, nqn: str, access: Access) -> frozenset[Path]:
    entries = [entry for entry in await discovery.read_once(service, host_nqn) if entry.nqn == nqn]
    causes = "check the NQN, that it has a listener, and `host add`"
    require(entries, f"{service} offers no subsystem {nqn} to host {host_nqn}: {causes}", errno.EACCES)
    paths = usable_paths(entries, nqn, access)
    kinds = sorted({f"{entry.transport} with TLS" if entry.tls else entry.transport for entry in entries})
    require(paths, f"{nqn} listens on {' and '.join(kinds)} only: see --transport and --psk-file", errno.ENOPROTOOPT)
    return paths


class Directory:
    def __init__(self, store: Store, host_nqn: str, on_change: Callable[[], None]) -> None:
        self._store = store
        self._host_nqn = host_nqn
        self._on_change = on_change
        self._watchers: dict[Path, asyncio.Task[None]] = {}
        self._logs: dict[Path, set[Entry]] = {}
        self._disowned_since: dict[tuple[str, Path], float] = {}

    def listed(self, link: Link) -> frozenset[Path]:
        """The paths that some gateway says are alive."""
        entries = (entry for service in _services(link) for entry in self._logs.get(service, ()))
        return usable_paths(entries, link.nqn, link.access)

    def refresh(self) -> None:
        links = list(self._store.card.links.values())
        services = {service for link in links for service in _services(link)}
        for service in services - self._watchers.keys():
            self._watchers[service] = asyncio.create_task(self._watch(service))
        for service in self._watchers.keys() - services:
            self._watchers.pop(service).cancel()
        now, disowned = time.monotonic(), {}
        for link in links:
            listed = self.listed(link)
            paths = set(link.paths | listed)
            # A gateway that is silent may only be down, so its path stays.
            for path in link.paths - listed:
                if Path(path.address, link.discovery.port) in self._logs:
                    disowned[link.name, path] = since = self._disowned_since.get((link.name, path), now)
                    if listed and now - since > _FORGET_SEC:
                        paths.remove(path)
            if paths != link.paths:
                self._store.put_link(replace(link, paths=frozenset(paths)))
        self._disowned_since = disowned

    def forget_missing(self) -> int:
        """For gateways that have gone for good. Returns how many paths that was."""
        count = 0
        for link in list(self._store.card.links.values()):
            if (listed := self.listed(link)) and link.paths - listed:
                count += len(link.paths - listed)
                self._store.put_link(replace(link, paths=listed))
        return count

    async def _watch(self, service: Path) -> None:
        while True:
            try:
                with contextlib.suppress(GatewayError):
                    async for entries in discovery.watch(service, self._host_nqn):
                        self._logs[service] = entries
                        self._on_change()
            finally:
                self._logs.pop(service, None)
            await asyncio.sleep(_RETRY_SEC)


def _services(link: Link) -> set[Path]:
    return {link.discovery} | {Path(path.address, link.discovery.port) for path in link.paths}
