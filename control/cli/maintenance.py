"""`gateway ok-to-stop`."""

import errno
import time
from argparse import Namespace
from typing import Any

from control.cli.client import Client
from control.cli.group import ask_all
from control.cli.output import Output


def _check(client: Client, gateway: str | None) -> Any:
    reply = client.require("check_gateway_stop", gateway=gateway)
    if not reply.unlisted:
        return reply
    # The first release stores no list of its hosts, and an upgrade is when this command is needed most.
    replies = ask_all(client, "list_connections", {}).replies
    listed = {name: replies[name] for name in reply.unlisted if name in replies and not replies[name].status}
    return client.require("check_gateway_stop", gateway=gateway, connections=listed)


def ok_to_stop(client: Client, out: Output, args: Namespace) -> int:
    deadline = time.monotonic() + args.wait
    reply = _check(client, args.gateway)
    # Each check takes most of a second.
    while not reply.ok and time.monotonic() < deadline:
        reply = _check(client, args.gateway)
    if not out.is_text:
        out.message(reply)
    elif reply.ok:
        out.line(f"It is safe to stop {reply.gateway}: every connected host keeps a path")
    else:
        out.error("\n    ".join([f"It is NOT safe to stop {reply.gateway}:", *reply.obstacles]))
    return 0 if reply.ok else errno.EBUSY
