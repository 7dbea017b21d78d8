"""Lets a test or a benchmark, inside its container, run lab commands: one line of JSON each way."""

import contextlib
import json
import os
import socketserver
import threading
from collections.abc import Callable, Iterator

from .machine import STATE, LabError


@contextlib.contextmanager
def serving(execute: Callable[[list[str]], object]) -> Iterator[str]:
    """Yields the socket's path as a container sees it."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            try:
                reply = {"result": execute(json.loads(self.rfile.readline()))}
            except LabError as error:
                reply = {"error": str(error)}
            with contextlib.suppress(BrokenPipeError):
                self.wfile.write(json.dumps(reply).encode() + b"\n")

    path = STATE / f"service-{os.getpid()}.sock"
    with socketserver.ThreadingUnixStreamServer(str(path), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield f"/lab/{path.name}"
        finally:
            server.shutdown()
            path.unlink(missing_ok=True)
