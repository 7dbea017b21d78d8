"""Noticing upstream gateways in the group. The monitor gives them every ANA group, so while one runs we serve none."""

import asyncio
import contextlib
from collections.abc import Mapping

from control.model.errors import GatewayError
from control.model.roster import Roster
from control.model.state import State
from control.store.bindings import Bindings
from control.store.ceph import Cluster, OmapObject, Threads, service_name
from control.store.images import Images
from control.store.monitor import Registration, read_unmarked_services

_SCANS_AT_ONCE = 8


class Detector:
    def __init__(self, cluster: Cluster, state_object: OmapObject, our_name: str) -> None:
        self._cluster = cluster
        self._state_object = state_object
        self._our_name = our_name
        self._threads = Threads("services", 2)

    async def is_present(self, registrations: Mapping[str, Registration], roster: Roster) -> bool:
        """An upstream gateway watches the state object before the monitor lets it serve. But anybody can watch it."""
        if any(registration.upstream for registration in registrations.values()):
            return True
        return await self._is_watched(registrations) and await self._ceph_lists_another(registrations, roster)

    async def _is_watched(self, registrations: Mapping[str, Registration]) -> bool:
        loop = asyncio.get_running_loop()
        answers: asyncio.Queue[int | None] = asyncio.Queue()
        self._state_object.notify(done=lambda count: loop.call_soon_threadsafe(answers.put_nowait, count))
        if (count := await answers.get()) is None:
            # A watcher did not answer. Take it for a slow upstream gateway, unless the monitor has given up on one, or
            # the monitor knows us: then it would have listed any upstream gateway that serves, and it listed none.
            availability = {registration.availability for registration in registrations.values()}
            return "UNAVAILABLE" not in availability and self._our_name not in registrations
        return count > 0

    async def _ceph_lists_another(self, registrations: Mapping[str, Registration], roster: Roster) -> bool:
        """Whether the group has a gateway that is not one of ours, in the monitor's map or in the service map."""
        running = {member.name for member in roster.live()}
        # One of ours that is down counts too: upstream's may be starting under its name.
        if registrations.keys() - running - {self._our_name}:
            return True
        services = await self._threads(read_unmarked_services, self._cluster)
        # Our first release does not mark its entries.
        running = {service_name(name) for name in running}
        return bool(without_ours({address for name, address in services.items() if name not in running}, roster))


async def find_clients(state: State, bindings: Bindings, images: Images) -> set[str]:
    """The Ceph clients that have one of the group's images open for writing."""
    pending = list(state.by_uuid.values())
    found: set[str] = set()

    async def scan() -> None:
        while pending:
            with contextlib.suppress(GatewayError):
                image = await bindings.image_of(pending.pop())
                found.update(await images.threads(images.watchers, image))

    await asyncio.gather(*(scan() for _ in range(_SCANS_AT_ONCE)))
    return found


def without_ours(clients: set[str], roster: Roster) -> set[str]:
    ours = [address for member in roster.members.values() for address in (member.manager, *member.clients)]
    ours += [address for fence in roster.fences for address in fence.clients]
    # Ceph spells one address in several ways, but its nonce is always last.
    nonces = {address.strip("[]").rpartition("/")[2] for address in ours}
    return {address for address in clients if address.rpartition("/")[2] not in nonces}
