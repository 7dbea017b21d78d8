"""Gaps, placement and balance together, on seeded groups whose hosts come and go. Hand-overs take no time here."""

import itertools
import random

import msgspec
import pytest
from msgspec.structs import replace

from control.ha import balance, gaps, membership
from control.ha.placement import place
from control.model.records import Namespace, NamespaceHost, Socket, Subsystem
from control.model.roster import INCARNATION_PREFIX, Member, Path, Report, Roster
from control.model.state import Change, State

NQN = "nqn.2016-06.io.spdk:a"
GATEWAYS = ("gw1", "gw2", "gw3")
HOSTS = ("h1", "h2", "h3", "h4")
SEEDS = range(60)


class Group:
    def __init__(self, namespaces):
        """Each namespace is an ANA group, and the hosts that can see it or None for all."""
        records = [Subsystem(NQN, "serial")]
        for nsid, (group, viewers) in enumerate(namespaces, 1):
            uuid = f"00000000-0000-0000-0000-{nsid:012x}"
            records.append(Namespace(NQN, nsid, "rbd", uuid, uuid, 512, group, no_auto_visible=viewers is not None))
            records += [NamespaceHost(NQN, nsid, host) for host in viewers or ()]
        self.state = State().changed(Change(tuple(records)))
        report = Report(paths={NQN: (Path(Socket("192.0.2.1", 4420), False),)})
        self.roster = Roster(
            members={
                name: Member(name, number, name, "", 0, name, incarnation=INCARNATION_PREFIX + name, report=report)
                for number, name in enumerate(GATEWAYS, 1)
            }
        )
        self.now = 0.0
        self.connected = {name: set() for name in GATEWAYS}
        self.trackers = {name: gaps.Gaps(name) for name in GATEWAYS}
        self.moves = []
        self.run(0)
        self.moves.clear()

    @property
    def namespaces(self):
        return list(self.state.all(Namespace))

    def census(self):
        return {member.name: {NQN: frozenset(self.connected[member.name])} for member in self.roster.live()}

    def owner(self, namespace):
        return self.roster.owners.get(NQN, {}).get(namespace.anagrpid)

    def lacks(self, gateway, namespace):
        hosts = set().union(*self.connected.values()) - self.connected[gateway]
        viewers = self.state.scope(NQN).namespace_hosts.get(namespace.nsid, ())
        return hosts.intersection(viewers) if namespace.no_auto_visible else hosts

    def report(self, name, **fields):
        report = replace(self.roster.members[name].report, **fields)
        self.roster = membership.update(self.roster, name, report=report)

    def connect(self, host, *gateways):
        for name, hosts in self.connected.items():
            hosts.add(host) if name in gateways else hosts.discard(host)

    def run(self, seconds, balancing=False):
        """Records each move with the hosts that it left without a path."""
        self.now += seconds
        before = [self.owner(namespace) for namespace in self.namespaces]
        for member in self.roster.live():
            tracker = self.trackers[member.name]
            tracker.update(self.state, self.roster, self.census(), self.now)
            self.report(member.name, gaps=tracker.by_subsystem)
        self._place()
        if balancing and (change := balance.rebalance(self.state, self.roster, (), (), 8)):
            self.state = State(self.state.version + 1, (changed := self.state.changed(change)).scopes, changed.by_uuid)
        for old, namespace in zip(before, self.namespaces, strict=True):
            if (new := self.owner(namespace)) != old:
                self.moves.append((namespace.nsid, new, self.lacks(new, namespace)))

    def _place(self):
        self.roster = replace(self.roster, owners=place(self.roster, {NQN: (1, 2, 3)}))
        assert place(self.roster, {NQN: (1, 2, 3)}) == self.roster.owners

    def settle(self):
        for seconds in (0, gaps.ARRIVAL_SEC, gaps.LONGEST_ABSENCE_SEC, 0):
            self.run(seconds)

    def owners(self):
        return [self.owner(namespace) for namespace in self.namespaces]

    def problems(self):
        return {(name, each.name) for name, tracker in self.trackers.items() for each in tracker.problems}


def some(dice, items, least=0):
    return dice.sample(items, dice.randint(least, len(items)))


def random_group(dice):
    return Group([(dice.randint(1, 3), dice.choice((None, some(dice, HOSTS), some(dice, HOSTS)))) for _ in range(5)])


def one_in_each_group():
    return Group([(1, None), (2, None), (3, None)])


def test_no_move_by_choice_leaves_a_host_without_a_path():
    moves = 0
    for seed in SEEDS:
        group = random_group(dice := random.Random(seed))
        for _ in range(25):
            group.connect(dice.choice(HOSTS), *some(dice, GATEWAYS))
            group.run(0)
            group.run(dice.choice((0.5, 5, 20, 1000)), balancing=True)
        assert not [move for move in group.moves if move[2]], seed
        moves += len(group.moves)
    assert moves > len(SEEDS)


