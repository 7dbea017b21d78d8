"""Which images may do I/O here. ANA states tell hosts where to go; the gates in the target enforce it."""

from collections.abc import Callable

from control.model.records import Namespace
from control.model.serving import Grant, Moves
from control.model.state import Change
from control.target.jobs import Job
from control.target.subsystems import Workshop


class Gates:
    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        self.grant = Grant()
        self.moves = Moves(shop.store.state.version)
        self.on_closed: Callable[[], None] = lambda: None
        # By UUID, the namespaces whose images are open, and those that may have I/O.
        self._available: dict[str, Namespace] = {}
        self.opened: dict[str, Namespace] = {}
        self._serving: set[str] = set()
        self._detoured: frozenset[str] = frozenset()

    def job(self, uuid: str) -> Job:
        return Job(self.apply, (uuid,))

    def ana_job(self, nqn: str) -> Job:
        return Job(self.apply_ana, (nqn,))

    def note(self, change: Change, single_commit: bool) -> list[Job]:
        self.moves.note(change, self._shop.store.state.version, single_commit)
        touched = {record.uuid.lower() for record in change.put + change.drop if isinstance(record, Namespace)}
        return [self._shop.jobs.start(self.job(uuid)) for uuid in touched & self._available.keys()]

    def set_grant(self, grant: Grant) -> list[Job]:
        old, self.grant = self.grant, grant
        changed = {
            nqn for nqn in old.groups.keys() | grant.groups.keys() if old.groups.get(nqn) != grant.groups.get(nqn)
        }
        if not changed and old.cleared == grant.cleared:
            return []
        # Gates first: from then on the target holds a host's I/O instead of refusing it.
        jobs = [
            self.job(uuid)
            for uuid in self._available
            if self._wanted(uuid) != (uuid in self._serving) or self._moving(uuid)
        ]
        return [self._shop.jobs.start(job) for job in jobs + [self.ana_job(nqn) for nqn in changed]]

    def _moving(self, uuid: str) -> bool:
        return self.job(uuid) in self._shop.jobs.running

    def set_detoured(self, subsystems: frozenset[str]) -> None:
        """Sends these subsystems' hosts to other gateways, whatever the gates say."""
        changed, self._detoured = self._detoured ^ subsystems, subsystems
        for nqn in changed:
            self._shop.jobs.start(self.ana_job(nqn))

    def draining(self) -> frozenset[str]:
        """The subsystems in which an image may still have I/O that the grant does not allow."""
        jobs = self._shop.jobs
        busy = (job.arguments[0] for job in (*jobs.running, *jobs.failures) if job.apply == self.apply)
        return frozenset(
            self.opened[uuid].subsystem_nqn for uuid in busy if uuid in self.opened and not self._wanted(uuid)
        )

    async def offer(self, namespace: Namespace) -> None:
        self._available[namespace.uuid.lower()] = namespace
        await self._shop.jobs.wait([self._shop.jobs.start(self.job(namespace.uuid.lower()))])

    async def retract(self, uuid: str) -> None:
        self._available.pop(uuid, None)
        await self._shop.jobs.wait([self._shop.jobs.start(self.job(uuid))])
        if error := self._shop.jobs.failures.get(self.job(uuid)):
            raise error

    def _wanted(self, uuid: str) -> bool:
        available, stored = self._available.get(uuid), self._shop.store.state.by_uuid.get(uuid)
        if not (available and stored and (available.key, available.image) == (stored.key, stored.image)):
            return False
        return self.grant.allows(stored, self.moves)

    async def apply(self, uuid: str) -> None:
        call = self._shop.rpc.call
        if self._wanted(uuid):
            if uuid not in self._serving:
                namespace = self.opened[uuid] = self._available[uuid]
                await call("bdev_rbd_serve", name=namespace.bdev_name, fenced=self.grant.fenced)
                self._serving.add(uuid)
        elif uuid in self.opened:
            self._serving.discard(uuid)
            await call("bdev_rbd_withdraw", name=self.opened[uuid].bdev_name)
            del self.opened[uuid]
            self.on_closed()

    async def apply_ana(self, nqn: str) -> None:
        if live := self._shop.usable(nqn):
            groups = () if nqn in self._detoured else self.grant.groups.get(nqn, ())
            optimized = sorted(group for group in groups if group <= live.identity[1])
            await self._shop.rpc.call("gateway_set_ana", nqn=nqn, optimized=optimized)
