"""The command line of deploy/lab."""

import argparse
import json
import os
import signal
import sys
from typing import NoReturn

from . import ceph, gateways, guest, images, lifecycle, machine, service
from .containers import HOSTS
from .gateways import Gateway, Launch
from .machine import LabError

GATEWAY_ACTIONS = "stop kill kill-target start pause resume cut-ceph cut-hosts drop-hosts heal logs".split()  # noqa: SIM905
DAEMON_ACTIONS = ["kill", "start", "pause", "resume"]
PROGRAMS = {
    "exec": "run a command as a host",
    "guest": "run a command in the QEMU guest; one argument is a shell script",
    "test": "rebuild what changed and run pytest",
    "run": "run a program that drives the lab, as tests do; may start with --image STAGE",
    "tool": "run STAGE COMMAND... in an image, with the checkout mounted and no lab; may start with --online",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LabError(f"{message}\n{self.format_usage().rstrip()}")


def _parser() -> Parser:
    parser = Parser(prog="deploy/lab", description="A Ceph cluster, gateways and hosts on one machine.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    up = commands.add_parser("up", help="build what is missing and start an empty lab")
    up.add_argument("--gateways", type=int, choices=range(gateways.MAX_GATEWAYS + 1), default=1, metavar="N")
    for command in (up, commands.add_parser("cluster", help="kill the gateways and replace Ceph by an empty cluster")):
        command.add_argument("--osds", type=int, choices=range(1, 17), default=1, metavar="N")
        command.add_argument("--store", choices=["memstore", "bluestore"], default="memstore")
    down = commands.add_parser("down", help="remove everything that up started")
    down.add_argument("--images", action="store_true", help="and this lab's images of the project's own code")
    commands.add_parser("env", help="print the addresses as JSON").add_argument("--details", action="store_true")
    build = commands.add_parser("build", help="build images and print their names")
    build.add_argument("stages", nargs="*", default=["gateway", "cli", "lab"], metavar="STAGE")
    build.add_argument("--release", default="", metavar="COMMIT", help="build from this commit or tag")
    gateway = commands.add_parser("gateway", help="act on a gateway")
    gateway.add_argument("index", type=int, choices=range(gateways.MAX_GATEWAYS), metavar="I")
    gateway.add_argument("action", choices=GATEWAY_ACTIONS)
    start = gateway.add_argument_group("start options", "Any of these replaces a running gateway.")
    start.add_argument("--defaults", action="store_true", help="forget the options of earlier starts")
    start.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help="a config setting")
    start.add_argument("--upstream", action="store_true", help="run upstream's gateway")
    start.add_argument("--cpus", default="", metavar="LIST", help="confine it to these CPUs")
    start.add_argument("--memory", type=int, default=0, metavar="MIB", help="limit its memory")
    start.add_argument("--image", default="", metavar="STAGE", help="run another stage, such as nic")
    start.add_argument("--release", default="", metavar="COMMIT", help="run the image of this commit or tag")
    start.add_argument("--run", nargs=argparse.REMAINDER, default=[], help="run this command in its place")
    osd = commands.add_parser("osd", help="act on an OSD")
    osd.add_argument("index", type=int, metavar="I")
    osd.add_argument("action", choices=DAEMON_ACTIONS)
    commands.add_parser("mon", help="act on the monitor").add_argument("action", choices=DAEMON_ACTIONS)
    spawn = commands.add_parser("spawn", help="start a daemon as a host, with its output in log/NAME.out")
    spawn.add_argument("name", metavar="NAME")
    spawn.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    commands.add_parser("guest-off", help="cut the guest's power")
    for name, purpose in PROGRAMS.items():
        commands.add_parser(name, help=purpose)
    return parser


def _environment(details: bool) -> dict[str, object]:
    describe = Gateway.details if details else Gateway.describe
    result: dict[str, object] = {
        "pool": ceph.POOL,
        "netns": f"/proc/{HOSTS.running_pid()}/ns/net",
        "gateways": [describe(gateway) for gateway in gateways.existing()],
    }
    return result | ceph.shape() | {"processes": HOSTS.processes()} if details else result


def _gateway(options: argparse.Namespace) -> str | None:
    gateway = Gateway(options.index)
    if options.action == "logs":
        return gateway.container.logs()
    if options.action == "start":
        launch = Launch(
            tuple(options.set),
            options.upstream,
            options.cpus,
            options.image,
            tuple(options.run),
            options.release,
            options.memory,
        )
        gateway.start(launch if options.defaults or launch != Launch() else None)
    else:
        gateway.act(options.action)
    return None


def _guest(command: list[str]) -> tuple[int, bytes, bytes]:
    return guest.execute(["bash", "-c", *command] if len(command) == 1 else command)


def execute(arguments: list[str]) -> object:
    """Runs a command that returns a value, for the command line or for a program inside the lab."""
    if arguments[:1] == ["guest"]:
        status, output, errors = _guest(arguments[1:])
        return status, output.decode(errors="replace"), errors.decode(errors="replace")
    options = _parser().parse_args(arguments)
    if options.command not in ("up", "down", "build"):
        HOSTS.running_pid()
    match options.command:
        case "up":
            lifecycle.up(options.gateways, options.osds, options.store)
        case "down":
            lifecycle.down()
            if options.images:
                images.remove_unused(own=True)
        case "cluster":
            for gateway in gateways.existing():
                gateway.act("kill")
            ceph.create(options.osds, options.store)
        case "build":
            return "\n".join(images.build(stage, options.release) for stage in options.stages)
        case "env":
            return _environment(options.details)
        case "gateway":
            return _gateway(options)
        case "osd":
            ceph.act("osd", str(options.index), options.action)
        case "mon":
            ceph.act("mon", "a", options.action)
        case "spawn":
            HOSTS.spawn(options.name, *options.words)
        case "guest-off":
            guest.power_off()
    return None


def _drive(stage: str, command: list[str]) -> int:
    """Runs a program in the running lab, or else in one that lasts as long as the program."""
    temporary = not HOSTS.pid
    try:
        for needed in ("lab", "gateway") if stage == "lab" else (stage,):
            images.build(needed)
        if temporary:
            lifecycle.up(0, 1, "memstore")
        with service.serving(execute) as path:
            return lifecycle.run_as_host(stage, command, path)
    finally:
        if temporary:
            lifecycle.down()


def _run_program(name: str, command: list[str]) -> int:
    if name == "test":
        # The tests import the checkout's package, which needs its protobuf modules compiled.
        pytest = ["sh", "-c", 'python3 hatch_build.py && exec pytest -p no:cacheprovider "$@"', "sh", *command]
        paths = [argument for argument in command if argument.startswith("tests")]
        if paths and all(path.startswith("tests/unit") for path in paths):
            return lifecycle.run_alone("lab-base", pytest)
        return _drive("lab", pytest)
    stage = "lab"
    if name == "run" and command[:1] == ["--image"] and command[1:]:
        stage, command = command[1], command[2:]
    if online := name == "tool" and command[:1] == ["--online"]:
        command = command[1:]
    if len(command) < 1 + (name == "tool"):
        raise LabError(f"{name} needs a command: {PROGRAMS[name]}")
    if name == "exec":
        os.execvp("nsenter", [*HOSTS.enter(), *command])
    if name == "guest":
        HOSTS.running_pid()
        status, output, errors = _guest(command)
        sys.stdout.buffer.write(output)
        sys.stderr.buffer.write(errors)
        return status
    if name == "tool":
        return lifecycle.run_alone(command[0], command[1:], online)
    return lifecycle.run_alone(stage, command) if command[-1] in ("-h", "--help") else _drive(stage, command)


def main(arguments: list[str]) -> int:
    try:
        program = bool(arguments) and arguments[0] in PROGRAMS
        if not program:
            _parser().parse_args(arguments)  # Help and mistakes need no root.
        machine.prepare()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinds, so that a temporary lab goes.
        if program:
            return _run_program(arguments[0], arguments[1:])
        if (result := execute(arguments)) is not None:
            print(result if isinstance(result, str) else json.dumps(result, indent=2))
    except LabError as error:
        machine.say(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
