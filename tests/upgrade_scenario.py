"""`make test-upgrade`: what the last release made and runs is upgraded piece by piece, under verified I/O."""

import contextlib
import os
import uuid

import pytest
from support.card import HOST_NQN as CARD_NQN
from support.card import Card
from support.credentials import dhchap_key, tls_key
from support.lab import MIB
from support.management import OTHER_HOST, admits
from support.nvme import HOST_NQN, NvmeError, Status
from support.snap import Snap
from support.vhost import ReconnectingDisk
from support.waiting import wait_for
from support.writer import BLOCK, EXTENT_BLOCKS, Writer

pytestmark = [pytest.mark.long, pytest.mark.lab(gateways=0)]

OLD = "46e3a42"
NEW = ""  # The checkout.
# Balancing often enough that it would undo the pins during the run.
SETTINGS = {"gateway.rebalance_period_sec": 2}
WRITE_EXCLUSIVE = 1
HOLDER_KEY, OTHER_KEY = 11, 22
DATA = os.urandom(4096)


class SplitCard:
    """The agent and its data path in a container each, as the systemd units run them."""

    def __init__(self, lab):
        self.agent, self.data_path = Card(lab), Card(lab, 14)
        self.settings = {"nic.start_spdk": False, "nic.run_dir": self.agent.home / "run"}

    def start_agent(self, release):
        self._stop(self.agent)
        self.agent.start(self.settings, release=release, wait=False, command=self._command())

    def start_data_path(self, release):
        self._stop(self.data_path)
        self.data_path.start(self.settings, release=release, wait=False, command=self._command("--spdk"))

    def wait_until_well(self, paths=None):
        self.agent.wait_ready()
        for name, volume in self.agent.volumes().items():
            self.agent.wait_state(name, paths=None if volume["rbd"] else paths)

    @staticmethod
    def _command(*options):
        return ["nvmeof-nic", "-c", "/src/ceph-nvmeof.conf", *options]

    @staticmethod
    def _stop(card):
        if card.node.running:
            card.node.stop()
            wait_for(lambda: not card.node.running, f"{card.node} to stop")


