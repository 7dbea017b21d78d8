"""Subsystems in the target, and what their hosts, listeners and namespaces share."""

import errno
from collections.abc import Callable
from dataclasses import dataclass, field

from control.model.config import Config
from control.model.errors import require
from control.model.records import MODEL_NUMBER, Subsystem
from control.model.roster import controller_ids
from control.store.configuration import Store
from control.target.jobs import Job, Jobs
from control.target.rpc import Rpc

_NO_PROGRESS_SEC = 3


@dataclass
class LiveSubsystem:
    identity: tuple[str, int]
    # The jobs of the objects that are, or may be, part of it in the target.
    members: set[Job] = field(default_factory=set)
    listening: bool = False
    closing: bool = False


@dataclass
class Workshop:
    """What every kind of job works with."""

    config: Config
    store: Store
    rpc: Rpc
    jobs: Jobs = field(default_factory=Jobs)
    subsystems: dict[str, LiveSubsystem] = field(default_factory=dict)
    images_opened: int = 0

    def usable(self, nqn: str) -> LiveSubsystem | None:
        live = self.subsystems.get(nqn)
        return live if live and not live.closing else None


class Subsystems:
    def __init__(
        self,
        shop: Workshop,
        group_id: int,
        start_contents: Callable[[str], list[Job]],
        start_listeners: Callable[[str], list[Job]],
    ) -> None:
        self._shop = shop
        self._controller_ids = controller_ids(group_id)
        self._start_contents = start_contents
        self._start_listeners = start_listeners

    def job(self, nqn: str) -> Job:
        return Job(self.apply, (nqn,))

    async def apply(self, nqn: str) -> None:
        shop = self._shop
        wanted = shop.store.state.scope(nqn).get(Subsystem)
        identity = (wanted.serial_number, wanted.max_namespaces) if wanted else None
        if (live := shop.subsystems.get(nqn)) and (live.closing or live.identity != identity):
            await self._remove(nqn, live)
        if identity and nqn not in shop.subsystems:
            await self._create(nqn, identity)

    async def _create(self, nqn: str, identity: tuple[str, int]) -> None:
        shop = self._shop
        await shop.rpc.call(
            "nvmf_create_subsystem",
            nqn=nqn,
            serial_number=identity[0],
            max_namespaces=identity[1],
            model_number=MODEL_NUMBER,
            min_cntlid=self._controller_ids[0],
            max_cntlid=self._controller_ids[-1],
            ana_reporting=True,
        )
        live = shop.subsystems[nqn] = LiveSubsystem(identity)
        # A host that reconnects and finds a namespace missing drops the disk, so listeners come last. They do not
        # wait for an image that hangs.
        contents, limit = self._start_contents(nqn), shop.images_opened + len(shop.store.state.by_uuid)
        while True:
            opened = shop.images_opened
            if await shop.jobs.wait(contents, _NO_PROGRESS_SEC) or not opened < shop.images_opened <= limit:
                break
        live.listening = True
        await shop.jobs.wait(self._start_listeners(nqn))

    async def _remove(self, nqn: str, live: LiveSubsystem) -> None:
        live.closing = True
        await self._shop.jobs.wait([self._shop.jobs.start(job) for job in live.members])
        require(not live.members, "It cannot be removed before its namespaces, hosts and listeners", errno.EIO)
        await self._shop.rpc.call("nvmf_delete_subsystem", nqn=nqn)
        del self._shop.subsystems[nqn]
