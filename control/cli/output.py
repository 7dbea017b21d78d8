"""Where results, warnings and errors go, and in which format."""

import json
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict

from control.cli.table import Column, printable, render
from control.model.names import without_keys

LEVELS = ("debug", "info", "warning", "error", "critical")


def redacted(text: str) -> str:
    """For errors, which quote what was typed: a key given to the wrong flag must not end up in a log."""
    return printable(without_keys(text))


def as_dict(message: Any) -> dict[str, Any]:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


class Output:
    def __init__(self, format_name: str, destination: str | None, level: str) -> None:
        self.format = format_name
        self.is_text = format_name in ("text", "plain")
        self.stream = sys.stderr if destination == "log" else sys.stdout
        self._shown = LEVELS if destination == "stdio" else LEVELS[LEVELS.index(level) :]

    def line(self, text: str) -> None:
        if "info" in self._shown:
            print(printable(text), file=self.stream, flush=True)

    def warning(self, text: str) -> None:
        if "warning" in self._shown:
            print(redacted(text), file=sys.stderr)

    def error(self, text: str) -> None:
        if "error" in self._shown:
            print(redacted(text), file=sys.stderr)

    def table(self, title: str, columns: Sequence[Column], rows: Sequence[Any], empty: str) -> None:
        room = shutil.get_terminal_size().columns if self.stream.isatty() else None
        self.line(f"{title}:\n{render(columns, rows, self.format == 'text', room)}" if rows else empty)

    def outcome(self, reply: Any, success: str) -> int:
        """The reply in a format for programs; in text its error, or else that line. Returns its status."""
        if not self.is_text:
            self.message(reply)
        elif reply.status:
            self.error(reply.error_message)
        else:
            self.line(success)
        return int(reply.status)

    def message(self, message: Any) -> None:
        if self.format == "python":
            self.line(str(message))
        else:
            self.data(as_dict(message))

    def data(self, data: dict[str, Any]) -> None:
        if self.format == "yaml":
            import yaml

            self.line(yaml.dump(data, Dumper=yaml.CSafeDumper))
        else:
            self.line(json.dumps(data, indent=4))
