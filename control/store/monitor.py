"""What the Ceph monitor knows of the group. It is empty unless cephadm or an administrator registered gateways."""

import functools
from dataclasses import dataclass

from control.model.names import DISCOVERY_NQN
from control.store.ceph import OUR_SERVICE_KEY, Cluster

# Our beacons have a listener under the discovery subsystem, and upstream's never do.
OUR_MARK = DISCOVERY_NQN

_STALLING_CHECKS = frozenset({"OSD_FULL", "POOL_FULL", "PG_AVAILABILITY", "SLOW_OPS"})


@dataclass(frozen=True)
class Registration:
    group_id: int
    location: str
    availability: str
    enabled: bool
    # It is available, and not one of ours.
    upstream: bool = False
    # Whether the monitor can tell us that; if not, ours never claim to be available.
    shows_listeners: bool = False
    epoch: int = 0


@functools.lru_cache(maxsize=1)
def _available_upstream(cluster: Cluster, _map_epoch: int) -> set[str] | None:
    answer = cluster.ask_monitor("nvme-gw listeners", pool=cluster.pool, group=cluster.group)
    if answer is None:
        return None
    by_subsystem = answer.get("Created listeners", {})
    everybody = {listener["gw_id"] for listeners in by_subsystem.values() for listener in listeners}
    return everybody - {listener["gw_id"] for listener in by_subsystem.get(OUR_MARK, ())}


def read_registrations(cluster: Cluster) -> dict[str, Registration]:
    answer = cluster.ask_monitor("nvme-gw show", pool=cluster.pool, group=cluster.group) or {}
    entries = answer.get("Created Gateways:", [])
    upstream = _available_upstream(cluster, answer["epoch"]) if entries else None
    return {
        entry["gw-id"]: Registration(
            group_id=int(entry["anagrp-id"]),
            location=entry.get("location", ""),
            availability=entry["Availability"],
            enabled=entry.get("admin state") != "DISABLED"
            and entry.get("disaster state") != "Disaster"
            and entry["Availability"] != "DELETING",
            upstream=entry["Availability"] == "AVAILABLE" if upstream is None else entry["gw-id"] in upstream,
            shows_listeners=upstream is not None,
            epoch=answer.get("GW-epoch", answer["epoch"]),
        )
        for entry in entries
    }


def read_unmarked_services(cluster: Cluster) -> dict[str, str]:
    """By name, the Ceph client of each gateway of the group in the service map that does not say that it is ours."""
    status = cluster.ask_monitor("status") or {}
    daemons = status.get("servicemap", {}).get("services", {}).get("nvmeof", {}).get("daemons", {})
    daemons.pop("summary", None)
    return {
        name: daemon["addr"]
        for name, daemon in daemons.items()
        if (daemon["metadata"].get("pool_name"), daemon["metadata"].get("group")) == (cluster.pool, cluster.group)
        and OUR_SERVICE_KEY not in daemon["metadata"]
    }


def is_ceph_unwell(cluster: Cluster) -> bool:
    """Whether some I/O is likely to be stuck, so that an image might not drain."""
    health = cluster.ask_monitor("health") or {}
    return not _STALLING_CHECKS.isdisjoint(health.get("checks", ()))
