"""Gateways as Rook starts them and as ceph-csi calls them. Each node of the lab stands for a pod."""

import configparser
import errno
from pathlib import Path

import pytest
import rbd
import yaml
from support.gateway import Gateway
from support.management import size_seen
from support.nvme import HOST_NQN, Controller, Multipath, discover
from support.waiting import wait_for
from support.writer import Writer

from control.model.config import parse_config

RENDERED = (Path(__file__).parent / "data/rook-rendered.conf").read_text()
MANIFEST = Path(__file__).parents[1] / "deploy/rook/gateway.yaml"
NAMES = ("rook-ceph-nvmeof-nvmeof-a", "rook-ceph-nvmeof-nvmeof-b")
NQN = "nqn.2016-06.io.ceph:subsystem.volume"
POOL = ".nvmeof"
MIB = 1 << 20

pytestmark = [pytest.mark.long, pytest.mark.lab(gateways=0)]


def start_pod(lab, name):
    lab.gateways.append(pod := Gateway(len(lab.gateways)))
    folder = lab.shared / pod.host
    folder.mkdir()
    (folder / "keyring").write_text(lab.ceph("auth", "get", "client.admin"))
    monitors = next(line for line in Path("/etc/ceph/ceph.conf").read_text().splitlines() if "mon_host" in line)
    (folder / "ceph.conf").write_text(f"[global]\n{monitors}\nlog_to_stderr = true\nkeyring = {folder}/keyring\n")

    config = configparser.ConfigParser()
    config.read_string(RENDERED.replace("@@POD_NAME@@", name).replace("@@POD_IP@@", pod.addr))
    overrides = list(yaml.safe_load_all(MANIFEST.read_text()))[-1]["spec"]["nvmeofConfig"]
    overrides["gateway"]["allowed_clients"] += ", 192.0.2.1"
    config.read_dict(overrides)
    config.read_dict({"gateway": {"override_hostname": name}, "ceph": {"config_file": f"{folder}/ceph.conf"}})
    with (folder / "nvmeof.conf").open("w") as file:
        config.write(file)
    lab.ceph("nvme-gw", "create", name, POOL, "group-a", check=False)
    flags = f"--fsid={lab.rados.get_fsid()} --keyring={folder}/keyring --default-log-to-stderr=true"
    flags += " --default-err-to-stderr=true --default-log-to-file=false"
    pod.start(command=("env", f"CEPH_ARGS={flags}", "python3", "-m", "control", "-c", f"{folder}/nvmeof.conf"))
    return pod


def create_pool(lab):
    lab.ceph("osd", "pool", "create", POOL, "4", "--yes-i-really-mean-it")


def create_volume(lab, api):
    rbd.RBD().create(lab.ioctx, "volume", 8 * MIB)
    api.create_subsystem(subsystem_nqn=NQN, enable_ha=True, no_group_append=True)
    for name in NAMES:
        api.create_listener(nqn=NQN, host_name=name, traddr="0.0.0.0", trsvcid=4420)
    api.namespace_add(subsystem_nqn=NQN, rbd_pool_name=lab.pool, rbd_image_name="volume", block_size=512)
    api.add_host(subsystem_nqn=NQN, host_nqn=HOST_NQN)


def test_every_key_that_rook_sets_is_known():
    assert parse_config(RENDERED.replace("@@POD_IP@@", "192.0.2.10"))[1] == []


def test_a_volume_from_a_late_pool_to_its_deletion(lab):
    pods = [start_pod(lab, name) for name in NAMES]
    with pytest.raises(TimeoutError):
        wait_for(lambda: not all(pod.running for pod in pods), "a pod to end", timeout_s=8)
    create_pool(lab)
    for pod in pods:
        pod.wait_ready()
    raw = pods[0].raw
    create_volume(lab, pods[0].api)
    with Multipath([pod.addr for pod in pods], NQN) as host:
        host.write(1, 0, b"x" * 512)
    with lab.image("volume") as image:
        image.resize(16 * MIB)
    for pod in pods:
        with Controller(pod.addr, NQN) as host:
            wait_for(lambda host=host: size_seen(host, 1) == 16 * MIB, "the new size")
    assert raw.delete_subsystem(subsystem_nqn=NQN).status == errno.EBUSY
    pods[0].api.namespace_delete(subsystem_nqn=NQN, nsid=1)
    assert [raw.delete_subsystem(subsystem_nqn=NQN).status for _ in range(2)] == [0, errno.ENOENT]
    # The peer closes it a moment later, and the provisioner repeats a deletion that failed.
    wait_for(lambda: rbd.RBD().remove(lab.ioctx, "volume") is None, "the image to go", 5, ignore=(rbd.ImageBusy,))


def test_of_two_pods_with_one_name_the_newer_serves_and_no_write_is_lost(lab):
    create_pool(lab)
    old = start_pod(lab, NAMES[0])
    old.wait_ready()
    create_volume(lab, old.api)
    addresses = [Gateway(index).addr for index in range(3)]
    with Multipath(addresses, NQN, io_timeout_s=3) as host, Writer(host, 1) as writer:
        for frozen in (False, True):
            if frozen:
                old.pause()
            new = start_pod(lab, NAMES[0])
            new.wait_ready()
            writer.progress()
            old.resume()
            wait_for(lambda old=old: not old.running, "the old pod to end")
            assert host.completed[new.addr]
            assert [entry.traddr for entry in discover(new.addr) if entry.subnqn == NQN] == [new.addr]
            (member,) = new.api.get_status().gateways
            assert (member.addr, member.state, member.load_balancing_group) == (new.addr, "up", 1)
            old = new
