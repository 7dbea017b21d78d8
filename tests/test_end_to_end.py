"""The main job: Linux's own initiator, through a gateway, to Ceph."""

import hashlib
import shlex
import time

import pytest
from support.lab import MIB, Export
from support.spdk import SpdkError

FIO = "fio --name=job --ioengine=libaio --direct=1 --iodepth=8 --verify=crc32c --verify_fatal=1 --verify_state_save=0"
# Far below the 30 s for which Ceph keeps a dead client's watch, and so its lock.
RECOVERY_LIMIT_S = 25


def test_a_file_system_equals_the_exported_image(lab, guest):
    nqn, gateway = "nqn.2016-06.io.spdk:cnode1", lab.gateway
    for command in (
        f"subsystem add --subsystem {nqn}",
        f"listener add --subsystem {nqn} --host-name {gateway.host} --traddr {gateway.addr} --trsvcid 4420",
        f"namespace add --subsystem {nqn} --rbd-pool {lab.pool} --rbd-image disk --size 48M --rbd-create-image",
        f'host add --subsystem {nqn} --host "*"',
    ):
        gateway.cli(*shlex.split(command))
    (namespace,) = gateway.api.list_namespaces(subsystem=nqn).namespaces
    lab.owner(Export(nqn, namespace.nsid, namespace.uuid, "disk", lab.gateways))
    guest.connect(gateway, nqn)
    device = guest.device(namespace.uuid)

    guest.run(f"""
        mkfs.ext4 -q {device}
        mount {device} /mnt
        {FIO} --directory=/mnt --size=16M --rw=randwrite --bsrange=4k-1m
        echo "a file to find" >/mnt/note
        fstrim /mnt
        umount /mnt
    """)

    image = lab.image_bytes("disk")
    assert b"a file to find" in image
    seen = guest.run(f"dd if={device} bs=1M iflag=direct status=none | md5sum").stdout.split()[0]
    assert seen == hashlib.md5(image).hexdigest()


def identities(lab, export):
    with lab.connect(export) as host:
        namespace = host.identify_namespace(export.nsid)
        names = host.data.serial, host.data.model, host.namespace_uuid(export.nsid)
        return *names, host.namespaces(), namespace.nguid, namespace.size, namespace.block_size


def crash(gateway, victim, wait_for):
    old_target = gateway.target_pid
    if victim == "gateway":
        gateway.kill()
        gateway.start()
    else:
        gateway.kill_target()
    wait_for(lambda: gateway.target_pid not in (None, old_target))


@pytest.mark.parametrize("victim", ["gateway", "target"])
def test_a_killed_process_is_fenced_and_its_identities_return(lab, wait_for, victim):
    export = lab.export()
    before = identities(lab, export)
    host = lab.multipath(export)
    host.write(export.nsid, 0, b"a" * 4096)
    with lab.image(export.image, read_only=True) as image:
        (old_lock,) = image.list_lockers()["lockers"]

    started = time.monotonic()
    crash(lab.gateway, victim, wait_for)
    host.write(export.nsid, 8, b"b" * 4096)

    assert time.monotonic() - started < RECOVERY_LIMIT_S
    assert host.read(export.nsid, 0, 16) == b"a" * 4096 + b"b" * 4096
    assert identities(lab, export) == before
    assert old_lock[2] in lab.ceph("osd", "blocklist", "ls")


def test_linux_carries_on_after_each_kill(lab, guest, wait_for):
    export = lab.export(16 * MIB)
    device = guest.attach(export)
    job = f"{FIO} --filename={device} --rw=randwrite --bs=16k --verify_backlog=32 --time_based --runtime=600"
    guest.run(f"(set +e; {job} & echo $! >/tmp/fio.pid; wait $!; touch /tmp/fio.ended) &>/tmp/fio.out &")

    def wait_for_writes():
        def written():
            assert guest.run("test -e /tmp/fio.ended", check=False).returncode, guest.run("cat /tmp/fio.out").stdout
            return sum(each["num_write_ops"] for each in lab.gateway.spdk("bdev_get_iostat")["bdevs"])

        wait_for(lambda: written() > 200, ignore=(OSError, SpdkError), interval_s=0.3)

    wait_for_writes()
    for victim in ("target", "gateway"):
        crash(lab.gateway, victim, wait_for)
        wait_for_writes()

    report = guest.run("kill -INT $(</tmp/fio.pid); until [ -e /tmp/fio.ended ]; do sleep 0.1; done; cat /tmp/fio.out")
    assert "err= 0" in report.stdout
    assert guest.device(export.uuid) == device
