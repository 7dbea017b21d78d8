"""Where Ceph's daemons run, as far as `profile rbd` caps reveal it. Calls block."""

import errno
from typing import Any

from control.model.errors import require
from control.store import admin_socket
from control.store.ceph import Cluster


def monitor_addresses(cluster: Cluster) -> list[str]:
    monitors = _ask(cluster, "mon dump")["mons"]
    return [address for monitor in monitors for address in _addresses(monitor["public_addrs"])]


def daemon_ports(cluster: Cluster) -> dict[str, list[int]]:
    """By address, where the monitors and the running OSDs listen."""
    osds = [osd for osd in _ask(cluster, "osd dump")["osds"] if osd["up"]]
    ports: dict[str, list[int]] = {}
    for daemon in (*_ask(cluster, "mon dump")["mons"], *osds):
        for entry in daemon["public_addrs"]["addrvec"][:1]:
            address, _, port = entry["addr"].rpartition(":")
            ports.setdefault(address.strip("[]"), []).append(int(port))
    return ports


def monitor_and_manager_hosts(cluster: Cluster) -> set[str]:
    """Host names, the standby managers' too."""
    # Not `node ls mon`, which asserts that the monitor's metadata is as new as its map: untrue just after a removal.
    monitors = {each["hostname"] for each in _ask(cluster, "mon metadata") if "hostname" in each}
    return monitors.union(_ask(cluster, "node ls", type="mgr"))


def active_manager_addresses(cluster: Cluster) -> list[str]:
    """The caps forbid `mgr dump`. But every client connects to the active manager, and can list its connections."""
    connections = admin_socket.connections(cluster.admin_socket, "mgr")
    return [address for each in connections for address in _addresses(each["peer"]["addr"])]


def _addresses(vector: dict[str, Any]) -> list[str]:
    return [entry["addr"].rpartition(":")[0] for entry in vector["addrvec"]]


def _ask(cluster: Cluster, prefix: str, **arguments: str) -> Any:
    answer = cluster.ask_monitor(prefix, **arguments)
    require(answer is not None, f"The monitor refuses {prefix!r}", errno.EIO)
    return answer
