"""Builds the Dockerfiles' stages one by one, and skips those whose inputs have not changed.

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
from dataclasses import dataclass
from pathlib import Path

from . import releases
from .machine import CHECKOUT, HOME, NAME, LabError, engine, install, run, say

BASE = "localhost/debian:forky"
DOCKERFILES = ("Dockerfile", "tests/Dockerfile")
CA_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")
REFERENCE = re.compile(r"(?<=^FROM )(?!scratch )[a-z-]+|(?<=--from=)[a-z-]+", re.MULTILINE)


def split_stages(dockerfile: str) -> dict[str, str]:
    text = re.sub(r"(?m)^\s*(#.*)?\n", "", dockerfile)
    return {stage.splitlines()[0].split()[-1]: stage for stage in re.split(r"(?m)^(?=FROM )", text)[1:]}


@dataclass(frozen=True)
class Tree:
    """Sources to build from: the checkout, or a release."""

    root: Path
    # Its images are tagged with this as well as with their hash, which keeps `remove_unused` from them.
    label: str


WORKING_TREE = Tree(CHECKOUT, NAME)


@functools.cache
def stages(tree: Tree) -> dict[str, str]:
    """By name. The arm64 build adds to them."""
    files = [tree.root / name for name in DOCKERFILES if (tree.root / name).exists()]
    return {name: stage for file in files for name, stage in split_stages(file.read_text()).items()}


def _inputs(root: Path, stage: str) -> list[Path]:
    patterns = [word for line in re.findall(r"(?m)^COPY (?!--from)(.*)", stage) for word in line.split()[:-1]]
    matches = [match for pattern in patterns for match in root.glob(pattern.rstrip("/"))]
    files = [path for match in matches for path in (match, *match.rglob("*")) if path.is_file()]
    ignored = {"__pycache__", "build"}
    return sorted(path for path in files if not ignored & set(path.relative_to(root).parts) and "_pb2" not in path.name)


@functools.cache
def _hashed_tag(tree: Tree, name: str) -> str:
    if name not in stages(tree):
        raise LabError(f"there is no stage {name!r}; there are {', '.join(stages(tree))}")
    digest = hashlib.sha256(_resolved(tree, name).encode())
    for path in _inputs(tree.root, stages(tree)[name]):
        digest.update(f"{path.relative_to(tree.root)} {path.stat().st_size}\n".encode() + path.read_bytes())
    return f"localhost/nvmeof-{name}:in-{digest.hexdigest()[:16]}"


def _resolved(tree: Tree, name: str) -> str:
    """The stage as a Dockerfile of its own."""
    text = REFERENCE.sub(lambda parent: _hashed_tag(tree, parent[0]), stages(tree)[name])
    defaults = dict(re.findall(r"(?m)^ARG (\w+)=(.*)", (tree.root / DOCKERFILES[0]).read_text()))
    for argument, value in (defaults | {"BASE": BASE}).items():
        text = text.replace(f"${{{argument}}}", value)
    return text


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


def _build_stage(tree: Tree, name: str, tag: str, alias: str) -> None:
    command = [engine(), "build", "--network=host", "-t", tag, "-t", alias]
    if engine() == "podman":
        command += ["--layers", "--pull-never"]
    if CA_BUNDLE.exists():
        command += [f"--secret=id=ca,src={CA_BUNDLE}"]
    say(f"building {name}")
    with tempfile.NamedTemporaryFile("w") as dockerfile, tempfile.NamedTemporaryFile("r", errors="replace") as log:
        dockerfile.write(_resolved(tree, name))
        dockerfile.flush()
        with open(log.name, "w") as output:
            process = subprocess.Popen([*command, "-f", dockerfile.name, tree.root], stdout=output, stderr=output)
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
            raise LabError(f"stage {name} failed to build")


def _cheap(name: str) -> bool:
    """Whether a stage holds the project's own code, and so changes with every edit."""
    stage = stages(WORKING_TREE)[name]
    return bool(re.search(r"(?m)^COPY (control|spdk)/ ", stage)) or any(map(_cheap, REFERENCE.findall(stage)))


def remove_unused(own: bool = False) -> None:
    """Drops images of the project's own code that no lab names any more, or with `own`, no other lab."""
    present = _list()
    named = {image for tag, image in present.items() if ":in-" not in tag and not (own and tag.endswith(f":{NAME}"))}
    prefixes = tuple(f"localhost/nvmeof-{name}:" for name in stages(WORKING_TREE) if _cheap(name))
    unused = [tag for tag, image in present.items() if tag.startswith(prefixes) and image not in named]
    if unused:
        with _store_lock(fcntl.LOCK_EX):
            run(engine(), "rmi", *unused, check=False)


def build(name: str, release: str = "") -> str:
    """Returns the tag of a stage's image, which is built if need be. `release` is a commit to build it from."""
    if not release:
        return _build(WORKING_TREE, name)
    root = releases.unpack(release)
    return _build(Tree(root, f"release.{root.name[:12]}"), name)


@functools.cache
def _build(tree: Tree, name: str) -> str:
    tag, alias = _hashed_tag(tree, name), f"localhost/nvmeof-{name}:{tree.label}"
    if tag in _present() and _present()[tag] == _present().get(alias):
        return tag
    # An image that we have not named may have been removed by another lab since the list was made.
    if tag in _list():
        run(engine(), "tag", tag, alias)
        return tag
    for parent in REFERENCE.findall(stages(tree)[name]):
        _build(tree, parent)
    with (HOME / f"build-{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another lab may be building the same thing.
        if "${BASE}" in stages(tree)[name] and BASE not in _list():
            _make_base()
        _build_stage(tree, name, tag, alias)
    return tag
