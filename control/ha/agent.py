"""Drives the decider with real heartbeats, blocklists and gates, for one incarnation."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from control.ha.decider import Decider, Fenced
from control.ha.reporter import Reporter
from control.model.errors import GatewayError
from control.model.roster import Fence, Member, Path, Roster
from control.store.blocklist import Blocklist
from control.store.bulletin import Hint
from control.store.roster import RosterStore
from control.target.reconciler import Reconciler

log = logging.getLogger(__name__)

_LOOK_SEC = 0.125
_LONE_LOOK_SEC = 1
_LINK_SCAN_SEC = 0.5
_PROBE_SEC = 0.5
_PORT_IDS_PER_GATEWAY = 256


class Agent:
    def __init__(
        self, name: str, incarnation: str, rosters: RosterStore, blocklist: Blocklist, reconciler: Reconciler
    ) -> None:
        self.decider = Decider(name, incarnation)
        self.reporter = Reporter(name, reconciler)
        self.last_look = time.monotonic()
        self._incarnation = incarnation
        self._rosters = rosters
        self._blocklist = blocklist
        self._reconciler = reconciler
        self._woken = asyncio.Event()
        self._stepped = asyncio.Event()
        self._errands: dict[Hashable, asyncio.Task[None]] = {}
        self._links_scanned = 0.0
        self._advertised = -1
        reconciler.on_change = reconciler.gates.on_closed = self.wake

    def wake(self) -> None:
        self._woken.set()

    def take_hint(self, hint: Hint) -> None:
        if not hint.version:
            self.wake()

    async def run(self) -> None:
        """Ends only by raising Fenced."""
        complaint = ""
        try:
            while True:
                self._woken.clear()
                try:
                    await self._step()
                    complaint = ""
                except GatewayError as error:
                    if complaint != (complaint := str(error)):
                        log.warning("%s", error)
                await self._rest()
        finally:
            for errand in self._errands.values():
                errand.cancel()

    async def until_in_place(self) -> None:
        """Returns when ownership has followed everything that has happened here, and the target has too."""
        jobs, gates = self._reconciler.jobs, self._reconciler.gates
        self.wake()
        while True:
            self._stepped.clear()
            await self._stepped.wait()
            if self.decider.is_in_place() and not self.reporter.is_counting(self.decider.roster):
                break
        await jobs.wait([job for job in jobs.running if job.apply in (gates.apply, gates.apply_ana)])

    async def _rest(self) -> None:
        roster = self.decider.roster
        pause = _LOOK_SEC if len(roster.live()) > 1 or roster.fencing() else _LONE_LOOK_SEC
        if deadline := self.decider.next_deadline():
            pause = min(pause, max(deadline - time.monotonic(), 0.01))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(pause):
                await self._woken.wait()

    async def _step(self) -> None:
        decider, gates = self.decider, self._reconciler.gates
        sight = await self._rosters.look()
        now = self.last_look = time.monotonic()
        if all(member.incarnation != self._incarnation for member in sight.roster.live()):
            raise Fenced
        if now - self._links_scanned > _LINK_SCAN_SEC:
            self._links_scanned = now
            self.reporter.scan_links()
        decider.observe(sight, self.reporter.local(sight.roster), now)
        gates.set_grant(decider.grant())
        proposal = decider.propose(gates.draining(), now)
        self._start_errands()
        self._advertise(sight.roster)
        self._stepped.set()
        if proposal:
            if await self._rosters.swap(sight.roster, proposal):
                for fence in proposal.fences:
                    if all(fence.incarnation != earlier.incarnation for earlier in sight.roster.fences):
                        log.warning("Fencing incarnation %s (Ceph clients %s)", fence.incarnation, fence.clients)
            self.wake()

    def _start_errands(self) -> None:
        decider = self.decider
        for fence in decider.to_blocklist():
            self._errand(fence.incarnation, self._fence, fence)
        for peer in decider.late_peers():
            self._errand(peer.name, self._probe, peer)
        if decider.mapped < decider.roster.fences_done:
            self._errand("map", self._fetch_osdmap, decider.roster.fences_done)
        if decider.wanted_version() > self._reconciler.shop.store.state.version:
            self._errand("configuration", self._reconciler.shop.store.fresh)
        self._errand("hosts", self._count_hosts, decider.roster)

    def _errand(self, key: Hashable, work: Callable[..., Coroutine[Any, Any, Any]], *arguments: Any) -> None:
        """Slow calls run beside the loop, one of a kind at a time, and are started again while they are needed."""

        async def run() -> None:
            try:
                await work(*arguments)
            except GatewayError as error:
                log.warning("%s", error)
                await asyncio.sleep(1)
            finally:
                del self._errands[work.__name__, key]

        if (work.__name__, key) not in self._errands:
            self._errands[work.__name__, key] = asyncio.create_task(run())

    async def _fence(self, fence: Fence) -> None:
        await self._blocklist.add(fence)
        self.decider.blocklisted.add(fence.incarnation)
        self.wake()

    async def _fetch_osdmap(self, fences_done: int) -> None:
        await self._reconciler.shop.rpc.call("rbd_wait_for_osdmap")
        self.decider.mapped = fences_done
        self.wake()

    async def _count_hosts(self, roster: Roster) -> None:
        if await self.reporter.count_hosts(roster):
            self.wake()

    async def _probe(self, peer: Member) -> None:
        """A refused connection only brings the claim forward: the fence and the lease still make it safe."""
        sockets = (path.socket for paths in peer.report.paths.values() for path in paths)
        path = next((socket for socket in sockets if socket.transport == "TCP"), None)
        try:
            if path:
                async with asyncio.timeout(_PROBE_SEC):
                    _, writer = await asyncio.open_connection(path.address, path.port)
                writer.close()
        except ConnectionRefusedError:
            self.decider.refused.add(peer.incarnation)
            self.wake()
        except OSError:
            pass
        await asyncio.sleep(_PROBE_SEC)

    def _advertise(self, roster: Roster) -> None:
        if roster.generation == self._advertised:
            return
        self._advertised = roster.generation
        paths: dict[str, dict[int, Path]] = {}
        for member in roster.live():
            for nqn, own in member.report.paths.items():
                paths.setdefault(nqn, {}).update(enumerate(own, member.group_id * _PORT_IDS_PER_GATEWAY))
        self._reconciler.discovery.advertise(paths)
