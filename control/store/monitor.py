"""What the Ceph monitor knows of the group. It is empty unless cephadm or an administrator registered gateways."""

from dataclasses import dataclass

from control.store.ceph import Cluster


@dataclass(frozen=True)
class Registration:
    group_id: int
    location: str
    availability: str
    enabled: bool


def read_registrations(cluster: Cluster) -> dict[str, Registration]:
    answer = cluster.ask_monitor("nvme-gw show", pool=cluster.pool, group=cluster.group) or {}
    return {
        entry["gw-id"]: Registration(
            group_id=int(entry["anagrp-id"]),
            location=entry.get("location", ""),
            availability=entry["Availability"],
            enabled=entry.get("admin state") != "DISABLED"
            and entry.get("disaster state") != "Disaster"
            and entry["Availability"] != "DELETING",
        )
        for entry in answer.get("Created Gateways:", [])
    }
