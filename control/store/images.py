"""RBD images, as far as management needs them. Most calls read the header object, which is far quicker than an open."""

import contextlib
import errno
import functools
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import rbd

from control.model.errors import GatewayError, require
from control.model.records import Image, ImageId, ImageSpec, Namespace
from control.store.ceph import Cluster, OmapObject, Threads, connect
from control.store.derivation import HEADER_BYTES, LUKS2_BYTES, derivation_turn, lock_path, luks2_bytes
from control.store.directory import Directory, ImageGone
from control.store.marks import MARKS_KEY, Mark, parse_marks, rewrite_marks
from control.store.usage import Usage

_AUTO_RESIZE_KEY = "metadata_NVME_GATEWAY_AUTO_RESIZE"
_RESERVATION_KEY = "metadata_reservation_key"
_OWN_RESERVATION_PREFIX = "metadata_nvmeof_reservation_"
# For what the rest of the gateway takes while a key is derived.
_SPARE_BYTES = 64 << 20
_PEER_WAIT_SEC = 10
_FORMATS = {"luks1": rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "luks2": rbd.RBD_ENCRYPTION_FORMAT_LUKS2}


@dataclass(frozen=True)
class Provenance:
    """What an image's header says of where it comes from. The sets hold UUIDs of this group's namespaces."""

    # Their marks name this very image; name no image; name another image, of which this one is a copy.
    own: frozenset[str] = frozenset()
    vague: frozenset[str] = frozenset()
    inherited: frozenset[str] = frozenset()
    created: tuple[int, ...] = (0, 0)
    data_pool_id: int | None = None


