"""The stored configuration under concurrency, kills and damage."""

import errno
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import rados
import rbd
from support.waiting import wait_for

STATE = "nvmeof.state"
SIZE = 4 << 20


def stored(lab, key):
    with rados.ReadOpCtx() as op:
        values, _ = lab.ioctx.get_omap_vals_by_keys(op, (key,))
        lab.ioctx.operate_read_op(op, STATE)
        return dict(values).get(key)


def store(lab, values):
    values = values | {"omap_version": b"%d" % (int(stored(lab, "omap_version")) + 1)}
    with rados.WriteOpCtx() as op:
        lab.ioctx.set_omap(op, tuple(values), tuple(values.values()))
        lab.ioctx.operate_write_op(op, STATE)


def through_api(gateway):
    found = set()
    for subsystem in gateway.api.list_subsystems().subsystems:
        found.add((subsystem.nqn,))
        found |= {(subsystem.nqn, "host", each.nqn) for each in gateway.api.list_hosts(subsystem=subsystem.nqn).hosts}
    for each in gateway.api.list_namespaces(subsystem="*").namespaces:
        found.add((each.ns_subsystem_nqn, "namespace", each.nsid, each.uuid, each.rw_ios_per_second))
    return found


def in_target(gateway):
    limits = {bdev["name"]: bdev["limits"].get("commands", 0) for bdev in gateway.spdk("bdev_rbd_get_images")}
    found = set()
    for subsystem in gateway.spdk("nvmf_get_subsystems"):
        if subsystem["subtype"] == "NVMe":
            nqn = subsystem["nqn"]
            found.add((nqn,))
            found |= {(nqn, "host", each["nqn"]) for each in subsystem["hosts"]}
            for each in subsystem["namespaces"]:
                found.add((nqn, "namespace", each["nsid"], each["uuid"], limits.pop(each["bdev_name"], None)))
    return found | {("stray bdev", name) for name in limits}


class Client:
    """Changes a subsystem of its own through any gateway, and knows exactly what it should hold."""

    def __init__(self, lab, seed, number):
        self.lab, self.dice = lab, random.Random(f"{seed} {number}")
        self.nqn, self.facts, self.acknowledged = f"nqn.2016-06.io.spdk:client{number}", set(), 0

    def choose(self):
        """A call, and the facts that hold if it takes effect."""
        dice, nqn, facts = self.dice, self.nqn, self.facts
        if not facts:
            return "create_subsystem", {"enable_ha": True}, {(nqn,)}
        if dice.random() < 0.04:
            return "delete_subsystem", {"force": True}, set()
        if dice.random() < 0.3:
            fact = (nqn, "host", f"nqn.2016-06.io.spdk:host{dice.randrange(3)}")
            return "remove_host" if fact in facts else "add_host", {"host_nqn": fact[2]}, facts ^ {fact}
        nsid = dice.randint(1, 4)
        old = next((fact for fact in facts if fact[1:3] == ("namespace", nsid)), None)
        if old is None:
            identity = str(uuid.UUID(int=dice.getrandbits(128)))
            image = {"rbd_pool_name": "rbd", "rbd_image_name": f"{nqn[-1]}-{nsid}", "create_image": True, "size": SIZE}
            fields = {"nsid": nsid, "uuid": identity, "block_size": 512, **image}
            return "namespace_add", fields, facts | {(nqn, "namespace", nsid, identity, 0)}
        if dice.random() < 0.5:
            return "namespace_delete", {"nsid": nsid}, facts - {old}
        limit = 1000 * dice.randint(1, 50)
        return (
            "namespace_set_qos_limits",
            {"nsid": nsid, "rw_ios_per_second": limit},
            facts - {old} | {(*old[:4], limit)},
        )

    def observed(self, gateway):
        found = set()
        if gateway.raw.list_subsystems(subsystem_nqn=self.nqn, timeout=5).subsystems:
            found = {(self.nqn,)} | {
                (self.nqn, "host", h.nqn) for h in gateway.api.list_hosts(subsystem=self.nqn).hosts
            }
            for each in gateway.api.list_namespaces(subsystem=self.nqn).namespaces:
                found.add((self.nqn, "namespace", each.nsid, each.uuid, each.rw_ios_per_second))
        return {"facts": found}

    def read_anywhere(self):
        return wait_for(lambda: self.observed(self.dice.choice(self.lab.gateways)), ignore=grpc.RpcError)["facts"]

    def run(self, stop):
        while not stop.is_set():
            method, fields, outcome = self.choose()
            gateway = self.dice.choice(self.lab.gateways)
            try:
                reply = getattr(gateway.raw, method)(subsystem_nqn=self.nqn, **fields)
            except grpc.RpcError:
                # Its fate is unknown, but is all or nothing. A write of the dead may take a moment to land.
                stop.wait(0.5)
                before, self.facts = self.facts, self.read_anywhere()
                assert self.facts in (before, outcome)
                continue
            assert reply.status == 0, f"{method}: {reply.error_message}"
            self.facts, self.acknowledged = outcome, self.acknowledged + 1
            assert self.read_anywhere() == outcome, f"{method} was acknowledged"


