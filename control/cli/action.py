"""One action of the command line, and how its flags become a request and its reply becomes output."""

import errno
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from control.cli.client import METHODS, Client
from control.cli.output import Output

# The API has three names for the subsystem's NQN; flags have one.
SUBSYSTEM_FIELDS = ("subsystem_nqn", "nqn", "subsystem")
TIMEOUT_SEC = 30
# For a call that derives LUKS keys, or removes images.
LONG_TIMEOUT_SEC = 600


class UsageError(Exception):
    """The command cannot be right whatever the gateway holds. Nothing has been sent."""


class Flag:
    """`names` are space separated. `dest` is the request's field, by default the long name."""

    def __init__(self, names: str, help: str, dest: str = "", **options: Any) -> None:
        self.names = names.split()
        self.options = {"help": help, "dest": dest or self.names[0][2:].replace("-", "_"), **options}
        if "action" not in options and "choices" not in options:
            self.options.setdefault("metavar", self.names[0].split("-")[-1].upper())


def switch(names: str, help: str, dest: str = "") -> Flag:
    return Flag(names, help, dest, action="store_true")


def choice(names: str, help: str, choices: str, dest: str = "", **options: Any) -> Flag:
    """Takes any letter case."""
    return Flag(
        names, help, dest, choices=choices.split(), type=str.upper if choices.isupper() else str.lower, **options
    )


@dataclass(frozen=True)
class Action:
    help: str
    rpc: str = ""
    flags: Sequence[Flag] = ()
    # What to print on success: a view, or a template of the flags and `reply`.
    show: str | Callable[[Output, Namespace, Any], None] = ""
    fixed: dict[str, Any] = field(default_factory=dict)
    # Checks that span flags, and fields derived from them.
    prepare: Callable[[Namespace], None] | None = None
    # What to try next after each errno.
    hints: dict[int, str] = field(default_factory=dict)
    # Makes the call on every gateway, unless --local is given.
    gather: Callable[[Client, str, dict[str, Any]], Any] | None = None
    # For an action that is more than one call.
    custom: Callable[[Client, Output, Namespace], int] | None = None
    timeout_sec: int = TIMEOUT_SEC
    # Removes from the reply what the flags leave out and the call cannot.
    narrow: Callable[[Namespace, Any], None] | None = None

    def run(self, client: Client, out: Output, args: Namespace) -> int:
        if self.custom:
            return self.custom(client, out, args)
        vars(args).update(self.fixed)
        if self.prepare:
            self.prepare(args)
        hosts = getattr(args, "host_nqn", None)
        calls = [vars(args) | {"host_nqn": host} for host in hosts] if isinstance(hosts, list) else [vars(args)]
        statuses = [self._call(client, out, values) for values in calls]
        return next(filter(None, statuses), 0)

    def _call(self, client: Client, out: Output, values: dict[str, Any]) -> int:
        names = METHODS[self.rpc].input_type.fields_by_name
        fields = {name: values.get("subsystem" if name in SUBSYSTEM_FIELDS else name) for name in names}
        if self.gather and not values["local"]:
            reply = self.gather(client, self.rpc, fields)
        else:
            reply = client.call(self.rpc, **fields)
        if self.narrow:
            self.narrow(Namespace(**values), reply)
        if not out.is_text:
            out.message(reply)
        elif reply.status:
            out.error(reply.error_message + self._hint(reply.status, reply.error_message, values))
        else:
            if isinstance(self.show, str):
                out.line(self.show.format(**values, reply=reply) + ": Successful")
            else:
                self.show(out, Namespace(**values), reply)
            if reply.error_message:
                out.warning(reply.error_message)
        return int(reply.status)

    def _hint(self, status: int, message: str, values: dict[str, Any]) -> str:
        hints = {errno.E2BIG: "`gateway info` and `subsystem list` show the limits."}
        if values.get("subsystem") and values["subsystem"] in message:
            where = (
                "`namespace list` shows each NQN and NSID" if values.get("nsid") else "`subsystem list` shows each NQN"
            )
            hints |= dict.fromkeys((errno.ENOENT, errno.ENODEV), f"{where}, with any group suffix.")
        hint = (hints | self.hints).get(status)
        return f"\nHint: {hint}" if hint else ""
