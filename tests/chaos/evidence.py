"""What a failed run leaves behind: the logs, and where each layer has requests waiting."""

import functools
import json
import shutil
from pathlib import Path

from support.commands import ask_admin_socket

from .cluster import OSDS

FOLDER = Path("perf/results/chaos")
STUCK_MS = 2000
SHOWN = 8


def prepare(lab):
    """Gives the Ceph clients of targets that start from now on an admin socket each."""
    lab.ceph("config", "set", "client.nvmeof", "admin_socket", "/var/tmp/target.$cctid.asok")


def _sources(cluster, gateways):
    """Yields a name, a way to get that state, and a way to list what is amiss in it."""

    def nothing(state):
        return []

    def old_ops(state):
        return [op for op in state["ops"] if op["age"] * 1000 > STUCK_MS]

    def unclean(pgs):
        return [(pg["pgid"], pg["state"], pg["acting"]) for pg in pgs if pg["state"] != "active+clean"]

    yield "OSD map", functools.partial(cluster.command, "osd dump"), nothing
    yield "PGs", cluster.pgs, unclean
    for index in range(OSDS + 1):
        yield f"osd.{index} requests", functools.partial(cluster.ask_osd, index, "dump_ops_in_flight"), old_ops
    for gateway in gateways:
        call = functools.partial(gateway.spdk, timeout_s=10)
        yield f"{gateway} stuck", functools.partial(call, "bdev_rbd_get_stuck", age_ms=STUCK_MS), list
        yield f"{gateway} images", functools.partial(call, "bdev_rbd_get_images"), nothing
        yield f"{gateway} OSD events", functools.partial(call, "gateway_get_osd_events"), nothing
        for path in (gateway.directory / "run").glob("target.*.asok"):
            yield f"{gateway} {path.stem}", functools.partial(_client_requests, path), old_ops


def _client_requests(path):
    try:
        return ask_admin_socket(path, "objecter_requests")
    except ConnectionRefusedError:  # An earlier target left it.
        return {"ops": []}


def report_state(cluster, gateways):
    """Saves all of it, and prints what is amiss."""
    state = {}
    for name, fetch, amiss in _sources(cluster, gateways):
        try:
            state[name] = fetch()
            found = amiss(state[name])
        except Exception as error:  # The fault may still be in force.
            found = [f"no answer: {error!r}"]
        if found:
            print(f"{name} ({len(found)}):", *map(json.dumps, found[:SHOWN]), sep="\n  ", flush=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "state.json").write_text(json.dumps(state, indent=1))


def save_logs(gateways):
    shutil.copytree("/lab/log", FOLDER / "ceph", dirs_exist_ok=True)
    for gateway in gateways:
        (FOLDER / f"{gateway}.log").write_text(gateway.logs())
