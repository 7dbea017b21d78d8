"""A Ceph cluster with cephx. Its daemons run in the hosts' container, on the Ceph-side bridge."""

import json
import platform
import shutil
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import network
from .containers import HOSTS
from .machine import STATE, LabError, run, wait_until

POOL = "rbd"
GATEWAY_USER = "nvmeof"
ADDRESS = network.ipv4("ceph", network.HOSTS_NODE)
MONITOR = f"[v2:{ADDRESS}:3300]"
LIBRARIES = f"/usr/lib/{platform.machine()}-linux-gnu"
CAPS = {
    "mon.": {"mon": "allow *"},
    "client.admin": {"mon": "allow *", "osd": "allow *", "mgr": "allow *"},
    "mgr.a": {"mon": "allow profile mgr", "osd": "allow *"},
    f"client.{GATEWAY_USER}": {"mon": "profile rbd", "osd": "profile rbd"},
}
OSD_CAPS = {"mon": "allow profile osd", "osd": "allow *", "mgr": "allow profile osd"}

# Timers that bear on failover, such as paxos_propose_interval, keep Ceph's defaults.
CONFIG = """\
[global]
fsid = {fsid}
mon_host = {monitor}
keyring = /etc/ceph/keyring
erasure_code_dir = {libraries}/ceph/erasure-code
plugin_dir = {libraries}/ceph
osd_pool_default_size = {replicas}
osd_pool_default_min_size = 1
osd_pool_default_pg_num = 8
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0
[client.admin]
log_file =
"""
DAEMON_CONFIG = """\
run_dir = /lab/ceph
log_file = /lab/log/$name.log
public_addr = {address}
ms_bind_msgr1 = false
ms_async_op_threads = 1
"""
ROLE_CONFIG = {
    "mon": """\
mon_data = /lab/ceph/mon
mon_cluster_log_file = /lab/log/cluster.log
mon_allow_pool_size_one = true
mon_allow_pool_delete = true
mon_warn_on_pool_no_redundancy = false
mon_data_avail_warn = 1
mon_data_avail_crit = 0
auth_allow_insecure_global_id_reclaim = false
mgr_initial_modules =
""",
    "mgr": """\
mgr_data = /lab/ceph
mgr_module_path = /lab/ceph/no-modules
""",
    "osd": """\
osd_data = /lab/ceph/osd$id
osd_class_dir = {libraries}/rados-classes
osd_objectstore = {store}
# It counts the holes in objects too.
memstore_device_bytes = 1T
memstore_page_set = true
bluestore_block_size = 20G
osd_memory_target = 1G
osd_op_queue = wpq
osd_op_num_shards = 1
osd_op_num_threads_per_shard = 1
osd_enable_op_tracker = false
osd_crush_update_on_start = false
osd_class_update_on_start = false
osd_max_markdown_count = 1000
osd_fast_shutdown = false
debug_ms = 0/0
debug_osd = 0/0
""",
}


def _run(*command: str, stdin: str = "") -> str:
    return run(*HOSTS.enter(), *command, stdin=stdin)


def _make_keyring(osds: int) -> None:
    """Writes every key to one keyring, and the gateways' key alone to theirs."""
    entries = {}
    for entity, caps in (CAPS | {f"osd.{index}": OSD_CAPS for index in range(osds)}).items():
        lines = [f"[{entity}]", f"key = {_run('ceph-authtool', '--gen-print-key')}"]
        entries[entity] = "\n".join([*lines, *(f'caps {kind} = "{cap}"' for kind, cap in caps.items()), ""])
    (STATE / "etc/keyring").write_text("".join(entries.values()))
    (STATE / "gateway.keyring").write_text(entries[f"client.{GATEWAY_USER}"])


