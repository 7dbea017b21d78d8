"""The target's settings, derived from the cores and memory at hand. Whatever the configuration sets wins."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from control.model.config import SpdkSection
from control.target import memory

KIB = 1 << 10
MIB = 1 << 20

_MAX_REACTORS = 16
_REACTORS_PER_CLIENT = 2
# Room for each reactor's cache of 256. Any more come from the heap.
_POOLED_REQUESTS = 8191
# What cephadm renders when the operator chose nothing.
_CEPHADM_TCP_OPTIONS = {"max_io_qpairs_per_ctrlr": 7}
# Spare librbd the work that a gateway has no use for. The target forces the options that safety depends on.
_CLIENT_OPTIONS = {
    "ms_async_op_threads": "1",
    "librados_thread_count": "1",
    "rbd_io_scheduler": "none",
    "ms_dispatch_throttle_bytes": "0",
    "ms_tcp_prefetch_max_size": "65536",
    "throttler_perf_counter": "false",
    "perf": "false",
} | {f"debug_{part}": "0/0" for part in ("ms", "rbd", "rados", "objecter", "auth", "monc", "throttle", "finisher")}
# Sockets with TLS get 4 KiB by default: give them what plain sockets have.
_SOCKET_BUFFERS = {"send_buf_size": 2 * MIB, "recv_buf_size": 2 * MIB}
# The least that one send to a host must carry to go without a copy.
_ZERO_COPY_BYTES = 256 * KIB
_CORE_FLAGS = ("-m", "--cpumask", "--lcores")
_MEMORY_FLAGS = ("-s", "--mem-size")


@dataclass(frozen=True)
class Tuning:
    arguments: list[str]
    # Calls to make before the framework starts, in order.
    early_calls: list[tuple[str, dict[str, Any]]]
    # More of them, for a target that hosts connect to.
    budget_calls: list[tuple[str, dict[str, Any]]]
    transport: dict[str, Any]
    shared_clients: int
    client_cpus: list[int]
    client_options: dict[str, str]


def tune(config: SpdkSection) -> Tuning:
    cpus = _usable_cpus()
    reactors = [cpu for cpu in cpus if cpu not in config.librbd_cpus()][:_MAX_REACTORS] or cpus[:1]
    extra = config.extra_args()
    iobuf = _buffer_pools(len(reactors), config.mem_size) | config.iobuf_options
    arguments = ["--interrupt-mode", "--disable-cpumask-locks", "--no-pci"]
    if not _has_flag(extra, _CORE_FLAGS):
        arguments += ["-m", f"[{','.join(map(str, reactors))}]"]
    if not _has_flag(extra, _MEMORY_FLAGS):
        arguments += _memory_arguments(config, iobuf)
    transport: dict[str, Any] = {
        "trtype": "TCP",
        "max_io_size": MIB,
        "io_unit_size": 128 * KIB,
        "in_capsule_data_size": 16 * KIB,
        "pageable_capsules": True,
        # The reactors keep three quarters of this many in their own caches.
        "num_shared_buffers": iobuf["large_pool_count"] // 2,
        # Each queue takes a descriptor and a share of the memory, and Linux asks for one per CPU.
        "max_io_qpairs_per_ctrlr": max(8, len(reactors)),
    }
    chosen = {
        key: value for key, value in config.transport_tcp_options.items() if _CEPHADM_TCP_OPTIONS.get(key) != value
    }
    transport |= chosen
    clients = math.ceil(len(reactors) / _REACTORS_PER_CLIENT)
    return Tuning(
        arguments=arguments + extra,
        early_calls=[
            ("iobuf_set_options", iobuf),
            ("bdev_set_options", {"bdev_io_pool_size": _POOLED_REQUESTS}),
            ("sock_impl_set_options", {"impl_name": "posix", "zerocopy_threshold": _ZERO_COPY_BYTES}),
            ("sock_impl_set_options", {"impl_name": "ssl", "num_ssl_tickets": 0} | _SOCKET_BUFFERS),
        ],
        budget_calls=memory.budget_calls(
            len(reactors), _pool_bytes(iobuf), transport["in_capsule_data_size"], config.parent_cache_mb
        ),
        transport=transport,
        shared_clients=min(clients, config.cluster_connections or clients),
        client_cpus=config.librbd_cpus(),
        client_options=_CLIENT_OPTIONS,
    )


def _buffer_pools(reactors: int, memory_mib: int) -> dict[str, int]:
    """They grow with the reactors, up to an eighth of the memory, or half of a configured memory size."""
    small_size, large_size = 16 * KIB, 132 * KIB
    step = large_size + 4 * small_size
    # With less than half, what SPDK's threads keep in their caches would be too large a part.
    wanted = 1024 + 512 * reactors
    large = min(wanted, max(memory.eighth() // step, wanted // 2))
    if memory_mib:
        large = min(large, memory_mib * MIB // 2 // step)
    return {
        "small_pool_count": 4 * large,
        "large_pool_count": large,
        "small_bufsize": small_size,
        "large_bufsize": large_size,
    }


def _pool_bytes(iobuf: dict[str, int]) -> int:
    return sum(iobuf[f"{size}_pool_count"] * iobuf[f"{size}_bufsize"] for size in ("small", "large"))


def _has_flag(arguments: list[str], flags: tuple[str, ...]) -> bool:
    return any(argument.startswith(flags) for argument in arguments)


def _usable_cpus() -> list[int]:
    """The CPUs that we may run on, cut to the cgroup's quota and to the NUMA node that has most of them."""
    cpus = os.sched_getaffinity(0)
    nodes = [
        {int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} & cpus
        for node in sorted(Path("/sys/devices/system/node").glob("node[0-9]*"))
    ]
    usable = sorted(max([*nodes, set()], key=lambda node: len(node)) or cpus)
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return usable[: math.ceil(quota / period)]
    return usable


def _memory_arguments(config: SpdkSection, iobuf: dict[str, Any]) -> list[str]:
    if config.mem_size:
        return ["--no-huge", "-s", str(config.mem_size)]
    # The rest is for request pools and RDMA's queues; without huge pages it is paged in on use.
    needed = _pool_bytes(iobuf) // MIB + 1024
    return [] if _free_huge_mib() >= 2 * needed else ["--no-huge", "-s", str(4 * needed)]


def _free_huge_mib() -> int:
    if " hugetlbfs " not in Path("/proc/mounts").read_text():
        return 0
    pools = Path("/sys/kernel/mm/hugepages").glob("hugepages-*kB")
    return sum(int(pool.name[10:-2]) * int((pool / "free_hugepages").read_text()) for pool in pools) // KIB
