"""The roster object: one document, changed by compare-and-write, beside the counters that targets beat."""

import asyncio
import contextlib
import errno
import time
from collections.abc import Callable

import msgspec

from control.model.errors import GatewayError, require
from control.model.roster import ROSTER_FORMAT, Observation, Roster
from control.store.bulletin import Bulletin, Hint
from control.store.ceph import Cluster, Threads
from control.store.roster_codec import RosterCodec

GUARD_VALUE = "alive"

_DOCUMENT_KEY = "roster"
# Keys with this prefix are small, and are all that a routine look reads.
_POLLED = "live."
_GENERATION_KEY = _POLLED + "generation"


def beat_key(incarnation: str) -> str:
    return f"{_POLLED}beat.{incarnation}"


def guard_key(incarnation: str) -> str:
    """A target renews its lease only while this key exists."""
    return f"guard.{incarnation}"


class _Header(msgspec.Struct):
    format: int


class RosterStore:
    def __init__(self, cluster: Cluster, bulletin: Bulletin) -> None:
        self.object = cluster.group_object("gateways")
        self._bulletin = bulletin
        self._threads = Threads("roster", 4)
        self._codec = RosterCodec()
        self.latest = Roster()
        # Called with the old and the new roster, for each that this gateway stores.
        self.on_swap: Callable[[Roster, Roster], object] = lambda _old, _new: None
        # When it was last read, by `time.monotonic`.
        self.answered = time.monotonic()

    async def look(self) -> Observation:
        known = self.latest
        observation = await self._threads(self._read, known)
        self.answered = time.monotonic()
        # Keep what was read unless a newer roster arrived meanwhile. A lower generation means a replaced object.
        if self.latest is known:
            self.latest = observation.roster
        self._remember(observation.roster)
        return observation

    def _read(self, roster: Roster) -> Observation:
        while True:
            polled = self.object.page(_POLLED)
            if int(polled.pop(_GENERATION_KEY, b"0")) == roster.generation:
                return Observation(roster, {key.removeprefix(beat_key("")): value for key, value in polled.items()})
            roster = self._decode(self.object.get(_DOCUMENT_KEY).get(_DOCUMENT_KEY))

    def _decode(self, document: bytes | None) -> Roster:
        if document is None:
            return Roster()
        try:
            roster = self._codec.decode(document)
        except msgspec.DecodeError as error:
            with contextlib.suppress(msgspec.DecodeError):
                self._check_format(msgspec.json.decode(document, type=_Header).format)
            raise GatewayError(errno.EUCLEAN, f"{self.object.name} is corrupt: {error}") from None
        self._check_format(roster.format)
        return roster

    def _check_format(self, found: int) -> None:
        require(found == ROSTER_FORMAT, f"{self.object.name} has format {found}: upgrade this gateway", errno.EPROTO)

    async def swap(self, old: Roster, new: Roster) -> bool:
        """Stores `new` if `old` is still the stored one, and with it revokes the leases of ended incarnations."""
        new = msgspec.structs.replace(new, generation=old.generation + 1)
        before, after = ({member.incarnation for member in roster.live()} for roster in (old, new))
        put = {_DOCUMENT_KEY: self._codec.encode(new), _GENERATION_KEY: b"%d" % new.generation}
        put |= {guard_key(incarnation): GUARD_VALUE.encode() for incarnation in after - before}
        drop = [guard_key(incarnation) for incarnation in before - after]
        drop += [beat_key(fence.incarnation) for fence in new.fences if fence.done and fence not in old.fences]
        if not old.generation:
            await self._threads(self.object.create)
        expect = {_GENERATION_KEY: b"%d" % old.generation if old.generation else b""}
        if not await self._threads(self.object.write, expect, put, drop):
            return False
        self._remember(new)
        self._bulletin.post(Hint())
        # After our caller has acted on it.
        asyncio.get_running_loop().call_soon(self.on_swap, old, new)
        return True

    async def amend(self, change: Callable[[Roster], Roster]) -> Roster:
        while True:
            old = (await self.look()).roster
            if (new := change(old)) == old or await self.swap(old, new):
                return new

    def _remember(self, roster: Roster) -> None:
        if roster.generation > self.latest.generation:
            self.latest = roster
