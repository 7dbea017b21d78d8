"""Between an RBD image's name, which can pass to another image, and its ID, which cannot."""

import contextlib
import errno
import struct
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import rados
import rbd

from control.model.errors import GatewayError, require
from control.model.records import Image, ImageId, ImageSpec
from control.store.ceph import OmapObject, ceph_errors

# librbd's objects, and the prefix of the keys that both have for each image's ID.
_DIRECTORY, _TRASH, _BY_ID = "rbd_directory", "rbd_trash", "id_"
_BY_NAME = "name_"
# In a format 1 header (rbd_obj_header_ondisk), the prefix of the data objects' names, which a rename leaves alone.
_BLOCK_NAME_OFFSET, _BLOCK_NAME_BYTES = 40, 24
# From cls_rbd_types.h: the sources USER and USER_PARENT, and three states.
_TRASHED_BY_USER = (0, 4)
_TRASH_NORMAL, _TRASH_MOVING, _TRASH_REMOVING = range(3)
# In place of a snapshot's ID.
_HEAD = 2**64 - 2


class ImageGone(GatewayError):
    def __init__(self, message: str) -> None:
        super().__init__(errno.ENOENT, message)


def _text(encoded: bytes) -> str:
    """A string in Ceph's encoding, at the start of `encoded`."""
    (length,) = struct.unpack_from("<I", encoded)
    return encoded[4 : 4 + length].decode(errors="replace")


def _encoded(*texts: str) -> bytes:
    return b"".join(struct.pack("<I", len(each)) + each for each in map(str.encode, texts))


class _TrashEntry(NamedTuple):
    source: int
    name: str
    state: int

    @classmethod
    def parse(cls, encoded: bytes) -> "_TrashEntry":
        """A TrashImageSpec: a 6-byte envelope, the source, the name, two 8-byte times, and in new ones the state."""
        source, name_bytes = struct.unpack_from("<6xBI", encoded)
        return cls(source, _text(encoded[7:]), int.from_bytes(encoded[11 + name_bytes + 16 :][:1], "little"))

    @property
    def is_whole(self) -> bool:
        """Removal and migration also put an image in the trash, and what they have taken would read as zeros."""
        return self.source in _TRASHED_BY_USER and self.state != _TRASH_REMOVING


class Directory:
    """Every method blocks, possibly for as long as Ceph does."""

    def __init__(self, connection: Any) -> None:
        self._rados = connection

    @contextlib.contextmanager
    def pool(self, pool_id: int, namespace: str, action: str) -> Iterator[Any]:
        with ceph_errors(action):
            try:
                ioctx = self._rados.open_ioctx2(pool_id)
            except rados.ObjectNotFound:
                raise ImageGone(f"Cannot {action}: its pool has been removed") from None
            with ioctx:
                ioctx.set_namespace(namespace)
                yield ioctx

    def pool_id(self, name: str) -> int | None:
        with ceph_errors(f"look up pool {name!r}"):
            found: int | None = self._rados.pool_lookup(name)
        return found

    def pool_name(self, pool_id: int) -> str | None:
        with ceph_errors(f"look up pool {pool_id}"):
            found: str | None = self._rados.pool_reverse_lookup(pool_id)
        return found

    def pool_ids(self) -> list[int]:
        with ceph_errors("list the pools"):
            found = map(self.pool_id, self._rados.list_pools())
        return [pool_id for pool_id in found if pool_id is not None]

    def find(self, spec: ImageSpec) -> Image | None:
        """The image that has this name now."""
        if (pool_id := self.pool_id(spec.pool)) is None:
            return None
        with self.pool(pool_id, spec.namespace, f"look up image {spec}") as ioctx:
            found = _id_of(ioctx, spec.name) or _block_name_of(ioctx, spec.name)
        return Image(ImageId(pool_id, spec.namespace, found), spec) if found else None

    def locate(self, image_id: ImageId, last_name: ImageSpec) -> Image:
        """The image with this ID, under its present name. One that a user has put in the trash keeps `last_name`."""
        with self.pool(image_id.pool_id, image_id.namespace, f"find image {last_name}") as ioctx:
            pool = ioctx.get_pool_name()
            # Twice, since an image that is being renamed or restored can slip between two reads.
            for _ in range(2):
                if name := _name_of(ioctx, image_id):
                    return Image(image_id, ImageSpec(pool, image_id.namespace, name))
                if entry := _trash_entry(ioctx, image_id):
                    require(entry.is_whole, f"Image {last_name} is being removed or migrated", errno.ENOENT)
                    return Image(image_id, ImageSpec(pool, image_id.namespace, last_name.name), in_trash=True)
        raise ImageGone(f"Image {last_name} (ID {image_id.id}) has been removed; no other image takes its place")

    def lacks_a_pool(self, image_id: ImageId) -> bool:
        """Whether the data pool of the image, or a pool of an ancestor, has been removed.

        Such an image must never reach librbd, which would wait for an OSD map on the one thread that could deliver it.
        """
        if image_id.format_1:
            return False
        generation: tuple[ImageId, int] | None = image_id, _HEAD
        while generation:
            image_id, snapshot = generation
            if self.pool_name(image_id.pool_id) is None:
                return True
            with self.pool(image_id.pool_id, image_id.namespace, f"read image {image_id.id}") as ioctx:
                data_pool_id, generation = _data_pool_and_parent(ioctx, image_id.id, snapshot)
            if data_pool_id >= 0 and self.pool_name(data_pool_id) is None:
                return True
        return False

    def version(self, pool_id: int, namespace: str) -> tuple[str, int] | None:
        """Changes whenever any image there gets another name. None if no image has ever been there."""
        with self.pool(pool_id, namespace, f"read the images of pool {pool_id}") as ioctx:
            try:
                ioctx.stat(_DIRECTORY)
            except rados.ObjectNotFound:
                return None
            return ioctx.get_pool_name(), ioctx.get_last_version()

    def names(self, pool_id: int, namespace: str, ids: Collection[str]) -> dict[str, str]:
        """By ID, in one read. Images of format 1 and those in the trash are left out."""
        with self.pool(pool_id, namespace, f"read the images of pool {pool_id}") as ioctx:
            found = OmapObject(ioctx, _DIRECTORY).get(*(_BY_ID + each for each in ids))
        return {key.removeprefix(_BY_ID): _text(value) for key, value in found.items()}

    def all_ids(self, pool_id: int, namespace: str) -> list[ImageId]:
        """Those in the trash too, but none of format 1."""
        with self.pool(pool_id, namespace, f"list the images of pool {pool_id}") as ioctx:
            keys = OmapObject(ioctx, _DIRECTORY).all(_BY_ID) | OmapObject(ioctx, _TRASH).all(_BY_ID)
        return [ImageId(pool_id, namespace, key.removeprefix(_BY_ID)) for key in keys]

    # librbd creates, renames and removes an image in several writes. These are for one that was left between two.

    def find_remnant(self, spec: ImageSpec) -> Image | None:
        """The image that the directory or the trash lists under this name. It may lack any of its objects."""
        if (pool_id := self.pool_id(spec.pool)) is None:
            return None
        with self.pool(pool_id, spec.namespace, f"look up image {spec}") as ioctx:
            key = _BY_NAME + spec.name
            if encoded := OmapObject(ioctx, _DIRECTORY).get(key).get(key):
                return Image(ImageId(pool_id, spec.namespace, _text(encoded)), spec)
            for key, entry in OmapObject(ioctx, _TRASH).all(_BY_ID).items():
                if _TrashEntry.parse(entry).name == spec.name:
                    return Image(ImageId(pool_id, spec.namespace, key.removeprefix(_BY_ID)), spec, in_trash=True)
        return None

    def relist(self, image: Image, name: str) -> None:
        """Renames it in the directory alone, which is one write. `release_name` frees the old name."""
        with self.pool(image.id.pool_id, image.id.namespace, f"rename image {image}") as ioctx:
            ioctx.execute(_DIRECTORY, "rbd", "dir_rename_image", _encoded(image.spec.name, name, image.id.id))

    def release_name(self, image: Image, name: str) -> None:
        """If that name, which the directory does not have for the image, leads to it."""
        with self.pool(image.id.pool_id, image.id.namespace, f"rename image {image}") as ioctx:
            if _id_of(ioctx, name) == image.id.id:
                ioctx.remove_object(f"rbd_id.{name}")

    def move_to_trash(self, image: Image, deferment_sec: int = 0) -> None:
        """Also ends a move that lacks its last write, for want of which librbd would never remove the image."""
        with self.pool(image.id.pool_id, image.id.namespace, f"move image {image} to the trash") as ioctx:
            if not image.in_trash:
                rbd.RBD().trash_move(ioctx, image.spec.name, deferment_sec)
            elif (entry := _trash_entry(ioctx, image.id)) and entry.state == _TRASH_MOVING:
                states = bytes([_TRASH_NORMAL, _TRASH_MOVING])
                ioctx.execute(_TRASH, "rbd", "trash_state_set", _encoded(image.id.id) + states)


