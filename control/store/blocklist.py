"""Ceph's blocklist, which is the fence."""

import asyncio
import errno

from control.model.errors import require
from control.model.roster import UNCONFIRMED_FENCE_SEC, Fence
from control.store.ceph import Cluster, Threads, ceph_errors

# A dead process's writes can linger only in the network. A frozen one's can wake up at any time, so its entries
# are renewed, and outlast a long outage of the whole group.
_DEAD_SEC = 3600
# A renewal replaces the expiry, so a clock that is far ahead must not be able to end a fence there and then.
_SHORTEST_RENEWAL_SEC = 86400


class Blocklist:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._threads = Threads("blocklist", 128)

    async def until_available(self) -> None:
        """Returns when a monitor that is in a quorum has answered."""
        with ceph_errors("reach a monitor"):
            status = await self._threads(self._cluster.rados.wait_for_latest_osdmap)
        require(status == 0, f"No Ceph monitor answers (status {status})", errno.EIO)

    async def add(self, fence: Fence) -> None:
        await self._add(fence, _DEAD_SEC if fence.dead else UNCONFIRMED_FENCE_SEC)

    async def renew(self, fence: Fence, now: int) -> None:
        """Restores entries that somebody has removed or shortened, without putting off their end."""
        await self._add(fence, max(fence.renewed_since + UNCONFIRMED_FENCE_SEC - now, _SHORTEST_RENEWAL_SEC))

    async def _add(self, fence: Fence, seconds: int) -> None:
        # All at once, since the monitor commits about one proposal a second.
        await asyncio.gather(*(self._threads(self._cluster.blocklist, address, seconds) for address in fence.clients))
