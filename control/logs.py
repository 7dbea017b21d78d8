"""The control plane's log. `target.output` passes the target's on to the same standard error."""

import logging
import logging.handlers
from collections import deque
from pathlib import Path

from control.model.config import LogSection

LOGGER = logging.getLogger("control")

_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


class _Recent(logging.Handler):
    """The latest lines, for a support bundle."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(_FORMAT))
        self._lines: deque[str] = deque(maxlen=2000)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record)[:4000])

    def text(self) -> str:
        return "\n".join(self._lines.copy())


RECENT = _Recent()


class Complaints:
    """For a loop that tries again: a failure is logged once, and not at each try."""

    def __init__(self, log: logging.Logger) -> None:
        self._log, self._latest = log, ""

    def note(self, error: Exception) -> None:
        if str(error) != self._latest:
            self._log.warning("%s", error)
        self._latest = str(error)

    def clear(self) -> None:
        self._latest = ""


def log_to_stderr() -> None:
    logging.basicConfig(format=_FORMAT)


def configure(config: LogSection, gateway_name: str) -> None:
    LOGGER.setLevel(config.log_level)
    LOGGER.addHandler(RECENT)
    if not config.log_files_enabled:
        return
    path = Path(config.log_directory, f"nvmeof-{gateway_name}", "nvmeof-log")
    size = config.max_log_file_size_in_mb << 20 if config.log_files_rotation_enabled else 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.handlers.RotatingFileHandler(path, maxBytes=size, backupCount=config.max_log_files_count)
    except OSError as error:
        LOGGER.warning("Logging to standard error only: %s", error)
        return
    handler.setFormatter(logging.Formatter(_FORMAT))
    LOGGER.addHandler(handler)
