"""Compiles the .proto files when the package is built or installed. Run it directly to compile them in place."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent


def compile_protos() -> None:
    protos = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("control/api/proto/*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--python_out=.", "--pyi_out=.", *protos]
    subprocess.run(command, cwd=ROOT, check=True)


class ProtoHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compile_protos()


if __name__ == "__main__":
    compile_protos()
