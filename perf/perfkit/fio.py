"""Reading fio's results."""

import json
from typing import Any


def _job(output: str) -> Any:
    """From the output of one job, or one group, with --output-format=json. Warnings may come before the JSON."""
    (job,) = json.loads(output[output.index("{") :])["jobs"]
    return job


def total_iops(output: str) -> float:
    job = _job(output)
    return float(job["read"]["iops"] + job["write"]["iops"])


def p99_us(output: str) -> float:
    """Of the reads or of the writes, whichever is higher."""
    job = _job(output)
    return (
        max(float(job[kind]["clat_ns"].get("percentile", {}).get("99.000000", 0)) for kind in ("read", "write")) / 1e3
    )
