"""The group's history: recording calls in it, and reading it."""

import asyncio
import errno
import json
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict

from control.api.calls import rpc
from control.api.hosts import UNCHANGED_KEY
from control.api.proto import operations_pb2 as pb
from control.ha.node import Node
from control.model.errors import GatewayError, require
from control.store.events import KEPT

_DEFAULT_COUNT = 50
_OWN_EVENTS_WAIT_SEC = 0.2
_READ_WAIT_SEC = 1.2
# Ceph's monitor client repeats it, and it changes nothing.
_UNRECORDED = "set_ana_state"


def _is_secret(field: str) -> bool:
    """By the look of its name, so that a new field is safe from the start."""
    return field.endswith("key") or any(word in field for word in ("psk", "secret", "pass"))


def record_call(node: Node, method: str, request: Any, caller: str, error: str) -> None:
    if method == _UNRECORDED:
        return
    values = {}
    for name, value in MessageToDict(request, preserving_proto_field_name=True).items():
        if _is_secret(name) and value not in ("", UNCHANGED_KEY):
            value = "<key>"
        values[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    node.events.record("change", method, caller, values, error)


@rpc.read
async def list_events(node: Node, request: pb.list_events_req) -> pb.events:
    require(request.count <= KEPT, f"The history holds {KEPT} events at most", errno.EINVAL)
    after, reply = request.after if request.HasField("after") else None, pb.events()
    await node.events.until_stored(_OWN_EVENTS_WAIT_SEC)
    try:
        async with asyncio.timeout(_READ_WAIT_SEC):
            found = list((await node.events.read(after, request.count or _DEFAULT_COUNT)).items())
    except TimeoutError:
        if after is not None:
            raise GatewayError(errno.ETIMEDOUT, "Ceph does not answer") from None
        found = [(0, event) for event in node.events.unstored][-(request.count or _DEFAULT_COUNT) :]
        reply.error_message = "Ceph does not answer: these are only the events that this gateway has yet to store"
    for number, event in found:
        reply.events.add(number=number, **msgspec.structs.asdict(event))
    return reply
