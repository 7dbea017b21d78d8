"""Cross-builds images for arm64, with no emulator.

A stage of the Dockerfile gets a twin named arm-STAGE if it needs one. One that compiles keeps its instructions and
gets the cross compiler. An image that ships gets its base remade from arm64 packages and wheels.
"""

import json
import re
import tempfile

from . import images, machine
from .machine import engine, run

NATIVE_COMPILERS = ("spdk-tools", "ceph-shim-tools")
SETTING = re.compile(r"(?m)^(?:ENV|LABEL|WORKDIR|ENTRYPOINT|CMD) .*\n")
CONVERSION = """\
FROM {base} AS arm-{base}-root
COPY --from=pip /opt/pip /opt/pip
COPY deploy/arm/convert deploy/image/locks/gateway.txt /opt/pip/
RUN --mount=type=secret,id=ca /opt/pip/convert /arm64
"""
CHECK = """\
FROM {source} AS {source}-checked
COPY deploy/arm/check-lse /usr/local/sbin/
RUN check-lse /usr/local/bin/*
"""
BASE = """\
FROM scratch AS arm-{base}
COPY --from=arm-{base}-root /arm64 /
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
"""


def stages() -> dict[str, str]:
    return images.stages(images.WORKING_TREE)


def add(text: str) -> str:
    """Adds stages, and returns the name of the last."""
    stages().update(added := images.split_stages(text))
    return list(added)[-1]


def parents(name: str) -> list[str]:
    """The stage that it starts from, then those that it copies from."""
    return images.REFERENCE.findall(stages()[name])


def twin(name: str, replacements: dict[str, str]) -> str:
    text = images.REFERENCE.sub(lambda parent: replacements[parent[0]], stages()[name])
    return add(text.replace(f" AS {name}\n", f" AS arm-{name}\n", 1))


def cross_compiled(name: str) -> str:
    if name in NATIVE_COMPILERS:
        return "arm-tools"
    replacements = {parent: cross_compiled(parent) for parent in parents(name)}
    return name if set(replacements) == set(replacements.values()) else twin(name, replacements)


def settings(name: str) -> str:
    inherited = "" if name == "base" else settings(parents(name)[0])
    return inherited + "".join(SETTING.findall(stages()[name]))


def shipped(name: str) -> str:
    """Defines the arm64 twin of an image that ships, and returns its name."""
    if re.search(r"(?m)^RUN ", stages()[name]):
        raise machine.LabError(f"stage {name} runs a command, which would take an emulator: move that to its base")
    base, *sources = parents(name)
    converted = add((CONVERSION + BASE).format(base=base) + settings(base))
    replacements = {source: source for source in sources} | {base: converted}
    for source in sources:
        if (compiled := cross_compiled(source)) != source:
            replacements[source] = add(CHECK.format(source=compiled))
    return twin(name, replacements)


def choose_soc(soc: str) -> None:
    if not re.fullmatch(r"[a-z0-9]+", soc):
        raise machine.LabError(f"{soc!r} is not the name of a SoC")
    add((machine.CHECKOUT / "deploy/arm/Dockerfile").read_text().replace("${SOC}", soc))


def build(name: str) -> str:
    """A builder labels its images with its own architecture, so the finished one is exported and imported as arm64."""
    image, tag = images.build(shipped(name)), f"localhost/nvmeof-{name}:{machine.NAME}-arm64"
    config = json.loads(run(engine(), "image", "inspect", image))[0]["Config"]
    changes = [f"ENV {entry}" for entry in config["Env"]]
    changes += [f"LABEL {key}={value}" for key, value in (config.get("Labels") or {}).items()]
    changes += [f"{key.upper()} {json.dumps(config[key])}" for key in ("Entrypoint", "Cmd") if config.get(key)]
    changes += [f"WORKDIR {config.get('WorkingDir') or '/'}"]
    platform = "--arch=arm64" if engine() == "podman" else "--platform=linux/arm64"
    container = run(engine(), "create", image)
    try:
        with tempfile.NamedTemporaryFile(dir=machine.HOME) as archive:
            run(engine(), "export", "--output", archive.name, container)
            run(engine(), "import", platform, *(f"--change={change}" for change in changes), archive.name, tag)
    finally:
        run(engine(), "rm", container)
    return tag
