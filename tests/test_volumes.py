"""Finding volumes, their used space, their limits, and exported snapshots."""

import errno
import time

import pytest
import rbd
import yaml
from support.waiting import wait_for

MIB = 1 << 20
OLD, NEW = b"o" * 512, b"n" * 512


def test_a_namespace_is_found_by_its_image_and_shows_its_used_space(lab):
    export = lab.export(64 * MIB)
    lab.rbd("create", "--size=8M", "--image-feature=layering", "unmapped")
    lab.export(image="unmapped", nqn=export.nqn)
    host = lab.connect(export)
    for mib in 0, 1, 63:
        host.write(export.nsid, mib * MIB // 512, OLD)
    (found,) = lab.gateway.cli_json("namespace", "list", "--rbd-image", f"{lab.pool}/{export.image}")["namespaces"]
    assert found["uuid"] == export.uuid
    listed = lab.gateway.cli_json("namespace", "list_usage")["namespaces"]
    assert [(int(each["size"]), each.get("used")) for each in listed] == [(64 * MIB, str(8 * MIB)), (8 * MIB, None)]


def test_a_snapshot_is_exported_read_only_and_outlives_its_name(lab):
    export = lab.export(8 * MIB)
    host, name = lab.connect(export), f"{export.image}@backup"
    host.write(export.nsid, 0, OLD)
    lab.rbd("snap", "create", "--no-progress", name)
    host.write(export.nsid, 0, NEW)

    def add(image, **fields):
        place = {"subsystem_nqn": export.nqn, "rbd_pool_name": lab.pool, "block_size": 512}
        return lab.gateway.raw.namespace_add(rbd_image_name=image, **place, **fields).status

    assert (add(name), add(f"{name}2", read_only=True)) == (errno.EROFS, errno.ENOENT)
    backup = lab.export(image=name, nqn=export.nqn, read_only=True)
    assert add(name, read_only=True) == errno.EEXIST
    assert lab.gateway.api.list_namespaces(subsystem=export.nqn, nsid=backup.nsid).namespaces[0].rbd_image_name == name
    assert host.execute(host.write_command(backup.nsid, 0, NEW)).status
    lab.rbd("snap", "rm", "--no-progress", name)
    assert (host.read(backup.nsid, 0, 1), host.read(export.nsid, 0, 1)) == (OLD, NEW)
    assert not lab.gateway.api.namespace_delete(subsystem_nqn=export.nqn, nsid=backup.nsid).error_message
    assert rbd.RBD().list(lab.ioctx) == [export.image]


@pytest.mark.long
def test_a_deletion_that_leaves_its_image_does_not_claim_success(lab):
    export = lab.export(trash_image=True)
    lab.rbd("snap", "create", "--no-progress", f"{export.image}@keep")
    shown = lab.gateway.cli("namespace", "del", "-n", export.nqn, "--nsid", export.nsid, "--i-am-sure").stdout
    assert ("Incomplete" in shown, "Successful" in shown, lab.rbd("ls").split()) == (True, False, [export.image])


def seconds_to_read(*shares):
    """Each share is a host, an NSID and a number of reads, which are all sent at once."""
    began = time.monotonic()
    futures = [host.submit(host.read_command(nsid, 0, 1)) for host, nsid, count in shares for _ in range(count)]
    assert not any(future.result(30).status for future in futures)
    return time.monotonic() - began


def test_a_small_limit_is_exact_and_a_subsystems_limit_is_shared(lab):
    first = lab.export()
    second = lab.export(nqn=first.nqn)
    host, api = lab.connect(first), lab.gateway.api
    api.set_subsystem_qos(subsystem_nqn=first.nqn, rw_ios_per_second=40)
    assert seconds_to_read((host, first.nsid, 11), (host, second.nsid, 11)) > 0.5
    api.set_subsystem_qos(subsystem_nqn=first.nqn, rw_ios_per_second=1)
    api.set_subsystem_qos(subsystem_nqn=first.nqn, rw_ios_per_second=0)
    assert seconds_to_read((host, second.nsid, 20)) < 10
    api.namespace_set_qos_limits(subsystem_nqn=first.nqn, nsid=first.nsid, rw_ios_per_second=20)
    assert seconds_to_read((host, first.nsid, 12)) > 0.5


@pytest.mark.long
@pytest.mark.lab(gateways=2)
def test_gateways_divide_a_subsystems_limit_and_an_heir_gets_all_of_it(lab, tmp_path):
    nqn = lab.subsystem()
    exports = [lab.export(nqn=nqn, anagrpid=group) for group in (1, 2)]
    lab.rbd("snap", "create", "--no-progress", f"{exports[0].image}@backup")
    lab.gateway.cli("subsystem", "set_qos", "-n", nqn, "--rw-ios-per-second=20")
    owners = [lab.owner(export) for export in exports]

    def shares(count):
        return [(lab.connect(export), export.nsid, count) for export in exports]

    wait_for(lambda: 1.9 < seconds_to_read(*shares(21)) < 3.5, "20 IOPS in all")
    owners[1].kill()
    lab.owner(exports[1], [owners[0]])
    assert 1.9 < seconds_to_read(*shares(21)) < 3.5

    lab.export(image=f"{exports[0].image}@backup", nqn=nqn, read_only=True, gateways=[owners[0]])
    text = owners[0].cli("export").stdout
    assert yaml.safe_load(text)["subsystems"][0]["qos"] == {"rw_ios_per_second": 20}
    (tmp_path / "group.yaml").write_text(text)
    owners[0].api.delete_subsystem(subsystem_nqn=nqn, force=True)
    owners[0].cli("apply", "-f", tmp_path / "group.yaml")
    assert owners[0].cli("export").stdout == text
