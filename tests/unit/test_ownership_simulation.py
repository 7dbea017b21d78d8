"""The real decider in a simulated group, under crashes, pauses, partitions, reordered messages and a sick Ceph."""

import heapq
import itertools
import random
from dataclasses import replace

import msgspec
import pytest

from control.ha import decider as decider_module
from control.ha import liveness, membership, postponed
from control.ha.decider import Decider, Fenced, Local
from control.ha.regrouping import Regrouping, correct
from control.model.records import Namespace, Socket
from control.model.roster import ANY_GROUP, INCARNATION_PREFIX, Gap, Member, Observation, Path, Report, Roster, Stuck
from control.model.serving import Assignment, Draining, Moves
from control.model.state import Change

SUBSYSTEMS = ("a", "b")
FAULTY_SEC, CALM_SEC = 12, 40
STUCK_SEC = 1.25


class Violation(AssertionError):
    pass


class World:
    """Ceph and the clock. Processes are generators that yield how long their next step takes."""

    def __init__(self, seed, faulty_sec=FAULTY_SEC):
        self.random, self.faulty_sec = random.Random(seed), faulty_sec
        self.now, self._queue, self._order = 0.0, [], itertools.count()
        self.roster, self.beats, self.blocklist = Roster(), {}, []
        self.stalled_until = self.no_monitors_until = self.configuration_stalled_until = 0.0
        # By UUID: from when and until when the image's writes wait.
        self.stuck = {}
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
        slow = self.now < self.faulty_sec and self.random.random() < 0.03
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

    def stall_images(self, count, span):
        """An inactive placement group stalls some images' writes, and a full cluster stalls those of all."""
        for uuid in self.random.sample(list(self.history[-1]), count):
            self.stuck[uuid] = self.now, self.now + span

    def stuck_until(self, uuid):
        return self.stuck.get(uuid, (0, 0))[1]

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
        faults = ("kill", "pause", "pause-control", "cut", "stall", "link", "drain", "move", "move")
        match self.random.choice((*faults, "inactive", "full", "no-monitors", "stall-configuration")):
            case "inactive":
                self.stall_images(1, span)
            case "full":
                self.stall_images(len(self.history[-1]), span)
            case "no-monitors":
                self.no_monitors_until = self.now + span
            case "stall-configuration":
                self.configuration_stalled_until = self.now + span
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
        self.subsystems, self.retiring, self.lacks_a_host_until = SUBSYSTEMS, False, 0.0
        self.target = None
        world.spawn(self.live())

    def live(self):
        for number in itertools.count():
            # Its peers take the fourth for one of the first release.
            self.target = Target(self, f"{'' if self.name == 'gw3' else INCARNATION_PREFIX}{self.name}.{number}")
            self.world.targets.append(self.target)
            yield from self.target.control()
            self.target.alive = False
            yield max(self.off_until - self.world.now, 0.1)


