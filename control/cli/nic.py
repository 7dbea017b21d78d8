"""`nvmeof-cli nic`: the actions of a SmartNIC's agent."""

# One flag to a line, as in commands.py.
# fmt: off

import errno
import shlex
import textwrap
from argparse import Namespace
from typing import Any

from control.cli import values
from control.cli.action import Action, Flag, choice, switch
from control.cli.output import Output
from control.cli.table import Column

SHARED_MEMORY = "-object memory-backend-memfd,id=ram,size=SIZE,share=on -machine q35,memory-backend=ram"
LIBVIRT_MEMORY = '<memoryBacking><source type="memfd"/><access mode="shared"/></memoryBacking>'
LIMITS = {"rw-ios": "requests", "rw-megabytes": "MiB", "r-megabytes": "MiB read", "w-megabytes": "MiB written"}


def limit_field(name: str) -> str:
    return f"{name.replace('-', '_').replace('megabytes', 'mbytes')}_per_second"


def source(volume: Any) -> str:
    return str(volume.rbd or f"{volume.subsystem_nqn}\nnamespace {volume.nsid}")


def place(volume: Any) -> str:
    return f"{volume.device}\nnamespace {volume.disk_nsid}" if volume.disk_nsid else str(volume.device)


def limits(volume: Any) -> str:
    rates = {unit: getattr(volume, limit_field(name)) for name, unit in LIMITS.items()}
    return "\n".join(f"{rate} {unit}/s" for unit, rate in rates.items() if rate)


def paths(volume: Any) -> str:
    return "\n".join(f"{p.transport} {values.endpoint(p.address, p.port)} {p.state}" for p in volume.paths)


def reasons(volume: Any) -> str:
    return "\n".join(filter(None, (volume.reason, *(path.reason for path in volume.paths))))


def attached(out: Output, args: Namespace, reply: Any) -> None:
    (volume,) = reply.volumes
    where = place(volume).replace("\n", ", ")
    out.line(f"Attaching volume {volume.volume} ({values.rounded_size(volume.size)}) at {where}: Successful")
    if volume.qemu_arguments:
        out.line(f"QEMU arguments:\n  {shlex.join([*volume.qemu_arguments, *volume.qemu_migration_blocker])}")
        if volume.qemu_migration_blocker:
            out.line("Those named no-migration make QEMU refuse a live migration, which this disk would not survive.")
        out.line(f"The machine's memory must be shared:\n  {SHARED_MEMORY}")
    if volume.libvirt_xml:
        use = "in <domain>" if volume.disk_nsid else "for `virsh attach-device` or <devices>, with a free target"
        out.line(f"libvirt's XML, {use}:\n{textwrap.indent(volume.libvirt_xml, '  ')}")
        out.line(f"The domain's memory must be shared:\n  {LIBVIRT_MEMORY}")


def listing(out: Output, args: Namespace, reply: Any) -> None:
    columns = [
        Column("Volume", "volume"), Column("State", "state"),
        Column("Size", lambda volume: values.rounded_size(volume.size) if volume.size else ""),
        Column("Source", source), Column("Front end", "front_end"), Column("Device", place, 1),
        Column("Encrypted", "encrypted", 2), Column("Read-only", "read_only", 2), Column("Limits", limits, 3),
        Column("UUID", "uuid", 4),
    ]
    out.table("Volumes", columns, reply.volumes, "No volumes")


def status(out: Output, args: Namespace, reply: Any) -> None:
    out.line(f"Agent {reply.version}, host NQN {reply.host_nqn}")
    for problem in reply.problems:
        out.line(problem)
    columns = [Column("Volume", "volume"), Column("State", "state"), Column("Paths", paths), Column("Why", reasons)]
    out.table("Volumes", columns, reply.volumes, "No volumes")


def key_file(name: str, what: str) -> Flag:
    return Flag(name, f"{what}: a file in the card's key folder", metavar="NAME")


VOLUME = Flag("--name", "the volume's name; its first 20 characters are the serial number", "volume", required=True)

ACTIONS = {
    "attach": Action("Present a namespace or an image to the host as a local disk", "attach_volume", [
        VOLUME,
        choice("--front-end", "how the host sees it", "vfio-user vhost-user snap-nvme snap-virtio-blk", required=True),
        Flag("--device", "the socket's name, or SNAP's PCI function; NVMe volumes can share one"),
        Flag("--discovery-address -a", "any gateway of the group", type=values.ip_address),
        Flag("--discovery-port", "default 8009", type=values.port),
        Flag("--subsystem -n", "the subsystem's NQN", metavar="NQN"),
        Flag("--nsid", "the namespace's ID", type=values.nsid),
        Flag("--uuid", "the namespace's UUID, in place of --nsid"),
        switch("--read-only", "refuse the host's writes"),
        choice("--transport", "default tcp", "tcp rdma"),
        key_file("--dhchap-key-file", "this host's DH-HMAC-CHAP key"),
        key_file("--dhchap-ctrlr-key-file", "the subsystem's DH-HMAC-CHAP key"),
        key_file("--psk-file", "the TLS key"),
        Flag("--rbd", "use no gateway: open this image on the card", metavar="POOL/IMAGE"),
        key_file("--key-file", "encrypt with this AES-XTS key"),
        Flag("--kmip-key", "encrypt with the KMIP server's key of this ID", metavar="ID"),
        switch("--init-encryption", "start encrypting a volume that holds nothing yet"),
        *(Flag(f"--{name}-per-second", f"{unit} per second; default no limit", limit_field(name), type=values.rate,
               metavar="N") for name, unit in LIMITS.items()),
    ], attached, hints={errno.ENOENT: "", errno.ENODEV: "`namespace list` on a gateway shows each NSID."}),
    "detach": Action("Remove a disk; its data stays", "detach_volume", [
        VOLUME,
        switch("--force", "even while the host is doing I/O, which then fails"),
    ], "Detaching volume {volume}"),
    "list": Action("List the volumes", "list_volumes", [], listing),
    "status": Action("Show the card's host NQN, and each volume's paths", "get_nic_status", [], status),
    "forget_paths": Action("Stop retrying gateways that have gone for good", "forget_paths", [], "Forgetting paths"),
}
