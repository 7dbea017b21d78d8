"""What a host is told of a namespace is true."""

import json
import struct

import pytest
from support.card import Card, plug
from support.management import size_seen
from support.waiting import wait_for

MIB = 1 << 20
SMART_LOG, CHANGED_NAMESPACES_LOG = 2, 4


def test_the_smart_log_is_healthy_and_counts_io(lab):
    export = lab.export()
    other = lab.export(nqn=export.nqn)
    host = lab.connect(export)
    for nsid in export.nsid, other.nsid:
        host.write(nsid, 0, bytes(512_000))
    host.read(export.nsid, 0, 1)
    log = host.log_page(SMART_LOG, 512)
    assert struct.unpack_from("<BHBBB", log) == (0, 298, 100, 10, 0)
    assert struct.unpack_from("<Q8xQ8xQ8xQ", log, 32) == (1, 2, 1, 2)
    assert host.log_page(SMART_LOG, 16, offset=48) == log[48:64]


def test_the_size_follows_the_image_both_ways(lab):
    export = lab.export(16 * MIB)
    host = lab.connect(export)
    for mib in 32, 8, 12:
        lab.rbd("resize", export.image, f"--size={mib}", "--allow-shrink", "--no-progress")
        host.wait_for_event(CHANGED_NAMESPACES_LOG)
        assert host.changed_namespaces() == [export.nsid]
        assert size_seen(host, export.nsid) == mib * MIB


@pytest.mark.long
def test_the_used_space_follows_writes_and_deallocation(lab):
    export = lab.export(64 * MIB)
    host = lab.connect(export)

    def shows(mib):
        wait_for(lambda: host.identify_namespace(export.nsid).nuse == mib * MIB // 512, f"{mib} MiB in use")

    shows(0)
    for mib in 0, 20, 63:
        host.write(export.nsid, mib * MIB // 512, b"x" * 512)
    shows(12)
    host.deallocate(export.nsid, (0, 32 * MIB // 512))
    shows(4)


@pytest.mark.long
def test_linux_believes_it(lab, guest):
    lab.rbd("create", "--size=16M", "golden")
    export = lab.export(image="golden", read_only=True)
    device = guest.attach(export)
    assert guest.run(f"blockdev --getro {device}").stdout == "1\n"
    smart = json.loads(guest.run(f"nvme smart-log -o json {device}").stdout)
    assert (smart["temperature"], smart["avail_spare"]) == (298, 100)
    wait_for(lambda: json.loads(guest.run("nvme list -o json").stdout)["Devices"][0]["UsedBytes"] == 0, "no use")
    for mib in 32, 8:
        lab.rbd("resize", "golden", f"--size={mib}", "--allow-shrink", "--no-progress")
        wait_for(lambda mib=mib: int(guest.run(f"blockdev --getsize64 {device}").stdout) == mib * MIB, f"{mib} MiB")


@pytest.mark.long
def test_a_cards_disk_is_read_only_where_its_namespace_is(lab, guest):
    card = Card(lab).start()
    lab.cleanups.callback(guest.power_off)
    guest.run("modprobe -a nvme virtio_blk")
    nqn, expected = lab.subsystem(), {}
    for front_end in "vfio-user", "vhost-user":
        for read_only in True, False:
            name = f"{front_end}-{int(read_only)}"
            lab.rbd("create", "--size=4M", name)
            volume = card.attach(name, lab.export(image=name, nqn=nqn, read_only=read_only), front_end=front_end)
            plug(volume)
            expected[volume["uuid"] if volume["disk_nsid"] else name] = str(int(read_only))
    script = "for d in /sys/block/{vd,nvme}*; do echo $(cat $d/uuid || cat $d/serial) $(cat $d/ro); done"

    def seen():
        return dict(words for line in guest.run(script).stdout.splitlines() if len(words := line.split()) == 2)

    wait_for(lambda: expected.keys() <= seen().keys(), "the disks")
    assert expected.items() <= seen().items()
