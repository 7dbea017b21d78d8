"""Encryption of the keys in stored records."""

import base64
import binascii
import contextlib
import errno
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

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
_ID_BYTES = 8
_PEM = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(.+?)-----END", re.DOTALL)


class _Key(NamedTuple):
    # It tells nothing of the key.
    id: str
    # Ours, then upstream's.
    ciphers: tuple[Fernet, Fernet]


class Vault:
    """The key file may hold several keys, the newest first. Any of them decrypts."""

    def __init__(self, config: GatewaySection, group_keys: Callable[[], list[tuple[str, ...]]]) -> None:
        """`group_keys` gives the `key_ids` of each gateway of the group, running or not."""
        self._path = Path(config.encryption_key)
        self._enabled = config.enable_key_encryption
        self._going_back = config.use_upstream_cipher
        self._group_keys = group_keys
        self._text: bytes | None = None
        self._keys: list[_Key] = []
        # With those that have left the file: an edit that comes too early must not throw hosts out.
        self._known: dict[str, _Key] = {}
        self.reload()

    def reload(self) -> None:
        """A file that is missing or unsound changes nothing."""
        try:
            text = self._path.read_bytes() if self._path.is_file() else self._text
        except OSError as error:
            raise GatewayError(errno.EIO, f"Cannot read {self._path} (encryption_key): {error.strerror}") from None
        if text is not None and text != self._text:
            self._keys, self._text = _derive_all(self._path, text), text
            self._known |= {key.id: key for key in self._keys}

    @property
    def key_ids(self) -> tuple[str, ...]:
        return tuple(key.id for key in self._keys)

    @property
    def is_on(self) -> bool:
        return self._enabled and bool(self._keys)

    def _shared_key(self) -> _Key:
        """The newest that all gateways have. Failing that the oldest, which the first release will have."""
        held = self._group_keys()
        return next((key for key in self._keys if all(key.id in ids for ids in held)), self._keys[-1])

    def seal(self, key: str, for_upstream: bool) -> Secret:
        """An upstream gateway stops on a secret that it cannot read, so while one runs its cipher is used."""
        if not key or not self._enabled:
            return Secret(key)
        require(self._keys, f"Keys are stored encrypted, and {self._path} (encryption_key) is missing", errno.ENOKEY)
        cipher = self._keys[-1].ciphers[1] if for_upstream else self._shared_key().ciphers[self._going_back]
        return Secret(base64.b64encode(cipher.encrypt(key.encode())).decode(), encrypted=True)

    def reveal(self, secret: Secret) -> str:
        require(secret.text != LOST_KEY, "Its key was never stored: set it again", errno.ENOKEY)
        if not secret or not secret.encrypted:
            return secret.text
        if (key := _decrypt((each for key in self._known.values() for each in key.ciphers), secret)) is None:
            raise GatewayError(errno.ENOKEY, f"Its key cannot be decrypted with {self._path} (encryption_key)")
        return key

    def migration(self, state: State) -> Change:
        """Seals again what is in clear text, under the other cipher, or under a key that all gateways have demoted."""
        if not self.is_on:
            return Change()
        newest = self._keys[0]
        outdated = [key.ciphers[not self._going_back] for key in self._known.values()]
        if all(ids[:1] == (newest.id,) for ids in self._group_keys()):
            outdated += [key.ciphers[self._going_back] for key in self._known.values() if key.id != newest.id]
        # Upstream's cipher is the same for most RSA keys.
        in_use = [self._shared_key().ciphers[self._going_back]]

        def renewed(secret: Secret) -> Secret:
            if not secret or secret.text == LOST_KEY:
                return secret
            key = _decrypt(outdated, secret) if secret.encrypted else secret.text
            return secret if key is None or _decrypt(in_use, secret) else self.seal(key, for_upstream=False)

        put: list[Record] = []
        for subsystem in state.all(Subsystem):
            if (key := renewed(subsystem.dhchap)) != subsystem.dhchap:
                put.append(replace(subsystem, dhchap_key=key.text, key_encrypted=True))
        for host in state.all(Host):
            old = (host.tls, host.dhchap, host.controller)
            if (new := tuple(map(renewed, old))) != old:
                put.append(Host.with_secrets(host.subsystem_nqn, host.host_nqn, *new))
        return Change(put=tuple(put))

    def audit(self, state: State) -> tuple[int, list[str]]:
        """How many secrets are stored, and whose are not under the newest key."""
        owned = [(each.subsystem_nqn, each.dhchap) for each in state.all(Subsystem)]
        for host in state.all(Host):
            owned += [
                (f"{host.subsystem_nqn}/{host.host_nqn}", key) for key in (host.tls, host.dhchap, host.controller)
            ]
        stored = [(owner, secret) for owner, secret in owned if secret and secret.text != LOST_KEY]
        return len(stored), sorted({owner for owner, secret in stored if not _decrypt(self._keys[0].ciphers, secret)})


def _derive_all(path: Path, text: bytes) -> list[_Key]:
    # The decoded blocks, since cephadm may turn the file's line breaks into spaces.
    try:
        materials = [base64.b64decode(block) for block in _PEM.findall(text)]
    except binascii.Error:
        materials = []
    sound = materials and all(len(each) >= _KEY_BYTES for each in materials)
    require(sound, f"{path} (encryption_key) does not hold a PEM private key")
    return [_derive(material) for material in materials]


def _derive(material: bytes) -> _Key:
    """Upstream's cipher uses only the first bytes: in an RSA key, nearly constant ones."""
    ours = HKDF(SHA256(), _KEY_BYTES, salt=None, info=b"ceph-nvmeof stored secrets 1").derive(material)
    key_id = HKDF(SHA256(), _ID_BYTES, salt=None, info=b"ceph-nvmeof key id 1").derive(material).hex()
    return _Key(
        key_id, (Fernet(base64.urlsafe_b64encode(ours)), Fernet(base64.urlsafe_b64encode(material[:_KEY_BYTES])))
    )


def _decrypt(ciphers: Iterable[Fernet], secret: Secret) -> str | None:
    for cipher in ciphers:
        with contextlib.suppress(InvalidToken, ValueError):
            return cipher.decrypt(base64.b64decode(secret.text)).decode()
    return None
