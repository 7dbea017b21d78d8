"""`support-bundle`: one archive of what a bug report needs. What cannot be had is named, and the rest is kept."""

import io
import json
import os
import tarfile
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

from control.cli.client import Client, Refused
from control.cli.group import ask_all
from control.cli.history import as_line
from control.cli.output import Output, as_dict
from control.cli.special import FULL_VERSION
from control.model.names import without_keys

FOR_THE_GROUP: dict[str, dict[str, Any]] = {"get_configuration": {}, "list_events": {"count": 10_000}}
FOR_EACH_GATEWAY = (
    "get_support_files",
    "get_gateway_info",
    "get_status",
    "diagnose",
    "list_connections",
    "list_refused_hosts",
    "list_data_paths",
    "list_namespaces_io_stats",
    "get_gateway_stats",
    "get_thread_stats",
)


def _as_files(rpc: str, reply: Any) -> dict[str, str]:
    if rpc == "get_support_files":
        return dict(reply.files)
    if rpc == "list_events":
        return {"events.txt": "".join(f"{as_line(event)}\n" for event in reply.events)}
    return {f"{rpc.removeprefix('get_').removeprefix('list_')}.json": json.dumps(as_dict(reply), indent=2)}


def _safe(name: str) -> str:
    """Names come from the gateways, and must not lead out of the folder on unpacking."""
    return quote(name, safe="").lstrip(".") or "unnamed"


def _gather(client: Client) -> tuple[dict[str, str], list[str]]:
    client.require("get_gateway_info")
    files, missing = {"cli_version.txt": FULL_VERSION}, []

    def add(folder: str, rpc: str, reply: Any) -> None:
        if reply.error_message:
            missing.append(f"{folder}{rpc}: {reply.error_message.splitlines()[0]}")
        if not reply.status:
            files.update({folder + _safe(name): text for name, text in _as_files(rpc, reply).items()})

    with ThreadPoolExecutor(len(FOR_THE_GROUP) + len(FOR_EACH_GATEWAY)) as pool:
        shared = {rpc: pool.submit(client.call, rpc, **fields) for rpc, fields in FOR_THE_GROUP.items()}
        each = {rpc: pool.submit(ask_all, client, rpc, {}) for rpc in FOR_EACH_GATEWAY}
    for rpc, answer in shared.items():
        add("", rpc, answer.result())
    for rpc, answers in each.items():
        replies, silent = answers.result()
        missing += [f"{name} does not answer" for name in silent]
        for name, reply in replies.items():
            add(f"{_safe(name)}/", rpc, reply)
    return files, list(dict.fromkeys(missing))


def _write(path: str, folder: str, files: dict[str, str]) -> None:
    def private(name: str, flags: int) -> int:
        return os.open(name, flags, 0o600)

    with open(path, "xb", opener=private) as file, tarfile.open(fileobj=file, mode="w:gz") as archive:
        for name, text in sorted(files.items()):
            data, entry = without_keys(text).encode(), tarfile.TarInfo(f"{folder}/{name}")
            entry.size, entry.mtime = len(data), int(time.time())
            archive.addfile(entry, io.BytesIO(data))


def run(client: Client, out: Output, args: Namespace) -> int:
    folder = time.strftime("nvmeof-support-%Y%m%d-%H%M%S")
    path = args.file or f"{folder}.tar.gz"
    files, missing = _gather(client)
    try:
        _write(path, folder, files | ({"missing.txt": "\n".join(missing)} if missing else {}))
    except OSError as error:
        raise Refused(error.errno or 1, f"Cannot write {path}: {error.strerror}") from None
    if not out.is_text:
        out.data({"file": path, "missing": missing})
        return 0
    for each in missing:
        out.warning(f"Missing: {each}")
    out.line(f"Wrote {path}. It has names and addresses, and no keys.")
    return 0
