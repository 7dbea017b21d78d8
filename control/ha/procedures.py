"""Carries rollbacks and migrations out. The stored step says what to do next, so any gateway can go on after a crash.

    rollback:   checking -> PREPARING -> ROLLING_BACK -> cleaning
    migration:  checking -> PREPARING -> copying      -> cleaning

In the steps in capitals every gateway keeps the image closed, so a worker connects to Ceph before them. Until
`preparing` is over nothing has changed, and an error calls the procedure off. After that it is tried until it
succeeds.
"""

import asyncio
import contextlib
import errno
import logging
import math
import time
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import replace

from control.ha import membership
from control.ha.node import Node
from control.model.errors import GatewayError, require
from control.model.records import Image, ImageSpec, Namespace, Procedure
from control.model.roster import Roster
from control.model.rules import procedures as rules
from control.model.rules.procedures import Superseded
from control.model.state import Change
from control.store.ceph import Threads, ceph_errors, connect
from control.store.procedures import Steps

log = logging.getLogger(__name__)

_LOOK_SEC = 0.25
_RETRY_SEC = 5
# As long as ext4 and most databases let pass between writes, if they have any to make.
_QUIET_SEC = 5
# From the end of that time until the hosts are stopped. Nobody would notice them write in between.
_UNWATCHED_SEC = 2
# Hosts wait while the image is being closed and prepared. All three together stay below their usual time-out of 30 s.
_CONNECT_SEC = 6
_CLOSE_SEC = 8
_PREPARE_SEC = 15
_PROGRESS_SEC = 1
_ROSTER_WAIT_SEC = 1
_REVOCABLE = ("checking", "preparing")


def _is_due(roster: Roster, name: str, namespace: Namespace, procedure: Procedure) -> bool:
    """Whether it falls to this gateway: the one that serves the namespace, once an earlier worker is fenced."""
    live = {member.incarnation: member.name for member in roster.live() if member.binds_images}
    if procedure.worker in live:
        return live[procedure.worker] == name
    if any(fence.incarnation == procedure.worker and not fence.done for fence in roster.fences):
        return False
    owner = roster.owners.get(namespace.subsystem_nqn, {}).get(namespace.anagrpid)
    return name == (owner if owner in live.values() else next(iter(live.values()), None))


class Procedures:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._threads = Threads("procedure", 1024)
        self._workers: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._begun = asyncio.Event()

    async def run(self) -> None:
        self._node.store.observers.append(self._observe)
        while True:
            self._begun.clear()
            waiting = [each for each in self._node.store.state.by_uuid.values() if each.under_way]
            for namespace in waiting:
                self._start_if_due(namespace)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._begun.wait(), _LOOK_SEC if waiting else None)

    def _observe(self, change: Change, _single_commit: bool) -> None:
        if any(isinstance(record, Namespace) and record.under_way for record in change.put):
            self._begun.set()

    def _start_if_due(self, namespace: Namespace) -> None:
        node, procedure = self._node, namespace.under_way
        if not (procedure and node.restored and _is_due(node.roster, node.name, namespace, procedure)):
            return
        incarnation = node.roster.members[node.name].incarnation
        if (key := (procedure.id, incarnation)) not in self._workers:
            self._workers[key] = asyncio.create_task(_Worker(node, self._threads, namespace, incarnation).run())
            self._workers[key].add_done_callback(lambda _: self._workers.pop(key))


