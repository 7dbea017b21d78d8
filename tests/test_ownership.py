"""Which gateway serves what, as gateways, listeners and links come and go."""

import errno
from collections import Counter

import pytest
from support.load import verified_io
from support.nvme import discover
from support.waiting import wait_for

pytestmark = pytest.mark.lab(gateways=2)

QUICK_BALANCE = {"gateway.rebalance_period_sec": 0.2}


def served_by(host, export, gateway):
    what = f"{gateway} alone to serve {export.image}"
    wait_for(lambda: [path.address for path in host.optimized(export.nsid)] == [gateway.addr], what)


def groups(gateway, nqn):
    return {each.nsid: each.load_balancing_group for each in gateway.api.list_namespaces(subsystem=nqn).namespaces}


def reasons(gateway):
    return " ".join(problem.reason for problem in gateway.api.get_status().problems)


def test_gateways_have_their_own_groups_and_controller_ids(lab):
    nqn = lab.subsystem()
    exports = [lab.export(nqn=nqn) for _ in lab.gateways]
    host = lab.multipath(exports[0])
    for number, (gateway, export) in enumerate(zip(lab.gateways, exports, strict=True)):
        assert gateway.api.get_gateway_info().load_balancing_group == number + 1
        served_by(host, export, gateway)
        assert 2040 * number < lab.connect(export, gateway).cntlid <= 2040 * (number + 1)
    described = lab.gateways[1].api.get_subsystems().subsystems[0]
    assert [(each.uuid, each.anagrpid) for each in described.namespaces] == [(exports[0].uuid, 1), (exports[1].uuid, 2)]
    assert not reasons(lab.gateway)


@pytest.mark.parametrize("fault", ["stop", "kill"])
def test_io_rides_through_the_loss_of_a_gateway_and_its_return(lab, fault):
    first, second = lab.gateways
    export = lab.export(anagrpid=1)
    host = lab.multipath(export)
    served_by(host, export, first)
    with verified_io(host, export.nsid):
        getattr(first, fault)()
        served_by(host, export, second)
        wait_for(lambda: [each.traddr for each in discover(second.addr)] == [second.addr])
        wait_for(lambda: [each.state for each in second.api.get_status().gateways] == ["down", "up"])
        first.start()
        served_by(host, export, first)


def test_a_subsystem_is_served_wherever_it_has_a_listener(lab):
    first, second = lab.gateways
    nqn = lab.subsystem(gateways=[second])
    export = lab.export(nqn=nqn, anagrpid=1)
    host = lab.multipath(export)
    served_by(host, export, second)
    with verified_io(host, export.nsid):
        listener = {"nqn": nqn, "host_name": first.host, "traddr": first.addr, "trsvcid": 4420}
        second.api.create_listener(**listener)
        served_by(host, export, first)
        second.api.delete_listener(force=True, **listener)
        served_by(host, export, second)
    first.api.delete_listener(nqn=nqn, host_name=second.host, traddr=second.addr, trsvcid=4420, force=True)
    wait_for(lambda: "no optimized path: it has no listener" in reasons(first))


def test_a_gateway_that_loses_its_host_side_link_hands_over_and_takes_back(lab):
    first, second = lab.gateways
    export = lab.export(anagrpid=1)
    host = lab.multipath(export, keep_alive_s=2)
    served_by(host, export, first)
    target = first.target_pid
    with verified_io(host, export.nsid):
        first.cut_hosts()
        lab.owner(export, among=[second])
        assert "link is down" in reasons(second)
        first.heal()
        served_by(host, export, first)
    assert first.target_pid == target


@pytest.mark.long
def test_a_gateway_whose_link_fails_silently_hands_over_once_its_hosts_time_out(lab):
    first, second = lab.gateways
    export = lab.export(anagrpid=1)
    host = lab.multipath(export, keep_alive_s=2, io_timeout_s=2)
    served_by(host, export, first)
    with verified_io(host, export.nsid):
        first.drop_hosts()
        served_by(host, export, second)
        first.heal()
        served_by(host, export, first)


