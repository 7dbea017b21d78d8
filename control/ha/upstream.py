"""Noticing upstream gateways in the group. The monitor gives them every ANA group, so while one runs we serve none."""

import asyncio
import contextlib
from collections.abc import Mapping

from control.model.errors import GatewayError
from control.model.roster import Roster
from control.model.state import State
from control.store.bindings import Bindings
from control.store.ceph import OmapObject
from control.store.images import Images
from control.store.monitor import Registration

_SCANS_AT_ONCE = 8


async def is_present(state_object: OmapObject, registrations: Mapping[str, Registration], our_name: str) -> bool:
    """Only upstream gateways watch the state object. The monitor may know of one before it does."""
    availability = {registration.availability for registration in registrations.values()}
    if any(registration.upstream for registration in registrations.values()):
        return True
    loop = asyncio.get_running_loop()
    answers: asyncio.Queue[int | None] = asyncio.Queue()
    state_object.notify(done=lambda count: loop.call_soon_threadsafe(answers.put_nowait, count))
    if (count := await answers.get()) is None:
        # A watcher did not answer. Take it for a slow upstream gateway, unless the monitor has given up on one, or
        # the monitor knows us: then it would have listed any upstream gateway that serves, and it listed none.
        return "UNAVAILABLE" not in availability and our_name not in registrations
    return count > 0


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
