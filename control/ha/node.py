"""This gateway: its connections to Ceph, and the run of the target that it has now."""

import asyncio
import errno
import logging
import os
import secrets
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from control.ha import chronicle, membership, upstream
from control.ha.agent import Agent
from control.ha.decider import Fenced
from control.ha.inquiries import Inquiries
from control.ha.liveness import BEAT_SEC, LEASE_SEC
from control.model.config import Config
from control.model.errors import GatewayError, require
from control.model.roster import INCARNATION_PREFIX, Member, Roster
from control.store.bindings import Bindings
from control.store.blocklist import Blocklist
from control.store.bulletin import Bulletin
from control.store.census import Census
from control.store.ceph import Cluster, Threads
from control.store.configuration import Store
from control.store.events import Events
from control.store.images import Images
from control.store.kmip import KeyServers
from control.store.monitor import Registration, read_registrations
from control.store.pins import Pins
from control.store.roster import GUARD_VALUE, RosterStore, beat_key, guard_key
from control.store.secrets import Vault
from control.target.clients import Clients
from control.target.context import Context
from control.target.memory import headroom
from control.target.process import Target, run_target
from control.target.reconciler import Reconciler
from control.target.rpc import TargetGone
from control.target.running import RunningTarget

log = logging.getLogger(__name__)

_REGISTRATION_WAIT_SEC = 5
_SLOWEST_RESTART_SEC = 8
_HAND_OVER_SEC = 10


@dataclass
class _Incarnation:
    """One run of the target."""

    target: RunningTarget
    agent: Agent
    restored: bool = False


def _prepare_admin_socket(config: Config) -> Path:
    """Beside the target's socket, whose place no other gateway on this machine can share."""
    path = Path(config.spdk.rpc_socket_dir, f"{config.spdk.rpc_socket_name}.ceph")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GatewayError(errno.EIO, f"Cannot use [spdk] rpc_socket_dir: {error}") from None
    return path


