"""The cluster, images and subsystems that a benchmark starts with, and the order of its runs."""

import random
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeVar

import rados
import rbd
from support.gateway import Gateway
from support.lab import MIB, Lab

T = TypeVar("T")


def new_cluster(lab: Lab, **shape: Any) -> None:
    """With no gateway. Whatever uses the lab next gets another, since a benchmark fills it and pins its threads."""
    lab.disturb_cluster()
    lab.reset(gateways=0, **shape)
    lab.disturb_cluster()


def open_subsystem(gateway: Gateway, nqn: str, **fields: Any) -> str:
    """Creates a subsystem that any host can reach through this gateway, and returns its final NQN."""
    nqn = gateway.api.create_subsystem(subsystem_nqn=nqn, enable_ha=True, **fields).nqn
    gateway.api.add_host(subsystem_nqn=nqn, host_nqn="*")
    gateway.api.create_listener(nqn=nqn, host_name=gateway.host, traddr=gateway.addr, trsvcid=4420)
    return nqn


def in_turn(sides: Sequence[T], turn: int) -> list[T]:
    """Each round starts with another side, so that none is always the first."""
    first = turn % len(sides)
    return [*sides[first:], *sides[:first]]


def create_image(ioctx: rados.Ioctx, name: str, size: int, filled: bool, data_pool: str | None = None) -> None:
    rbd.RBD().create(ioctx, name, size, data_pool=data_pool)
    if not filled:
        return
    data = random.Random(0).randbytes(4 * MIB)
    with rbd.Image(ioctx, name) as image:
        in_flight = deque[rbd.Completion]()
        for offset in range(0, size, len(data)):
            in_flight.append(image.aio_write(data, offset, None))
            if len(in_flight) > 4:
                _finish(in_flight.popleft())
        for write in in_flight:
            _finish(write)


def _finish(write: rbd.Completion) -> None:
    write.wait_for_complete_and_cb()
    if write.get_return_value() < 0:
        raise OSError(-write.get_return_value(), "filling an image failed")
