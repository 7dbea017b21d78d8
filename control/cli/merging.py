"""Makes one reply for the group out of each gateway's."""

import errno
from collections.abc import Callable
from typing import Any

from control.cli.client import Client
from control.cli.group import ask_all
from control.model.latencies import sum_buckets

Merge = Callable[[Any, dict[str, Any]], None]


def whole_group(merge: Merge) -> Callable[[Client, str, dict[str, Any]], Any]:
    """`merge` fills a reply from the successful ones, by gateway name."""

    def call(client: Client, rpc: str, fields: dict[str, Any]) -> Any:
        replies, silent = ask_all(client, rpc, fields)
        good = {name: reply for name, reply in replies.items() if not reply.status}
        if not good:
            merged = next(iter(replies.values()))
        else:
            merged = type(first := next(iter(good.values())))()
            merged.CopyFrom(first)
            merge(merged, good)
        gaps = [f"Not included: {name}, which does not answer" for name in silent]
        # ENODEV is a gateway that the host does not use.
        gaps += [
            f"Not included: {name}: {reply.error_message}"
            for name, reply in replies.items()
            if good and reply.status not in (0, errno.ENODEV)
        ]
        merged.error_message = "\n".join(filter(None, (merged.error_message, *gaps)))
        return merged

    return call


def connections(merged: Any, replies: dict[str, Any]) -> None:
    """A host that is connected nowhere has one row, and one for each gateway on which it timed out."""
    rows, idle = [], {}
    for name, reply in replies.items():
        for row in reply.connections:
            if row.connected or row.disconnected_due_to_keepalive_timeout:
                row.gateway = name
                rows.append(row)
            else:
                idle[row.subsystem, row.nqn] = row
    shown = {(row.subsystem, row.nqn) for row in rows}
    del merged.connections[:]
    merged.connections.extend(rows + [row for key, row in idle.items() if key not in shown])


def refused_hosts(merged: Any, replies: dict[str, Any]) -> None:
    rows = [row for reply in replies.values() for row in reply.hosts]
    del merged.hosts[:]
    merged.hosts.extend(sorted(rows, key=lambda row: -row.last_time))


def connection_statistics(merged: Any, replies: dict[str, Any]) -> None:
    del merged.buckets[:]
    merged.buckets.extend(sum_buckets(bucket for reply in replies.values() for bucket in reply.buckets))
    if merged.HasField("total_num_ios"):
        merged.total_num_ios = sum(reply.total_num_ios for reply in replies.values())


def namespace_statistics(merged: Any, replies: dict[str, Any]) -> None:
    totals: dict[str, Any] = {}
    for reply in replies.values():
        for part in reply.namespaces:
            total = totals.setdefault(part.bdev_name, type(part)(bdev_name=part.bdev_name))
            _add_counters(total, part, merged.tick_rate, reply.tick_rate)
    del merged.namespaces[:]
    merged.namespaces.extend(totals.values())


def _add_counters(total: Any, part: Any, tick_rate: int, its_tick_rate: int) -> None:
    """Only counters that are not zero are listed, so a gateway that served nothing has no say in a minimum."""
    for field, value in part.ListFields():
        if not isinstance(value, int):
            continue
        if field.name.endswith("_ticks"):
            value = value * tick_rate // its_tick_rate
        before = getattr(total, field.name)
        combine: Callable[[Any], int] = {"min": min, "max": max}.get(field.name[:3], sum)
        setattr(total, field.name, combine((before, value)) if before else value)
    for error in part.io_error:
        known = next((each for each in total.io_error if each.name == error.name), None)
        (known or total.io_error.add(name=error.name)).value += error.value
