"""What a rollback and a migration do to images. Each step blocks, and can be repeated after a crash at any point.

A migration is RBD's import from a snapshot. Unlike `rbd migration prepare`, that leaves the source as it is, so one
commit of the namespace's record decides which of the two images is the disk.
"""

import contextlib
import errno
import json
from collections.abc import Callable, Collection
from typing import Any

import rbd

from control.model.errors import GatewayError, require
from control.model.records import Image, ImageSpec, Namespace, Procedure
from control.store.ceph import OmapObject
from control.store.directory import Directory, ImageGone
from control.store.images import Images
from control.store.snapshots import Protection, set_protection, user_snapshots

_CARRIED_FEATURES = (
    rbd.RBD_FEATURE_STRIPINGV2
    | rbd.RBD_FEATURE_EXCLUSIVE_LOCK
    | rbd.RBD_FEATURE_OBJECT_MAP
    | rbd.RBD_FEATURE_FAST_DIFF
    | rbd.RBD_FEATURE_DEEP_FLATTEN
)
# So that no purge of the trash takes the source while it is being read.
_DEFERMENT_SEC = 10 * 365 * 86400


def _require_unused(images: Images, spec: ImageSpec) -> None:
    require(not images.directory.find(spec), f"There is an image {spec} already", errno.EEXIST)


def check_migration(images: Images, image: Image, namespace: Namespace, destination: ImageSpec, data_pool: str) -> None:
    """An import leaves behind whatever else refers to the image."""
    for pool in filter(None, (destination.pool, data_pool)):
        require(images.directory.pool_id(pool) is not None, f"There is no pool {pool!r}", errno.ENODEV)
    _require_unused(images, destination)
    with images.open(image, "inspect", read_only=True) as handle:
        features = handle.features()
        obstacles = {
            "lacks the exclusive-lock feature": not features & rbd.RBD_FEATURE_EXCLUSIVE_LOCK,
            "has a journal": features & rbd.RBD_FEATURE_JOURNALING,
            "is being migrated": features & rbd.RBD_FEATURE_MIGRATING,
            "is mirrored": handle.mirror_image_get_info()["state"] != rbd.RBD_MIRROR_IMAGE_DISABLED,
            "is in an RBD group": handle.group()["pool"] >= 0,
            "has clones, or an exported snapshot": list(handle.list_descendants()),
            "has snapshots that Ceph keeps for itself": len(user_snapshots(handle)) != len(list(handle.list_snaps())),
            "is an encrypted clone": namespace.encryption and handle.overlap(),
            # The target could not make its reads wait for an object's last snapshot: see spdk/bdev/copy_up.h.
            "is encrypted and has snapshots": namespace.encryption and user_snapshots(handle),
        }
    for obstacle, present in obstacles.items():
        require(not present, f"Image {image} {obstacle}, so it cannot be migrated live", errno.EOPNOTSUPP)


def _unprotected_snapshots(handle: rbd.Image) -> set[str]:
    return {name for name in user_snapshots(handle) if not handle.is_protected_snap(name)}


