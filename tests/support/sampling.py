"""Measuring something again and again while a test goes on."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def sampling(measure, interval_s=0.02):
    """Yields the list of what `measure` has returned so far."""
    samples, stop = [], threading.Event()

    def run():
        while not stop.wait(interval_s):
            samples.append(measure())

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(run)
        try:
            yield samples
        finally:
            stop.set()
    sampler.result()


def timing(action, interval_s=0.02):
    """The samples are the seconds that `action` takes."""

    def measure():
        began = time.monotonic()
        action()
        return time.monotonic() - began

    return sampling(measure, interval_s)
