"""No gateway may say that all is well while the checker's I/O is stuck."""

import contextlib
import time

import grpc

from .workloads import Repeater

STUCK_S = 10
# When a fault ends, the gateways may know before a host has tried again.
RETRY_S = 1


class FalseHealth(AssertionError):
    """`nvmeof-cli health` would have exited with 0."""


class HealthCheck(Repeater):
    """Asks nothing until a command has been stuck for long, so that it does not change what the gateways know."""

    pace_s = 0.25
    steps_to_settle = 0

    def __init__(self, gateways, hosts, totals):
        super().__init__("the check of health")
        self._gateways, self._hosts, self._totals = gateways, hosts, totals

    def step(self):
        overdue = time.monotonic() - STUCK_S
        stuck = {(host, each) for host in self._hosts for each in host.pending.copy() if each.began < overdue}
        if not stuck:
            return
        self._totals.add("checks of health while I/O was stuck")
        content = [gateway for gateway in self._gateways if self._says_ok(gateway)]
        if not content or self.ending.wait(RETRY_S):
            return
        for host, command in stuck:
            if command in host.pending:
                waited_s = time.monotonic() - command.began
                raise FalseHealth(
                    f"{content} found all well, yet namespace {command.nsid} is stuck for {waited_s:.0f} s"
                )

    @staticmethod
    def _says_ok(gateway):
        with contextlib.suppress(grpc.RpcError):
            return gateway.raw.get_status(timeout=2).health == "ok"
        return False
