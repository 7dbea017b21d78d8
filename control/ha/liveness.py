"""Judging peers by their heartbeats. Silence is measured in our own beats, so a stall that all share blames nobody."""

from collections.abc import Hashable
from dataclasses import dataclass

from control.model.roster import Observation

BEAT_SEC = 0.25
LEASE_SEC = 1.2
# How often a control plane that keeps its peers waiting shows that it runs.
PULSE_BEATS = 12

# Allows for clocks that run at slightly different rates.
_LEASE_MARGIN = 1.02
_STALL_SEC = 1.0
_BEATS_BEFORE_PROBE = 2
_BEATS_BEFORE_CLAIM = 8
# After a stall, a peer may need longer than we did to find its OSD again.
_BEATS_AFTER_STALL = 32
_BEATS_IF_EXCUSED = 120


@dataclass
class _Heard:
    value: bytes | None
    first_seen: float
    own_beats: int
    patience: int


class Liveness:
    def __init__(self, incarnation: str) -> None:
        self._incarnation = incarnation
        self._heard: dict[str, _Heard] = {}
        self._waits: dict[Hashable, int] = {}
        self._beats = 0

    def observe(self, observation: Observation, now: float) -> None:
        """`now` must be taken after the observation was read."""
        self._beats = int(observation.beats.get(self._incarnation, self._beats))
        own = self._heard.get(self._incarnation)
        stalled = own is None or now - own.first_seen > _STALL_SEC
        watched = [member.incarnation for member in observation.roster.live()]
        watched += [fence.incarnation for fence in observation.roster.fences if not fence.done]
        known, self._heard = self._heard, {}
        for incarnation in watched:
            heard, value = known.get(incarnation), observation.beats.get(incarnation)
            if heard is None or heard.value != value:
                heard = _Heard(value, now, self._beats, _BEATS_BEFORE_CLAIM)
            if stalled or value is None:
                heard.patience = _BEATS_AFTER_STALL
            self._heard[incarnation] = heard

    def _silence(self, incarnation: str) -> int:
        return self._beats - self._heard[incarnation].own_beats

    def is_late(self, incarnation: str) -> bool:
        return self._silence(incarnation) >= _BEATS_BEFORE_PROBE

    def is_silent(self, incarnation: str, excused: bool) -> bool:
        return self._silence(incarnation) >= (_BEATS_IF_EXCUSED if excused else self._heard[incarnation].patience)

    def lease_end(self, incarnation: str) -> float:
        """For a retired incarnation, whose last beat was sent before we first saw it."""
        return self._heard[incarnation].first_seen + LEASE_SEC * _LEASE_MARGIN

    def waited(self, conditions: set[Hashable]) -> dict[Hashable, int]:
        """For how many beats each condition has held in every call."""
        self._waits = {condition: self._waits.get(condition, self._beats) for condition in conditions}
        return {condition: self._beats - since for condition, since in self._waits.items()}
