"""Beginning a rollback or a migration, and asking how it goes. `ha.procedures` carries them out."""

import asyncio
import errno
import secrets
import time
from typing import Any

from control.api.calls import require_upgraded_group, rpc
from control.api.namespaces import image_facts
from control.api.proto import operations_pb2 as pb
from control.ha.node import Node
from control.model.errors import GatewayError, require
from control.model.records import Image, ImageSpec, Namespace, Procedure
from control.model.rules import namespaces as namespace_rules
from control.model.rules import procedures as rules
from control.store import snapshots
from control.store.procedures import check_migration

# A rollback that began whenever Ceph came back would hit a disk whose owner had long given up, and mounted it again.
# So it has this long to stop the hosts, which is less than the command line waits for an answer.
_DEADLINE_SEC = 20
_CHECKS_SEC = 10


def _describe(procedure: Procedure | None) -> pb.procedure_status:
    if procedure is None:
        return pb.procedure_status()
    shown = ("id", "kind", "step", "percent", "error", "failure", "failure_code")
    return pb.procedure_status(**{name: getattr(procedure, name) for name in shown})


async def _find(node: Node, request: Any) -> Namespace:
    return (await node.store.fresh()).existing(request.subsystem_nqn).namespace(request.nsid)


async def _sole_image(node: Node, namespace: Namespace) -> Image:
    """The namespace's image, if nothing else uses it."""
    require_upgraded_group(node, "This")
    rules.check_idle(namespace)
    require(not namespace.snapshot, f"Namespace {namespace.nsid} is a snapshot", errno.EROFS)
    images, image = node.images, await node.bindings.image_of(namespace)
    require(not image.in_trash, f"Image {image} is in the trash: restore it first")
    shared = len(await node.bindings.exporters(image)) > 1 or await images.threads(images.is_exported_elsewhere, image)
    require(not shared, f"Image {image} is exported by another namespace too", errno.EBUSY)
    ours = " ".join(client for member in node.roster.live() for client in member.clients)
    strangers = [each for each in (await images.threads(images.watchers, image)).values() if each not in ours]
    require(not strangers, f"Image {image} is also open at {', '.join(strangers)}", errno.EBUSY)
    return image


async def _begin(node: Node, namespace: Namespace, **fields: Any) -> pb.procedure_status:
    size = (await image_facts(node, [namespace])).get(namespace.bdev_name, {}).get("size", 0)
    require(size, f"Namespace {namespace.nsid} is not open on this gateway: see `nvmeof-cli status`", errno.EAGAIN)
    procedure = Procedure(secrets.token_hex(8), step="checking", size=size, **fields)
    await node.store.commit(lambda state: rules.begin(state, namespace, procedure))
    return _describe(procedure)


@rpc.change
async def namespace_rollback(node: Node, request: pb.namespace_rollback_req) -> pb.procedure_status:
    deadline = int(time.time()) + _DEADLINE_SEC
    try:
        async with asyncio.timeout(_CHECKS_SEC):
            namespace = await _find(node, request)
            if (procedure := namespace.under_way) and procedure.snapshot and procedure.snapshot == request.snapshot:
                return _describe(procedure)
            image = await _sole_image(node, namespace)
            snapshot_id = await node.images.threads(snapshots.snapshot_id, node.images, image, request.snapshot)
    except TimeoutError:
        raise GatewayError(errno.ETIMEDOUT, "Ceph does not answer, so the rollback was not begun") from None
    fields = {"snapshot": request.snapshot, "snapshot_id": snapshot_id, "force": request.force, "deadline": deadline}
    return await _begin(node, namespace, image=image, **fields)


@rpc.change
async def namespace_migrate(node: Node, request: pb.namespace_migrate_req) -> pb.procedure_status:
    namespace = node.bindings.with_present_names(await _find(node, request))
    name, data_pool = request.rbd_image_name or namespace.rbd_image_name, request.rbd_data_pool_name
    destination = ImageSpec(request.rbd_pool_name, namespace.rados_namespace_name, name)
    namespace_rules.check_image_names(destination, data_pool)
    if (procedure := namespace.under_way) and (procedure.destination, procedure.data_pool) == (destination, data_pool):
        return _describe(procedure)
    namespace = await _find(node, request)
    image = await _sole_image(node, namespace)
    require(destination != image.spec, f"The namespace has image {image} already", errno.EEXIST)
    await node.images.threads(check_migration, node.images, image, namespace, destination, data_pool)
    return await _begin(node, namespace, image=image, destination=destination, data_pool=data_pool)


@rpc.read
async def get_procedure(node: Node, request: pb.get_procedure_req) -> pb.procedure_status:
    return _describe((await _find(node, request)).procedure)
