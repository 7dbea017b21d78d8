"""Tables that fit a terminal."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import Any, NamedTuple

NARROWEST_WRAP = 8
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Column(NamedTuple):
    header: str
    value: str | Callable[[Any], object]  # An attribute of the row, or a function of it
    spare: int = 0  # Where room is short, the highest goes first; 0 always stays


def printable(text: str) -> str:
    """Names come from other users, so they must not reach the terminal as control codes."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def text_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def render(columns: Sequence[Column], rows: Iterable[Any], boxed: bool, room: int | None) -> str:
    """With `room`, the terminal's width, hides spare columns and then wraps the widest until the table fits."""
    getters = [attrgetter(column.value) if isinstance(column.value, str) else column.value for column in columns]
    grid = [[column.header.split("\n") for column in columns]]
    grid += [[_cell(get(row)) for get in getters] for row in rows]
    widths = {i: max(text_width(line) for row in grid for line in row[i]) for i in range(len(columns))}
    hidden = _fit(columns, widths, room - 1, 3 if boxed else 2) if room else []

    left, between, right = ("│ ", " │ ", " │") if boxed else ("", "  ", "")
    blocks = []
    for row in grid:
        cells = [[part for line in row[i] for part in _wrap(line, width)] for i, width in widths.items()]
        lines = (
            between.join(
                text + " " * (width - text_width(text)) for text, width in zip(texts, widths.values(), strict=True)
            )
            for texts in zip_longest(*cells, fillvalue="")
        )
        blocks.append("\n".join((left + line + right).rstrip() for line in lines))
    if boxed:
        top, below_head, divider, bottom = (
            start + joint.join(fill * (width + 2) for width in widths.values()) + end
            for start, fill, joint, end in ("╒═╤╕", "╞═╪╡", "├─┼┤", "╘═╧╛")
        )
        blocks = [top, blocks[0], below_head, f"\n{divider}\n".join(blocks[1:]), bottom]
    if hidden and room:
        blocks += _wrap(f"{len(hidden)} more columns: widen the terminal, or pipe to `less -S`", room)
    return "\n".join(blocks)


def _cell(value: object) -> list[str]:
    text = ("Yes" if value else "No") if isinstance(value, bool) else str(value)
    return printable(text).split("\n")


def _fit(columns: Sequence[Column], widths: dict[int, int], room: int, gap: int) -> list[int]:
    def excess() -> int:
        return sum(widths.values()) + gap * len(widths) - room

    hidden = []
    for i in sorted((i for i in widths if columns[i].spare), key=lambda i: (-columns[i].spare, -i)):
        if excess() > 0:
            hidden.append(i)
            del widths[i]
    while excess() > 0 and max(widths.values()) > NARROWEST_WRAP:
        widths[max(widths, key=widths.__getitem__)] -= 1
    return hidden


def _wrap(line: str, width: int) -> list[str]:
    parts = []
    while text_width(line) > width:
        cut = width
        while cut > 1 and text_width(line[:cut]) > width:
            cut -= 1
        cut = line.rfind(" ", 1, cut) + 1 or cut
        parts.append(line[:cut].rstrip())
        line = line[cut:]
    return [*parts, line]
