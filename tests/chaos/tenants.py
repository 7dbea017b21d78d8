"""The subsystems beside the checked one: the bystanders', and those of the neighbours that make trouble."""

import functools
import os

import rbd
from support.credentials import KeyServer
from support.flood import Flood
from support.lab import MIB
from support.nvme import Multipath
from support.roster import read_roster

from .bystanders import Bystander
from .checker import BLOCK
from .cluster import BYSTANDERS_POOL, NEIGHBOURS_POOL
from .hosts import KEEP_ALIVE_S
from .workloads import Repeater

KEY_CONFIG = {"kmip.cert_dir": "/lab/shared/{server_name}"}
HOG_NQN = "nqn.2016-06.io.spdk:hog"
HOG_BYTES = 64 * MIB
LUKS_IMAGES = ("luks0", "luks1")


class Hog(Repeater):
    """Keeps writes in flight on whichever gateway serves its namespace, or on `only` that one."""

    pace_s = 0.1

    def __init__(self, export, io_bytes, queues, depth=None, only=None):
        super().__init__(f"hog{export.nsid}")
        self._nsid, self._io_bytes, self._depth, self._only = export.nsid, io_bytes, depth, only
        options = {"host_nqn": f"{HOG_NQN}{export.nsid}", "io_queues": queues, "keep_alive_s": KEEP_ALIVE_S}
        self._host = Multipath([gateway.addr for gateway in export.gateways], export.nqn, **options)
        self._floods = {}

    @property
    def in_flight(self):
        return sum(sum(flood.in_flight.values()) for flood in list(self._floods.values()))

    def step(self):
        for path in self._host.optimized(self._nsid):
            if self._only and path.address != self._only.addr:
                continue
            if (controller := path.controller) not in self._floods:
                self._floods[controller] = Flood(controller, self._nsid, BLOCK, HOG_BYTES, self._io_bytes)
            self._floods[controller].fill(self._depth)
        for flood in self._floods.values():
            if flood.error:
                raise flood.error

    def run(self):
        super().run()
        self._host.close(wait=False)


class Tenants:
    """Each gateway has two bystanders. One shares its subsystem and its ANA group with the gateway's neighbours."""

    def __init__(self, lab):
        self.lab = lab
        self.shared_nqn, self.apart_nqn, self.storm_nqn = (lab.subsystem() for _ in range(3))
        groups = {member.host_name: member.group_id for member in read_roster(lab).live()}
        self.groups = {gateway: groups[gateway.host] for gateway in lab.gateways}
        self.bystanders = []
        self.neighbours = {lab.pool: {}, NEIGHBOURS_POOL: {}}  # By the pool of their data, and by gateway.
        for gateway in lab.gateways:
            self._add_bystanders(gateway)
            self._add_neighbours(gateway)

    def _export(self, size, nqn, **fields):
        return self.lab.export(size, nqn=nqn, block_size=BLOCK, wait=False, **fields)

    def _add_bystanders(self, gateway):
        pinned = self._export(4 * MIB, self.shared_nqn, rbd_pool_name=BYSTANDERS_POOL, anagrpid=self.groups[gateway])
        free = self._export(4 * MIB, self.apart_nqn, rbd_pool_name=BYSTANDERS_POOL)  # The balancer may move it.
        self.bystanders += [
            Bystander(f"beside{gateway.index}", pinned, gateway),
            Bystander(f"apart{gateway.index}", free),
        ]

    def _add_neighbours(self, gateway):
        export = functools.partial(self._export, HOG_BYTES, self.shared_nqn, anagrpid=self.groups[gateway])
        # On one gateway the header and the lock are in the troubled pool too, so that opening and taking over wait.
        pool = {"rbd_pool_name" if gateway.index == 1 else "rbd_data_pool_name": NEIGHBOURS_POOL}
        self.neighbours[NEIGHBOURS_POOL][gateway] = export(**pool)
        # Without a lock, its writes take librbd's connections, to the OSDs that also hold the roster.
        name = f"neighbour{gateway.index}"
        rbd.RBD().create(self.lab.ioctx, name, HOG_BYTES, features=rbd.RBD_FEATURE_LAYERING)
        self.neighbours[self.lab.pool][gateway] = export(image=name)

    def hogs_have_gone(self):
        """A controller lasts until Ceph has answered its last write."""
        listed = (gateway.spdk("nvmf_subsystem_get_controllers", nqn=self.shared_nqn) for gateway in self.lab.gateways)
        return not any(each["hostnqn"].startswith(HOG_NQN) for controllers in listed for each in controllers)

    def discard_hogs_data(self):
        """Or Ceph would move it about in later rounds. These images have no lock to take from a gateway."""
        for export in self.neighbours[self.lab.pool].values():
            with self.lab.image(export.image) as image:
                image.discard(0, HOG_BYTES)

    @functools.cached_property
    def luks_key(self):
        """The ID of the passphrase of LUKS_IMAGES, which this makes."""
        lab, passphrase = self.lab, os.urandom(8).hex()
        keys = KeyServer(lab.shared / "keys")
        lab.cleanups.callback(keys.stop)
        keys.start()
        endpoints = [{"address": keys.address}]
        lab.gateway.api.add_kmip_server_endpoints(
            subsystem_nqn=self.shared_nqn, server_name="keys", endpoints=endpoints
        )
        first, *copies = LUKS_IMAGES
        lab.rbd("create", "--size=32M", first)
        lab.rbd("encryption", "format", first, "luks1", "/dev/stdin", input=passphrase)
        for name in copies:
            lab.rbd("cp", "--no-progress", first, name)
        return keys.store(passphrase)
