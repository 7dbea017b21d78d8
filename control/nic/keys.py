"""Keys, fetched each time that they are needed: from the operator's files, or from a KMIP server."""

import errno
import re
from pathlib import Path

from control.model import names
from control.model.config import Config
from control.model.errors import GatewayError, require
from control.model.records import KmipEndpoint
from control.nic.records import Access, Volume
from control.store.kmip import KeyServers

_MAX_KEY_FILE_BYTES = 4096
_KMIP_SERVER = re.compile(r"([^@/]+)@(\[.+\]|[^:]+)(?::([0-9]{1,5}))?")


def parse_xts_key(material: bytes, source: str) -> bytes:
    """Both halves, raw or in hexadecimal."""
    text = material.removeprefix(b"\xef\xbb\xbf").strip()
    key = bytes.fromhex(text.decode()) if re.fullmatch(rb"(?:[0-9a-fA-F]{2})+", text) else material
    require(len(key) in (32, 64), f"{source} is not 32 or 64 bytes, raw or in hexadecimal", errno.ENOKEY)
    require(key[: len(key) // 2] != key[len(key) // 2 :], f"The halves of {source} must differ", errno.ENOKEY)
    return key


def _kmip_endpoint(text: str) -> KmipEndpoint:
    if not (match := _KMIP_SERVER.fullmatch(text)):
        raise GatewayError(errno.EINVAL, f"[nic] kmip_servers: {text!r} is not NAME@ADDRESS[:PORT]")
    return KmipEndpoint("", match[1], match[2], *([int(match[3])] if match[3] else []))


class Keys:
    def __init__(self, config: Config) -> None:
        self._folder = Path(config.nic.key_dir).absolute()
        self._servers = KeyServers(config.kmip)
        self._endpoints = [_kmip_endpoint(text) for text in config.nic.kmip_servers.replace(",", " ").split()]

    def path(self, name: str) -> Path:
        """A client of the API can name no file outside the key folder."""
        plain = name.isprintable() and "/" not in name and not name.startswith(".")
        require(plain, f"A key is given as the name of a file in {self._folder} on the card")
        return self._folder / name

    def transport_keys(self, access: Access) -> dict[str, str]:
        """By the name of SPDK's parameter."""
        keys = {}
        for role in ("dhchap_key", "dhchap_ctrlr_key", "psk"):
            if name := getattr(access, role):
                keys[role] = self._read(name).decode("utf-8-sig", errors="replace").strip()
                if role == "psk":
                    names.check_psk(keys[role])
                else:
                    names.check_dhchap_key(f"The key in {name}", keys[role])
        return keys

    async def xts_key(self, volume: Volume) -> bytes:
        if volume.key_file:
            return parse_xts_key(self._read(volume.key_file), f"The key in {volume.key_file}")
        require(self._endpoints, "The agent has no [nic] kmip_servers to fetch the key from", errno.ENOKEY)
        return parse_xts_key(await self._servers.key(self._endpoints, volume.kmip_key), f"KMIP key {volume.kmip_key!r}")

    def _read(self, name: str) -> bytes:
        # The message leaves the name out, in case a key was given in its place.
        try:
            with self.path(name).open("rb") as file:
                return file.read(_MAX_KEY_FILE_BYTES)
        except OSError as error:
            raise GatewayError(errno.ENOKEY, f"Cannot read that key file in {self._folder}: {error.strerror}") from None
