"""Which image each namespace belongs to. Upstream's record has only a name, and a name can pass to another image.

An add marks the image before it commits, and the first gateway to look for that image stores the binding. So a
namespace is bound in the same way whichever release added it.
"""

import asyncio
import contextlib
import errno
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from control.model.errors import GatewayError, require
from control.model.records import Image, ImageId, ImageSpec, Namespace
from control.model.state import Change
from control.store.ceph import Cluster, Threads
from control.store.configuration import Store
from control.store.directory import ImageGone
from control.store.images import Images, Provenance
from control.store.search import Search

_FORMAT_KEY, _FORMAT = "format", b"1"
_REMEMBERED_NAMES = 8
_REMEMBERED_DELETIONS = 1024
_REFRESH_WAIT_SEC = 1
_MOST_THREADS = 8192

# A pool's ID and a RADOS namespace, which together have one directory of images.
_Place = tuple[int, str]


class Binding(msgspec.Struct, frozen=True):
    image_id: ImageId
    # What the record may call the image. Under any other name, an older release has put the UUID to a new use.
    names: tuple[ImageSpec, ...]
    # False if no mark proved it. Such an image is served, but never removed.
    proven: bool
    data_pool_id: int | None = None

    def fits(self, namespace: Namespace) -> bool:
        # A migration's new image may get a name that the old one once had.
        return namespace.image in self.names and namespace.moved_to in (None, self.image_id)


@dataclass
class Bound:
    """A namespace's binding, and its image as this gateway last saw it."""

    binding: Binding
    image: Image
    # The version of the image's directory in which its name was last confirmed.
    confirmed_in: object = None


