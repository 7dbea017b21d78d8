"""What all handlers share: their registry, and the one way to change the configuration."""

import errno
from typing import Any

from control.api.proto import gateway_pb2 as pb
from control.api.registry import Registry
from control.ha.node import Node
from control.model.errors import GatewayError, require
from control.model.state import Change, State
from control.store.configuration import Plan

rpc = Registry()

APPLY_WAIT_SEC = 10
OWNERSHIP_WAIT_SEC = 2


class NotApplied(GatewayError):
    """The change is stored, but this gateway's target refused it."""

    def __init__(self, cause: GatewayError) -> None:
        super().__init__(errno.EIO, f"Stored, but not in effect on this gateway, which keeps trying: {cause}")
        self.cause = cause


async def wait_applied(node: Node, change: Change, wait_sec: float = APPLY_WAIT_SEC) -> str:
    """Waits until a stored change has its effect here. Returns a warning if that takes long."""
    if node.target is None:
        return ""
    try:
        if failure := await node.target.wait_applied(change, wait_sec):
            raise NotApplied(failure)
    except TimeoutError:
        return "Stored, but still being applied: see `nvmeof-cli status`"
    return ""


async def commit(node: Node, plan: Plan) -> pb.req_status:
    return pb.req_status(error_message=await wait_applied(node, await node.store.commit(plan)))


async def commit_ownership_change(node: Node, plan: Plan) -> pb.req_status:
    """For a change that may move namespaces between gateways: also waits a little for the move."""
    outcome = await commit(node, plan)
    await node.until_in_place(OWNERSHIP_WAIT_SEC)
    return outcome


async def commit_or_undo(node: Node, plan: Plan, wait_sec: float = APPLY_WAIT_SEC) -> pb.req_status:
    """For an addition. One that the target refuses from the start was a bad request, so it is taken back."""
    change = await node.store.commit(plan)
    try:
        return done(await wait_applied(node, change, wait_sec))
    except NotApplied as refusal:

        def undo(state: State) -> Change:
            return Change(drop=tuple(r for r in change.put if state.scope(r.subsystem_nqn).get(type(r), *r.parts) == r))

        await commit(node, undo)
        raise refusal.cause from None


def require_upgraded_group(node: Node, what: str) -> None:
    older = node.roster.has_first_release() or node.roster.upstream is not None
    require(not older, f"{what} needs every running gateway of the group to be upgraded", errno.EOPNOTSUPP)


def done(*warnings: str) -> pb.req_status:
    return pb.req_status(error_message="\n".join(filter(None, warnings)))


def enum_name(enumeration: Any, number: int, what: str) -> Any:
    if number not in enumeration.values():
        raise GatewayError(errno.EINVAL, f"Unknown {what} {number}")
    return enumeration.Name(number)
