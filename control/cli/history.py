"""`events`: the group's history."""

import json
import shlex
import time
from argparse import Namespace
from typing import Any

from control.cli.client import Client, Refused
from control.cli.output import Output, as_dict
from control.cli.views import local_time

FOLLOW_SEC = 0.5
FOLLOW_COUNT = 1000


def as_line(event: Any) -> str:
    words = [event.text, *(f"{name}={shlex.quote(value)}" for name, value in sorted(event.values.items()))]
    words += [f"from {event.caller}"] if event.caller else []
    words += [f"FAILED: {event.error}"] if event.error else []
    # A caller's text must not pass for another event.
    text = " ".join(words).replace("\n", "\\n")
    return f"{local_time(event.time)}  {event.gateway}  {event.kind:8}  {text}"


def _show(out: Output, events: Any) -> None:
    if events:
        lines = map(as_line, events) if out.is_text else (json.dumps(as_dict(event)) for event in events)
        out.line("\n".join(lines))


def _follow(client: Client, out: Output, reply: Any, count: int | None) -> None:
    """Outlasts a restart of the gateway and a stall of Ceph."""
    after, complaint = None, ""
    while True:
        stored = [event for event in reply.events if event.number]
        _show(out, stored)
        after = stored[-1].number if stored else after
        if reply.error_message not in ("", complaint):
            out.warning(reply.error_message)
        complaint = reply.error_message
        if len(stored) < FOLLOW_COUNT:
            time.sleep(FOLLOW_SEC)
        reply = client.call("list_events", after=after, count=FOLLOW_COUNT if after else count)


def run(client: Client, out: Output, args: Namespace) -> int:
    reply = client.call("list_events", count=args.count)
    if not (out.is_text or args.follow):
        out.message(reply)
    elif reply.status:
        raise Refused(reply.status, reply.error_message)
    elif args.follow:
        _follow(client, out, reply, args.count)
    else:
        _show(out, reply.events)
        if reply.error_message:
            out.warning(reply.error_message)
    return int(reply.status)
