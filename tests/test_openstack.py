"""OpenStack's own connector, os-brick, on the guest."""

import json
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

MIB = 1 << 20


@pytest.mark.long
@pytest.mark.lab(gateways=2)
def test_os_brick_attaches_extends_and_detaches_a_multipath_volume(lab, guest, wait_for):
    export = lab.export(8 * MIB, nqn=lab.subsystem(host=guest.host_nqn), wait=False)
    courier = lab.add_gateway(image="os-brick", command=("cp", "-r", "/os-brick", lab.shared))
    wait_for(lambda: not courier.running, "os-brick to be copied")
    program = shutil.copy(Path(__file__).parent / "data/nova-compute.py", lab.shared)
    portals = [(gateway.addr, "4420", "tcp") for gateway in export.gateways]
    properties = json.dumps({"target_nqn": export.nqn, "portals": portals, "vol_uuid": export.uuid})

    def paths():
        lists = (gateway.api.list_connections(subsystem=export.nqn).connections for gateway in export.gateways)
        return sum(each.connected for connections in lists for each in connections)

    script = f"PYTHONPATH={lab.shared}/os-brick python3 {program} {lab.shared} {shlex.quote(properties)}"
    nova = ThreadPoolExecutor(1).submit(guest.run, script)
    wait_for(lambda: nova.result() if nova.done() else (lab.shared / "attached").exists(), "the attachment", 600)
    assert paths() == 2
    lab.gateway.api.namespace_resize(subsystem_nqn=export.nqn, nsid=export.nsid, new_size=16)
    (lab.shared / "resized").touch()
    assert int(nova.result().stdout) == 16 * MIB
    assert lab.image_bytes(export.image)[-512:] == b"x" * 512
    wait_for(lambda: not paths(), "both paths to close")
