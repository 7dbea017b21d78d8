"""The running target as the layers above see it. They ask this class, and never reach into the reconciler."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from control.model.errors import GatewayError
from control.model.records import Image, Namespace, Socket
from control.model.roster import Hosts, Path, Problem, Stuck
from control.model.serving import Assignment, Draining
from control.model.state import Change
from control.target.connections import Connection
from control.target.listeners import GroupPaths
from control.target.network import Interface
from control.target.process import Target
from control.target.reconciler import Reconciler
from control.target.refusals import Refusal, Refusals
from control.target.waits import InFlight

_WATCHER_TIMEOUT_MS = 2000


class RunningTarget:
    def __init__(self, target: Target, reconciler: Reconciler) -> None:
        self.version = target.version
        self.pid = target.process.pid
        self.client_cpus = target.tuning.client_cpus
        self._rpc = target.rpc
        self._reconciler = reconciler
        self._refusals = Refusals(target.rpc)

    def call(self, method: str, /, **params: Any) -> "asyncio.Future[Any]":
        """A JSON-RPC call. Not for what the stored configuration decides: only the reconciler changes that."""
        return self._rpc.call(method, **params)

    # The configuration

    async def restore(self) -> None:
        """Applies all that is stored, and from then on every change."""
        await self._reconciler.restore()

    def stop(self) -> None:
        self._reconciler.stop()

    async def wait_applied(self, change: Change, timeout_sec: float) -> GatewayError | None:
        """Returns the first failure to apply a committed change. Raises TimeoutError."""
        return await self._reconciler.wait_applied(change, timeout_sec)

    def on_change(self, callback: Callable[[], None]) -> None:
        """Sets what to call when anything changes that the group should know of."""
        self._reconciler.on_change = callback

    def problems(self) -> list[Problem]:
        return self._reconciler.problems()

    # Namespaces

    def is_open(self, namespace: Namespace) -> bool:
        return namespace.uuid.lower() in self._reconciler.namespaces.live

    def client_name(self, namespace: Namespace) -> str:
        """The Ceph client that has its image open, or "" if none has."""
        live = self._reconciler.namespaces.live.get(namespace.uuid.lower())
        return live.client.name if live else ""

    def broken_namespaces(self) -> Iterator[tuple[Namespace, str]]:
        return self._reconciler.broken_namespaces()

    async def reopen_broken(self) -> None:
        await self._reconciler.namespaces.reopen_broken()

    async def call_watchers(self, image: Image) -> set[int]:
        """The IDs of the Ceph clients that watch its header and answer."""
        answered = await self._rpc.call(
            "rbd_call_watchers",
            cluster_name=self._reconciler.clients.all[0].name,
            pool_id=image.id.pool_id,
            namespace_name=image.id.namespace,
            object=f"{image.spec.name}.rbd" if image.id.format_1 else f"rbd_header.{image.id.id}",
            timeout_ms=_WATCHER_TIMEOUT_MS,
        )
        return set(answered)

    # What to serve

    def assign(self, assignment: Assignment) -> None:
        before = self._reconciler.serving.assignment.groups
        self._reconciler.serving.assign(assignment)
        if assignment.groups != before:
            self._reconciler.namespaces.subsystem_limits.review_all()

    async def wait_assigned(self) -> None:
        """Waits for the changes to served images and ANA states that are under way."""
        await self._reconciler.serving.wait()

    def draining(self) -> Draining:
        return self._reconciler.serving.draining()

    def stuck(self) -> list[Stuck]:
        """The served or draining namespaces that wait for Ceph."""
        return self._reconciler.serving.stuck()

    async def find_old_commands(self) -> None:
        await self._reconciler.serving.find_old_commands()

    def latest_move(self) -> int:
        """The configuration version at which a namespace last changed its ANA group."""
        return self._reconciler.serving.moves.latest

    def set_detoured(self, subsystems: frozenset[str]) -> None:
        self._reconciler.serving.set_detoured(subsystems)

    # Commands

    async def in_flight(self, by: str, nqn: str = "") -> list[InFlight]:
        """Grouped by "namespace", "host" or "osd"."""
        return await self._reconciler.waits.in_flight(by, nqn)

    async def sample_commands(self) -> None:
        await self._reconciler.waits.sample()
        await self._reconciler.failures.sample()

    def last_sampled(self) -> float:
        """By `time.monotonic`."""
        return self._reconciler.waits.sampled

    def symptoms(self) -> list[Problem]:
        """What hosts suffer: I/O that waits or fails, and refusals. A few of each kind."""
        reconciler = self._reconciler
        refused = self._refusals.problems(reconciler.context.state)
        return reconciler.waits.problems + reconciler.failures.problems + refused

    # Listeners

    def addresses(self) -> tuple[str, ...]:
        """This machine's addresses at the last scan. Network masks are matched against them."""
        return self._reconciler.listeners.addresses

    def rescan_addresses(self) -> None:
        self._reconciler.listeners.rescan()

    async def rescan_addresses_and_wait(self, timeout_sec: float) -> None:
        await self._reconciler.jobs.wait(self._reconciler.listeners.rescan(), timeout_sec)

    def sockets(self, nqn: str) -> dict[Socket, bool]:
        """Where the subsystem listens here, and whether with TLS."""
        return self._reconciler.listeners.active.get(nqn, {})

    def paths(self, interfaces: dict[str, Interface]) -> dict[str, tuple[Path, ...]]:
        return self._reconciler.listeners.paths(interfaces)

    def advertise(self, paths: GroupPaths) -> None:
        """Sets what the discovery service lists."""
        self._reconciler.discovery.advertise(paths)

    # Hosts

    async def connections(self, nqn: str) -> list[Connection]:
        return await self._reconciler.connections.of(nqn)

    async def connected_hosts(self) -> Hosts:
        return await self._reconciler.connections.hosts()

    async def collect_refusals(self) -> None:
        await self._refusals.collect(await self.connected_hosts())

    def refusals(self) -> list[Refusal]:
        """As last collected, which happens every second. The latest first."""
        return self._refusals.listed

    def refusal_count(self) -> int:
        return self._refusals.total

    def closed_subsystems(self) -> set[str]:
        """Those that have hosts, of which this gateway can admit none."""
        return self._reconciler.hosts.closed_subsystems()

    async def collect_timeouts(self) -> None:
        await self._reconciler.connections.collect_timeouts()

    def timed_out(self, nqn: str, clear: bool = False) -> set[str]:
        """The hosts that were dropped for a missed keep-alive."""
        return self._reconciler.connections.timed_out(nqn, clear)

    def take_recently_lost(self) -> set[str]:
        return self._reconciler.connections.take_recently_lost()
