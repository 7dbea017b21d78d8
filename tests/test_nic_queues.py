"""A card's disks work however few queues a gateway offers."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.card import Card
from support.commands import run
from support.waiting import wait_for
from test_queue_memory import connect, host_name

pytestmark = pytest.mark.long


def check_all_at_once(disks):
    def check(disk):
        for offset in range(0, 100 * 4096, 4096):
            disk.write(offset, data := os.urandom(4096))
            assert disk.read(offset, len(data)) == data

    with ThreadPoolExecutor(len(disks)) as pool:
        list(pool.map(check, disks))


def test_a_subsystem_has_more_disks_than_a_gateway_has_queues(lab):
    first = lab.export()
    exports = [first, *(lab.export(nqn=first.nqn) for _ in range(9))]
    card = Card(lab).start()
    for export in exports:
        card.attach(f"disk{export.nsid}", export)
    check_all_at_once([card.disk(f"disk{export.nsid}") for export in exports])


def test_one_queue_serves_every_front_end_on_several_reactors(lab):
    lab.gateway.restart(memory_mib=2048)
    plain = lab.export()
    secret, nvme = lab.export(nqn=plain.nqn), lab.export(nqn=plain.nqn)
    for index in itertools.count():
        if len(connect(lab.cleanups, lab.gateway, plain.nqn, host_name(index))) == 1:
            break
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[-2:]))
    card = Card(lab).start({"spdk.tgt_cmd_extra_args": f"-m [{cores}]"})
    card.attach("plain", plain)
    disks = [card.disk("plain")]
    check_all_at_once(disks)

    # Attaching reads and writes labels, while the first disk is using the queue.
    card.attach("secret", secret, "--key-file", card.key("key", os.urandom(64)), "--init-encryption")
    card.attach("nvme", nvme, front_end="vfio-user")
    disks.append(card.disk("secret"))
    transport = f"trtype:VFIOUSER traddr:{card.disks}/nvme subnqn:nqn.2016-06.io.spdk:nic:nvme"
    load = ["-wrandrw", "-M50", "-o4096", "-q128", "-P4", "-t3"]
    with ThreadPoolExecutor() as pool:
        initiator = pool.submit(run, "nice", "spdk_nvme_perf", "--no-huge", "-s256", "-r", transport, *load)
        check_all_at_once(disks)
        result = initiator.result()
    assert "Total" in result.stdout and "completed with error" not in result.stdout + result.stderr

    for disk in disks:
        disk.close()
    for name in ("plain", "secret", "nvme"):
        card.detach(name)
    wait_for(lambda: not card.remains())


def test_a_throttled_disk_leaves_room_in_the_queue(lab):
    slow = lab.export()
    other, name = lab.export(nqn=slow.nqn), f"bdev_{slow.uuid}"
    card = Card(lab).start()
    card.attach("slow", slow, front_end="vfio-user")
    card.attach("other", other)
    disk = card.disk("other")
    transport = f"trtype:VFIOUSER traddr:{card.disks}/slow subnqn:nqn.2016-06.io.spdk:nic:slow"
    load = ["-wrandwrite", "-o4096", "-q200", "-t1"]
    lab.gateway.spdk("bdev_rbd_set_limits", name=name, written_bytes=1)
    with ThreadPoolExecutor() as pool:
        initiator = pool.submit(run, "nice", "spdk_nvme_perf", "--no-huge", "-s256", "-r", transport, *load)
        try:
            wait_for(lambda: lab.gateway.spdk("bdev_rbd_get_images", name=name)[0]["waiting"] >= 96, "writes to wait")
            check_all_at_once([disk])
        finally:
            lab.gateway.spdk("bdev_rbd_set_limits", name=name)
        assert "Total" in initiator.result().stdout
