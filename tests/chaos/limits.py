"""What a round did to each gateway, and from that, who may be fenced and how long a bystander may wait."""

import collections
import math
from dataclasses import dataclass, field
from enum import Enum

# After these, the gateway's target has ended or may have missed its heartbeats.
SILENCING = {"kill", "kill-target", "stop", "pause", "cut-ceph", "stall-any-flow"}
LOSING = SILENCING | {"cut-hosts"}


class Wait(Enum):
    ELSEWHERE = "the fault was not on its path", 3
    LOSS = "it lost its gateway", 5
    LOSS_WITHOUT_MONITORS = "it lost its gateway while there was no monitor", math.inf
    LOSS_OF_ALL = "it lost every gateway", math.inf
    OWN_LINK = "its gateway's link was slow, or dropped the hosts' packets", math.inf

    def __init__(self, description, limit_s):
        self.description, self.limit_s = description, limit_s


@dataclass
class Harm:
    """Gateways are named by their addresses. Whatever is not recorded here counts as off every bystander's path."""

    gateways: set[str]
    actions: dict[str, set[str]] = field(default_factory=lambda: collections.defaultdict(set))
    monitors: bool = True

    def add(self, gateway: str, action: str) -> None:
        self.actions[action].add(gateway)

    def _hit_by(self, *actions: str) -> set[str]:
        return set().union(*(self.actions[action] for action in actions))

    def may_be_fenced(self, gateway: str) -> bool:
        return gateway in self._hit_by(*SILENCING)

    def wait_of(self, served_by: set[str]) -> Wait:
        """For a bystander that these gateways have served in this round, or did when it began."""
        lost = self._hit_by(*LOSING)
        if served_by & self._hit_by("slow-link", "drop-hosts"):
            return Wait.OWN_LINK
        if not served_by & lost:
            return Wait.ELSEWHERE
        if lost >= self.gateways:
            return Wait.LOSS_OF_ALL
        if not self.monitors:
            return Wait.LOSS_WITHOUT_MONITORS
        # Its heir may be the gateway that drops its packets, which shows only when the hosts' keep-alives expire.
        return Wait.OWN_LINK if self._hit_by("drop-hosts") else Wait.LOSS


class Miss(AssertionError):
    """A bystander waited too long, or a healthy gateway was fenced."""


class Verdicts:
    """`scale` multiplies the limits. With `keep_going`, misses are listed instead of raised."""

    def __init__(self, scale: float = 1, keep_going: bool = False):
        self._scale, self._keep_going = scale, keep_going
        self.misses: list[str] = []
        self.longest: dict[Wait, tuple[float, str]] = {}  # With the round.

    def limit_s(self, wait: Wait) -> float:
        return wait.limit_s * self._scale

    def judge(self, played: str, waits: list[tuple[str, Wait, float]], fences: list[str]) -> None:
        """Takes each bystander's longest wait in a round, and the round's needless fences."""
        misses = list(fences)
        for name, wait, waited_s in waits:
            self.longest[wait] = max(self.longest.get(wait, (0, "")), (waited_s, played))
            if waited_s > (limit_s := self.limit_s(wait)):
                misses.append(f"{name} waited {waited_s:.1f} s, with a limit of {limit_s:g} s since {wait.description}")
        self.misses += [f"{played}: {miss}" for miss in misses]
        if misses and not self._keep_going:
            raise Miss("\n".join(self.misses))
