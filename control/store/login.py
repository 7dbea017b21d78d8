"""Says why Ceph let no client in, where that may be because the cluster is newer than our libraries."""

import base64
import contextlib
import errno
import re
from pathlib import Path

import rados

from control.model.config import Config

# None, aes and aes256k.
_KEY_TYPES = (0, 1, 2)
_KEY = re.compile(r"(?m)^\s*(?:key\s*=\s*)?([A-Za-z0-9+/]{4})[A-Za-z0-9+/=]{20,}\s*$")

NO_ANSWER = "the monitors are down or out of reach, or they require a feature that this image's Ceph libraries lack"


def explain_failure(config: Config, code: int) -> str:
    """Words to append to the error, if there are any. `code` is the errno of the attempt to connect."""
    # Ceph takes a keyring with such a key for no keyring at all, and reports that.
    place, text = _read_keys(config)
    for start in _KEY.findall(text):
        if (key_type := int.from_bytes(base64.b64decode(start)[:2], "little")) not in _KEY_TYPES:
            return (
                f": {place} has a cephx key of type {key_type}, which this image's Ceph libraries lack."
                " Use a key of type aes or aes256k, or a newer image"
            )
    return f": {NO_ANSWER}" if code == errno.ETIMEDOUT else ""


def _read_keys(config: Config) -> tuple[str, str]:
    """Where Ceph looks for the key, and the text there."""
    try:
        settings = rados.Rados(conffile=config.ceph.config_file, rados_id=config.ceph.id)
    except rados.Error:
        return "", ""
    key, key_file, keyrings = map(settings.conf_get, ("key", "keyfile", "keyring"))
    settings.shutdown()
    if key:
        return config.ceph.config_file, key
    for name in [key_file] if key_file else re.split(r"[,;\s]+", keyrings):
        with contextlib.suppress(OSError):
            return name, Path(name).read_text(errors="replace")
    return "", ""
