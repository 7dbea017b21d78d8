"""The checker of `make chaos` accepts all that a correct target can do, and refuses what it cannot."""

import itertools
import random

import pytest
from chaos.checker import BLOCK, Region, stamped
from chaos.history import ZEROS, Access, Corruption, Fate, History


class Script:
    """One block's history, told in order."""

    def __init__(self):
        self.history = History("the block")

    def send(self, host, fate=Fate.DONE, **fields):
        self.history.sent(access := Access(host, fate=fate, **fields))
        return access

    def do(self, host, fate=Fate.DONE, **fields):
        self.history.ended(access := self.send(host, fate, **fields))
        return access

    def refuses(self, host, fate=Fate.DONE, **fields):
        with pytest.raises(Corruption):
            self.do(host, fate, **fields)


@pytest.fixture
def block():
    return Script()


@pytest.mark.parametrize("found", [ZEROS, 1, 3])
def test_an_acknowledged_write_stays(block, found):
    block.do("a", writes=1)
    block.do("b", writes=2)
    block.refuses("c", expects=found)


@pytest.mark.parametrize(("winner", "loser"), [(1, 2), (2, 1)])
def test_either_of_two_concurrent_writes_wins_for_good(block, winner, loser):
    first = block.send("a", writes=1)
    block.do("b", writes=2)
    block.history.ended(first)
    block.do("c", expects=winner)
    block.refuses("c", expects=loser)


def test_a_received_write_may_land_until_a_later_write_and_never_after(block):
    block.history.received(block.do("dead", Fate.UNANSWERED, writes=1))
    block.do("heir", expects=ZEROS)
    block.do("heir", expects=1)
    block.history.received(block.do("heir", Fate.UNANSWERED, writes=2))
    block.do("next", writes=3)
    block.refuses("next", expects=2)


def test_a_write_that_was_still_on_its_way_may_follow_another_hosts(block):
    ghost = block.do("dead", Fate.UNANSWERED, writes=1)
    write = block.send("heir", writes=2)
    block.history.received(ghost)
    block.history.ended(write)
    block.do("heir", expects=2)
    block.do("heir", expects=1)


def test_a_write_that_its_host_gave_up_never_follows_that_hosts_next(block):
    block.do("a", Fate.UNANSWERED, writes=1)
    block.do("a", writes=2)
    block.refuses("b", expects=1)


@pytest.mark.parametrize("fate", [Fate.DONE, Fate.UNANSWERED])
def test_a_write_takes_effect_once(block, fate):
    resent = block.send("a", fate, writes=1)
    block.do("b", expects=1, writes=2)
    block.history.ended(resent)
    block.refuses("b", expects=1)


def test_a_write_that_failed_lands_before_its_answer_or_never(block):
    block.do("a", Fate.FAILED, writes=1)
    block.do("a", expects=1)
    block.do("a", Fate.FAILED, writes=2)
    block.do("a", expects=1)
    block.refuses("a", expects=2)


def test_a_refused_write_never_lands(block):
    block.do("a", Fate.REFUSED, writes=1)
    block.refuses("a", expects=1)


def test_only_one_of_two_compare_and_writes_wins(block):
    first = block.send("a", expects=ZEROS, writes=1)
    block.do("b", expects=ZEROS, writes=2)
    with pytest.raises(Corruption):
        block.history.ended(first)


def test_a_compare_and_write_loses_only_to_other_data(block):
    block.do("a", writes=1)
    block.do("a", Fate.MISCOMPARED, expects=ZEROS, writes=2)
    block.refuses("a", Fate.MISCOMPARED, expects=1, writes=3)


class Simulation:
    """Hosts, a network and a target with one block. With `in_order` false, the target has no admission."""

    def __init__(self, seed, in_order):
        self.random, self.in_order = random.Random(seed), in_order
        self.region = Region(1, 0, 1)
        self.generation = ZEROS
        self.admitted = []  # The writes that have yet to land.
        self.names = (f"host{number}" for number in itertools.count())

    def run(self, steps):
        hosts = [self.host() for _ in range(3)]
        for _ in range(steps):
            next(self.random.choice(hosts))
            if self.admitted and self.random.random() < 0.3:
                self.land(self.admitted.pop(0 if self.in_order else self.random.randrange(len(self.admitted))))
            self.region.check()

    def land(self, access):
        matches = access.expects in (None, self.generation)
        access.outcome = Fate.DONE if matches else Fate.MISCOMPARED
        self.generation = access.writes if matches else self.generation

    def host(self):
        region, name = self.region, next(self.names)
        while True:
            read = region.begin(name, "a path", region.blocks)
            yield
            data = region.data(region.blocks, self.generation)
            yield
            (found,) = region.end_read(read, data)
            generation = ZEROS if self.random.random() < 0.1 else region.new_generation()
            write = region.begin(name, "a path", region.blocks, self.random.choice([None, found]), generation)
            (access,) = write.accesses.values()
            yield
            if self.random.random() < 0.1:  # It never arrives, or is turned away.
                region.end(write, self.random.choice([Fate.UNANSWERED, Fate.FAILED, Fate.REFUSED]))
                continue
            self.admitted.append(access)
            if self.random.random() < 0.2:
                region.end(write, Fate.UNANSWERED, received=True)
                name = next(self.names)
                continue
            while access in self.admitted:
                yield
            region.end(write, access.outcome)


@pytest.mark.parametrize("seed", range(20))
def test_a_target_that_keeps_the_order_passes_and_one_that_does_not_is_caught(seed):
    Simulation(seed, in_order=True).run(1500)
    with pytest.raises(Corruption):
        Simulation(seed, in_order=False).run(20_000)


@pytest.mark.parametrize(
    ("found", "complaint"),
    [
        (stamped(1, 1025, 5), "an intact generation 5 of namespace 1 block 1025"),
        (stamped(2, 1024, 5), "an intact generation 5 of namespace 2 block 1024"),
        (stamped(1, 1024, 5)[:512] + stamped(1, 1024, 4)[512:], "a damaged generation 5"),
        (bytes(512) + stamped(1, 1024, 5)[512:], "a damaged generation 0"),
        (b"x" * BLOCK, "a damaged"),
    ],
    ids=["misplaced", "other namespace", "torn", "partly zeroed", "foreign"],
)
def test_a_block_must_be_whole_and_in_its_place(found, complaint):
    region = Region(1, 0, 1)
    assert region.end_read(region.begin("a", "a path", region.blocks), stamped(1, 1024, 5)) == [5]
    with pytest.raises(Corruption, match=complaint):
        region.end_read(region.begin("a", "a path", region.blocks), found)


def test_a_write_counts_as_received_once_nothing_is_on_its_way():
    region = Region(1, 0, 1)
    region.end(region.begin("dead", "a path", region.blocks, writes=1), Fate.UNANSWERED)
    region.nothing_is_on_its_way(given_up_before=region.check() + 1)
    region.end(region.begin("heir", "a path", region.blocks, writes=2), Fate.DONE)
    region.end_read(region.begin("heir", "a path", region.blocks), region.data(region.blocks, 1))
    with pytest.raises(Corruption):
        region.check()
