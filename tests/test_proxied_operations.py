"""What Ceph's tools ask of the gateway as the holder of an image's lock."""

import subprocess

import pytest
from support.direct import KIB, MIB, lockers
from support.modelled import Layout, ModelledImage
from support.writer import Writer

SIZE = 24 * MIB


def lab_with(direct):
    return pytest.param(direct, marks=pytest.mark.lab(gateways=2, config={"spdk.direct_path": direct}))


@pytest.mark.long
@pytest.mark.parametrize("direct", [lab_with(True), lab_with(False)])
def test_a_flatten_ends_though_its_namespace_moves_away_and_back(lab, wait_for, direct):
    home, away = lab.gateways
    parent = ModelledImage(lab, "parent", Layout(), SIZE)
    parent.write(0, b"p" * SIZE)
    clone = ModelledImage(lab, "clone", Layout(object_bytes=4 * KIB), parent=parent)
    lab.rbd("config", "image", "set", clone.name, "rbd_concurrent_management_ops", 1)
    export = lab.export(image=clone.name, anagrpid=1)

    def wait_for_lock(gateway):
        wait_for(lambda: any(gateway.ceph_addr in address for *_, address in lockers(lab, clone.name)))

    with Writer(lab.multipath(export), export.nsid):
        wait_for_lock(home)
        flatten = lab.cleanups.enter_context(subprocess.Popen(["rbd", "flatten", clone.name], stderr=subprocess.PIPE))
        lab.cleanups.callback(flatten.kill)
        assert b"flatten" in flatten.stderr.read(len("\rImage flatten"))
        for drain, gateway in ((True, away), (False, home)):
            away.api.drain_gateway(gateway=home.host, drain=drain)
            wait_for_lock(gateway)
        assert flatten.poll() is None, "it ended too soon for this test"
        flatten.communicate(timeout=120)
    assert flatten.returncode == 0
    assert lab.image_bytes(clone.name)[MIB:] == parent.data[MIB:]
