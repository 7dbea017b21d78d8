"""Deriving a LUKS key takes seconds and up to 1 GiB. No other image waits for it, and only one runs at a time."""

import concurrent.futures
import errno
import re
from pathlib import Path

import pytest
import rbd
from support.direct import BLOCK, MIB, Disk
from support.gateway import ApiError
from support.management import served, size_seen
from support.nvme import Controller
from support.roster import incarnations
from support.sampling import sampling, timing
from support.waiting import wait_for

CONFIG = {"kmip.cert_dir": "/lab/shared/{server_name}"}
DATA = b"plain text here!" * 32

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


def subsystem_with_keys(lab, key_server):
    nqn = lab.subsystem()
    lab.gateway.cli("subsystem", "add_kmip_server_endpoint", "-n", nqn, "-s", "keys", "-a", key_server.address)
    return nqn


def add(lab, nqn, name, layers, **fields):
    entries = [{"format": kind, "key_id": key_id} for kind, key_id in layers]
    return lab.gateway.api.namespace_add(
        subsystem_nqn=nqn,
        rbd_pool_name=lab.pool,
        rbd_image_name=name,
        encryption_entries=entries,
        block_size=BLOCK,
        **fields,
    ).nsid


def status_field(pid, name):
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"\n{name}:")[2].split()[0])


@pytest.mark.lab(gateways=2, config=CONFIG)
def test_no_other_image_waits_for_a_key_and_a_takeover_needs_none(lab, key_server):
    nqn = subsystem_with_keys(lab, key_server)
    rbd.RBD().create(lab.ioctx, "parent", 32 * MIB)
    with lab.image("parent") as parent:
        parent.encryption_format(rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "first")
        parent.write(DATA, 0)
        parent.create_snap("base")
    rbd.RBD().clone(lab.ioctx, "parent", "base", lab.ioctx, "clone", clone_format=2)
    with lab.image("clone") as clone:
        clone.encryption_format(rbd.RBD_ENCRYPTION_FORMAT_LUKS1, "second")
    lab.rbd("create", "--size=16M", "plain")
    plain, before = Disk(lab, "plain", anagrpid=2), incarnations(lab)
    layers = [("luks1", key_server.store("second")), ("luks1", key_server.store("first"))]

    # A Compare always takes librbd.
    with timing(lambda: plain.host.compare(plain.nsid, 0, bytes(BLOCK))) as waits:
        nsid = add(lab, nqn, "clone", layers, anagrpid=1)
        host = served(lab, lab.gateway.addr, nqn, nsid)
        with Controller(lab.gateways[1].addr, nqn) as standby:
            wait_for(lambda: standby.namespaces() == [nsid], timeout_s=60)
    assert max(waits) < 1
    assert host.read(nsid, 0, 1) == DATA and incarnations(lab) == before

    key_server.stop()
    lab.gateway.kill()
    assert served(lab, lab.gateways[1].addr, nqn, nsid).read(nsid, 0, 1) == DATA


@pytest.mark.lab(config=CONFIG)
def test_one_key_is_derived_at_a_time_in_the_whole_gateway(lab, key_server):
    nqn, layers = subsystem_with_keys(lab, key_server), [("luks2", key_server.store("passphrase"))]
    target = lab.gateway.target_pid
    processes = target, status_field(target, "PPid")

    def resident_mib():
        return sum(status_field(pid, "VmRSS") for pid in processes) >> 10

    idle = resident_mib()
    with sampling(resident_mib) as alone:
        first = add(lab, nqn, "secret", layers, create_image=True, size=32 * MIB)
        host = served(lab, lab.gateway.addr, nqn, first)
    for name in "ab":
        lab.rbd("cp", "--no-progress", "secret", name)
    with sampling(resident_mib) as together, concurrent.futures.ThreadPoolExecutor() as pool:
        resize = pool.submit(lab.gateway.api.namespace_resize, subsystem_nqn=nqn, nsid=first, new_size=48)
        for nsid in pool.map(lambda name: add(lab, nqn, name, layers), "ab"):
            served(lab, lab.gateway.addr, nqn, nsid)
        resize.result()
    assert size_seen(host, first) == 48 * MIB
    assert max(together) - idle < 1.5 * (max(alone) - idle)
    assert resident_mib() - idle < 128


def test_a_key_that_would_pass_the_memory_limit_is_not_derived(lab, key_server):
    lab.gateway.start(CONFIG, memory_mib=1024)
    nqn, layers = subsystem_with_keys(lab, key_server), [("luks2", key_server.store("passphrase"))]
    rbd.RBD().create(lab.ioctx, "costly", 32 * MIB)
    with lab.image("costly") as image:
        image.encryption_format(rbd.RBD_ENCRYPTION_FORMAT_LUKS2, "passphrase")
    with lab.image("costly") as image:
        # The real cost depends on the speed of this machine.
        image.write(re.sub(rb'"memory":\d+', b'"memory":1024000', image.read(4096, 4096)), 4096)
    before = incarnations(lab)
    with pytest.raises(ApiError, match="takes 1024 MiB") as refusal:
        add(lab, nqn, "new", layers, create_image=True, size=32 * MIB)
    assert refusal.value.status == errno.ENOMEM
    with pytest.raises(ApiError, match="takes 1000 MiB"):
        add(lab, nqn, "costly", layers)
    assert lab.rbd("ls").split() == ["costly"] and incarnations(lab) == before
