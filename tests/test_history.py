"""The group's history, and the support bundle."""

import json
import os
import signal
import subprocess
import tarfile
import time

import pytest
import rados
from support.credentials import dhchap_key, tls_key
from support.management import OTHER_HOST, admits, stored
from support.nvme import HOST_NQN
from support.spdk import SpdkError

OBJECT = "nvmeof.events"
pytestmark = pytest.mark.lab(gateways=2)


def told(gateway, kind, count=200):
    return [event for event in gateway.api.list_events(count=count).events if event.kind == kind]


def put(lab, values):
    with rados.WriteOpCtx() as operation:
        lab.ioctx.set_omap(operation, tuple(values), tuple(values.values()))
        lab.ioctx.operate_write_op(operation, OBJECT)


def test_changes_are_told_with_caller_and_values_and_no_secret_is_kept(lab, wait_for, tmp_path):
    first, second = lab.gateways
    nqn, keys = lab.subsystem(host=None), [dhchap_key(), tls_key(), dhchap_key(), "no key by its looks"]
    command = ["nvmeof-cli", "--server-address", second.addr, "--format", "json", "events", "--follow", "--count", "1"]
    follower = lab.cleanups.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    lab.cleanups.callback(follower.kill)
    numbers = [int(json.loads(follower.stdout.readline())["number"])]

    first.api.add_host(subsystem_nqn=nqn, host_nqn=HOST_NQN, dhchap_key=keys[0], psk=keys[1])
    assert first.raw.add_host(subsystem_nqn=nqn, host_nqn=keys[2], dhchap_key=keys[3]).status
    added, failed = told(first, "change")[-2:]
    assert (added.text, added.caller, added.error) == ("add_host", "192.0.2.1", "")
    assert added.values == {"subsystem_nqn": nqn, "host_nqn": HOST_NQN, "dhchap_key": "<key>", "psk": "<key>"}
    assert failed.error
    assert second.raw.delete_subsystem(subsystem_nqn="two\nlines").status
    assert "subsystem_nqn='two\\nlines' from 192.0.2.1 FAILED" in second.cli("events").stdout
    while numbers[-1] < failed.number:
        numbers.append(int(json.loads(follower.stdout.readline())["number"]))
    assert numbers == list(range(numbers[0], failed.number + 1))

    assert not admits(second.addr, nqn, host_nqn=OTHER_HOST)
    wait_for(lambda: any(f"{OTHER_HOST} at 192.0.2.1" in event.text for event in told(first, "refusal")))
    assert first.cli_json("support-bundle", "--file", tmp_path / "bundle")["missing"] == []
    with tarfile.open(tmp_path / "bundle") as archive:
        files = {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}
    assert OTHER_HOST in files["client.nvmeof.gw1/refused_hosts.json"]
    assert all("add_host" in files[name] for name in ("events.txt", "client.nvmeof.gw0/control.log"))
    assert [name for name, text in files.items() if text.startswith('{\n  "error"')] == []
    everything = repr((files, stored(lab, OBJECT)))
    assert [key for key in keys if key.strip(":").split(":")[-1] in everything] == []


@pytest.mark.long
def test_the_bundle_has_the_log_of_a_target_that_has_ended(lab, wait_for, tmp_path):
    gateway, key = lab.gateway, dhchap_key()
    for name in "absent-disk", key:
        with pytest.raises(SpdkError, match="No such device"):
            gateway.spdk("bdev_get_bdevs", name=name)
    ended = gateway.target_pid
    gateway.kill_target()
    wait_for(lambda: gateway.target_pid not in (None, ended), "the next target")
    gateway.wait_ready()
    gateway.cli("support-bundle", "--file", tmp_path / "bundle")
    with tarfile.open(tmp_path / "bundle") as archive:
        (entry,) = (each for each in archive if each.name.endswith(f"{gateway.host}/target.log"))
        text = archive.extractfile(entry).read().decode()
    assert ("absent-disk" in text, "<key>" in text, key in text) == (True, True, False), gateway.logs()
    assert "absent-disk" in gateway.logs()


def test_the_history_is_bounded_and_a_newer_format_is_left_alone(lab):
    gateway, event = lab.gateway, b'{"time": 1, "gateway": "old", "kind": "change", "text": "old"}'
    last = gateway.api.list_events().events[-1].number + 10_000
    put(lab, {f"event.{number:016d}": event for number in range(last - 9_999, last + 1)} | {"last": b"%d" % last})
    lab.subsystem(gateways=[], host=None)
    (oldest,) = gateway.api.list_events(after=last - 10_000, count=1).events
    assert oldest.number > last - 9_999
    assert len(gateway.api.list_events(count=10_000).events) == 10_000
    began = time.monotonic()
    assert told(gateway, "change", 50)[-1].text == "create_subsystem"
    assert time.monotonic() - began < 0.5

    put(lab, {"format": b"2"})
    nqn = lab.subsystem(gateways=[], host=None)
    assert "newer format" in gateway.raw.list_events().error_message
    put(lab, {"format": b"1"})
    gateway.api.delete_subsystem(subsystem_nqn=nqn)


@pytest.mark.long
def test_crashes_fences_and_moves_are_told_with_their_reasons(lab, wait_for):
    export = lab.export()
    owner = lab.owner(export)
    (peer,) = (each for each in lab.gateways if each is not owner)

    def wait_until_told(kind, *words):
        wait_for(
            lambda: any(all(word in event.text for word in words) for event in told(peer, kind)), f"{kind} {words}"
        )

    owner.pause()
    wait_until_told("fence", owner.host, "heartbeat has stopped")
    wait_until_told("fence", owner.host, "blocklisted", owner.ceph_addr)
    wait_until_told("failover", f"{peer.host} took over 1", export.nqn)
    owner.resume()
    wait_until_told("target", "fenced")
    wait_until_told("move", f"{peer.host} handed 1", "failback")
    os.kill(owner.target_pid, signal.SIGABRT)
    wait_until_told("target", "signal 6")
    owner.wait_ready()
    owner.stop()
    wait_until_told("gateway", owner.host, "told to stop")


@pytest.mark.long
def test_a_history_that_cannot_be_written_delays_no_change_and_no_failover(lab, wait_for):
    first, second = lab.gateways
    put(lab, {"format": b"2"})
    export = lab.export(anagrpid=2)
    second.kill()
    lab.owner(export, [first])
    put(lab, {"format": b"1"})
    wait_for(lambda: told(first, "failover"))
    assert "namespace_add" in [event.text for event in told(first, "change")]


@pytest.mark.long
def test_events_and_the_bundle_answer_while_ceph_does_not(lab, tmp_path):
    gateway = lab.gateway
    with lab.osds_paused():
        gateway.api.set_gateway_log_level(log_level="info", timeout=2)
        reply = gateway.api.list_events(timeout=3)
        assert [(event.number, event.text) for event in reply.events][-1] == (0, "set_gateway_log_level")
        assert "Ceph does not answer" in reply.error_message
        assert gateway.cli_json("support-bundle", "--file", tmp_path / "bundle")["missing"]
    with tarfile.open(tmp_path / "bundle") as archive:
        assert sum(name.endswith("/roster.json") for name in archive.getnames()) == 2
