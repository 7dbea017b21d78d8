"""The bystander's figures beside each neighbour, against its figures alone."""

import json
import math
from dataclasses import dataclass
from statistics import median

from ..processes import Load
from ..tables import aligned, with_spread

ALONE = "alone"
LEAST_IOPS_SHARE = 0.9
MOST_P99_FACTOR = 2

Results = dict[str, dict[str, dict[str, list[Load]]]]  # By workload, side and neighbour.


@dataclass(frozen=True)
class Figures:
    iops: float
    p99_us: float
    iops_share: float
    p99_factor: float
    starved_runs: int

    @classmethod
    def of(cls, runs: list[Load], alone: list[Load]) -> "Figures":
        iops, p99_us = median(run.iops for run in runs), median(run.p99_us for run in runs)
        share, factor = iops / median(run.iops for run in alone), p99_us / median(run.p99_us for run in alone)
        return cls(iops, p99_us, share, factor, sum(not run.iops for run in runs))

    @property
    def meets_bar(self) -> bool:
        return self.iops_share >= LEAST_IOPS_SHARE and self.p99_factor <= MOST_P99_FACTOR and not self.starved_runs


def _as_json(figures: Figures) -> dict[str, object]:
    numbers = {name: round(value, 3) if math.isfinite(value) else None for name, value in vars(figures).items()}
    return numbers | {"meets_bar": figures.meets_bar}


def summary(results: Results) -> str:
    workloads = {
        workload: {
            side: {neighbour: _as_json(Figures.of(runs, cases[ALONE])) for neighbour, runs in cases.items()}
            for side, cases in sides.items()
        }
        for workload, sides in results.items()
    }
    return json.dumps({"workloads": workloads}, indent=2)


def _cells(runs: list[Load], alone: list[Load]) -> list[str]:
    figures = Figures.of(runs, alone)
    iops = with_spread([run.iops for run in runs], 0) if figures.iops else "0"
    if figures.starved_runs:
        iops += f", starved in {figures.starved_runs} of {len(runs)}"
    if runs is alone:
        return [iops, f"{figures.p99_us / 1000:,.1f}", "", "", ""]
    p99, factor = "", ""
    if math.isfinite(figures.p99_us):
        p99, factor = f"{figures.p99_us / 1000:,.1f}", f"{figures.p99_factor:.2f}x"
    return [iops, p99, f"{figures.iops_share:.0%}", factor, "Met" if figures.meets_bar else "Missed"]


def table(results: Results) -> str:
    rows = [["Bystander", "Side", "Neighbour", "IOPS", "p99, ms", "IOPS kept", "p99 to alone", "Bar"]]
    for workload, sides in results.items():
        for side, cases in sides.items():
            rows += [[workload, side, neighbour, *_cells(runs, cases[ALONE])] for neighbour, runs in cases.items()]
    return aligned(rows)