class Group:
    """Three old gateways and an old card, with one of everything that they store."""

    def __init__(self, lab):
        self.lab = lab
        for _ in range(3):
            lab.add_gateway(SETTINGS, release=OLD)
        self.api = lab.gateway.api
        self.nqn = lab.subsystem(host=HOST_NQN)
        self.api.add_host(subsystem_nqn=self.nqn, host_nqn=OTHER_HOST)
        self.pinned = [self._pin(self.export(), 2) for _ in range(3)]
        self.reserved, self.limited = self.pinned[0], self.export()
        self.api.namespace_set_qos_limits(subsystem_nqn=self.nqn, nsid=self.limited.nsid, rw_ios_per_second=2000)
        self.hidden = self.export(no_auto_visible=True, wait=False)
        self.api.namespace_add_host(subsystem_nqn=self.nqn, nsid=self.hidden.nsid, host_nqn=HOST_NQN)
        self.host = lab.multipath(self.reserved)
        self.other = lab.multipath(self.reserved, host_nqn=OTHER_HOST)
        self._reserve()
        self.card = SplitCard(lab)
        self._attach_volumes()

    def export(self, **fields):
        return self.lab.export(8 * MIB, **{"nqn": self.nqn} | fields)

    def _pin(self, export, group):
        self.api.namespace_change_load_balancing_group(subsystem_nqn=export.nqn, nsid=export.nsid, anagrpid=group)
        return export

    def _reserve(self):
        nsid, owner = self.reserved.nsid, self.lab.owner(self.reserved, [self.lab.gateways[1]])
        with self.lab.connect(self.reserved, owner) as holder:
            holder.register(nsid, HOLDER_KEY, persist=True)
            holder.acquire(nsid, HOLDER_KEY, WRITE_EXCLUSIVE)
        with self.lab.connect(self.reserved, owner, host_nqn=OTHER_HOST) as other:
            other.register(nsid, OTHER_KEY)

    def _attach_volumes(self):
        """The card is the host with keys: DH-HMAC-CHAP for one subsystem, and TLS for another."""
        lab, agent = self.lab, self.card.agent
        self.card.start_data_path(OLD)
        self.card.start_agent(OLD)
        agent.wait_ready()
        host_key, controller_key, psk = dhchap_key(), dhchap_key(), tls_key()
        self.api.add_host(
            subsystem_nqn=self.nqn, host_nqn=CARD_NQN, dhchap_key=host_key, dhchap_ctrlr_key=controller_key
        )
        secure = lab.subsystem(gateways=[], host=None)
        self.api.add_host(subsystem_nqn=secure, host_nqn=CARD_NQN, psk=psk)
        for gateway in lab.gateways:
            gateway.api.create_listener(nqn=secure, host_name=gateway.host, traddr=gateway.addr, secure=True)
        plain, secret = self.export(), self.export(nqn=secure, wait=False)
        lab.rbd("create", "local", "--size=8M")
        keys = ["--dhchap-key-file", agent.key("host", host_key.encode())]
        keys += ["--dhchap-ctrlr-key-file", agent.key("controller", controller_key.encode())]
        agent.attach("plain", plain, *keys)
        keys = ["--psk-file", agent.key("psk", psk.encode()), "--key-file", agent.key("xts", os.urandom(64))]
        agent.attach("secret", secret, *keys, "--init-encryption")
        agent.attach("local", "local")
        self.volume_images = {"plain": plain.image, "secret": secret.image, "local": "local"}

    def upgrade(self, gateway):
        gateway.restart(SETTINGS, release=NEW)
        wait_for(lambda: all(path.states for path in self.host.paths), "the host's paths")

    def check(self):
        """All that the old release set up still holds, through every gateway."""
        self.card.wait_until_well(paths=len(self.lab.gateways))
        wait_for(lambda: not any(gateway.api.get_status().problems for gateway in self.lab.gateways), "good health")
        for gateway in self.lab.gateways:
            assert not admits(gateway.addr, self.nqn, host_nqn=CARD_NQN), "without its key"
            assert not admits(gateway.addr, self.nqn, host_nqn="nqn.2016-06.io.spdk:unlisted")
            with self.lab.connect(self.nqn, gateway, host_nqn=OTHER_HOST) as other:
                assert self.hidden.nsid not in other.namespaces()
            listed = {each.nsid: each for each in gateway.api.list_namespaces(subsystem=self.nqn).namespaces}
            assert [listed[export.nsid].load_balancing_group for export in self.pinned] == [2] * 3
            assert listed[self.limited.nsid].rw_ios_per_second == 2000
        self.check_reservation()

    def check_reservation(self):
        nsid = self.reserved.nsid
        with pytest.raises(NvmeError) as refusal:
            self.other.write(nsid, 4096, DATA)
        assert refusal.value.status == Status.RESERVATION_CONFLICT
        report = self.host.optimized(nsid)[0].controller.reservations(nsid)
        assert sorted(report.keys.values()) == [HOLDER_KEY, OTHER_KEY]
        assert [report.keys[holder] for holder in report.holders] == [HOLDER_KEY]

    def change(self, maker, changer):
        """One gateway adds a namespace and a host with a key. Another changes them, and then removes them."""
        lab, name = self.lab, f"made-by-{maker}-{uuid.uuid4().hex[:8]}"
        image = {"rbd_pool_name": lab.pool, "rbd_image_name": name, "block_size": BLOCK, "size": 8 * MIB}
        nsid = maker.api.namespace_add(subsystem_nqn=self.nqn, create_image=True, trash_image=True, **image).nsid
        namespace = {"subsystem_nqn": self.nqn, "nsid": nsid}
        host = {"subsystem_nqn": self.nqn, "host_nqn": f"nqn.2016-06.io.spdk:{name}"}
        maker.api.add_host(**host, dhchap_key=dhchap_key())
        self.host.write(nsid, 0, DATA)
        changer.api.namespace_resize(**namespace, new_size=16)
        changer.api.change_host_key(**host, dhchap_key=dhchap_key())
        for gateway in (maker, changer):
            group = gateway.api.get_gateway_info().load_balancing_group
            changer.api.namespace_change_load_balancing_group(**namespace, anagrpid=group)
            wait_for(lambda: [path.address for path in self.host.optimized(nsid)] == [gateway.addr])  # noqa: B023
            wait_for(lambda: self.host.optimized(nsid)[0].controller.identify_namespace(nsid).size == 16 * MIB)
            assert self.host.read(nsid, 0, 8) == DATA
            assert not admits(gateway.addr, self.nqn, host_nqn=host["host_nqn"]), "without its key"
        assert maker.cli("export").stdout == changer.cli("export").stdout
        changer.api.remove_host(**host)
        changer.api.namespace_delete(**namespace, i_am_sure=True)
        wait_for(lambda: not any(nsid in path.states for path in self.host.paths), "the namespace to go")
        assert name not in lab.rbd("ls").split()

    def configuration(self):
        """Without the groups that balancing chose, or empty fields, of which a newer release has more."""
        stored = self.api.get_configuration()
        for namespace in stored.namespaces:
            if namespace.uuid not in stored.pinned:
                namespace.ClearField("anagrpid")
        for record in (*stored.subsystems, *stored.namespaces):
            for field, value in record.ListFields():
                if not value:
                    record.ClearField(field.name)
        return stored

    def volumes(self):
        """Without which of the paths is active, since balancing chooses that too."""
        volumes = self.card.agent.volumes()
        for volume in volumes.values():
            del volume["libvirt_xml"], volume["qemu_migration_blocker"]  # Release 46e3a42 has neither.
            volume["path_states"] = sorted(path.pop("state") for path in volume["paths"])
        return volumes