class Target:
    """One incarnation: the agent's loop, the heartbeat, and images that take time to withdraw."""

    def __init__(self, gateway, token):
        self.gateway, self.world, self.token = gateway, gateway.world, token
        self.alive, self.lease_end, self.osdmap = True, 0.0, 0
        self.version, self.assignment, self.background = 0, Assignment(), set()
        # By UUID: the namespaces that may have I/O here, as last wanted, and since when some are being withdrawn.
        self.served, self.withdrawing, self.regrouping = {}, {}, Regrouping()
        self.found_stuck = {}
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

    def call_monitor(self, effect):
        yield from self.wait(lambda: self.world.no_monitors_until)
        return (yield from self.call_ceph(effect))

    def call_configuration(self, effect):
        yield from self.wait(lambda: self.world.configuration_stalled_until)
        return (yield from self.call_ceph(effect))

    def look(self):
        return self.call_ceph(lambda: Observation(self.world.roster, dict(self.world.beats)))

    def control(self):
        world, name = self.world, self.gateway.name
        me = Member(name, 0, name, "", 0, seat=name, incarnation=self.token, clients=(self.token,))
        joined = False
        yield from self.call_monitor(lambda: None)
        while self.alive and not joined:
            old = (yield from self.look()).roster
            new = membership.join(old, me, {}, 16)
            joined = self.alive and (yield from self.call_ceph(lambda old=old, new=new: world.swap(old, new)))
        world.spawn(self.beat())
        self.version = yield from self.call_configuration(lambda: len(world.history) - 1)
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
        lacking = world.now < self.gateway.lacks_a_host_until
        gaps = {nqn: {ANY_GROUP: Gap(1, lasting=True)} for nqn in paths if lacking}
        report = Report(paths=paths, gaps=gaps, retiring=self.gateway.retiring, starting=world.now < self.ready_at)
        stuck, stored = self.stuck(), world.history[self.version]
        local = Local(self.version, self.moves.latest, groups, report, stuck, self.regrouping.causes())
        decider.observe(observation, local, world.now)
        self.assignment = decider.assignment()
        self.adjust_served()
        for fence in decider.to_blocklist():
            self.in_background(fence.incarnation, self.blocklist(fence))
        for peer in decider.late_peers():
            # A refused connection is only a hint, so it is sometimes a false one.
            if world.now < world.faulty_sec and world.random.random() < 0.1:
                decider.refused.add(peer.incarnation)
        if decider.mapped < observation.roster.fences_done:
            self.in_background("map", self.fetch_osdmap(observation.roster.fences_done))
        if decider.to_retire():
            self.in_background("monitor", self.call_monitor(lambda: setattr(decider, "monitor_answered", True)))
        draining = Draining.of([self.served[uuid] for uuid in self.withdrawing], stored)
        undo, redo = self.regrouping.follow(stored, stuck, draining.uuids, world.now)
        if undo or redo:
            self.in_background("groups", self.call_configuration(lambda: self.commit(undo, redo)))
        return decider.propose(draining, world.now)

    def stuck(self):
        """Half of the images have no write under way until their withdrawal begins, which is the worst moment."""
        now, found = self.world.now, []
        for uuid, namespace in self.served.items():
            began, ends = self.world.stuck.get(uuid, (0, 0))
            if namespace.nsid == 1:
                self.found_stuck.setdefault((uuid, began), began)
            elif uuid in self.withdrawing and now < ends:
                self.found_stuck.setdefault((uuid, began), self.withdrawing[uuid])
            old_write = self.found_stuck.get((uuid, began), now) + STUCK_SEC < now < ends
            if old_write or self.withdrawing.get(uuid, now) + STUCK_SEC < now:
                found.append(Stuck(namespace.subsystem_nqn, namespace.anagrpid, namespace.nsid, uuid))
        return found

    def commit(self, undo, redo):
        history = self.world.history
        if change := correct(history[-1], undo or redo):
            history.append(history[-1] | {each.uuid: each for each in change.put})
        if undo:
            self.regrouping.note_undone(undo, change)

    def takes_io(self, uuid):
        return self.alive and uuid in self.served and uuid not in self.withdrawing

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
            uuid = namespace.uuid
            if self.wants(uuid):
                if uuid not in self.served or self.withdrawing.pop(uuid, None):
                    self.world.check_opening(self, uuid)
                self.served[uuid] = namespace
            elif uuid in self.served:
                self.withdrawing.setdefault(uuid, self.world.now)
                self.in_background(uuid, self.drain(uuid))

    def drain(self, uuid):
        yield from self.wait(lambda: self.world.stuck_until(uuid))
        yield from self.call_ceph(lambda: None)
        if self.alive and self.withdrawing.pop(uuid, None):
            del self.served[uuid]

    def blocklist(self, fence):
        yield self.world.random.uniform(0.05, 1)
        yield from self.call_monitor(lambda: self.world.blocklist.extend(fence.clients))
        self.decider.blocklisted.add(fence.incarnation)

    def fetch_osdmap(self, fences_done):
        self.osdmap = yield from self.call_monitor(lambda: len(self.world.blocklist))
        self.decider.mapped = fences_done

    def follow_configuration(self):
        history = self.world.history
        while self.alive:
            yield self.world.random.choice((0.05, 0.3, 1))
            newest = yield from self.call_configuration(lambda: len(history) - 1)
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
        servers = [g for g in world.gateways if g.target.takes_io(namespace.uuid)]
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
    patch.setattr(Decider, "propose", lambda self, _draining, now: propose(self, Draining(), now))


def no_drain_before_settling(patch):
    propose = Decider.propose
    patch.setattr(Decider, "propose", lambda self, left, now: propose(self, replace(left, regrouped=False), now))


