"""This gateway's listeners in the target, and the discovery service that tells hosts of the whole group's."""

import errno
import os
from collections.abc import Callable, Mapping
from socket import AF_INET, AF_INET6, create_server
from typing import Any

from control.model import names
from control.model.differences import differing, refreshed
from control.model.errors import GatewayError, require
from control.model.records import Listener, Socket
from control.model.roster import Path, Problem
from control.model.rules.listeners import automatic
from control.target import network
from control.target.context import Context
from control.target.jobs import Job
from control.target.rpc import TargetError

# Each gateway's working listeners, by the first of its port IDs and then by subsystem.
GroupPaths = Mapping[int, Mapping[str, tuple[Path, ...]]]


def listen_address(socket: Socket) -> dict[str, str]:
    family = "IPv6" if ":" in socket.address else "IPv4"
    return {"trtype": socket.transport, "adrfam": family, "traddr": socket.address, "trsvcid": str(socket.port)}


def socket_of(address: Mapping[str, Any]) -> Socket:
    return Socket(address["traddr"], int(address["trsvcid"]), address["trtype"].upper())


class Listeners:
    def __init__(self, context: Context, host_name: str, on_change: Callable[[str], list[Job]]) -> None:
        self._context = context
        self._host_name = host_name
        self._on_change = on_change
        # What network masks are matched against. Like upstream's, it changes only when asked to.
        self.addresses = tuple(sorted(network.scan()))
        # By subsystem, the sockets that it listens on, and whether with TLS.
        self.active: dict[str, dict[Socket, bool]] = {}
        # For each socket, whether it has TLS, and how many subsystems use it.
        self._security: dict[Socket, tuple[bool, int]] = {}
        # Why hosts could not reach each of these sockets, at the last call of `paths`.
        self._unreachable: dict[Socket, str] = {}
        # What that call found for each socket and each subsystem, and the subsystems whose sockets have changed since.
        self._reachable: dict[Socket, list[Path]] = {}
        self._paths: dict[str, tuple[Path, ...]] = {}
        self._changed: set[str] = set()

    def job(self, nqn: str, socket: Socket) -> Job:
        return Job(self.apply, (nqn, socket))

    def wanted(self, nqn: str) -> dict[Socket, bool]:
        scope, live = self._context.state.scope(nqn), self._context.usable(nqn)
        if not (scope.exists and live and live.listening):
            return {}
        stored = [listener for listener in scope.all(Listener) if listener.host_name == self._host_name]
        by_mask = automatic(self._context.config.gateway, scope, self._host_name, self.addresses)
        return {each.socket: each.secure for each in stored + by_mask}

    def jobs(self, nqn: str) -> list[Job]:
        sockets = self.wanted(nqn).keys() | self.active.get(nqn, {}).keys()
        return [self.job(nqn, socket) for socket in sockets]

    def start_all(self, nqn: str) -> list[Job]:
        return [self._context.jobs.start(job) for job in self.jobs(nqn)]

    def rescan(self) -> list[Job]:
        self.addresses = tuple(sorted(network.scan()))
        return [job for nqn in self._context.subsystems for job in self.start_all(nqn)]

    async def apply(self, nqn: str, socket: Socket) -> None:
        # A listener that is deleted while it is being added gets no job of its own, so look again after each step.
        while (secure := self.wanted(nqn).get(socket)) != self.active.get(nqn, {}).get(socket):
            if socket in self.active.get(nqn, {}):
                await self._remove(nqn, socket)
            elif secure is not None:
                await self._add(nqn, socket, secure)
            await self._context.jobs.wait(self._on_change(nqn))

    async def _add(self, nqn: str, socket: Socket, secure: bool) -> None:
        if socket.transport == "RDMA":
            lack = f"{self._host_name} has no RDMA device, or /dev/infiniband is not passed to the gateway's container"
            require(network.has_rdma_device(), lack, errno.ENODEV)
            require(self._context.config.spdk.has_rdma, "RDMA is off: set [spdk] transports = tcp rdma", errno.ENOTSUP)
        # Subsystems share the socket, so the second would silently get the first one's security.
        require(
            self._security.get(socket, (secure, 0))[0] == secure,
            f"{socket} is in use {'without' if secure else 'with'} TLS: choose another port",
            errno.EADDRINUSE,
        )
        members = self._context.subsystems[nqn].members
        members.add(self.job(nqn, socket))
        self._count_user(socket, secure, 1)
        try:
            await self._context.rpc.call(
                "nvmf_subsystem_add_listener",
                nqn=nqn,
                listen_address=listen_address(socket),
                secure_channel=secure,
                ana_state="inaccessible",
            )
        except TargetError as error:
            self._count_user(socket, secure, -1)
            members.discard(self.job(nqn, socket))
            raise _explain(socket, error) from error
        self.active.setdefault(nqn, {})[socket] = secure
        self._changed.add(nqn)

    async def _remove(self, nqn: str, socket: Socket) -> None:
        await self._context.rpc.call("nvmf_subsystem_remove_listener", nqn=nqn, listen_address=listen_address(socket))
        self._count_user(socket, self.active[nqn].pop(socket), -1)
        self._changed.add(nqn)
        if not self.active[nqn]:
            del self.active[nqn]
        self._context.subsystems[nqn].members.discard(self.job(nqn, socket))

    def _count_user(self, socket: Socket, secure: bool, step: int) -> None:
        users = self._security.pop(socket, (secure, 0))[1] + step
        if users:
            self._security[socket] = secure, users

    def paths(self, interfaces: dict[str, network.Interface]) -> dict[str, tuple[Path, ...]]:
        """The listeners that hosts can reach now. The same object until they change."""
        config = self._context.config
        preferred = (
            config.gateway.addr if names.parse_address(config.discovery.addr).is_unspecified else config.discovery.addr
        )
        reachable = {
            socket: [
                Path(socket._replace(address=address), secure)
                for address in network.reachable_through(socket.address, interfaces, preferred)
            ]
            for socket, (secure, _) in self._security.items()
        }
        self._unreachable = {each: _why_unreachable(each, interfaces) for each in reachable if not reachable[each]}
        if altered := differing(self._reachable, reachable):
            self._changed.update(nqn for nqn, sockets in self.active.items() if not altered.isdisjoint(sockets))

        def paths_of(nqn: str) -> tuple[Path, ...] | None:
            return tuple(sorted({path for socket in self.active.get(nqn, ()) for path in reachable[socket]})) or None

        self._paths = refreshed(self._paths, self._changed, paths_of)
        self._reachable, self._changed = reachable, set()
        return self._paths

    def problems(self) -> list[Problem]:
        return [
            Problem("listener", f"{nqn}/{socket}", why)
            for socket, why in self._unreachable.items()
            for nqn, sockets in self.active.items()
            if socket in sockets
        ]


