"""`namespace rollback` and `namespace migrate`. The gateways do the work; this begins it and watches."""

import errno
import time
from argparse import Namespace
from typing import Any

from control.cli.client import Client, Refused
from control.cli.output import Output
from control.cli.progress import progress_bar

POLL_SEC = 0.3
POLL_TIMEOUT_SEC = 5
# A gateway that restarts is back within this time.
SILENCE_SEC = 60
# After a failure. Whatever caused that may hold the cleaning up too.
CLEANING_SEC = 5
GOES_ON = "The gateways carry on. Repeat the command to watch."


def rollback(client: Client, out: Output, args: Namespace) -> int:
    place = {"subsystem_nqn": args.subsystem, "nsid": args.nsid}
    begun = client.call("namespace_rollback", snapshot=args.snapshot, force=args.force, **place)
    return _watch(
        client, out, place, begun, f"Rolling namespace {args.nsid} in {args.subsystem} back to {args.snapshot}"
    )


def migrate(client: Client, out: Output, args: Namespace) -> int:
    place = {"subsystem_nqn": args.subsystem, "nsid": args.nsid}
    names = {"rbd_pool_name": args.rbd_pool, "rbd_data_pool_name": args.rbd_data_pool, "rbd_image_name": args.rbd_image}
    begun = client.call("namespace_migrate", **names, **place)
    return _watch(client, out, place, begun, f"Migrating namespace {args.nsid} in {args.subsystem} to {args.rbd_pool}")


def _watch(client: Client, out: Output, place: dict[str, Any], reply: Any, what: str) -> int:
    if not reply.status:
        try:
            reply = _await_end(client, out, place, reply)
        except KeyboardInterrupt:
            out.warning(GOES_ON)
            raise
    return out.outcome(reply, f"{what}: Successful")


def _await_end(client: Client, out: Output, place: dict[str, Any], begun: Any) -> Any:
    latest, answered = begun, time.monotonic()
    hopeful = answered
    with progress_bar() as show:
        while latest.id == begun.id and latest.step != "failed":
            if not latest.failure:
                hopeful = time.monotonic()
            elif time.monotonic() - hopeful > CLEANING_SEC:
                break
            show(
                latest.percent / 100, latest.step.replace("_", " ") + (f" {latest.percent}%" if latest.percent else "")
            )
            time.sleep(POLL_SEC)
            reply = client.call("get_procedure", POLL_TIMEOUT_SEC, **place)
            if not reply.status:
                if reply.error and reply.error != latest.error:
                    out.warning(f"{reply.error}. It is tried again.")
                latest, answered = reply, time.monotonic()
            elif reply.status in (errno.ENOENT, errno.ENODEV):
                return reply
            elif time.monotonic() - answered > SILENCE_SEC:
                raise Refused(reply.status, f"{reply.error_message}\n{GOES_ON}")
    if latest.id == begun.id:
        latest.status, latest.error_message = latest.failure_code, latest.failure
    return latest
