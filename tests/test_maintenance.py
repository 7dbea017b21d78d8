"""The second day's work, with hosts connected: restarts, retirement, a new encryption key, and recovery."""

import errno
import json
import re

import pytest
import yaml
from support.credentials import certificate, dhchap_key
from support.fio import GuestFio
from support.management import OTHER_HOST, STATE_OBJECT, stored
from support.nvme import HOST_NQN

LONGEST_PAUSE_S = 3
pytestmark = pytest.mark.lab(gateways=2)


def obstacles(gateway, other):
    result = gateway.cli("--format", "json", "gateway", "ok-to-stop", "--gateway", other.host, check=False)
    found = json.loads(result.stdout)["obstacles"]
    assert result.returncode == (errno.EBUSY if found else 0)
    return "\n".join(found)


def test_a_gateway_may_stop_only_if_its_hosts_have_another_path(lab):
    first, second = lab.gateways
    export = lab.export(anagrpid=1)
    lab.connect(export, first)
    assert f"{HOST_NQN} has no other path to {export.nqn}" in obstacles(second, first)
    assert not obstacles(first, second)
    lab.connect(export, second)
    assert not obstacles(first, first)


@pytest.mark.long
@pytest.mark.lab(gateways=3)
def test_a_path_to_a_gateway_that_would_not_serve_does_not_count(lab):
    first, second, third = lab.gateways
    export = lab.export(anagrpid=1)
    for gateway in (first, second):
        lab.connect(export, gateway)
    second.api.drain_gateway(drain=True)
    assert f"no path to client.nvmeof.{third.host}" in obstacles(first, first)
    second.api.drain_gateway(drain=False)
    assert not obstacles(first, first)
    second.pause()
    assert obstacles(first, first)


@pytest.mark.long
def test_ok_to_stop_knows_the_hosts_of_the_first_release(lab):
    new, old = lab.gateways
    old.restart(release="46e3a42")
    export = lab.export(anagrpid=1)
    with lab.connect(export, old):
        assert "no other path" in obstacles(new, old)
        lab.connect(export, new)
        assert not obstacles(new, old)
        assert not obstacles(new, new)
    assert "no other path" in obstacles(new, new)
    assert [row["gateway"][-3:] for row in new.cli_json("connection", "list")["connections"]] == [new.host]


@pytest.mark.long
def test_a_rolling_restart_led_by_ok_to_stop_pauses_no_io(lab, guest):
    export = lab.export(16 << 20)
    for gateway in lab.gateways:
        # Linux's own delay, so that a gateway is up long before the host is back.
        guest.connect(gateway, export.nqn)
    with GuestFio(guest, guest.device(export.uuid)) as fio:
        for gateway in lab.gateways:
            gateway.cli("gateway", "ok-to-stop", "--wait", 60)
            gateway.restart()
    print(f"The longest pause was {fio.longest_pause_s:.2f} s")
    assert fio.longest_pause_s < LONGEST_PAUSE_S


@pytest.mark.long
def test_a_deleted_gateway_leaves_nothing_behind(lab, wait_for):
    first, second = lab.gateways
    export = lab.export(anagrpid=2)
    host = lab.multipath(export)
    host.write(export.nsid, 0, b"x" * 512)
    delete = ("gateway", "del", "--gateway", second.host)
    assert first.cli(*delete, check=False).returncode == errno.EBUSY
    assert len(first.api.list_listeners(subsystem=export.nqn).listeners) == 2
    second.kill()
    lab.owner(export, [first])
    first.cli(*delete)
    assert [each.host_name for each in first.api.get_status().gateways] == [first.host]
    assert listening(first, export) == [first.host]
    wait_for(lambda: first.api.list_namespaces(subsystem=export.nqn).namespaces[0].load_balancing_group == 1)
    assert host.read(export.nsid, 0, 1) == b"x" * 512
    assert first.cli(*delete, check=False).returncode == errno.ENODEV


def listening(gateway, export):
    return sorted(each.host_name for each in gateway.api.list_listeners(subsystem=export.nqn).listeners)


