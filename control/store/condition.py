"""What Ceph says of its own condition. Calls block."""

from typing import Any

from control.store import admin_socket
from control.store.ceph import Cluster


def osd_map(cluster: Cluster) -> dict[str, Any]:
    return cluster.ask_monitor("osd dump") or {}


def full_pools(cluster: Cluster) -> set[str]:
    pools = cluster.ask_monitor("osd pool ls", detail="detail") or ()
    return {pool["pool_name"] for pool in pools if "full" in pool["flags_names"].split(",")}


def inactive_placement_groups(cluster: Cluster) -> dict[str, int]:
    """How many there are in each state. Ceph's own health check names them only after a minute."""
    states = (cluster.ask_monitor("status") or {}).get("pgmap", {}).get("pgs_by_state", ())
    return {each["state_name"]: each["count"] for each in states if "active" not in each["state_name"].split("+")}


def awaited_osds(cluster: Cluster) -> dict[str, int]:
    """By object, the OSD that has yet to answer the control plane. Only our own client is asked."""
    requests = admin_socket.ask(cluster.admin_socket, "objecter_requests")["ops"]
    return {each["object_id"]: each["osd"] for each in requests if each["osd"] >= 0}
