"""This machine's network interfaces."""

import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from control.model.names import parse_address

_DUPLEX: dict[int, str] = {psutil.NIC_DUPLEX_FULL: "full", psutil.NIC_DUPLEX_HALF: "half"}


@dataclass(frozen=True)
class Interface:
    name: str
    up: bool
    speed_mbits: int
    duplex: str
    mac: str


def scan() -> dict[str, Interface]:
    """Each address that a listener could use, with its interface."""
    links = psutil.net_if_stats()
    found = {}
    for label, entries in psutil.net_if_addrs().items():
        if (link := links.get(name := label.partition(":")[0])) is None:
            continue
        mac = next((entry.address for entry in entries if entry.family == psutil.AF_LINK), "")
        duplex = _DUPLEX.get(link.duplex, "")
        for entry in entries:
            # A link-local IPv6 address needs a scope, which NVMe addresses cannot carry.
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address:
                found[str(parse_address(entry.address))] = Interface(name, link.isup, link.speed, duplex, mac)
    return found


def has_rdma_device() -> bool:
    return any(Path("/sys/class/infiniband").glob("*")) and Path("/dev/infiniband/rdma_cm").exists()


def reachable_through(address: str, interfaces: dict[str, Interface], preferred: str) -> list[str]:
    """The addresses at which hosts can now reach a listener. A wildcard stands for `preferred`, if that is ours."""
    parsed = parse_address(address)
    if not parsed.is_unspecified:
        # An address that no interface lists (all of 127/8, for one) works if it could be bound.
        return [address] if parsed.is_loopback or (address in interfaces and interfaces[address].up) else []
    candidates = [
        other
        for other in interfaces
        if parse_address(other).version == parsed.version and not parse_address(other).is_loopback
    ]
    return [other for other in ([preferred] if preferred in candidates else candidates) if interfaces[other].up]
