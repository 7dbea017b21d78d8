"""A step of a rollback or a migration is repeated after a crash between any two of librbd's writes.

No kill could be aimed so well, so each test makes the writes that came before by hand.
"""

import errno
import struct

import pytest
import rbd

from control.model.config import Config
from control.model.errors import GatewayError
from control.model.records import ImageSpec, Procedure
from control.store.ceph import Cluster, OmapObject
from control.store.images import Images
from control.store.procedures import Steps

pytestmark = [pytest.mark.long, pytest.mark.lab(gateways=0)]

DATA = b"d" * 4096
NEW = ImageSpec("rbd", "", "new")
NORMAL, MOVING, REMOVING = range(3)


def encoded(*texts):
    return b"".join(struct.pack("<I", len(text)) + text.encode() for text in texts)


class Migration:
    """Of `old`, which has a protected snapshot, to `new`. Its own snapshot has been taken."""

    def __init__(self, lab):
        self.lab, self.ioctx = lab, lab.ioctx
        rbd.RBD().create(lab.ioctx, "old", 4 << 20)
        with lab.image("old") as image:
            image.write(DATA, 0)
            image.create_snap("kept")
            image.protect_snap("kept")
        cluster = Cluster(Config())
        lab.cleanups.callback(cluster.rados.shutdown)
        lab.cleanups.callback(cluster.ioctx.close)
        self.images = Images(cluster, lambda: 0)
        self.steps = Steps(self.images, cluster.rados)
        self.source = self.images.named(ImageSpec("rbd", "", "old"))
        self.procedure = Procedure("0123456789abcdef", "preparing", self.source, 4 << 20, destination=NEW)
        self.draft = self.procedure.draft.name
        self.steps.take_snapshot(self.procedure)

    def traces(self):
        """All that the pool has of any image."""
        lists = ("rbd_directory", "rbd_trash")
        objects = {each.key for each in self.ioctx.list_objects() if each.key.startswith("rbd_")}
        return objects - {*lists, "rbd_info"} | {key for name in lists for key in OmapObject(self.ioctx, name).all()}

    def create(self):
        return self.steps.create_destination(self.procedure, NEW)

    def copy(self):
        destination = self.create()
        self.steps.retire_source(self.procedure, "uuid")
        self.steps.copy(destination, lambda done, total: 0)
        return destination

    def set_trash_state(self, image_id, state):
        self.ioctx.execute("rbd_trash", "rbd", "trash_state_set", encoded(image_id) + bytes([state, NORMAL]))

    def begin_snapshot_removal(self, name, snapshot):
        with self.lab.image(name, read_only=True) as image:
            header, snapshot_id = f"rbd_header.{image.id()}", image.snap_get_id(snapshot)
        self.ioctx.execute(header, "rbd", "snapshot_trash_add", struct.pack("<Q", snapshot_id))


@pytest.fixture
def migration(lab):
    return Migration(lab)


def only_listed(migration):
    migration.ioctx.execute("rbd_directory", "rbd", "dir_add_image", encoded(migration.draft, "abcdef"))


def without_a_header(migration):
    only_listed(migration)
    migration.ioctx.write_full(f"rbd_id.{migration.draft}", encoded("abcdef"))


def created(migration):
    rbd.RBD().create(migration.ioctx, migration.draft, 4 << 20)
    return migration.images.named(migration.procedure.draft).id.id


def with_half_a_snapshot(migration):
    created(migration)
    with migration.lab.image(migration.draft) as image:
        image.create_snap("kept")
    migration.begin_snapshot_removal(migration.draft, "kept")


def with_both_names(migration):
    migration.ioctx.write_full(f"rbd_id.{migration.draft}", encoded(migration.create().id.id))


def half_renamed(migration):
    with_both_names(migration)
    migration.images.directory.relist(migration.images.named(NEW), migration.draft)


def half_in_the_trash(migration, state=MOVING):
    image_id = created(migration)
    rbd.RBD().trash_move(migration.ioctx, migration.draft)
    migration.set_trash_state(image_id, state)
    return image_id


def half_removed(migration):
    migration.ioctx.remove_object(f"rbd_header.{half_in_the_trash(migration, REMOVING)}")


def test_nothing_stays_of_a_new_image_wherever_its_making_or_discarding_was_cut_short(migration):
    before = migration.traces()
    for leave in (
        only_listed,
        without_a_header,
        created,
        with_half_a_snapshot,
        half_renamed,
        with_both_names,
        half_in_the_trash,
        half_removed,
    ):
        leave(migration)
        assert migration.traces() > before
        migration.steps.discard_destination(migration.procedure, NEW)
        assert migration.traces() == before, leave.__name__


def test_an_image_that_has_taken_the_new_name_meanwhile_is_left_alone(lab, migration):
    rbd.RBD().create(lab.ioctx, "new", 4 << 20)
    before = migration.traces()
    with pytest.raises(GatewayError) as refusal:
        migration.create()
    assert refusal.value.code == errno.EEXIST
    migration.steps.discard_destination(migration.procedure, NEW)
    assert migration.traces() == before


def test_a_snapshot_whose_removal_was_cut_short_goes(lab, migration):
    migration.begin_snapshot_removal("old", migration.procedure.own_snapshot)
    migration.steps.drop_snapshot(migration.procedure, migration.source)
    with lab.image("old", read_only=True) as image:
        assert [each["name"] for each in image.list_snaps()] == ["kept"]


def test_a_source_whose_move_to_the_trash_was_cut_short_goes(migration):
    destination = migration.copy()
    migration.set_trash_state(migration.source.id.id, MOVING)
    migration.steps.retire_source(migration.procedure, "uuid")
    assert migration.steps.remove_source(migration.procedure, destination)
    assert [each for each in migration.traces() if migration.source.id.id in each] == []


def test_a_snapshot_stays_protected_if_the_purge_of_the_source_was_cut_short(lab, migration, monkeypatch):
    destination, unprotect = migration.copy(), Steps._unprotect

    def unprotect_and_crash(steps, image, names):
        unprotect(steps, image, names)
        if image.id == migration.source.id and "kept" in names:
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Steps, "_unprotect", unprotect_and_crash)
        migration.steps.remove_source(migration.procedure, destination)
    assert migration.steps.remove_source(migration.procedure, destination)
    with lab.image("new", read_only=True) as image:
        assert (image.is_protected_snap("kept"), image.read(0, len(DATA))) == (True, DATA)
