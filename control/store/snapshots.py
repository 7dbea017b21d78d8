"""Images' snapshots. One is exported as a clone of it, so its data stays even if somebody removes the snapshot."""

import contextlib
import enum
import errno
import struct
from typing import Any

import rados
import rbd

from control.model.errors import require
from control.model.records import Image, ImageSpec, Namespace
from control.store.images import Images

# Not the parent's, which may include a journal that would have the clone mirrored.
_FEATURES = rbd.RBD_FEATURE_LAYERING | rbd.RBD_FEATURE_EXCLUSIVE_LOCK | rbd.RBD_FEATURE_OBJECT_MAP
# librbd's notice that a header has changed: version, oldest compatible version, length and operation.
_HEADER_UPDATE = struct.pack("<BBII", 1, 1, 4, 3).decode()


class Protection(enum.IntEnum):
    OFF = 0
    ENDING = 1
    ON = 2


def set_protection(ioctx: Any, image: Image, snapshot_id: int, protection: Protection) -> None:
    """To unprotect a snapshot, librbd would wait for an OSD map on the one thread that could deliver it."""
    header = f"rbd_header.{image.id.id}"
    ioctx.execute(header, "rbd", "set_protection_status", struct.pack("<QB", snapshot_id, protection))
    with contextlib.suppress(rados.TimedOut):
        ioctx.notify(header, _HEADER_UPDATE)


def user_snapshots(handle: rbd.Image) -> dict[str, int]:
    """Their IDs, by name."""
    listed = handle.list_snaps()
    return {each["name"]: each["id"] for each in listed if each["namespace"] == rbd.RBD_SNAP_NAMESPACE_TYPE_USER}


def snapshot_ids(images: Images, image: Image) -> dict[str, int]:
    with images.open(image, "list the snapshots of", read_only=True) as handle:
        return user_snapshots(handle)


def snapshot_id(images: Images, image: Image, name: str) -> int:
    found = snapshot_ids(images, image)
    require(name in found, f"Image {image} has no snapshot {name!r}", errno.ENOENT)
    return found[name]


def clone(images: Images, namespace: Namespace) -> Image:
    name, _, snapshot = namespace.snapshot.partition("@")
    parent = images.named(ImageSpec(namespace.rbd_pool_name, namespace.rados_namespace_name, name))
    snapshot_id(images, parent, snapshot)
    with images.open(parent, "clone", read_only=True) as handle:
        features = handle.features()
    # While an object is being copied, a read of one snapshot can get an older one's data.
    migrating = features & rbd.RBD_FEATURE_MIGRATING
    require(not migrating, f"Image {parent} is being migrated: export its snapshot afterwards", errno.EBUSY)
    layered = features & rbd.RBD_FEATURE_LAYERING
    require(layered, f"Image {parent} lacks the layering feature, which exporting a snapshot needs", errno.EOPNOTSUPP)
    with images.directory.pool(parent.id.pool_id, parent.id.namespace, f"clone {parent}@{snapshot}") as ioctx:
        rbd.RBD().clone(ioctx, name, snapshot, ioctx, namespace.rbd_image_name, _FEATURES, clone_format=2)
    return images.named(namespace.image)
