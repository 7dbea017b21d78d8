"""Tells the Ceph monitor that this gateway is alive, for `ceph health`. No failover depends on it."""

import asyncio
import errno
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from typing import Literal

from control.ha.node import Node
from control.model import names
from control.model.errors import GatewayError
from control.store.monitor import OUR_MARK, Registration

_SENDER = "nvmeof-beacon"

Kind = Literal["created", "available", "stepping down"]


def choose(registration: Registration, standing_by: bool) -> Kind | None:
    """The monitor gives ANA groups to available gateways. While upstream's obey it, we must not say that we are."""
    if registration.upstream or registration.availability == "DELETING":
        # An upstream entry is our predecessor's. Stay silent: if it times out, the monitor fences it and fails over.
        return None
    if registration.availability == "AVAILABLE":
        # "created" would be taken for a quick restart, which suspends upstream's failover.
        return "stepping down" if standing_by else "available"
    if standing_by or registration.availability == "UNAVAILABLE" or not registration.shows_listeners:
        return "created"
    return "available"


class Beacons:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._sender: Process | None = None

    async def send(self) -> None:
        node = self._node
        registration = node.registrations.get(node.name)
        if registration is None or node.target is None:
            return
        if kind := choose(registration, standing_by=node.roster.upstream is not None):
            entries = sorted(self._listeners() + self._namespaces()) if kind == "available" else []
            fields = [field for entry in entries for field in entry]
            await self._write(
                ["created" if kind == "created" else "available", registration.epoch, len(entries), *fields]
            )

    def _listeners(self) -> list[tuple[str, str, str, int]]:
        node = self._node
        member = node.roster.members.get(node.name)
        paths = member.report.paths if member else {}
        sockets = [(OUR_MARK, node.config.discovery.addr, node.config.discovery.port)]
        sockets += [(nqn, *path.socket[:2]) for nqn in sorted(paths) for path in paths[nqn]]
        return [(nqn, f"ipv{names.parse_address(address).version}", address, port) for nqn, address, port in sockets]

    def _namespaces(self) -> list[tuple[str, str, str, int]]:
        """The monitor keeps a deleted gateway's entry for as long as its group has any, so those are left out."""
        groups = {entry.group_id for entry in self._node.registrations.values() if entry.availability != "DELETING"}
        return [
            (scope.nqn, "namespaces", str(group), count)
            for scope in self._node.store.state.subsystems()
            for group, count in scope.group_sizes.items()
            if group in groups
        ]

    async def _write(self, fields: Sequence[object]) -> None:
        node, ceph = self._node, self._node.config.ceph
        if self._sender and (status := self._sender.returncode) is not None:
            self._sender = None
            raise GatewayError(errno.EIO, f"{_SENDER} ended with status {status}: starting another")
        try:
            if self._sender is None:
                # It ends with its input, and so with us.
                arguments = (ceph.config_file, ceph.id, node.name, ceph.pool, node.cluster.group)
                self._sender = await asyncio.create_subprocess_exec(_SENDER, *arguments, stdin=PIPE)
            assert self._sender.stdin
            self._sender.stdin.write("".join(str(field).replace("\0", "") + "\0" for field in fields).encode())
            await self._sender.stdin.drain()
        except OSError as error:
            raise GatewayError(errno.EIO, f"Cannot send the Ceph monitor a beacon: {error}") from None
