"""Keys, certificates and a key server, made for one test."""

import base64
import contextlib
import datetime
import ipaddress
import os
import socket
import subprocess
import sys
import zlib

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from .waiting import wait_for


def _interchange(prefix, size):
    secret = os.urandom(size)
    return f"{prefix}:{base64.b64encode(secret + zlib.crc32(secret).to_bytes(4, 'little')).decode()}:"


def dhchap_key():
    return _interchange("DHHC-1:00", 32)


def tls_key():
    return _interchange("NVMeTLSkey-1:01", 32)


def certificate(key_path, cert_path, name, addresses=()):
    """Self-signed, as in a cephadm spec: each side trusts the other's certificate itself."""
    key = rsa.generate_private_key(65537, 2048)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    names = [x509.DNSName(name), *(x509.IPAddress(ipaddress.ip_address(address)) for address in addresses)]
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    cert = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(uses, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    cert_path.write_bytes(cert.public_bytes(pem))


class KeyServer:
    """PyKMIP's server on the hosts' address. `folder` is also the certificate folder that a gateway needs."""

    address, port = "192.0.2.1", 5696

    # PyKMIP still calls ssl.wrap_socket, which Python 3.12 removed.
    PROGRAM = """
import ssl, sys
from kmip.services.server import KmipServer

def wrap_socket(sock, **_):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="client_cert.pem")
    context.load_cert_chain("ca_cert.pem", "server_key.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)

ssl.wrap_socket = wrap_socket
folder = sys.argv[1]
with KmipServer(
    sys.argv[2], int(sys.argv[3]), f"{folder}/ca_cert.pem", f"{folder}/server_key.pem", f"{folder}/client_cert.pem",
    auth_suite="TLS1.2", config_path=None, log_path=f"{folder}/log", policy_path=f"{folder}/policies",
    database_path=f"{folder}/keys.db",
) as server:
    server.serve()
"""

    def __init__(self, folder):
        self.folder, self._process = folder, None
        (folder / "policies").mkdir(parents=True)
        certificate(folder / "server_key.pem", folder / "ca_cert.pem", "keys", [self.address])
        certificate(folder / "client_key.pem", folder / "client_cert.pem", "gateway")

    def start(self):
        command = [sys.executable, "-Wignore", "-c", self.PROGRAM, self.folder, self.address, str(self.port)]
        self._process = subprocess.Popen(command, cwd=self.folder, start_new_session=True)

        def listening():
            assert self._process.poll() is None, "the key server ended"
            with socket.create_connection((self.address, self.port)):
                return True

        wait_for(listening, ignore=OSError)

    def stop(self):
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, 9)
            self._process.wait()
            self._process = None

    def store(self, passphrase):
        """Returns the key's ID."""
        import ssl

        from kmip.core.enums import SecretDataType
        from kmip.pie.client import ProxyKmipClient
        from kmip.pie.objects import SecretData
        from kmip.services.kmip_protocol import KMIPProtocol

        context = ssl.create_default_context(cafile=self.folder / "ca_cert.pem")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.load_cert_chain(self.folder / "client_cert.pem", self.folder / "client_key.pem")
        plain = socket.create_connection((self.address, self.port))
        with context.wrap_socket(plain, server_hostname=self.address) as connection:
            client = ProxyKmipClient(config_file=os.devnull)
            client.proxy.protocol, client._is_open = KMIPProtocol(connection), True
            return client.register(SecretData(passphrase.encode(), SecretDataType.PASSWORD))
