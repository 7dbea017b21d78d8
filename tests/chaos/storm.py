"""Many hosts that connect at once. One thread takes them through each step together, so that it leaves the CPU free."""

import contextlib
import resource

from support.nvme import NvmeError
from support.nvme.controller import ENABLE, connect_command
from support.nvme.queue_pair import connection_request
from support.nvme.raw import RawQueue

from .workloads import Repeater

HOSTS = 300
REFUSALS = (OSError, NvmeError)


def _for_each(queues, action):
    """By host, what the action returned. Hosts that were refused drop out."""
    results = {}
    for name, queue in queues.items():
        with contextlib.suppress(*REFUSALS):
            results[name] = action(name, queue)
    return results


def _exchange(queues, request, answer):
    sent = _for_each(queues, lambda name, queue: queue.send(request(name, queue)))
    return _for_each({name: queues[name] for name in sent}, lambda _, queue: answer(queue))


def _execute(queues, command):
    """By host, the result of each command that succeeded."""
    return _exchange(
        queues, lambda name, queue: queue.capsule(command(name)), lambda queue: queue.completion()[1].check().result
    )


class Storm(Repeater):
    """In each wave, every host connects an admin queue and an I/O queue, and then all of them leave."""

    pace_s = 0.5

    def __init__(self, address, nqn, totals):
        super().__init__("storm")
        self._address, self._nqn, self._totals = address, nqn, totals
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def _open(self, names, sockets):
        queues = _for_each(
            dict.fromkeys(names), lambda *_: sockets.enter_context(RawQueue(self._address, negotiate=False))
        )
        return {name: queues[name] for name in _exchange(queues, lambda *_: connection_request(0), RawQueue.receive)}

    def step(self):
        with contextlib.ExitStack() as sockets:
            admin = self._open([f"nqn.2016-06.io.spdk:storm{number}" for number in range(HOSTS)], sockets)
            ids = _execute(admin, lambda name: connect_command(self._nqn, name))
            enabled = _execute({name: admin[name] for name in ids}, lambda _: ENABLE)
            connected = _execute(
                self._open(enabled, sockets),
                lambda name: connect_command(self._nqn, name, cntlid=ids[name] & 0xFFFF, queue_id=1, entries=128),
            )
        self._totals.add("hosts of storms that connected", len(connected))
        self._totals.add("hosts of storms that were refused, or whose gateway was down", HOSTS - len(connected))
