"""Ceph's blocklist, which is the fence."""

import asyncio

from control.model.roster import Fence
from control.store.ceph import Cluster, Threads

# A dead process's writes can linger only in the network. A frozen one's can wake up at any time, so its entries
# are renewed, and outlast a long outage of the whole group.
_DEAD_SEC = 3600
_UNCONFIRMED_SEC = 30 * 86400


class Blocklist:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._threads = Threads("blocklist", 128)

    async def add(self, fence: Fence) -> None:
        seconds = _DEAD_SEC if fence.dead else _UNCONFIRMED_SEC
        # All at once, since the monitor commits about one proposal a second.
        await asyncio.gather(*(self._threads(self._cluster.blocklist, address, seconds) for address in fence.clients))
