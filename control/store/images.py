"""RBD images, as far as management needs them. Most calls read the header object, which is far quicker than an open."""

import contextlib
import errno
import functools
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import rados
import rbd

from control.model.errors import GatewayError, require
from control.model.records import ImageSpec, Namespace
from control.store.ceph import Cluster, OmapObject, Threads, ceph_errors

_EXPORTS_KEY = "metadata_NVME_IMAGE_IDENTIFICATION"
_AUTO_RESIZE_KEY = "metadata_NVME_GATEWAY_AUTO_RESIZE"
_RESERVATION_KEY = "metadata_reservation_key"
_OWN_RESERVATION_PREFIX = "metadata_nvmeof_reservation_"
_EXPORT_SEPARATOR = "___"
_PEER_WAIT_SEC = 10
_FORMATS = {"luks1": rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "luks2": rbd.RBD_ENCRYPTION_FORMAT_LUKS2}


@dataclass(frozen=True)
class _Export:
    """An entry of the image's metadata that names a namespace made of it. Old entries lack the last fields."""

    group: str
    nqn: str = ""
    uuid: str = ""
    fsid: str = ""
    image_id: str = ""

    def __str__(self) -> str:
        return "_".join((self.group, self.nqn, self.uuid, self.fsid, self.image_id)).rstrip("_")


def _parse_exports(value: bytes) -> list[_Export]:
    entries = filter(None, value.decode(errors="replace").split(_EXPORT_SEPARATOR))
    return [_Export(*entry.split("_")[:5]) for entry in entries]


