"""Images that another gateway group has marked as its own, and taking them over when that group is no more."""

import asyncio
import errno

from control.api.calls import done, rpc
from control.api.proto import operations_pb2 as pb
from control.api.proto.gateway_pb2 import req_status
from control.ha.node import Node
from control.model import names
from control.model.errors import require
from control.model.records import ImageSpec
from control.store import snapshots


def _spec(name: pb.image_name) -> ImageSpec:
    for text in (name.pool, name.rados_namespace, name.image):
        names.check_text("The pool, RADOS namespace or image", text)
    return ImageSpec(name.pool, name.rados_namespace, name.image)


@rpc.read
async def list_missing_images(node: Node, request: pb.image_names) -> pb.missing_images:
    def exists(spec: ImageSpec) -> bool:
        name, at, snapshot = spec.name.partition("@")
        image = node.images.directory.find(ImageSpec(spec.pool, spec.namespace, name))
        return image is not None and (not at or snapshot in snapshots.snapshot_ids(node.images, image))

    def missing() -> list[pb.image_name]:
        return [each for each in request.images if not exists(_spec(each))]

    return pb.missing_images(images=await node.images.threads(missing))


@rpc.read
async def list_foreign_exports(node: Node, request: pb.image_names) -> pb.foreign_exports:
    images = node.images

    def look(name: pb.image_name) -> list[pb.foreign_export]:
        if not (image := images.directory.find(_spec(name))) or not (marks := images.foreign_marks(image)):
            return []
        watchers = sorted(images.watchers(image).values())
        return [pb.foreign_export(image=name, group=each.group, uuid=each.uuid, watchers=watchers) for each in marks]

    found = await asyncio.gather(*(images.threads(look, name) for name in request.images))
    return pb.foreign_exports(exports=[each for exports in found for each in exports])


@rpc.change
async def take_over_image(node: Node, request: pb.take_over_image_req) -> req_status:
    images = node.images
    image = await images.threads(images.named, _spec(request.image))
    # Every gateway of a group has all of its images open.
    watchers = sorted((await images.threads(images.watchers, image)).values())
    require(not watchers, f"Image {image} is open at {', '.join(watchers)}: stop the old group", errno.EBUSY)
    await images.threads(images.remove_foreign_mark, image, request.uuid)
    return done()
