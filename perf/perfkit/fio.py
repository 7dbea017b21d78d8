"""Reading fio's results."""

import json


def total_iops(output: str) -> float:
    """From the output of one job, or one group, with --output-format=json. Warnings may come before the JSON."""
    (job,) = json.loads(output[output.index("{") :])["jobs"]
    return float(job["read"]["iops"] + job["write"]["iops"])
