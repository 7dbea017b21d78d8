"""Passphrases of LUKS images, from a KMIP server. They are never stored."""

import errno
import logging
import os
import socket
import ssl
from pathlib import Path

from control.model.config import KmipSection
from control.model.errors import GatewayError, require
from control.model.names import endpoint as endpoint_text
from control.model.records import KmipEndpoint, Namespace
from control.model.state import Scope
from control.store.ceph import Threads

_TIMEOUT_SEC = 5

# At debug level the library logs whole messages, keys included.
logging.getLogger("kmip").setLevel(logging.CRITICAL)


class KeyServers:
    def __init__(self, config: KmipSection) -> None:
        self._cert_dir = config.cert_dir
        self._threads = Threads("kmip", 8)

    def _files(self, server_name: str) -> list[Path]:
        folder = Path(self._cert_dir.replace("{server_name}", server_name))
        return [folder / f"{name}.pem" for name in ("ca_cert", "client_cert", "client_key")]

    def missing_files(self, server_name: str) -> list[Path]:
        return [path for path in self._files(server_name) if not path.is_file()]

    async def passphrases(self, scope: Scope, namespace: Namespace) -> list[str]:
        endpoints = scope.all(KmipEndpoint)
        return [await self._passphrase(endpoints, entry.key_id) for entry in namespace.encryption]

    async def key(self, endpoints: list[KmipEndpoint], key_id: str) -> bytes:
        return await self._threads(self._fetch, endpoints, key_id)

    async def _passphrase(self, endpoints: list[KmipEndpoint], key_id: str) -> str:
        require(endpoints, "The subsystem has no KMIP server to fetch the passphrase from", errno.ENOKEY)
        try:
            return (await self.key(endpoints, key_id)).decode()
        except UnicodeDecodeError:
            raise GatewayError(errno.ENOKEY, f"KMIP key {key_id!r} is not text") from None

    def _fetch(self, endpoints: list[KmipEndpoint], key_id: str) -> bytes:
        failures = []
        for endpoint in endpoints:
            try:
                return self._ask(endpoint, key_id)
            except Exception as error:  # PyKMIP's exceptions have no common base.
                failures.append(f"{endpoint_text(endpoint.address, endpoint.port)}: {error}")
        raise GatewayError(errno.ENOKEY, f"No KMIP server gave key {key_id!r} ({'; '.join(failures)})")

    def _ask(self, endpoint: KmipEndpoint, key_id: str) -> bytes:
        # Imported here since it takes half a second, and few groups use it.
        from kmip.pie.client import ProxyKmipClient
        from kmip.services.kmip_protocol import KMIPProtocol

        authority, certificate, private_key = self._files(endpoint.server_name)
        # As with upstream, the server is trusted for its CA's signature, whatever name it carries.
        context = ssl.create_default_context(cafile=authority)
        context.check_hostname = False
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.load_cert_chain(certificate, private_key)
        address = (endpoint.address.strip("[]"), endpoint.port)
        # The library's own `open` has neither IPv6 nor a time-out setting, so it is given the socket.
        with socket.create_connection(address, _TIMEOUT_SEC) as plain, context.wrap_socket(plain) as connection:
            client = ProxyKmipClient(config_file=os.devnull)
            client.proxy.protocol = KMIPProtocol(connection)
            client._is_open = True
            return bytes(client.get(key_id).value)
