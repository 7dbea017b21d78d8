"""Runs one job per object, each on its own, again whenever the object changes, and again later if it fails."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from control.model.errors import GatewayError

log = logging.getLogger(__name__)

_FIRST_RETRY_SEC = 0.25
_SLOWEST_RETRY_SEC = 8


class Job(NamedTuple):
    """`apply(*arguments)` makes one object match what is wanted at that moment."""

    apply: Callable[..., Awaitable[None]]
    arguments: tuple[Any, ...]


class Jobs:
    def __init__(self) -> None:
        self.running: dict[Job, asyncio.Task[None]] = {}
        self.failures: dict[Job, GatewayError] = {}
        self.on_failures_changed: Callable[[], None] = lambda: None
        self._again: set[Job] = set()
        self._retries: dict[Job, tuple[asyncio.TimerHandle, float]] = {}
        self._stopped = False

    def start(self, job: Job) -> Job:
        if job in self.running:
            self._again.add(job)
        elif not self._stopped:
            self.running[job] = asyncio.create_task(self._run(job))
        return job

    async def wait(self, jobs: Iterable[Job], timeout_sec: float | None = None) -> bool:
        """True once each has finished or failed; False on the time-out."""
        tasks = [self.running[job] for job in jobs if job in self.running]
        return not tasks or not (await asyncio.wait(tasks, timeout=timeout_sec))[1]

    def stop(self) -> None:
        self._stopped = True
        for timer, _ in self._retries.values():
            timer.cancel()
        for task in self.running.values():
            task.cancel()

    async def _run(self, job: Job) -> None:
        try:
            while True:
                self._again.discard(job)
                self._conclude(job, await self._attempt(job))
                if job not in self._again:
                    return
        finally:
            del self.running[job]

    async def _attempt(self, job: Job) -> GatewayError | None:
        try:
            await job.apply(*job.arguments)
        except GatewayError as error:
            return error
        except Exception as error:  # A bug in one object's handling must not take the others with it.
            log.exception("Internal error on %s", job.arguments)
            return GatewayError.internal(error)
        return None

    def _conclude(self, job: Job, error: GatewayError | None) -> None:
        timer, delay = self._retries.pop(job, (None, _FIRST_RETRY_SEC / 2))
        if timer:
            timer.cancel()
        previous = self.failures.pop(job, None)
        if error:
            self.failures[job] = error
            delay = min(2 * delay, _SLOWEST_RETRY_SEC)
            self._retries[job] = asyncio.get_running_loop().call_later(delay, self.start, job), delay
        if str(previous) != str(error):
            log.log(logging.WARNING if error else logging.INFO, "%s: %s", job.arguments, error or "recovered")
            self.on_failures_changed()
