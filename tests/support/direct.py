"""For tests of the direct path: a disk that knows which path its I/O takes, and faults on direct connections alone."""

import contextlib
import re

import rbd

from .waiting import wait_for

KIB, MIB = 1 << 10, 1 << 20
BLOCK = 512
OBJECT = 256 * KIB  # Small, so that little I/O covers many objects and boundaries.


def create_image(lab, name, size=4 * MIB, **options):
    rbd.RBD().create(lab.ioctx, name, size, order=OBJECT.bit_length() - 1, **options)
    return name


class Disk:
    """An exported image as a host sees it, addressed in bytes."""

    def __init__(self, lab, image, host_options=None, **fields):
        self.image = image
        self.export = lab.export(image=image, **fields)
        self.gateway = lab.owner(self.export)
        self.host = lab.connect(self.export, **(host_options or {}))
        self.nsid = self.export.nsid

    def read(self, offset, length):
        return self.host.read(self.nsid, offset // BLOCK, length // BLOCK)

    def write(self, offset, data):
        self.host.write(self.nsid, offset // BLOCK, data)

    def start_read(self, offset, length, queue=1):
        return self.host.submit(self.host.read_command(self.nsid, offset // BLOCK, length // BLOCK), queue)

    def start_write(self, offset, data, queue=1):
        return self.host.submit(self.host.write_command(self.nsid, offset // BLOCK, data), queue)

    @property
    def path(self):
        paths = self.gateway.api.list_data_paths(subsystem_nqn=self.export.nqn, timeout=20).namespaces
        return next(each for each in paths if each.nsid == self.nsid)

    def goes_direct(self, action):
        before = self.path
        action()
        after = self.path
        return after.direct_ios > before.direct_ios and after.librbd_ios == before.librbd_ios

    def write_until_direct(self, data, *offsets):
        """Writes the data at each offset, again and again, until all of those writes go direct."""

        def write_all():
            for offset in offsets:
                self.write(offset, data)

        streak = 0

        def settled():
            nonlocal streak
            streak = streak + 1 if self.goes_direct(write_all) else 0
            return streak == 3  # Announcing the lock can void the first grant.

        wait_for(settled, "direct writes", interval_s=0.01)

    def read_until_direct(self, offset, length):
        wait_for(lambda: self.goes_direct(lambda: self.read(offset, length)), "direct reads", interval_s=0.01)
        return self.read(offset, length)


def direct_sockets(gateway):
    """(local port, unread bytes, unacknowledged bytes) of each direct connection. No other to Ceph has keep-alives."""
    lines = gateway.on_node("ss", "-Htno", "state", "established", "src", gateway.ceph_addr).stdout.splitlines()
    fields = [line.split() for line in lines if "keepalive" in line]
    return [(int(re.split(":", each[2])[-1]), int(each[0]), int(each[1])) for each in fields]


def socket_queues(gateway, ports):
    """The unread and the unacknowledged bytes on these local ports."""
    lines = gateway.on_node("ss", "-Htn", "state", "established", "src", gateway.ceph_addr).stdout.splitlines()
    fields = [each for each in map(str.split, lines) if int(each[2].split(":")[-1]) in ports]
    return sum(int(each[0]) for each in fields), sum(int(each[1]) for each in fields)


@contextlib.contextmanager
def direct_traffic_held(gateway, replies=False):
    """Drops the direct connections' requests, or their replies, and leaves librbd's. TCP delivers them afterwards."""
    ports = wait_for(lambda: [port for port, _, _ in direct_sockets(gateway)], "a direct connection")
    hook, side = ("input", "dport") if replies else ("output", "sport")
    rule = f"tcp {side} {{ {', '.join(map(str, ports))} }} drop"
    gateway.on_node("nft", f"table inet held {{ chain c {{ type filter hook {hook} priority 0; {rule}; }}; }}")
    try:
        yield ports
    finally:
        gateway.on_node("nft", "delete table inet held")


def start_held_write(disk, ports, offset, data):
    """Returns once the write is in a held socket."""
    write = disk.start_write(offset, data)
    wait_for(lambda: socket_queues(disk.gateway, ports)[1] >= len(data), "the write to be sent", 10)
    return write


def assert_object_map_is_right(lab, name):
    lab.rbd("object-map", "check", "--no-progress", name)
    image, _, snapshot = name.partition("@")
    with lab.image(image, snapshot=snapshot or None, read_only=True) as opened:
        assert opened.flags() == 0, f"the object map of {name} is invalid"


def assert_stays_on_librbd(disk, reason):
    wait_for(lambda: reason in disk.path.reason, f"the reason to name {reason}")
    before = disk.path.direct_ios
    for number in range(40):
        disk.write(0, bytes([number]) * BLOCK)
        assert disk.read(0, BLOCK) == bytes([number]) * BLOCK
    assert (disk.path.direct, disk.path.direct_ios) == (False, before)
