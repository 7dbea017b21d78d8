"""Live rates and commands in flight. Each gateway counts only the I/O that it serves, so the group's are summed."""

import itertools
import shutil
import time
from argparse import Namespace
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from control.cli.client import Client, Refused
from control.cli.health import age_warning
from control.cli.output import Output
from control.cli.table import Column, render
from control.cli.values import MIB
from control.cli.views import image_path

# Of the interval, so that a gateway that hangs delays no sample.
PEER_WAIT_SHARE = 0.6
LONGEST_PEER_WAIT_SEC = 3
KEYS = {"namespace": "bdev_name", "host": "host_nqn", "osd": "osd"}
CLEAR_SCREEN = "\x1b[H\x1b[J"


@dataclass
class Waiting:
    """Commands in flight. All but their number is of the oldest."""

    in_flight: int = 0
    oldest_ms: int = 0
    waits_for: str = ""
    osd: int | None = None
    host_nqn: str = ""
    bdev_name: str = ""

    @property
    def osd_name(self) -> str:
        return "unknown" if self.osd is None else f"osd.{self.osd}"

    @property
    def culprit(self) -> str:
        return self.osd_name if self.waits_for == "ceph" and self.osd is not None else self.waits_for


@dataclass
class Rates:
    subsystem_nqn: str
    nsid: int
    image: str
    read_iops: float = 0
    write_iops: float = 0
    read_bytes_per_second: float = 0
    write_bytes_per_second: float = 0
    read_latency_ms: float = 0
    write_latency_ms: float = 0
    waiting: Waiting = field(default_factory=Waiting)

    def add(self, kind: str, iops: float, bytes_per_second: float, latency_ms: float) -> None:
        """Latency is the mean over all I/O, whichever gateway served it."""
        fields = vars(self)
        fields[f"{kind}_iops"] += iops
        fields[f"{kind}_bytes_per_second"] += bytes_per_second
        fields[f"{kind}_latency_ms"] += (latency_ms - fields[f"{kind}_latency_ms"]) * iops / fields[f"{kind}_iops"]


COUNTERS = {
    "read": ("num_read_ops", "bytes_read", "read_latency_ticks"),
    "write": ("num_write_ops", "bytes_written", "write_latency_ticks"),
}
ORDERS = {
    "iops": lambda row: -(row.read_iops + row.write_iops),
    "throughput": lambda row: -(row.read_bytes_per_second + row.write_bytes_per_second),
    "latency": lambda row: -max(row.read_latency_ms, row.write_latency_ms),
    "age": lambda row: -row.waiting.oldest_ms,
}
NAMES = [Column("Subsystem", "subsystem_nqn"), Column("NSID", "nsid"), Column("Image", "image", 2)]
RATES = [
    Column("r/s", lambda row: f"{row.read_iops:.0f}"),
    Column("w/s", lambda row: f"{row.write_iops:.0f}"),
    Column("rMiB/s", lambda row: f"{row.read_bytes_per_second / MIB:.1f}"),
    Column("wMiB/s", lambda row: f"{row.write_bytes_per_second / MIB:.1f}"),
    Column("r ms", lambda row: f"{row.read_latency_ms:.2f}", 1),
    Column("w ms", lambda row: f"{row.write_latency_ms:.2f}", 1),
]
WAITS = [
    Column("Cmds", "waiting.in_flight"),
    Column("Oldest", lambda row: f"{row.waiting.oldest_ms / 1000:.1f} s" if row.waiting.in_flight else ""),
    Column("Waits for", "waiting.culprit"),
]
COLUMNS = {
    "namespace": [*NAMES, *RATES, *WAITS],
    "host": [Column("Host", "waiting.host_nqn"), *WAITS, *NAMES],
    "osd": [Column("OSD", "waiting.osd_name"), *WAITS, *NAMES],
}


def summed_rates(namespaces: Iterable[Any], samples: Iterable[tuple[Any, Any]]) -> list[Rates]:
    """`samples` holds each gateway's earlier and later counters."""
    rows = {
        ns.bdev_name: Rates(
            ns.ns_subsystem_nqn, ns.nsid, image_path(ns.rbd_pool_name, ns.rados_namespace_name, ns.rbd_image_name)
        )
        for ns in namespaces
    }
    for before, after in samples:
        if after.ticks <= before.ticks:
            continue
        seconds = (after.ticks - before.ticks) / after.tick_rate
        earlier = {bdev.bdev_name: bdev for bdev in before.namespaces}
        for bdev in after.namespaces:
            if bdev.bdev_name not in rows or bdev.bdev_name not in earlier:
                continue
            for kind, names in COUNTERS.items():
                ios, size, ticks = (getattr(bdev, name) - getattr(earlier[bdev.bdev_name], name) for name in names)
                # A counter that fell belongs to a target that has restarted.
                if ios > 0 and size >= 0 and ticks >= 0:
                    rows[bdev.bdev_name].add(kind, ios / seconds, size / seconds, 1000 * ticks / after.tick_rate / ios)
    return list(rows.values())


