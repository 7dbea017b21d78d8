"""A gateway's periodic work. Each chore has its own loop, so a slow one delays no other."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

import rados

from control.ha import balance, chronicle, membership, removal, renames, upstream
from control.ha.beacon import Beacons
from control.ha.isolation import is_cut_off
from control.ha.node import Node
from control.ha.procedures import Procedures
from control.ha.usage import UsageFollower
from control.logs import Complaints
from control.model.errors import GatewayError
from control.model.state import Change
from control.store.machines import daemon_ports
from control.store.monitor import is_ceph_unwell
from control.target.rpc import TargetGone

log = logging.getLogger(__name__)

_PERIODS_UNTIL_GONE = 10
_UPSTREAM_SCAN_SEC = 10
_FENCE_RENEWAL_SEC = 3600
_FORGET_SEC = 7
_CEPH_SILENT_SEC = 2
_DAEMONS_READ_SEC = 300


class Chores:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._down_since: dict[str, float] = {}
        self._upstream_scanned = 0.0
        self._daemon_ports: dict[str, list[int]] = {}
        self._daemons_read = -float("inf")
        self._migrated: object = None
        self._bindings_pruned = False
        self._balanced: object = None
        self._refusals = chronicle.RefusalSampler()

    async def run(self) -> None:
        settings = self._node.config.gateway
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(Procedures(self._node).run())
            for chore, period_sec in (
                (self._follow_configuration, settings.state_update_interval_sec),
                (self._follow_monitor, 1),
                (Beacons(self._node).send, 1),
                (self._follow_upstream, 1),
                (self._inspect_target, 1),
                (UsageFollower(self._node).follow, 1),
                (self._steer_hosts, 0.5),
                (self._node.follow_key_file, 2),
                (self._migrate_secrets, 2),
                (self._follow_renames, 2),
                (self._renew_fences, _FENCE_RENEWAL_SEC),
                (self._forget_removed_gateways, _FORGET_SEC),
                (self._rebalance, settings.rebalance_period_sec),
            ):
                if period_sec:
                    tasks.create_task(_repeat(chore, period_sec))

    def _leads(self) -> bool:
        """Chores for the whole group fall to one gateway. Two doing them at once is wasteful, never harmful."""
        live = self._node.roster.live()
        return bool(live) and live[0].name == self._node.name and self._node.target is not None

    async def _follow_configuration(self) -> None:
        await self._node.store.fresh()

    async def _follow_monitor(self) -> None:
        await self._node.read_registrations()
        if self._node.monitor_answered - self._daemons_read > _DAEMONS_READ_SEC:
            self._daemons_read = self._node.monitor_answered
            self._daemon_ports = await self._node.monitor_threads(daemon_ports, self._node.cluster)

    async def _follow_upstream(self) -> None:
        node = self._node
        if node.roster.upstream is not None:
            # We get no hints from upstream gateways.
            await node.store.fresh()
        if not self._leads():
            return
        if not await node.is_beside_upstream():
            if node.roster.upstream is not None:
                last = await self._call_upstream_clients()
                machines = upstream.answering_machines(node.roster, last)
                if machines and await upstream.target_still_runs(node.store.state, node.roster, machines):
                    # Its clients answer like any other program's, so we cannot fence it.
                    return
                await node.rosters.amend(
                    lambda r: membership.succeed_upstream(r, upstream.with_answers(r, last), node.name)
                )
                node.upstream.machines.clear()
            return
        answers: dict[str, bool] = {}
        if node.roster.upstream is not None and time.monotonic() - self._upstream_scanned > _UPSTREAM_SCAN_SEC:
            # Now, since a frozen gateway's watches will have expired by the time that it must be fenced.
            answers = await self._call_upstream_clients()
            self._upstream_scanned = time.monotonic()
        await node.rosters.amend(lambda r: membership.yield_to_upstream(r, upstream.with_answers(r, answers)))

    async def _call_upstream_clients(self) -> dict[str, bool]:
        node = self._node
        # Without monitors the call goes on among the machines that we know, since watches still expire.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CEPH_SILENT_SEC if node.upstream.machines else None):
                await node.upstream.find_machines(node.roster)
        return await node.roll_call.take(node.upstream.machines, await node.store.fresh(), node.running())

    async def _inspect_target(self) -> None:
        running = self._node.running()
        await running.find_old_commands()
        await running.sample_commands()
        await running.collect_timeouts()
        await running.collect_refusals()
        for text in self._refusals.news(running.refusals(), time.monotonic()):
            log.warning("%r", text)
            self._node.events.record("refusal", text)
        await running.reopen_broken()

    async def _steer_hosts(self) -> None:
        def is_ceph_silent() -> bool:
            return time.monotonic() - max(self._node.monitor_answered, self._node.rosters.answered) > _CEPH_SILENT_SEC

        # Ceph may answer while we look for its machines.
        self._node.steer_hosts(is_ceph_silent() and await is_cut_off(self._daemon_ports) and is_ceph_silent())

    async def _migrate_secrets(self) -> None:
        node = self._node
        situation = node.store.state.version, [member.key_ids for member in node.roster.members.values()]
        if self._leads() and situation != self._migrated and not await node.may_be_beside_upstream():
            if node.vault.migration(node.store.state):
                await node.store.commit(node.vault.migration)
            self._migrated = situation

    async def _follow_renames(self) -> None:
        """Every gateway does this, since the one that leads may be of an older release."""
        await renames.follow(self._node)
        if not self._bindings_pruned:
            await self._node.bindings.prune()
            self._bindings_pruned = True

    async def _renew_fences(self) -> None:
        if self._leads():
            now = int(time.time())
            roster = await self._node.rosters.amend(lambda roster: membership.age_fences(roster, now))
            for fence in roster.fences:
                if fence.done and not fence.dead:
                    await self._node.blocklist.renew(fence, now)

    async def _rebalance(self) -> None:
        node, settings, now = self._node, self._node.config.gateway, time.monotonic()
        roster = node.roster
        self._down_since = {
            m.name: self._down_since.get(m.name, now) for m in roster.members.values() if not m.incarnation
        }
        if not self._leads() or roster.upstream is not None or roster.fencing() or not node.restored:
            return
        absence = _PERIODS_UNTIL_GONE * settings.rebalance_period_sec
        gone = {name for name, since in self._down_since.items() if now - since > absence}
        state = node.store.state
        if any(member.stuck for member in roster.live()):
            return
        # Pins are written before their move is committed, so these are complete for as long as the version holds.
        pinned = await node.pins.read()
        if self._balanced == (situation := (state.version, roster.generation, gone, pinned)):
            return
        change = balance.rebalance(state, roster, gone, pinned, settings.max_ns_to_change_lb_grp)
        if not change:
            self._balanced = situation
            return
        if await node.monitor_threads(is_ceph_unwell, node.cluster):
            return
        # Without monitors that answer can take any time, and the gateways may have changed meanwhile.
        if node.roster.members != roster.members:
            return
        if await node.store.commit(lambda newest: change if newest.version == state.version else Change()):
            node.events.record("balance", chronicle.regrouped(change))

    async def _forget_removed_gateways(self) -> None:
        roster, registrations = self._node.roster, self._node.registrations
        if not (self._leads() and self._node.restored and registrations):
            return
        if roster.fencing() or roster.upstream is not None:
            return
        # The monitor drops a deleted gateway's entry within seconds, once a peer sends beacons.
        registered = {name for name, entry in registrations.items() if entry.availability != "DELETING"}
        if removed := [m for m in roster.members.values() if not m.incarnation and m.name not in registered]:
            await removal.remove_gateways(self._node, removed)


async def _repeat(chore: Callable[[], Awaitable[None]], period_sec: float) -> None:
    complaints = Complaints(log)
    while True:
        await asyncio.sleep(period_sec)
        try:
            await chore()
            complaints.clear()
        except TargetGone:
            pass
        except GatewayError as error:
            if isinstance(error.__cause__, rados.ConnectionShutdown):
                # Somebody has blocklisted the control plane's own client; only a new process gets another.
                raise
            complaints.note(error)
