"""What limits a target, as seen in the kernel's view of its threads and of the machine."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

# Running or waiting to run for this share of the time.
_SATURATED = 0.85
_CEPH_THREADS = {"msgr-worker": "ms_async_op_threads", "io_context_pool": "librados_thread_count"}


@dataclass(frozen=True)
class Finding:
    kind: str
    observation: str
    advice: str


def runnable_seconds(pid: int) -> dict[tuple[int, str], float]:
    """For each thread, by ID and name, how long it has run or waited for a CPU."""
    seconds = {}
    for task in Path(f"/proc/{pid}/task").glob("*"):
        try:
            running, waiting, _ = map(int, (task / "schedstat").read_text().split())
            seconds[int(task.name), (task / "comm").read_text().strip()] = (running + waiting) / 1e9
        except OSError:  # It has just ended.
            continue
    return seconds


def saturation(load: Mapping[tuple[int, str], float]) -> Iterator[Finding]:
    busy = sorted(name for (_, name), share in load.items() if share >= _SATURATED)
    if reactors := [name for name in busy if name.startswith("reactor_")]:
        yield Finding(
            "saturated-reactor",
            f"{', '.join(reactors)} had work for over {_SATURATED:.0%} of the time",
            "Give the gateway more CPUs that nothing else uses, have hosts open more I/O queues, or add a gateway.",
        )
    for prefix, option in _CEPH_THREADS.items():
        if count := sum(name.startswith(prefix) for name in busy):
            yield Finding(
                "saturated-ceph-thread",
                f"{count} of Ceph's {prefix} threads had work for over {_SATURATED:.0%} of the time",
                f"Get the busy images onto the direct path, or raise {option} in [spdk] ceph_client_options.",
            )


def placement(sysfs: Path, reactors: set[int], ceph_cpus: set[int], devices: Collection[str]) -> Iterator[Finding]:
    if shared := sorted(reactors & ceph_cpus):
        yield Finding(
            "overlapping-cores",
            f"librbd_core_mask and the reactors share CPUs {shared}",
            "Give Ceph's threads CPUs of their own, or leave librbd_core_mask unset.",
        )
    nodes: dict[str, set[str]] = {}
    for user, cpus in (("reactors", reactors), ("Ceph's threads", ceph_cpus)):
        for cpu in cpus:
            for node in sysfs.glob(f"devices/system/cpu/cpu{cpu}/node[0-9]*"):
                nodes.setdefault(node.name, set()).add(user)
    for device in devices:
        for setting in sysfs.glob(f"class/net/{device}/device/numa_node"):
            if (number := int(setting.read_text())) >= 0:
                nodes.setdefault(f"node{number}", set()).add(device)
    if len(nodes) > 1:
        yield Finding(
            "cross-numa",
            "; ".join(f"{node} has {', '.join(sorted(users))}" for node, users in sorted(nodes.items())),
            "Confine the gateway to the CPUs of the network card's node.",
        )


def iommu(sysfs: Path, devices: Collection[str]) -> Iterator[Finding]:
    for device in sorted(devices):
        for setting in sysfs.glob(f"class/net/{device}/device/iommu_group/type"):
            if (mode := setting.read_text().strip()).startswith("DMA"):
                yield Finding(
                    "iommu",
                    f"The IOMMU translates every packet of {device} (mode {mode})",
                    "Boot with iommu=pt, or on Arm with iommu.passthrough=1.",
                )


def build(facts: Mapping[str, bool]) -> Iterator[Finding]:
    if facts["debug"]:
        yield Finding("debug-build", "The target is a debug build", "Use an image from `make image`.")
    if facts["slow_atomics"]:
        yield Finding(
            "no-lse", "The target was built without LSE atomics", "Use an image from `make image ARCH=arm64`."
        )
