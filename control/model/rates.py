"""What a QoS limit may be."""

from collections.abc import Mapping

from control.model.errors import require

IOPS_STEP = 1000


def check_limits(limits: Mapping[str, int]) -> None:
    require(limits, "No limit was given")
    require(max(limits.values()) < 1 << 43, "A QoS limit must be below 2**43")


def rounded_iops(limit: int) -> int:
    """Up to whole thousands, as upstream does. But that would make a small limit many times what was asked for."""
    return limit if limit < IOPS_STEP else limit + -limit % IOPS_STEP
