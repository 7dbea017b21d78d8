"""Sums connections' statistics, as the API's `bucket_info` messages hold them."""

from collections.abc import Iterable
from typing import Any


def sum_buckets(parts: Iterable[Any]) -> list[Any]:
    """One for each I/O size, the smallest first."""
    buckets: dict[int, Any] = {}
    for bucket in parts:
        total = buckets.setdefault(bucket.size, type(bucket)(size=bucket.size))
        _add_latencies(total.read, bucket.read)
        _add_latencies(total.write, bucket.write)
    return [buckets[size] for size in sorted(buckets)]


def _add_latencies(total: Any, part: Any) -> None:
    if not part.io_count:
        return
    for stage in ("total", "bdev", "net", "qos"):
        ours, theirs = getattr(total, stage), getattr(part, stage)
        ours.min = min(ours.min, theirs.min) if total.io_count else theirs.min
        ours.max = max(ours.max, theirs.max)
        ours.mean = (ours.mean * total.io_count + theirs.mean * part.io_count) // (total.io_count + part.io_count)
    total.io_count += part.io_count
