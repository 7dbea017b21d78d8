"""The real decider in a simulated group, under crashes, pauses, partitions and reordered messages."""

import heapq
import itertools
import random
from dataclasses import replace

import msgspec
import pytest

from control.ha import decider as decider_module
from control.ha import liveness, membership
from control.ha.decider import Decider, Fenced, Local
from control.model.records import Namespace, Socket
from control.model.roster import Member, Observation, Path, Report, Roster
from control.model.serving import Assignment, Moves
from control.model.state import Change

SUBSYSTEMS = ("a", "b")
FAULTY_SEC, CALM_SEC = 12, 25


class Violation(AssertionError):
    pass


class World:
    """Ceph and the clock. Processes are generators that yield how long their next step takes."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now, self._queue, self._order = 0.0, [], itertools.count()
        self.roster, self.beats, self.blocklist = Roster(), {}, []
        self.stalled_until = 0.0
        self.gateways = [Gateway(self, index) for index in range(self.random.randint(2, 4))]
        self.targets = []
        namespaces = [self._namespace(nqn, nsid) for nqn in SUBSYSTEMS for nsid in (1, 2)]
        self.history = [None, {each.uuid: each for each in namespaces}]

    def _namespace(self, nqn, nsid):
        uuid = f"{ord(nqn):08x}-0000-0000-0000-{nsid:012x}"
        return Namespace(nqn, nsid, "rbd", f"{nqn}{nsid}", uuid, 512, self.random.randint(1, len(self.gateways)))

    def spawn(self, process):
        heapq.heappush(self._queue, (self.now, next(self._order), process))

    def run(self, seconds):
        end = self.now + seconds
        while self._queue and self._queue[0][0] < end:
            self.now, _, process = heapq.heappop(self._queue)
            if (delay := next(process, None)) is not None:
                heapq.heappush(self._queue, (self.now + delay, next(self._order), process))
        self.now = end

    def latency(self):
        slow = self.now < FAULTY_SEC and self.random.random() < 0.03
        return self.random.uniform(0, 1.5 if slow else 0.01)

    def swap(self, old, new):
        if old.generation != self.roster.generation:
            return False
        self.roster = msgspec.structs.replace(new, generation=old.generation + 1)
        return True

    def move_a_namespace(self):
        namespace = self.random.choice(list(self.history[-1].values()))
        moved = msgspec.structs.replace(namespace, anagrpid=self.random.randint(1, len(self.gateways)))
        self.history.append(self.history[-1] | {moved.uuid: moved})

    def check_opening(self, target, uuid):
        for other in self.targets:
            if other is target or uuid not in other.served:
                continue
            # One that acts on an old observation after it was fenced can do no harm.
            if target.token in self.blocklist[: other.osdmap] and target.lease_end <= self.now:
                continue
            if other.token not in self.blocklist[: target.osdmap]:
                raise Violation(f"{other.token} can still write what {target.token} serves")
            if other.alive and other.lease_end > self.now:
                raise Violation(f"{other.token} can still answer reads of what {target.token} serves")

    def inject_fault(self):
        gateway, span = self.random.choice(self.gateways), self.random.choice((0.3, 1.5, 3, 5))
        match self.random.choice(("kill", "pause", "pause-control", "cut", "stall", "link", "drain", "move", "move")):
            case "kill":
                gateway.target.alive = False
                gateway.off_until = self.now + self.random.choice((0, span))
            case "pause":
                gateway.target_paused_until = gateway.control_paused_until = self.now + span
            case "pause-control":
                gateway.control_paused_until = self.now + span
            case "cut":
                gateway.cut_until = self.now + span
            case "stall":
                self.stalled_until = self.now + span
            case "link":
                gateway.subsystems = tuple(self.random.sample(SUBSYSTEMS, self.random.randint(0, 2)))
            case "drain":
                gateway.retiring = not gateway.retiring
            case "move":
                for _ in range(self.random.randint(1, 6)):
                    self.move_a_namespace()


class Gateway:
    def __init__(self, world, index):
        self.world, self.name = world, f"gw{index}"
        self.off_until = self.target_paused_until = self.control_paused_until = self.cut_until = 0.0
        self.subsystems, self.retiring = SUBSYSTEMS, False
        self.target = None
        world.spawn(self.live())

    def live(self):
        for number in itertools.count():
            self.target = Target(self, f"{self.name}.{number}")
            self.world.targets.append(self.target)
            yield from self.target.control()
            self.target.alive = False
            yield max(self.off_until - self.world.now, 0.1)


class Target:
    """One incarnation: the agent's loop, the heartbeat, and images that take time to withdraw."""

    def __init__(self, gateway, token):
        self.gateway, self.world, self.token = gateway, gateway.world, token
        self.alive, self.lease_end, self.osdmap = True, 0.0, 0
        self.version, self.served, self.assignment, self.background = 0, set(), Assignment(), set()
        self.ready_at = self.world.now + self.world.random.uniform(0, 2)
        self.decider, self.moves = Decider(gateway.name, token), None

    def wait(self, *deadlines):
        while (until := max(deadline() for deadline in deadlines)) > self.world.now:
            yield until - self.world.now

    def call_ceph(self, effect, paused=None):
        """A request that was sent takes effect even if its sender has died since."""
        gateway, world = self.gateway, self.world
        paused = paused or (lambda: gateway.control_paused_until)
        yield world.latency()
        yield from self.wait(lambda: gateway.cut_until, lambda: world.stalled_until)
        result = effect()
        yield world.latency()
        yield from self.wait(lambda: gateway.cut_until, paused)
        return result

    def look(self):
        return self.call_ceph(lambda: Observation(self.world.roster, dict(self.world.beats)))

    def control(self):
        world, name = self.world, self.gateway.name
        me = Member(name, 0, name, "", 0, seat=name, incarnation=self.token, clients=(self.token,))
        joined = False
        while self.alive and not joined:
            old = (yield from self.look()).roster
            new = membership.join(old, me, {}, 16)
            joined = self.alive and (yield from self.call_ceph(lambda old=old, new=new: world.swap(old, new)))
        world.spawn(self.beat())
        self.version = yield from self.call_ceph(lambda: len(world.history) - 1)
        self.moves = Moves(self.version)
        world.spawn(self.follow_configuration())
        try:
            while self.alive:
                observation = yield from self.look()
                if self.alive and (proposal := self.step(observation)):
                    yield from self.call_ceph(lambda old=observation.roster, new=proposal: world.swap(old, new))
                else:
                    yield 0.125
        except Fenced:
            pass

    def step(self, observation):
        decider, world = self.decider, self.world
        homes = {member.group_id for member in observation.roster.live()}
        groups = {nqn: homes | {n.anagrpid for n in self.namespaces() if n.subsystem_nqn == nqn} for nqn in SUBSYSTEMS}
        paths = {nqn: (Path(Socket(self.gateway.name, 4420), False),) for nqn in self.gateway.subsystems}
        report = Report(paths=paths, retiring=self.gateway.retiring, starting=world.now < self.ready_at)
        decider.observe(observation, Local(self.version, self.moves.latest, groups, report), world.now)
        self.assignment = decider.assignment()
        self.adjust_served()
        for fence in decider.to_blocklist():
            self.in_background(fence.incarnation, self.blocklist(fence))
        for peer in decider.late_peers():
            # A refused connection is only a hint, so it is sometimes a false one.
            if world.now < FAULTY_SEC and world.random.random() < 0.1:
                decider.refused.add(peer.incarnation)
        if decider.mapped < observation.roster.fences_done:
            self.in_background("map", self.fetch_osdmap(observation.roster.fences_done))
        draining = {n.subsystem_nqn for n in self.namespaces() if n.uuid in self.served and not self.wants(n.uuid)}
        return decider.propose(draining, world.now)

    def namespaces(self):
        return self.world.history[self.version].values()

    def wants(self, uuid):
        return self.assignment.allows(self.world.history[self.version][uuid], self.moves)

    def in_background(self, key, work):
        def run():
            yield from work
            self.background.discard(key)

        if key not in self.background:
            self.background.add(key)
            self.world.spawn(run())

    def adjust_served(self):
        for namespace in self.namespaces():
            if self.wants(namespace.uuid) and namespace.uuid not in self.served:
                self.world.check_opening(self, namespace.uuid)
                self.served.add(namespace.uuid)
            elif not self.wants(namespace.uuid) and namespace.uuid in self.served:
                self.in_background(namespace.uuid, self.drain(namespace.uuid))

    def drain(self, uuid):
        yield from self.call_ceph(lambda: None)
        if self.alive and not self.wants(uuid):
            self.served.discard(uuid)

    def blocklist(self, fence):
        yield self.world.random.uniform(0.05, 1)
        yield from self.call_ceph(lambda: self.world.blocklist.extend(fence.clients))
        self.decider.blocklisted.add(fence.incarnation)

    def fetch_osdmap(self, fences_done):
        self.osdmap = yield from self.call_ceph(lambda: len(self.world.blocklist))
        self.decider.mapped = fences_done

    def follow_configuration(self):
        history = self.world.history
        while self.alive:
            yield self.world.random.choice((0.05, 0.3, 1))
            newest = yield from self.call_ceph(lambda: len(history) - 1)
            if self.alive and newest > self.version:
                # Any number of versions at a time, as hints and reloads give them.
                old, version = history[self.version], self.world.random.randint(self.version + 1, newest)
                put = tuple(each for each in history[version].values() if each != old[each.uuid])
                self.moves.note(
                    Change(put, tuple(old[each.uuid] for each in put)), version, version == self.version + 1
                )
                self.version = version
                self.adjust_served()

    def beat(self):
        def renew():
            if all(member.incarnation != self.token for member in self.world.roster.live()):
                return False
            self.world.beats[self.token] = b"%d" % (int(self.world.beats.get(self.token, 0)) + 1)
            return True

        def paused():
            return self.gateway.target_paused_until

        while self.alive:
            sent = self.world.now
            if not (yield from self.call_ceph(renew, paused)):
                self.alive = False
            self.lease_end = sent + liveness.LEASE_SEC if self.alive else 0
            yield liveness.BEAT_SEC
            yield from self.wait(paused)


