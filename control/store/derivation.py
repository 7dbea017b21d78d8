"""Deriving a LUKS key takes up to 1 GiB, so the control plane and its target take turns, by a lock on one file."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from control.model.config import Config

# Far longer than a derivation: a call that takes this long is waiting for Ceph, and must hold up no other image.
_LONGEST_TURN_SEC = 60


def lock_path(config: Config) -> Path:
    return Path(config.spdk.rpc_socket_dir, f"{config.spdk.rpc_socket_name}.luks")


@contextlib.contextmanager
def derivation_turn(path: Path) -> Iterator[None]:
    """Blocks."""
    with contextlib.ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        timer = threading.Timer(_LONGEST_TURN_SEC, fcntl.flock, (descriptor, fcntl.LOCK_UN))
        timer.daemon = True
        timer.start()
        stack.callback(timer.join)
        stack.callback(timer.cancel)
        yield
