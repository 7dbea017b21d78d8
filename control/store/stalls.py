"""Gets our Ceph client past an OSD that drops its requests without a word. `spdk/ceph/stalls.h` says when one does."""

import asyncio
import logging
import socket
from dataclasses import dataclass
from typing import Any

from control.model.errors import GatewayError
from control.store import admin_socket
from control.store.ceph import Cluster, Threads

log = logging.getLogger(__name__)

_PERIOD_SEC = 10
# Starting afresh makes work for an OSD that is only slow, so the limit doubles each time.
_FIRST_LIMIT_SEC, _LAST_LIMIT_SEC = 30, 960


@dataclass
class _Wait:
    oldest: int
    seconds: int = 0
    limit_sec: int = _FIRST_LIMIT_SEC


class StallWatch:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._path = cluster, cluster.admin_socket
        self._waits: dict[int, _Wait] = {}

    async def run(self) -> None:
        threads = Threads("stalls", 1)
        while True:
            await asyncio.sleep(_PERIOD_SEC)
            try:
                await threads(self._look)
            except (GatewayError, OSError) as error:
                log.warning("Cannot look after Ceph's requests: %s", error)

    def _look(self) -> None:
        sent = [each for each in admin_socket.ask(self._path, "objecter_requests")["ops"] if not each["paused"]]
        earlier, self._waits = self._waits, {}
        for osd in {each["osd"] for each in sent}:
            oldest = min(each["tid"] for each in sent if each["osd"] == osd)
            wait = earlier.get(osd)
            if not wait or wait.oldest != oldest:
                wait = _Wait(oldest)
            else:
                wait.seconds += _PERIOD_SEC
            if wait.seconds >= wait.limit_sec and self._reconnect(osd):
                wait = _Wait(oldest, 0, min(2 * wait.limit_sec, _LAST_LIMIT_SEC))
            self._waits[osd] = wait

    def _reconnect(self, osd: int) -> bool:
        # This waits for a monitor. Without one our ticket may have run out, and no new connection could be made.
        found = self._cluster.ask_monitor("osd find", id=osd)
        addresses = found["addrs"]["addrvec"] if found else []
        for connection in admin_socket.connections(self._path, "osd"):
            if connection["target_addr"] in addresses and _break(connection):
                log.warning("osd.%d has left a request unanswered, so it is sent again on a new connection", osd)
                return True
        return False


def _break(connection: dict[str, Any]) -> bool:
    """librados has no call for it, but connects again when a socket fails."""
    with socket.fromfd(connection["socket_fd"], socket.AF_INET6, socket.SOCK_STREAM) as duplicate:
        host, _, port = connection["target_addr"]["addr"].rpartition(":")
        # The descriptor may have been closed and used again since it was listed.
        if duplicate.getpeername()[:2] != (host.strip("[]"), int(port)):
            return False
        duplicate.shutdown(socket.SHUT_RDWR)
    return True
