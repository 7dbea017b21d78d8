"""A host that keeps its queues full of writes."""

import functools
import itertools
import threading
from concurrent.futures import Future

from .nvme import Command, Completion, Controller, Io, NvmeError, Status

PAGE = 4096


class Flood:
    """Replaces each write that succeeds by another. What waits costs this process nothing.

    The writes go round the first `span` bytes, and are no larger than the target takes.
    """

    def __init__(self, host: Controller, nsid: int, block: int, span: int, io_bytes: int):
        self.host, self._nsid = host, nsid
        self._data = b"f" * (min(io_bytes, PAGE << host.data.mdts) if host.data.mdts else io_bytes)
        self._blocks = len(self._data) // block
        self._places = itertools.cycle(range(0, span // block, self._blocks))
        self._lock = threading.Lock()
        self.in_flight = dict.fromkeys(range(1, len(host.queues)), 0)  # By queue.
        self.written_bytes = 0
        self.path_failure: Exception | None = None  # A multipath host would retry it.
        self.error: NvmeError | None = None

    def fill(self, depth: int | None = None) -> None:
        """Tops each queue up to this depth, by default all that the target offers."""
        for queue_id in self.in_flight:
            with self._lock:
                missing = max(0, min(depth or self.host.queue_depth, self.host.queue_depth) - self.in_flight[queue_id])
                self.in_flight[queue_id] += missing
            for _ in range(missing):
                self._submit(queue_id)

    def _submit(self, queue_id: int) -> None:
        write = Command(Io.WRITE, self._nsid, (next(self._places), 0, self._blocks - 1), self._data)
        self.host.submit(write, queue_id).add_done_callback(functools.partial(self._ended, queue_id))

    def _ended(self, queue_id: int, write: Future[Completion]) -> None:
        completion = None if write.exception() else write.result()
        if completion and not completion.status:
            with self._lock:
                self.written_bytes += len(self._data)
            self._submit(queue_id)
            return
        if not completion:
            self.path_failure = write.exception()
        elif completion.path_error or completion.status == Status.ABORTED_QUEUE_DELETED:
            self.path_failure = NvmeError(completion)
        else:
            self.error = NvmeError(completion)
        with self._lock:
            self.in_flight[queue_id] -= 1
