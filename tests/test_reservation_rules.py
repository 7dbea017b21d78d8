"""Reservation commands follow the specification's rules, whatever their arguments."""

import random
import struct
import uuid

import pytest
from support.nvme import Command, Io, Status
from support.scene import MIB, SECRET

WRITE_EXCLUSIVE = 1
FOR_ALL, FOR_ONE, READS_TOO = {5, 6}, {1, 2}, {2, 4, 6}  # Types of reservation.
ACQUIRE, PREEMPT, PREEMPT_AND_ABORT = range(3)
MOST_REGISTRANTS = 16


def register(nsid, action, current, new, ignore_key=0, persist=0):
    dword = action | ignore_key << 3 | persist << 30
    return Command(Io.RESERVATION_REGISTER, nsid, (dword,), struct.pack("<QQ", current, new))


def acquire(nsid, action, key, kind, preempted=0):
    return Command(Io.RESERVATION_ACQUIRE, nsid, (action | kind << 8,), struct.pack("<QQ", key, preempted))


def release(nsid, action, key, kind):
    return Command(Io.RESERVATION_RELEASE, nsid, (action | kind << 8,), struct.pack("<Q", key))


class Model:
    """Each command gives the statuses that are allowed for it."""

    def __init__(self):
        self.keys, self.kind, self.holder, self.persists = {}, 0, None, False

    @property
    def holders(self):
        return set(self.keys) if self.kind in FOR_ALL else {self.holder} - {None}

    def _remove(self, hosts):
        self.keys = {host: key for host, key in self.keys.items() if host not in hosts}
        if not self.holders & set(self.keys):
            self.kind, self.holder = 0, None

    def register(self, host, action, current, new, ignore_key, persist):
        matches = ignore_key or self.keys.get(host) == current
        conflict = {0: self.keys.get(host, new) != new, 1: host not in self.keys or not matches, 2: not matches}
        if action > 2 or (new == 0 and action != 1):
            return {Status.INVALID_FIELD} | ({Status.RESERVATION_CONFLICT} if conflict.get(action) else set())
        if conflict[action]:
            return {Status.RESERVATION_CONFLICT}
        self.persists = {0: self.persists, 2: False, 3: True}[persist]
        if action == 1:
            self._remove({host})
        else:
            self.keys[host] = new
        return {Status.SUCCESS}

    def acquire(self, host, action, key, kind, preempted):
        takes_over = self.kind and preempted == (0 if self.kind in FOR_ALL else self.keys[self.holder])
        victims = {each for each in self.keys if self.keys[each] == preempted}
        faults = set()
        if action > 2 or kind > 6 or (kind == 0 and (action == ACQUIRE or takes_over)):
            faults.add(Status.INVALID_FIELD)
        if action != ACQUIRE and self.kind and preempted == 0 and not takes_over:
            faults.add(Status.INVALID_FIELD)
        if self.keys.get(host) != key or (
            action == ACQUIRE and self.kind and (host not in self.holders or kind != self.kind)
        ):
            faults.add(Status.RESERVATION_CONFLICT)
        if action != ACQUIRE and self.kind in FOR_ALL and preempted and not victims:
            faults.add(Status.RESERVATION_CONFLICT)
        if faults:
            return faults
        if action != ACQUIRE:
            self._remove((victims or set(self.keys)) - {host} if takes_over else victims)
        if action == ACQUIRE or takes_over:
            self.kind, self.holder = kind, host
        return {Status.SUCCESS}

    def release(self, host, action, key, kind):
        if self.keys.get(host) != key:
            return {Status.RESERVATION_CONFLICT} | ({Status.INVALID_FIELD} if action > 1 else set())
        if action > 1:
            return {Status.INVALID_FIELD}
        if action == 0 and self.kind and kind != self.kind:  # Another registrant's release may just do nothing.
            return {Status.INVALID_FIELD} | (set() if host in self.holders else {Status.SUCCESS})
        if action == 1:
            self._remove(set(self.keys))
        elif host in self.holders:
            self.kind, self.holder = 0, None
        return {Status.SUCCESS}

    def access(self, host, writes):
        admitted = host in (self.holders if self.kind in FOR_ONE else self.keys)
        shut_out = self.kind and not admitted and (writes or self.kind in READS_TOO)
        return Status.RESERVATION_CONFLICT if shut_out else Status.SUCCESS


