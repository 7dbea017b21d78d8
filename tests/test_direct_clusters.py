"""The direct path against clusters unlike the lab's: IPv6, secure mode, short-lived tickets and an older release."""

import shutil
import time
from pathlib import Path

import pytest
import rados
from support.differential import run_differential
from support.direct import BLOCK, Disk, create_image
from support.gateway import Gateway
from support.lab import CLIENT_OPTIONS
from support.waiting import wait_for

pytestmark = pytest.mark.lab(gateways=0)
IPV4, IPV6 = "198.51.100.11", "[2001:db8:2::11]"  # Node 1's.
ONLY_IPV6 = "ms_bind_ipv6 = true", "ms_bind_ipv4 = false"


@pytest.fixture
def use_cluster(lab, monkeypatch):
    """Starts a cluster on node 1, and points the lab's tools and a gateway at it. Returns its version."""

    def use(address, *config, image="lab-tools"):
        folder, node = lab.shared / "other", Gateway(1)
        script = shutil.copy(Path(__file__).parent / "data/other-ceph", lab.shared)
        node.start({}, image=image, command=[script, str(folder), address, *config])
        lab.cleanups.callback(node.kill)
        wait_for(lambda: (folder / "ready").exists() or not node.running, "the other cluster", 120)
        assert node.running, node.logs()
        monkeypatch.setenv("CEPH_CONF", str(folder / "ceph.conf"))
        client = lab.cleanups.enter_context(rados.Rados(conffile=str(folder / "ceph.conf"), conf=CLIENT_OPTIONS))
        monkeypatch.setattr(lab, "rados", client)
        monkeypatch.setattr(lab, "ioctx", lab.cleanups.enter_context(client.open_ioctx(lab.pool)))
        lab.cleanups.callback(lab.add_gateway({"ceph.config_file": folder / "ceph.conf"}).kill)
        return (folder / "ready").read_text().split()[2]

    return use


@pytest.mark.long
def test_ipv6(lab, use_cluster):
    use_cluster(IPV6, *ONLY_IPV6)
    run_differential(lab, seed=6, rounds=6, generations=1)


@pytest.mark.long
def test_ceph_18(lab, use_cluster):
    assert use_cluster(IPV4, image="ceph-trixie").startswith("18.")
    run_differential(lab, seed=18, rounds=12, generations=2)


@pytest.mark.long
@pytest.mark.parametrize("setting", ["ms_client_mode", "ms_service_mode"])
def test_secure_mode(lab, use_cluster, setting):
    use_cluster(IPV4, f"{setting} = secure")
    run_differential(lab, seed=12, rounds=6, generations=3)


@pytest.mark.long
def test_new_connections_use_renewed_tickets(lab, use_cluster):
    use_cluster(IPV4, "auth_service_ticket_ttl = 20", "auth_mon_ticket_ttl = 20", "osd_max_markdown_count = 99")
    disk = Disk(lab, create_image(lab, "image"))
    for number in range(1, 9):
        disk.write_until_direct(bytes([number]) * BLOCK, 0)
        time.sleep(8)  # The passing of time is the subject.
        lab.ceph("osd", "down", "0")
        assert disk.read_until_direct(0, BLOCK) == bytes([number]) * BLOCK
