"""Values as people type and read them. Flags and YAML files share these parsers."""

import ipaddress
import re
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

MIB = 1 << 20
UNITS = "KMGTP"
ANY = "*"
KEEP_KEY = "-"
BOOLEANS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}


def integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\s*[+-]?[0-9]{1,30}\s*", text) or not low <= int(text) <= high:
            raise ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


positive = integer(1, 2**31 - 1)
natural = integer(0, 2**31 - 1)
nsid = integer(1, 2**32 - 1)
port = integer(1, 65535)
rate = integer(0, 2**64 - 1)


def boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(BOOLEANS)}")
    return BOOLEANS[text.lower()]


def size(text: str) -> int:
    """Returns bytes. A bare number counts MiB, and every unit is a power of 1024."""
    match = re.fullmatch(rf"([0-9]{{1,20}})\s*(?:([{UNITS}])(?:I?B)?|(B))?", text.strip().upper())
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a size: give a whole number and a unit, such as 512M or 20G")
    count = int(match[1]) << (0 if match[3] else 10 * (UNITS.index(match[2] or "M") + 1))
    if not 0 < count < 2**64:
        raise ArgumentTypeError(f"size {text} must be above 0 and below 16384P")
    if count % MIB:
        raise ArgumentTypeError(f"size {text} must be a whole number of MiB")
    return count


def exact_size(count: int) -> str:
    """The inverse of `size`."""
    power = max(power for power in range(len(UNITS) + 1) if count % 1024**power == 0)
    return f"{count >> 10 * power}{('B' + UNITS)[power]}"


def rounded_size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(UNITS))
    number = f"{count / 1024**power:.1f}".removesuffix(".0")
    return f"{number} {UNITS[power - 1]}iB" if power else f"{number} Bytes"


def read_file(path: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None


def key(text: str) -> str:
    """A key, or @FILE that holds it, which keeps it out of the process list and the shell's history."""
    if text.startswith("@"):
        text = read_file(text[1:]).decode("utf-8-sig", errors="replace").strip()
    if not text:
        raise ArgumentTypeError("a key cannot be empty")
    return text


def name(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("a name cannot be empty")
    return text


def host_name(text: str) -> str:
    label = r"[^\W_](?:(?:[^\W_]|-){0,61}[^\W_])?"
    if len(text) > 253 or not re.fullmatch(rf"{label}(?:\.{label})*", text):
        raise ArgumentTypeError(f"{text!r} is not a host name")
    return text


def ip_address(text: str) -> str:
    address = text.removeprefix("[").removesuffix("]")
    try:
        ipaddress.ip_address(address)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not an IP address") from None
    return address


def family(address: str) -> str:
    return "ipv6" if ":" in address else "ipv4"


def bracketed(address: str) -> str:
    return f"[{address}]" if ":" in address and not address.startswith("[") else address


def endpoint(address: str, port: int | None) -> str:
    return f"{bracketed(address)}:{port}" if port else bracketed(address)