@pytest.mark.parametrize(("seed", "rounds"), [(1, 400), pytest.param(2, 10_000, marks=pytest.mark.long)])
def test_random_commands_match_a_model(scene, seed, rounds):
    chance, model, nsid = random.Random(seed), Model(), scene.nsid
    hosts = [scene.host(host_id=uuid.UUID(int=number)) for number in range(3)]  # Zero is a host identifier too.
    before = hosts[0].reservations(nsid)
    for _ in range(rounds):
        host = chance.choice(hosts)
        key = chance.choice([model.keys.get(host.host_id, 0)] * 6 + [0, 1])
        kind, other_key = chance.choice([*range(8), model.kind]), chance.randrange(4)
        build, arguments = chance.choice(
            [
                (
                    register,
                    (
                        chance.choice([0, 0, 0, 0, 1, 2, 7]),
                        key,
                        other_key,
                        chance.randrange(2),
                        chance.choice([0, 2, 3]),
                    ),
                ),
                (acquire, (chance.choice([0, 0, 1, 2, 2, 7]), key, kind, other_key)),
            ]
            * 3
            + [(release, (chance.choice([0, 0, 0, 0, 1, 7]), key, kind))]
        )
        step = before, host.host_id, build.__name__, arguments
        allowed = getattr(model, build.__name__)(host.host_id, *arguments)
        assert host.execute(build(nsid, *arguments)).status in allowed, step
        report = host.reservations(nsid)
        expected = model.keys, model.kind, model.holders, model.persists
        assert (report.keys, report.type, report.holders, report.persists) == expected, step
        assert report.generation != before.generation or report.keys == before.keys, step
        before, other = report, chance.choice(hosts)
        assert other.execute(Command(Io.FLUSH, nsid)).status == model.access(other.host_id, writes=True), step
        assert other.execute(other.read_command(nsid, 0, 1)).status == model.access(other.host_id, writes=False), step


@pytest.mark.parametrize("registered", [False, True], ids=["unregistered", "wrong-key"])
def test_a_refused_preempt_and_abort_is_answered(scene, registered):
    host = scene.host()
    if registered:
        host.register(scene.nsid, 1)
    refused = acquire(scene.nsid, PREEMPT_AND_ABORT, 9, WRITE_EXCLUSIVE, preempted=2)
    assert host.execute(refused).status == Status.RESERVATION_CONFLICT


def test_one_registrant_too_many_is_refused(scene):
    hosts = [scene.host(host_id=uuid.UUID(int=number + 1)) for number in range(MOST_REGISTRANTS + 1)]
    statuses = [host.execute(register(scene.nsid, 0, 0, 7)).status for host in hosts]
    assert statuses == [Status.SUCCESS] * MOST_REGISTRANTS + [Status.INTERNAL_ERROR]
    assert hosts[-1].execute(register(scene.nsid, 2, 0, 7, ignore_key=1)).status == Status.INTERNAL_ERROR
    hosts[0].acquire(scene.nsid, 7, WRITE_EXCLUSIVE)
    hosts[1].acquire(scene.nsid, 7, WRITE_EXCLUSIVE, action=PREEMPT_AND_ABORT, preempted=7)
    assert hosts[-1].reservations(scene.nsid).keys == {hosts[1].host_id: 7}


def test_a_report_of_any_length_holds_nothing_else(scene):
    host = scene.host()
    host.register(scene.nsid, 1)
    for length in (MIB, 4096, 64, 4):
        scene.bystander.read(scene.hidden.nsid, 0, max(length // 512, 1))
        report = Command(Io.RESERVATION_REPORT, scene.nsid, (length // 4 - 1, 1), read_length=length)
        data = host.execute(report).check().data
        assert data[:4] == b"\1\0\0\0"
        assert SECRET not in data
        assert not any(data[128:])
