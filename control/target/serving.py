"""Which images this gateway serves. ANA states only tell hosts where to go: a withdrawn image refuses their I/O."""

import asyncio
import errno
import time
from collections.abc import Callable

from msgspec.structs import replace

from control.model.differences import differing
from control.model.records import Namespace
from control.model.roster import Stuck
from control.model.serving import Assignment, Draining, Moves
from control.model.state import Change
from control.target.context import Context
from control.target.jobs import Job
from control.target.rpc import TargetError

# A command, a takeover or a withdrawal that lasts longer is taken to wait for Ceph.
_STUCK_SEC = 1.25
# Thousands of withdrawals at once take longer than that, but then others keep ending.
_PROGRESS_SEC = 0.5


class Serving:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.assignment = Assignment()
        self.moves = Moves(context.state.version)
        self.on_withdrawn: Callable[[], None] = lambda: None
        # By UUID, the namespaces whose images are open.
        self._available: dict[str, Namespace] = {}
        # Those that may have I/O: from the request to serve one until its withdrawal has been confirmed.
        # Each has the ANA group in which it was last wanted here.
        self._maybe_served: dict[str, Namespace] = {}
        # Those that the target has confirmed that it serves.
        self._served: set[str] = set()
        # Since when the target has been asked to serve or withdraw each, and what calls a withdrawal off.
        self._asked: dict[str, float] = {}
        self._wanted_again: dict[str, asyncio.Future[None]] = {}
        self._last_withdrawn = 0.0
        # Those that had an old command in Ceph at the last look.
        self._with_old_commands: set[str] = set()
        # Subsystems whose hosts are told to use other gateways.
        self._detoured: frozenset[str] = frozenset()

    def job(self, uuid: str) -> Job:
        return Job(self.apply, (uuid,))

    def ana_job(self, nqn: str) -> Job:
        return Job(self.apply_ana, (nqn,))

    def note(self, change: Change, single_commit: bool) -> list[Job]:
        self.moves.note(change, self._context.state.version, single_commit)
        touched = {record.uuid.lower() for record in change.put + change.drop if isinstance(record, Namespace)}
        jobs = [self._start(uuid) for uuid in touched & self._available.keys()]
        # At once, since the next change may give the UUID to another image.
        for uuid in self._context.state.deleted_by(change):
            self._available.pop(uuid, None)
        return jobs

    def assign(self, assignment: Assignment) -> list[Job]:
        old, self.assignment = self.assignment, assignment
        changed, all_changed = differing(old.groups, assignment.groups), old.cleared != assignment.cleared
        if not (changed or all_changed):
            return []
        affected = [uuid for uuid, each in self._available.items() if all_changed or each.subsystem_nqn in changed]
        # Images before ANA states: once asked to serve, the target holds a host's I/O instead of refusing it.
        jobs = [
            self._start(uuid)
            for uuid in affected
            if self._wanted(uuid) != (uuid in self._served) or self._changing(uuid)
        ]
        return jobs + [self._context.jobs.start(self.ana_job(nqn)) for nqn in changed]

    def _start(self, uuid: str) -> Job:
        if uuid in self._maybe_served and self._wanted(uuid):
            # At once, since its job may be waiting for Ceph.
            self._maybe_served[uuid] = self._in_present_group(uuid)
            if recall := self._wanted_again.pop(uuid, None):
                recall.set_result(None)
        return self._context.jobs.start(self.job(uuid))

    def _in_present_group(self, uuid: str) -> Namespace:
        return replace(self._available[uuid], anagrpid=self._context.state.by_uuid[uuid].anagrpid)

    def _changing(self, uuid: str) -> bool:
        return self.job(uuid) in self._context.jobs.running

    def set_detoured(self, subsystems: frozenset[str]) -> None:
        """Sends these subsystems' hosts to other gateways, even for the images that are served here."""
        changed, self._detoured = self._detoured ^ subsystems, subsystems
        for nqn in changed:
            self._context.jobs.start(self.ana_job(nqn))

    def draining(self) -> Draining:
        jobs = self._context.jobs
        busy = {job.arguments[0] for job in (*jobs.running, *jobs.failures) if job.apply == self.apply}
        unwanted = [self._maybe_served[uuid] for uuid in busy & self._maybe_served.keys() if not self._wanted(uuid)]
        return Draining.of(unwanted, self._context.state.by_uuid)

    async def find_old_commands(self) -> None:
        names = await self._context.rpc.call("bdev_rbd_get_stuck", age_ms=int(_STUCK_SEC * 1000))
        self._with_old_commands = {name.removeprefix("bdev_").lower() for name in names}

    def stuck(self) -> list[Stuck]:
        now, uuids = time.monotonic(), set(self._with_old_commands)
        if now - self._last_withdrawn > _PROGRESS_SEC:
            uuids.update(uuid for uuid, since in self._asked.items() if now - since > _STUCK_SEC)
        found = ((uuid, self._maybe_served[uuid]) for uuid in uuids & self._maybe_served.keys())
        return [Stuck(each.subsystem_nqn, each.anagrpid, each.nsid, uuid) for uuid, each in found]

    async def wait(self) -> None:
        """For the changes that are under way, but those that are stuck."""
        jobs = self._context.jobs
        awaited = {job for job in jobs.running if job.apply in (self.apply, self.apply_ana)}
        while not await jobs.wait(awaited - {self.job(each.uuid) for each in self.stuck()}, _PROGRESS_SEC):
            pass

    async def offer(self, namespace: Namespace) -> None:
        self._available[namespace.uuid.lower()] = namespace
        await self._context.jobs.wait([self._start(namespace.uuid.lower())])

    async def retract(self, uuid: str) -> None:
        self._available.pop(uuid, None)
        await self._context.jobs.wait([self._context.jobs.start(self.job(uuid))])
        if error := self._context.jobs.failures.get(self.job(uuid)):
            raise error

    def _wanted(self, uuid: str) -> bool:
        available, stored = self._available.get(uuid), self._context.state.by_uuid.get(uuid)
        if not (available and stored and available.key == stored.key):
            return False
        return self.assignment.allows(stored, self.moves)

    async def apply(self, uuid: str) -> None:
        if self._wanted(uuid):
            if uuid not in self._served:
                await self._serve(uuid)
        elif uuid in self._maybe_served:
            await self._withdraw(uuid)

    async def _serve(self, uuid: str) -> None:
        namespace = self._maybe_served[uuid] = self._in_present_group(uuid)
        self._asked[uuid] = time.monotonic()
        try:
            await self._context.rpc.call("bdev_rbd_serve", name=namespace.bdev_name, fenced=self.assignment.fenced)
        finally:
            del self._asked[uuid]
        self._served.add(uuid)

    async def _withdraw(self, uuid: str) -> None:
        call, name = self._context.rpc.call, self._maybe_served[uuid].bdev_name
        self._served.discard(uuid)
        # One that keeps failing is stuck too.
        self._asked.setdefault(uuid, time.monotonic())
        withdrawal = call("bdev_rbd_withdraw", name=name)
        recall = self._wanted_again[uuid] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait((withdrawal, recall), return_when=asyncio.FIRST_COMPLETED)
            if not withdrawal.done():
                await call("bdev_rbd_call_off_withdrawal", name=name)
            await withdrawal
        except TargetError as error:
            if error.target_code == errno.ECANCELED:
                # The job runs again, since `_start` has asked for that.
                return
            raise
        finally:
            withdrawal.cancel()
            self._wanted_again.pop(uuid, None)
        del self._maybe_served[uuid], self._asked[uuid]
        self._last_withdrawn = time.monotonic()
        self.on_withdrawn()

    async def apply_ana(self, nqn: str) -> None:
        if live := self._context.usable(nqn):
            groups = () if nqn in self._detoured else self.assignment.groups.get(nqn, ())
            optimized = sorted(group for group in groups if group <= live.identity[1])
            await self._context.rpc.call("gateway_set_ana", nqn=nqn, optimized=optimized)
