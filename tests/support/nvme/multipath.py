"""A multipath host that follows ANA, reconnects, and retries what a real one would."""

import collections
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from .controller import CHANGED_NAMESPACES_LOG, Controller
from .wire import Ana, Command, Completion, NvmeError, Status

RETRIED = {Status.ABORTED_QUEUE_DELETED, Status.COMMAND_INTERRUPTED, Status.NAMESPACE_NOT_READY}
MAX_RETRIES = 5  # Linux's, for errors that are not path errors.
POLL_S = 0.02

Build = Callable[[Controller], Command | tuple[Command, Command]]  # One command, or a fused pair.


class Pending(NamedTuple):
    """A command, through all of its attempts."""

    nsid: int
    began: float


class Path:
    """Keeps a connection to one gateway. ANA states change only by an event or an error, as on a real host."""

    def __init__(self, address: str, nqn: str, options: dict):
        self.address = address
        self.controller: Controller | None = None
        self.states: dict[int, Ana] = {}
        self.connections = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._maintain, args=(nqn, options), daemon=True)
        self._thread.start()

    def _maintain(self, nqn: str, options: dict) -> None:
        while not self._closing.is_set():
            with contextlib.suppress(OSError, NvmeError), Controller(self.address, nqn, **options) as controller:
                self.controller = controller
                self.connections += 1
                self._follow(controller)
            self.states = {}
            self._closing.wait(0.2)

    def _follow(self, controller: Controller) -> None:
        self.states = controller.ana_states()
        while controller.connected and not self._closing.is_set():
            with contextlib.suppress(queue.Empty):
                if controller.events.get(timeout=0.1) == CHANGED_NAMESPACES_LOG:
                    controller.changed_namespaces()
                self.states = controller.ana_states()

    def serves(self, nsid: int) -> bool:
        return self.states.get(nsid) == Ana.OPTIMIZED and self.controller.connected

    def close(self, wait: bool = True) -> None:
        self._closing.set()
        if self.controller:
            self.controller.close()
        if wait:
            self._thread.join()


class Multipath:
    """Safe to use from many threads. It is less patient than Linux, which is harder on the gateways."""

    def __init__(self, addresses: list[str], nqn: str, io_timeout_s: float = 10, give_up_s: float = 120, **options):
        self.io_timeout_s, self.give_up_s = io_timeout_s, give_up_s
        self.paths = [Path(address, nqn, {"timeout_s": 5} | options) for address in addresses]
        self.completed = collections.Counter()  # By address.
        self.pending: set[Pending] = set()

    def close(self, wait: bool = True) -> None:
        """`wait` is for attempts to connect, which last seconds if a gateway is silent."""
        for path in self.paths:
            path.close(wait)

    def __enter__(self) -> "Multipath":
        return self

    def __exit__(self, *_) -> None:
        self.close()

    def optimized(self, nsid: int) -> list[Path]:
        return [path for path in self.paths if path.serves(nsid)]

    def _attempt(self, path: Path, nsid: int, build: Build, queue_id: int) -> Completion | None:
        """Returns nothing if the path failed, in which case its connection is closed."""
        controller = path.controller
        with contextlib.suppress(OSError):
            built = build(controller)
            futures = controller.queues[queue_id].submit(*(built if isinstance(built, tuple) else [built]))
            deadline = time.monotonic() + self.io_timeout_s
            while time.monotonic() < deadline:
                with contextlib.suppress(TimeoutError):
                    completions = [future.result(0.25) for future in futures]
                    return next((each for each in completions if each.status), completions[0])
                if any(other is not path for other in self.optimized(nsid)):
                    break
        controller.close()
        return None

    def execute(
        self,
        nsid: int,
        build: Build,
        queue_id: int = 1,
        attempted: Callable[[Completion | None], None] = lambda completion: None,
    ) -> Completion:
        """Raises NvmeError for an error that a host would pass up, and TimeoutError if no path ever serves.

        Each attempt calls `build`, and then `attempted` with its answer, if it got one.
        """
        self.pending.add(command := Pending(nsid, time.monotonic()))
        try:
            return self._retry(nsid, build, queue_id, attempted)
        finally:
            self.pending.discard(command)

    def _retry(self, nsid: int, build: Build, queue_id: int, attempted: Callable) -> Completion:
        deadline, retries = time.monotonic() + self.give_up_s, 0
        while time.monotonic() < deadline:
            for path in self.optimized(nsid):
                attempted(completion := self._attempt(path, nsid, build, queue_id))
                if not completion:
                    continue
                if not completion.status:
                    self.completed[path.address] += 1
                    return completion
                if completion.path_error:
                    path.controller.events.put(None)  # Has the path read its ANA log again.
                elif completion.do_not_retry or completion.status not in RETRIED or retries == MAX_RETRIES:
                    raise NvmeError(completion)
                else:
                    retries += 1
            time.sleep(POLL_S)
        raise TimeoutError(f"no path served namespace {nsid} for {self.give_up_s} s")

    def read(self, nsid: int, lba: int, blocks: int) -> bytes:
        return self.execute(nsid, lambda controller: controller.read_command(nsid, lba, blocks)).data

    def write(self, nsid: int, lba: int, data: bytes) -> None:
        self.execute(nsid, lambda controller: controller.write_command(nsid, lba, data))
