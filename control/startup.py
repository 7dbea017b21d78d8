"""How the gateway and the SmartNIC agent start and end."""

import logging
import os
from collections.abc import Awaitable
from pathlib import Path

from control import logs
from control.model.config import Config, parse_config
from control.model.errors import GatewayError


def read_config(path: Path) -> Config:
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


async def run_and_exit(daemon: Awaitable[None]) -> None:
    status = 1
    try:
        await daemon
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
