"""Encryption of the keys in stored records."""

import base64
import binascii
import errno
import re
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec.structs import replace

from control.model.config import GatewaySection
from control.model.errors import GatewayError, require
from control.model.records import Host, Record, Secret, Subsystem
from control.model.state import Change, State

# What upstream stores in place of a subsystem key that it could not encrypt.
LOST_KEY = "<invalid>"

_KEY_BYTES = 32
_PEM = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(.+?)-----END", re.DOTALL)


class Vault:
    def __init__(self, config: GatewaySection) -> None:
        self._path = Path(config.encryption_key)
        self._enabled = config.enable_key_encryption
        self._going_back = config.use_upstream_cipher
        self._ciphers: tuple[Fernet, ...] = ()
        if self._path.is_file():
            self._ciphers = _derive(self._path)

    def seal(self, key: str, for_upstream: bool) -> Secret:
        """An upstream gateway stops on a secret that it cannot read, so while one runs its cipher is used."""
        if not key or not self._enabled:
            return Secret(key)
        require(self._ciphers, f"Keys are stored encrypted, and {self._path} (encryption_key) is missing", errno.ENOKEY)
        cipher = self._ciphers[for_upstream or self._going_back]
        return Secret(base64.b64encode(cipher.encrypt(key.encode())).decode(), encrypted=True)

    def reveal(self, secret: Secret) -> str:
        require(secret.text != LOST_KEY, "Its key was never stored: set it again", errno.ENOKEY)
        if not secret or not secret.encrypted:
            return secret.text
        for cipher in self._ciphers:
            if (key := _decrypt(cipher, secret)) is not None:
                return key
        raise GatewayError(errno.ENOKEY, f"Its key cannot be decrypted with {self._path} (encryption_key)")

    def migration(self, state: State) -> Change:
        """Seals again whatever is stored in clear text or under the cipher that is not in use."""
        put: list[Record] = []
        for subsystem in state.all(Subsystem):
            if (key := self._renewed(subsystem.dhchap)) != subsystem.dhchap:
                put.append(replace(subsystem, dhchap_key=key.text, key_encrypted=True))
        for host in state.all(Host):
            old = (host.tls, host.dhchap, host.controller)
            if (new := tuple(map(self._renewed, old))) != old:
                put.append(Host.with_secrets(host.subsystem_nqn, host.host_nqn, *new))
        return Change(put=tuple(put))

    def _renewed(self, secret: Secret) -> Secret:
        if not (secret and self._enabled and self._ciphers) or secret.text == LOST_KEY:
            return secret
        key = _decrypt(self._ciphers[not self._going_back], secret) if secret.encrypted else secret.text
        return secret if key is None else self.seal(key, for_upstream=False)


def _derive(path: Path) -> tuple[Fernet, Fernet]:
    """Our cipher, then upstream's, which uses only the first bytes: in an RSA key, nearly constant ones."""
    # The decoded block, since cephadm may turn the file's line breaks into spaces.
    block = _PEM.search(path.read_bytes())
    try:
        material = base64.b64decode(block[1]) if block else b""
    except binascii.Error:
        material = b""
    require(len(material) >= _KEY_BYTES, f"{path} (encryption_key) does not hold a PEM private key")
    ours = HKDF(SHA256(), _KEY_BYTES, salt=None, info=b"ceph-nvmeof stored secrets 1").derive(material)
    return Fernet(base64.urlsafe_b64encode(ours)), Fernet(base64.urlsafe_b64encode(material[:_KEY_BYTES]))


def _decrypt(cipher: Fernet, secret: Secret) -> str | None:
    try:
        return cipher.decrypt(base64.b64decode(secret.text)).decode()
    except (InvalidToken, ValueError):
        return None
