"""The cluster and subsystems that a benchmark starts with, and the order of its runs."""

from collections.abc import Sequence
from typing import Any, TypeVar

from support.gateway import Gateway
from support.lab import Lab

T = TypeVar("T")


def new_cluster(lab: Lab, **shape: Any) -> None:
    """With no gateway. Whatever uses the lab next gets another, since a benchmark fills it and pins its threads."""
    lab.disturb_cluster()
    lab.reset(gateways=0, **shape)
    lab.disturb_cluster()


def open_subsystem(gateway: Gateway, nqn: str, host_nqn: str = "*", **fields: Any) -> str:
    """Creates a subsystem that the host can reach through this gateway, and returns its final NQN."""
    nqn = gateway.api.create_subsystem(subsystem_nqn=nqn, enable_ha=True, **fields).nqn
    gateway.api.add_host(subsystem_nqn=nqn, host_nqn=host_nqn)
    gateway.api.create_listener(nqn=nqn, host_name=gateway.host, traddr=gateway.addr, trsvcid=4420)
    return nqn


def in_turn(sides: Sequence[T], turn: int) -> list[T]:
    """Each round starts with another side, so that none is always the first."""
    first = turn % len(sides)
    return [*sides[first:], *sides[:first]]
