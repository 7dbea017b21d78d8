"""The things compared. Each gets the same CPUs, its own node and its own images."""

import contextlib
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import rbd
from support.lab import Lab
from support.nvme import Ana, Controller
from support.waiting import wait_for

from ..processes import cpu_list
from ..setup import open_subsystem
from .workloads import MIB, Layout

LIBRARIES = f"/usr/lib/{platform.machine()}-linux-gnu"
SOCKET = "/var/tmp/spdk.sock"
# Integrity stays as it is on every side: cephx, and CRCs on all messages.
TUNED_CLIENT = {
    "rbd_cache": "false",
    "rbd_io_scheduler": "none",
    "rbd_disable_zero_copy_writes": "false",
    "ms_async_op_threads": "1",
    "librados_thread_count": "1",
    "objecter_inflight_ops": "0",
    "objecter_inflight_op_bytes": "0",
    "ms_dispatch_throttle_bytes": "0",
    "ms_tcp_prefetch_max_size": "65536",
    "throttler_perf_counter": "false",
    "perf": "false",
    **{f"debug_{part}": "0/0" for part in ("ms", "rbd", "rados", "objecter", "auth", "monc", "throttle", "finisher")},
}
TUNED_PREFIX = ["chrt", "--batch", "0", "env", f"LD_PRELOAD={LIBRARIES}/libmimalloc.so.3"]


class Side(ABC):
    def __init__(self, lab: Lab, name: str, cpus: list[int]) -> None:
        self.lab, self.name, self.cpus = lab, name, cpu_list(cpus)
        self.images: dict[Layout, list[str]] = {}

    @abstractmethod
    def attach(self, nqn: str, images: list[str]) -> None: ...

    @abstractmethod
    def detach(self, nqn: str, images: list[str]) -> None: ...

    @abstractmethod
    def awake(self) -> contextlib.AbstractContextManager[None]: ...

    def nqn(self, layout: Layout) -> str:
        return f"nqn.2016-06.io.spdk:{self.name}-{layout.name}"

    def export(self, layout: Layout) -> None:
        """Once, and while it is awake."""
        if layout not in self.images:
            self.images[layout] = layout.create(self.lab.ioctx, self.name)
            self.attach(self.nqn(layout), self.images[layout])

    @contextlib.contextmanager
    def serving(self, layout: Layout) -> Iterator[None]:
        with self.awake():
            self.export(layout)
            yield
            if layout.single_use:
                self.detach(self.nqn(layout), self.images[layout])
                for image in self.images.pop(layout):
                    wait_for(lambda image=image: not rbd.RBD().remove(self.lab.ioctx, image), ignore=rbd.ImageBusy)


class Target(Side):
    """A side in a gateway's container. It is frozen while another is measured, so it takes none of that one's CPU."""

    def launch(
        self, config: dict[str, str], image: str = "", command: list[str] | None = None, release: str = ""
    ) -> None:
        self.gateway = self.lab.add_gateway(config, cpus=self.cpus, image=image, command=command, release=release)
        wait_for(lambda: self.gateway.spdk("spdk_get_version"), f"{self.name} to start", ignore=OSError)

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        self.gateway.resume()
        yield
        self.gateway.pause()

    @abstractmethod
    def throttle(self, layout: Layout, mib_per_s: int) -> None:
        """Limits the layout's first image; 0 lifts the limit."""

    def wait_optimized(self, layout: Layout) -> None:
        with Controller(self.gateway.addr, self.nqn(layout), io_queues=0) as host:
            wait_for(lambda: list(host.ana_states().values()) == [Ana.OPTIMIZED] * layout.count, "every namespace")


class Ours(Target):
    """The whole gateway, control plane included: the checkout's, or an earlier release's."""

    def __init__(self, lab: Lab, name: str, cpus: list[int], config: dict[str, str], release: str = "") -> None:
        super().__init__(lab, name, cpus)
        self.launch(config, release=release)
        self.gateway.pause()

    def attach(self, nqn: str, images: list[str]) -> None:
        api = self.gateway.api
        open_subsystem(self.gateway, nqn, no_group_append=True)
        for image in images:
            api.namespace_add(subsystem_nqn=nqn, rbd_pool_name=self.lab.pool, rbd_image_name=image, block_size=512)

    def detach(self, nqn: str, images: list[str]) -> None:
        self.gateway.api.delete_subsystem(subsystem_nqn=nqn, force=True)

    def throttle(self, layout: Layout, mib_per_s: int) -> None:
        namespace = {"subsystem_nqn": self.nqn(layout), "nsid": 1}
        self.gateway.api.namespace_set_qos_limits(**namespace, rw_mbytes_per_second=mib_per_s)


