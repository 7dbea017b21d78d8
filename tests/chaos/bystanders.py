"""Hosts whose pool and OSD no fault touches. They time each command, retries included."""

import time

from support.nvme import Multipath

from .checker import BLOCK, stamped
from .hosts import KEEP_ALIVE_S
from .workloads import Repeater

READ_BLOCKS = 32  # Takes one of the large buffers, which stuck writes compete for.


class Bystander(Repeater):
    pace_s = 0.1
    steps_to_settle = 2

    def __init__(self, name, export, home=None):
        """`home` is the gateway that its namespace is pinned to."""
        super().__init__(name)
        self.nsid, self.home = export.nsid, home
        addresses = [gateway.addr for gateway in export.gateways]
        options = {"host_nqn": f"nqn.2016-06.io.spdk:{name}", "keep_alive_s": KEEP_ALIVE_S}
        self.host = Multipath(addresses, export.nqn, **options)
        self._sent_at = None
        self.begin_round()

    def begin_round(self):
        self._longest_s = 0.0
        self._owners = {path.address for path in self.host.optimized(self.nsid)}
        self._completed = self.host.completed.copy()

    @property
    def served_by(self):
        return self._owners | {
            path.address
            for path in self.host.paths
            if self.host.completed[path.address] > self._completed[path.address]
        }

    @property
    def longest_wait_s(self):
        sent_at = self._sent_at
        return max(self._longest_s, time.monotonic() - sent_at if sent_at else 0)

    def is_in_place(self):
        serving = [path.address for path in self.host.optimized(self.nsid)]
        connected = all(path.states and path.controller.connected for path in self.host.paths)
        return connected and len(serving) == 1 and (not self.home or serving == [self.home.addr])

    def _timed(self, command, *arguments):
        self._sent_at = time.monotonic()
        result = command(self.nsid, *arguments)
        self._longest_s, self._sent_at = self.longest_wait_s, None
        return result

    def step(self):
        data = stamped(self.nsid, 0, self.steps + 1)
        self._timed(self.host.write, 0, data)
        assert self._timed(self.host.read, 0, READ_BLOCKS)[:BLOCK] == data, f"{self.name} lost its last write"

    def run(self):
        super().run()
        self.host.close()
