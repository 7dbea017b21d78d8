"""python3 -m control [-c FILE]: runs a gateway."""

import argparse
import asyncio
from pathlib import Path

from control import __version__, logs
from control.startup import read_config, run_and_exit


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m control", description="Runs a Ceph NVMe-oF gateway.")
    parser.add_argument("-c", "--config", type=Path, default=Path("ceph-nvmeof.conf"), help="default: %(default)s")
    parser.add_argument("--check", action="store_true", help="print the settings that the file gives, and exit")
    parser.add_argument("--version", action="version", version=__version__)
    arguments = parser.parse_args()
    logs.log_to_stderr()
    config = read_config(arguments.config)
    if arguments.check:
        print(config)
    else:
        # Imported here so that --check works where Ceph is not installed.
        from control import daemon

        asyncio.run(run_and_exit(daemon.run(config)))


if __name__ == "__main__":
    main()
