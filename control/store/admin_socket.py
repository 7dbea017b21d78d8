"""Asks our own Ceph client about itself. Calls block."""

import errno
import functools
import json
import socket
from pathlib import Path
from typing import Any

from control.model.errors import GatewayError

_TIMEOUT_SEC = 5


def ask(path: Path | None, prefix: str, **arguments: object) -> Any:
    """A command is JSON and a NUL, answered by a 32-bit length and JSON."""
    try:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(_TIMEOUT_SEC)
            channel.connect(str(path))
            channel.sendall(json.dumps({"prefix": prefix, "format": "json", **arguments}).encode() + b"\0")
            with channel.makefile("rb") as answer:
                return json.loads(answer.read(int.from_bytes(answer.read(4), "big")))
    except (OSError, ValueError) as error:
        raise GatewayError(errno.EIO, f"No answer to {prefix!r} on {path}: {error}") from None


def connections(path: Path | None, peer_type: str) -> list[dict[str, Any]]:
    """Those that are established to a "mon", "mgr" or "osd"."""
    dump = ask(path, "messenger dump", msgr=_messenger(path), dumpcontents=["connections"])
    found = [each["async_connection"] for each in dump["messenger"]["connections"]]
    return [each for each in found if each["peer"]["type"] == peer_type and each["status"]["connected"]]


@functools.cache
def _messenger(path: Path | None) -> str:
    return str(ask(path, "messenger dump")["messengers"][0])
