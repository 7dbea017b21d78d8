"""Keeps the used space that hosts are told near the truth. An image that has had no I/O is not read again."""

from control.ha.node import Node

_REST_SEC = 5
_IMAGES_PER_SEC = 32
_WAIT_SEC = 2


class UsageFollower:
    def __init__(self, node: Node) -> None:
        self._node = node
        # The UUIDs of those that have changed and are yet to be measured, oldest first.
        self._due: dict[str, None] = {}

    async def follow(self) -> None:
        """Once a second."""
        node, running = self._node, self._node.running()
        changed = await running.call("bdev_rbd_take_changed", rest_ms=1000 * _REST_SEC)
        self._due |= dict.fromkeys(name.removeprefix("bdev_").lower() for name in changed)
        images = {}
        for uuid in list(self._due)[:_IMAGES_PER_SEC]:
            del self._due[uuid]
            if (namespace := node.store.state.by_uuid.get(uuid)) and (image := node.bindings.known(namespace)):
                images[namespace] = image
        spaces = await node.images.usage.measure(images.values(), _WAIT_SEC)
        for namespace, image in images.items():
            if space := spaces.get(image.id):
                unused = 0 if space.used is None else space.size - space.used
                await running.call("bdev_rbd_set_usage", name=namespace.bdev_name, unused_bytes=unused)
            elif not image.id.format_1:
                self._due[namespace.uuid.lower()] = None
