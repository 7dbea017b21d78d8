"""The keys of the workloads with TLS and LUKS."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from support.credentials import KeyServer, tls_key
from support.gateway import Gateway
from support.lab import Lab

from .layouts import PASSPHRASE

TLS_HOST_NQN = "nqn.2016-06.io.spdk:tls-host"
CONFIG = {"kmip.cert_dir": f"{Lab.shared}/{{server_name}}"}


def tls_key_file() -> Path:
    path = Lab.shared / "psk"
    if not path.exists():
        path.touch(mode=0o600)
        path.write_text(tls_key())
    return path


@contextlib.contextmanager
def passphrase_served(gateway: Gateway, nqn: str) -> Iterator[str]:
    """Yields its key ID. The server ends afterwards, since it would take the OSD's CPU."""
    server = KeyServer(Lab.shared / gateway.host)
    try:
        server.start()
        gateway.cli("subsystem", "add_kmip_server_endpoint", "-n", nqn, "-s", gateway.host, "-a", server.address)
        yield server.store(PASSPHRASE)
    finally:
        server.stop()