def _id_of(ioctx: Any, name: str) -> str:
    try:
        encoded = ioctx.read(f"rbd_id.{name}")
    except rados.ObjectNotFound:
        return ""
    return _text(encoded) if encoded else ""


def _data_pool_and_parent(ioctx: Any, image_id: str, snapshot: int) -> tuple[int, tuple[ImageId, int] | None]:
    """From the methods of Ceph's RBD class. The pool is -1 if there is none, and the parent comes with its snapshot."""

    def ask(method: str) -> bytes:
        answer: bytes = ioctx.execute(f"rbd_header.{image_id}", "rbd", method, struct.pack("<Q", snapshot))[1]
        return answer

    try:
        (data_pool_id,) = struct.unpack("<q", ask("get_data_pool"))
        # An optional overlap, which is 0 once the parent is of no use.
        if not any(ask("parent_overlap_get")[1:]):
            return data_pool_id, None
        parent = ask("parent_get")
    except rados.ObjectNotFound:
        return -1, None
    pool_id, namespace_bytes = struct.unpack_from("<6xqI", parent)
    parent_id = ImageId(pool_id, _text(parent[14:]), _text(parent[18 + namespace_bytes :]))
    return data_pool_id, (parent_id, int.from_bytes(parent[-8:], "little")) if pool_id >= 0 else None


def _block_name_of(ioctx: Any, name: str) -> str:
    try:
        field: bytes = ioctx.read(f"{name}.rbd", _BLOCK_NAME_BYTES, _BLOCK_NAME_OFFSET)
    except rados.ObjectNotFound:
        return ""
    text = field.partition(b"\0")[0].decode(errors="replace")
    return text if text.startswith(ImageId.FORMAT_1_PREFIX) else ""


def _name_of(ioctx: Any, image_id: ImageId) -> str:
    if image_id.format_1:
        return next((name for name in rbd.RBD().list(ioctx) if _block_name_of(ioctx, name) == image_id.id), "")
    key = _BY_ID + image_id.id
    encoded = OmapObject(ioctx, _DIRECTORY).get(key).get(key)
    return _text(encoded) if encoded else ""


def _trash_entry(ioctx: Any, image_id: ImageId) -> _TrashEntry | None:
    key = _BY_ID + image_id.id
    encoded = OmapObject(ioctx, _TRASH).get(key).get(key)
    return _TrashEntry.parse(encoded) if encoded else None
