"""Figures and Markdown tables, as the docs show them."""

from collections.abc import Sequence
from statistics import median


def with_spread(values: Sequence[float], decimals: int) -> str:
    """The median, and half of the range as a share of it."""
    return f"{median(values):,.{decimals}f} ±{50 * (max(values) - min(values)) / (median(values) or 1):.0f}%"


def _line(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A whole table. The first row is its heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(_line(list(map(str.ljust, row, widths))) for row in (rows[0], rule, *rows[1:]))


def print_heading(*cells: str) -> None:
    """Begins a table whose rows are printed as they are measured."""
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_row(*cells: object) -> None:
    print(_line(cells), flush=True)