class Bindings:
    def __init__(self, cluster: Cluster, store: Store, images: Images) -> None:
        self._object = cluster.group_object("images")
        self._store, self._images = store, images
        # Started as needed. Every image of a pool that is down holds one, and the other pools' must still open.
        self._threads = Threads("binding", _MOST_THREADS)
        self._search = Search(store, images)
        self._known: dict[str, Bound] = {}
        self._seen_deleted: deque[tuple[str, ImageId]] = deque(maxlen=_REMEMBERED_DELETIONS)
        self._data_pools: dict[int, str] = {}
        self._refreshing: dict[_Place, asyncio.Task[None]] = {}
        # Called with the UUID of a namespace that has turned out to have another image, or none.
        self.on_rebound: Callable[[str], object] = lambda _: None
        store.observers.append(self._observe)

    async def open(self) -> None:
        await self._threads(self._object.create)
        await self._threads(self._object.write, {_FORMAT_KEY: b""}, {_FORMAT_KEY: _FORMAT})

    def _observe(self, change: Change, _single_commit: bool) -> None:
        for uuid in self._store.state.deleted_by(change):
            if bound := self._known.pop(uuid, None):
                self._seen_deleted.append((uuid, bound.image.id))

    def known(self, namespace: Namespace) -> Image | None:
        """What the last look-up gave, without asking Ceph."""
        bound = self._known.get(namespace.uuid.lower())
        return bound.image if bound and bound.binding.fits(namespace) else None

    def with_present_names(self, namespace: Namespace) -> Namespace:
        """The record as it should read, which it may not yet."""
        if not (image := self.known(namespace)):
            return namespace
        data_pool = namespace.rbd_data_pool_name
        if data_pool and (data_pool_id := self._known[namespace.uuid.lower()].binding.data_pool_id) is not None:
            data_pool = self._data_pools.get(data_pool_id, data_pool)
        if (image.spec, data_pool) == (namespace.image, namespace.rbd_data_pool_name):
            return namespace
        spec = image.spec
        return replace(namespace, rbd_pool_name=spec.pool, rbd_image_name=spec.name, rbd_data_pool_name=data_pool)

    def in_trash(self) -> Iterator[Namespace]:
        stored = self._store.state.by_uuid
        return (stored[uuid] for uuid, bound in self._known.items() if bound.image.in_trash and uuid in stored)

    async def image_of(self, namespace: Namespace) -> Image:
        return (await self.look_up(namespace)).image

    async def look_up(self, namespace: Namespace) -> Bound:
        """Asks Ceph, and binds a stored namespace that is not bound yet. Raises ImageGone if no image is its own."""
        uuid = namespace.uuid.lower()
        try:
            bound = await self._resolve(namespace)
        except ImageGone:
            if self._is_current(namespace) and uuid in self._known:
                del self._known[uuid]
                self.on_rebound(uuid)
            raise
        if self._is_current(namespace):
            before, self._known[uuid] = self._known.get(uuid), bound
            if before and before.image.id != bound.image.id:
                self.on_rebound(uuid)
        return bound

    def _is_current(self, namespace: Namespace) -> bool:
        return self._store.state.by_uuid.get(namespace.uuid.lower()) is namespace

    async def _resolve(self, namespace: Namespace) -> Bound:
        threads, uuid = self._threads, namespace.uuid.lower()
        while True:
            text, stored, named, origin = await threads(self._read, namespace)
            binding = await self._choose(namespace, stored, named, origin)
            if named and named.id == binding.image_id:
                image = named
            else:
                image = await threads(self._images.directory.locate, binding.image_id, namespace.image)
            if image.spec not in binding.names:
                # Before any record can take the new name.
                others = [name for name in binding.names if name != namespace.image][2 - _REMEMBERED_NAMES :]
                binding = replace(binding, names=(*others, namespace.image, image.spec))
            latest = self._store.state.by_uuid.get(uuid)
            if binding == stored or latest is None or latest.image != namespace.image:
                return Bound(binding, image)
            if await threads(self._object.write, {uuid: text}, {uuid: msgspec.json.encode(binding)}):
                return Bound(binding, image)

    def _read(self, namespace: Namespace) -> tuple[bytes, Binding | None, Image | None, Provenance]:
        """The stored binding; the image with the name on record; and what that says of itself, if it matters."""
        uuid = namespace.uuid.lower()
        values = self._object.get(_FORMAT_KEY, uuid)
        self._check_format(values)
        try:
            stored = msgspec.json.decode(values[uuid], type=Binding) if uuid in values else None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise GatewayError(errno.EUCLEAN, f"Key {uuid} of {self._object.name} is corrupt: {error}") from None
        named = self._images.directory.find(namespace.image)
        origin = Provenance()
        if named and not (stored and stored.proven and stored.image_id == named.id and named.spec in stored.names):
            origin = self._images.provenance(named.id)
        return values.get(uuid, b""), stored, named, origin

    def _check_format(self, values: dict[str, bytes]) -> None:
        known = values.get(_FORMAT_KEY, _FORMAT) == _FORMAT
        require(known, f"{self._object.name} has a newer format: upgrade this gateway", errno.EPROTO)

    async def _choose(
        self, namespace: Namespace, stored: Binding | None, named: Image | None, origin: Provenance
    ) -> Binding:
        if stored and not stored.fits(namespace):
            stored = None
        if moved_to := namespace.moved_to:
            provenance = await self._threads(self._images.provenance, moved_to)
            return stored or Binding(moved_to, (namespace.image,), True, provenance.data_pool_id)
        if named and namespace.uuid.lower() in origin.own:
            if stored and stored.image_id != named.id:
                await self._require_ended(namespace, stored)
            return Binding(named.id, (named.spec,), True, origin.data_pool_id)
        if stored:
            return stored
        image_id, proven = await self._search.image_for(namespace, named, origin)
        provenance = await self._threads(self._images.provenance, image_id)
        return Binding(image_id, (namespace.image,), proven, provenance.data_pool_id)

    async def _require_ended(self, namespace: Namespace, binding: Binding) -> None:
        """Another image has the namespace's name and mark. That is right if an older release has added it anew.

        But upstream also marks whichever image has the name each time that it starts, and hosts may have used either.
        """
        uuid, image_id = namespace.uuid.lower(), binding.image_id
        if (uuid, image_id) in self._seen_deleted:
            return
        try:
            still_marked = uuid in (await self._threads(self._images.provenance, image_id)).own
        except ImageGone:
            return
        if still_marked:
            raise ImageGone(
                f"An older gateway has exported both image {namespace.image} and the one that had its name "
                f"(ID {image_id.id}) under this UUID: delete the namespace, and add it with the right image"
            )

    async def exporters(self, image: Image) -> list[Namespace]:
        """The stored namespaces that belong to this image, whatever their records call it."""
        provenance = await self._threads(self._images.provenance, image.id)
        state = self._store.state
        uuids = {uuid for uuid, bound in self._known.items() if bound.image.id == image.id}
        uuids |= provenance.own | provenance.vague | {each.uuid.lower() for each in state.naming(image.spec)}
        found = []
        for namespace in (state.by_uuid[uuid] for uuid in sorted(uuids) if uuid in state.by_uuid):
            with contextlib.suppress(ImageGone):
                if (self.known(namespace) or await self.image_of(namespace)).id == image.id:
                    found.append(namespace)
        return found

    async def renamed_from(self, spec: ImageSpec) -> set[str]:
        """The UUIDs of the namespaces whose records have this name, though their images now have another."""
        found = set()
        for namespace in self._store.state.naming(spec):
            with contextlib.suppress(ImageGone):
                if (await self.image_of(namespace)).spec != spec:
                    found.add(namespace.uuid.lower())
        return found

    async def refresh(self, namespaces: Iterable[Namespace]) -> None:
        """Learns of renames, with one small read for each pool that has had none. A pool that hangs is left behind."""
        places: dict[_Place, list[tuple[Namespace, Bound]]] = {}
        for namespace in namespaces:
            if bound := self._known.get(namespace.uuid.lower()):
                places.setdefault((bound.image.id.pool_id, bound.image.id.namespace), []).append((namespace, bound))
        for place, members in places.items():
            if place not in self._refreshing:
                self._refreshing[place] = asyncio.create_task(self._refresh_place(place, members))
        if places:
            await asyncio.wait([self._refreshing[place] for place in places], timeout=_REFRESH_WAIT_SEC)

    async def _refresh_place(self, place: _Place, members: list[tuple[Namespace, Bound]]) -> None:
        try:
            with contextlib.suppress(GatewayError):  # The next round tries again.
                await self._read_data_pools(members)
                await self._confirm_names(place, members)
        finally:
            del self._refreshing[place]

    async def _read_data_pools(self, members: list[tuple[Namespace, Bound]]) -> None:
        for pool_id in {bound.binding.data_pool_id for _, bound in members}:
            if pool_id is not None and (name := await self._threads(self._images.directory.pool_name, pool_id)):
                self._data_pools[pool_id] = name

    async def _confirm_names(self, place: _Place, members: list[tuple[Namespace, Bound]]) -> None:
        threads, directory = self._threads, self._images.directory
        try:
            version = await threads(directory.version, *place)
        except ImageGone:
            version = None
        members = [(namespace, bound) for namespace, bound in members if not version or bound.confirmed_in != version]
        present: dict[str, ImageSpec] = {}
        if version and members:
            names = await threads(directory.names, *place, [bound.image.id.id for _, bound in members])
            present = {image_id: ImageSpec(version[0], place[1], name) for image_id, name in names.items()}
        for namespace, bound in members:
            with contextlib.suppress(GatewayError):
                if bound.image.in_trash or present.get(bound.image.id.id) != bound.image.spec:
                    (await self.look_up(namespace)).confirmed_in = version
                else:
                    bound.confirmed_in = version

    async def forget(self, *uuids: str) -> None:
        """Drops the bindings of those that are not stored."""
        if deleted := [uuid.lower() for uuid in uuids if uuid.lower() not in self._store.state.by_uuid]:
            await self._threads(self._object.write, {_FORMAT_KEY: _FORMAT}, {}, deleted)

    async def prune(self) -> None:
        """Drops the bindings that an older release or a crash has left behind."""
        values = await self._threads(self._object.all)
        self._check_format(values)
        # A binding is written after its namespace is stored, so this state has every one that is still needed.
        await self._store.fresh()
        await self.forget(*values.keys() - {_FORMAT_KEY})