def simulate(seed):
    world = World(seed)
    world.run(1)
    while world.now < FAULTY_SEC:
        world.inject_fault()
        world.run(world.random.expovariate(1.5))
    for _ in range(CALM_SEC):
        world.run(1)
        if world.now > FAULTY_SEC + 6 and not misplaced(world):
            return
    raise Violation(f"seed {seed}: {misplaced(world)}")


def misplaced(world):
    """Each namespace has one server: one that listens if any does, and its own gateway if that is willing."""
    for namespace in world.history[-1].values():
        servers = [g for g in world.gateways if g.target.alive and namespace.uuid in g.target.served]
        able = [g for g in world.gateways if namespace.subsystem_nqn in g.subsystems]
        members = world.roster.members
        home = [
            g for g in able if not g.retiring and g.name in members and members[g.name].group_id == namespace.anagrpid
        ]
        if len(servers) != 1 or servers[0] not in (home or able or servers):
            return f"{namespace.key} is served by {[each.name for each in servers]}"
    return None


@pytest.mark.parametrize("seeds", [[*range(400), 1997], pytest.param(range(400, 10_000), marks=pytest.mark.long)])
@pytest.mark.timeout(1800)
def test_one_gateway_at_a_time_serves_each_namespace_and_one_always_does_in_the_end(seeds):
    for seed in seeds:
        try:
            simulate(seed)
        except Violation as violation:
            pytest.fail(f"seed {seed}: {violation}")


