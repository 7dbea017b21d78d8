"""A procedure that fails before it has changed anything gives the hosts their disk back."""

import asyncio
import errno
from types import SimpleNamespace

import pytest

from control.ha.procedures import _Worker
from control.model.errors import GatewayError
from control.model.records import Image, ImageId, ImageSpec, Namespace, Procedure
from control.model.state import Change, State

UUID = "6f1c1f0e-7a54-4a0e-9d3c-0c6f1e2b3a4d"


class Node:
    """Has one namespace, whose image is closed for a migration."""

    name, target = "gw", True
    roster = SimpleNamespace(members={"gw": SimpleNamespace(incarnation="run")})
    events = SimpleNamespace(record=lambda *_, **__: None)

    def __init__(self, roster_wait_s):
        image = Image(ImageId(1, "", "abc"), ImageSpec("rbd", "", "disk"))
        procedure = Procedure("id", "preparing", image, 1 << 20, destination=ImageSpec("fast", "", "disk"))
        names = {"subsystem_nqn": "nqn.2016-06.io.spdk:a", "rbd_pool_name": "rbd", "rbd_image_name": "disk"}
        self.namespace = Namespace(nsid=1, uuid=UUID, block_size=512, procedure=procedure, **names)
        self.rosters = SimpleNamespace(look=lambda: asyncio.sleep(roster_wait_s))
        self.store = SimpleNamespace(commit=self._commit)

    async def _commit(self, plan):
        (self.namespace,) = plan(State().changed(Change(put=(self.namespace,)))).put


@pytest.mark.parametrize(
    ("fault", "roster_wait_s"),
    [(TypeError("a fault of ours"), 0), (GatewayError(errno.EBUSY, "It is held open"), 3600)],
    ids=["internal error", "silent roster"],
)
def test_it_is_called_off(fault, roster_wait_s):
    node = Node(roster_wait_s)

    async def fail():
        async with asyncio.timeout(10), _Worker(node, None, node.namespace, "run")._failure_noted():
            raise fault

    asyncio.run(fail())
    assert not node.namespace.suspended
    assert node.namespace.procedure.failure.endswith("The disk is as it was")
