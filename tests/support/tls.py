"""TLS for the lab's hosts, through OpenSSL's own client."""

import base64
import contextlib
import socket
import subprocess
import threading

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .nvme import HOST_NQN


def start_tls(lab, port, key, nqn, host_nqn=HOST_NQN, stream=subprocess.PIPE):
    """A TLS connection to the first gateway, as a process's input and output."""

    def derive(secret, label, context):
        info = b"\0\x20" + b"".join(bytes([len(each)]) + each.encode() for each in (f"tls13 {label}", context))
        return HKDF(SHA256(), 32, b"", info).derive(secret)

    identity = f"NVMe0R01 {host_nqn} {nqn}"
    psk = derive(derive(base64.b64decode(key.split(":")[2])[:32], "HostNQN", host_nqn), "nvme-tls-psk", identity)
    command = ["openssl", "s_client", "-quiet", "-connect", f"{lab.gateway.addr}:{port}", "-psk", psk.hex()]
    command += ["-psk_identity", identity, "-ciphersuites", "TLS_AES_128_GCM_SHA256"]
    process = lab.cleanups.enter_context(subprocess.Popen(command, stdin=stream, stdout=stream))
    lab.cleanups.callback(process.kill)
    return process


def start_tunnel(lab, port, key, nqn):
    """Returns a port on loopback. Each connection to it goes on to the gateway, over TLS."""
    listener = lab.cleanups.enter_context(socket.create_server(("127.0.0.1", 0)))
    lab.cleanups.callback(listener.shutdown, socket.SHUT_RDWR)

    def accept_all():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    start_tls(lab, port, key, nqn, stream=connection)

    threading.Thread(target=accept_all, daemon=True).start()
    return listener.getsockname()[1]