def no_drain_of_the_group_that_an_image_has_left(patch):
    of = Draining.of

    def by_present_group(last_served, stored):
        return replace(of(last_served, stored), groups=of([stored[n.uuid] for n in last_served], stored).groups)

    patch.setattr(Draining, "of", by_present_group)


@pytest.mark.parametrize(
    "sabotage",
    [
        no_lease_wait,
        no_blocklist,
        no_map_wait,
        no_wait_for_peers_after_a_move,
        no_drain,
        no_drain_before_settling,
        pytest.param(no_drain_of_the_group_that_an_image_has_left, marks=pytest.mark.long),
    ],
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


class Calm:
    """A group in which nothing happens but what a test does. It follows who is fenced and whose hosts wait."""

    STEP_SEC = 0.25

    def __init__(self, seed):
        self.world = World(seed, faulty_sec=0)
        self.world.run(4)
        self.gateway = self.world.random.choice(self.world.gateways)
        self._healthy = {gateway.target for gateway in self.world.gateways}
        self._waited = dict.fromkeys(self.world.history[-1], 0)
        self._stalls = dict.fromkeys(self._waited, 0)

    def kill(self):
        self._healthy.remove(self.gateway.target)
        self.gateway.target.alive = False

    def run(self, seconds, longest_wait_sec=3, most_stalls=1000):
        world = self.world
        self._stalls = dict.fromkeys(self._waited, 0)
        for _ in range(int(seconds / self.STEP_SEC)):
            world.run(self.STEP_SEC)
            if fenced := [target.token for target in self._healthy if not target.alive]:
                raise Violation(f"{fenced} were fenced in good health")
            for uuid in self._waited:
                served = any(gateway.target.takes_io(uuid) for gateway in world.gateways)
                self._waited[uuid] = 0 if served else self._waited[uuid] + self.STEP_SEC
                self._stalls[uuid] += self._waited[uuid] == 1
                if self._waited[uuid] > longest_wait_sec or self._stalls[uuid] > most_stalls:
                    raise Violation(f"hosts wait for {uuid}: {self._waited[uuid]} s, {self._stalls[uuid]} times")

    def end(self):
        self.run(10)
        assert not misplaced(self.world)


def drain_beside_stuck_images(calm):
    calm.world.stall_images(calm.world.random.choice((1, 4)), 25)
    calm.gateway.retiring = True
    calm.run(25, most_stalls=1)
    calm.end()


def restart_beside_stuck_images(calm):
    calm.world.stall_images(calm.world.random.choice((2, 4)), 30)
    calm.kill()
    calm.gateway.off_until = calm.world.now + 5
    calm.run(30, longest_wait_sec=5)
    calm.end()


def change_groups_beside_stuck_images(calm):
    calm.world.stall_images(calm.world.random.choice((1, 4)), 25)
    for _ in range(4):
        calm.world.move_a_namespace()
    wanted = calm.world.history[-1]
    # Here a gateway takes up to a second to learn of a change, and of its undoing.
    calm.run(25, longest_wait_sec=8)
    calm.run(10)
    assert calm.world.history[-1] == wanted
    calm.end()


def drain_beside_images_that_keep_stalling(calm):
    """Each attempt meets a new stall, which ends just after the attempt has been called off."""
    world, target = calm.world, calm.gateway.target

    def stall_at_each_attempt():
        while True:
            for uuid in target.withdrawing:
                world.stuck[uuid] = (target.withdrawing[uuid], target.withdrawing[uuid] + 1.5)
            yield 0.05

    target.drain = lambda uuid: iter(())
    world.spawn(stall_at_each_attempt())
    calm.gateway.retiring = True
    calm.run(30, most_stalls=5)


def pause_without_monitors(calm):
    world = calm.world
    world.no_monitors_until = world.now + 20
    calm.gateway.target_paused_until = calm.gateway.control_paused_until = world.now + 3
    calm.run(20)
    calm.end()


def reconnect_a_host_beside_stuck_images(calm):
    calm.world.stall_images(4, 20)
    calm.gateway.lacks_a_host_until = calm.world.now + 10
    calm.run(20)
    calm.end()


def lose_a_host_beside_stuck_images(calm):
    if calm.world.roster.has_first_release():
        return
    calm.world.stall_images(4, 60)
    calm.gateway.lacks_a_host_until = calm.world.now + 60
    calm.world.run(22)
    if any(calm.gateway.target.takes_io(uuid) for uuid in calm.world.history[-1]):
        raise Violation("hosts wait for a gateway that they do not reach")


def lose_listeners_beside_stuck_images(calm):
    calm.world.stall_images(4, 30)
    calm.gateway.subsystems = ()
    calm.world.run(8)
    if wrong := misplaced(calm.world):
        raise Violation(f"hosts wait, since {wrong}")


def test_a_gateway_whose_control_plane_hangs_in_a_move_is_fenced():
    world = World(0, faulty_sec=0)
    world.run(4)
    hung, target = world.gateways[0], world.gateways[0].target
    world.roster = membership.update(world.roster, hung.name, drained=True)
    world.swap(world.roster, world.roster)
    hung.control_paused_until = world.now + 60
    world.run(20)
    assert not target.alive


def test_a_pulse_for_the_first_release_hands_nothing_to_a_peer_with_an_old_configuration():
    """The peer has read a change of group, and not the next change, which puts the namespace back."""
    world = World(1, faulty_sec=0)
    owner, heir = world.gateways
    heir.name = "gw3"
    world.run(8)
    assert world.roster.has_first_release()
    namespace = next(each for each in owner.target.namespaces() if owner.target.takes_io(each.uuid))
    world.stuck[namespace.uuid] = world.now, world.now + 60
    moved = msgspec.structs.replace(namespace, anagrpid=world.roster.members[heir.name].group_id)
    world.history.append(world.history[-1] | {moved.uuid: moved})
    version = len(world.history) - 1
    heir.target.call_configuration = lambda _: heir.target.call_ceph(lambda: version)
    owner.retiring = True
    world.run(20)
    assert world.history[-1][namespace.uuid] == namespace
    assert not heir.target.takes_io(namespace.uuid)


@pytest.mark.parametrize(
    "story",
    [
        drain_beside_stuck_images,
        restart_beside_stuck_images,
        change_groups_beside_stuck_images,
        drain_beside_images_that_keep_stalling,
        pause_without_monitors,
        reconnect_a_host_beside_stuck_images,
        lose_a_host_beside_stuck_images,
        lose_listeners_beside_stuck_images,
    ],
)
@pytest.mark.parametrize("seeds", [[*range(4), 26], pytest.param(range(4, 300), marks=pytest.mark.long)])
def test_a_sick_ceph_has_no_healthy_gateway_fenced_and_keeps_no_namespace_unserved(story, seeds):
    for seed in seeds:
        story(Calm(seed))


def no_pulse(patch):
    patch.setattr(decider_module, "PULSE_BEATS", 1000)


def no_calling_off(patch):
    patch.setattr(Decider, "_call_off_stuck_moves", lambda self, now: None)


def no_undoing(patch):
    patch.setattr(Target, "commit", lambda self, undo, redo: None)


def no_back_off(patch):
    patch.setattr(postponed, "_LONGEST_PAUSE_SEC", 0)


def no_monitor_needed_for_a_claim(patch):
    patch.setattr(Decider, "monitor_answered", property(lambda self: True, lambda self, _: None), False)


def no_resigning(patch):
    patch.setattr(Decider, "_must_resign", property(lambda self: False, lambda self, _: None), False)


def no_wait_for_a_host(patch):
    patch.setattr(decider_module, "_HOST_RETURN_SEC", 0)


@pytest.mark.parametrize(
    ("sabotage", "story", "harm"),
    [
        (no_pulse, restart_beside_stuck_images, "fenced"),
        (no_calling_off, drain_beside_stuck_images, "hosts wait"),
        (no_undoing, change_groups_beside_stuck_images, "hosts wait"),
        (no_back_off, drain_beside_images_that_keep_stalling, "hosts wait"),
        (no_monitor_needed_for_a_claim, pause_without_monitors, "fenced"),
        (no_resigning, lose_listeners_beside_stuck_images, "hosts wait"),
        (no_resigning, lose_a_host_beside_stuck_images, "hosts wait"),
        (no_wait_for_a_host, reconnect_a_host_beside_stuck_images, "fenced"),
    ],
)
def test_the_simulation_notices_needless_harm(sabotage, story, harm, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(Violation, match=harm):
        for seed in range(10):
            story(Calm(seed))
