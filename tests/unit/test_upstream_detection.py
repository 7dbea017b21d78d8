"""What counts as evidence of an upstream gateway, while something watches the state object."""

import asyncio
from types import SimpleNamespace

import pytest

from control.ha.upstream import Detector, answering_machines
from control.model.roster import Member, Roster
from control.store.monitor import Registration

OURS, DOWN = "ours", "down"


@pytest.mark.parametrize(
    ("history", "present"),
    [
        ([("CREATED", DOWN)], False),
        ([("AVAILABLE", OURS), ("AVAILABLE", DOWN), ("UNAVAILABLE", DOWN)], False),
        ([("UNAVAILABLE", DOWN), ("CREATED", OURS), ("CREATED", DOWN)], False),
        ([("UNAVAILABLE", DOWN), ("CREATED", DOWN), ("CREATED", DOWN)], True),
        ([("AVAILABLE", DOWN), ("CREATED", DOWN)], True),
        ([("UNAVAILABLE", DOWN), ("CREATED", DOWN), ("CREATED", OURS)], False),
    ],
)
def test_a_registered_gateway_counts_once_it_announces_a_start_that_is_not_ours(history, present):
    watched = SimpleNamespace(notify=lambda done: done(1))
    detector = Detector(SimpleNamespace(ask_monitor=lambda _: None), watched, "gw0")
    for availability, runs in history:
        registrations = {"gw1": Registration(2, "", availability, enabled=True)}
        roster = Roster(members={"gw1": Member("gw1", 2, "", "", 0, "", incarnation="a" if runs == OURS else "")})
        detector.follow(registrations, roster)
    assert asyncio.run(detector.is_present(registrations, roster)) == present


def test_neither_our_clients_nor_a_bystander_make_a_silent_gateway_pass_for_a_running_one():
    roster = Roster(members={"gw0": Member("gw0", 1, "", "", 0, "", incarnation="a", clients=("192.0.2.1:0/1",))})
    answers = {"192.0.2.1:0/1": True, "192.0.2.2:0/2": False, "192.0.2.2:0/3": True, "192.0.2.3:0/4": True}
    assert answering_machines(roster, answers) == {"192.0.2.3"}