def test_in_the_end_a_group_is_where_its_hosts_are_or_else_they_are_named():
    for seed in SEEDS:
        group = random_group(dice := random.Random(seed))
        for _ in range(6):
            group.connect(dice.choice(HOSTS), *some(dice, GATEWAYS))
            group.settle()
            for namespace in group.namespaces:
                fellows = [each for each in group.namespaces if each.anagrpid == namespace.anagrpid]
                fit = [name for name in GATEWAYS if not any(group.lacks(name, each) for each in fellows)]
                home = GATEWAYS[namespace.anagrpid - 1]
                assert group.owner(namespace) in ([home] if home in fit else fit or GATEWAYS), seed
            cut_off = {
                (owner, f"{NQN}/{host}")
                for namespace, owner in zip(group.namespaces, group.owners(), strict=True)
                for host in group.lacks(owner, namespace)
            }
            assert group.problems() == cut_off, seed
            at_once = gaps.path_problems(group.state, group.roster, group.census())
            assert {each.name for each in at_once} == {name for _, name in cut_off}, seed


def test_nothing_moves_while_a_host_reboots_path_by_path():
    for seed in SEEDS:
        group = random_group(dice := random.Random(seed))
        paths = {host: some(dice, GATEWAYS, least=1) for host in HOSTS[: dice.randint(1, 4)]}
        for host, gateways in paths.items():
            group.connect(host, *gateways)
        group.settle()
        if group.problems():
            continue  # A host that is cut off gains by a move, even while another is away.
        group.moves.clear()
        host = dice.choice(list(paths))
        for left in reversed(range(len(paths[host]))):
            group.connect(host, *paths[host][:left])
            group.run(0)
            group.run(1.25)
        group.run(300)
        dice.shuffle(paths[host])
        for count in range(len(paths[host])):
            group.connect(host, *paths[host][: count + 1])
            group.run(0)
            group.run(3)
        group.settle()
        assert not group.moves, seed


def test_a_host_that_loses_the_owner_is_followed_sooner_than_a_newcomer_and_forgotten_in_time():
    group = one_in_each_group()
    group.connect("h1", *GATEWAYS)
    group.run(0)
    group.connect("h1", "gw1", "gw2")
    group.run(0)
    group.run(gaps.LOSS_SEC)
    assert "gw3" not in group.owners()
    group.run(100)
    group.connect("h1")
    group.run(0)
    group.run(100)
    assert "gw3" not in group.owners()
    group.run(10)
    assert group.owners() == list(GATEWAYS)


def test_a_failover_goes_to_the_gateway_that_lacks_the_fewest_hosts():
    for near, far in itertools.permutations(("gw2", "gw3")):
        group = one_in_each_group()
        for host, gateways in (("h1", [near]), ("h2", [near]), ("h3", [far])):
            group.connect(host, "gw1", *gateways)
        group.settle()
        group.roster = membership.retire(group.roster, "gw1", "gw2")
        group.run(0)
        assert group.owners() == [near] * 3


def test_one_broken_image_does_not_take_a_group_from_its_hosts():
    group = one_in_each_group()
    group.connect("h1", "gw1")
    group.report("gw1", unable={NQN: (1,)})
    group.settle()
    assert group.owners()[0] == "gw1"
    group.connect("h1", "gw1", "gw2")
    group.run(0)
    assert group.owners()[0] == "gw2"


def test_a_new_namespace_avoids_a_gateway_that_lacks_hosts_or_has_not_compared_them():
    group = Group([(1, None), (2, None)])

    def chosen():
        return balance.choose_group(group.state, group.roster, group.state.scope(NQN), "")

    assert chosen() == 3
    group.report("gw3", awaited=(NQN,))
    assert chosen() == 1
    group.report("gw3", awaited=())
    group.connect("h1", "gw1", "gw2")
    group.run(0)
    assert chosen() == 1


@pytest.mark.parametrize("viewers, groups", [(["h1"], {1, 2, 3}), (["h2"], {1, 2}), (None, {1, 2})])
def test_the_balancer_minds_only_the_hosts_that_can_see_a_namespace(viewers, groups):
    group = Group([(1, viewers)] * 5 + [(3, ["h1"])])
    group.connect("h1", *GATEWAYS)
    group.connect("h2", "gw1", "gw2")
    group.run(0, balancing=True)
    assert {namespace.anagrpid for namespace in group.namespaces[:5]} == groups


def test_beside_the_first_release_placement_ignores_what_that_cannot_read():
    for seed in SEEDS:
        group = random_group(dice := random.Random(seed))
        for host in HOSTS:
            group.connect(host, *some(dice, GATEWAYS))
        group.settle()
        group.roster = membership.update(group.roster, dice.choice(GATEWAYS), incarnation="first")
        for name in GATEWAYS:
            group.report(name, awaited=dice.choice(((), (NQN,))), host_counts={NQN: len(group.connected[name])})
        placement = place(group.roster, {NQN: (1, 2, 3)})
        for name in GATEWAYS:
            group.report(name, gaps={})
        assert place(group.roster, {NQN: (1, 2, 3)}) == placement, seed


def test_a_report_stays_small_and_still_while_thousands_of_hosts_connect():
    group = one_in_each_group()
    reports = set()
    for count in range(1000, 5001, 1000):
        group.connected = {name: {f"{name}-{number:05}" for number in range(count)} for name in GATEWAYS}
        group.settle()
        reports.add(msgspec.json.encode((group.trackers["gw1"].by_subsystem, group.trackers["gw1"].problems)))
    assert len(reports) == 1
    assert len(reports.pop()) < 2000