class _Worker:
    def __init__(self, node: Node, threads: Threads, namespace: Namespace, incarnation: str) -> None:
        assert namespace.procedure
        self._node, self._threads, self._incarnation = node, threads, incarnation
        self._namespace, self._uuid = namespace, namespace.uuid.lower()
        self._procedure = namespace.procedure
        self._may_be_half_rolled_back = self._procedure.step == "rolling_back"

    async def run(self) -> None:
        try:
            # A roster that is newer than the record, or a worker that has only just joined would pass for dead.
            roster = (await self._node.rosters.look()).roster
            if _is_due(roster, self._node.name, self._namespace, self._procedure):
                await self._advance(worker=self._incarnation)
                async with contextlib.AsyncExitStack() as stack:
                    await self._finish(Steps(self._node.images, await self._connect(stack)))
        except Superseded:
            pass
        except Exception as error:  # Another worker is started in its place.
            log.warning("The %s of %s: %s", self._procedure.kind, self._procedure.image, error)
            await asyncio.sleep(_RETRY_SEC)

    async def _connect(self, stack: contextlib.AsyncExitStack) -> Any:
        """A new client needs a monitor. Hosts do not, so they must not wait for one."""
        connecting = asyncio.create_task(stack.enter_async_context(self._fenced_client()))
        connected = (await asyncio.wait([connecting], timeout=_CONNECT_SEC))[0] and not connecting.exception()
        try:
            if not connected and self._procedure.step in _REVOCABLE:
                async with self._failure_noted():
                    raise GatewayError(errno.ETIMEDOUT, "Cannot connect to a Ceph monitor")
        finally:
            await asyncio.wait([connecting])
        return connecting.result()

    @contextlib.asynccontextmanager
    async def _fenced_client(self) -> AsyncIterator[Any]:
        node = self._node
        client = await self._threads(connect, node.config)
        address = client.get_addrs()

        def forget(roster: Roster) -> Roster:
            me = roster.members[node.name]
            return membership.update(roster, node.name, clients=tuple(each for each in me.clients if each != address))

        try:
            await node.record_client(self._incarnation, address)
            # That has the blocklisting of an earlier worker.
            with ceph_errors("fetch the OSD map"):
                await self._threads(client.wait_for_latest_osdmap)
            yield client
        finally:
            # A cancellation leaves a thread using the client, and comes only as the process ends.
            if not (task := asyncio.current_task()) or not task.cancelling():
                await self._threads(client.shutdown)
                await node.rosters.amend(forget)

    async def _advance(self, record: dict[str, str] | None = None, **fields: Any) -> None:
        new = replace(self._procedure, **fields)
        await self._store(new, record or {})
        self._procedure = new

    async def _store(self, new: Procedure | None, record: dict[str, str]) -> None:
        await self._node.store.commit(lambda state: rules.advance(state, self._uuid, self._procedure, new, **record))

    async def _finish(self, steps: Steps) -> None:
        while self._procedure.step != "cleaning":
            async with self._failure_noted():
                if self._procedure.step == "checking":
                    await self._check()
                elif self._procedure.step == "preparing":
                    await self._prepare(steps)
                elif self._procedure.step == "rolling_back":
                    await self._roll_back(steps)
                else:
                    await self._copy(steps)
        while True:
            async with self._failure_noted():
                return await self._clean(steps)

    @contextlib.asynccontextmanager
    async def _failure_noted(self) -> AsyncIterator[None]:
        try:
            yield
        except Superseded:
            raise
        except Exception as fault:  # A fault of ours must not keep the image closed either.
            error = fault if isinstance(fault, GatewayError) else GatewayError.internal(fault)
            if error is not fault:
                log.exception("Internal error in the %s of %s", self._procedure.kind, self._procedure.image)
            # Being fenced is no fault of the procedure. But hosts must not wait for the roster's OSD to say so.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ROSTER_WAIT_SEC):
                    await self._node.rosters.look()
            me = self._node.roster.members.get(self._node.name)
            if not (me and me.incarnation == self._incarnation and self._node.target):
                raise Superseded from None
            if self._procedure.step in _REVOCABLE:
                await self._call_off(error)
            else:
                await self._advance(error=str(error))
                await asyncio.sleep(_RETRY_SEC)

    async def _call_off(self, error: GatewayError) -> None:
        await self._advance(step="cleaning", failure=f"{error}. The disk is as it was", failure_code=error.code)
        self._record("was called off", str(error))

    def _record(self, outcome: str, error: str) -> None:
        """The call that began it is in the history as a success."""
        what = f"The {self._procedure.kind} of {self._namespace.subsystem_nqn}/{self._namespace.nsid}"
        self._node.events.record("volume", f"{what} {outcome}", error=error)

    async def _check(self) -> None:
        deadline = self._procedure.deadline
        if self._procedure.snapshot and not self._procedure.force:
            await self._check_quiet()
            deadline = min(deadline, math.ceil(time.time() + _UNWATCHED_SEC))
        self._require_timely()
        await self._advance(step="preparing", deadline=deadline)

    def _require_timely(self) -> None:
        """Any commit can land late. By then the disk may be mounted again, and have writes that nobody gave up."""
        late = self._procedure.snapshot and time.time() > self._procedure.deadline
        why = "It could not begin in time: Ceph was slow, a gateway failed, or the gateways' clocks differ"
        require(not late, why, errno.ETIMEDOUT)

    async def _check_quiet(self) -> None:
        running, advice = self._node.running(), "stop them, or use --force"

        async def changes() -> int:
            (info,) = await running.call("bdev_rbd_get_images", name=self._namespace.bdev_name)
            return int(info["changes"])

        before = await changes()
        for _ in range(_QUIET_SEC):
            await asyncio.sleep(1)
            require(await changes() == before, f"Hosts are writing: {advice}", errno.EBUSY)
        # A host whose writes are stuck sends no more.
        for each in await running.in_flight("namespace", self._namespace.subsystem_nqn):
            stuck = each.uuid == self._uuid and each.age_ms >= 1000 * _QUIET_SEC
            require(not stuck, f"Hosts wait for their I/O: {advice}", errno.EBUSY)

    async def _await_closing(self) -> None:
        """An open image is watched. A gateway that opens it later reads the configuration before it serves it."""
        images, image = self._node.images, self._procedure.image
        watchers: dict[int, str] = {}
        try:
            async with asyncio.timeout(_CLOSE_SEC):
                while (watchers := await images.threads(images.watchers, image)) or self._node.roster.fencing():
                    await asyncio.sleep(0.02)
        except TimeoutError:
            users = ", ".join(watchers.values()) or "a gateway, or Ceph does not answer"
            raise GatewayError(errno.EBUSY, f"Image {image} is still held open by {users}") from None

    async def _prepare(self, steps: Steps) -> None:
        procedure, images = self._procedure, self._node.images

        def prepare() -> Image | None:
            steps.take_snapshot(procedure)
            if not procedure.destination:
                return None
            destination = steps.create_destination(procedure, procedure.destination)
            # The mark is what binds the namespace to the new image.
            images.claim(destination, self._namespace)
            return destination

        self._require_timely()
        await self._await_closing()
        preparation = asyncio.create_task(self._threads(prepare))
        if not (await asyncio.wait([preparation], timeout=_PREPARE_SEC))[0]:
            try:
                await self._call_off(GatewayError(errno.ETIMEDOUT, "Ceph does not answer: a pool may be full or down"))
            finally:
                # What it still makes has to be cleaned up too.
                await asyncio.gather(preparation, return_exceptions=True)
        elif destination := preparation.result():
            names = _record_fields(destination.spec, procedure.data_pool)
            await self._advance(names, step="copying", destination_id=destination.id)
        else:
            await self._advance(step="rolling_back")

    async def _roll_back(self, steps: Steps) -> None:
        if self._procedure.error:
            # That permits a deletion, after which the image could be exported anew while we still change it.
            await self._advance(error="")
        if self._may_be_half_rolled_back:
            await self._threads(steps.rebuild_object_map, self._procedure.image)
        self._may_be_half_rolled_back = True
        if await self._threads(steps.roll_back, self._procedure):
            await self._advance(step="cleaning")
        else:
            await self._call_off(GatewayError(errno.ENOENT, "The snapshot has been removed"))

    async def _copy(self, steps: Steps) -> None:
        percent = self._procedure.percent

        def on_progress(done: int, total: int) -> int:
            nonlocal percent
            percent = max(percent, 100 * done // max(total, 1))
            return 0

        # Stores the new binding, which the record stops vouching for when the procedure ends.
        if namespace := self._node.store.state.by_uuid.get(self._uuid):
            await self._node.bindings.look_up(namespace)
        await self._threads(steps.retire_source, self._procedure, self._namespace.uuid)
        copying = asyncio.create_task(self._threads(steps.copy, self._procedure.new_image, on_progress))
        try:
            while not (await asyncio.wait([copying], timeout=_PROGRESS_SEC))[0]:
                if percent != self._procedure.percent:
                    await self._advance(percent=percent, error="")
        except (GatewayError, Superseded):
            await asyncio.gather(copying, return_exceptions=True)
            raise
        copying.result()
        await self._advance(step="cleaning", percent=100, error="")

    async def _clean(self, steps: Steps) -> None:
        procedure = self._procedure
        if procedure.destination_id:
            await self._threads(steps.drop_snapshot, procedure, procedure.new_image)
            if not await self._threads(steps.remove_source, procedure, procedure.new_image):
                kept = f"The disk has moved, but its old image (ID {procedure.image.id.id}) is in use and was kept"
                procedure = replace(procedure, failure=kept, failure_code=errno.EBUSY)
        else:
            if procedure.destination:
                await self._threads(steps.discard_destination, procedure, procedure.destination)
            await self._threads(steps.drop_snapshot, procedure, procedure.image)
        await self._store(replace(procedure, step="failed", error="") if procedure.failure else None, {})
        if not self._procedure.failure:
            self._record("has ended", procedure.failure)


def _record_fields(spec: ImageSpec, data_pool: str) -> dict[str, str]:
    return {"rbd_pool_name": spec.pool, "rbd_image_name": spec.name, "rbd_data_pool_name": data_pool}
