"""Running programs here, and lab commands on the machine outside."""

import json
import os
import socket
import subprocess


def lab_command(*arguments):
    """Runs `deploy/lab ARGUMENTS` and returns its result."""
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(os.environ["NVMEOF_LAB_SERVICE"])
        channel.sendall(json.dumps([str(argument) for argument in arguments]).encode() + b"\n")
        reply = json.loads(channel.makefile().readline())
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return reply["result"]


def ask_admin_socket(path, prefix, **arguments):
    """Asks one of Ceph's daemons or clients, without the time that `ceph daemon` takes to start."""
    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(30)
        channel.connect(str(path))
        channel.sendall(json.dumps({"prefix": prefix, "format": "json", **arguments}).encode() + b"\0")
        with channel.makefile("rb") as answer:
            return json.loads(answer.read(int.from_bytes(answer.read(4), "big")))


def checked(result: subprocess.CompletedProcess) -> subprocess.CompletedProcess:
    if result.returncode:
        raise RuntimeError(f"{result.args} ended with {result.returncode}:\n{result.stdout}\n{result.stderr}")
    return result


def run(*command, check=True, text=True, timeout=120, **options) -> subprocess.CompletedProcess:
    arguments = [str(word) for word in command]
    result = subprocess.run(arguments, capture_output=True, text=text, timeout=timeout, check=False, **options)
    return checked(result) if check else result
