"""The entry point: parses the command line and runs one action."""

import argparse
import os
import signal
import sys
from collections.abc import Iterable
from typing import NoReturn

import grpc

from control.cli import special, values
from control.cli.action import TIMEOUT_SEC, Action, Flag, UsageError, choice, switch
from control.cli.client import Client, Refused
from control.cli.commands import COMMANDS
from control.cli.output import LEVELS, Output, redacted


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {redacted(message)}\nSee `{self.prog} --help`.\n")

    def add_flags(self, flags: Iterable[Flag]) -> None:
        for flag in flags:
            self.add_argument(*flag.names, **flag.options)

    def add_action(self, action: Action) -> None:
        self.add_flags(action.flags)
        self.set_defaults(chosen=action, parser=self)
        self.epilog = f"Global flags work here too. --timeout defaults to {action.timeout_sec} s."


def global_flags() -> list[Flag]:
    address = os.environ.get("CEPH_NVMEOF_SERVER_ADDRESS") or "localhost"
    port = os.environ.get("CEPH_NVMEOF_SERVER_PORT") or "5500"
    return [
        Flag(
            "--server-address",
            "one gateway, or several with commas to use the first that answers; "
            "default: $CEPH_NVMEOF_SERVER_ADDRESS, or localhost",
            default=address,
            type=values.servers,
        ),
        Flag("--server-port", "default: $CEPH_NVMEOF_SERVER_PORT, or 5500", default=port, type=values.port),
        Flag(
            "--timeout",
            f"seconds to wait for each answer; 0 for ever; default {TIMEOUT_SEC}, or as the command's help says",
            type=values.seconds,
            metavar="SECONDS",
        ),
        Flag("--client-key", "this client's private key, for mTLS", type=values.read_file, metavar="FILE"),
        Flag("--client-cert", "this client's certificate", type=values.read_file, metavar="FILE"),
        Flag("--server-cert", "the gateway's certificate", type=values.read_file, metavar="FILE"),
        choice("--format", "default text; plain draws no boxes", "text plain json yaml python", default="text"),
        choice("--output", "log sends results to standard error", "log stdio"),
        choice("--log-level", "above info, results are not printed", " ".join(LEVELS), "shown", default="info"),
        Flag("--max-message-length", "the longest reply, in MiB", type=values.integer(1, 2047), default=64),
        switch("--verbose", "show more columns"),
    ]


def build_parser() -> Parser:
    root = Parser(
        description="Manage a group of Ceph NVMe-oF gateways through any one of them.",
        epilog="These flags may also follow the command. --version shows this program's version.",
    )
    root.add_flags(global_flags())
    commands = root.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        if isinstance(command, Action):
            commands.add_parser(name, help=command.help, description=command.help).add_action(command)
            continue
        parser = commands.add_parser(name, help=command.help, description=command.help, aliases=command.aliases)
        actions = parser.add_subparsers(title="actions", required=True)
        for action_name, action in command.actions.items():
            actions.add_parser(action_name, help=action.help, description=action.help).add_action(action)
    return root


def parse(root: Parser) -> argparse.Namespace:
    """A second pass takes what the command did not know, so that no global flag makes an abbreviation ambiguous."""
    args, rest = root.parse_known_args()
    if rest:
        late = Parser(prog=getattr(args, "parser", root).prog, add_help=False, allow_abbrev=False)
        for flag in global_flags():
            flag.options["default"] = argparse.SUPPRESS
            late.add_flags([flag])
        late.add_argument("--version", action="version", version=special.FULL_VERSION)
        late.parse_args(rest, args)
    return args


def connect(args: argparse.Namespace) -> Client:
    credentials = None
    if args.client_key and args.client_cert:
        credentials = grpc.ssl_channel_credentials(args.server_cert, args.client_key, args.client_cert)
    elif (args.client_key, args.client_cert, args.server_cert) != (None, None, None):
        # Going on in clear text could reveal the keys that this command carries.
        raise UsageError("mTLS needs both --client-key and --client-cert, and neither may be empty")
    targets = [values.endpoint(address, port or args.server_port) for address, port in args.server_address]
    timeout_sec = args.chosen.timeout_sec if args.timeout is None else args.timeout
    return Client(targets, credentials, args.max_message_length, timeout_sec or None)


def main() -> int:
    root = build_parser()
    args = parse(root)
    if "chosen" not in args:
        root.print_help()
        return 255
    args.root_parser = root
    out = Output(args.format, args.output, args.shown)
    try:
        status: int = args.chosen.run(connect(args), out, args)
    except UsageError as error:
        args.parser.error(str(error))
    except UnicodeEncodeError:
        args.parser.error("an argument is not valid UTF-8, or this locale cannot show the result")
    except Refused as error:
        out.error(str(error))
        status = error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status % 256 or int(status != 0)