@pytest.mark.long
def test_no_gateway_is_deleted_beside_upstream(lab):
    ours, replaced = lab.gateways
    export = lab.export()
    lab.disturb_cluster()  # The monitor will know the upstream gateway.
    replaced.restart(upstream=True)
    refusal = ours.raw.delete_gateway(gateway=replaced.host)
    assert (refusal.status, "upstream" in refusal.error_message) == (errno.EBUSY, True)
    assert listening(ours, export) == [ours.host, replaced.host]


@pytest.mark.long
def test_a_gateway_is_deleted_beside_the_first_release(lab, wait_for):
    new, gone = lab.gateways
    old = lab.add_gateway(release="46e3a42")
    export = lab.export(anagrpid=2)
    host = lab.multipath(export)
    host.write(export.nsid, 0, b"x" * 512)
    assert new.raw.delete_gateway(gateway=old.host).status == errno.EBUSY
    gone.kill()
    lab.owner(export, [new, old])
    wait_for(lambda: not new.raw.delete_gateway(gateway=gone.host).status, "the deletion")
    for gateway in new, old:
        assert listening(gateway, export) == [new.host, old.host]
        wait_for(lambda gateway=gateway: len(gateway.api.get_status().gateways) == 2, f"{gateway} to forget it")
    new.stop()
    assert lab.connect(export, lab.owner(export, [old])).read(export.nsid, 0, 1) == b"x" * 512


def new_key(lab):
    certificate(lab.shared / "made.key", lab.shared / "unused", "key")
    return (lab.shared / "made.key").read_text()


def secrets(lab):
    return {key: value for key, value in stored(lab).items() if b"dhchap" in value}


@pytest.mark.long
@pytest.mark.lab(gateways=1)
def test_no_secret_gets_a_new_key_beside_what_may_be_an_upstream_gateway_that_is_starting(lab, wait_for):
    gateway, file, old = lab.gateway, lab.shared / "gateway.key", new_key(lab)
    file.write_text(old)
    gateway.restart({"gateway.encryption_key": file})
    lab.subsystem(host=None, dhchap_key=dhchap_key())
    before, notices = secrets(lab), []
    with lab.ioctx.watch(STATE_OBJECT, lambda *_: notices.append(1)):
        file.write_text(new_key(lab) + old)
        refusal = gateway.raw.rotate_encryption_key()
        assert (refusal.status, "upstream" in refusal.error_message) == (errno.EBUSY, True)
        # The gateway looks for upstream's once a second, and for secrets to store anew every other.
        goal = len(notices) + 6
        wait_for(lambda: len(notices) > goal, "the gateway's chores")
        assert secrets(lab) == before
    wait_for(lambda: secrets(lab) != before, "the new key")
    assert gateway.api.rotate_encryption_key().secrets == 1


@pytest.mark.long
def test_the_encryption_key_is_rotated_under_an_authenticated_host(lab, guest, wait_for):
    first, second = lab.gateways
    files = {gateway: lab.shared / f"{gateway}.key" for gateway in lab.gateways}

    old, new, host_key, subsystem_key = new_key(lab), new_key(lab), dhchap_key(), dhchap_key()
    for gateway, file in files.items():
        file.write_text(old)
        gateway.restart({"gateway.encryption_key": file})
    export = lab.export(16 << 20, nqn=lab.subsystem(host=None, dhchap_key=subsystem_key), wait=False)
    first.api.add_host(subsystem_nqn=export.nqn, host_nqn=guest.host_nqn, dhchap_key=host_key)
    with GuestFio(guest, guest.attach(export, "-S", host_key, "-C", subsystem_key)) as fio:
        before = secrets(lab)
        files[first].write_text(new + old)
        refusal = first.cli("gateway", "rotate_key", check=False)
        assert refusal.returncode == errno.EBUSY
        assert second.host in refusal.stderr
        assert secrets(lab) == before
        first.api.add_host(subsystem_nqn=export.nqn, host_nqn=OTHER_HOST, dhchap_key=dhchap_key())
        wait_for(lambda: len(second.spdk("nvmf_get_subsystems", nqn=export.nqn)[0]["hosts"]) == 2, "the other host")

        files[second].write_text(new + old)
        assert first.cli_json("gateway", "rotate_key")["secrets"] == 3
        for gateway, file in files.items():
            file.write_text(new)
            # Only a host that has authenticated again lets the second one stop.
            gateway.cli("gateway", "ok-to-stop", "--wait", 60)
            gateway.restart()
    assert len(first.spdk("nvmf_get_subsystems", nqn=export.nqn)[0]["hosts"]) == 2
    print(f"The longest pause was {fio.longest_pause_s:.2f} s")
    assert fio.longest_pause_s < LONGEST_PAUSE_S


