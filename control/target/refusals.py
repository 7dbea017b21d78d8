"""The hosts that this gateway has refused lately. The target keeps the list, and bounds it."""

import time
from typing import Any
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from control.model import names
from control.model.records import Host
from control.model.roster import Hosts, Problem
from control.model.state import State
from control.target.rpc import Rpc

# Linux tries again every 10 s, so a host that has been silent for this long has given up.
_GIVEN_UP_SEC = 30
# A starting gateway gives these to hosts that it admits a moment later.
_PASSING_REASONS = {"unknown_subsystem", "not_listed", "no_listener"}
_MOST_PROBLEMS = 10

_EXPLANATIONS = {
    "unknown_subsystem": "there is no such subsystem",
    "not_listed": "it is not on the subsystem's host list",
    "no_listener": "the subsystem has no listener at that address",
    "no_room": "the gateway has no memory or descriptor for another controller",
    "no_key": "it must authenticate, and offered no DH-HMAC-CHAP key",
    "wrong_key": "its DH-HMAC-CHAP key is wrong",
    "controller_key": "it expects a controller key that the gateway does not have",
    "no_tls": "the listener needs TLS 1.3 with a PSK, which it did not use",
    "unexpected_tls": "it used TLS on a listener that has none",
    "unknown_psk": "the subsystem has no PSK for it, or its PSK identity is not of version 0",
    "wrong_psk": "its PSK is wrong",
}


class Refusal(Struct, frozen=True):
    """All attempts of one kind. The NQNs are the host's own claims, and are empty if it did not get to send them."""

    reason: str
    subsystem_nqn: str
    host_nqn: str
    host_address: str
    listener: str
    count: int
    # Unix times.
    first: float
    last: float
    # A host with this NQN has been seen in the subsystem since the last attempt.
    admitted: bool = False

    @property
    def key(self) -> tuple[str, ...]:
        return self.reason, self.subsystem_nqn, self.host_nqn, self.host_address, self.listener

    @property
    def is_recent(self) -> bool:
        return time.time() - self.last < _GIVEN_UP_SEC

    @property
    def is_current(self) -> bool:
        """Whether the host is probably still locked out."""
        return self.is_recent and not self.admitted

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS.get(self.reason, self.reason)

    def __str__(self) -> str:
        who = f"Host {self.host_nqn}" if self.host_nqn else "A host"
        what = f"{self.subsystem_nqn} on {self.listener}" if self.subsystem_nqn else self.listener
        return f"{who} at {self.host_address} was refused at {what}: {self.explanation}"


def _parse(entry: dict[str, Any], now: float) -> Refusal:
    return Refusal(
        entry["reason"],
        unquote(entry["subsystem_nqn"]),
        unquote(entry["host_nqn"]),
        entry["host_address"],
        names.endpoint(entry["address"], entry["port"]),
        entry["count"],
        now - entry["first_ms_ago"] / 1000,
        now - entry["last_ms_ago"] / 1000,
    )


class Refusals:
    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc
        # Since the target started, with those that have left the list.
        self.total = 0
        # The latest first.
        self.listed: list[Refusal] = []

    async def collect(self, connected: Hosts) -> None:
        reply = await self._rpc.call("gateway_get_refused_hosts", known_total=self.total)
        if "hosts" in reply:
            known = {(each.key, each.count): each for each in self.listed}
            found = (_parse(entry, time.time()) for entry in reply["hosts"])
            self.listed = sorted((known.get((new.key, new.count), new) for new in found), key=lambda each: -each.last)
            self.total = reply["total"]
        self.listed = [
            replace(each, admitted=True) if each.host_nqn in connected.get(each.subsystem_nqn, ()) else each
            for each in self.listed
        ]

    def problems(self, state: State) -> list[Problem]:
        """Only for hosts that are meant to get in, or any stranger could spoil the health."""
        found: dict[str, Problem] = {}
        for each in sorted(self.listed, key=lambda each: (each.first, each.key)):
            scope = state.scope(each.subsystem_nqn)
            wanted = scope.allows_host(each.host_nqn) if each.reason == "no_room" else scope.get(Host, each.host_nqn)
            if wanted and each.is_current and each.reason not in _PASSING_REASONS:
                name = f"{each.subsystem_nqn}/{each.host_nqn}"
                found[name] = Problem("refused", name, str(each), int(each.first))
        return list(found.values())[:_MOST_PROBLEMS]