class Images:
    """Every method blocks, possibly for as long as Ceph does: call it through `threads`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._group = cluster.group.replace("_", "-")
        self.threads = Threads("image", 256)

    @contextlib.contextmanager
    def _pool(self, image: ImageSpec, action: str) -> Iterator[Any]:
        with ceph_errors(f"{action} image {image}"):
            self._require_pool(image.pool)
            with self._cluster.rados.open_ioctx(image.pool) as ioctx:
                ioctx.set_namespace(image.namespace)
                yield ioctx

    def _require_pool(self, pool: str) -> None:
        require(self._cluster.rados.pool_exists(pool), f"There is no pool {pool!r}", errno.ENODEV)

    @contextlib.contextmanager
    def _header(self, image: ImageSpec, action: str) -> Iterator[OmapObject]:
        with self._pool(image, action) as ioctx:
            try:
                encoded_id = ioctx.read(f"rbd_id.{image.name}")
            except rados.ObjectNotFound:
                raise GatewayError(errno.ENOENT, f"There is no image {image}") from None
            yield OmapObject(ioctx, "rbd_header." + encoded_id[4:].decode())

    @contextlib.contextmanager
    def _open(self, image: ImageSpec, action: str, read_only: bool = False) -> Iterator[Any]:
        with self._pool(image, action) as ioctx, rbd.Image(ioctx, image.name, read_only=read_only) as handle:
            yield handle

    def size(self, image: ImageSpec) -> int:
        with self._header(image, "read") as header:
            value = header.get("size").get("size")
        if value is None:
            raise GatewayError(errno.ENOENT, f"Image {image} is being created or removed")
        return int(struct.unpack("<Q", value)[0])

    def create(self, namespace: Namespace, passphrase: str | None) -> bool:
        """False if an image of that name and size was there already."""
        image = namespace.image
        with self._pool(image, "create") as ioctx:
            try:
                rbd.RBD().create(ioctx, image.name, namespace.size, data_pool=namespace.rbd_data_pool_name or None)
            except rbd.ImageExists:
                size = self._size_once_created(image)
                require(size == namespace.size, f"Image {image} already exists with {size} bytes", errno.EEXIST)
                return False
            except rbd.Error:
                self._explain_failed_creation(ioctx, namespace)
                raise
        if passphrase is not None:
            try:
                self._format(namespace, passphrase)
            except GatewayError:
                self.remove(image)
                raise
        return True

    def _size_once_created(self, image: ImageSpec) -> int:
        """An image's name is taken before its header exists, so a request that races its creation waits."""
        deadline = time.monotonic() + _PEER_WAIT_SEC
        while time.monotonic() < deadline:
            with contextlib.suppress(GatewayError):
                return self.size(image)
            time.sleep(0.01)
        return self.size(image)

    def _explain_failed_creation(self, ioctx: Any, namespace: Namespace) -> None:
        image, data_pool = namespace.image, namespace.rbd_data_pool_name
        overwrites = functools.partial(self._cluster.ask_monitor, "osd pool get", var="allow_ec_overwrites")
        require(
            overwrites(pool=image.pool) is None,
            f"Pool {image.pool} is erasure coded: give it as --rbd-data-pool, with a replicated --rbd-pool",
        )
        if data_pool:
            self._require_pool(data_pool)
            setting = overwrites(pool=data_pool)
            require(
                setting is None or setting["allow_ec_overwrites"],
                f"Erasure-coded pool {data_pool} needs: ceph osd pool set {data_pool} allow_ec_overwrites true",
            )
        if image.namespace:
            exists = rbd.RBD().namespace_exists(ioctx, image.namespace)
            require(exists, f"Pool {image.pool} has no RADOS namespace {image.namespace!r}", errno.ENODEV)

    def _format(self, namespace: Namespace, passphrase: str) -> None:
        small = namespace.encryption_algorithm == "aes128"
        algorithm = rbd.RBD_ENCRYPTION_ALGORITHM_AES128 if small else rbd.RBD_ENCRYPTION_ALGORITHM_AES256
        with self._open(namespace.image, "encrypt") as handle:
            handle.encryption_format(_FORMATS[namespace.encryption[0].format], passphrase, algorithm)

    def remove(self, image: ImageSpec) -> None:
        """Waits a little for the other gateways to close it."""
        deadline = time.monotonic() + _PEER_WAIT_SEC
        with self._pool(image, "remove") as ioctx, contextlib.suppress(rbd.ImageNotFound):
            while True:
                try:
                    rbd.RBD().remove(ioctx, image.name)
                    return
                except rbd.ImageBusy:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.05)

    def grow(self, namespace: Namespace, size: int, passphrases: list[str]) -> None:
        """`size` is what the host will see: an encrypted image gets room for its header on top."""
        with self._open(namespace.image, "resize") as handle:
            if passphrases:
                formats = [_FORMATS[entry.format] for entry in namespace.encryption]
                handle.encryption_load2(list(zip(formats, passphrases, strict=True)))
            require(size >= handle.size(), f"The new size is below the present {handle.size()} bytes")
            handle.resize(size, allow_shrink=False)

    def has_qos(self, image: ImageSpec) -> bool:
        with self._open(image, "read the settings of", read_only=True) as handle:
            return any(
                option["name"].startswith("rbd_qos_") and option["name"].endswith("_limit") and option["value"] != "0"
                for option in handle.config_list()
            )

    def watchers(self, image: ImageSpec) -> set[str]:
        with self._open(image, "list the watchers of", read_only=True) as handle:
            return {watcher["addr"] for watcher in handle.watchers_list()}

    def set_auto_resize(self, image: ImageSpec, enabled: bool) -> None:
        """Upstream's target reads this flag from the image."""
        with self._header(image, "flag") as header:
            header.write({}, {} if enabled else {_AUTO_RESIZE_KEY: b"no"}, [_AUTO_RESIZE_KEY] if enabled else [])

    def claim(self, namespace: Namespace) -> list[str]:
        """Marks the image as exported unless another group has. Returns the UUIDs of this group's earlier marks.

        Within the group the stored configuration decides, so a mark that a crash left behind blocks nothing.
        """
        image = namespace.image
        with self._header(image, "claim") as header:
            image_id = header.name.removeprefix("rbd_header.")
            mine = _Export(self._group, namespace.subsystem_nqn, namespace.uuid, self._cluster.fsid, image_id)
            earlier: list[str] = []

            def add(exports: list[_Export]) -> list[_Export]:
                # A clone, a copy or a mirror inherits its source's metadata.
                exports = [e for e in exports if e.fsid in ("", mine.fsid) and e.image_id in ("", image_id)]
                for other in exports:
                    require(
                        namespace.force or other.group == self._group,
                        f"Image {image} is exported by {other.nqn} in gateway group {other.group!r}: "
                        "use --force to export it twice",
                        errno.EEXIST,
                    )
                earlier[:] = [other.uuid for other in exports if other.group == self._group]
                return exports if mine in exports else [*exports, mine]

            _rewrite_exports(header, add)
            return earlier

    def release(self, image: ImageSpec, uuids: list[str]) -> bool:
        """Removes this group's marks for those namespaces. True if no mark is left."""
        with self._header(image, "release") as header:
            left = _rewrite_exports(
                header, lambda all_: [e for e in all_ if e.group != self._group or e.uuid not in uuids]
            )
            header.write({}, {}, [_OWN_RESERVATION_PREFIX + uuid.lower() for uuid in uuids])
            if not left:
                header.write({_EXPORTS_KEY: b""}, {}, [_RESERVATION_KEY])
        return not left


def _rewrite_exports(header: OmapObject, rewrite: Callable[[list[_Export]], list[_Export]]) -> list[_Export]:
    while True:
        old = header.get(_EXPORTS_KEY).get(_EXPORTS_KEY, b"")
        exports = rewrite(_parse_exports(old))
        new = _EXPORT_SEPARATOR.join(map(str, exports)).encode()
        if new == old or header.write(
            {_EXPORTS_KEY: old}, {_EXPORTS_KEY: new} if new else {}, [] if new else [_EXPORTS_KEY]
        ):
            return exports
