"""Finds the image of a namespace that has no binding yet, from the export marks."""

import asyncio
import contextlib
import errno
import logging
from dataclasses import dataclass

from control.model.errors import GatewayError, require
from control.model.records import Image, ImageId, Namespace
from control.store.configuration import Store
from control.store.directory import ImageGone
from control.store.images import Images, Provenance

log = logging.getLogger(__name__)

_READS_AT_ONCE = 16
_POOL_WAIT_SEC = 5

# By UUID, the images that bear a namespace's mark and are not known to have inherited it.
_Marked = dict[str, dict[ImageId, Provenance]]


@dataclass(frozen=True)
class _Scan:
    """An image is marked when its namespace is added, so one scan answers for all that were stored by then."""

    uuids: frozenset[str]
    # A pool that has not answered by the deadline is left out until it does. The scan goes on waiting for it.
    answered: asyncio.Event
    deadline: float
    # None if the pool cannot be read.
    result: asyncio.Task[_Marked | None]


class Search:
    def __init__(self, store: Store, images: Images) -> None:
        self._store, self._images = store, images
        self._scans: dict[tuple[int, str], _Scan] = {}

    async def image_for(self, namespace: Namespace, named: Image | None, origin: Provenance) -> tuple[ImageId, bool]:
        """The image, and whether a mark proves it. `named` has the name on record, and `origin` is its header."""
        uuid, spec = namespace.uuid.lower(), namespace.image
        marked = await self._marked(namespace)
        if own := [image_id for image_id, provenance in marked.items() if uuid in provenance.own]:
            ids = ", ".join(image_id.id for image_id in own)
            require(
                len(own) == 1, f"Image {spec} was renamed, and the images with IDs {ids} all claim to be it", errno.EIO
            )
            return own[0], True
        if marked:
            # An old mark names no image, but the original is older than any copy of it.
            oldest = min(marked, key=lambda image_id: marked[image_id].created)
            return oldest, named is not None and oldest == named.id
        if named is None:
            raise ImageGone(f"There is no image {spec}")
        if uuid in origin.inherited:
            raise ImageGone(f"Image {spec} is a copy of this namespace's image, which has been removed")
        # Early releases of upstream marked nothing, and format 1 cannot be marked.
        return named.id, False

    async def _marked(self, namespace: Namespace) -> dict[ImageId, Provenance]:
        images, uuid, spec = self._images, namespace.uuid.lower(), namespace.image
        if (own_pool := await images.threads(images.directory.pool_id, spec.pool)) is not None:
            if (marked := await self._scan(own_pool, spec.namespace, uuid)) is None:
                raise GatewayError(errno.EAGAIN, f"Cannot search pool {spec.pool} for image {spec}")
            if uuid in marked:
                return marked[uuid]
        # The pool may have been renamed. One that cannot be read holds nothing that could be served, and is left out.
        pool_ids = await images.threads(images.directory.pool_ids)
        scans = await asyncio.gather(*(self._scan(pool_id, spec.namespace, uuid) for pool_id in pool_ids))
        return {image_id: found for marked in scans if marked for image_id, found in marked.get(uuid, {}).items()}

    async def _scan(self, pool_id: int, rados_namespace: str, uuid: str) -> _Marked | None:
        scan = self._scans.get((pool_id, rados_namespace))
        if scan is None or uuid not in scan.uuids or (scan.result.done() and scan.result.result() is None):
            uuids, answered = frozenset({uuid, *self._store.state.by_uuid}), asyncio.Event()
            deadline = asyncio.get_running_loop().time() + _POOL_WAIT_SEC
            reading = asyncio.create_task(self._read_marks(pool_id, rados_namespace, answered))
            scan = self._scans[pool_id, rados_namespace] = _Scan(uuids, answered, deadline, reading)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(scan.deadline):
                await scan.answered.wait()
        return await asyncio.shield(scan.result) if scan.answered.is_set() else None

    async def _read_marks(self, pool_id: int, rados_namespace: str, answered: asyncio.Event) -> _Marked | None:
        images = self._images
        marked: _Marked = {}

        async def read(pending: list[ImageId]) -> None:
            while pending:
                image_id = pending.pop()
                provenance = await images.threads(images.provenance, image_id)
                for uuid in provenance.own | provenance.vague:
                    marked.setdefault(uuid, {})[image_id] = provenance

        try:
            has_images = await images.threads(images.directory.version, pool_id, rados_namespace)
            answered.set()
            if has_images:
                image_ids = await images.threads(images.directory.all_ids, pool_id, rados_namespace)
                await asyncio.gather(*(read(image_ids) for _ in range(_READS_AT_ONCE)))
        except GatewayError as error:
            answered.set()
            log.debug("Cannot search pool %d for export marks: %s", pool_id, error)
            return None
        return marked