def in_image(lab, image, writer):
    """For each extent that was written, whether plain librbd reads the same."""
    content, size = lab.image_bytes(image), EXTENT_BLOCKS * BLOCK
    return {content[extent * size :][:size] == data for extent, data in writer.written.items()}


def test_a_group_and_its_card_are_upgraded_one_at_a_time(lab):
    group = Group(lab)
    (first, second, third), card = lab.gateways, group.card
    before, volumes = group.configuration(), group.volumes()
    assert set(before.pinned) == {export.uuid for export in group.pinned}
    exports = (group.reserved, group.limited, group.hidden)
    writers = {export.image: Writer(group.host, export.nsid) for export in exports}
    for name, image in group.volume_images.items():
        writers[image] = Writer(lab.cleanups.enter_context(ReconnectingDisk(card.agent.disks / name)), 1)

    def step(what):
        print(what)
        for writer in writers.values():
            writer.progress()
        group.check()

    with contextlib.ExitStack() as writing:
        for writer in writers.values():
            writing.enter_context(writer)
        step("all old")
        group.upgrade(first)
        step("one new gateway")
        group.change(first, second)
        group.change(third, first)
        card.start_agent(NEW)
        step("a new agent, on the old data path")
        # The reservation goes to a peer, and comes back to a new gateway.
        second.stop()
        lab.owner(group.reserved, [first, third])
        group.check_reservation()
        group.upgrade(second)
        step("two new gateways")
        group.change(third, second)
        second.kill()
        lab.owner(group.reserved, [first, third])
        group.upgrade(second)
        step("a failover in the mixed group")
        card.start_data_path(NEW)
        step("a new data path")
        group.upgrade(third)
        step("all new")
        group.change(third, first)
        assert group.configuration() == before
        assert group.volumes() == volumes
        # What the old release knew by name now belongs to its image, even when it is opened again.
        for image in writers:
            lab.rbd("rename", image, f"{image}-renamed")
            lab.rbd("create", image, "--size=8M")
        for gateway in lab.gateways:
            group.upgrade(gateway)
        card.start_data_path(NEW)
        step("renamed images")

    for image, writer in writers.items():
        print(f"{image}: {writer.writes} writes, longest stall {writer.longest_stall_s:.1f} s")
        assert in_image(lab, f"{image}-renamed", writer) == {image != group.volume_images["secret"]}
        assert not any(lab.image_bytes(image))


@pytest.mark.parametrize("order", [("agent", "data_path"), ("data_path", "agent")], ids="-then-".join)
def test_a_relay_to_snap_gets_its_keys_and_keeps_its_disk(lab, order):
    card = SplitCard(lab)
    snap = Snap(card.data_path)
    card.settings["nic.snap_socket"] = snap.socket
    card.start_data_path(OLD)
    snap.start()
    card.start_agent(OLD)
    card.agent.wait_ready()
    lab.rbd("create", "local", "--size=8M")
    host = snap.host(card.agent.attach("local", "local", front_end="snap-nvme")["device"])
    assert snap.relay_admits_a_host_without_keys("local")
    with Writer(host, 1) as writer:
        for part in order:
            getattr(card, f"start_{part}")(NEW)
            card.wait_until_well()
            writer.progress()
        assert not snap.relay_admits_a_host_without_keys("local")
    assert in_image(lab, "local", writer) == {True}
    assert card.agent.detach("local")["error_message"] == ""
    assert snap.violations == snap.spdk("keyring_get_keys") == []