@pytest.mark.lab(gateways=2)
@pytest.mark.parametrize(("seed", "kills"), [(1, 4), pytest.param(2, 40, marks=pytest.mark.long)])
def test_concurrent_changes_with_kills_leave_everything_equal_to_what_was_acknowledged(lab, seed, kills):
    dice, stop = random.Random(seed), threading.Event()
    clients = [Client(lab, seed, number) for number in range(4)]
    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(client.run, stop) for client in clients]
        try:
            for _ in range(kills):
                goal = sum(client.acknowledged for client in clients) + dice.randint(10, 40)
                wait_for(
                    lambda goal=goal: sum(c.acknowledged for c in clients) >= goal or any(r.done() for r in running)
                )
                victim = dice.choice(lab.gateways)
                if dice.random() < 0.3:
                    victim.kill_target()
                else:
                    victim.kill()
                    victim.start()
        finally:
            stop.set()
    for each in running:
        each.result()
    expected = set().union(*(client.facts for client in clients))
    for gateway in lab.gateways:
        assert through_api(gateway) == expected
        wait_for(lambda gateway=gateway: in_target(gateway) == expected, f"{gateway}'s target", ignore=OSError)


def race(*calls):
    start = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: (start.wait(), call())[1], calls))


def adding(gateway, nqn, image, **fields):
    request = {"subsystem_nqn": nqn, "rbd_pool_name": "rbd", "rbd_image_name": image, "block_size": 512} | fields
    return lambda: gateway.raw.namespace_add(**request)


@pytest.mark.lab(gateways=2)
def test_racing_requests_get_distinct_nsids_and_export_a_new_image_once(lab):
    nqn = lab.subsystem()
    new = {"create_image": True, "size": SIZE}
    replies = race(*(adding(lab.gateways[number % 2], nqn, f"own{number}", **new) for number in range(8)))
    assert sorted(reply.nsid for reply in replies) == list(range(1, 9))
    for number in range(5):
        replies = race(*(adding(gateway, nqn, f"shared{number}", **new) for gateway in lab.gateways))
        assert sorted(reply.status for reply in replies) == [0, errno.EEXIST]
        assert f"shared{number}" in rbd.RBD().list(lab.ioctx)


def test_two_groups_that_ask_at_the_same_instant_export_an_image_once(lab):
    stranger = lab.add_gateway({"gateway.group": "other_group"})
    request = {"subsystem_nqn": "nqn.2016-06.io.spdk:a", "enable_ha": True}
    places = [(gateway, gateway.api.create_subsystem(**request).nqn) for gateway in lab.gateways]
    assert places[1] == (stranger, "nqn.2016-06.io.spdk:a.other-group")
    rbd.RBD().create(lab.ioctx, "disk", SIZE)
    for _ in range(10):
        replies = race(*(adding(gateway, nqn, "disk") for gateway, nqn in places))
        assert sorted(reply.status for reply in replies) == [0, errno.EEXIST]
        gateway, nqn = places[replies[0].status != 0]
        gateway.api.namespace_delete(subsystem_nqn=nqn, nsid=1)
    assert [adding(gateway, nqn, "disk", force=True)().status for gateway, nqn in places] == [0, 0]


def test_a_change_waits_for_the_lock_of_an_upstream_gateway(lab):
    lab.ioctx.lock_exclusive(STATE, "omap_file_lock", "theirs", duration=60)
    with ThreadPoolExecutor(1) as pool:
        creation = pool.submit(lab.subsystem)
        with pytest.raises(TimeoutError):
            creation.result(0.5)
        assert not lab.gateway.api.list_subsystems().subsystems
        lab.ioctx.unlock(STATE, "omap_file_lock", "theirs")
        creation.result(30)
    lab.ioctx.lock_shared(STATE, "omap_file_lock", "theirs", "", duration=1)
    lab.ioctx.unlock(STATE, "omap_file_lock", "theirs")


def test_bad_records_are_shown_left_intact_and_stop_nothing_else(lab):
    export = lab.export()
    good = stored(lab, f"namespace_{export.nqn}_1")
    without_image = good.replace(b'"nsid": 1', b'"nsid": 3').replace(export.image.encode(), b"absent")
    bad = {
        f"namespace_{export.nqn}_2": b'{"nsid": \xff',
        f"namespace_{export.nqn}_3": without_image.replace(export.uuid.encode(), str(uuid.uuid4()).encode()),
        "novelty_1": b"?",
    }
    store(lab, bad)
    lab.gateway.restart()

    problems = {each.object: each.reason for each in lab.gateway.api.get_status().problems}
    assert problems.keys() == {f"namespace_{export.nqn}_2", f"{export.nqn}/3", "novelty_1"}
    assert "corrupt" in problems[f"namespace_{export.nqn}_2"]
    assert "unknown" in problems["novelty_1"]
    host = lab.connect(export)
    host.write(export.nsid, 0, b"x" * 512)
    assert adding(lab.gateway, export.nqn, "new", nsid=2, create_image=True, size=SIZE)().status == errno.EUCLEAN
    assert lab.export(nqn=export.nqn).nsid == 4

    rbd.RBD().create(lab.ioctx, "absent", SIZE)
    wait_for(lambda: host.namespaces() == [1, 3, 4])
    assert {key: stored(lab, key) for key in bad} == bad
