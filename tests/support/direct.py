"""For tests of the direct path: a disk that knows which path its I/O takes, and faults on direct connections alone."""

import contextlib
import ctypes
import os
import re
import types
import uuid

import rbd

from .commands import run
from .waiting import wait_for

KIB, MIB = 1 << 10, 1 << 20
BLOCK = 512
OBJECT = 256 * KIB  # Small, so that little I/O covers many objects and boundaries.
DIRTY, CLEAN = "1", "3"  # In an object map.
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_ALL = 17, 0x4206, 0x4207, 0x40000000


def create_image(lab, name, size=4 * MIB, **options):
    rbd.RBD().create(lab.ioctx, name, size, order=OBJECT.bit_length() - 1, **options)
    return name


def lockers(lab, name):
    with lab.image(name, read_only=True) as image:
        return list(image.list_lockers() and image.list_lockers()["lockers"])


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
        """From the target, which answers even while an OSD does not."""
        (info,) = self.gateway.spdk("bdev_rbd_get_images", name=f"bdev_{self.export.uuid}")
        return types.SimpleNamespace(reason=info["direct_reason"], **info)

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


def export_encrypted(lab, name):
    """Through the target's own calls, which take the passphrase with no key server. Returns a host and the NSID."""
    plain, spdk = Disk(lab, create_image(lab, "plain")), lab.gateway.spdk
    client = spdk("bdev_get_bdevs")[0]["driver_specific"]["rbd"]["cluster_name"]
    spec = {"cluster_name": client, "pool_name": "rbd", "namespace_name": "", "rbd_name": name, "block_size": BLOCK}
    spec |= {"encryption": [{"format": "luks1", "passphrase": "passphrase"}], "read_only": False, "auto_resize": False}
    spdk("bdev_rbd_create", name=name, uuid=str(uuid.uuid4()), direct=True, **spec)
    lab.gateway.disturbed = True
    spdk("bdev_rbd_serve", name=name, fenced=[])
    (group,) = (number for number, (_, nsids) in plain.host.ana_groups().items() if plain.nsid in nsids)
    namespace = {"bdev_name": name, "anagrpid": group}
    return plain.host, spdk("nvmf_subsystem_add_ns", nqn=plain.export.nqn, namespace=namespace)


def connections_to_ceph(gateway):
    """By local port: the unread bytes, the unacknowledged bytes and the rest of what `ss` says."""
    lines = gateway.on_node("ss", "-Htno", "state", "established", "src", gateway.ceph_addr).stdout.splitlines()
    rows = [line.split(maxsplit=3) for line in lines]
    return {int(local.split(":")[-1]): (int(unread), int(unsent), rest) for unread, unsent, local, rest in rows}


def direct_ports(gateway):
    """Of the idle direct connections: no others to Ceph have keep-alives."""
    return {port for port, (_, _, rest) in connections_to_ceph(gateway).items() if "keepalive" in rest}


def socket_queues(gateway, ports):
    """The unread and the unacknowledged bytes on these local ports."""
    queues = [each for port, each in connections_to_ceph(gateway).items() if port in ports]
    return sum(each[0] for each in queues), sum(each[1] for each in queues)


@contextlib.contextmanager
def direct_traffic_held(gateway, replies=False):
    """Drops the direct connections' requests, or their replies, and leaves librbd's. TCP delivers them afterwards."""
    ports = wait_for(lambda: direct_ports(gateway), "a direct connection")
    hook, side = ("input", "dport") if replies else ("output", "sport")
    rule = f"tcp {side} {{ {', '.join(map(str, ports))} }} drop"
    gateway.on_node("nft", f"table inet held {{ chain c {{ type filter hook {hook} priority 0; {rule}; }}; }}")
    try:
        yield ports
    finally:
        gateway.on_node("nft", "delete table inet held")


@contextlib.contextmanager
def thread_frozen(gateway, name):
    """Stops one thread of the target, which no signal can do."""
    (thread,) = gateway.target_threads(name)
    ptrace = ctypes.CDLL(None).ptrace
    assert ptrace(PTRACE_SEIZE, thread, None, None) == ptrace(PTRACE_INTERRUPT, thread, None, None) == 0
    os.waitpid(thread, WAIT_ALL)
    try:
        yield
    finally:
        ptrace(PTRACE_DETACH, thread, None, None)


def start_held_write(disk, ports, offset, data):
    """Returns once the write is in a held socket."""
    before = socket_queues(disk.gateway, ports)[1]
    write = disk.start_write(offset, data)
    wait_for(lambda: socket_queues(disk.gateway, ports)[1] >= before + len(data), "the write to be sent", 10)
    return write


def assert_object_map_is_right(lab, name, ioctx=None, among=()):
    """`ioctx` is for a name that begins with a pool. The states in `among` may stand for each other."""
    image, _, snapshot = name.rpartition("/")[2].partition("@")
    with rbd.Image(ioctx or lab.ioctx, image, snapshot=snapshot or None, read_only=True) as opened:
        assert opened.flags() == 0, f"the object map of {name} is invalid"
    findings = run("rbd", "object-map", "check", "--no-progress", name).stderr
    wrong = re.findall(r"marked as (\d), but should be (\d)", findings)
    assert {state for pair in wrong for state in pair} <= set(among), findings
    assert wrong or "invalidating" not in findings, findings


def assert_stays_on_librbd(disk, reason):
    wait_for(lambda: reason in disk.path.reason, f"the reason to name {reason}")
    before = disk.path.direct_ios
    for number in range(40):
        disk.write(0, bytes([number]) * BLOCK)
        assert disk.read(0, BLOCK) == bytes([number]) * BLOCK
    assert (disk.path.direct, disk.path.direct_ios) == (False, before)
