"""Volumes as ceph-csi makes them: each in a subsystem of its own."""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from .gateway import Gateway
from .lab import MIB, Lab
from .nvme import HOST_NQN


def volume_nqn(number: int) -> str:
    return f"nqn.2016-06.io.ceph:subsystem.0001-0009-rook-ceph-0000000000000003-{number:036d}"


def add_volume(gateways: list[Gateway], number: int) -> tuple[float, float]:
    """Returns the seconds that the namespace took, and those of all its calls."""
    api, nqn, began = gateways[0].api, volume_nqn(number), time.monotonic()
    api.create_subsystem(subsystem_nqn=nqn, enable_ha=True, no_group_append=True)
    for gateway in gateways:
        api.create_listener(nqn=nqn, host_name=gateway.host, traddr=gateway.addr, trsvcid=4420)
    api.add_host(subsystem_nqn=nqn, host_nqn=HOST_NQN)
    image = {"rbd_pool_name": Lab.pool, "rbd_image_name": f"volume{number}", "create_image": True, "size": MIB}
    adding = time.monotonic()
    api.namespace_add(subsystem_nqn=nqn, block_size=512, **image)
    return time.monotonic() - adding, time.monotonic() - began


def add_volumes(gateways: list[Gateway], numbers: Iterable[int]) -> None:
    with ThreadPoolExecutor(64) as pool:
        list(pool.map(lambda number: add_volume(gateways, number), numbers))
