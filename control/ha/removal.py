"""Removes stopped gateways from the group, at the operator's word or the Ceph monitor's."""

from collections.abc import Collection

from control.ha import membership
from control.ha.node import Node
from control.model.records import Namespace
from control.model.roster import Member


async def remove_gateways(node: Node, members: Collection[Member]) -> None:
    """Unpins their namespaces, so that the balancer moves them. The members go last, so that this can be repeated."""
    groups, state = {member.group_id for member in members}, await node.store.fresh()
    await node.pins.remove([each.uuid for each in state.all(Namespace) if each.anagrpid in groups])
    await node.rosters.amend(lambda roster: membership.forget(roster, [member.name for member in members]))
