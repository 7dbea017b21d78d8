"""The target's Ceph clients, and which image uses which."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from control.model.config import Config
from control.model.errors import GatewayError
from control.store import login
from control.target.process import Target
from control.target.rpc import TargetError


@dataclass
class Client:
    name: str
    # The ANA group that a dedicated client is kept for, or 0 for any.
    group: int
    images: int = 0
    address: str = ""
    recorded: asyncio.Task[None] | None = None


class Clients:
    def __init__(self, config: Config, target: Target) -> None:
        self._config = config
        self._target = target
        self._names = (f"cluster_context_{number}" for number in itertools.count())
        self._images_per_client = config.spdk.bdevs_per_cluster or config.spdk.flat_bdevs_per_cluster
        count = 1 if self._images_per_client else target.tuning.shared_clients
        self.all = [Client(next(self._names), 0) for _ in range(count)]
        # No image uses it, so that no beat waits behind data, in a socket or for one of Ceph's threads.
        self.heartbeat = Client("heartbeat", 0)
        self._record: Callable[[str], Awaitable[None]] | None = None

    async def connect_first(self) -> tuple[str, ...]:
        """Returns their addresses, which the caller must record before `start`."""
        first = [*self.all, self.heartbeat]
        await asyncio.gather(*map(self._connect, first))
        return tuple(client.address for client in first)

    def start(self, record: Callable[[str], Awaitable[None]]) -> None:
        self._record = record
        for client in self.all:
            client.recorded = asyncio.create_task(asyncio.sleep(0))

    async def acquire(self, group: int) -> Client:
        client = self._choose(group if self._config.spdk.bdevs_per_cluster else 0)
        client.images += 1
        if client.recorded is None:
            client.recorded = asyncio.create_task(self._add(client))
        attempt = client.recorded
        try:
            await asyncio.shield(attempt)
        except Exception:
            client.images -= 1
            if client.recorded is attempt:
                client.recorded = None
            raise
        return client

    def _choose(self, group: int) -> Client:
        if not self._images_per_client:
            return min(self.all, key=lambda client: client.images)
        for client in self.all:
            if client.images < self._images_per_client and (client.group == group or not client.images):
                client.group = group
                return client
        self.all.append(Client(next(self._names), group))
        return self.all[-1]

    async def _add(self, client: Client) -> None:
        assert self._record
        if not client.address:
            await self._connect(client)
        # No image may use a client that a fence would miss, or one whose map is older than the last fence.
        await self._record(client.address)
        await self._target.rpc.call("rbd_wait_for_osdmap")

    async def _connect(self, client: Client) -> None:
        ceph, tuning = self._config.ceph, self._target.tuning
        pinning = {"cpus": tuning.client_cpus} if tuning.client_cpus else {}
        async with explained_login(self._config):
            answer = await self._target.rpc.call(
                "rbd_client_create",
                name=client.name,
                user_id=ceph.id,
                config_file=ceph.config_file,
                options=tuning.client_options | self._config.spdk.client_options(),
                **pinning,
            )
        client.address = answer["address"]


@contextlib.asynccontextmanager
async def explained_login(config: Config) -> AsyncIterator[None]:
    """For the call that makes a Ceph client, which reads its key anew."""
    try:
        yield
    except TargetError as error:
        if explanation := await asyncio.to_thread(login.explain_failure, config, error.target_code):
            raise GatewayError(error.code, f"{error}{explanation}") from error
        raise
