"""Removes stopped gateways from the group, and the pins that hold namespaces to a gateway."""

from collections.abc import Collection

from control.ha import membership
from control.ha.node import Node
from control.model.records import Namespace
from control.model.roster import Member
from control.model.rules import namespaces as rules


async def unpin(node: Node, uuids: list[str]) -> None:
    await node.pins.remove(uuids)
    await node.store.commit(lambda state: rules.unpin(state, uuids))


async def remove_gateways(node: Node, members: Collection[Member]) -> None:
    """Unpins their namespaces, so that the balancer moves them. The members go last, so that this can be repeated."""
    groups, state = {member.group_id for member in members}, await node.store.fresh()
    await unpin(node, [each.uuid for each in state.all(Namespace) if each.anagrpid in groups])
    await node.rosters.amend(lambda roster: membership.forget(roster, [member.name for member in members]))