class Stock(Target):
    """SPDK's nvmf_tgt and bdev_rbd, set up as upstream's gateway sets them up under cephadm."""

    prefix: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    client_limit = 32
    client_options: dict[str, str] | None = None

    def __init__(self, lab: Lab, name: str, cpus: list[int]) -> None:
        super().__init__(lab, name, cpus)
        self.opened = 0
        target = ["/opt/stock/nvmf_tgt", "--wait-for-rpc", "-u", "-r", SOCKET, "--no-huge", "-s", "4096"]
        self.launch({}, "lab-tools", [*self.prefix, *target, "-m", f"[{self.cpus}]", *self.flags])
        # A veth copies zero-copy sends anyway, so here they would only cost the peer more.
        self.gateway.spdk("sock_impl_set_options", impl_name="posix", enable_zerocopy_send_server=False)
        self.initialize()
        self.gateway.pause()

    def initialize(self) -> None:
        self.gateway.spdk("framework_start_init")
        self.gateway.spdk("nvmf_create_transport", trtype="tcp", in_capsule_data_size=8192, max_io_qpairs_per_ctrlr=7)

    def _next_client(self) -> str:
        name = f"client{self.opened % self.client_limit}"
        if self.opened < self.client_limit:
            options = {"config_param": self.client_options} if self.client_options else {}
            config = "/etc/ceph/ceph.conf"
            self.gateway.spdk("bdev_rbd_register_cluster", name=name, user_id="nvmeof", config_file=config, **options)
        self.opened += 1
        return name

    def attach(self, nqn: str, images: list[str]) -> None:
        call: Callable[..., object] = self.gateway.spdk
        call("nvmf_create_subsystem", nqn=nqn, allow_any_host=True, ana_reporting=True, max_namespaces=512)
        for image in images:
            source = {"cluster_name": self._next_client(), "pool_name": self.lab.pool, "rbd_name": image}
            call("bdev_rbd_create", name=image, block_size=512, passphrase=[], encryption_format=[], **source)
            call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": image, "anagrpid": 1})
        address = {"trtype": "tcp", "adrfam": "ipv4", "traddr": self.gateway.addr, "trsvcid": "4420"}
        call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address)

    def detach(self, nqn: str, images: list[str]) -> None:
        self.gateway.spdk("nvmf_delete_subsystem", nqn=nqn)
        for image in images:
            self.gateway.spdk("bdev_rbd_delete", name=image)

    def throttle(self, layout: Layout, mib_per_s: int) -> None:
        self.gateway.spdk("bdev_set_qos_limit", name=self.images[layout][0], rw_mbytes_per_sec=mib_per_s)


class Tuned(Stock):
    """The same binary, with the best settings that we found for it."""

    prefix = tuple(TUNED_PREFIX)
    flags = ("--interrupt-mode",)
    client_limit = 1
    client_options = TUNED_CLIENT

    def initialize(self) -> None:
        self.gateway.spdk("iobuf_set_options", large_bufsize=MIB + 4096, large_pool_count=1024, small_bufsize=16384)
        self.gateway.spdk("framework_start_init")
        sizes = {"in_capsule_data_size": 16384, "max_io_size": MIB, "io_unit_size": MIB}
        self.gateway.spdk("nvmf_create_transport", trtype="tcp", max_queue_depth=256, num_shared_buffers=512, **sizes)


class NoGateway(Side):
    """fio's rbd engine with the tuned client settings: what a host pays to run Ceph's client itself."""

    def attach(self, nqn: str, images: list[str]) -> None:
        """fio opens the image itself."""

    def detach(self, nqn: str, images: list[str]) -> None:
        """fio has closed it."""

    def awake(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


SIDES = ("ours", "ours-librbd", "release", "stock", "tuned", "fio-rbd")


def start(lab: Lab, name: str, cpus: list[int], config: dict[str, str], release: str) -> Side:
    match name:
        case "ours":
            return Ours(lab, name, cpus, config)
        case "ours-librbd":
            return Ours(lab, name, cpus, config | {"gateway.group": "librbd", "spdk.direct_path": "False"})
        case "release":
            return Ours(lab, name, cpus, config | {"gateway.group": "release"}, release)
        case _:
            return {"stock": Stock, "tuned": Tuned, "fio-rbd": NoGateway}[name](lab, name, cpus)
