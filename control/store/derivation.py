"""Deriving a LUKS key takes up to 1 GiB, so the control plane and its target take turns, by a lock on one file."""

import contextlib
import fcntl
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from control.model.config import Config

# Far longer than a derivation: a call that takes this long is waiting for Ceph, and must hold up no other image.
_LONGEST_TURN_SEC = 60
# What libcryptsetup chooses for Argon2 on a machine that is fast enough. It does not look at cgroups.
LUKS2_BYTES = 1 << 30
HEADER_BYTES = 256 << 10
_METADATA_OFFSET = 4096


def luks2_bytes(header: bytes) -> int:
    """The memory that the most demanding key slot of a LUKS2 header takes."""
    try:
        slots = json.loads(header[_METADATA_OFFSET:].partition(b"\0")[0])["keyslots"].values()
        return max(int(slot["kdf"].get("memory", 0)) for slot in slots) << 10
    except (ValueError, LookupError, TypeError, AttributeError):
        return LUKS2_BYTES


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
