"""The things compared. Each gets the same CPUs, its own node and its own images."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import rbd
from support.lab import Lab
from support.nvme import HOST_NQN, Ana, Controller, NvmeError
from support.waiting import wait_for

from ..images import MIB
from ..processes import cpu_list
from ..setup import open_subsystem
from . import keys, tuning
from .layouts import PASSPHRASE, Layout, Life

SOCKET = "/var/tmp/spdk.sock"
BLOCK = 512
PORT, TLS_PORT = 4420, 4421


@dataclass(frozen=True)
class Settings:
    config: dict[str, str] = field(default_factory=dict)  # Of our gateways.
    trials: dict[str, dict[str, str]] = field(default_factory=dict)  # By side: how it differs from `tuned`.
    release: str = ""


class Side(ABC):
    def __init__(self, lab: Lab, name: str, cpus: list[int]) -> None:
        self.lab, self.name, self.cpus = lab, name, cpu_list(cpus)
        self.images: dict[Layout, list[str]] = {}

    @abstractmethod
    def attach(self, layout: Layout) -> None: ...

    @abstractmethod
    def detach(self, layout: Layout) -> None: ...

    @abstractmethod
    def awake(self) -> contextlib.AbstractContextManager[None]: ...

    def nqn(self, layout: Layout) -> str:
        return f"nqn.2016-06.io.spdk:{self.name}-{layout.name}"

    def export(self, layout: Layout) -> None:
        """Once, and while it is awake."""
        if layout not in self.images:
            self.images[layout] = layout.create(self.lab, self.name)
            self.attach(layout)

    @contextlib.contextmanager
    def serving(self, layout: Layout) -> Iterator[None]:
        with self.awake():
            self.export(layout)
            yield
            if layout.life is Life.KEPT:
                return
            self.detach(layout)
            images = self.images.pop(layout)
            if layout.life is Life.SINGLE_USE:
                for image in images:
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
        def optimized() -> bool:
            with Controller(self.gateway.addr, self.nqn(layout), io_queues=0) as host:
                return list(host.ana_states().values()) == [Ana.OPTIMIZED] * len(layout.images)

        wait_for(optimized, "every namespace", ignore=(OSError, NvmeError))

    def take_locks(self, layout: Layout) -> None:
        with Controller(self.gateway.addr, self.nqn(layout)) as host:
            for nsid, image in enumerate(layout.images, 1):
                host.write(nsid, image.size // BLOCK - 1, b"w" * BLOCK)


class Ours(Target):
    """The whole gateway, control plane included: the checkout's, or an earlier release's."""

    def __init__(self, lab: Lab, name: str, cpus: list[int], config: dict[str, str], release: str = "") -> None:
        super().__init__(lab, name, cpus)
        self.launch(keys.CONFIG | config, release=release)
        self.gateway.pause()

    def attach(self, layout: Layout) -> None:
        if layout.life is Life.TAKEN_OVER:
            self._restart_target()
        gateway, nqn = self.gateway, self.nqn(layout)
        fields: dict[str, Any] = {"subsystem_nqn": nqn, "rbd_pool_name": self.lab.pool, "block_size": BLOCK}
        if layout.tls:
            open_subsystem(gateway, nqn, HOST_NQN, no_group_append=True)
            gateway.api.add_host(subsystem_nqn=nqn, host_nqn=keys.TLS_HOST_NQN, psk=keys.tls_key_file().read_text())
            gateway.api.create_listener(
                nqn=nqn, host_name=gateway.host, traddr=gateway.addr, trsvcid=TLS_PORT, secure=True
            )
        else:
            open_subsystem(gateway, nqn, no_group_append=True)

        def add(nsid: int, image: str) -> None:
            gateway.api.namespace_add(nsid=nsid, rbd_image_name=image, **fields)

        with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as pool:
            if layout.luks:
                key_id = stack.enter_context(keys.passphrase_served(gateway, nqn))
                fields["encryption_entries"] = [{"format": "luks2", "key_id": key_id}]
            list(pool.map(add, itertools.count(1), self.images[layout]))

    def _restart_target(self) -> None:
        """Leaves nothing in any cache. The other layouts' images are open again before the run starts."""
        old = self.gateway.target_pid
        self.gateway.kill_target()
        wait_for(lambda: self.gateway.target_pid not in (None, old), "a new target")
        self.gateway.wait_ready()
        for layout in self.images:
            if layout.life is Life.KEPT:
                self.wait_optimized(layout)

    def engine_counts(self) -> Counter[str]:
        """The requests of its open images: direct, through librbd, and the latter by reason."""
        counts = Counter[str]()
        for image in self.gateway.spdk("bdev_rbd_get_images"):
            counts.update(image.get("fallbacks"), direct=image["direct_ios"], librbd=image["librbd_ios"])
        return counts

    def detach(self, layout: Layout) -> None:
        self.gateway.api.delete_subsystem(subsystem_nqn=self.nqn(layout), force=True)

    def throttle(self, layout: Layout, mib_per_s: int) -> None:
        namespace = {"subsystem_nqn": self.nqn(layout), "nsid": 1}
        self.gateway.api.namespace_set_qos_limits(**namespace, rw_mbytes_per_second=mib_per_s)


