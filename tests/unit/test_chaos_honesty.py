"""The chaos run's check of `health` finds a gateway that hides stuck I/O, and no other."""

import time
from types import SimpleNamespace

import pytest
from chaos import honesty
from chaos.hosts import Totals
from support.nvme.multipath import Multipath, Pending


def check(monkeypatch, health, waited_s, ends=False):
    monkeypatch.setattr(honesty, "RETRY_S", 0)
    host = Multipath([], "nqn")
    host.pending.add(Pending(1, time.monotonic() - waited_s))

    def get_status(timeout):
        if ends:
            host.pending.clear()
        return SimpleNamespace(health=health)

    honesty.HealthCheck([SimpleNamespace(raw=SimpleNamespace(get_status=get_status))], [host], Totals()).step()


def test_ok_while_a_command_is_stuck_fails_the_run(monkeypatch):
    with pytest.raises(honesty.FalseHealth):
        check(monkeypatch, "ok", 11)
    check(monkeypatch, "warning", 11)
    check(monkeypatch, "ok", 5)
    check(monkeypatch, "ok", 11, ends=True)
