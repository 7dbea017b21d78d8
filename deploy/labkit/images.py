"""Builds the Dockerfile's stages one by one, and skips those whose inputs have not changed.

The engine's own layer cache gives the same images, but takes most of a minute to walk the heavy stages.
"""

import contextlib
import fcntl
import functools
import hashlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .machine import CHECKOUT, HOME, NAME, LabError, engine, install, run, say

BASE = "localhost/debian:forky"
CA_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")
REFERENCE = re.compile(r"(?<=^FROM )(?!scratch )[a-z-]+|(?<=--from=)[a-z-]+", re.MULTILINE)


def split_stages(dockerfile: str) -> dict[str, str]:
    text = re.sub(r"(?m)^\s*(#.*)?\n", "", dockerfile)
    return {stage.splitlines()[0].split()[-1]: stage for stage in re.split(r"(?m)^(?=FROM )", text)[1:]}


@functools.cache
def stages() -> dict[str, str]:
    """By name. The arm64 build adds to them."""
    return split_stages((CHECKOUT / "Dockerfile").read_text())


def _inputs(stage: str) -> list[Path]:
    patterns = [word for line in re.findall(r"(?m)^COPY (?!--from)(.*)", stage) for word in line.split()[:-1]]
    matches = [match for pattern in patterns for match in CHECKOUT.glob(pattern.rstrip("/"))]
    files = [path for match in matches for path in (match, *match.rglob("*")) if path.is_file()]
    ignored = {"__pycache__", "build"}
    return sorted(
        path for path in files if not ignored & set(path.relative_to(CHECKOUT).parts) and "_pb2" not in path.name
    )


@functools.cache
def _hashed_tag(name: str) -> str:
    if name not in stages():
        raise LabError(f"the Dockerfile has no stage {name!r}; it has {', '.join(stages())}")
    digest = hashlib.sha256(_resolved(name).encode())
    for path in _inputs(stages()[name]):
        digest.update(f"{path.relative_to(CHECKOUT)} {path.stat().st_size}\n".encode() + path.read_bytes())
    return f"localhost/nvmeof-{name}:in-{digest.hexdigest()[:16]}"


def _resolved(name: str) -> str:
    """The stage as a Dockerfile of its own."""
    return REFERENCE.sub(lambda parent: _hashed_tag(parent[0]), stages()[name]).replace("${BASE}", BASE)


@contextlib.contextmanager
def _store_lock(mode: int) -> Iterator[None]:
    """podman fails to list images while another lab is removing one."""
    with (HOME / "images.lock").open("w") as lock:
        fcntl.flock(lock, mode)
        yield


def _list() -> dict[str, str]:
    with _store_lock(fcntl.LOCK_SH):
        lines = run(engine(), "images", "--no-trunc", "--format", "{{.Repository}}:{{.Tag}} {{.ID}}").splitlines()
    return dict(line.split() for line in lines)


@functools.cache
def _present() -> dict[str, str]:
    return _list()


def _bootstrap_base() -> None:
    install(mmdebstrap="mmdebstrap")
    if not Path("/usr/share/keyrings/debian-archive-keyring.gpg").exists():
        run("apt-get", "install", "-y", "debian-archive-keyring")
    # A snapshot mirror needs these, and the machine's own apt knows whether it uses one.
    options = run("apt-config", "dump", "Acquire::Check-Valid-Until", "Acquire::Check-Date").splitlines()
    with tempfile.TemporaryDirectory(dir=HOME) as directory:
        archive = f"{directory}/base.tar"
        run("mmdebstrap", "--variant=apt", *(f"--aptopt={option}" for option in options), "forky", archive)
        run(engine(), "import", archive, BASE)


def _make_base() -> None:
    """Debian's packages are needed anyway, and an image registry is not."""
    say("making the base image from Debian's packages")
    try:
        _bootstrap_base()
    except LabError as error:  # An older Ubuntu, for one, lacks the keys that sign forky.
        say(f"{error}\npulling debian:forky instead")
        run(engine(), "pull", "debian:forky")
        run(engine(), "tag", "debian:forky", BASE)


def _build_stage(name: str, tag: str) -> None:
    command = [engine(), "build", "--network=host", "-t", tag, "-t", f"localhost/nvmeof-{name}:{NAME}"]
    if engine() == "podman":
        command += ["--layers", "--pull-never"]
    if CA_BUNDLE.exists():
        command += [f"--secret=id=ca,src={CA_BUNDLE}"]
    say(f"building {name}")
    with tempfile.NamedTemporaryFile("w") as dockerfile, tempfile.NamedTemporaryFile("r", errors="replace") as log:
        dockerfile.write(_resolved(name))
        dockerfile.flush()
        with open(log.name, "w") as output:
            process = subprocess.Popen([*command, "-f", dockerfile.name, CHECKOUT], stdout=output, stderr=output)
        started = time.monotonic()
        while process.poll() is None:
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                latest = "".join(log.read().strip().splitlines()[-1:]).strip()
                say(f"building {name}, {time.monotonic() - started:.0f} s: {latest[:80]}")
        if process.returncode:
            log.seek(0)
            sys.stderr.writelines(log.readlines()[-80:])
            raise LabError(f"stage {name} of the Dockerfile failed")


def _cheap(name: str) -> bool:
    """Whether a stage holds the project's own code, and so changes with every edit."""
    stage = stages()[name]
    return bool(re.search(r"(?m)^COPY (control|spdk)/ ", stage)) or any(map(_cheap, REFERENCE.findall(stage)))


def remove_unused(own: bool = False) -> None:
    """Drops images of the project's own code that no lab names any more, or with `own`, no other lab."""
    present = _list()
    named = {image for tag, image in present.items() if ":in-" not in tag and not (own and tag.endswith(f":{NAME}"))}
    prefixes = tuple(f"localhost/nvmeof-{name}:" for name in stages() if _cheap(name))
    unused = [tag for tag, image in present.items() if tag.startswith(prefixes) and image not in named]
    if unused:
        with _store_lock(fcntl.LOCK_EX):
            run(engine(), "rmi", *unused, check=False)


@functools.cache
def build(name: str) -> str:
    """Returns the tag of a stage's image, which is built if need be."""
    tag = _hashed_tag(name)
    if tag in _present():
        if _present()[tag] != _present().get(f"localhost/nvmeof-{name}:{NAME}"):
            run(engine(), "tag", tag, f"localhost/nvmeof-{name}:{NAME}")
        return tag
    for parent in REFERENCE.findall(stages()[name]):
        build(parent)
    with (HOME / f"build-{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another lab may be building the same thing.
        if "${BASE}" in stages()[name] and BASE not in _list():
            _make_base()
        _build_stage(name, tag)
    return tag
