"""The namespaces whose load balancing group was chosen by hand. Upstream's format has no place for that."""

import errno

from control.model.errors import require
from control.store.ceph import Cluster, Threads

_FORMAT = {"format": b"1"}


class Pins:
    def __init__(self, cluster: Cluster) -> None:
        self._object = cluster.group_object("pins")
        self._threads = Threads("pins", 4)

    async def read(self) -> set[str]:
        values = await self._threads(self._object.all)
        known = values.pop("format", _FORMAT["format"]) == _FORMAT["format"]
        require(known, f"{self._object.name} has a newer format: upgrade this gateway", errno.EPROTO)
        return set(values)

    async def add(self, uuid: str) -> None:
        await self._threads(self._object.write, {}, {**_FORMAT, uuid.lower(): b"pinned"})

    async def remove(self, uuids: list[str]) -> None:
        await self._threads(self._object.write, {}, _FORMAT, [uuid.lower() for uuid in uuids])