def _why_unreachable(socket: Socket, interfaces: dict[str, network.Interface]) -> str:
    if socket.address in interfaces:
        return f"Its link is down: check {interfaces[socket.address].name}"
    if names.parse_address(socket.address).is_unspecified:
        return "No link with an address of its family is up"
    return f"Address {socket.address} is gone from this machine: restore it, or replace the listener"


def _explain(socket: Socket, error: TargetError) -> GatewayError:
    """The target says only that its parameters are invalid, so the kernel is asked why."""
    if socket.transport == "RDMA":
        return GatewayError(errno.EADDRNOTAVAIL, f"Cannot listen on {socket}: no RDMA device has it, or it is in use")
    try:
        create_server(socket[:2], family=AF_INET6 if ":" in socket.address else AF_INET).close()
    except OSError as cause:
        code = cause.errno or errno.EIO
        return GatewayError(code, f"Cannot listen on {socket}: {os.strerror(code)}")
    return error


class Discovery:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._paths: GroupPaths = {}

    def listen_job(self) -> Job:
        return Job(self.listen, (Socket(self._context.config.discovery.addr, self._context.config.discovery.port),))

    def job(self, nqn: str) -> Job:
        return Job(self.apply, (nqn,))

    def advertise(self, paths: GroupPaths) -> None:
        before, self._paths = self._paths, paths
        for gateway in before.keys() | paths.keys():
            for nqn in differing(before.get(gateway, {}), paths.get(gateway, {})):
                self._context.jobs.start(self.job(nqn))

    async def listen(self, socket: Socket) -> None:
        try:
            await self._context.rpc.call(
                "nvmf_subsystem_add_listener", nqn=names.DISCOVERY_NQN, listen_address=listen_address(socket)
            )
        except TargetError as error:
            raise _explain(socket, error) from error

    async def apply(self, nqn: str) -> None:
        entries = [
            {**listen_address(path.socket), "secure": path.secure, "portid": port_id}
            for first_port_id, paths in self._paths.items()
            for port_id, path in enumerate(paths.get(nqn, ()), first_port_id)
        ]
        await self._context.rpc.call("gateway_set_discovery", nqn=nqn, entries=entries)
