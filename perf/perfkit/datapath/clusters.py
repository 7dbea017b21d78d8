"""What some suites need of Ceph."""

import json
from typing import Any

from support.lab import Lab
from support.waiting import wait_for

# Whether each has the optimizations of Ceph 20.
CODED_POOLS = {"ec": False, "ec-optimized": True}


def _ask_monitor(lab: Lab, prefix: str, **arguments: Any) -> None:
    """Spares the start of a `ceph` process."""
    status, _, message = lab.rados.mon_command(json.dumps({"prefix": prefix, **arguments}), b"")
    if status:
        raise SystemExit(f"ceph {prefix}: {message}")


def add_coded_pools(lab: Lab) -> None:
    # The monitor insists on BlueStore only for the sake of scrubbing.
    lab.ceph("tell", "mon.a", "config", "set", "mon_debug_no_require_bluestore_for_ec_overwrites", "true")
    profile = ["k=2", "m=1", "crush-failure-domain=osd"]
    _ask_monitor(lab, "osd erasure-code-profile set", name="two-one", profile=profile)
    for pool, optimized in CODED_POOLS.items():
        _ask_monitor(lab, "osd pool create", pool=pool, pg_num=8, pool_type="erasure", erasure_code_profile="two-one")
        _ask_monitor(lab, "osd pool set", pool=pool, var="allow_ec_overwrites", val="true")
        if optimized:
            _ask_monitor(lab, "osd pool set", pool=pool, var="allow_ec_optimizations", val="true")
    lab.rados.wait_for_latest_osdmap()


def require_secure_mode(lab: Lab) -> None:
    """The OSDs then accept no other, whatever a side would prefer."""
    _ask_monitor(lab, "config set", who="osd", name="ms_service_mode", value="secure")
    wait_for(lambda: "crc" not in lab.ceph("tell", "osd.*", "config", "get", "ms_service_mode"), "the OSDs to hear")
