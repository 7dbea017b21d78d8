"""Port 8009 lists the live listeners of the whole group, to the hosts that may use them."""

import json

import pytest
from msgspec.structs import replace
from support.nvme import DISCOVERY_NQN, HOST_NQN, Controller, discover
from support.roster import amend_roster

from control.model.records import Socket
from control.model.roster import Member, Path, Report

pytestmark = pytest.mark.lab(gateways=2)

DISCOVERY_LOG = 0x70
STRANGER = "nqn.2016-06.io.spdk:stranger"
IPV4, IPV6 = 1, 2
SECURE_REQUIRED, SECURE_NOT_REQUIRED, TLS_1_3 = 1, 2, 2


def paths(entries):
    return {(each.subnqn, each.traddr) for each in entries}


def everywhere(lab, *nqns):
    return {(nqn, gateway.addr) for nqn in nqns for gateway in lab.gateways}


def test_each_gateway_lists_the_group_to_the_hosts_it_admits(lab, wait_for):
    public, private = lab.subsystem(), lab.subsystem(host=HOST_NQN)
    for gateway in lab.gateways:
        wait_for(lambda gateway=gateway: paths(discover(gateway.addr)) == everywhere(lab, public, private))
        assert paths(discover(gateway.addr, host_nqn=STRANGER)) == everywhere(lab, public)


def test_entries_carry_the_address_family_and_security(lab, wait_for):
    first, second = lab.gateways
    nqn = lab.subsystem([first], host=HOST_NQN)
    second.api.create_listener(nqn=nqn, host_name=second.host, traddr=second.addr6, adrfam="ipv6", secure=True)
    entries = wait_for(lambda: len(found := discover(first.addr)) == 2 and found)
    assert {(each.traddr, each.trsvcid, each.adrfam, each.treq & 3, each.sectype) for each in entries} == {
        (first.addr, "4420", IPV4, SECURE_NOT_REQUIRED, 0),
        (second.addr6, "4421", IPV6, SECURE_REQUIRED, TLS_1_3),
    }
    assert len({each.portid for each in entries}) == 2


def test_every_persistent_host_hears_of_every_change(lab):
    first, second = lab.gateways
    hosts = [lab.cleanups.enter_context(Controller(first.addr, DISCOVERY_NQN, 8009)) for _ in range(3)]

    def learn(expected):
        """Reads the log only when told to, as a host does."""
        for host in hosts:
            host.wait_for_event(DISCOVERY_LOG)
            while paths(host.discovery_log()[1]) != expected:
                host.wait_for_event(DISCOVERY_LOG)

    nqn = lab.subsystem([second], host=HOST_NQN)
    learn({(nqn, second.addr)})
    second.api.remove_host(subsystem_nqn=nqn, host_nqn=HOST_NQN)
    learn(set())
    second.api.add_host(subsystem_nqn=nqn, host_nqn="*")
    learn({(nqn, second.addr)})
    first.api.create_listener(nqn=nqn, host_name=first.host, traddr=first.addr, trsvcid=4420)
    learn(everywhere(lab, nqn))
    second.kill()
    learn({(nqn, first.addr)})
    second.start()
    learn(everywhere(lab, nqn))
    first.api.delete_subsystem(subsystem_nqn=nqn, force=True)
    learn(set())


def live_paths(guest):
    listing = json.loads(guest.run("nvme list-subsys -o json").stdout or "[]")
    return {
        (subsystem["NQN"], path["Address"].split(",")[0].removeprefix("traddr="))
        for host in listing
        for subsystem in host["Subsystems"]
        for path in subsystem["Paths"]
        if path["State"] == "live" and subsystem["NQN"] != DISCOVERY_NQN
    }


def test_connect_all_finds_every_path(lab, guest, wait_for):
    expected = everywhere(lab, lab.export().nqn, lab.subsystem(host=guest.host_nqn))
    lab.subsystem(host=STRANGER)
    wait_for(lambda: paths(discover(lab.gateway.addr, host_nqn=guest.host_nqn)) == expected)
    guest.run(f"nvme connect-all -t tcp --traddr {lab.gateway.addr} -s 8009")
    assert live_paths(guest) == expected


@pytest.mark.long
def test_nvme_stas_follows_the_group(lab, guest, wait_for):
    first = lab.subsystem()
    guest.run(f"""
        mkdir -p /run/dbus /etc/stas
        printf '[Service Discovery]\\nzeroconf=disabled\\n[Controllers]\\n' >/etc/stas/stafd.conf
        echo 'controller=transport=tcp;traddr={lab.gateway.addr};trsvcid=8009' >>/etc/stas/stafd.conf
        dbus-daemon --system --fork
        /usr/lib/systemd/systemd-udevd --daemon >/dev/null 2>&1
        for daemon in stafd stacd; do
            RUNTIME_DIRECTORY=/run setsid /usr/sbin/$daemon >/tmp/$daemon.log 2>&1 </dev/null &
        done
    """)
    wait_for(lambda: live_paths(guest) == everywhere(lab, first), timeout_s=180, interval_s=2)
    second = lab.subsystem()
    wait_for(lambda: live_paths(guest) == everywhere(lab, first, second), timeout_s=120, interval_s=2)


@pytest.mark.lab(gateways=1)
def test_sixteen_peers_with_sixteen_ipv6_listeners_each_are_all_listed(lab, wait_for):
    nqn = lab.subsystem()

    def peer(number):
        sockets = [Socket(f"2001:db8:1111:2222:3333:4444:{0x1000 + number:x}:{0x1000 + n:x}", 44200) for n in range(16)]
        # The gateway does not probe a listener of this kind, and gives a starting peer 30 s for its first beat.
        paths = tuple(Path(socket._replace(transport="RDMA"), False) for socket in sockets)
        name = f"peer{number}"
        return Member(name, number, name, "", 0, name, "", name, report=Report(paths={nqn: paths}, starting=True))

    peers = {f"peer{number}": peer(number) for number in range(2, 18)}
    amend_roster(lab, lambda roster: replace(roster, members=roster.members | peers))
    wait_for(lambda: len(paths(discover(lab.gateway.addr))) == 1 + 16 * 16, timeout_s=10)
