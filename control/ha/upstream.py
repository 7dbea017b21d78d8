"""Noticing upstream gateways in the group. The monitor gives them every ANA group, so while one runs we serve none."""

import asyncio
import contextlib
from collections.abc import Mapping

from control.model.errors import GatewayError
from control.model.names import parse_address
from control.model.records import Listener
from control.model.roster import Roster, machine_of
from control.model.state import State
from control.store.bindings import Bindings
from control.store.ceph import Cluster, OmapObject, Threads, service_name
from control.store.images import Images
from control.store.monitor import Registration, read_unmarked_services
from control.target.running import RunningTarget

_SCANS_AT_ONCE = 8
_STUCK_IMAGE_SEC = 10
_LISTENERS_PER_HOST = 4
_HANG_UP_SEC = 2


class Detector:
    def __init__(self, cluster: Cluster, state_object: OmapObject, our_name: str) -> None:
        self._cluster = cluster
        self._state_object = state_object
        self._our_name = our_name
        self._threads = Threads("services", 2)
        self._availability: dict[str, str] = {}
        # The gateways that have announced a start to the monitor, under a name that none of ours was running under.
        self._starting: set[str] = set()
        # The addresses from which upstream's gateways have used Ceph.
        self.machines: set[str] = set()

    def follow(self, registrations: Mapping[str, Registration], roster: Roster) -> None:
        """Only a beacon turns an entry back to CREATED, and ours send none before they have joined the roster."""
        before, self._availability = self._availability, {name: r.availability for name, r in registrations.items()}
        created = {name for name, availability in self._availability.items() if availability == "CREATED"}
        self._starting |= {name for name in created if before.get(name) in ("AVAILABLE", "UNAVAILABLE")}
        self._starting &= created - {member.name for member in roster.live()}

    async def is_present(self, registrations: Mapping[str, Registration], roster: Roster) -> bool:
        """An upstream gateway watches the state object before the monitor lets it serve. But anybody can watch it."""
        if any(registration.upstream for registration in registrations.values()):
            return True
        return await self.is_watched(registrations) and bool(self._starting or await self.find_machines(roster))

    async def is_watched(self, registrations: Mapping[str, Registration]) -> bool:
        loop = asyncio.get_running_loop()
        answers: asyncio.Queue[int | None] = asyncio.Queue()
        self._state_object.notify(done=lambda count: loop.call_soon_threadsafe(answers.put_nowait, count))
        if (count := await answers.get()) is None:
            # A watcher did not answer. Take it for a slow upstream gateway, unless the monitor has given up on one, or
            # the monitor knows us: then it would have listed any upstream gateway that serves, and it listed none.
            availability = {registration.availability for registration in registrations.values()}
            return "UNAVAILABLE" not in availability and self._our_name not in registrations
        return count > 0

    async def find_machines(self, roster: Roster) -> set[str]:
        """Those of the upstream gateways that the service map lists now. They are added to `machines`."""
        services = await self._threads(read_unmarked_services, self._cluster)
        # Our first release does not mark its entries.
        running = {service_name(member.name) for member in roster.live()}
        clients = without_ours({address for name, address in services.items() if name not in running}, roster)
        found = {machine_of(address) for address in clients}
        self.machines |= found
        return found


class RollCall:
    """Finds the clients that an upstream gateway has left behind.

    Ceph does not say which of a machine's clients are a gateway's. But one that has closed its images has no write
    under way, and one that still answers when the gateway's target has gone is some other program's.
    """

    def __init__(self, bindings: Bindings, images: Images) -> None:
        self._bindings = bindings
        self._images = images
        self._threads = Threads("watchers", 128)
        # By UUID. A call that waits for Ceph is left behind, and not made again until it has ended.
        self._calls: dict[str, asyncio.Task[None]] = {}

    async def take(self, machines: set[str], state: State, target: RunningTarget) -> dict[str, bool]:
        """The clients on these machines that have one of the group's images open for writing, and if each answers."""
        self._calls = {uuid: call for uuid, call in self._calls.items() if not call.done()}
        pending = [uuid for uuid in state.by_uuid if machines and uuid not in self._calls]
        answers: dict[str, bool] = {}

        async def call(uuid: str) -> None:
            with contextlib.suppress(GatewayError):
                image = await self._bindings.image_of(state.by_uuid[uuid])
                watchers = await self._threads(self._images.watchers, image)
                new = {n: each for n, each in watchers.items() if machine_of(each) in machines and each not in answers}
                # Only an answer counts: a frozen client's watch may expire after it was listed.
                answered = await target.call_watchers(image) if new else set()
                answers.update({address: number in answered for number, address in new.items()})

        async def scan() -> None:
            while pending:
                uuid = pending.pop()
                self._calls[uuid] = asyncio.create_task(call(uuid))
                await asyncio.wait([self._calls[uuid]], timeout=_STUCK_IMAGE_SEC)

        await asyncio.gather(*(scan() for _ in range(_SCANS_AT_ONCE)))
        # A target that ended meanwhile has left some uncalled, and fails this too.
        await target.call("spdk_get_version")
        return answers


def answering_machines(roster: Roster, answers: Mapping[str, bool]) -> set[str]:
    """Those that have clients besides ours, all of which answer."""
    clients = without_ours(set(answers), roster)
    return {machine_of(each) for each in clients} - {machine_of(each) for each in clients if not answers[each]}


async def target_still_runs(state: State, roster: Roster, machines: set[str]) -> bool:
    """Whether a listener that is not ours is being served. Upstream's target goes on when its control plane hangs."""
    ours = {member.host_name for member in roster.live()}
    by_host: dict[str, set[tuple[str, int]]] = {}
    for listener in state.all(Listener):
        if listener.host_name not in ours and listener.transport == "TCP":
            wildcard = parse_address(listener.traddr).is_unspecified
            addresses = [machine.strip("[]") for machine in machines] if wildcard else [listener.socket.address]
            by_host.setdefault(listener.host_name, set()).update((each, listener.trsvcid) for each in addresses)
    sockets = {each for found in by_host.values() for each in sorted(found)[:_LISTENERS_PER_HOST]}
    # One of ours may have taken over the address, or the machine, under another host name.
    sockets -= {path.socket[:2] for member in roster.live() for paths in member.report.paths.values() for path in paths}
    return any(await asyncio.gather(*(_hangs_up(*each) for each in sockets)))


async def _hangs_up(address: str, port: int) -> bool:
    """The kernel accepts connections for a frozen process too, but only one that runs closes them."""
    try:
        async with asyncio.timeout(_HANG_UP_SEC):
            reader, writer = await asyncio.open_connection(address, port)
            with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
                writer.write_eof()
                await reader.read(1)
    except OSError:
        return False
    return True


def with_answers(roster: Roster, answers: Mapping[str, bool]) -> set[str]:
    """Upstream's clients: those that were silent when they were last called."""
    called = dict.fromkeys(roster.upstream or (), False) | dict(answers)
    return without_ours({address for address, answered in called.items() if not answered}, roster)


def without_ours(clients: set[str], roster: Roster) -> set[str]:
    ours = [address for member in roster.members.values() for address in (member.manager, *member.clients)]
    ours += [address for fence in roster.fences for address in fence.clients]
    # Ceph spells one address in several ways, but its nonce is always last.
    nonces = {address.strip("[]").rpartition("/")[2] for address in ours}
    return {address for address in clients if address.rpartition("/")[2] not in nonces}