class Stock(Target):
    """SPDK's nvmf_tgt and bdev_rbd, set up as upstream's gateway sets them up under cephadm."""

    prefix: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()

    def __init__(self, lab: Lab, name: str, cpus: list[int]) -> None:
        super().__init__(lab, name, cpus)
        self._clients: dict[str, str] = {}  # Their names, by number and options.
        self._opened = itertools.count()
        target = ["/opt/stock/nvmf_tgt", "--wait-for-rpc", "-u", "-r", SOCKET, "--no-huge", "-s", "4096"]
        self.launch({}, "lab-tools", [*self.prefix, *target, "-m", f"[{self.cpus}]", *self.flags])
        # A veth copies zero-copy sends anyway, so here they would only cost the peer more.
        self.gateway.spdk("sock_impl_set_options", impl_name="posix", enable_zerocopy_send_server=False)
        self.initialize()
        self.gateway.pause()

    def initialize(self) -> None:
        self.gateway.spdk("framework_start_init")
        self.gateway.spdk("nvmf_create_transport", trtype="tcp", in_capsule_data_size=8192, max_io_qpairs_per_ctrlr=7)

    def settings_for(self, layout: Layout) -> tuning.Tuning:
        return tuning.Tuning(clients=32)

    def _next_client(self, settings: tuning.Tuning) -> str:
        key = f"{next(self._opened) % settings.clients} {settings.options}"
        if key not in self._clients:
            name = self._clients[key] = f"client{len(self._clients)}"
            options = {"config_param": settings.options} if settings.options else {}
            config = "/etc/ceph/ceph.conf"
            self.gateway.spdk("bdev_rbd_register_cluster", name=name, user_id="nvmeof", config_file=config, **options)
        return self._clients[key]

    def attach(self, layout: Layout) -> None:
        call: Callable[..., object] = self.gateway.spdk
        nqn, settings = self.nqn(layout), self.settings_for(layout)
        call("nvmf_create_subsystem", nqn=nqn, allow_any_host=not layout.tls, ana_reporting=True, max_namespaces=512)
        encryption = {
            "passphrase": [PASSPHRASE] if layout.luks else [],
            "encryption_format": [rbd.RBD_ENCRYPTION_FORMAT_LUKS2] if layout.luks else [],
        }
        for image in self.images[layout]:
            if not settings.object_map:
                self.lab.rbd("feature", "disable", image, "object-map")
            source = {"cluster_name": self._next_client(settings), "pool_name": self.lab.pool, "rbd_name": image}
            call("bdev_rbd_create", name=image, block_size=BLOCK, **encryption, **source)
            call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": image, "anagrpid": 1})
        address = {"trtype": "tcp", "adrfam": "ipv4", "traddr": self.gateway.addr}
        call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address | {"trsvcid": str(PORT)})
        if layout.tls:
            call("keyring_file_add_key", name="psk", path=str(keys.tls_key_file()))
            call("nvmf_subsystem_add_host", nqn=nqn, host=HOST_NQN)
            call("nvmf_subsystem_add_host", nqn=nqn, host=keys.TLS_HOST_NQN, psk="psk")
            address["trsvcid"] = str(TLS_PORT)
            call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address, secure_channel=True)

    def detach(self, layout: Layout) -> None:
        nqn = self.nqn(layout)
        # SPDK spins on a deletion for as long as the subsystem has a controller.
        wait_for(lambda: not self.gateway.spdk("nvmf_subsystem_get_controllers", nqn=nqn), "the initiator to leave")
        self.gateway.spdk("nvmf_delete_subsystem", nqn=nqn)
        for image in self.images[layout]:
            self.gateway.spdk("bdev_rbd_delete", name=image)

    def throttle(self, layout: Layout, mib_per_s: int) -> None:
        self.gateway.spdk("bdev_set_qos_limit", name=self.images[layout][0], rw_mbytes_per_sec=mib_per_s)


class Tuned(Stock):
    """The same binary, with the best settings that we found for it."""

    prefix = tuple(tuning.PREFIX)
    flags = ("--interrupt-mode",)

    def __init__(self, lab: Lab, name: str, cpus: list[int], trial: dict[str, str]) -> None:
        super().__init__(lab, name, cpus)
        self._trial = trial

    def settings_for(self, layout: Layout) -> tuning.Tuning:
        return tuning.best_for(layout, self._trial)

    def initialize(self) -> None:
        self.gateway.spdk("sock_impl_set_options", impl_name="ssl", send_buf_size=2 * MIB, recv_buf_size=2 * MIB)
        self.gateway.spdk("iobuf_set_options", large_bufsize=MIB + 4096, large_pool_count=1024, small_bufsize=16384)
        self.gateway.spdk("framework_start_init")
        sizes = {"in_capsule_data_size": 16384, "max_io_size": MIB, "io_unit_size": MIB}
        self.gateway.spdk("nvmf_create_transport", trtype="tcp", max_queue_depth=256, num_shared_buffers=512, **sizes)


class NoGateway(Side):
    """fio's rbd engine with the tuned client settings: what a host pays to run Ceph's client itself."""

    def attach(self, layout: Layout) -> None:
        """fio opens the image itself."""

    def detach(self, layout: Layout) -> None:
        """fio has closed it."""

    def awake(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


SIDES = ("ours", "ours-librbd", "ours-unpaced", "release", "stock", "tuned", "fio-rbd")


def start(lab: Lab, name: str, cpus: list[int], settings: Settings) -> Side:
    config = settings.config
    match name:
        case "ours":
            return Ours(lab, name, cpus, config)
        case "ours-librbd":
            return Ours(lab, name, cpus, config | {"gateway.group": "librbd", "spdk.direct_path": "False"})
        case "ours-unpaced":
            return Ours(lab, name, cpus, config | {"gateway.group": "unpaced", "spdk.max_batch_delay_us": "0"})
        case "release":
            return Ours(lab, name, cpus, config | {"gateway.group": "release"}, settings.release)
        case "stock":
            return Stock(lab, name, cpus)
        case "fio-rbd":
            return NoGateway(lab, name, cpus)
        case _:
            return Tuned(lab, name, cpus, settings.trials.get(name, {}))
