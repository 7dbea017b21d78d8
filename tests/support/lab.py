"""The lab as a test sees it: a Ceph cluster and gateways of a requested shape, clean at the start."""

import contextlib
import itertools
import json
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import rados
import rbd

from .commands import lab_command, run
from .gateway import ApiError, Gateway
from .nvme import Ana, Controller, Multipath, NvmeError
from .waiting import wait_for

MIB = 1 << 20
DISTURBED = Path("/lab/ceph/disturbed")  # Goes with the cluster.
QUERIES = {"ls", "dump", "stat", "status", "show", "get", "df", "-s", "listeners", "health", "map", "tree", "fsid"}
# With more threads, librbd can crash when an image is closed just after it was opened.
CLIENT_OPTIONS = {"rbd_cache": "false", "librados_thread_count": "1"}


@dataclass(frozen=True)
class Export:
    nqn: str
    nsid: int
    uuid: str
    image: str
    gateways: list[Gateway]


class Lab:
    pool = "rbd"
    shared = Path("/lab/shared")  # The same path in the gateways and in the guest.
    rados: Any  # Both are None until the first reset.
    ioctx: Any

    def __init__(self):
        self.gateways: list[Gateway] = []
        self.cleanups = contextlib.ExitStack()
        self.rados = self.ioctx = None
        self._settings = None
        self._serial = itertools.count(1)

    def _connect(self):
        self.rados = rados.Rados(conffile="/etc/ceph/ceph.conf", conf=CLIENT_OPTIONS)
        self.rados.connect()
        self.ioctx = self.rados.open_ioctx(self.pool)

    def close(self):
        self.cleanups.close()
        if self.rados:
            self.rados.shutdown()
            self.rados = None

    def disturb_cluster(self):
        """Has the next test, in this run or a later one, start with a new cluster."""
        DISTURBED.touch()

    @property
    def gateway(self) -> Gateway:
        return self.gateways[0]

    def reset(self, gateways=1, osds=1, store="memstore", config=None, fresh=False, release=""):
        """Gives an empty lab of this shape, restarting no more than it must. `release` is a commit for the gateways."""
        self.cleanups.close()
        running = lab_command("env", "--details")
        new_cluster = DISTURBED.exists() or (running["osds"], running["store"]) != (osds, store)
        settings, self._settings = self._settings, None
        reusable = settings == (gateways, config, release) and not any(gateway.disturbed for gateway in self.gateways)
        if reusable and not (new_cluster or fresh) and self._delete_subsystems():
            self._purge(lambda namespace, name: namespace or name.startswith(("rbd_", "journal")))
        else:
            for gateway in (Gateway(int(each["host"].removeprefix("gw"))) for each in running["gateways"]):
                gateway.kill()
                gateway.heal()
                wait_for(lambda gateway=gateway: not gateway.running, f"{gateway} to end")
            if new_cluster:
                self.close()
                lab_command("cluster", f"--osds={osds}", f"--store={store}")
            if not self.rados:
                self._connect()
            self._purge(lambda namespace, name: True)
            self.gateways = []
            for _ in range(gateways):
                self.add_gateway(config, release=release).disturbed = False
        self._settings = gateways, config, release
        for entry in self.shared.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def _delete_subsystems(self):
        if not self.gateways:
            return True
        try:
            for subsystem in self.gateway.api.list_subsystems(timeout=10).subsystems:
                self.gateway.api.delete_subsystem(subsystem_nqn=subsystem.nqn, force=True, i_am_sure=True)
            for gateway in self.gateways:
                wait_for(lambda gateway=gateway: not gateway.spdk("bdev_get_bdevs"), "images to close", 10)
        except (ApiError, grpc.RpcError, OSError):
            return False
        return True

    def _purge(self, doomed):
        """Removes objects directly, which is quick and does not mind locks and watchers left by the dead."""
        with self.rados.open_ioctx(self.pool) as ioctx:
            ioctx.set_namespace(rados.LIBRADOS_ALL_NSPACES)
            objects = [(each.nspace, each.key) for each in ioctx.list_objects() if doomed(each.nspace, each.key)]
            removals = []
            for namespace, name in objects:
                if (namespace, name) != ("", "rbd_info"):  # Without it, the pool's first image takes seconds.
                    ioctx.set_namespace(namespace)
                    removals.append(ioctx.aio_remove(name))
            for removal in removals:
                removal.wait_for_complete()
        for key, _ in list(rbd.RBD().pool_metadata_list(self.ioctx)):
            rbd.RBD().pool_metadata_remove(self.ioctx, key)

    def add_gateway(self, config=None, **options) -> Gateway:
        self.gateways.append(gateway := Gateway(len(self.gateways)))
        gateway.start(config or {}, **options)
        return gateway

    def ceph(self, *arguments, **options) -> str:
        """Runs `ceph` as the administrator. After anything but a query, the next test gets a new cluster."""
        if not QUERIES & set(arguments):
            self.disturb_cluster()
        return run("ceph", *arguments, **options).stdout

    def ceph_json(self, *arguments):
        return json.loads(self.ceph(*arguments, "--format=json"))

    def rbd(self, *arguments, **options) -> str:
        if arguments[:2] in (("config", "global"), ("mirror", "pool")):
            self.disturb_cluster()
        return run("rbd", *arguments, **options).stdout

    def image(self, name, **options) -> rbd.Image:
        """Opens an image with plain librbd; use it in a `with`."""
        return rbd.Image(self.ioctx, name, **options)

    def image_bytes(self, name) -> bytes:
        return self.rbd("export", "--no-progress", name, "-", text=False)

    def osd(self, index, action):
        self.disturb_cluster()
        lab_command("osd", index, action)

    def mon(self, action):
        self.disturb_cluster()
        lab_command("mon", action)

    @contextlib.contextmanager
    def osds_paused(self):
        osds = range(lab_command("env", "--details")["osds"])
        try:
            for index in osds:
                lab_command("osd", index, "pause")
            yield
        finally:
            for index in osds:
                lab_command("osd", index, "resume")

    def subsystem(self, gateways=None, host="*", **fields) -> str:
        """Creates a subsystem with a listener on each gateway, and returns its NQN."""
        fields = {"subsystem_nqn": f"nqn.2016-06.io.spdk:test{next(self._serial)}", "enable_ha": True} | fields
        nqn = self.gateway.api.create_subsystem(**fields).nqn
        if host:
            self.gateway.api.add_host(subsystem_nqn=nqn, host_nqn=host)
        for gateway in self.gateways if gateways is None else gateways:
            wait_for(lambda gateway=gateway: gateway.raw.list_subsystems(subsystem_nqn=nqn).subsystems, nqn)
            gateway.api.create_listener(nqn=nqn, host_name=gateway.host, traddr=gateway.addr, trsvcid=4420)
        return nqn

    def export(self, size=64 * MIB, *, image=None, nqn=None, gateways=None, wait=True, **fields) -> Export:
        """Exports an image, new unless named, in a subsystem, new unless named; `fields` go to namespace_add."""
        gateways = list(self.gateways if gateways is None else gateways)
        nqn = nqn or self.subsystem(gateways)
        defaults = {"rbd_pool_name": self.pool, "block_size": 512, "uuid": str(uuid.uuid4())}
        if image is None:
            image = f"image{next(self._serial)}"
            defaults |= {"create_image": True, "size": size}
        fields = defaults | fields
        nsid = self.gateway.api.namespace_add(subsystem_nqn=nqn, rbd_image_name=image, **fields).nsid
        export = Export(nqn, nsid, fields["uuid"], image, gateways)
        if wait:
            self.owner(export)
        return export

    def owner(self, export, among=None) -> Gateway:
        """Waits until a gateway reports the namespace optimized, and returns it."""

        def serves(gateway):
            with (
                contextlib.suppress(OSError, NvmeError),
                Controller(gateway.addr, export.nqn, io_queues=0, timeout_s=2) as controller,
            ):
                return controller.ana_states().get(export.nsid) == Ana.OPTIMIZED
            return False

        return wait_for(lambda: next(filter(serves, among or export.gateways), None), f"a path to {export.image}")

    def connect(self, export, gateway=None, **options) -> Controller:
        """Connects the Python host to a gateway, by default the owner, until the test ends."""
        gateway = gateway or self.owner(export)
        nqn = getattr(export, "nqn", export)
        return self.cleanups.enter_context(Controller(gateway.addr, nqn, **options))

    def multipath(self, export, **options) -> Multipath:
        addresses = [gateway.addr for gateway in export.gateways]
        return self.cleanups.enter_context(Multipath(addresses, export.nqn, **options))
