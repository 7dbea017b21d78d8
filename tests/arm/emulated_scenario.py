"""The arm64 image, and the amd64 one on an x86-64-v2 processor, each beside a native gateway. See tests/arm/run."""

import os
from pathlib import Path

import pytest
from support.writer import Writer

pytestmark = pytest.mark.long

MACHINES = {"emulated-arm": 183, "emulated-nehalem": 62}  # ELF's numbers.


@pytest.mark.parametrize("image", MACHINES)
def test_an_emulated_gateway_serves_and_fails_over_with_a_native_one(lab, wait_for, image):
    native = lab.gateway
    emulated = lab.add_gateway({"spdk.tgt_path": "/emulated-target"}, image=image, wait=False)
    emulated.wait_ready(timeout_s=600)
    [pid] = [pid for pid, line in emulated.processes().items() if line[:2] == ["/emulator", "/usr/local/bin/nvmf_tgt"]]
    assert Path(f"/proc/{pid}/root/usr/local/bin/nvmf_tgt").read_bytes()[18] == MACHINES[image]

    export = lab.export(anagrpid=emulated.api.get_gateway_info().load_balancing_group)
    lab.owner(export, among=[emulated])
    # Digests run the CRC code that is chosen for the processor.
    host = lab.multipath(export, digests=True)
    large = os.urandom(1 << 20)
    with Writer(host, export.nsid) as writer:
        host.write(export.nsid, 8 << 11, large)
        assert host.read(export.nsid, 8 << 11, 2048) == large
        [path] = emulated.api.list_data_paths().namespaces
        assert path.serving and path.direct_ios

        native.kill()
        writer.progress()
        other = emulated.api.namespace_add(
            subsystem_nqn=export.nqn, rbd_pool_name=lab.pool, rbd_image_name="other", block_size=512,
            create_image=True, size=1 << 24, anagrpid=1,
        )  # fmt: skip
        host.write(other.nsid, 0, large)

        native.start()
        emulated.kill()
        writer.progress()
        assert host.read(other.nsid, 0, 2048) == large
    assert host.completed[emulated.addr] and host.completed[native.addr]
    assert lab.image_bytes(export.image)[8 << 20 : 9 << 20] == large
