"""Waiting for a condition."""

import inspect
import time


def wait_for(condition, what="", timeout_s=60, ignore=(), interval_s=0.05):
    """Returns the first true result of `condition()`. Exceptions in `ignore` count as false."""
    deadline = time.monotonic() + timeout_s
    while True:
        failure = None
        try:
            if result := condition():
                return result
        except ignore as error:
            failure = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what or inspect.getsource(condition).strip()}") from failure
        time.sleep(interval_s)


def holds(condition, seconds):
    deadline = time.monotonic() + seconds
    wait_for(lambda: not condition() or time.monotonic() > deadline, interval_s=0.2)
    return time.monotonic() > deadline