def _configure(osds: int, store: str) -> str:
    fsid = str(uuid.uuid4())
    text = CONFIG + "".join(f"[{role}]\n{DAEMON_CONFIG}{options}" for role, options in ROLE_CONFIG.items())
    values = {"monitor": MONITOR, "address": ADDRESS, "libraries": LIBRARIES, "replicas": min(osds, 2)}
    (STATE / "etc/ceph.conf").write_text(text.format(fsid=fsid, store=store, **values))
    # What cephadm hands a gateway: no more than how to find the monitors.
    client = f"[global]\nfsid = {fsid}\nmon_host = {MONITOR}\nerasure_code_dir = {LIBRARIES}/ceph/erasure-code\n"
    (STATE / "gateway.ceph.conf").write_text(client)
    return fsid


def _create_osd(index: int) -> None:
    identity = str(uuid.uuid4())
    (STATE / f"ceph/osd{index}").mkdir()
    _run("ceph", "osd", "new", identity, str(index))
    _run("ceph-osd", "-i", str(index), "--mkfs", "--osd-uuid", identity)
    start("osd", str(index))
    _run("ceph", "osd", "crush", "add", f"osd.{index}", "1", "root=default")


def create(osds: int, store: str) -> None:
    """Replaces any cluster by an empty one."""
    for program in ("ceph-osd", "ceph-mgr", "ceph-mon"):
        HOSTS.signal(signal.SIGKILL, HOSTS.find(program))
        wait_until(lambda program=program: not HOSTS.find(program), f"{program} to end")  # type: ignore[misc]
    shutil.rmtree(STATE / "ceph", ignore_errors=True)
    (STATE / "ceph/no-modules").mkdir(parents=True)
    fsid = _configure(osds, store)
    _make_keyring(osds)
    release = _run("ceph-mon", "--version").split()[2].partition(".")[0]
    features = ("--set-min-mon-release", release, "--enable-all-features")
    _run("monmaptool", "--create", "--fsid", fsid, "--addv", "a", MONITOR, *features, "/lab/ceph/monmap")
    _run("ceph-mon", "-i", "a", "--mkfs", "--monmap", "/lab/ceph/monmap")
    start("mon", "a")
    start("mgr", "a")
    with ThreadPoolExecutor() as pool:
        list(pool.map(_create_osd, range(osds)))
    _run("ceph", "osd", "pool", "create", POOL, "16")
    _run("timeout", "120", "rbd", "pool", "init", POOL)
    # The manager runs without its Python modules, which would take a core for many seconds at each start.
    _run("ceph", "health", "mute", "MGR_MODULE_ERROR", "--sticky")
    (STATE / "cluster.json").write_text(json.dumps({"osds": osds, "store": store}))


def shape() -> dict[str, object]:
    result: dict[str, object] = json.loads((STATE / "cluster.json").read_text())
    return result


def pids(kind: str, identity: str) -> list[int]:
    return HOSTS.find(f"ceph-{kind}", "-i", identity)


def start(kind: str, identity: str) -> None:
    if not pids(kind, identity):
        HOSTS.spawn(f"{kind}.{identity}", f"ceph-{kind}", "-i", identity, "--foreground")
        wait_until(lambda: pids(kind, identity), f"{kind}.{identity} to start", 30)


def act(kind: str, identity: str, action: str) -> None:
    if kind == "osd" and not (STATE / f"ceph/osd{identity}").exists():
        raise LabError(f"there is no OSD {identity}")
    if action == "start":
        start(kind, identity)
        return
    if action == "kill" and kind == "osd" and shape()["store"] == "memstore":
        action = "stop"  # memstore writes its contents out at a clean exit only, and cannot start without them.
    targets = pids(kind, identity)
    numbers = {"kill": signal.SIGKILL, "stop": signal.SIGTERM, "pause": signal.SIGSTOP, "resume": signal.SIGCONT}
    HOSTS.signal(numbers[action], targets)
    if action in ("kill", "stop"):
        HOSTS.signal(signal.SIGCONT, targets)
        wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in targets), f"{kind}.{identity} to end")
