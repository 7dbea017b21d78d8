"""Finding namespaces by their images, and showing their space and their subsystems' limits."""

from argparse import Namespace
from typing import Any

from control.cli.output import Output
from control.cli.table import Column
from control.cli.values import rounded_size
from control.cli.views import ABSENT, image_path


def _path(row: Any) -> str:
    return image_path(row.rbd_pool_name, row.rados_namespace_name, row.rbd_image_name)


def by_image(args: Namespace, reply: Any) -> None:
    """An image may be given with its pool, and stands for its snapshots too."""

    def matches(row: Any) -> bool:
        names = (row.rbd_image_name, _path(row))
        named = not args.rbd_image or any(args.rbd_image in (name, name.partition("@")[0]) for name in names)
        return named and args.rbd_pool in (None, row.rbd_pool_name)

    if args.rbd_image or args.rbd_pool:
        kept = list(filter(matches, reply.namespaces))
        reply.ClearField("namespaces")
        reply.namespaces.extend(kept)


def usage(out: Output, args: Namespace, reply: Any) -> None:
    columns = [
        Column("NQN", "subsystem_nqn"),
        Column("NSID", "nsid"),
        Column("RBD Image", _path),
        Column("Size", lambda row: rounded_size(row.size) if row.HasField("size") else ABSENT),
        Column("Used", lambda row: rounded_size(row.used) if row.HasField("used") else ABSENT),
        Column("Use%", lambda row: f"{row.used / row.size:.0%}" if row.HasField("used") and row.size else ABSENT, 1),
    ]
    out.table("Used space", columns, reply.namespaces, "No namespaces")


def subsystem_limits(out: Output, args: Namespace, reply: Any) -> None:
    columns = [
        Column("NQN", "subsystem_nqn"),
        Column("IOs per\nsecond", lambda row: row.rw_ios_per_second or "unset"),
        Column("R/W MiB\nper second", lambda row: row.rw_mbytes_per_second or "unset"),
        Column("R MiB\nper second", lambda row: row.r_mbytes_per_second or "unset"),
        Column("W MiB\nper second", lambda row: row.w_mbytes_per_second or "unset"),
    ]
    out.table("Limits of whole subsystems", columns, reply.subsystems, "No subsystem has a limit")
