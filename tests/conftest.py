"""Fixtures for tests that need the lab: see docs/lab.md."""

import os
from pathlib import Path

import pytest
from support import waiting
from support.credentials import KeyServer

TIMEOUT_S = 300
pytest_plugins = ["support.scene"]


def pytest_configure(config):
    config.addinivalue_line("markers", "lab(gateways=1, osds=1, store='memstore', config=None, release=''): its shape")


def _shape(item):
    shape = {}
    for marker in reversed(list(item.iter_markers("lab"))):
        shape |= marker.kwargs
    return shape


def pytest_collection_modifyitems(items):
    """Tests that share a kind of cluster run together."""
    items.sort(key=lambda item: (_shape(item).get("osds", 1), _shape(item).get("store", "memstore") != "memstore"))
    for item in items:
        if not item.get_closest_marker("timeout") and not item.get_closest_marker("long"):
            item.add_marker(pytest.mark.timeout(TIMEOUT_S))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    lab = getattr(item, "funcargs", {}).get("lab")
    if report.failed and lab:
        lab.disturb_cluster()
        for gateway in lab.gateways:
            report.sections.append((f"{gateway} log", "\n".join(gateway.logs().splitlines()[-40:])))
    return report


@pytest.fixture
def wait_for():
    return waiting.wait_for


@pytest.fixture(scope="session")
def session_lab():
    """The lab as the last test left it. A module that shares one set-up calls `reset` on this itself."""
    if "NVMEOF_LAB_SERVICE" not in os.environ:
        pytest.fail("this test needs the lab: run it with `deploy/lab test`", pytrace=False)
    from support.lab import Lab  # Unit tests run without Ceph's bindings.

    lab = Lab()
    yield lab
    lab.close()


@pytest.fixture
def lab(session_lab, request):
    session_lab.reset(**_shape(request.node))
    with session_lab.cleanups:
        yield session_lab


@pytest.fixture
def guest(lab):
    from support.guest import Guest

    guest = Guest()
    yield guest
    guest.reset()


@pytest.fixture
def ceph_in_guest(lab, guest):
    """Routes the guest to Ceph, which runs in the hosts' network namespace, and makes it an administrator."""
    (lab.shared / "keyring").write_text(lab.ceph("auth", "get", "client.admin"))
    settings = Path("/etc/ceph/ceph.conf").read_text()
    (lab.shared / "ceph.conf").write_text(f"{settings}\n[client.admin]\nkeyring = /lab/shared/keyring\n")
    guest.run("ip route add 198.51.100.0/24 via 192.0.2.1; mkdir -p /etc/ceph; cp /lab/shared/ceph.conf /etc/ceph/")
    yield
    guest.power_off()


@pytest.fixture
def key_server(lab):
    server = KeyServer(lab.shared / "keys")
    try:
        server.start()
        yield server
    finally:
        server.stop()
