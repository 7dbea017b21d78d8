"""How much memory the gateway may use, and how that is divided. docs/target.md has the formula."""

import contextlib
import os
from pathlib import Path
from typing import Any

from control.model.errors import require

KIB = 1 << 10
MIB = 1 << 20

# The control plane, the target's code and heap, Ceph's clients, open images, the ranges of deallocations, and sockets
# that have no controller.
_BASE_BYTES = 448 * MIB
# Under a limit that leaves nothing, a few hosts are still better than none.
_MIN_QUEUE_MEMORY_BYTES = 128 * MIB
_LARGEST_DEFAULT_CACHE_BYTES = 4096 * MIB
_RECEIVE_PIPE_CAPSULES = 8
_TRANSPORT_REQUEST_BYTES = 3 * KIB
_BDEV_REQUEST_BYTES = 3 * KIB
# A cgroup pays for its sockets' buffers, and a host that has vanished leaves them full. Linux doubles this size.
_LIMITED_SEND_BUFFER_BYTES = 256 * KIB


def _limited_cgroups(root: Path) -> list[tuple[int, Path]]:
    """The limit and the folder of our cgroup and of those above it, where that is less than the machine's memory."""
    found = []
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        # A container may have its own cgroup mounted at the top, under whatever path it is listed.
        group = Path(path.lstrip("/"))
        for part in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / part
            with contextlib.suppress(OSError, ValueError):
                found.append((int((folder / name).read_text()), folder))
    return [(limit, folder) for limit, folder in found if limit < _machine_bytes()]


def cgroup_limit(root: Path = Path("/")) -> int | None:
    """The lowest memory limit of our cgroup and those above it, or None if the machine's memory is less."""
    return min((limit for limit, _ in _limited_cgroups(root)), default=None)


def _used_bytes(folder: Path) -> int:
    """Without the page cache, which Linux gives up before it kills anything."""
    version_1 = folder / "memory.usage_in_bytes"
    usage, prefix = (version_1, "total_") if version_1.exists() else (folder / "memory.current", "")
    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return int(usage.read_text()) - sum(int(stat[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))


def headroom(root: Path = Path("/")) -> int:
    """How much more we may take now before a cgroup's limit is reached."""
    return min((limit - _used_bytes(folder) for limit, folder in _limited_cgroups(root)), default=_machine_bytes())


def eighth() -> int:
    """The most that the buffer pools should take, and as much again for librbd's requests."""
    return (cgroup_limit() or _machine_bytes()) // 8


def _parent_cache_bytes(chosen_mib: int | None, spare_bytes: int) -> int:
    if chosen_mib is None:
        return min(spare_bytes // 8, _LARGEST_DEFAULT_CACHE_BYTES)
    require(
        chosen_mib * MIB <= spare_bytes,
        f"parent_cache_mb is {chosen_mib}, but the gateway's memory leaves room for {spare_bytes // MIB}",
    )
    return chosen_mib * MIB


def budget_calls(
    reactors: int, buffer_pool_bytes: int, capsule_bytes: int, parent_cache_mib: int | None
) -> list[tuple[str, dict[str, Any]]]:
    """The calls that keep librbd's requests, the cache of parents and the queues within the memory."""
    limit = cgroup_limit()
    librbd_bytes = min((128 + 64 * reactors) * MIB, eighth())
    spare_bytes = (limit or _machine_bytes()) - _BASE_BYTES - librbd_bytes - buffer_pool_bytes - _MIN_QUEUE_MEMORY_BYTES
    cache_bytes = _parent_cache_bytes(parent_cache_mib, max(spare_bytes, 0))
    budget = {
        "total_bytes": _MIN_QUEUE_MEMORY_BYTES + max(spare_bytes - cache_bytes, 0),
        "queue_bytes": _RECEIVE_PIPE_CAPSULES * capsule_bytes + (2 * _LIMITED_SEND_BUFFER_BYTES if limit else 0),
        "admin_command_bytes": _TRANSPORT_REQUEST_BYTES + capsule_bytes,
        "io_command_bytes": _TRANSPORT_REQUEST_BYTES + _BDEV_REQUEST_BYTES + capsule_bytes,
    }
    calls: list[tuple[str, dict[str, Any]]] = [
        ("bdev_rbd_set_options", {"librbd_bytes": librbd_bytes}),
        ("gateway_create_parent_cache", {"bytes": cache_bytes}),
        ("gateway_set_queue_memory", budget),
    ]
    if limit:
        for name in ("posix", "ssl"):
            calls.append(("sock_impl_set_options", {"impl_name": name, "send_buf_size": _LIMITED_SEND_BUFFER_BYTES}))
    return calls


def _machine_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
