"""Verified I/O in the background, for as long as something else goes on."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from .waiting import wait_for

EXTENTS, EXTENT_BLOCKS, BLOCK = 256, 8, 512


class Writer:
    """Reads each extent back before overwriting it, and all of them at the end. Any error fails the `with`."""

    def __init__(self, host, nsid):
        self.host, self.nsid = host, nsid
        self.written = {}
        self.writes, self.longest_stall_s = 0, 0.0
        self._stop = threading.Event()

    def _check(self, extent):
        assert self.host.read(self.nsid, extent * EXTENT_BLOCKS, EXTENT_BLOCKS) == self.written[extent], extent

    def _run(self):
        while not self._stop.wait(0.05):
            extent, began = random.randrange(EXTENTS), time.monotonic()
            if extent in self.written:
                self._check(extent)
            self.written[extent] = os.urandom(EXTENT_BLOCKS * BLOCK)
            self.host.write(self.nsid, extent * EXTENT_BLOCKS, self.written[extent])
            self.longest_stall_s = max(self.longest_stall_s, time.monotonic() - began)
            self.writes += 1

    def progress(self):
        """Waits for some more writes."""
        goal = self.writes + 20
        wait_for(lambda: self._result.result() if self._result.done() else self.writes >= goal, "I/O", 180)

    def __enter__(self):
        self._result = ThreadPoolExecutor(1).submit(self._run)
        try:
            self.progress()
        except BaseException:
            self._stop.set()
            raise
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self.progress()
        finally:
            self._stop.set()
        if not failure:
            self._result.result()
            for extent in self.written:
                self._check(extent)