def no_lease_wait(patch):
    patch.setattr(liveness.Liveness, "lease_end", lambda self, incarnation: 0)


def no_blocklist(patch):
    patch.setattr(Target, "blocklist", lambda self, fence: iter([self.decider.blocklisted.add(fence.incarnation) or 0]))


def no_map_wait(patch):
    patch.setattr(Decider, "mapped", property(lambda self: self.roster.fences_done, lambda self, _: None), False)


def no_wait_for_peers_after_a_move(patch):
    patch.setattr(decider_module, "Assignment", lambda *fields: replace(Assignment(*fields), cleared=1 << 30))


def no_drain(patch):
    propose = Decider.propose
    patch.setattr(Decider, "propose", lambda self, _draining, now: propose(self, (), now))


@pytest.mark.parametrize(
    "sabotage", [no_lease_wait, no_blocklist, no_map_wait, no_wait_for_peers_after_a_move, no_drain]
)
def test_the_simulation_notices_a_missing_protection(sabotage, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(Violation, match="can still"):
        for seed in range(400):
            simulate(seed)


def test_a_stall_that_all_share_fences_nobody():
    for seed in range(30):
        world = World(seed)
        world.run(FAULTY_SEC + 10)
        before = [gateway.target for gateway in world.gateways]
        world.stalled_until = world.now + 20
        # One of them takes a while longer to find its OSD again.
        world.gateways[0].cut_until = world.stalled_until + 3
        world.run(35)
        assert [gateway.target for gateway in world.gateways] == before
