"""Hosts on clones of clones. Each clone is replaced as it fills, so there are always objects left to copy up."""

import itertools
import random
import threading

import rbd
from support.coded import CODED_POOL, OPTIMIZED_POOL
from support.direct import KIB, MIB
from support.modelled import Layout, ModelledImage
from support.nvme import Multipath

from .checker import BLOCK
from .hosts import KEEP_ALIVE_S
from .workloads import Repeater

IMAGE_BYTES = 16 * MIB
GOLDEN = Layout(namespace="golden", data_pool=CODED_POOL, object_bytes=4 * MIB)
MIDDLE = Layout(namespace="templates", object_bytes=MIB)
LEAVES = [Layout(data_pool=pool, object_bytes=64 * KIB) for pool in (None, CODED_POOL, OPTIMIZED_POOL)]
STEPS_PER_CHANGE = 20
CHANGES_BEFORE_SNAPSHOT = 10
CHANGES_PER_CLONE = 200  # They touch about half of its objects.


def make_golden(lab, seed):
    """One object is missing, and one is short."""
    golden, data = ModelledImage(lab, "golden", GOLDEN, IMAGE_BYTES), random.Random(seed).randbytes
    golden.write(0, data(5 * MIB))
    golden.write(12 * MIB, data(4 * MIB))
    return golden


class CloneUser(Repeater):
    """The only host of its clone. It reads all over it, and most often where it has written."""

    pace_s = 0.08
    steps_to_settle = 2

    def __init__(self, chaos, golden, home):
        """`home` is the gateway that its namespaces are pinned to."""
        super().__init__(f"cloner{home.index}")
        self._chaos, self._golden, self._home = chaos, golden, home
        self._random = random.Random(f"{chaos.seed} {self.name}")
        self._serials = itertools.count()
        self._busy = threading.Lock()
        self._begin()

    def _begin(self):
        lab, tenants, serial = self._chaos.lab, self._chaos.tenants, next(self._serials)
        self.middle = ModelledImage(lab, f"{self.name}-middle{serial}", MIDDLE, parent=self._golden)
        self.middle.resize(IMAGE_BYTES - self._random.randrange(BLOCK, 2 * MIB, BLOCK))  # Shrinks the overlap.
        self.middle.resize(IMAGE_BYTES)
        for _ in range(3):
            self.middle.write(self._random.randrange(0, IMAGE_BYTES, BLOCK), self._random.randbytes(BLOCK))
        layout = LEAVES[(self._home.index + serial) % len(LEAVES)]
        self.leaf = ModelledImage(lab, f"{self.name}-leaf{serial}", layout, parent=self.middle)
        placement = {"nqn": tenants.shared_nqn, "anagrpid": tenants.groups[self._home]}
        self.export = lab.export(image=self.leaf.name, block_size=BLOCK, wait=False, **placement)
        options = {"host_nqn": f"nqn.2016-06.io.spdk:{self.name}", "keep_alive_s": KEEP_ALIVE_S}
        addresses = [gateway.addr for gateway in lab.gateways]
        self._host = lab.cleanups.enter_context(Multipath(addresses, self.export.nqn, **options))
        self._changed, self._flattened = [], False

    def _check(self, block, count):
        self.leaf.check_read(block * BLOCK, self._host.read(self.export.nsid, block, count))

    def _change(self, block, count):
        nsid = self.export.nsid
        kind, source = self._random.random(), self._random.randrange(IMAGE_BYTES // BLOCK - count + 1)
        if kind < 0.1:
            data = bytes(count * BLOCK)
            self._host.execute(nsid, lambda controller: controller.deallocate_command(nsid, (block, count)))
        elif kind < 0.3 and abs(source - block) >= count:
            data = self.leaf.data[source * BLOCK : (source + count) * BLOCK]
            self._host.execute(nsid, lambda controller: controller.copy_command(nsid, block, (nsid, source, count)))
            self._chaos.totals.add("copies")
        else:
            data = self._random.randbytes(count * BLOCK)
            self._host.write(nsid, block, data)
        self.leaf.data[block * BLOCK : (block + count) * BLOCK] = data
        self._changed.append((block, count))

    def step(self):
        count = self._random.choice([1, 1, 4, 8])
        extent = self._random.randrange(IMAGE_BYTES // BLOCK - count + 1), count
        with self._busy:
            self._check(*extent)  # So the gateway has just answered for the object that it may now create.
            if self.steps % STEPS_PER_CHANGE == 0:
                self._change(*extent)
            if self._changed:
                self._check(*self._random.choice(self._changed[-20:]))

    def flatten(self, image):
        """Of `leaf` or `middle`. Both are replaced after this round."""
        image.flatten()
        self._flattened = True

    def retire(self):
        """Checks the clone, its object maps and its chain of diffs."""
        lab = self._chaos.lab
        for block in range(0, IMAGE_BYTES // BLOCK, 16):
            self._check(block, 16)
        self._host.close()
        lab.gateway.api.namespace_delete(subsystem_nqn=self.export.nqn, nsid=self.export.nsid)
        self.leaf.verify()
        self._chaos.totals.add("clones whose object maps and diffs were checked")

    def _remove(self):
        """Or Ceph would move their data about in later rounds."""
        for image in (self.leaf, self.middle):
            self._chaos.wait(lambda image=image: image.remove() is None, f"{image.name} to go", ignore=rbd.ImageBusy)
            image.remove_origin()

    def tend(self):
        """Between rounds."""
        with self._busy:
            if self._flattened or len(self._changed) >= CHANGES_PER_CLONE:
                self.retire()
                self._remove()
                self._begin()
            elif not self.leaf.snapshots and len(self._changed) >= CHANGES_BEFORE_SNAPSHOT:
                self.leaf.snapshot()