class Node:
    def __init__(self, config: Config) -> None:
        """Blocks until Ceph answers."""
        self.config = config
        self.host_name = config.gateway.override_hostname or socket.gethostname()
        self.name = config.gateway.name or self.host_name
        self.vault = Vault(config.gateway, lambda: [member.key_ids for member in self.roster.members.values()])
        self.cluster = Cluster(config, _prepare_admin_socket(config))
        self.bulletin = Bulletin(self.cluster)
        self.store = Store(self.cluster, self.bulletin)
        self.rosters = RosterStore(self.cluster, self.bulletin)
        self.events = Events(self.cluster, self.name)
        self.rosters.on_swap = self._chronicle
        self.images = Images(self.cluster, headroom)
        self.bindings = Bindings(self.cluster, self.store, self.images)
        self.pins = Pins(self.cluster)
        self.census = Census(self.cluster)
        self.blocklist = Blocklist(self.cluster)
        self.upstream = upstream.Detector(self.cluster, self.store.object, self.name)
        self.roll_call = upstream.RollCall(self.bindings, self.images)
        self.key_servers = KeyServers(config.kmip)
        self.inquiries = Inquiries(self.cluster, self.store, self.rosters)
        # By `time.monotonic`.
        self.monitor_answered = time.monotonic()
        # Neither Ceph nor its machines answer.
        self.cut_off = False
        self.registrations: dict[str, Registration] = {}
        self._incarnation: _Incarnation | None = None
        self.target_failure = ""
        self.metrics_failure = ""
        self.io_stats_enabled = config.gateway.io_stats_enabled
        self.monitor_threads = Threads("monitor", 2)
        # We hold the management port, so an earlier gateway in this seat has ended, and its target with it.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._seat = f"{boot} {os.stat('/proc/self/ns/net').st_ino} {config.gateway.addr} {config.gateway.port}"

    def _chronicle(self, old: Roster, new: Roster) -> None:
        for kind, text in chronicle.roster_events(old, new, self.store.state):
            self.events.record(kind, text)

    @property
    def roster(self) -> Roster:
        return self.rosters.latest

    @property
    def group_id(self) -> int:
        """This gateway's own load balancing group, or 0 before it has first joined."""
        return self.roster.members[self.name].group_id if self.name in self.roster.members else 0

    @property
    def target(self) -> RunningTarget | None:
        """None while a new one is being started."""
        return self._incarnation.target if self._incarnation else None

    @property
    def restored(self) -> bool:
        """Whether the target has been given the stored configuration, and serves its share."""
        return self._incarnation is not None and self._incarnation.restored

    def running(self) -> RunningTarget:
        return self._current().target

    def _current(self) -> _Incarnation:
        if self._incarnation is None:
            raise TargetGone
        return self._incarnation

    def unclaimed(self) -> list[Member]:
        """The gateways that are to be fenced as soon as a Ceph monitor answers."""
        return self._incarnation.agent.unclaimed if self._incarnation else []

    def steer_hosts(self, cut_off: bool) -> None:
        self.cut_off = cut_off
        self._current().agent.steer_hosts(cut_off)

    def known_groups(self) -> dict[int, str]:
        """Each load balancing group, with its gateway's location."""
        groups = {entry.group_id: entry.location for entry in self.registrations.values()}
        return groups | {member.group_id: member.report.location for member in self.roster.members.values()}

    async def read_registrations(self) -> None:
        self.registrations = await self.monitor_threads(read_registrations, self.cluster)
        self.monitor_answered = time.monotonic()
        self.upstream.follow(self.registrations, self.roster)
        if self._incarnation:
            self._incarnation.agent.set_registration(self.registrations.get(self.name))

    async def follow_key_file(self) -> None:
        """Reads the encryption keys again, and tells the group which we have."""
        self.vault.reload()
        key_ids, me = self.vault.key_ids, self.roster.members.get(self.name)

        def tell(roster: Roster) -> Roster:
            return membership.update(roster, self.name, key_ids=key_ids) if self.name in roster.members else roster

        # The first release would drop them again.
        if me and me.key_ids != key_ids and not self.roster.has_first_release():
            await self.rosters.amend(tell)
            self.events.record("gateway", f"{self.name} has the encryption keys {', '.join(key_ids)}")

    async def is_beside_upstream(self) -> bool:
        return await self.upstream.is_present(self.registrations, self.roster)

    async def may_be_beside_upstream(self) -> bool:
        """For what would harm an upstream gateway, and can wait. One that has just started shows only by its watch."""
        known = self.roster.upstream is not None or any(each.upstream for each in self.registrations.values())
        return known or await self.upstream.is_watched(self.registrations)

    async def serve(self) -> None:
        """Keeps a target running. Raises only if the first one cannot start, or another gateway has our name."""
        await self._await_registration()
        pause, started = 0.0, False
        while True:
            began = asyncio.get_running_loop().time()
            try:
                self.target_failure = await self._run_incarnation()
            except GatewayError as error:
                if not started and self._incarnation is None:
                    raise
                self.target_failure = str(error)
            self._incarnation, started = None, True
            log.warning("%s: starting a new one", self.target_failure)
            self.events.record("target", self.target_failure)
            await self._leave()
            short_lived = asyncio.get_running_loop().time() - began < _SLOWEST_RESTART_SEC
            await asyncio.sleep(pause if short_lived else 0)
            pause = min(pause + 0.25, _SLOWEST_RESTART_SEC) if short_lived else 0

    async def _await_registration(self) -> None:
        """cephadm registers a gateway just after starting it, and its ID must not clash with the others'."""
        await self.read_registrations()
        known = self.name in (await self.rosters.look()).roster.members
        for _ in range(_REGISTRATION_WAIT_SEC):
            if known or self.name in self.registrations or not self.registrations:
                return
            await asyncio.sleep(1)
            await self.read_registrations()

    async def _run_incarnation(self) -> str:
        """Returns how it ended."""
        async with run_target(self.config, self.io_stats_enabled) as target:
            clients = Clients(self.config, target)
            token = INCARNATION_PREFIX + secrets.token_hex(8)
            group_id = await self._join(token, await clients.connect_first())
            clients.start(lambda address: self.record_client(token, address))
            await self._start_lease(target, clients.heartbeat.name, token)
            # After joining, so that no peer can have stopped waiting for a change that we miss.
            await self.store.fresh()
            context = Context(self.config, self.store, self.bindings, self.images, target.rpc)
            reconciler = Reconciler(context, clients, self.vault, self.key_servers, self.host_name, group_id)
            running = RunningTarget(target, reconciler)
            agent = Agent(
                self.name, token, self.store, self.rosters, self.blocklist, self.census, self.pins, self.events, running
            )
            agent.set_registration(self.registrations.get(self.name))
            if self.target_failure:
                agent.report_restart(self.target_failure)
            self._incarnation, self.target_failure = _Incarnation(running, agent), ""
            self.bulletin.readers.append(agent.take_hint)
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._restore(self._incarnation))
                    tasks.create_task(agent.run())
                    await target.rpc.closed.wait()
                    raise Fenced
            except* Fenced:
                pass
            finally:
                self.bulletin.readers.remove(agent.take_hint)
                running.stop()
            by_itself = target.rpc.closed.is_set()
        return chronicle.target_end(target.process.returncode, by_itself)

    async def _restore(self, incarnation: _Incarnation) -> None:
        await incarnation.target.restore()
        incarnation.agent.report_started()
        await self.until_in_place(_HAND_OVER_SEC)
        incarnation.restored = True
        log.info("Gateway %s is ready, with load balancing group %d", self.name, self.group_id)

    async def until_in_place(self, timeout_sec: float) -> bool:
        try:
            async with asyncio.timeout(timeout_sec):
                await self._current().agent.until_in_place()
        except (TimeoutError, TargetGone):
            return False
        return True

    async def _join(self, token: str, clients: tuple[str, ...]) -> int:
        settings = self.config.gateway
        manager = self.cluster.rados.get_addrs()
        me = Member(self.name, 0, self.host_name, settings.addr, settings.port, self._seat, manager, token, clients)
        me = replace(me, key_ids=self.vault.key_ids)
        registered = {name: entry.group_id for name, entry in self.registrations.items()}
        beside_upstream = await self.is_beside_upstream()

        def join(roster: Roster) -> Roster:
            roster = membership.join(roster, me, registered, settings.max_gws_in_grp)
            return membership.yield_to_upstream(roster, set(roster.upstream or ())) if beside_upstream else roster

        return (await self.rosters.amend(join)).members[self.name].group_id

    async def record_client(self, token: str, address: str) -> None:
        def record(roster: Roster) -> Roster:
            me = roster.members.get(self.name)
            if me is None or me.incarnation != token:
                raise TargetGone
            return membership.update(roster, self.name, clients=tuple(dict.fromkeys((*me.clients, address))))

        await self.rosters.amend(record)

    async def _start_lease(self, target: Target, client: str, token: str) -> None:
        await target.rpc.call(
            "gateway_lease_start",
            cluster_name=client,
            pool_name=self.cluster.pool,
            object=self.rosters.object.name,
            guard_key=guard_key(token),
            guard_value=GUARD_VALUE,
            beat_key=beat_key(token),
            period_ms=int(BEAT_SEC * 1000),
            lease_ms=int(LEASE_SEC * 1000),
        )

    async def _leave(self) -> None:
        """Our target has ended: tells the peers so, which saves them waiting for its lease."""
        try:
            roster = await self.rosters.amend(lambda roster: membership.bury(roster, self.name, self._seat))
        except GatewayError as error:
            log.warning("%s", error)
            return
        usurper = roster.members.get(self.name)
        require(not (usurper and usurper.incarnation), f"Another gateway is running as {self.name}", errno.EEXIST)

    async def hand_over(self) -> None:
        """Gives the peers all that they can serve."""
        self.events.record("gateway", f"{self.name} was told to stop")
        if self._incarnation:
            self._incarnation.agent.report_stopping()
            await self.until_in_place(_HAND_OVER_SEC)

    async def sign_off(self) -> None:
        """After `serve` was cancelled."""
        if self.name in self.roster.members and self.roster.members[self.name].seat == self._seat:
            await self._leave()
