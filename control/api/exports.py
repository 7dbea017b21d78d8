"""Exporting an image and ending its export: the steps on the image that surround the commit."""

import asyncio
import contextlib
import errno

from msgspec.structs import replace

from control.api.calls import APPLY_WAIT_SEC, OWNERSHIP_WAIT_SEC, commit_or_undo, done, wait_applied
from control.api.proto import gateway_pb2 as pb
from control.ha import balance
from control.ha.node import Node
from control.model.errors import GatewayError, require
from control.model.records import Image, Namespace
from control.model.rules import namespaces as rules
from control.model.rules.procedures import check_image_idle
from control.model.state import Change, State
from control.store import snapshots
from control.store.configuration import Plan
from control.store.directory import ImageGone
from control.target.rpc import TargetError

_CLEAN_UPS_AT_ONCE = 8
_CLEAN_UP_WAIT_SEC = 15
# LUKS is slow on purpose, and a wrong passphrase shows only at the end.
_UNLOCK_WAIT_SEC = 90


async def export(node: Node, draft: Namespace) -> tuple[Namespace, str]:
    """An NSID or group of 0 in `draft` is chosen here. Returns what was stored, and any warning."""
    stored = draft
    users: set[str] = set()
    renamed: set[str] = set()

    def plan(state: State) -> Change:
        nonlocal stored
        scope = state.existing(draft.subsystem_nqn)
        if draft.anagrpid:
            rules.check_group(scope, draft.anagrpid, node.known_groups())
        group = draft.anagrpid or balance.choose_group(state, node.roster, scope, draft.location)
        # The checks that give EEXIST come first: ceph-csi repeats an add, and takes that for success.
        rules.check_image_unused(state, draft, users, renamed)
        rules.check_addition(state, node.config.gateway, draft)
        if image:
            check_image_idle(state, image.id)
        stored = replace(draft, nsid=rules.choose_nsid(state, scope, draft.nsid), anagrpid=group)
        return Change(put=(stored,), drop=scope.namespace_records(stored.nsid))

    rules.check_location(draft.location, node.known_groups())
    images, created = node.images, False
    (await node.store.fresh()).existing(draft.subsystem_nqn)
    image = await images.threads(images.directory.find, draft.image)
    if not draft.force:
        renamed = await node.bindings.renamed_from(draft.image)
        users = {other.uuid.lower() for other in await node.bindings.exporters(image)} if image else set()
    plan(state := node.store.state)
    passphrases = await node.key_servers.passphrases(state.scope(draft.subsystem_nqn), draft)
    if draft.create_image:
        image, created = await images.threads(images.create, draft, passphrases[0] if passphrases else None)
    elif draft.snapshot:
        image, created = await images.threads(snapshots.clone, images, draft), True
    image = image or await images.threads(images.named, draft.image)
    try:
        # An image that was there before is never ours to delete.
        draft = replace(draft, trash_image=draft.trash_image and created)
        # The mark is what binds the namespace to this very image.
        earlier_marks = await images.threads(_prepare, node, image, draft, created and not draft.snapshot)
        if draft.anagrpid:
            await node.pins.add(draft.uuid, draft.anagrpid)
        outcome = await commit_or_undo(node, plan, _UNLOCK_WAIT_SEC if passphrases else APPLY_WAIT_SEC)
    except GatewayError as error:
        await _clean_up_after(node, [replace(draft, trash_image=created)], image)
        if isinstance(error, TargetError):
            raise GatewayError(errno.ENODEV, f"Image {image} cannot be exported: {error}") from error
        raise
    if stale := [uuid for uuid in earlier_marks if uuid.lower() not in node.store.state.by_uuid and not draft.force]:
        with contextlib.suppress(GatewayError):
            await images.threads(images.release, image, stale)
    if stored.anagrpid not in node.roster.owners.get(stored.subsystem_nqn, ()):
        await node.until_in_place(OWNERSHIP_WAIT_SEC)
    return stored, outcome.error_message


def _prepare(node: Node, image: Image, namespace: Namespace, created: bool) -> list[str]:
    if not created:
        size = node.images.size(image)
        require(
            size and size % namespace.block_size == 0,
            f"The size of image {image}, {size} bytes, is not a multiple of the block size",
        )
    earlier_marks = node.images.claim(image, namespace)
    if namespace.disable_auto_resize or not created:
        node.images.set_auto_resize(image, not namespace.disable_auto_resize)
    return earlier_marks


async def commit_deletion(node: Node, plan: Plan) -> pb.req_status:
    """For a change that deletes namespaces: also frees their images."""
    change = await node.store.commit(plan)
    warning = await wait_applied(node, change)
    removed = [record for record in change.drop if isinstance(record, Namespace)]
    return done(warning, await _clean_up_after(node, removed))


_background: set[asyncio.Task[None]] = set()


async def _clean_up_after(node: Node, removed: list[Namespace], image: Image | None = None) -> str:
    """Frees the images of namespaces that are no longer stored, and deletes those so flagged. Returns warnings.

    `image` is for a namespace that was never stored, and so has no binding.
    """
    state = await node.store.fresh()
    pending = [namespace for namespace in removed if namespace.uuid.lower() not in state.by_uuid]
    if not pending:
        return ""
    await node.pins.remove([namespace.uuid for namespace in pending])
    warnings: list[str] = []
    progress = asyncio.Event()

    async def work() -> None:
        while pending:
            namespace = pending.pop()
            try:
                await _free(node, namespace, image)
            except GatewayError as error:
                # An image that has gone needs no release. But one that was to be removed may be there still.
                left = namespace.takes_its_image and not isinstance(error, ImageGone)
                if left or error.code not in (errno.ENOENT, errno.ENODEV):
                    warnings.append(str(error))
            progress.set()

    workers = {asyncio.create_task(work()) for _ in range(min(len(pending), _CLEAN_UPS_AT_ONCE))}
    for worker in workers:
        _background.add(worker)
        worker.add_done_callback(_background.discard)
    while (await asyncio.wait(workers, timeout=_CLEAN_UP_WAIT_SEC))[1]:
        if not progress.is_set():
            return "\n".join([*warnings, "Ceph does not answer: the images are still being released"])
        progress.clear()
    return "\n".join(warnings)


async def _free(node: Node, namespace: Namespace, image: Image | None) -> None:
    images, proven = node.images, True
    try:
        if image is None:
            bound = await node.bindings.look_up(namespace)
            image, proven = bound.image, bound.binding.proven
        unmarked = await images.threads(images.release, image, [namespace.uuid])
    finally:
        await node.bindings.forget(namespace.uuid)
    if namespace.takes_its_image:
        require(proven, f"Image {image} was kept: no export mark shows that it is the namespace's own")
        unused = unmarked and not await node.bindings.exporters(image)
        require(unused, f"Image {image} was kept: another namespace uses it")
        await images.threads(images.remove, image)
