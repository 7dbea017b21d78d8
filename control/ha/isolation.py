"""When Ceph is silent: whether the fault is on this gateway's side, so that a peer can do better.

A machine's kernel answers a connection even if the daemon behind the port hangs or has ended.
"""

import asyncio
import random
from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

_MACHINES_ASKED = 31
# The backlog of a daemon that hangs fills up in the end.
_PORTS_TRIED = 2
# Long enough for one lost packet to be sent again.
_ANSWER_SEC = 1.2


async def is_cut_off(ports: Mapping[str, Sequence[int]]) -> bool:
    """Whether no more than half of the machines answer. `ports` is by address."""
    asked = _some(list(ports), _MACHINES_ASKED)
    answers = await asyncio.gather(*(_machine_answers(address, ports[address]) for address in asked))
    return 2 * sum(answers) <= len(answers)


def _some(items: Sequence[T], most: int) -> list[T]:
    return random.sample(items, min(len(items), most))


async def _machine_answers(address: str, ports: Sequence[int]) -> bool:
    return any(await asyncio.gather(*(_port_answers(address, port) for port in _some(ports, _PORTS_TRIED))))


async def _port_answers(address: str, port: int) -> bool:
    try:
        async with asyncio.timeout(_ANSWER_SEC):
            _, writer = await asyncio.open_connection(address, port)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return True