def summed_in_flight(loads: Iterable[Any], by: str) -> dict[object, Waiting]:
    """By bdev name, host NQN or OSD, the oldest first."""
    rows: dict[object, Waiting] = {}
    for each in sorted((each for load in loads for each in load.in_flight), key=lambda each: -each.age_ms):
        osd = each.osd if each.osd >= 0 else None
        oldest = Waiting(0, each.age_ms, each.waits_for, osd, each.host_nqn, each.bdev_name)
        rows.setdefault(getattr(each, KEYS[by]), oldest).in_flight += each.commands
    return rows


class Sampler:
    def __init__(self, client: Client, args: Namespace) -> None:
        self._client = client
        self._request = {"subsystem_nqn": args.subsystem, "by": args.by}
        self._peer_wait_sec = min(PEER_WAIT_SHARE * args.interval, LONGEST_PEER_WAIT_SEC)
        self._peers: dict[tuple[str, int], Client] = {}

    def sample(self) -> tuple[Any, dict[str, Any]]:
        """The called gateway's load, and each gateway's by its name, or None where it gave none."""
        own = self._client.require("get_load", **self._request)
        with ThreadPoolExecutor(len(own.gateways) or 1) as pool:
            loads = list(pool.map(lambda gateway: own if gateway.answering else self._ask(gateway), own.gateways))
        counted = (load if load and load.HasField("counters") else None for load in loads)
        return own, dict(zip((gateway.name for gateway in own.gateways), counted, strict=True))

    def _ask(self, gateway: Any) -> Any:
        if gateway.state in ("down", "upstream"):
            return None
        address = gateway.addr, gateway.port
        client = self._peers[address] = self._peers.get(address) or self._client.peer(*address)
        try:
            load = client.require("get_load", self._peer_wait_sec, **self._request)
        except Refused:
            return None
        # A loopback or wildcard address leads to another gateway, whose I/O would be counted twice.
        return load if load.gateway == gateway.name else None


def _show(out: Output, by: str, rows: list[Rates], rates: list[Rates], summary: dict[str, Any]) -> None:
    if not out.is_text:
        out.data(summary | {f"{by}s": [_fields(row, by) for row in rows]})
        return
    iops = -sum(ORDERS["iops"](row) for row in rates)
    mib = -sum(ORDERS["throughput"](row) for row in rates) / MIB
    heading = f"{time.strftime('%X')}  {iops:.0f} IOPS, {mib:.1f} MiB/s; gateways: {len(summary['gateways'])}"
    heading += f" (not counted: {', '.join(summary['not_counted'])})" if summary["not_counted"] else ""
    lines = [heading, *age_warning(summary["age_seconds"])]
    if out.stream.isatty():
        width, height = shutil.get_terminal_size()
        lines += render(COLUMNS[by], rows[:height], False, width).split("\n")[: max(height - 1 - len(lines), 2)]
        out.stream.write(CLEAR_SCREEN)
    else:
        lines.append(render(COLUMNS[by], rows, False, None))
    out.line("\n".join(lines))


def _fields(row: Rates, by: str) -> dict[str, Any]:
    """Rates are counted for namespaces alone."""
    names = {"subsystem_nqn": row.subsystem_nqn, "nsid": row.nsid, "image": row.image}
    fields = (vars(row) if by == "namespace" else names) | vars(row.waiting)
    return {name: value for name, value in fields.items() if name != "waiting"}


def _rows(rates: dict[str, Rates], loads: Iterable[Any], args: Namespace) -> list[Rates]:
    waiting = summed_in_flight(loads, args.by)
    if args.by == "namespace":
        rows = (replace(row, waiting=waiting.get(name, row.waiting)) for name, row in rates.items())
        # An idle namespace comes after one that is stuck.
        return sorted(rows, key=lambda row: (ORDERS[args.sort](row), ORDERS["age"](row)))
    return [replace(rates.get(each.bdev_name, Rates("", 0, "")), waiting=each) for each in waiting.values()]


def run(client: Client, out: Output, args: Namespace) -> int:
    sampler, sampled = Sampler(client, args), time.monotonic()
    _, after = sampler.sample()
    for _ in range(args.count or 1) if args.count or not out.stream.isatty() else itertools.count():
        time.sleep(max(sampled + args.interval - time.monotonic(), 0))
        before, sampled = after, time.monotonic()
        own, after = sampler.sample()
        counted = [name for name in after if after[name] and before.get(name)]
        rates = summed_rates(own.namespaces, ((before[name].counters, after[name].counters) for name in counted))
        rows = _rows(
            {ns.bdev_name: row for ns, row in zip(own.namespaces, rates, strict=True)},
            filter(None, after.values()),
            args,
        )
        missing = [name for name in after if name not in counted]
        _show(out, args.by, rows, rates, {"gateways": counted, "not_counted": missing, "age_seconds": own.age_seconds})
    return 0
