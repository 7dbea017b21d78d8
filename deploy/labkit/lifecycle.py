"""Brings the whole lab up and down, and runs programs in it."""

import contextlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from . import ceph, containers, gateways, images, network
from .containers import HOSTS
from .machine import CHECKOUT, STATE, engine, run, say

MOUNTS = (f"--volume={CHECKOUT}:/src", f"--volume={STATE}:/lab", f"--volume={STATE}/etc:/etc/ceph")


def down() -> None:
    containers.remove_all()
    shutil.rmtree(STATE, ignore_errors=True)
    images.remove_unused()


def up(count: int, osds: int, store: str) -> None:
    image = images.build("lab")
    if count:
        images.build("gateway")
    down()
    STATE.mkdir(mode=0o700, parents=True)
    for folder in ("etc", "log", "shared"):
        (STATE / folder).mkdir()
    options = ["--network=none", "--hostname=host", "--cap-add=NET_ADMIN", "--shm-size=1g", *MOUNTS]
    options.append("--security-opt=seccomp=unconfined")  # BlueStore needs io_pgetevents; cephadm lifts it too.
    if os.path.exists("/dev/net/tun"):
        options.append("--device=/dev/net/tun")
    options.append(f"--env=CEPH_NVMEOF_SERVER_ADDRESS={gateways.Gateway(0).describe()['addr']}")
    HOSTS.start(*options, image, "sleep", "infinity")
    network.create_bridges()
    run(*HOSTS.enter(), "openssl", "genpkey", "-algorithm", "rsa", "-out", "/lab/encryption.key")
    say(f"starting Ceph with {osds} {store} OSD{'s' if osds > 1 else ''}")
    ceph.create(osds, store)
    if count:
        say(f"starting {count} gateway{'s' if count > 1 else ''}")
    with ThreadPoolExecutor() as pool:
        list(pool.map(gateways.Gateway.start, map(gateways.Gateway, range(count))))
    for gateway in gateways.existing():
        gateway.wait_ready()


def _run_container(image: str, options: list[str], command: list[str]) -> int:
    terminal = ["--tty"] if sys.stdin.isatty() and sys.stdout.isatty() else []
    inherited = [f"--env={name}" for name in os.environ if name.startswith("NVMEOF_")]
    common = [*containers.OPTIONS, *terminal, *inherited, "--env=PYTHONDONTWRITEBYTECODE=1", "--workdir=/src"]
    common.append("--env=PYTHONPATH=/src/tests:/src/perf")
    name = containers.Container(f"run{os.getpid()}").name
    arguments = ["run", "--rm", "-i", f"--name={name}", *common, *options, "--entrypoint=", image, *command]
    child = subprocess.Popen([engine(), *arguments])
    try:
        with contextlib.suppress(KeyboardInterrupt):  # The program has the first one too, and may want to report.
            child.wait()
        return child.wait()
    finally:
        if child.returncode is None:
            run(engine(), "kill", name, check=False)


def run_as_host(stage: str, command: list[str], service: str) -> int:
    """Runs a program in a fresh container on the hosts' network, from where it sees the lab's processes."""
    options = [f"--network=container:{HOSTS.name}", "--pid=host", "--shm-size=1g", *MOUNTS]
    options += [
        f"--cap-add={name}" for name in ("NET_ADMIN", "NET_RAW", "SYS_ADMIN", "SYS_NICE", "SYS_PTRACE", "SYSLOG")
    ]
    options += ["--security-opt=apparmor=unconfined", f"--env=NVMEOF_LAB_SERVICE={service}"]
    # Sharing the machine's process ids, the container cannot have a first process of its own.
    options += ["--init=false"]
    return _run_container(images.build(stage), options, command)


def run_alone(stage: str, command: list[str], online: bool = False) -> int:
    """Runs a program in an image with the checkout mounted, and no lab. `online` gives it the network of a build."""
    options = [f"--network={'host' if online else 'none'}", f"--volume={CHECKOUT}:/src", "--cap-add=SYS_PTRACE"]
    if online and images.CA_BUNDLE.exists():
        options.append(f"--volume={images.CA_BUNDLE}:/run/secrets/ca:ro")
    return _run_container(images.build(stage), options, command)
