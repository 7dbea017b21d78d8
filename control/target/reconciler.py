"""Makes one target match the stored configuration: the same way for a request, a peer's change and a restart."""

import asyncio
from collections.abc import Callable, Iterator

from control.model.errors import GatewayError
from control.model.records import Host, HostPart, KmipEndpoint, Listener, Namespace, NamespacePart, Record, Subsystem
from control.model.roster import Problem
from control.model.state import Change
from control.store.kmip import KeyServers
from control.store.secrets import Vault
from control.target.clients import Clients
from control.target.connections import Connections
from control.target.context import Context
from control.target.failures import Failures
from control.target.hosts import Hosts
from control.target.jobs import Job
from control.target.listeners import Discovery, Listeners
from control.target.namespaces import Namespaces
from control.target.rpc import TargetGone
from control.target.serving import Serving
from control.target.subsystems import Subsystems
from control.target.waits import Waits

_HUNG_OPEN_SEC = 2


class Reconciler:
    def __init__(
        self,
        context: Context,
        clients: Clients,
        vault: Vault,
        key_servers: KeyServers,
        host_name: str,
        group_id: int,
    ) -> None:
        self.context = context
        self.clients = clients
        self.jobs = context.jobs
        self.serving = Serving(context)
        self.namespaces = Namespaces(context, clients, self.serving, key_servers)
        self.hosts = Hosts(context, vault)
        self.listeners = Listeners(context, host_name, self._listeners_changed)
        self.discovery = Discovery(context)
        self.subsystems = Subsystems(context, group_id, self._start_contents, self.listeners.start_all)
        self.connections = Connections(context)
        self.waits = Waits(context)
        self.failures = Failures(context)
        # Called when anything changes that the group should know of.
        self.on_change: Callable[[], None] = lambda: None
        self.jobs.on_failures_changed = self.serving.on_withdrawn = lambda: self.on_change()

    async def restore(self) -> None:
        self.context.store.observers.append(self._observe)
        self.context.bindings.on_rebound = lambda uuid: self.jobs.start(self.namespaces.job(uuid))
        await self.jobs.wait([self.jobs.start(self.subsystems.job(nqn)) for nqn in self.context.state.scopes])
        await self.jobs.wait([self.jobs.start(self.discovery.listen_job())])

    def stop(self) -> None:
        if self._observe in self.context.store.observers:
            self.context.store.observers.remove(self._observe)
        self.jobs.stop()

    async def wait_applied(self, change: Change, timeout_sec: float) -> GatewayError | None:
        """Waits for a committed change to be applied here. Returns the first failure; raises TimeoutError."""
        jobs = list(self._jobs_for(change))
        async with asyncio.timeout(timeout_sec):
            # A peer's subsystem may still be in the making here, and starts its contents' jobs when it is ready.
            await self.jobs.wait({self.subsystems.job(record.subsystem_nqn) for record in change.put})
            await self.jobs.wait(jobs)
        # A new target will apply everything, so the loss of this one is no failure of the change.
        failures = (self.jobs.failures.get(job) for job in jobs)
        return next((failure for failure in failures if failure and not isinstance(failure, TargetGone)), None)

    def _observe(self, change: Change, single_commit: bool) -> None:
        self.serving.note(change, single_commit)
        self.namespaces.note(change)
        for job in set(self._jobs_for(change)):
            self.jobs.start(job)
        self.on_change()

    def _jobs_for(self, change: Change) -> Iterator[Job]:
        for record in change.drop + change.put:
            yield from self._jobs_for_record(record)

    def _jobs_for_record(self, record: Record) -> Iterator[Job]:
        nqn = record.subsystem_nqn
        scope = self.context.state.scope(nqn)
        match record:
            case Subsystem():
                yield self.subsystems.job(nqn)
                yield self.namespaces.subsystem_limits.job(nqn)
                yield from (self.hosts.job(nqn, host.host_nqn) for host in scope.all(Host))
                yield from self.listeners.jobs(nqn)
            case Namespace():
                yield self.namespaces.job(record.uuid)
            case NamespacePart():
                if namespace := scope.get(Namespace, record.nsid):
                    yield self.namespaces.job(namespace.uuid)
            case HostPart():
                yield self.hosts.job(nqn, record.host_nqn)
            case Listener():
                yield self.listeners.job(nqn, record.socket)
            case KmipEndpoint():
                yield from (self.namespaces.job(each.uuid) for each in scope.all(Namespace) if each.encryption)

    def _start_contents(self, nqn: str) -> list[Job]:
        scope = self.context.state.scope(nqn)
        jobs = [self.hosts.job(nqn, host.host_nqn) for host in scope.all(Host)]
        jobs += [self.namespaces.job(namespace.uuid) for namespace in scope.all(Namespace)]
        return [self.jobs.start(job) for job in jobs]

    def _listeners_changed(self, nqn: str) -> list[Job]:
        self.on_change()
        return [self.jobs.start(self.serving.ana_job(nqn))]

    def broken_namespaces(self) -> Iterator[tuple[Namespace, str]]:
        """The stored namespaces that this gateway cannot serve, with the reason."""
        by_uuid = self.context.state.by_uuid
        for job, error in self.jobs.failures.items():
            if job.apply in (self.namespaces.apply, self.serving.apply) and job.arguments[0] in by_uuid:
                yield by_uuid[job.arguments[0]], str(error)
        hung_before = asyncio.get_running_loop().time() - _HUNG_OPEN_SEC
        for uuid, since in self.namespaces.opening.items():
            if since < hung_before and uuid in by_uuid:
                yield by_uuid[uuid], f"Image {by_uuid[uuid].image} is taking long to open"

    def problems(self) -> list[Problem]:
        found = [
            Problem("namespace", f"{each.subsystem_nqn}/{each.nsid}", why) for each, why in self.broken_namespaces()
        ]
        for job, error in self.jobs.failures.items():
            if job.apply == self.hosts.apply:
                found.append(Problem("host", "/".join(job.arguments), str(error)))
            elif job.apply == self.listeners.apply:
                found.append(Problem("listener", f"{job.arguments[0]}/{job.arguments[1]}", str(error)))
            elif job.apply == self.discovery.listen:
                found.append(Problem("discovery", str(job.arguments[0]), str(error)))
            elif job.apply not in (self.namespaces.apply, self.serving.apply):
                found.append(Problem("subsystem", job.arguments[0], str(error)))
        return sorted(found + self.listeners.problems())
