"""The short actions that are not one call and its reply."""

import importlib
import json
import os
from argparse import Namespace
from collections.abc import Callable

from control import VERSION, __version__
from control.api.proto import gateway_pb2 as pb
from control.cli.client import Client
from control.cli.output import Output, as_dict

CLI_VERSION = os.environ.get("NVMEOF_VERSION") or VERSION
FULL_VERSION = f"CLI version: {CLI_VERSION} (package {__version__})"


def lazy(module: str, function: str) -> Callable[[Client, Output, Namespace], int]:
    """Keeps a long command's imports out of every other command's start-up."""

    def run(client: Client, out: Output, args: Namespace) -> int:
        return int(getattr(importlib.import_module(f"control.cli.{module}"), function)(client, out, args))

    return run


def version(client: Client, out: Output, args: Namespace) -> int:
    return out.outcome(pb.cli_version(version=CLI_VERSION), f"CLI version: {CLI_VERSION}")


def gateway_version(client: Client, out: Output, args: Namespace) -> int:
    info = client.call("get_gateway_info", cli_version=CLI_VERSION)
    reply = pb.gw_version(status=info.status, error_message=info.error_message, version=info.version)
    return out.outcome(reply, f"Gateway's version: {reply.version}")


def get_subsystems(client: Client, out: Output, args: Namespace) -> int:
    # Scripts skip the heading and parse the rest as JSON, whatever the format.
    out.line(f"Get subsystems:\n{json.dumps(as_dict(client.call('get_subsystems')), indent=4)}")
    return 0


def completion(client: Client, out: Output, args: Namespace) -> int:
    import shtab

    print(shtab.complete(args.root_parser, args.shell))
    return 0
