"""The metrics port. Anybody may scrape it, but untrusted callers share one answer and a few connections."""

import collections
import errno
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import generate_latest, make_wsgi_app
from prometheus_client.core import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from control.api.callers import Callers
from control.model.config import MtlsSection
from control.model.errors import GatewayError

log = logging.getLogger(__name__)

# Gathers the metrics for a trusted caller, or for any other. It is called on the connection's thread.
Gather = Callable[[bool], Iterable[Metric]]

_RETRY_SEC = 1
_SILENCE_SEC = 10
_UNTRUSTED_CONNECTIONS = 64
_UNTRUSTED_CONNECTIONS_PER_ADDRESS = 4
# The shared answer lasts a second, or longer if that keeps its gathering to a quarter of the time.
_SHARED_SEC = 1
_SHARED_TIMES_ITS_COST = 3
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class _View(Collector):
    def __init__(self, gather: Gather, trusted: bool) -> None:
        self._gather, self._trusted = gather, trusted
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        return iter(self._gather(self._trusted))


class _Application:
    def __init__(self, gather: Gather, callers: Callers) -> None:
        self._callers = callers
        self._trusted_application = make_wsgi_app(_View(gather, trusted=True).registry)
        self._untrusted_view = _View(gather, trusted=False)
        self._lock = threading.Lock()
        self._shared, self._shared_until = b"", 0.0

    def __call__(self, request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if self._callers.trusts(request["REMOTE_ADDR"]):
            return list(self._trusted_application(request, start_response))
        with self._lock:
            if (began := time.monotonic()) >= self._shared_until:
                self._shared = generate_latest(self._untrusted_view.registry)
                ended = time.monotonic()
                self._shared_until = ended + max(_SHARED_SEC, _SHARED_TIMES_ITS_COST * (ended - began))
        start_response("200 OK", [("Content-Type", _TEXT_FORMAT)])
        return [self._shared]


class _Handler(WSGIRequestHandler):
    timeout = _SILENCE_SEC

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, address: str, port: int, callers: Callers) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._callers = callers
        self._lock = threading.Lock()
        self._untrusted: dict[object, str] = {}
        super().__init__((address, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        if self._callers.trusts(address := client_address[0]):
            return True
        with self._lock:
            held = collections.Counter(self._untrusted.values())
            if held.total() >= _UNTRUSTED_CONNECTIONS or held[address] >= _UNTRUSTED_CONNECTIONS_PER_ADDRESS:
                return False
            self._untrusted[request] = address
        return True

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._untrusted.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Only a broken or silent connection gets here, and anybody could fill the log with those."""


def serve(
    address: str, port: int, tls: MtlsSection | None, callers: Callers, gather: Gather, report: Callable[[str], None]
) -> None:
    """A port that cannot be had is tried again until it can. `report` is told why not, and then ""."""
    context = _load_certificate(tls) if tls else None

    def run() -> None:
        server = _listen(address, port, callers, report)
        if context:
            # Each handshake is left to its connection's thread, so that a silent caller holds up no other.
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.set_app(_Application(gather, callers))
        server.serve_forever()

    threading.Thread(target=run, name="metrics", daemon=True).start()


def _load_certificate(tls: MtlsSection) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(tls.server_cert, tls.server_key)
    except OSError as error:
        raise GatewayError(errno.EINVAL, f"Cannot load [mtls] server_cert and server_key: {error}") from None
    return context


def _listen(address: str, port: int, callers: Callers, report: Callable[[str], None]) -> _Server:
    complaint = ""
    while True:
        try:
            server = _Server(address, port, callers)
        except OSError as error:
            if not complaint:
                complaint = f"Cannot serve metrics on port {port}: {error}"
                log.warning("%s", complaint)
                report(complaint)
            time.sleep(_RETRY_SEC)
        else:
            report("")
            return server
