"""Moves that were called off because an image could not drain, and when to try each again. It does no I/O."""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from control.ha.placement import Placement
from control.model.roster import Roster, Stuck

K = TypeVar("K", bound=Hashable)

_FIRST_PAUSE_SEC = 2
_LONGEST_PAUSE_SEC = 60
# Bounds the size of the roster.
_CAUSES_NAMED = 4


@dataclass
class _Move:
    pause_sec: float = _FIRST_PAUSE_SEC / 2
    not_before: float = 0
    # Empty while it is being tried again.
    causes: tuple[Stuck, ...] = ()


class Postponed(Generic[K]):
    """An attempt can make hosts wait, so there is none while a cause is stuck, and each failure doubles the pause."""

    def __init__(self) -> None:
        self._moves: dict[K, _Move] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._moves and bool(self._moves[key].causes)

    def follow(self, key: K, stuck: Iterable[Stuck], now: float) -> None:
        """`stuck` has what would hold the move up now."""
        if causes := tuple(sorted(stuck)[:_CAUSES_NAMED]):
            move = self._moves.setdefault(key, _Move())
            if not move.causes:
                move.pause_sec = min(2 * move.pause_sec, _LONGEST_PAUSE_SEC)
                move.not_before = now + move.pause_sec
            move.causes = causes
        elif key in self._moves and now >= self._moves[key].not_before:
            self._moves[key].causes = ()

    def keep_only(self, keys: Collection[K]) -> None:
        self._moves = {key: move for key, move in self._moves.items() if key in keys}

    def causes(self) -> set[Stuck]:
        return {cause for move in self._moves.values() for cause in move.causes}


def without_called_off_moves(roster: Roster, placement: Placement) -> Placement:
    """Where the groups will be for now."""
    result = {nqn: dict(heirs) for nqn, heirs in placement.items()}
    for member in roster.live():
        for each in member.stuck:
            if (
                each.group in result.get(each.nqn, ())
                and roster.owners.get(each.nqn, {}).get(each.group) == member.name
            ):
                result[each.nqn][each.group] = member.name
    return result
