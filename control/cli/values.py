"""Values as people type and read them. Flags and YAML files share these parsers."""

import ipaddress
import math
import re
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path

MIB = 1 << 20
UNITS = "KMGTP"
ANY = "*"
KEEP_KEY = "-"
# A number with no unit counts MiB. Above this it is far more likely to have been meant as bytes.
MOST_BARE_MIB = 10**7
LONGEST_FILE = 16 * MIB
LONGEST_KEY_FILE = 4096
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
    """Returns bytes. Every unit is a power of 1024, and a fraction is rounded up to a whole MiB."""
    match = re.fullmatch(rf"([0-9]{{1,20}}(\.[0-9]{{1,20}})?)\s*([{UNITS}]I?B?|B)?", text.strip().upper())
    if not match or (match[2] and match[3] in (None, "B")):
        raise ArgumentTypeError(f"{text!r} is not a size: give a number and a unit, such as 512M, 20G or 1.5T")
    number, fraction, unit = match.groups()
    if not unit and int(number) > MOST_BARE_MIB:
        meaning = rounded_size(int(number) * MIB)
        raise ArgumentTypeError(f"size {number} needs a unit: {number}B is bytes, and {number}M is {meaning}")
    exact = Fraction(number) * 1024 ** ("B" + UNITS).index((unit or "M")[0])
    count = math.ceil(exact / MIB) * MIB if fraction else int(exact)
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


def read_file(path: str, most_bytes: int = LONGEST_FILE) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).expanduser().open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > most_bytes:
        raise ArgumentTypeError(f"{path} is longer than {rounded_size(most_bytes)}")
    return content


def key(text: str) -> str:
    """A key, or @FILE that holds it, which keeps it out of the process list and the shell's history."""
    if text.startswith("@"):
        text = read_file(text[1:], LONGEST_KEY_FILE).decode("utf-8-sig", errors="replace").strip()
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


def seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]{1,6})?)\s*([smh]?)", text.strip())
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a time such as 30, 2.5s or 10m")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def servers(text: str) -> list[tuple[str, int | None]]:
    """Addresses or host names, separated by commas or spaces. Each may have a port."""
    found: list[tuple[str, int | None]] = []
    for entry in text.replace(",", " ").split():
        match = re.fullmatch(r"(\[.*\]|[^:]+):([^:]*)", entry)
        found.append((match[1], port(match[2])) if match else (entry, None))
    if not found:
        raise ArgumentTypeError("give at least one address")
    return found


def family(address: str) -> str:
    return "ipv6" if ":" in address else "ipv4"


def bracketed(address: str) -> str:
    return f"[{address}]" if ":" in address and not address.startswith("[") else address


def endpoint(address: str, port: int | None) -> str:
    return f"{bracketed(address)}:{port}" if port else bracketed(address)
