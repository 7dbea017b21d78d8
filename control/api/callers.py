"""Which addresses are trusted where no certificate says who calls. docs/security.md has the rules."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import math
import time
from collections.abc import Iterable

from control.model import names
from control.model.errors import GatewayError
from control.model.names import Address
from control.target import network

log = logging.getLogger(__name__)

_SCAN_SEC = 2
_COMPLAINT_SEC = 10


class Callers:
    """This machine, the allowed networks, and whatever `learn` is told. A check reads memory alone, on any thread."""

    def __init__(self, section: str, allowed_clients: str) -> None:
        self._section = section
        self._networks = names.parse_networks(allowed_clients)
        self._by_source: dict[str, frozenset[Address]] = {}
        self._known: frozenset[Address] = frozenset()
        self._complained = -math.inf
        self.refusals = 0
        self.learn("this machine", network.scan())

    def learn(self, source: str, addresses: Iterable[str]) -> None:
        """Replaces all that `source` gave before, so that an address which a machine has left is trusted no longer."""
        self._by_source[source] = frozenset(filter(None, map(_parse, addresses)))
        self._known = frozenset[Address]().union(*self._by_source.values())

    async def follow_this_machine(self) -> None:
        while True:
            await asyncio.sleep(_SCAN_SEC)
            with contextlib.suppress(OSError):  # Strangers' connections can take every descriptor.
                self.learn("this machine", network.scan())

    def trusts(self, text: str) -> bool:
        if (address := _parse(text)) is None:
            return False
        return address.is_loopback or address in self._known or any(address in each for each in self._networks)

    def refuse(self, text: str) -> GatewayError:
        """Counts a refused call, and returns its answer."""
        address = _parse(text) or text
        self.refusals += 1
        # Anybody can cause this line, so it must not be able to fill the log.
        if time.monotonic() - self._complained > _COMPLAINT_SEC:
            self._complained = time.monotonic()
            log.warning("Refused a call from %s, which is not in allowed_clients (%d so far)", address, self.refusals)
        advice = f"add it to [{self._section}] allowed_clients in the server's configuration, or use mTLS"
        return GatewayError(errno.EACCES, f"Calls from {address} are not allowed: {advice}")


def _parse(text: str) -> Address | None:
    """A socket that serves both families shows an IPv4 caller as ::ffff:a.b.c.d."""
    try:
        address = ipaddress.ip_address(text.strip("[]").partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
