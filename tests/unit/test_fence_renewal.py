"""How long the clients of a target that may be only frozen stay blocklisted."""

import asyncio
import time
from types import SimpleNamespace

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