def test_draining_moves_everything_without_a_fence_and_outlasts_a_restart(lab):
    first, second = lab.gateways
    export = lab.export(anagrpid=1)
    host = lab.multipath(export)
    served_by(host, export, first)
    blocklist = lab.ceph("osd", "blocklist", "ls")
    with verified_io(host, export.nsid):
        second.api.drain_gateway(gateway=first.host, drain=True)
        served_by(host, export, second)
        assert lab.ceph("osd", "blocklist", "ls") == blocklist
        first.restart()
        assert [(each.state, each.namespaces_served) for each in first.api.get_status().gateways] == [
            ("draining", 0),
            ("up", 1),
        ]
        first.api.drain_gateway(drain=False)
        served_by(host, export, first)
    assert first.raw.drain_gateway(gateway="nobody", drain=True).status == errno.ENODEV


def test_a_namespace_changes_group_under_io_through_either_gateway(lab):
    export = lab.export()
    host = lab.multipath(export)
    place = {"subsystem_nqn": export.nqn, "nsid": export.nsid}
    with verified_io(host, export.nsid):
        for asked, group in ((0, 2), (0, 1), (1, 2), (1, 1), (0, 2)):
            lab.gateways[asked].api.namespace_change_load_balancing_group(anagrpid=group, **place)
            served_by(host, export, lab.gateways[group - 1])
    assert lab.gateway.raw.namespace_change_load_balancing_group(anagrpid=3, **place).status == errno.ENODEV


@pytest.mark.lab(gateways=1, config=QUICK_BALANCE)
def test_namespaces_are_rebalanced_as_gateways_come_and_go_but_manual_placement_stays(lab):
    first = lab.gateway
    nqn = lab.subsystem()
    pinned = [lab.export(nqn=nqn, anagrpid=1) for _ in range(3)]
    free = [lab.export(nqn=nqn) for _ in range(2)]
    second = lab.add_gateway(QUICK_BALANCE)
    second.api.create_listener(nqn=nqn, host_name=second.host, traddr=second.addr, trsvcid=4420)
    free[0].gateways.append(second)
    host = lab.multipath(free[0])
    with verified_io(host, *groups(first, nqn)):
        wait_for(lambda: groups(first, nqn) == {1: 1, 2: 1, 3: 1, 4: 2, 5: 2})
        served_by(host, free[1], second)
        first.api.namespace_change_load_balancing_group(subsystem_nqn=nqn, nsid=pinned[0].nsid, anagrpid=2)
        wait_for(lambda: Counter(groups(first, nqn).values())[2] in (2, 3))
        second.stop()
        wait_for(lambda: groups(first, nqn) == {1: 2, 2: 1, 3: 1, 4: 1, 5: 1})
        served_by(host, pinned[0], first)


@pytest.mark.lab(gateways=0)
def test_ids_locations_and_disabling_follow_the_monitor(lab):
    for index, location in ((1, "west"), (0, "east")):
        lab.ceph("nvme-gw", "create", f"client.nvmeof.gw{index}", lab.pool, "")
        lab.ceph("nvme-gw", "set-location", f"client.nvmeof.gw{index}", lab.pool, "", location)
    east, west = lab.add_gateway(), lab.add_gateway()
    assert [gateway.api.get_gateway_info().load_balancing_group for gateway in (east, west)] == [2, 1]
    export = lab.export(location="east")
    host = lab.multipath(export)
    place = {"subsystem_nqn": export.nqn, "nsid": export.nsid}
    served_by(host, export, east)
    with verified_io(host, export.nsid):
        east.api.namespace_change_location(location="west", **place)
        served_by(host, export, west)
        lab.ceph("nvme-gw", "disable", "client.nvmeof.gw1", lab.pool, "")
        served_by(host, export, east)
    assert east.raw.namespace_change_location(location="north", **place).status == errno.ENODEV


