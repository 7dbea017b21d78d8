"""Syntax of the names, addresses and keys that clients send."""

import base64
import errno
import ipaddress
import re
import uuid
import zlib

from control.model.errors import GatewayError, require

ANY = "*"
DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
MAX_NQN_BYTES = 223

_MAPPED_PREFIX_BITS = 96
_UUID_NQN_PREFIX = "nqn.2014-08.org.nvmexpress:uuid:"
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# DH-HMAC-CHAP, TLS and cephx.
_KEY = re.compile(r"(DHHC-1|NVMeTLSkey-1):[0-9]{2}:[A-Za-z0-9+/=]{20,}:?|\bAQ[A-Za-z0-9+/]{36}==")
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST_NAME = re.compile(rf"{_LABEL}(\.{_LABEL})*")
_NQN = re.compile(rf"nqn\.[0-9]{{4}}-[0-9]{{2}}(\.(?=[A-Za-z]){_LABEL})+:.+")
_KEY_BYTES = {0: (32, 48, 64), 1: (32,), 2: (48,), 3: (64,)}

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def check_text(what: str, text: str, max_bytes: int = 255) -> None:
    require(len(text.encode()) <= max_bytes, f"{what} is longer than {max_bytes} bytes")
    require(text.isprintable(), f"{what} {text!r} holds a control character")


def check_key_part(what: str, text: str, max_bytes: int = 255) -> None:
    """For a name that becomes part of a stored key, where `_` is the separator."""
    require(text, f"{what} is missing")
    check_text(what, text, max_bytes)
    require("_" not in text, f"{what} {text!r} may not contain '_'")


def check_nqn(what: str, nqn: str, strict: bool) -> None:
    check_key_part(what, nqn, MAX_NQN_BYTES)
    require(nqn != DISCOVERY_NQN, f"{what} may not be the discovery NQN")
    require(nqn != ANY, f"{what} may not be '*'")
    if not strict:
        return
    if nqn.startswith(_UUID_NQN_PREFIX):
        require(_UUID.fullmatch(nqn.removeprefix(_UUID_NQN_PREFIX)), f"{what} {nqn!r} does not end in a UUID")
    else:
        require(_NQN.fullmatch(nqn), f"{what} {nqn!r} is not of the form nqn.YYYY-MM.reverse.domain:name")


def check_host_name(what: str, name: str) -> None:
    check_key_part(what, name, 253)
    require(_HOST_NAME.fullmatch(name), f"{what} {name!r} is not a valid host name")


def check_port(port: int) -> None:
    require(0 < port < 65536, f"Port {port} is not between 1 and 65535")


def parse_uuid(text: str) -> str:
    require(_UUID.fullmatch(text), f"{text!r} is not a UUID")
    require(uuid.UUID(text).int, "The UUID may not be all zeros")
    return text.lower()


def parse_address(text: str) -> Address:
    try:
        return ipaddress.ip_address(text.removeprefix("[").removesuffix("]"))
    except ValueError:
        raise GatewayError(errno.EINVAL, f"{text!r} is not an IP address") from None


def parse_network(text: str) -> Network:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise GatewayError(errno.EADDRNOTAVAIL, f"{text!r} is not a network mask such as 192.0.2.0/24") from None


def parse_networks(text: str) -> list[Network]:
    """Addresses and networks, separated by commas or spaces. An IPv4-mapped one stands for its IPv4 form."""
    networks: list[Network] = []
    for network in map(parse_network, text.replace(",", " ").split()):
        if isinstance(network, ipaddress.IPv6Network) and (mapped := network.network_address.ipv4_mapped):
            networks.append(ipaddress.IPv4Network((mapped, network.prefixlen - _MAPPED_PREFIX_BITS)))
        else:
            networks.append(network)
    return networks


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def without_keys(text: str) -> str:
    return _KEY.sub("<key>", text)


def check_dhchap_key(what: str, key: str) -> None:
    _check_interchange_key(what, key, "DHHC-1", (32, 48, 64))


def check_psk(key: str) -> None:
    _check_interchange_key("The PSK", key, "NVMeTLSkey-1", (32, 48))


def _check_interchange_key(what: str, key: str, prefix: str, sizes: tuple[int, ...]) -> None:
    """The message never quotes the key."""
    match = re.fullmatch(rf"{prefix}:0?([0-3]):([A-Za-z0-9+/]+={{0,2}}):", key)
    if not match or len(match[2]) % 4:
        raise GatewayError(errno.EINVAL, f"{what} is not of the form {prefix}:HASH:BASE64:")
    decoded = base64.b64decode(match[2])
    secret, checksum = decoded[:-4], decoded[-4:]
    require(len(secret) in sizes and len(secret) in _KEY_BYTES[int(match[1])], f"{what} has the wrong length")
    require(zlib.crc32(secret).to_bytes(4, "little") == checksum, f"{what} has a wrong checksum")
