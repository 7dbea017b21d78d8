"""Which images this gateway serves. ANA states only tell hosts where to go: a withdrawn image refuses their I/O."""

from collections.abc import Callable

from control.model.records import Namespace
from control.model.serving import Assignment, Moves
from control.model.state import Change
from control.target.context import Context
from control.target.jobs import Job


class Serving:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.assignment = Assignment()
        self.moves = Moves(context.state.version)
        self.on_withdrawn: Callable[[], None] = lambda: None
        # By UUID, the namespaces whose images are open.
        self._available: dict[str, Namespace] = {}
        # Those that may have I/O: from the request to serve one until its withdrawal has been confirmed.
        self._maybe_served: dict[str, Namespace] = {}
        # Those that the target has confirmed that it serves.
        self._served: set[str] = set()
        # Subsystems whose hosts are told to use other gateways.
        self._detoured: frozenset[str] = frozenset()

    def job(self, uuid: str) -> Job:
        return Job(self.apply, (uuid,))

    def ana_job(self, nqn: str) -> Job:
        return Job(self.apply_ana, (nqn,))

    def note(self, change: Change, single_commit: bool) -> list[Job]:
        self.moves.note(change, self._context.state.version, single_commit)
        touched = {record.uuid.lower() for record in change.put + change.drop if isinstance(record, Namespace)}
        jobs = [self._context.jobs.start(self.job(uuid)) for uuid in touched & self._available.keys()]
        # At once, since the next change may give the UUID to another image.
        for uuid in self._context.state.deleted_by(change):
            self._available.pop(uuid, None)
        return jobs

    def assign(self, assignment: Assignment) -> list[Job]:
        old, self.assignment = self.assignment, assignment
        changed = {
            nqn
            for nqn in old.groups.keys() | assignment.groups.keys()
            if old.groups.get(nqn) != assignment.groups.get(nqn)
        }
        if not changed and old.cleared == assignment.cleared:
            return []
        # Images before ANA states: once asked to serve, the target holds a host's I/O instead of refusing it.
        jobs = [
            self.job(uuid)
            for uuid in self._available
            if self._wanted(uuid) != (uuid in self._served) or self._changing(uuid)
        ]
        return [self._context.jobs.start(job) for job in jobs + [self.ana_job(nqn) for nqn in changed]]

    def _changing(self, uuid: str) -> bool:
        return self.job(uuid) in self._context.jobs.running

    def set_detoured(self, subsystems: frozenset[str]) -> None:
        """Sends these subsystems' hosts to other gateways, even for the images that are served here."""
        changed, self._detoured = self._detoured ^ subsystems, subsystems
        for nqn in changed:
            self._context.jobs.start(self.ana_job(nqn))

    def draining(self) -> frozenset[str]:
        """The subsystems in which an image may still have I/O that the assignment does not allow."""
        jobs = self._context.jobs
        busy = (job.arguments[0] for job in (*jobs.running, *jobs.failures) if job.apply == self.apply)
        return frozenset(
            self._maybe_served[uuid].subsystem_nqn
            for uuid in busy
            if uuid in self._maybe_served and not self._wanted(uuid)
        )

    async def wait(self) -> None:
        jobs = self._context.jobs
        await jobs.wait([job for job in jobs.running if job.apply in (self.apply, self.apply_ana)])

    async def offer(self, namespace: Namespace) -> None:
        self._available[namespace.uuid.lower()] = namespace
        await self._context.jobs.wait([self._context.jobs.start(self.job(namespace.uuid.lower()))])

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
        call = self._context.rpc.call
        if self._wanted(uuid):
            if uuid not in self._served:
                namespace = self._maybe_served[uuid] = self._available[uuid]
                await call("bdev_rbd_serve", name=namespace.bdev_name, fenced=self.assignment.fenced)
                self._served.add(uuid)
        elif uuid in self._maybe_served:
            self._served.discard(uuid)
            await call("bdev_rbd_withdraw", name=self._maybe_served[uuid].bdev_name)
            del self._maybe_served[uuid]
            self.on_withdrawn()

    async def apply_ana(self, nqn: str) -> None:
        if live := self._context.usable(nqn):
            groups = () if nqn in self._detoured else self.assignment.groups.get(nqn, ())
            optimized = sorted(group for group in groups if group <= live.identity[1])
            await self._context.rpc.call("gateway_set_ana", nqn=nqn, optimized=optimized)