def test_a_gateway_that_returns_at_a_new_address_keeps_its_identity(lab):
    first, second = lab.gateways
    export = lab.export(anagrpid=1)
    lab.connect(export, lab.owner(export, among=[first])).write(export.nsid, 0, b"x" * 512)
    first.kill()
    moved = lab.add_gateway({"gateway.name": "client.nvmeof.gw0"})
    moved.api.create_listener(nqn=export.nqn, host_name=moved.host, traddr=moved.addr, trsvcid=4420)
    assert moved.api.get_gateway_info().load_balancing_group == 1
    assert [each.addr for each in second.api.get_status().gateways] == [moved.addr, second.addr]
    host = lab.connect(export, lab.owner(export, among=[moved]))
    assert host.cntlid <= 2040
    assert host.read(export.nsid, 0, 1) == b"x" * 512


@pytest.mark.lab(gateways=0)
def test_we_stand_by_beside_an_upstream_gateway_and_fence_the_last_one(lab):
    upstream = lab.add_gateway(upstream=True)
    export = lab.export(wait=False)
    address = {"trtype": "TCP", "adrfam": "IPv4", "traddr": upstream.addr, "trsvcid": "4420"}
    # The monitor's client would do this.
    upstream.spdk(
        "nvmf_subsystem_listener_set_ana_state", nqn=export.nqn, listen_address=address, ana_state="optimized"
    )
    old_path = lab.connect(export, upstream)
    old_path.write(export.nsid, 0, b"o" * 512)
    ours = lab.add_gateway()
    ours.api.create_listener(nqn=export.nqn, host_name=ours.host, traddr=ours.addr, trsvcid=4420)
    new_path = lab.connect(export, ours)
    assert "upstream gateway is running" in reasons(ours)
    assert new_path.execute(new_path.write_command(export.nsid, 0, b"!" * 512)).path_error

    upstream.cut_ceph()
    ghost = old_path.submit(old_path.write_command(export.nsid, 0, b"g" * 512))
    lab.owner(export, among=[ours])
    new_path.write(export.nsid, 0, b"n" * 512)
    upstream.heal()
    wait_for(ghost.done, "the held write to end", 120)
    assert ghost.exception() or ghost.result().status
    assert new_path.read(export.nsid, 0, 1) == b"n" * 512


def test_the_kernel_rides_through_a_kill_and_a_failback(lab, guest):
    first, second = lab.gateways
    export = lab.export(256 << 20, anagrpid=1)
    device = guest.attach(export)
    guest.run(f"""
        mkfs.ext4 -q {device}; mkdir -p /tmp/disk; mount {device} /tmp/disk; cd /tmp
        (
            set +e; status=0
            until [ -e /lab/shared/stop ] || [ $status != 0 ]; do
                fio --name=check --directory=/tmp/disk --size=8M --rw=randwrite --bs=16k --direct=1 \\
                    --ioengine=libaio --iodepth=8 --verify=crc32c --verify_fatal=1 --randrepeat=0
                status=$?
            done
            echo $status >/lab/shared/status
        ) >/lab/shared/fio.log 2>&1 &
    """)

    def is_written_through(gateway):
        def writes():
            return gateway.api.namespace_get_io_stats(subsystem_nqn=export.nqn, nsid=export.nsid).num_write_ops

        before = writes()
        wait_for(lambda: writes() > before + 100 or (lab.shared / "status").exists(), f"writes through {gateway}", 120)

    is_written_through(first)
    first.kill()
    is_written_through(second)
    first.start()
    is_written_through(first)
    (lab.shared / "stop").touch()
    status = wait_for(lambda: (lab.shared / "status").read_text().strip(), ignore=FileNotFoundError)
    assert status == "0", (lab.shared / "fio.log").read_text()
    guest.run(f"umount /tmp/disk && e2fsck -fn {device}")
