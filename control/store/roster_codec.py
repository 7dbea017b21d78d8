"""The roster to and from JSON. The parts that have an entry for each subsystem cost little while they are unchanged."""

from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import asdict, replace

from control.model.roster import Member, Path, Report, Roster

T = TypeVar("T")


# The same, with those parts still encoded.
class _StoredReport(Report, frozen=True):
    paths: Raw = Raw(b"{}")  # type: ignore[assignment]


class _StoredMember(Member, frozen=True):
    report: _StoredReport = _StoredReport()


class _StoredRoster(Roster, frozen=True):
    format: int
    members: dict[str, _StoredMember] = msgspec.field(default_factory=dict)  # type: ignore[assignment]
    owners: Raw = Raw(b"{}")  # type: ignore[assignment]


class _Part:
    """Remembers its last value in both forms. Any thread may call, since the pair is replaced as one."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._last: tuple[Any, Raw] = {}, Raw(b"{}")

    def encode(self, value: Any) -> Raw:
        known, encoded = self._last
        if value is not known:
            encoded = Raw(msgspec.json.encode(value))
            self._last = value, encoded
        return encoded

    def decode(self, encoded: Raw) -> Any:
        value, known = self._last
        if encoded != known:
            value = msgspec.json.decode(encoded, type=self._kind)
            self._last = value, encoded.copy()
        return value


def _convert(stored: msgspec.Struct, kind: type[T], **parts: Any) -> T:
    return kind(**asdict(stored) | parts)


class RosterCodec:
    """Successive rosters share their unchanged parts, which also spares whoever compares them."""

    def __init__(self) -> None:
        self._owners = _Part(dict[str, dict[int, str]])
        # By load balancing group, of which there are few, whereas names come and go.
        self._paths: dict[int, _Part] = {}

    def _paths_of(self, member: Member) -> _Part:
        return self._paths.setdefault(member.group_id, _Part(dict[str, tuple[Path, ...]]))

    def encode(self, roster: Roster) -> bytes:
        members = {}
        for name, member in roster.members.items():
            paths = self._paths_of(member).encode(member.report.paths)
            members[name] = replace(member, report=replace(member.report, paths=paths))
        return msgspec.json.encode(replace(roster, members=members, owners=self._owners.encode(roster.owners)))

    def decode(self, document: bytes) -> Roster:
        """Raises msgspec.DecodeError."""
        stored = msgspec.json.decode(document, type=_StoredRoster)
        members = {}
        for name, member in stored.members.items():
            paths = self._paths_of(member).decode(member.report.paths)
            members[name] = _convert(member, Member, report=_convert(member.report, Report, paths=paths))
        return _convert(stored, Roster, members=members, owners=self._owners.decode(stored.owners))
