"""python3 -m control [-c FILE]: runs a gateway."""

import argparse
import asyncio
import logging
import os
from pathlib import Path

from control import logs
from control.model.config import Config, parse_config
from control.model.errors import GatewayError


def _read_config(path: Path) -> Config:
    # cephadm rewrites the file itself at every deployment, but can mount others beside it.
    paths = [path, *sorted(Path(f"{path}.d").glob("*.conf"))]
    where = ", ".join(map(str, paths))
    try:
        config, unknown = parse_config(*(each.read_text(encoding="utf-8-sig") for each in paths))
    except (OSError, UnicodeDecodeError, GatewayError) as error:
        raise SystemExit(f"{where}: {error}") from None
    for key in unknown:
        logs.LOGGER.warning("%s: ignoring the unknown key %s", where, key)
    return config


async def _run(config: Config) -> None:
    # Imported here so that --check works where Ceph is not installed.
    from control import daemon

    status = 1
    try:
        await daemon.run(config)
        status = 0
    except* GatewayError as failure:
        logs.LOGGER.critical("%s", _first_leaf(failure))
    except* Exception:
        logs.LOGGER.exception("Internal error")
    logging.shutdown()
    # An orderly exit would wait for threads that may be stuck in Ceph.
    os._exit(status)


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m control", description="Runs a Ceph NVMe-oF gateway.")
    parser.add_argument("-c", "--config", type=Path, default=Path("ceph-nvmeof.conf"), help="default: %(default)s")
    parser.add_argument("--check", action="store_true", help="print the settings that the file gives, and exit")
    arguments = parser.parse_args()
    logs.log_to_stderr()
    config = _read_config(arguments.config)
    if arguments.check:
        print(config)
    else:
        asyncio.run(_run(config))


if __name__ == "__main__":
    main()