class Steps:
    """They use a Ceph client that is fenced with the gateway, since a late one would undo hosts' writes."""

    def __init__(self, images: Images, client: Any) -> None:
        self._images, self._directory = images, Directory(client)

    def _open(self, image: Image, action: str, read_only: bool = False) -> contextlib.AbstractContextManager[Any]:
        return self._images.open(image, action, read_only, via=self._directory)

    def _pool(self, image: Image, action: str) -> contextlib.AbstractContextManager[Any]:
        return self._directory.pool(image.id.pool_id, image.id.namespace, f"{action} image {image}")

    def take_snapshot(self, procedure: Procedure) -> None:
        with self._open(procedure.image, "take a snapshot of") as handle:
            if procedure.own_snapshot not in user_snapshots(handle):
                handle.create_snap(procedure.own_snapshot)

    def drop_snapshot(self, procedure: Procedure, image: Image) -> None:
        self._unprotect(image, {procedure.own_snapshot})
        with self._open(image, "remove a snapshot of") as handle:
            for each in list(handle.list_snaps()):
                # A removal begins by putting the snapshot in the trash, under another name.
                if procedure.own_snapshot in (each["name"], (each.get("trash") or {}).get("original_name")):
                    with contextlib.suppress(rbd.ImageBusy):  # Somebody has cloned it.
                        handle.remove_snap_by_id(each["id"])

    def _unprotect(self, image: Image, names: Collection[str]) -> None:
        """Those that have no clone."""
        with self._open(image, "unprotect", read_only=True) as handle, self._pool(image, "unprotect") as ioctx:
            for name, snapshot_id in user_snapshots(handle).items():
                if name in names and handle.is_protected_snap(name):
                    set_protection(ioctx, image, snapshot_id, Protection.ENDING)
                    handle.set_snap(name)
                    cloned = list(handle.list_children2())
                    set_protection(ioctx, image, snapshot_id, Protection.ON if cloned else Protection.OFF)

    def rebuild_object_map(self, image: Image) -> None:
        """A rollback takes over the snapshot's map first. A second one would skip objects that only the head has."""
        with self._open(image, "rebuild the object map of") as handle:
            if handle.features() & rbd.RBD_FEATURE_OBJECT_MAP:
                handle.rebuild_object_map()

    def roll_back(self, procedure: Procedure) -> bool:
        """False if the snapshot has been removed, and the image is again as it was at the start."""
        with self._open(procedure.image, "roll back") as handle:
            for name, snapshot_id in user_snapshots(handle).items():
                if snapshot_id == procedure.snapshot_id:
                    handle.rollback_to_snap(name)
        # Anew, since objects that were rolled back after a removal have been lost without an error.
        with self._open(procedure.image, "roll back") as handle:
            if procedure.snapshot_id in user_snapshots(handle).values():
                return True
            handle.rollback_to_snap(procedure.own_snapshot)
        return False

    def create_destination(self, procedure: Procedure, spec: ImageSpec) -> Image:
        """Under a name of our own at first, since librbd makes the image long before it stores where it comes from."""
        source, draft = procedure.image, procedure.draft
        self.discard_destination(procedure, spec)
        with self._open(source, "inspect", read_only=True) as handle:
            # Only with layering can a snapshot be protected.
            features = handle.features() & _CARRIED_FEATURES | rbd.RBD_FEATURE_LAYERING
            layout = {"features": features, "order": handle.stat()["order"]}
            layout |= {"stripe_unit": handle.stripe_unit(), "stripe_count": handle.stripe_count()}
            snapshot_id = user_snapshots(handle)[procedure.own_snapshot]
        origin = {"type": "native", "pool_id": source.id.pool_id, "pool_namespace": source.id.namespace}
        origin |= {"image_name": source.spec.name, "image_id": source.id.id, "snap_id": snapshot_id}
        # librbd stores this text whole, which is how a later attempt knows the image for ours once it is renamed.
        origin["nvmeof_procedure"] = procedure.id
        with self._directory.pool(self._images.require_pool(spec.pool), spec.namespace, f"create {spec}") as ioctx:
            data_pool = procedure.data_pool.encode() or None  # This call of the binding takes only bytes.
            rbd.RBD().migration_prepare_import(json.dumps(origin), ioctx, draft.name, data_pool=data_pool, **layout)
        destination = self._images.named(draft)
        # If one were removed before the copy is whole, librbd would abort every program that copies an object.
        with self._open(destination, "protect the snapshots of") as handle:
            for name in _unprotected_snapshots(handle):
                handle.protect_snap(name)
        _require_unused(self._images, spec)
        with self._pool(destination, "rename") as ioctx:
            rbd.RBD().rename(ioctx, draft.name, spec.name)
        return Image(destination.id, spec)

    def discard_destination(self, procedure: Procedure, spec: ImageSpec) -> None:
        """Only before it has become the disk. librbd's abort cannot begin with half an image, nor go on with one."""
        directory = self._directory
        named = directory.find_remnant(spec)
        if named and not named.in_trash and procedure.id.encode() in self._migration_header(named):
            users = ", ".join(self._images.watchers(named).values())
            require(not users, f"Image {named} is held open by {users}", errno.EBUSY)
            # That name still proves it ours when its header has gone.
            directory.relist(named, procedure.draft.name)
        if not (image := directory.find_remnant(procedure.draft)):
            return
        directory.release_name(image, spec.name)
        if self._migration_header(image):
            with self._pool(image, "discard") as ioctx:
                ioctx.execute(f"rbd_header.{image.id.id}", "rbd", "migration_remove", b"")
        directory.move_to_trash(image)
        if self._header_value(image, "size"):
            require(self._purge_snapshots(image), f"Image {image} has been cloned", errno.EBUSY)
        self._remove_from_trash(image)

    def _migration_header(self, image: Image) -> bytes:
        return self._header_value(image, "migration")

    def _header_value(self, image: Image, key: str) -> bytes:
        """Without an open, which waits for ever for a migration that was left half prepared."""
        with self._pool(image, "read") as ioctx:
            return OmapObject(ioctx, f"rbd_header.{image.id.id}").get(key).get(key, b"")

    def retire_source(self, procedure: Procedure, uuid: str) -> None:
        """Nobody must take it for the disk from now on."""
        source = self._directory.locate(procedure.image.id, procedure.image.spec)
        self._images.release(source, [uuid])
        self._directory.move_to_trash(source, _DEFERMENT_SEC)

    def copy(self, destination: Image, on_progress: Callable[[int, int], int]) -> None:
        destination = self._directory.locate(destination.id, destination.spec)
        require(not destination.in_trash, f"Image {destination} is in the trash: restore it")
        if not self._migration_header(destination):
            return
        with self._pool(destination, "migrate to") as ioctx:
            name = destination.spec.name
            if rbd.RBD().migration_status(ioctx, name)["state"] != rbd.RBD_IMAGE_MIGRATION_STATE_EXECUTED:
                rbd.RBD().migration_execute(ioctx, name, on_progress)
            rbd.RBD().migration_commit(ioctx, name)

    def remove_source(self, procedure: Procedure, destination: Image) -> bool:
        """False if somebody has found a use for it, so that it stays."""
        # Raises if the copy has gone, which makes the source the only data that is left.
        destination = self._directory.locate(destination.id, destination.spec)
        require(not self._migration_header(destination), f"Image {destination} is still being migrated")
        try:
            source = self._directory.locate(procedure.image.id, procedure.image.spec)
        except ImageGone:
            return True
        except GatewayError as error:
            # An earlier attempt has begun to remove it.
            if error.code != errno.ENOENT:
                raise
        else:
            self._restore_protection(procedure, source, destination)
            if not (source.in_trash and self._purge_snapshots(source)):
                return False
        self._remove_from_trash(procedure.image)
        return True

    def _remove_from_trash(self, image: Image) -> None:
        with self._pool(image, "remove") as ioctx:
            rbd.RBD().trash_remove(ioctx, image.id.id, force=True)

    def _restore_protection(self, procedure: Procedure, source: Image, destination: Image) -> None:
        """Once only, since a purge of the source unprotects them all. Our snapshot there stays until this is done."""
        with self._open(source, "list the snapshots of", read_only=True) as handle:
            names = _unprotected_snapshots(handle) if procedure.own_snapshot in user_snapshots(handle) else set()
        self._unprotect(destination, names)
        self.drop_snapshot(procedure, source)

    def _purge_snapshots(self, image: Image) -> bool:
        with self._open(image, "list the clones of", read_only=True) as handle:
            if list(handle.list_descendants()):
                return False
            names = user_snapshots(handle)
        self._unprotect(image, names)
        with self._open(image, "remove the snapshots of") as handle:
            for name in user_snapshots(handle):
                handle.remove_snap(name)
        return True
