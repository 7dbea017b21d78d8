import json
import random
import uuid

import pytest

from control.ha import balance
from control.model import names
from control.model.errors import GatewayError
from control.model.records import (
    Encryption,
    Host,
    KeptHost,
    KmipEndpoint,
    Listener,
    Namespace,
    NamespaceHost,
    Qos,
    SizeRefresh,
    Subsystem,
)
from control.model.roster import Member, Report, Roster
from control.model.state import Change, State
from control.store import codec

NQN = "nqn.2016-06.io.spdk:é/1"
HOST = "nqn.2014-08.org.nvmexpress:uuid:0f9d3c1e-0000-4000-8000-000000000001"
RECORDS = [
    Subsystem(NQN, "Ceph1", 512, network_mask=("192.0.2.0/24",)),
    Namespace(
        NQN, 7, "rbd", "a_b", str(uuid.UUID(int=7)), 4096, size=1 << 60, encryption_entries=(Encryption("luks2", "1"),)
    ),
    Namespace(NQN, 8, "rbd", "a", str(uuid.UUID(int=8)), 512, anagrpid=3, pinned=True),
    Qos(NQN, 7, rw_ios_per_second=2000),
    SizeRefresh(NQN, 7, "1.5"),
    NamespaceHost(NQN, 7, HOST),
    Host(NQN, "*"),
    Host(NQN, HOST, psk="top-secret"),
    KeptHost(NQN, HOST),
    Listener(NQN, "gw0", "2001:db8::1", 4420),
    KmipEndpoint(NQN, "vault", "keys.example", 5696),
]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.PREFIX)
def test_a_record_reads_back(record):
    assert codec.decode(record.key, codec.encode(record)) == record


def test_a_rewrite_keeps_fields_of_a_newer_upstream():
    stored = json.loads(codec.encode(RECORDS[1], b'{"novelty": 1, "nsid": 9}'))
    assert (stored["novelty"], stored["nsid"], stored["size"]) == (1, 7, str(1 << 60))


def test_a_damaged_value_is_unreadable_or_belongs_to_its_key_and_is_never_quoted():
    dice = random.Random(2)
    for _ in range(3000):
        record = dice.choice(RECORDS)
        value = bytearray(codec.encode(record))
        value[dice.randrange(len(value))] = dice.choice(b'"{}[],:0-e_\xff\0n')
        try:
            assert codec.decode(record.key, bytes(value)).key == record.key
        except codec.UnreadableRecord as error:
            assert "top-secret" not in str(error)


def test_a_state_built_step_by_step_equals_one_built_at_once():
    dice, state, stored = random.Random(3), State(), set()
    for _ in range(500):
        put, drop = (tuple(dice.sample(RECORDS, dice.randint(0, 3))) for _ in range(2))
        before, size_before = state, len(stored)
        state, stored = state.changed(Change(put, drop)), stored - set(drop) | set(put)
        assert set(state.scope(NQN).records()) == stored
        assert state.by_uuid == State().changed(Change(tuple(stored))).by_uuid
        assert len(before.scope(NQN).records()) == size_before


@pytest.mark.parametrize(
    "nqn",
    [
        "",
        "nqn.2016-06.io.spdk",
        "nqn.16-06.io.spdk:a",
        "nqn.2016-06.1o:a",
        "nqn.2016-06.io:a_b",
        "nqn.2016-06.io:a\n",
        "nqn.2016-06.io:" + "é" * 105,
        names.DISCOVERY_NQN,
        "nqn.2014-08.org.nvmexpress:uuid:123",
    ],
)
def test_malformed_nqns_are_refused(nqn):
    with pytest.raises(GatewayError):
        names.check_nqn("The NQN", nqn, strict=True)


def balanced(state, roster, gone=(), pinned=()):
    for _ in range(200):
        if not (change := balance.rebalance(state, roster, gone, pinned, 8)):
            return state
        assert len(change.put) <= 8
        state = state.changed(change)
    raise AssertionError("The balancer never rests")


def random_group(dice, gateways, location=lambda index: ""):
    members = [
        Member(f"gw{i}", i, "", "", 0, "", incarnation="up", report=Report(location=location(i)))
        for i in range(1, gateways + 1)
    ]
    records = []
    for nqn in map(str, range(dice.randint(1, 8))):
        records.append(Subsystem(nqn, nqn))
        for nsid in range(1, dice.randint(2, 20)):
            identity = str(uuid.UUID(int=dice.getrandbits(128)))
            where = location(dice.randint(1, gateways))
            records.append(Namespace(nqn, nsid, "rbd", identity, identity, 512, dice.randint(1, 6), location=where))
    return State().changed(Change(tuple(records))), Roster(members={member.name: member for member in members})


@pytest.mark.parametrize("seed", range(40))
def test_balancing_evens_out_every_subsystem_and_empties_groups_that_are_gone(seed):
    dice = random.Random(seed)
    gateways = dice.randint(2, 5)
    state = balanced(*random_group(dice, gateways), gone={"gw1"})
    for scope in state.subsystems():
        sizes = [scope.group_sizes.get(group, 0) for group in range(2, gateways + 1)]
        assert sum(sizes) == scope.count(Namespace)
        assert max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("seed", range(40))
def test_balancing_follows_locations_and_never_moves_a_pinned_namespace(seed):
    dice = random.Random(seed)
    before, roster = random_group(dice, 4, lambda index: "east" if index % 2 else "west")
    pinned = {identity for identity in before.by_uuid if dice.random() < 0.3}
    for identity, namespace in balanced(before, roster, pinned=pinned).by_uuid.items():
        if identity in pinned:
            assert namespace == before.by_uuid[identity]
        else:
            assert roster.members[f"gw{namespace.anagrpid}"].report.location == namespace.location
