"""Snapshots during a run, as a backup schedule would take them."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from support.lab import Lab

_serial = itertools.count()


def _snapshot(lab: Lab, images: list[str], number: int) -> None:
    # From both ends in turn, so that a short run has thin volumes and clones alike.
    index = number // 2 % len(images)
    with lab.image(images[~index if number % 2 else index]) as image:
        image.create_snap(f"backup{number}")


@contextlib.contextmanager
def each_second(lab: Lab, images: list[str]) -> Iterator[None]:
    """In the middle of each second, however long the last one takes. A failed snapshot fails the benchmark."""
    ended = threading.Event()

    def schedule() -> None:
        due = itertools.count(time.monotonic() + 0.5)
        taken = []
        while not ended.wait(next(due) - time.monotonic()):
            taken.append(pool.submit(_snapshot, lab, images, next(_serial)))
        for snapshot in taken:
            snapshot.result()

    with ThreadPoolExecutor(16) as pool:
        scheduler = pool.submit(schedule)
        try:
            yield
        finally:
            ended.set()
        scheduler.result()
