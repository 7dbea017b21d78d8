"""A progress bar, for a terminal only."""

import contextlib
import sys
from collections.abc import Callable, Iterator

BAR_WIDTH = 30


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Gives a function of the part that is done, from 0 to 1, and a label."""

    def write(text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    try:
        yield lambda part, label: write(f"[{'#' * int(BAR_WIDTH * part):.<{BAR_WIDTH}}] {label}")
    finally:
        write("")
