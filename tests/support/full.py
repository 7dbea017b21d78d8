"""A pool at its quota, or a cluster past its full ratio."""

import contextlib

from .waiting import wait_for

RATIOS = {"nearfull": "0.85", "backfillfull": "0.9", "full": "0.95"}


def is_full(lab, pool):
    (found,) = (each for each in lab.ceph_json("osd", "dump")["pools"] if each["pool_name"] == pool)
    return "full" in found["flags_names"].split(",")


@contextlib.contextmanager
def full(lab, pool=None, cause="quota", unaware=()):
    """A quota needs a pool that holds something. Ceph takes some seconds to notice either cause, and its end."""
    pool = pool or lab.pool
    # Each setting, its value for a full pool, and its default. An OSD goes by the highest of the three ratios.
    settings = {
        "quota": [(f"pool set-quota {pool} max_objects", "1", "0")],
        "ratio": [(f"set-{name}-ratio", "0.00000001", default) for name, default in RATIOS.items()],
    }[cause]
    for setting, value, _ in settings:
        lab.ceph("osd", *setting.split(), value)
    try:
        wait_for(lambda: is_full(lab, pool), "the pool to be full", timeout_s=60, interval_s=0.3)
        for gateway in lab.gateways:
            if gateway not in unaware:
                gateway.spdk("rbd_wait_for_osdmap")
        yield
    finally:
        for setting, _, default in reversed(settings):
            lab.ceph("osd", *setting.split(), default)
    wait_for(lambda: not is_full(lab, pool), "the pool to have room", timeout_s=60, interval_s=0.3)
