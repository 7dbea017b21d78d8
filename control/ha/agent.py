"""Drives the decider with real heartbeats, blocklists and the target, for one incarnation."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from control.ha.decider import Decider, Fenced
from control.ha.regrouping import Corrections, Regrouping, correct
from control.ha.reporter import Reporter
from control.logs import Complaints
from control.model.errors import GatewayError
from control.model.roster import Fence, Member, Roster
from control.store.blocklist import Blocklist
from control.store.bulletin import Hint
from control.store.census import Census
from control.store.configuration import Store
from control.store.events import Events
from control.store.monitor import Registration
from control.store.pins import Pins
from control.store.roster import RosterStore
from control.target.running import RunningTarget

log = logging.getLogger(__name__)

_LOOK_SEC = 0.125
_LONE_LOOK_SEC = 1
_LINK_SCAN_SEC = 0.5
_PROBE_SEC = 0.5
_PORT_IDS_PER_GATEWAY = 256


class Agent:
    def __init__(
        self,
        name: str,
        incarnation: str,
        store: Store,
        rosters: RosterStore,
        blocklist: Blocklist,
        census: Census,
        pins: Pins,
        events: Events,
        target: RunningTarget,
    ) -> None:
        self._decider = Decider(name, incarnation)
        self._reporter = Reporter(name, store, census, target)
        self._incarnation = incarnation
        self._rosters = rosters
        self._blocklist = blocklist
        self._pins = pins
        self._events = events
        self._regrouping = Regrouping()
        self._store = store
        self._target = target
        self._woken = asyncio.Event()
        self._stepped = asyncio.Event()
        self._background: dict[Hashable, asyncio.Task[None]] = {}
        self._links_scanned = 0.0
        self._advertised = -1
        self.unclaimed: list[Member] = []
        target.on_change(self.wake)

    def wake(self) -> None:
        self._woken.set()

    def set_registration(self, registration: Registration | None) -> None:
        self._reporter.registration = registration

    def report_started(self) -> None:
        self._reporter.starting = False

    def report_restart(self, failure: str) -> None:
        self._reporter.note_restart(failure)

    def report_stopping(self) -> None:
        self._reporter.stopping = True

    def steer_hosts(self, cut_off: bool) -> None:
        """Cut off from Ceph, we cannot learn that a peer has taken over, so we assume it."""
        peers = self._decider.peers() if cut_off else []
        self._target.set_detoured(frozenset(nqn for peer in peers for nqn in peer.report.paths))

    def take_hint(self, hint: Hint) -> None:
        if not hint.version:
            self.wake()

    async def run(self) -> None:
        """Ends only by raising Fenced."""
        complaints = Complaints(log)
        try:
            while True:
                self._woken.clear()
                try:
                    await self._step()
                    complaints.clear()
                except GatewayError as error:
                    complaints.note(error)
                await self._rest()
        finally:
            for task in self._background.values():
                task.cancel()

    async def until_in_place(self) -> None:
        """Returns when ownership has followed everything that has happened here, and the target has too."""
        self.wake()
        while True:
            self._stepped.clear()
            await self._stepped.wait()
            if self._decider.is_in_place() and not self._reporter.is_counting(self._decider.roster):
                break
        await self._target.wait_assigned()

    async def _rest(self) -> None:
        roster = self._decider.roster
        pause = _LOOK_SEC if len(roster.live()) > 1 or roster.fencing() else _LONE_LOOK_SEC
        if deadline := self._decider.next_deadline():
            pause = min(pause, max(deadline - time.monotonic(), 0.01))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(pause):
                await self._woken.wait()

    async def _step(self) -> None:
        decider = self._decider
        observation = await self._rosters.look()
        now = time.monotonic()
        if all(member.incarnation != self._incarnation for member in observation.roster.live()):
            raise Fenced
        if now - self._links_scanned > _LINK_SCAN_SEC:
            self._links_scanned = now
            self._reporter.scan_links()
        stuck = self._target.stuck()
        local = self._reporter.local(observation.roster)
        decider.observe(observation, dataclasses.replace(local, stuck=stuck, regrouping=self._regrouping.causes()), now)
        self._target.assign(decider.assignment())
        draining = self._target.draining()
        proposal = decider.propose(draining, now)
        undo, redo = self._regrouping.follow(self._store.state.by_uuid, stuck, draining.uuids, now)
        if undo or redo:
            self._in_background("groups", self._regroup, undo, redo)
        self._start_slow_calls()
        self._advertise(observation.roster)
        self._stepped.set()
        if proposal:
            if await self._rosters.swap(observation.roster, proposal):
                for fence in proposal.fences:
                    if all(fence.incarnation != earlier.incarnation for earlier in observation.roster.fences):
                        self._note_claim(observation.roster.members[fence.gateway], fence)
            self.wake()

    def _note_claim(self, member: Member, fence: Fence) -> None:
        if member.incarnation == self._incarnation:
            why = "it cannot drain a namespace that only a peer can serve to its hosts"
        else:
            why = self._decider.failure_of(member)
        log.warning("Fencing incarnation %s (Ceph clients %s): %s", fence.incarnation, fence.clients, why)
        self._events.record("fence", f"Fencing {member.name}: {why}")

    def _start_slow_calls(self) -> None:
        decider = self._decider
        for fence in decider.to_blocklist():
            self._in_background(fence.incarnation, self._fence, fence)
        self.unclaimed = decider.to_retire()
        if self.unclaimed:
            self._in_background("monitor", self._reach_monitor)
        for peer in decider.late_peers():
            self._in_background(peer.name, self._probe, peer)
        if decider.mapped < decider.roster.fences_done:
            self._in_background("map", self._fetch_osdmap, decider.roster.fences_done)
        if decider.wanted_version() > self._store.state.version:
            self._in_background("configuration", self._store.fresh)
        self._in_background("hosts", self._survey_hosts, decider.roster)

    def _in_background(self, key: Hashable, work: Callable[..., Coroutine[Any, Any, Any]], *arguments: Any) -> None:
        """Slow calls run beside the loop, one of a kind at a time, and are started again while they are needed."""

        async def run() -> None:
            try:
                await work(*arguments)
            except GatewayError as error:
                log.warning("%s", error)
                await asyncio.sleep(1)
            finally:
                del self._background[work.__name__, key]

        if (work.__name__, key) not in self._background:
            self._background[work.__name__, key] = asyncio.create_task(run())

    async def _fence(self, fence: Fence) -> None:
        await self._blocklist.add(fence)
        self._decider.blocklisted.add(fence.incarnation)
        self.wake()

    async def _reach_monitor(self) -> None:
        await self._blocklist.until_available()
        self._decider.monitor_answered = True
        self.wake()

    async def _regroup(self, undo: Corrections, redo: Corrections) -> None:
        if undo:
            self._regrouping.note_undone(undo, await self._store.commit(lambda state: correct(state.by_uuid, undo)))
            return
        # The balancer makes its own moves again, if it still wants them, and the operator may have taken one back.
        pinned = await self._pins.groups()
        for uuid, (_, goal) in list(redo.items()):
            if uuid not in pinned or pinned[uuid] not in (None, goal):
                self._regrouping.forget(uuid)
                del redo[uuid]
        await self._store.commit(lambda state: correct(state.by_uuid, redo))

    async def _fetch_osdmap(self, fences_done: int) -> None:
        await self._target.call("rbd_wait_for_osdmap")
        self._decider.mapped = fences_done
        self.wake()

    async def _survey_hosts(self, roster: Roster) -> None:
        if await self._reporter.survey_hosts(roster):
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
            self._decider.refused.add(peer.incarnation)
            self.wake()
        except OSError:
            pass
        await asyncio.sleep(_PROBE_SEC)

    def _advertise(self, roster: Roster) -> None:
        if roster.generation != self._advertised:
            self._advertised = roster.generation
            self._target.advertise({m.group_id * _PORT_IDS_PER_GATEWAY: m.report.paths for m in roster.live()})
