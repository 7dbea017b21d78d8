"""Stopping a gateway, retiring it, and changing the encryption key."""

import asyncio
import errno

from control.api.calls import commit, done, rpc
from control.api.operations import let_hosts_be_compared, member_named
from control.api.proto import operations_pb2 as pb
from control.api.proto.gateway_pb2 import req_status
from control.ha import removal, stopping
from control.ha.node import Node
from control.model.errors import GatewayError, require
from control.model.records import Listener
from control.model.roster import Hosts, Roster
from control.model.state import Change, State

_CEPH_WAIT_SEC = 3
_MOST_OBSTACLES = 20
# A gateway looks at its key file every 2 s.
_KEY_FILES_WAIT_SEC = 5


@rpc.read
async def check_gateway_stop(node: Node, request: pb.check_gateway_stop_req) -> pb.stop_check:
    try:
        async with asyncio.timeout(_CEPH_WAIT_SEC):
            before = await node.rosters.look()
            await let_hosts_be_compared()
            state, after = await node.store.fresh(), await node.rosters.look()
            census = await node.census.read(after.roster)
    except TimeoutError:
        return pb.stop_check(gateway=request.gateway or node.name, obstacles=["Ceph does not answer"])
    member = member_named(after.roster, request.gateway or node.name)
    found = []
    if member.incarnation:
        found = stopping.obstacles(member.name, state, before, after, _told_by_caller(request) | census)
    if (more := len(found) - _MOST_OBSTACLES) > 0:
        found[_MOST_OBSTACLES:] = [f"And {more} more"]
    unlisted = [each.name for each in after.roster.live() if not each.binds_images]
    return pb.stop_check(gateway=member.name, ok=not found, obstacles=found, unlisted=unlisted)


def _told_by_caller(request: pb.check_gateway_stop_req) -> dict[str, Hosts]:
    told: dict[str, Hosts] = {}
    for name, listed in request.connections.items():
        hosts: dict[str, set[str]] = {}
        for each in listed.connections:
            if each.connected and each.qpairs_count > 0:
                hosts.setdefault(each.subsystem, set()).add(each.nqn)
        told[name] = {nqn: frozenset(found) for nqn, found in hosts.items()}
    return told


async def _require_no_upstream(node: Node, trait: str) -> None:
    why = f"An upstream gateway, which {trait}, is running, or something else watches the state object"
    require(not await node.may_be_beside_upstream(), why, errno.EBUSY)


@rpc.change
async def delete_gateway(node: Node, request: pb.delete_gateway_req) -> req_status:
    roster = (await node.rosters.look()).roster
    member = member_named(roster, request.gateway)
    require(not member.incarnation, f"{member.name} is running: stop it first", errno.EBUSY)
    require(not roster.fencing(), "A failover is under way: try again", errno.EAGAIN)
    # Nothing records an upstream gateway's host name.
    await _require_no_upstream(node, "may use these listeners")

    def drop_listeners(state: State) -> Change:
        return Change(drop=tuple(each for each in state.all(Listener) if each.host_name == member.host_name))

    # Listeners belong to a host name, which a successor may have by now.
    if all(other is member or other.host_name != member.host_name for other in roster.members.values()):
        await commit(node, drop_listeners)
    await removal.remove_gateways(node, [member])
    require(member.name not in node.roster.members, f"{member.name} has started again meanwhile", errno.EBUSY)
    if member.name in node.registrations:
        command = f"ceph nvme-gw delete {member.name} {node.cluster.pool} '{node.cluster.group}'"
        return done(f"Ceph's monitor still lists it: run `{command}`")
    return done()


def _key_obstacles(roster: Roster, newest: str) -> list[str]:
    found = []
    for member in roster.members.values():
        if member.incarnation and not member.binds_images:
            found.append(f"{member.name} knows one key only: upgrade it")
        elif member.key_ids[:1] != (newest,):
            advice = "put it first in its key file" if member.incarnation else "start it, or use `gateway del`"
            found.append(f"{member.name} does not have key {newest} in front: {advice}")
    return found


@rpc.change
async def rotate_encryption_key(node: Node, _request: pb.rotate_encryption_key_req) -> pb.key_rotation:
    vault = node.vault
    await node.follow_key_file()
    require(vault.is_on, "Keys are not stored encrypted: see encryption_key and enable_key_encryption", errno.ENOKEY)
    newest, deadline = vault.key_ids[0], asyncio.get_running_loop().time() + _KEY_FILES_WAIT_SEC
    while True:
        obstacles = _key_obstacles((await node.rosters.look()).roster, newest)
        await _require_no_upstream(node, "knows one key only")
        if not obstacles:
            break
        if asyncio.get_running_loop().time() > deadline:
            raise GatewayError(errno.EBUSY, "\n".join([*obstacles, "Keep the old key until this succeeds"]))
        await asyncio.sleep(0.2)
    await node.store.commit(vault.migration)
    secrets, left = vault.audit(await node.store.fresh())
    advice = "These have keys that cannot be decrypted here. Add the key that they were stored with, or set them again"
    require(not left, f"{advice}: {', '.join(left[:_MOST_OBSTACLES])}", errno.ENOKEY)
    return pb.key_rotation(key_id=newest, secrets=secrets)
