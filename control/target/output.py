"""The target's standard error. All of it goes on to ours, and the latest lines are kept for a support bundle."""

import asyncio
import contextlib
import fcntl
import os
import re
import select
import threading
from collections import deque
from collections.abc import AsyncIterator

from control.model.names import without_keys

_STDERR = 2
_PIPE_BYTES = 1 << 20
_LINE_BYTES = 1000
_LAST_LINES_SEC = 1
# Only these kinds are kept: debug output has session keys and hosts' data, and Ceph's `auth` quotes a bad key.
_HARMLESS = re.compile(
    rb"\[[^]]+\] [\w./-]+: *\d+:\w+: \*(ERROR|WARNING|NOTICE)\*: "
    rb"|\S+ [0-9a-f]+ -1 (librbd|librados)"
    rb"|\S+: \S+:\d+: .*Assertion `"
    rb"|\S+: \d+: FAILED ceph_assert"
)


class Output:
    def __init__(self) -> None:
        self._lines: deque[bytes] = deque(maxlen=2000)

    def text(self) -> str:
        return without_keys(b"\n".join(self._lines.copy()).decode(errors="replace"))

    @contextlib.asynccontextmanager
    async def pipe(self) -> AsyncIterator[int]:
        """A descriptor for a process that ends within the block."""
        ours, theirs = os.pipe()
        # If we fall that far behind, lines are lost: a reactor never waits for the control plane.
        os.set_blocking(theirs, False)
        with contextlib.suppress(OSError):
            fcntl.fcntl(theirs, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        relay = threading.Thread(target=self._relay, args=(ours,), name="target-output", daemon=True)
        relay.start()
        try:
            yield theirs
        finally:
            os.close(theirs)
            await asyncio.to_thread(relay.join, _LAST_LINES_SEC)

    def _relay(self, descriptor: int) -> None:
        unfinished = b""
        while data := os.read(descriptor, _PIPE_BYTES):
            *lines, unfinished = (line[:_LINE_BYTES] for line in (unfinished + data).split(b"\n"))
            # A line that was cut may end in too little of a key to be known for one.
            self._lines.extend(line for line in lines if len(line) < _LINE_BYTES and _HARMLESS.match(line))
            _pass_on(data)
        os.close(descriptor)


def _pass_on(data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            # librados makes a standard error that is a pipe non-blocking.
            select.select([], [_STDERR], [])
            data = data[os.write(_STDERR, data) :]


# Of all of this gateway's targets, since the last words of one that has ended matter most.
OUTPUT = Output()
