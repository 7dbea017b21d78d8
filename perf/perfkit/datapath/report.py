"""Medians, spreads and ratios, as a table, a file and a chart."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import median

from ..tables import aligned, with_spread
from .measure import Sample

Results = dict[str, dict[str, list[Sample]]]  # By workload, then by side.
COLORS = {
    "ours": "#1b7f5c",
    "ours-librbd": "#8fc9b3",
    "ours-unpaced": "#b5c98f",
    "release": "#7a5fa8",
    "stock": "#9a9a9a",
    "tuned": "#3f6fb5",
    "fio-rbd": "#d9a441",
}
DECIMALS = {"iops": 0, "cpu_us": 1, "p99_us": 0}
TOLERANCE = 0.05


def _values(samples: list[Sample], figure: str) -> list[float]:
    return [getattr(sample, figure) for sample in samples]


def _median(samples: list[Sample], figure: str) -> float:
    return median(_values(samples, figure))


def summary(results: Results) -> str:
    figures = {
        workload: {
            side: {figure: round(_median(samples, figure), 2) for figure in DECIMALS} for side, samples in sides.items()
        }
        for workload, sides in results.items()
    }
    return json.dumps({"workloads": figures}, indent=2)


def _rows(results: Results) -> Iterator[list[str]]:
    own = ["IOPS", "CPU µs per I/O", "p99 µs", "Cores", "Threads"]
    yield ["Workload", "Side", *own, "Ours: IOPS", "Ours: I/O per CPU", "Ours: p99"]
    for workload, sides in results.items():
        ours = sides.get("ours")
        for side, samples in sides.items():
            busy = bool(samples[0].iops)
            figures, ratios = [""] * 3, [""] * 3
            if busy:
                figures = [with_spread(_values(samples, figure), decimals) for figure, decimals in DECIMALS.items()]
            if ours and busy and side != "ours":
                ratios[0] = f"{_median(ours, 'iops') / _median(samples, 'iops'):.2f}x"
                ratios[1] = f"{_median(samples, 'cpu_us') / _median(ours, 'cpu_us'):.2f}x"
                ratios[2] = f"{_median(ours, 'p99_us') / _median(samples, 'p99_us'):.2f}x"
            # Threads are the first round's, before the images of later workloads were opened.
            yield [workload, side, *figures, f"{_median(samples, 'cores'):.3f}", str(samples[0].threads), *ratios]


def table(results: Results) -> str:
    return aligned(list(_rows(results)))


def against_release(results: Results, release: str) -> str:
    """Each round's figure is divided by the release's in the same round, which cancels the machine's slow drifts."""
    rows = [["Workload", f"IOPS, ours / {release}", f"CPU per I/O, ours / {release}", f"Over {TOLERANCE:.0%} worse"]]
    for workload, sides in results.items():
        pairs = list(zip(sides["ours"], sides["release"], strict=True))
        if not pairs[0][0].iops:
            continue
        iops = [ours.iops / theirs.iops for ours, theirs in pairs]
        cpu = [ours.cpu_us / theirs.cpu_us for ours, theirs in pairs]
        worse = {"IOPS": median(iops) < 1 - TOLERANCE, "CPU": median(cpu) > 1 + TOLERANCE}
        rows.append(
            [workload, with_spread(iops, 3), with_spread(cpu, 3), ", ".join(name for name in worse if worse[name])]
        )
    return aligned(rows)


def _draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure  # Takes a second to import.

    figure = Figure(figsize=(11, 0.9 + 0.85 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), 2, squeeze=False)
    for row, (workload, sides) in zip(panels, results.items(), strict=True):
        for panel, name, style in zip(row, ("cpu_us", "iops"), ("{:,.1f}", "{:,.0f}"), strict=True):
            values = [_values(samples, name) for samples in sides.values()]
            spread = [[median(each) - min(each) for each in values], [max(each) - median(each) for each in values]]
            colors = [COLORS.get(side, COLORS["tuned"]) for side in sides]
            bars = panel.barh(list(sides), list(map(median, values)), xerr=spread, color=colors, ecolor="#444")
            panel.bar_label(bars, fmt=style, padding=4, fontsize=8)
            panel.set(xticks=[], xmargin=0.15, frame_on=False)
            panel.tick_params(length=0, labelsize=8)
            panel.invert_yaxis()
        row[0].set_ylabel(workload, rotation=0, ha="right", va="center", labelpad=12)
    panels[0][0].set_title("Gateway CPU per I/O in µs (less is better)", loc="left")
    panels[0][1].set_title("IOPS (more is better)", loc="left")
    figure.savefig(path, dpi=100)


def save(results: Results, settings: dict[str, object], stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_text(json.dumps({"settings": settings, "samples": results}, default=asdict))
    stem.with_suffix(".md").write_text(table(results) + "\n")
    busy = {workload: sides for workload, sides in results.items() if next(iter(sides.values()))[0].iops}
    if busy:
        _draw(busy, stem.with_suffix(".png"))
