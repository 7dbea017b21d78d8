"""The best settings that we have found for librbd under upstream's data path."""

import platform
from dataclasses import dataclass, field

from .layouts import NEW_IMAGE, Layout

_LIBRARIES = f"/usr/lib/{platform.machine()}-linux-gnu"
PREFIX = ["chrt", "--batch", "0", "env", f"LD_PRELOAD={_LIBRARIES}/libmimalloc.so.3"]
# Integrity stays as it is on every side: cephx, and CRCs on all messages.
CLIENT_OPTIONS = {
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


@dataclass(frozen=True)
class Tuning:
    clients: int = 1
    options: dict[str, str] = field(default_factory=dict)
    object_map: bool = True


_BY_LAYOUT = {NEW_IMAGE: Tuning(object_map=False)}


def best_for(layout: Layout, trial: dict[str, str]) -> Tuning:
    """`trial` has Ceph's options, and may have `clients`."""
    best = _BY_LAYOUT.get(layout, Tuning())
    options = CLIENT_OPTIONS | best.options | trial
    return Tuning(int(options.pop("clients", best.clients)), options, best.object_map)
