"""Tables that fit a terminal. No word is ever split, so that an NQN or a UUID can be copied and searched for."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

NARROWEST_WRAP = 16
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Column(NamedTuple):
    header: str
    value: str | Callable[[Any], object]  # An attribute of the row, or a function of it
    spare: int = 0  # Where room is short, the highest goes first; 0 always stays


def printable(text: str) -> str:
    """Names come from other users, so they must not reach the terminal as control codes."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def text_width(text: str) -> int:
    """Of the longest line."""
    from wcwidth import wcswidth

    return max(map(len if text.isascii() else wcswidth, text.split("\n")))


def render(columns: Sequence[Column], rows: Iterable[Any], boxed: bool, room: int | None) -> str:
    """With `room`, the terminal's width: hides spare columns, wraps text, and then gives long names their own lines."""
    getters = [attrgetter(column.value) if isinstance(column.value, str) else column.value for column in columns]
    grid = [[column.header for column in columns], *([_cell(get(row)) for get in getters] for row in rows)]
    if not room:
        return _draw(grid, boxed)
    layout = _fit(columns, grid, room - 1, 3 if boxed else 2)
    wrapped = [[_wrap(row[i], width) for i, width in layout.widths.items()] for row in grid]
    text = _with_headings(wrapped, grid, layout.lifted) if layout.lifted else _draw(wrapped, boxed)
    if layout.hidden:
        text += "\n" + _wrap(f"{layout.hidden} more columns: widen the terminal, or pipe to `less -S`", room)
    return text


def _cell(value: object) -> str:
    return printable(("Yes" if value else "No") if isinstance(value, bool) else str(value)).strip()


def _draw(grid: list[list[str]], boxed: bool) -> str:
    # Here, since most commands print no table.
    import tabulate

    tabulate.MIN_PADDING = 0
    style = "fancy_grid" if boxed else "plain"
    return tabulate.tabulate(grid[1:], grid[0], style, disable_numparse=len(grid) > 1)


class _Layout(NamedTuple):
    widths: dict[int, int]  # By the index of each column that stays in the table
    lifted: list[int]
    hidden: int


def _fit(columns: Sequence[Column], grid: list[list[str]], room: int, gap: int) -> _Layout:
    natural = [max(map(text_width, cells)) for cells in zip(*grid, strict=True)]
    words = [max(map(text_width, " ".join(cells).split()), default=0) for cells in zip(*grid, strict=True)]
    least = [max(word, min(width, NARROWEST_WRAP)) for word, width in zip(words, natural, strict=True)]

    def excess(widths: Iterable[int]) -> int:
        return sum(width + gap for width in widths) - room

    essential, lifted = [i for i, column in enumerate(columns) if not column.spare], []
    while len(essential) > 1 and excess(least[i] for i in essential) > 0:
        lifted.append(max(essential, key=words.__getitem__))
        essential.remove(lifted[-1])
    widths = {i: width for i, width in enumerate(natural) if i not in lifted}
    for i in sorted((i for i in widths if columns[i].spare), key=lambda i: (-columns[i].spare, -i)):
        if excess(widths.values()) > 0:
            del widths[i]
    while excess(widths.values()) > 0 and (loose := [i for i in widths if widths[i] > least[i]]):
        widths[max(loose, key=widths.__getitem__)] -= 1
    return _Layout(widths, sorted(lifted), len(columns) - len(widths) - len(lifted))


def _wrap(text: str, width: int) -> str:
    if text_width(text) <= width:
        return text
    lines = []
    for line in text.split("\n"):
        # textwrap counts characters, and some take two cells.
        for count in range(width, 0, -1):
            parts = "\n".join(textwrap.wrap(line, count, break_long_words=False, break_on_hyphens=False))
            if text_width(parts) <= width:
                break
        lines.append(parts)
    return "\n".join(lines)


def _with_headings(wrapped: list[list[str]], grid: list[list[str]], lifted: list[int]) -> str:
    """Each lifted value goes on a line above its row, unless the row before has it too."""
    # A first cell, cut off below, indents the rows and keeps a row of empty cells from vanishing.
    lines = iter(_draw([["|", *row] for row in wrapped], boxed=False).split("\n"))
    shown: list[str] = []
    for number, row in enumerate(wrapped):
        changed = number == 1
        for i in lifted if number else ():
            if changed := changed or grid[number][i] != grid[number - 1][i]:
                shown += filter(None, grid[number][i].split("\n"))
        shown += (next(lines)[1:] for _ in range(max(cell.count("\n") for cell in row) + 1))
    return "\n".join(shown)
