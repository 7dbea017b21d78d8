"""An image beside a model of what it and its snapshots should hold, and a check of both by Ceph's own tools."""

import itertools
from dataclasses import dataclass

import rbd

from .direct import BLOCK, CLEAN, DIRTY, OBJECT, assert_object_map_is_right, create_image


@dataclass(frozen=True)
class Layout:
    pool: str = "rbd"
    namespace: str = ""
    data_pool: str | None = None
    object_bytes: int = OBJECT


def differences(found, expected):
    """Describes the runs of blocks that differ. pytest would take minutes to explain a comparison of megabytes."""
    if found == expected:
        return []

    def verdict(at):
        block = found[at : at + BLOCK]
        return None if block == expected[at : at + BLOCK] else "other data" if any(block) else "zeros"

    runs = [
        (kind, list(run)) for kind, run in itertools.groupby(range(0, max(len(found), len(expected)), BLOCK), verdict)
    ]
    return [f"{kind} in {run[0]:#x}-{run[-1] + BLOCK:#x}" for kind, run in runs if kind]


class ModelledImage:
    """Whoever writes to the image through a gateway changes `data` to match."""

    def __init__(self, lab, name, layout, size=0, parent=None):
        """With a `parent`, it is a clone of a new snapshot of that."""
        self.lab, self.name, self.layout, self.parent = lab, name, layout, parent
        self.data = bytearray(parent.data if parent else size)
        self.snapshots: dict[str, bytes] = {}
        self._names = (f"s{number}" for number in itertools.count())
        self.ioctx = lab.cleanups.enter_context(lab.rados.open_ioctx(layout.pool))
        if layout.namespace and not rbd.RBD().namespace_exists(self.ioctx, layout.namespace):
            rbd.RBD().namespace_create(self.ioctx, layout.namespace)
        self.ioctx.set_namespace(layout.namespace)
        options = {"order": layout.object_bytes.bit_length() - 1, "data_pool": layout.data_pool}
        if parent:
            options |= {"stripe_unit": layout.object_bytes, "stripe_count": 1}  # Or it takes the parent's.
            self.origin = parent.snapshot()
            rbd.RBD().clone(parent.ioctx, parent.name, self.origin, self.ioctx, name, clone_format=2, **options)
        else:
            rbd.RBD().create(self.ioctx, name, size, **options)

    @property
    def spec(self):
        return "/".join(filter(None, (self.layout.pool, self.layout.namespace, self.name)))

    @property
    def export_fields(self):
        return {"rbd_pool_name": self.layout.pool, "rados_namespace_name": self.layout.namespace}

    def open(self):
        return rbd.Image(self.ioctx, self.name)

    def write(self, offset, data):
        with self.open() as image:
            image.write(data, offset)
        self.data[offset : offset + len(data)] = data

    def resize(self, size):
        with self.open() as image:
            image.resize(size)
        self.data = self.data[:size].ljust(size, b"\0")

    def snapshot(self, flags=0):
        name = next(self._names)
        with self.open() as image:
            image.create_snap(name, flags)
        self.snapshots[name] = bytes(self.data)
        return name

    def remove_snapshot(self, name):
        """One that has clones goes to the trash, and its data goes once the last of them is flattened."""
        with self.open() as image:
            image.remove_snap(name)
        del self.snapshots[name]

    def remove_origin(self):
        if self.origin in self.parent.snapshots:
            self.parent.remove_snapshot(self.origin)

    def flatten(self):
        with self.open() as image:
            image.flatten()

    def remove(self):
        for name in list(self.snapshots):
            self.remove_snapshot(name)
        rbd.RBD().remove(self.ioctx, self.name)
        self.ioctx.close()

    def check_read(self, offset, found):
        """A fault that plain librbd sees too lies in a write, or in Ceph."""
        expected = self.data[offset : offset + len(found)]
        if wrong := differences(found, expected):
            with rbd.Image(self.ioctx, self.name, read_only=True) as image:
                stored = differences(image.read(offset, len(found)), expected)
            raise AssertionError(f"a read of {self.spec} from {offset:#x} has {wrong}; librbd's has {stored}")

    def verify(self):
        lab, copy = self.lab, create_image(self.lab, self.name + "-copy")
        versions = [(f"@{name}", data) for name, data in self.snapshots.items()] + [("", bytes(self.data))]
        since = []
        for suffix, data in versions:
            version = self.spec + suffix
            wrong = differences(lab.image_bytes(version), data)
            assert not wrong, f"{version} has {wrong}"
            # --whole-object takes the changes from the object maps.
            diff = lab.rbd("export-diff", "--whole-object", *since, version, "-", text=False)
            lab.rbd("import-diff", "-", copy, input=diff, text=False)
            with lab.image(copy, read_only=True) as rebuilt:
                wrong = differences(rebuilt.read(0, rebuilt.size()), data)
            assert not wrong, f"the chain of diffs rebuilds {version} with {wrong}"
            since = ["--from-snap", suffix[1:]]
        # After random work, librbd alone disagrees with its check on which objects are dirty. The diffs have shown that
        # no change is missed, and come first since the check then flags the map as invalid.
        for suffix, _ in versions:
            assert_object_map_is_right(lab, self.spec + suffix, self.ioctx, among=(DIRTY, CLEAN))
        with lab.image(copy) as rebuilt:
            for name in self.snapshots:
                rebuilt.remove_snap(name)
        rbd.RBD().remove(lab.ioctx, copy)
