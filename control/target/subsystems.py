"""Subsystems in the target."""

import errno
from collections.abc import Callable

from control.model.errors import require
from control.model.records import Subsystem
from control.model.roster import controller_ids
from control.target.context import Context, LiveSubsystem
from control.target.jobs import Job

_NO_PROGRESS_SEC = 3


class Subsystems:
    def __init__(
        self,
        context: Context,
        group_id: int,
        start_contents: Callable[[str], list[Job]],
        start_listeners: Callable[[str], list[Job]],
    ) -> None:
        self._context = context
        self._controller_ids = controller_ids(group_id)
        self._start_contents = start_contents
        self._start_listeners = start_listeners

    def job(self, nqn: str) -> Job:
        return Job(self.apply, (nqn,))

    async def apply(self, nqn: str) -> None:
        context = self._context
        wanted = context.state.scope(nqn).get(Subsystem)
        identity = (wanted.serial_number, wanted.max_namespaces, wanted.model) if wanted else None
        if (live := context.subsystems.get(nqn)) and (live.closing or live.identity != identity):
            await self._remove(nqn, live)
        if identity and nqn not in context.subsystems:
            await self._create(nqn, identity)

    async def _create(self, nqn: str, identity: tuple[str, int, str]) -> None:
        context = self._context
        await context.rpc.call(
            "nvmf_create_subsystem",
            nqn=nqn,
            serial_number=identity[0],
            max_namespaces=identity[1],
            model_number=identity[2],
            min_cntlid=self._controller_ids[0],
            max_cntlid=self._controller_ids[-1],
            ana_reporting=True,
        )
        live = context.subsystems[nqn] = LiveSubsystem(identity)
        # A host that reconnects and finds a namespace missing drops the disk, so listeners come last. They do not
        # wait for an image that hangs.
        contents, limit = self._start_contents(nqn), context.images_opened + len(context.state.by_uuid)
        while True:
            # Wait on for as long as images keep opening. The limit ends that if they are only being reopened.
            opened = context.images_opened
            if await context.jobs.wait(contents, _NO_PROGRESS_SEC) or not opened < context.images_opened <= limit:
                break
        live.listening = True
        await context.jobs.wait(self._start_listeners(nqn))

    async def _remove(self, nqn: str, live: LiveSubsystem) -> None:
        live.closing = True
        await self._context.jobs.wait([self._context.jobs.start(job) for job in live.members])
        require(not live.members, "It cannot be removed before its namespaces, hosts and listeners", errno.EIO)
        await self._context.rpc.call("nvmf_delete_subsystem", nqn=nqn)
        del self._context.subsystems[nqn]
