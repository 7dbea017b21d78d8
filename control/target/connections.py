"""The hosts that are connected to this gateway, and those that it dropped for a missed keep-alive."""

from dataclasses import dataclass
from urllib.parse import unquote

from control.model.records import Socket
from control.model.roster import Hosts
from control.target.context import Context
from control.target.listeners import socket_of


@dataclass(frozen=True)
class Connection:
    host_nqn: str
    controller_id: int
    io_queues: int
    socket: Socket
    # The host's end of the admin queue. None if an RDMA connection is just ending.
    peer: Socket | None


class Connections:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._next_notification = 0
        self._hosts: Hosts = {}
        self._hosts_digest = 0
        # By subsystem.
        self._timed_out: dict[str, set[str]] = {}
        self._recently_lost: set[str] = set()

    async def of(self, nqn: str) -> list[Connection]:
        if not self._context.usable(nqn):
            return []
        queues = self._context.rpc.call("nvmf_subsystem_get_qpairs", nqn=nqn)
        controllers = await self._context.rpc.call("nvmf_subsystem_get_controllers", nqn=nqn)
        admin = {queue["cntlid"]: queue for queue in await queues if queue["state"] == "enabled" and not queue["qid"]}
        return [
            Connection(
                each["hostnqn"],
                each["cntlid"],
                each["num_io_qpairs"],
                socket_of(queue["listen_address"]),
                socket_of(queue["peer_address"]) if "peer_address" in queue else None,
            )
            for each in controllers
            if (queue := admin.get(each["cntlid"]))
        ]

    async def hosts(self) -> Hosts:
        """Those that have an I/O queue, and keep their connection alive. The same object until they change."""
        reply = await self._context.rpc.call("gateway_get_hosts", known_digest=self._hosts_digest)
        if "hosts" in reply:
            found: dict[str, set[str]] = {}
            for nqn, host_nqn in reply["hosts"]:
                found.setdefault(nqn, set()).add(unquote(host_nqn))
            self._hosts, self._hosts_digest = {nqn: frozenset(hosts) for nqn, hosts in found.items()}, reply["digest"]
        return self._hosts

    async def collect_timeouts(self) -> None:
        for event in await self._context.rpc.call("notify_get_notifications", id=self._next_notification):
            self._next_notification = max(self._next_notification, event["id"] + 1)
            if event["type"] == "host_keepalive_timeout":
                host_nqn, nqn, _ = event["ctx"].rsplit("_", 2)
                self._timed_out.setdefault(nqn, set()).add(host_nqn)
                self._recently_lost.add(nqn)
        for nqn in self._timed_out.keys() - self._context.subsystems.keys():
            del self._timed_out[nqn]

    def take_recently_lost(self) -> set[str]:
        """The subsystems in which a host has timed out since the last call."""
        lost, self._recently_lost = self._recently_lost, set()
        return lost

    def timed_out(self, nqn: str, clear: bool = False) -> set[str]:
        return self._timed_out.pop(nqn, set()) if clear else set(self._timed_out.get(nqn, ()))
