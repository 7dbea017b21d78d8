"""How long the clients of a target that may be only frozen stay blocklisted."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from control.ha import membership
from control.ha.chores import Chores
from control.model.roster import Fence, Member, Roster
from control.store.blocklist import Blocklist

HOUR, DAY = 3600, 86400


class Node:
    name, target = "gw0", object()

    def __init__(self, *fences):
        self.roster = Roster(members={"gw0": Member("gw0", 1, "", "", 0, "", incarnation="a")}, fences=fences)
        self.rosters = SimpleNamespace(amend=self._amend)
        self.blocklist = Blocklist(SimpleNamespace(blocklist=self._blocklist))
        self.expiry = {}

    async def _amend(self, change):
        self.roster = change(self.roster)
        return self.roster

    def _blocklist(self, address, seconds):
        self.expiry[address] = time.time() + seconds


def test_entries_are_restored_for_thirty_days_and_then_end(monkeypatch):
    pending, dead = Fence("pending", ("p",), "gw0"), Fence("dead", ("d",), "gw0", dead=True, done=True)
    node = Node(pending, dead, Fence("crashed", ("c",), "gw0", done=True))
    start = 1_800_000_000
    for now in range(start, start + 40 * DAY, 6 * HOUR):
        monkeypatch.setattr(time, "time", lambda now=now: now)
        node.expiry.clear()
        asyncio.run(Chores(node)._renew_fences())
        if now < start + 30 * DAY:
            assert node.expiry.keys() == {"c"}
            assert start + 30 * DAY <= node.expiry["c"] <= start + 31 * DAY
        else:
            assert not node.expiry
    assert node.roster.fences == (pending, dead)


def renewed_after(change):
    """gw1 is given up, and then `change` happens to the roster."""
    lost = Member("gw1", 2, "", "", 0, "boot1 1 ::1 5500", "", "lost", clients=("[2001:db8::1]:0/7",))
    node = Node()
    roster = membership.retire(membership.join(node.roster, lost, {}, 16), "gw1", "gw0")
    node.roster = change(membership.finish_fence(roster, "lost"))
    asyncio.run(Chores(node)._renew_fences())
    return bool(node.expiry)


@pytest.mark.parametrize(
    ("seat", "manager", "renewed"),
    [
        ("boot2 1 ::1 5500", "[v2:[2001:db8::1]:0/9]", False),
        ("boot2 1 ::1 5500", "[v2:[2001:db8::2]:0/9]", True),  # On another machine.
        ("boot1 2 ::1 5500", "[v2:[2001:db8::1]:0/9]", True),  # In another container.
    ],
)
def test_renewal_ends_when_the_machine_has_rebooted(seat, manager, renewed):
    successor = Member("gw1", 0, "", "", 0, seat, manager, "next")
    assert renewed_after(lambda roster: membership.join(roster, successor, {}, 16)) == renewed


@pytest.mark.parametrize(("removed", "renewed"), [("gw1", False), ("gw2", True)])
def test_renewal_ends_when_the_gateway_is_removed(removed, renewed):
    assert renewed_after(lambda roster: membership.forget(roster, {removed})) == renewed
