"""A Linux guest on the agent's disks, with its stock NVMe and virtio drivers and no fabrics at all."""

import json
import os

import pytest
from support.card import Card, plug, qmp
from support.waiting import wait_for

MIB = 1 << 20
FIO = (
    "fio --output-format=json --output=/tmp/fio.json --size=4M --rw=randwrite --bs=16k --iodepth=4 --ioengine=libaio"
    " --direct=1 --fsync=32 --verify=crc32c --verify_fatal=1 --verify_backlog=32 --time_based --rate_iops=40"
)


@pytest.fixture
def card(lab, guest):
    card = Card(lab).start()
    lab.cleanups.callback(guest.power_off)
    # The guest may have served other tests, whose errors are still in its log.
    guest.run("dmesg --clear; modprobe -a nvme virtio_blk ext4")
    return card


def device(guest, volume):
    identity = "uuid" if volume["disk_nsid"] else "serial"
    wanted = volume["uuid"] if volume["disk_nsid"] else volume["volume"]
    script = f"grep -lw {wanted} /sys/block/*/{identity} | cut -d/ -f4 | grep -v 'c[0-9]'"
    return wait_for(lambda: guest.run(script, check=False).stdout.strip(), f"disk {volume['volume']}")


def size(guest, name):
    return 512 * int(guest.run(f"cat /sys/block/{name}/size 2>/dev/null || echo 0").stdout)


def mount_both(lab, guest, card):
    """An encrypted NVMe disk and a plain virtio one."""
    nvme = lab.export()
    virtio = lab.export(nqn=nvme.nqn)
    key = ("--key-file", card.key("key", os.urandom(64)), "--init-encryption")
    for volume in (card.attach("nvme", nvme, *key, front_end="vfio-user"), card.attach("virtio", virtio)):
        plug(volume)
        path, folder = f"/dev/{device(guest, volume)}", f"/mnt/{volume['volume']}"
        guest.run(f"mkfs.ext4 -q {path}; mkdir {folder}; mount {path} {folder}")
    return nvme, virtio


def start_fio(guest):
    jobs = "--name=nvme --directory=/mnt/nvme --name=virtio --directory=/mnt/virtio"
    guest.run(f"{FIO} --runtime=1h {jobs} >/tmp/fio.log 2>&1 &")
    wait_for(lambda: guest.run("test -s /mnt/nvme/nvme.0.0 -a -s /mnt/virtio/virtio.0.0", check=False).returncode == 0)


def wait_for_io(card):
    """Until each disk has completed more writes than can have been in flight."""

    def writes():
        return [card.spdk("bdev_get_iostat", name=name)["bdevs"][0]["num_write_ops"] for name in ("nvme", "virtio")]

    before = writes()
    wait_for(lambda: all(now > then + 40 for now, then in zip(writes(), before, strict=True)), "I/O on both disks")


def stop_fio(guest):
    """Returns the longest time that any request took, in seconds."""
    report = guest.run(
        "kill -INT $(pgrep -ox fio); while pgrep -x fio >/dev/null; do sleep 0.2; done; cat /tmp/fio.json"
    )
    jobs = json.loads(report.stdout[report.stdout.index("{") :])["jobs"]
    assert [(job["error"], job["read"]["total_ios"] > 0) for job in jobs] == [(0, True)] * 2
    return max(job[kind]["lat_ns"]["max"] for job in jobs for kind in ("read", "write", "sync")) / 1e9


def check_file_systems(guest):
    guest.run("for d in $(awk '/ .mnt./ {print $1}' /proc/mounts); do umount $d; e2fsck -fn $d; done")
    assert guest.run("dmesg | grep -iE 'I/O error|EXT4-fs error|nvme.*(timeout|reset)'", check=False).stdout == ""


@pytest.mark.lab(gateways=2)
def test_disks_are_added_grown_and_removed_and_survive_a_gateway(lab, guest, card):
    nvme, _ = mount_both(lab, guest, card)
    start_fio(guest)
    wait_for_io(card)

    extras = [lab.export(nqn=nvme.nqn) for _ in range(2)]
    # A second namespace on the running NVMe controller needs nothing of QEMU.
    added = [card.attach("more", extras[0], "--device", "nvme", front_end="vfio-user"), card.attach("last", extras[1])]
    plug(added[1])
    names = [device(guest, volume) for volume in added]
    for export, name in zip(extras, names, strict=True):
        lab.gateway.api.namespace_resize(subsystem_nqn=export.nqn, nsid=export.nsid, new_size=128)
        wait_for(lambda name=name: size(guest, name) == 128 * MIB)
        guest.run(f"echo {name} | dd of=/dev/{name} bs=1M seek=100 conv=fsync")
        with lab.image(export.image, read_only=True) as image:
            assert image.read(100 * MIB, len(name)) == name.encode()
    qmp("device_del", id="disk-last")
    wait_for(lambda: not size(guest, names[1]))
    wait_for(lambda: qmp("chardev-remove", id="disk-last") == {}, ignore=AssertionError)
    assert [card.detach(name)["error_message"] for name in ("more", "last")] == ["", ""]
    wait_for(lambda: not size(guest, names[0]))

    lab.owner(nvme).kill()
    wait_for_io(card)
    stop_fio(guest)
    check_file_systems(guest)


@pytest.mark.long
@pytest.mark.lab(gateways=2)
def test_file_systems_run_on_while_gateways_are_killed_paused_and_added(lab, guest, card):
    exports = mount_both(lab, guest, card)

    def wait_for_paths():
        for name in ("nvme", "virtio"):
            card.wait_state(name, paths=len(lab.gateways))
        wait_for_io(card)

    for export in exports:
        start_fio(guest)
        wait_for_paths()
        owner = lab.owner(export)
        owner.kill()
        wait_for_io(card)
        stall_s = stop_fio(guest)
        print(f"Longest request across a kill: {stall_s:.2f} s")
        assert stall_s <= 3
        owner.start()

    start_fio(guest)
    for export in exports:
        wait_for_paths()
        owner = lab.owner(export)
        owner.pause()
        wait_for_io(card)
        owner.resume()
    print(f"Longest request across two pauses: {stop_fio(guest):.2f} s")

    start_fio(guest)
    card.kill("nvmeof-nic")
    third = lab.add_gateway()
    third.api.create_listener(nqn=exports[0].nqn, host_name=third.host, traddr=third.addr, trsvcid=4420)
    wait_for_paths()
    for gateway in lab.gateways[:2]:  # The first is also the one that `attach` named.
        gateway.kill()
        wait_for_io(card)
    stop_fio(guest)
    check_file_systems(guest)


@pytest.mark.long
def test_a_virtio_disk_carries_on_when_spdk_restarts(lab, guest, card):
    volume = card.attach("virtio", lab.export())
    plug(volume)
    job = f"--name=virtio --filename=/dev/{device(guest, volume)} --runtime=20"
    guest.run(f"({FIO} {job}; echo $? >/tmp/status) >/tmp/fio.log 2>&1 &")

    def writes():
        return card.spdk("bdev_get_iostat", name="virtio")["bdevs"][0]["num_write_ops"]

    wait_for(writes)
    card.kill("nic_tgt")
    card.wait_state("virtio")
    wait_for(writes)
    assert wait_for(lambda: guest.run("cat /tmp/status", check=False).stdout) == "0\n"
