"""The machine that the lab runs on: its folders, its packages and its container engine."""

import functools
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
HOME = Path("/var/lib/nvmeof-lab")
NAME = os.environ.get("NVMEOF_LAB") or "default"
STATE = HOME / "labs" / NAME


class LabError(Exception):
    """A failure whose message is all that the user needs."""


def say(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, stdin: str = "", check: bool = True) -> str:
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace", check=False)
    if check and result.returncode:
        raise LabError(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout.strip()


def wait_until(condition: Callable[[], object], what: str, timeout_s: float = 180) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise LabError(f"gave up waiting for {what} after {timeout_s:.0f} s")
        time.sleep(0.05)


def prepare() -> None:
    """Continues as root, which network namespaces need."""
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", NAME):
        raise LabError(f"NVMEOF_LAB={NAME!r} must be lower-case letters and digits, joined by single hyphens")
    if os.geteuid():
        if not shutil.which("sudo"):
            raise LabError("the lab needs root, and sudo is not installed")
        kept = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("NVMEOF_")]
        os.execvp("sudo", ["sudo", "env", *kept, sys.executable, *sys.argv])
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    HOME.mkdir(parents=True, exist_ok=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files_limit(), open_files_limit()))


def open_files_limit() -> int:
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536)


def ulimits(open_files: int = 65536) -> list[str]:
    """Limits for a container. The engine's defaults may be above what this machine allows."""
    files = min(open_files, open_files_limit())
    processes = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    processes = 32768 if processes < 0 else min(processes, 32768)
    return [f"nofile={files}:{files}", f"nproc={processes}:{processes}"]


def install(**package_by_program: str) -> None:
    missing = [package for program, package in package_by_program.items() if not shutil.which(program)]
    if not missing:
        return
    if not shutil.which("apt-get"):
        raise LabError(f"please install {', '.join(missing)}")
    say(f"installing {', '.join(missing)}")
    run("apt-get", "update", "-qq", check=False)  # One unreachable third-party source must not stop us.
    run("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-y", "--no-install-recommends", *missing)


@functools.cache
def engine() -> str:
    """Returns "podman" or "docker", ready for use."""
    install(ip="iproute2", nsenter="util-linux")
    if not shutil.which("podman") and shutil.which("docker") and _docker_works():
        return "docker"
    install(podman="podman", runc="runc", catatonit="catatonit")
    draft = HOME / f"containers.conf.{os.getpid()}"
    draft.write_text(
        f'[containers]\ndefault_ulimits = {ulimits()}\nlog_driver = "k8s-file"\n'
        '[engine]\nruntime = "runc"\nevents_logger = "none"\n'  # crun refuses hybrid cgroups.
    )
    os.environ["CONTAINERS_CONF"] = str(draft.replace(HOME / "containers.conf"))
    if int(run("podman", "--version").split()[2].partition(".")[0]) < 4:
        raise LabError("the build needs podman 4 or later, as in Debian 12 and Ubuntu 24.04")
    return "podman"


def _docker_works() -> bool:
    return bool(run("docker", "info", "--format", "{{.ServerVersion}}", check=False))