def apply(gateway, document, *flags):
    return gateway.cli("apply", "--file", "-", *flags, input=yaml.safe_dump(document), check=False)


def lost_group(lab):
    """What `export` printed, and its one namespace."""
    export = lab.export(4 << 20, anagrpid=2)
    with lab.connect(export) as host:
        host.write(export.nsid, 0, b"x" * 512)
    return yaml.safe_load(lab.gateway.cli("export").stdout), export


def fit_to_one_gateway(document):
    (subsystem,) = document["subsystems"]
    del subsystem["listeners"][1], subsystem["namespaces"][0]["load_balancing_group"]


def assert_recovered(lab, export):
    (namespace,) = lab.gateway.api.list_namespaces(subsystem=export.nqn).namespaces
    assert (namespace.nsid, namespace.uuid) == (export.nsid, export.uuid)
    assert lab.connect(export, lab.owner(export, [lab.gateway])).read(export.nsid, 0, 1) == b"x" * 512


@pytest.mark.long
def test_recovery_into_a_new_group(lab, wait_for):
    heir, survivor = lab.gateways
    document, export = lost_group(lab)
    heir.restart({"gateway.group": "new"})
    assert "no gateway has load_balancing_group 2" in apply(heir, document, "--dry-run").stderr
    fit_to_one_gateway(document)
    assert "stop that group" in apply(heir, document, "--take-over").stderr
    image = {"pool": lab.pool, "image": export.image}
    assert heir.raw.take_over_image(image=image, uuid=export.uuid).status == errno.EBUSY

    survivor.stop()
    wait_for(lambda: "give --take-over" in apply(heir, document, "--dry-run").stderr, "the image to close")
    assert "over from group ''" in apply(heir, document, "--dry-run", "--take-over").stdout
    assert apply(heir, document).returncode == errno.EINVAL
    assert not heir.api.list_subsystems().subsystems
    assert apply(heir, document, "--take-over").returncode == 0
    assert_recovered(lab, export)
    assert "Nothing to change" in apply(heir, document).stdout
    assert lab.rbd("image-meta", "get", export.image, "NVME_IMAGE_IDENTIFICATION").count(export.uuid) == 1


@pytest.mark.long
def test_the_dry_run_misses_no_image_or_snapshot_for_want_of_a_size(lab):
    namespaces = [{"pool": lab.pool, "image": image, "read_only": True} for image in ("disk", "disk@backup")]
    document = {"subsystems": [{"nqn": "nqn.2016-06.io.spdk:recovered", "namespaces": namespaces}]}

    def missing():
        return re.findall(r"rbd/(\S+) does not exist", apply(lab.gateway, document, "--dry-run").stderr)

    assert missing() == ["disk", "disk@backup"]
    lab.rbd("create", "--size=4M", "disk")
    assert missing() == ["disk@backup"]
    assert apply(lab.gateway, document).returncode == errno.EINVAL
    assert not lab.gateway.api.list_subsystems().subsystems
    lab.rbd("snap", "create", "--no-progress", "disk@backup")
    assert apply(lab.gateway, document).returncode == 0


@pytest.mark.long
def test_recovery_into_a_new_cluster(lab, tmp_path):
    document, export = lost_group(lab)
    lab.rbd("export", "--export-format", 2, export.image, tmp_path / "backup")
    lab.disturb_cluster()
    lab.reset(config={"gateway.group": "new"})
    fit_to_one_gateway(document)
    assert "does not exist" in apply(lab.gateway, document, "--dry-run").stderr
    lab.rbd("import", "--export-format", 2, tmp_path / "backup", export.image)
    assert export.uuid in lab.rbd("image-meta", "list", export.image)
    assert apply(lab.gateway, document).returncode == 0
    assert_recovered(lab, export)
