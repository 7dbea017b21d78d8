"""One SPDK application's connections to gateways. Each path has a job of its own, so a dead one holds up no other."""

import asyncio
import contextlib
import errno
import time
from collections.abc import Callable
from typing import Any

from control.model.errors import GatewayError
from control.nic.directory import Directory
from control.nic.keys import Keys
from control.nic.records import Link, Path, Phase, Volume
from control.nic.spdk import Application, OwnApplication
from control.nic.store import Store
from control.target.jobs import Job, Jobs
from control.target.rpc import TargetError

# Tells our controllers and keys from others that SNAP may have.
LINK_PREFIX = "ceph."
FOR_EVER = {"ctrlr_loss_timeout_sec": -1, "reconnect_delay_sec": 1}

# SPDK reconnects by itself. After this long the agent starts afresh, which picks up a changed key.
_RENEW_SEC = 10


def path_of(trid: dict[str, Any]) -> Path:
    return Path(trid["traddr"], int(trid["trsvcid"]))


class Paths:
    def __init__(
        self, app: Application, store: Store, directory: Directory, keys: Keys, host_nqn: str, on_up: Callable[[], None]
    ) -> None:
        self.app = app
        self._ours = isinstance(app, OwnApplication)
        self._store, self._directory, self._keys = store, directory, keys
        self._host_nqn = host_nqn
        self._on_up = on_up
        self._jobs = Jobs()
        self._controllers: dict[tuple[str, Path], dict[str, Any]] = {}
        self._lapsed_since: dict[tuple[str, Path], float] = {}
        self._detaching = asyncio.Lock()

    def connected(self, link: str, path: Path) -> bool:
        return self.app.running and self._controllers.get((link, path), {}).get("state") == "enabled"

    def connecting(self, link: Link) -> bool:
        """Whether some path has yet to succeed or fail."""
        return any(not self.connected(link.name, path) and not self.failure(link.name, path) for path in link.paths)

    def failure(self, link: str, path: Path) -> str:
        return str(self._jobs.failures.get(Job(self._apply, (link, path)), ""))

    async def observe(self) -> None:
        self._controllers = {
            (group["name"], path_of(controller["trid"])): controller
            for group in await self.app.call("bdev_nvme_get_controllers")
            if group["name"].startswith(LINK_PREFIX)
            for controller in group["ctrlrs"]
        }

    async def refresh(self) -> list[Job]:
        """Starts whatever is due, and returns the jobs that remove a path."""
        await self.observe()
        links = self._links()
        wanted = {(link.name, path) for link in links.values() for path in link.paths}
        alive = {(link.name, path) for link in links.values() for path in self._directory.listed(link)}
        for place in self._controllers:
            if not self.connected(*place):
                self._lapsed_since.setdefault(place, time.monotonic())
            elif self._ours:
                self._lapsed_since.pop(place, None)
        failed = {job.arguments for job in self._jobs.failures}
        for place in (wanted ^ self._controllers.keys()) | self._lapsed_since.keys() | failed:
            job = Job(self._apply, place)
            # Others are retried at a slower pace.
            if job not in self._jobs.running and (
                job not in self._jobs.failures or place in alive or place not in wanted
            ):
                self._jobs.start(job)
        return [job for job in self._jobs.running if job.arguments not in wanted]

    async def wait_removed(self, timeout_sec: float) -> None:
        """Waits until the paths that no volume needs have gone."""
        await self._jobs.wait(await self.refresh(), timeout_sec)

    def _volumes(self) -> list[Volume]:
        """Those that this initiator needs. Ours also needs a SNAP volume while attaching, to check for encryption."""
        return [
            volume
            for volume in self._store.card.volumes.values()
            if volume.link and (volume.runs_in_snap != self._ours or (self._ours and volume.phase == Phase.ATTACHING))
        ]

    def _links(self) -> dict[str, Link]:
        return {volume.link: self._store.card.links[volume.link] for volume in self._volumes()}

    async def _apply(self, name: str, path: Path) -> None:
        await self.observe()
        link = self._links().get(name)
        wanted = link is not None and path in link.paths
        if (controller := self._controllers.get((name, path))) and (not wanted or self._is_stale(name, path)):
            # SNAP's initiator deletes a block device with its last path, so paths go one by one.
            async with contextlib.nullcontext() if self._ours else self._detaching:
                if not self._ours and await self._is_last_holder(name, path):
                    return
                await self.app.remove("bdev_nvme_detach_controller", name=name, **controller["trid"])
            controller = None
        if controller:
            return
        self._lapsed_since.pop((name, path), None)
        if link and wanted:
            await self._connect(link, path)
        elif not link:
            await self.app.remove_keys(name)
        await self.observe()

    def _is_stale(self, name: str, path: Path) -> bool:
        """SNAP's initiator does not look at ANA states and namespaces again when it reconnects. Ours does."""
        since = self._lapsed_since.get((name, path))
        return since is not None and (not self._ours or time.monotonic() - since > _RENEW_SEC)

    async def _is_last_holder(self, name: str, path: Path) -> bool:
        for volume in self._volumes():
            if volume.link == name and volume.uuid and (bdev := await self.app.bdev(volume.uuid)):
                holders = {path_of(each["trid"]) for each in bdev["driver_specific"]["nvme"]}
                if holders <= {path}:
                    return True
        return False

    async def _connect(self, link: Link, path: Path) -> None:
        keys = await self._load_keys(link)
        try:
            await self.app.call(
                "bdev_nvme_attach_controller",
                name=link.name,
                trtype=link.access.transport,
                adrfam="ipv6" if ":" in path.address else "ipv4",
                traddr=path.address,
                trsvcid=str(path.port),
                subnqn=link.nqn,
                hostnqn=self._host_nqn,
                multipath="multipath",
                max_bdevs=4096,
                fabrics_connect_timeout_us=5_000_000,
                **FOR_EVER,
                **keys,
            )
        except TargetError:
            # SPDK gives one code for all causes.
            refusal = "it refused this host or its keys" if keys else "it refused this host, or wants a key"
            if link.access.transport == "rdma":
                refusal += ", or this card has no RDMA device on that network"
            cause = refusal if await _answers(link, path) else "it is unreachable"
            raise GatewayError(errno.ECONNREFUSED, f"Cannot connect to {path}: {cause}") from None
        await self.observe()
        self._on_up()

    async def _load_keys(self, link: Link) -> dict[str, str]:
        """Returns the names in SPDK's keyring."""
        return {
            role: await self.app.load_key(f"{link.name}.{role}", key, self._keys.path(getattr(link.access, role)))
            for role, key in self._keys.transport_keys(link.access).items()
        }


async def _answers(link: Link, path: Path) -> bool:
    port = path.port if link.access.transport == "tcp" else link.discovery.port
    try:
        async with asyncio.timeout(1):
            (await asyncio.open_connection(path.address, port))[1].close()
    except OSError:
        return False
    return True
