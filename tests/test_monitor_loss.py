"""Without monitors nobody can be fenced, so the gateways keep what they serve."""

import time

import pytest
from support.direct import Disk, create_image
from support.nvme import Ana
from support.roster import incarnations
from support.waiting import wait_for
from support.writer import Writer

pytestmark = pytest.mark.long

OBJECT_BLOCKS = (4 << 20) // 512


@pytest.mark.lab(gateways=2, osds=3)
def test_a_stall_of_the_monitor_and_the_rosters_osd_takes_no_path_away(lab):
    def osds_of(name):
        return lab.ceph_json("osd", "map", lab.pool, name)["acting"]

    export = lab.export(size=256 << 20)
    with lab.image(export.image, read_only=True) as image:
        prefix = image.block_name_prefix()
    stalled = osds_of("nvmeof.gateways")[0]
    lba = OBJECT_BLOCKS * next(n for n in range(64) if stalled not in osds_of(f"{prefix}.{n:016x}"))
    host = lab.connect(export)
    for _ in range(3):
        host.write(export.nsid, lba, b"x" * 512)
    lab.osd(stalled, "pause")
    lab.mon("pause")
    end = time.monotonic() + 8
    while time.monotonic() < end:
        assert host.ana_states()[export.nsid] == Ana.OPTIMIZED
    lab.mon("resume")
    lab.osd(stalled, "resume")
    host.write(export.nsid, lba, b"y" * 512)


@pytest.mark.lab(gateways=2)
def test_a_gateway_that_stalls_without_monitors_goes_on_afterwards(lab):
    first, second = lab.gateways
    export = lab.export(anagrpid=1)
    lab.owner(export, among=[first])
    before = incarnations(lab)
    with Writer(lab.multipath(export), export.nsid) as writer:
        lab.mon("pause")
        first.pause()
        # A peer would have claimed it after 2 s.
        end = time.monotonic() + 3
        while time.monotonic() < end:
            assert incarnations(lab) == before
        first.resume()
        writer.progress()
        assert writer.longest_stall_s < 6
        lab.mon("resume")
        writer.progress()
        assert incarnations(lab) == before

        # One that has really gone is claimed once a monitor is back.
        lab.mon("pause")
        first.kill()
        wait_for(lambda: any("no Ceph monitor" in each.reason for each in second.api.get_status().problems))
        lab.mon("resume")
        lab.owner(export, among=[second])


@pytest.mark.lab(gateways=2)
def test_a_stopped_gateways_watch_holds_up_no_write(lab):
    """Only a blocklist entry or half a minute ends it."""
    first, second = lab.gateways
    disk = Disk(lab, create_image(lab, "image"), anagrpid=2)
    lab.mon("pause")
    first.stop()
    lab.owner(disk.export, among=[second])
    wait_for(lambda: not first.running, "the gateway to stop")
    for _ in range(100):
        disk.start_write(0, b"x" * 512).result(3).check()
    lab.mon("resume")
    disk.write_until_direct(b"y" * 512, 0)
