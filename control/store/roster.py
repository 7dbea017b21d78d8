"""The roster object: one document, changed by compare-and-write, beside the counters that targets beat."""

import asyncio
import errno
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict

from control.model.errors import GatewayError, require
from control.model.roster import ROSTER_FORMAT, Member, Observation, Path, Report, Roster
from control.store.bulletin import Bulletin, Hint
from control.store.ceph import Cluster, Threads

T = TypeVar("T")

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


# The same, with the parts that have an entry for each subsystem still encoded.
class _StoredReport(Report, frozen=True):
    paths: msgspec.Raw = msgspec.Raw(b"{}")  # type: ignore[assignment]


class _StoredMember(Member, frozen=True):
    report: _StoredReport = _StoredReport()


class _StoredRoster(Roster, frozen=True):
    members: dict[str, _StoredMember] = msgspec.field(default_factory=dict)  # type: ignore[assignment]
    owners: msgspec.Raw = msgspec.Raw(b"{}")  # type: ignore[assignment]


def _reuse(known: T, stored: msgspec.Raw, kind: type[T]) -> T:
    return known if msgspec.Raw(msgspec.json.encode(known)) == stored else msgspec.json.decode(stored, type=kind)


def _convert(stored: msgspec.Struct, kind: type[T], **parts: Any) -> T:
    return kind(**asdict(stored) | parts)


def decode(document: bytes, known: Roster) -> Roster:
    """Shares with `known` the large parts that are unchanged, which spares decoding and then comparing them."""
    stored = msgspec.json.decode(document, type=_StoredRoster)
    members = {}
    for name, member in stored.members.items():
        before = known.members[name].report.paths if name in known.members else {}
        paths = _reuse(before, member.report.paths, dict[str, tuple[Path, ...]])
        members[name] = _convert(member, Member, report=_convert(member.report, Report, paths=paths))
    owners = _reuse(known.owners, stored.owners, dict[str, dict[int, str]])
    return _convert(stored, Roster, members=members, owners=owners)


class RosterStore:
    def __init__(self, cluster: Cluster, bulletin: Bulletin) -> None:
        self.object = cluster.group_object("gateways")
        self._bulletin = bulletin
        self._threads = Threads("roster", 4)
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
            roster = self._decode(self.object.get(_DOCUMENT_KEY).get(_DOCUMENT_KEY), roster)

    def _decode(self, document: bytes | None, known: Roster) -> Roster:
        if document is None:
            return Roster()
        try:
            found = msgspec.json.decode(document, type=_Header).format
            require(
                found == ROSTER_FORMAT, f"{self.object.name} has format {found}: upgrade this gateway", errno.EPROTO
            )
            return decode(document, known)
        except msgspec.DecodeError as error:
            raise GatewayError(errno.EUCLEAN, f"{self.object.name} is corrupt: {error}") from None

    async def swap(self, old: Roster, new: Roster) -> bool:
        """Stores `new` if `old` is still the stored one, and with it revokes the leases of ended incarnations."""
        new = msgspec.structs.replace(new, generation=old.generation + 1)
        before, after = ({member.incarnation for member in roster.live()} for roster in (old, new))
        put = {_DOCUMENT_KEY: msgspec.json.encode(new), _GENERATION_KEY: b"%d" % new.generation}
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
