"""Writes a renamed image's new name into its namespace's record, which is all that older releases go by.

Ours take such a change in their stride. An older gateway removes the namespace and adds it again, so the record waits
while one of those serves it.
"""

from msgspec.structs import replace

from control.ha.node import Node
from control.model.records import Namespace
from control.model.roster import Member, Roster
from control.model.state import Change, State


async def follow(node: Node) -> None:
    await node.bindings.refresh(node.store.state.by_uuid.values())
    stored = node.store.state.by_uuid.values()
    renamed = [(old, new) for old in stored if (new := node.bindings.with_present_names(old)) is not old]
    # Upstream would go on to remove whichever image has the old name, if the namespace is flagged for that.
    if not renamed or node.roster.upstream is not None:
        return
    if await node.is_beside_upstream():
        return
    updates = [(old, await _next_record(node, old, new)) for old, new in renamed]

    def plan(state: State) -> Change:
        return Change(
            put=tuple(new for old, new in updates if new != old and state.by_uuid.get(old.uuid.lower()) == old)
        )

    if plan(node.store.state):
        await node.store.commit(plan)


async def _next_record(node: Node, old: Namespace, new: Namespace) -> Namespace:
    roster, nqn = node.roster, old.subsystem_nqn
    owner = roster.members.get(roster.owners.get(nqn, {}).get(old.anagrpid, ""))
    if owner is None or owner.binds_images or old.anagrpid in owner.report.unable.get(nqn, ()):
        return new
    if old.image == new.image or not await node.images.threads(node.images.directory.find, old.image):
        return old
    # Another image has the old name, and the owner would serve that after a restart. So this cannot wait: the
    # namespace moves to one of ours if it may, and gets its new name in the next round.
    if old.uuid.lower() not in await node.pins.read():
        limit = node.store.state.existing(nqn).subsystem.max_namespaces
        for member in roster.live():
            if member.group_id <= limit and _can_take(roster, member, old):
                return replace(old, anagrpid=member.group_id)
    return new


def _can_take(roster: Roster, member: Member, namespace: Namespace) -> bool:
    nqn, report = namespace.subsystem_nqn, member.report
    owns_its_group = roster.owners.get(nqn, {}).get(member.group_id, member.name) == member.name
    ready = member.willing and not report.starting and nqn in report.paths and nqn not in report.unable
    ready = ready and report.has_all_hosts(nqn, namespace.anagrpid)
    return member.binds_images and owns_its_group and ready and namespace.location in ("", report.location)
