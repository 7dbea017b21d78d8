"""Live rates by namespace. Each gateway counts only the I/O that it served, so the group's counters are summed."""

import itertools
import shutil
import time
from argparse import Namespace
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from control.cli.client import Client, Refused
from control.cli.output import Output
from control.cli.table import Column, render
from control.cli.values import MIB
from control.cli.views import image_path

TIMEOUT_SEC = 2
CLEAR_SCREEN = "\x1b[H\x1b[J"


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
}
COLUMNS = [
    Column("Subsystem", "subsystem_nqn"),
    Column("NSID", "nsid"),
    Column("Image", "image"),
    Column("r/s", lambda row: f"{row.read_iops:.0f}"),
    Column("w/s", lambda row: f"{row.write_iops:.0f}"),
    Column("rMiB/s", lambda row: f"{row.read_bytes_per_second / MIB:.1f}"),
    Column("wMiB/s", lambda row: f"{row.write_bytes_per_second / MIB:.1f}"),
    Column("r ms", lambda row: f"{row.read_latency_ms:.2f}"),
    Column("w ms", lambda row: f"{row.write_latency_ms:.2f}"),
]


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


class Sampler:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._peers: dict[tuple[str, int], Client] = {}

    def sample(self) -> dict[str, Any]:
        """Each gateway's counters by its name, or None where it gave none."""
        gateways = self._client.require("get_status").gateways
        with ThreadPoolExecutor() as pool:
            return dict(zip((gateway.name for gateway in gateways), pool.map(self._counters, gateways), strict=True))

    def _counters(self, gateway: Any) -> Any:
        if gateway.state == "down":
            return None
        client, address = self._client, (gateway.addr, gateway.port)
        try:
            if not gateway.answering:
                client = self._peers[address] = self._peers.get(address) or client.peer(*address)
                # A loopback or wildcard address leads to another gateway, whose I/O would be counted twice.
                if client.require("get_gateway_info", TIMEOUT_SEC).name != gateway.name:
                    return None
            return client.require("list_namespaces_io_stats", TIMEOUT_SEC)
        except Refused:
            return None


def _show(out: Output, rows: list[Rates], counted: list[str], missing: list[str]) -> None:
    if not out.is_text:
        out.data({"gateways": counted, "not_counted": missing, "namespaces": [asdict(row) for row in rows]})
        return
    iops = -sum(ORDERS["iops"](row) for row in rows)
    mib = -sum(ORDERS["throughput"](row) for row in rows) / MIB
    heading = f"{time.strftime('%X')}  {iops:.0f} IOPS, {mib:.1f} MiB/s; gateways: {len(counted)}"
    heading += f" (not counted: {', '.join(missing)})" if missing else ""
    if out.stream.isatty():
        width, height = shutil.get_terminal_size()
        lines = render(COLUMNS, rows[:height], False, width).split("\n")[: max(height - 2, 2)]
        out.stream.write(CLEAR_SCREEN)
        out.line("\n".join([heading, *lines]))
    else:
        out.line(f"{heading}\n{render(COLUMNS, rows, False, None)}")


def run(client: Client, out: Output, args: Namespace) -> int:
    sampler = Sampler(client)
    after = sampler.sample()
    for _ in range(args.count or 1) if args.count or not out.stream.isatty() else itertools.count():
        time.sleep(args.interval)
        before, after = after, sampler.sample()
        counted = [name for name in after if after[name] and before.get(name)]
        namespaces = client.require("list_namespaces", subsystem=args.subsystem).namespaces
        rows = summed_rates(namespaces, ((before[name], after[name]) for name in counted))
        _show(out, sorted(rows, key=ORDERS[args.sort]), counted, [name for name in after if name not in counted])
    return 0
