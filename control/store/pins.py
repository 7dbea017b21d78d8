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
        return set(await self.groups())

    async def groups(self) -> dict[str, int | None]:
        """By UUID, the group that was asked for last. The first release does not record that."""
        values = await self._threads(self._object.all)
        known = values.pop("format", _FORMAT["format"]) == _FORMAT["format"]
        require(known, f"{self._object.name} has a newer format: upgrade this gateway", errno.EPROTO)
        return {uuid: int(value) if value.isdigit() else None for uuid, value in values.items()}

    async def add(self, uuid: str, group: int) -> None:
        await self._threads(self._object.write, {}, {**_FORMAT, uuid.lower(): b"%d" % group})

    async def remove(self, uuids: list[str]) -> None:
        await self._threads(self._object.write, {}, _FORMAT, [uuid.lower() for uuid in uuids])