class Images:
    """Every method blocks, possibly for as long as Ceph does: call it through `threads`."""

    def __init__(self, cluster: Cluster, free_memory: Callable[[], int]) -> None:
        self._cluster, self._free_memory = cluster, free_memory
        self._group = cluster.group.replace("_", "-")
        self.directory = Directory(cluster.rados)
        self.usage = Usage(self.directory)
        self.threads = Threads("image", 256)

    def require_pool(self, pool: str) -> int:
        if (pool_id := self.directory.pool_id(pool)) is None:
            raise GatewayError(errno.ENODEV, f"There is no pool {pool!r}")
        return pool_id

    def _pool(self, image: Image, action: str, via: Directory | None = None) -> contextlib.AbstractContextManager[Any]:
        return (via or self.directory).pool(image.id.pool_id, image.id.namespace, f"{action} image {image}")

    @contextlib.contextmanager
    def _header(self, image: Image, action: str) -> Iterator[OmapObject]:
        require(
            not image.id.format_1,
            f"Image {image} has format 1, which holds no metadata: convert it with `rbd migration`",
            errno.EOPNOTSUPP,
        )
        with self._pool(image, action) as ioctx:
            yield OmapObject(ioctx, f"rbd_header.{image.id.id}")

    @contextlib.contextmanager
    def open(self, image: Image, action: str, read_only: bool = False, via: Directory | None = None) -> Iterator[Any]:
        if self.directory.lacks_a_pool(image.id):
            raise ImageGone(f"Cannot {action} image {image}: a pool that holds its data has been removed")
        which = {"name": image.spec.name} if image.id.format_1 else {"image_id": image.id.id}
        with self._pool(image, action, via) as ioctx, rbd.Image(ioctx, read_only=read_only, **which) as handle:
            same = not image.id.format_1 or handle.block_name_prefix() == image.id.id
            require(same, f"Image {image} has just been renamed: try again", errno.EAGAIN)
            yield handle

    def _require_memory(self, image: Image, namespace: Namespace) -> None:
        """In a turn. To pass a cgroup's limit would end the gateway, and again at each start."""
        formats = [entry.format for entry in namespace.encryption]
        needed, free = LUKS2_BYTES, self._free_memory() - _SPARE_BYTES
        if "luks2" not in formats or needed <= free:
            return
        if "luks2" not in formats[1:]:
            with self.open(image, "unlock", read_only=True) as handle:
                needed = luks2_bytes(handle.read(0, min(HEADER_BYTES, handle.size())))
        shortage = f"The LUKS2 key of image {image} takes {needed >> 20} MiB to derive"
        require(needed <= free, f"{shortage}, and the memory limit leaves {max(free, 0) >> 20} MiB", errno.ENOMEM)

    def require_memory_for_key(self, image: Image, namespace: Namespace) -> None:
        """Before the target opens it. What another derivation holds now will be free by then."""
        if self._free_memory() - _SPARE_BYTES < LUKS2_BYTES:
            with derivation_turn(lock_path(self._cluster.config)):
                self._require_memory(image, namespace)

    @contextlib.contextmanager
    def _open_with_key(
        self, image: Image, namespace: Namespace, action: str, derive: Callable[[Any], None]
    ) -> Iterator[Any]:
        """librbd derives keys on a thread that serves its whole client, so this one has a client to itself."""
        # An image that cannot be opened now, as in a full pool, waits here and not in its turn.
        with self.open(image, action):
            pass
        with contextlib.ExitStack() as stack:
            with derivation_turn(lock_path(self._cluster.config)):
                self._require_memory(image, namespace)
                client = connect(self._cluster.config)
                stack.callback(client.shutdown)
                handle = stack.enter_context(self.open(image, action, via=Directory(client)))
                derive(handle)
            yield handle

    def named(self, spec: ImageSpec) -> Image:
        """The image that has this name now. An existing namespace's image comes from `Bindings` instead."""
        if image := self.directory.find(spec):
            return image
        self.require_pool(spec.pool)
        raise GatewayError(errno.ENOENT, f"There is no image {spec}")

    def provenance(self, image_id: ImageId) -> Provenance:
        if image_id.format_1:
            return Provenance()
        with self.directory.pool(image_id.pool_id, image_id.namespace, f"read image {image_id.id}") as ioctx:
            header = OmapObject(ioctx, f"rbd_header.{image_id.id}").get(MARKS_KEY, "create_timestamp", "data_pool_id")
        marks = [mark for mark in parse_marks(header.get(MARKS_KEY, b"")) if mark.group == self._group]
        native = [mark for mark in marks if not mark.inherited(self._cluster.fsid, image_id.id)]
        return Provenance(
            own=frozenset(mark.uuid.lower() for mark in native if mark.image_id),
            vague=frozenset(mark.uuid.lower() for mark in native if not mark.image_id),
            inherited=frozenset(mark.uuid.lower() for mark in marks if mark not in native),
            created=struct.unpack("<II", header.get("create_timestamp", bytes(8))),
            data_pool_id=struct.unpack("<q", header["data_pool_id"])[0] if "data_pool_id" in header else None,
        )

    def size(self, image: Image) -> int:
        with self._header(image, "read") as header:
            value = header.get("size").get("size")
        if value is None:
            raise GatewayError(errno.ENOENT, f"Image {image} is being created or removed")
        return int(struct.unpack("<Q", value)[0])

    def create(self, namespace: Namespace, passphrase: str | None) -> tuple[Image, bool]:
        """With False if an image of that name and size was there already."""
        spec = namespace.image
        with self.directory.pool(self.require_pool(spec.pool), spec.namespace, f"create image {spec}") as ioctx:
            try:
                rbd.RBD().create(ioctx, spec.name, namespace.size, data_pool=namespace.rbd_data_pool_name or None)
            except rbd.ImageExists:
                size = self._size_once_created(spec)
                require(size == namespace.size, f"Image {spec} already exists with {size} bytes", errno.EEXIST)
                return self.named(spec), False
            except rbd.Error:
                self._explain_failed_creation(ioctx, namespace)
                raise
        image = self.named(spec)
        if passphrase is not None:
            try:
                self._format(image, namespace, passphrase)
            except GatewayError:
                self.remove(image)
                raise
        return image, True

    def _size_once_created(self, spec: ImageSpec) -> int:
        """An image's name is taken before its header exists, so a request that races its creation waits."""
        deadline = time.monotonic() + _PEER_WAIT_SEC
        while True:
            try:
                return self.size(self.named(spec))
            except GatewayError as error:
                if error.code != errno.ENOENT or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)

    def _explain_failed_creation(self, ioctx: Any, namespace: Namespace) -> None:
        image, data_pool = namespace.image, namespace.rbd_data_pool_name
        overwrites = functools.partial(self._cluster.ask_monitor, "osd pool get", var="allow_ec_overwrites")
        require(
            overwrites(pool=image.pool) is None,
            f"Pool {image.pool} is erasure coded: give it as --rbd-data-pool, with a replicated --rbd-pool",
        )
        if data_pool:
            self.require_pool(data_pool)
            setting = overwrites(pool=data_pool)
            require(
                setting is None or setting["allow_ec_overwrites"],
                f"Erasure-coded pool {data_pool} needs: ceph osd pool set {data_pool} allow_ec_overwrites true",
            )
        if image.namespace:
            exists = rbd.RBD().namespace_exists(ioctx, image.namespace)
            require(exists, f"Pool {image.pool} has no RADOS namespace {image.namespace!r}", errno.ENODEV)

    def _format(self, image: Image, namespace: Namespace, passphrase: str) -> None:
        small = namespace.encryption_algorithm == "aes128"
        algorithm = rbd.RBD_ENCRYPTION_ALGORITHM_AES128 if small else rbd.RBD_ENCRYPTION_ALGORITHM_AES256
        kind = _FORMATS[namespace.encryption[0].format]
        with self._open_with_key(
            image, namespace, "encrypt", lambda handle: handle.encryption_format(kind, passphrase, algorithm)
        ):
            pass

    def remove(self, image: Image) -> None:
        """Waits a little for the other gateways to close it."""
        deadline = time.monotonic() + _PEER_WAIT_SEC
        with contextlib.suppress(ImageGone), self._pool(image, "remove") as ioctx:
            whole = not self.directory.lacks_a_pool(image.id)
            require(whole, f"Image {image} was left in place, since it lacks a pool: use `rbd rm`", errno.ENODEV)
            # As `rbd rm` does, since this is how a full pool gets room.
            ioctx.set_osdmap_full_try()
            # A removal goes through the trash, whose object librbd could not make there.
            OmapObject(ioctx, "rbd_trash").create()
            while True:
                # librbd removes by name only, so the name is looked up anew just before each try.
                image = self.directory.locate(image.id, image.spec)
                require(not image.in_trash, f"Image {image} was left in the trash")
                try:
                    rbd.RBD().remove(ioctx, image.spec.name)
                    return
                except (rbd.ImageBusy, rbd.ImageNotFound):
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.05)

    def grow(self, image: Image, namespace: Namespace, size: int, passphrases: list[str]) -> None:
        """`size` is what the host will see: an encrypted image gets room for its header on top."""
        layers = list(zip([_FORMATS[entry.format] for entry in namespace.encryption], passphrases, strict=True))
        with (
            self._open_with_key(image, namespace, "resize", lambda handle: handle.encryption_load2(layers))
            if layers
            else self.open(image, "resize")
        ) as handle:
            require(size >= handle.size(), f"The new size is below the present {handle.size()} bytes")
            handle.resize(size, allow_shrink=False)

    def has_qos(self, image: Image) -> bool:
        with self.open(image, "read the settings of", read_only=True) as handle:
            return any(
                option["name"].startswith("rbd_qos_") and option["name"].endswith("_limit") and option["value"] != "0"
                for option in handle.config_list()
            )

    def watchers(self, image: Image) -> dict[int, str]:
        """Their addresses, by their client IDs."""
        with self.open(image, "list the watchers of", read_only=True) as handle:
            return {watcher["id"]: watcher["addr"] for watcher in handle.watchers_list()}

    def is_exported_elsewhere(self, image: Image) -> bool:
        """By another gateway group, according to its marks."""
        with self._header(image, "read") as header:
            marks = parse_marks(header.get(MARKS_KEY).get(MARKS_KEY, b""))
        return any(m.group != self._group and not m.inherited(self._cluster.fsid, image.id.id) for m in marks)

    def set_auto_resize(self, image: Image, enabled: bool) -> None:
        """Upstream's target reads this flag from the image."""
        with self._header(image, "flag") as header:
            header.write({}, {} if enabled else {_AUTO_RESIZE_KEY: b"no"}, [_AUTO_RESIZE_KEY] if enabled else [])

    def claim(self, image: Image, namespace: Namespace) -> list[str]:
        """Marks the image as exported unless another group has. Returns the UUIDs of this group's earlier marks.

        Within the group the stored configuration decides, so a mark that a crash left behind blocks nothing.
        """
        mine = Mark(self._group, namespace.subsystem_nqn, namespace.uuid, self._cluster.fsid, image.id.id)
        earlier: list[str] = []

        def add(marks: list[Mark]) -> list[Mark]:
            marks = [mark for mark in marks if not mark.inherited(mine.fsid, mine.image_id)]
            for other in marks:
                require(
                    namespace.force or other.group == self._group,
                    f"Image {image} is exported by {other.nqn} in gateway group {other.group!r}: "
                    "use --force to export it twice",
                    errno.EEXIST,
                )
            earlier[:] = [other.uuid for other in marks if other.group == self._group]
            return marks if mine in marks else [*marks, mine]

        with self._header(image, "claim") as header:
            rewrite_marks(header, add)
        return earlier

    def _is_foreign(self, mark: Mark, image: Image) -> bool:
        return mark.group != self._group and not mark.inherited(self._cluster.fsid, image.id.id)

    def foreign_marks(self, image: Image) -> list[Mark]:
        """Those that make `claim` refuse."""
        if image.id.format_1:
            return []
        with self._header(image, "read") as header:
            marks = parse_marks(header.get(MARKS_KEY).get(MARKS_KEY, b""))
        return [mark for mark in marks if self._is_foreign(mark, image)]

    def remove_foreign_mark(self, image: Image, uuid: str) -> None:
        """Leaves the namespace's reservations, for its successor."""
        with self._header(image, "take over") as header:
            rewrite_marks(header, lambda marks: [m for m in marks if m.uuid != uuid or not self._is_foreign(m, image)])

    def release(self, image: Image, uuids: list[str]) -> bool:
        """Removes this group's marks for those namespaces. True if no mark is left."""
        if image.id.format_1:
            return True
        with self._header(image, "release") as header:
            left = rewrite_marks(
                header, lambda marks: [m for m in marks if m.group != self._group or m.uuid not in uuids]
            )
            header.write({}, {}, [_OWN_RESERVATION_PREFIX + uuid.lower() for uuid in uuids])
            if not left:
                header.write({MARKS_KEY: b""}, {}, [_RESERVATION_KEY])
        return not left
