"""A layout and a roster that follow changes must equal those that are worked out at once."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from control.ha import layout, membership
from control.ha.layout import Layout
from control.ha.placement import place
from control.model.records import Socket
from control.model.roster import ANY_GROUP, INCARNATION_PREFIX, Gap, Member, Path, Roster
from control.store.roster_codec import RosterCodec

NAMES = ("gw1", "gw2", "gw3")
SUBSYSTEMS = ("a", "b", "c", "d")
PATHS = (Path(Socket("192.0.2.1", 4420), False),)


def new_roster():
    members = (Member(name, n, name, "", 0, name, incarnation=INCARNATION_PREFIX) for n, name in enumerate(NAMES, 1))
    return Roster(members={member.name: member for member in members})


def toggled(dice, mapping, value):
    nqn = dice.choice(SUBSYSTEMS)
    return {key: each for key, each in mapping.items() if key != nqn} | ({nqn: value} if dice.random() < 0.6 else {})


def changed_report(dice, report):
    gap = Gap(dice.randint(0, 2), dice.random() < 0.5, dice.random() < 0.5)
    choices = {
        "paths": toggled(dice, report.paths, PATHS),
        "unable": toggled(dice, report.unable, (dice.randint(1, 3),)),
        "gaps": toggled(dice, report.gaps, {dice.choice((ANY_GROUP, 1, 2)): gap}),
        "awaited": tuple(toggled(dice, dict.fromkeys(report.awaited), None)),
        "host_counts": toggled(dice, report.host_counts, dice.randint(0, 2)),
        "location": dice.choice(("", "east")),
        "retiring": dice.random() < 0.2,
        "starting": dice.random() < 0.2,
    }
    name = dice.choice(list(choices))
    return replace(report, **{name: choices[name]})


def changed_roster(dice, roster):
    name, chance = dice.choice(NAMES), dice.random()
    if chance < 0.7:
        return membership.update(roster, name, report=changed_report(dice, roster.members[name].report))
    if chance < 0.9:
        return replace(roster, owners=toggled(dice, roster.owners, {dice.randint(1, 4): name}))
    if chance < 0.92:
        return replace(roster, upstream=dice.choice((None, None, ())))
    incarnation = dice.choice(("", "first release", INCARNATION_PREFIX, INCARNATION_PREFIX))
    return membership.update(roster, name, incarnation=incarnation, drained=dice.random() < 0.2)


def test_it_equals_a_placement_of_everything():
    for seed in range(30):
        dice, followed, roster, groups = random.Random(seed), Layout("gw1"), new_roster(), {}
        for _ in range(200):
            if dice.random() < 0.1:
                groups = toggled(dice, groups, set(dice.sample((1, 2, 3, 4), dice.randint(0, 4))))
            else:
                roster = changed_roster(dice, roster)
            followed.follow(roster, groups)
            heirs = place(roster, groups)
            assert followed.placement == heirs, seed
            everything = [
                (nqn, group, roster.owners.get(nqn, {}).get(group), heirs.get(nqn, {}).get(group))
                for nqn in SUBSYSTEMS
                for group in range(1, 5)
            ]
            assert set(followed.moves()) == {each for each in everything if each[2] != each[3]}, seed
            owned = {(nqn, group) for nqn, groups_owned in followed.owned.items() for group in groups_owned}
            assert owned == {each[:2] for each in everything if each[2] == "gw1"}, seed


def test_a_roster_is_read_whole_and_shares_what_has_not_changed():
    dice, known, roster = random.Random(1), Roster(), new_roster()
    codecs = RosterCodec(), RosterCodec()
    for _ in range(1000):
        roster = changed_roster(dice, roster)
        read = codecs[1].decode(document := codecs[0].encode(roster))
        assert (read, document, codecs[1].encode(read)) == (roster, msgspec.json.encode(roster), document)
        if known.members:
            assert (read.owners is known.owners) == (list(read.owners.items()) == list(known.owners.items()))
        for name, member in known.members.items():
            paths = read.members[name].report.paths
            assert (paths is member.report.paths) == (list(paths) == list(member.report.paths))
        known = read
    assert codecs[1].decode(b'{"format": 1}') == Roster()
    for corrupt in b"{}", b'{"format": 1, "owners": {"a": 7}}':
        with pytest.raises(msgspec.DecodeError):
            codecs[1].decode(corrupt)


def test_a_new_listener_places_only_its_own_subsystem(monkeypatch):
    followed, roster, groups, asked = Layout("gw1"), new_roster(), {nqn: {1, 2} for nqn in SUBSYSTEMS}, []
    followed.follow(roster, groups)
    monkeypatch.setattr(layout, "place", lambda roster, some: asked.extend(some) or place(roster, some))
    report = replace(roster.members["gw2"].report, paths={"b": PATHS}, awaited=("b",))
    followed.follow(membership.update(roster, "gw2", report=report, pulse=1, settled=7), groups)
    assert asked == ["b"]
