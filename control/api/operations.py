"""Our own calls, beyond upstream's."""

import asyncio
import errno
import time
from typing import Any

import msgspec

from control.api.calls import done, rpc
from control.api.hosts import UNCHANGED_KEY
from control.api.listeners import address_family
from control.api.namespaces import image_facts, pinned_uuids, select, with_present_names
from control.api.proto import operations_pb2 as pb
from control.api.proto.gateway_pb2 import req_status
from control.api.volumes import describe_limits
from control.ha import gaps, health, membership
from control.ha.node import Node
from control.ha.placement import Placement, place
from control.ha.postponed import without_called_off_moves
from control.ha.reporter import SURVEY_SEC
from control.model.errors import GatewayError, require
from control.model.records import (
    OWN_FIELDS,
    Host,
    KmipEndpoint,
    Listener,
    NamespaceHost,
    Qos,
    Record,
    Subsystem,
)
from control.model.roster import Member, Roster

_DRAIN_WAIT_SEC = 30
_CENSUS_WAIT_SEC = 3
_DATA_PATH_FIELDS = ("serving", "direct", "direct_ios", "librbd_ios", "fallbacks", "failures", "waits")
# Time for a second attempt at a move that a brief stall has called off.
_STUCK_WAIT_SEC = 6
_KEY_FIELDS = ("psk", "dhchap_key", "dhchap_ctrlr_key")


def _public_fields(record: Record) -> dict[str, Any]:
    stored = msgspec.to_builtins(record)
    fields = {name: stored[name] for name in stored if not name.endswith("_encrypted") and name not in OWN_FIELDS}
    fields.pop("pinned", None)
    return fields | {name: UNCHANGED_KEY if fields[name] else None for name in _KEY_FIELDS if name in fields}


@rpc.read
async def get_configuration(node: Node, _request: pb.get_configuration_req) -> pb.configuration:
    state = await node.store.fresh()
    reply = pb.configuration(pinned=sorted(await pinned_uuids(node, list(state.by_uuid.values()))))
    tables: tuple[tuple[type[Record], Any], ...] = (
        (Subsystem, reply.subsystems),
        (Qos, reply.qos),
        (NamespaceHost, reply.namespace_hosts),
        (Host, reply.hosts),
    )
    for kind, table in tables:
        for record in sorted(state.all(kind), key=lambda each: each.key):
            table.add(**_public_fields(record))
    namespaces = await with_present_names(node, select(state, ""))
    facts = await image_facts(node, namespaces)
    for namespace in namespaces:
        size = 0 if namespace.snapshot else facts.get(namespace.bdev_name, {}).get("size", 0)
        reply.namespaces.add(**_public_fields(namespace) | {"size": size, "rbd_image_name": namespace.shown_image_name})
    reply.subsystem_limits.extend(describe_limits(list(state.all(Subsystem))))
    for listener in sorted(state.all(Listener), key=lambda each: each.key):
        fields = _public_fields(listener)
        reply.listeners.add(nqn=fields.pop("subsystem_nqn"), adrfam=address_family(listener.traddr), **fields)
    for entry in sorted(state.all(KmipEndpoint), key=lambda each: each.key):
        described = reply.kmip_endpoints.add(subsystem_nqn=entry.subsystem_nqn, server_name=entry.server_name)
        described.endpoints.add(address=entry.address, port=entry.port)
    return reply


@rpc.read
async def list_data_paths(node: Node, request: pb.list_data_paths_req) -> pb.data_paths:
    namespaces = select(await node.store.fresh(), request.subsystem_nqn)
    known = await image_facts(node, namespaces)
    reply = pb.data_paths()
    for namespace in namespaces:
        facts = known.get(namespace.bdev_name, {"direct_reason": "the image is not open"})
        counts = {name: facts.get(name) for name in _DATA_PATH_FIELDS}
        reply.namespaces.add(
            subsystem_nqn=namespace.subsystem_nqn, nsid=namespace.nsid, reason=facts["direct_reason"], **counts
        )
    return reply


def member_named(roster: Roster, wanted: str) -> Member:
    """By its name or its host's."""
    found = [member for member in roster.members.values() if wanted in (member.name, member.host_name)]
    require(found, f"The group has no gateway {wanted!r}", errno.ENODEV)
    return max(found, key=lambda member: (member.name == wanted, bool(member.incarnation)))


@rpc.change
async def drain_gateway(node: Node, request: pb.drain_gateway_req) -> req_status:
    def name_in(roster: Roster) -> str:
        return member_named(roster, request.gateway or node.name).name

    if not request.drain:
        await let_hosts_be_compared()
    roster = await node.rosters.amend(lambda old: membership.update(old, name_in(old), drained=request.drain))
    name = name_in(roster)
    roster = await _until_handed_over(node, roster, name)
    left = health.namespaces_served(node.store.state, roster)[name] if request.drain else 0
    kept = f"{name} still serves {left} namespaces that no other gateway can" if left else ""
    return done(kept, *(await _hosts_without_a_path(node) if request.drain else ()))


async def _until_handed_over(node: Node, roster: Roster, name: str) -> Roster:
    began = time.monotonic()
    try:
        async with asyncio.timeout(_DRAIN_WAIT_SEC):
            while True:
                placement = place(roster, roster.owners)
                if without_called_off_moves(roster, placement) == roster.owners:
                    if not (stuck := _stuck_between(roster, placement, name)):
                        return roster
                    require(
                        time.monotonic() - began < _STUCK_WAIT_SEC,
                        "Stored, but some groups stay where they are until Ceph answers the commands of these "
                        f"namespaces: {', '.join(stuck)}",
                        errno.ETIMEDOUT,
                    )
                await asyncio.sleep(0.02)
                roster = (await node.rosters.look()).roster
    except TimeoutError:
        raise GatewayError(errno.ETIMEDOUT, "Stored, but the hand-over is not over: see `nvmeof-cli status`") from None


async def let_hosts_be_compared() -> None:
    """A host that connected just before the request takes one survey to be listed, and another to be missed."""
    await asyncio.sleep(3 * SURVEY_SEC)


async def _hosts_without_a_path(node: Node) -> list[str]:
    try:
        async with asyncio.timeout(_CENSUS_WAIT_SEC):
            await let_hosts_be_compared()
            census = await node.census.read(roster := node.roster)
    except (TimeoutError, GatewayError):
        return ["The hosts' paths could not be checked: see `nvmeof-cli status`"]
    return [problem.reason for problem in gaps.path_problems(node.store.state, roster, census)]


def _stuck_between(roster: Roster, placement: Placement, name: str) -> list[str]:
    """The namespaces that hold up a move to or from this gateway."""
    return [
        f"{each.nqn}/{each.nsid}"
        for member in roster.live()
        for each in member.stuck
        if (heir := placement.get(each.nqn, {}).get(each.group, member.name)) != member.name
        and name in (member.name, heir)
    ]
