"""What a bug report needs from inside a gateway. Each part is gathered alone, since any of them may hang."""

import asyncio
import os
import platform
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec

from control import __version__, logs
from control.api.calls import rpc
from control.api.proto import operations_pb2 as pb
from control.ha.node import Node
from control.model.errors import GatewayError
from control.model.names import without_keys
from control.store.ceph import Threads
from control.target.output import OUTPUT

_PART_WAIT_SEC = 2
# None of these pauses a subsystem or shows a key.
_TARGET_CALLS = ("bdev_rbd_get_images", "gateway_get_osd_events", "gateway_get_queue_memory", "framework_get_reactors")
_MONITOR_COMMANDS = ("status", "versions")

_threads = Threads("support", len(_MONITOR_COMMANDS))


def _settings(node: Node) -> Any:
    settings = msgspec.to_builtins(node.config)
    options = settings["spdk"]["ceph_client_options"]
    # Ceph's option `key` is the cephx secret itself.
    settings["spdk"]["ceph_client_options"] = {
        name: "<key>" if any(word in name.lower() for word in ("key", "secret", "pass")) else value
        for name, value in options.items()
    }
    return settings


def _as_json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


async def _gather(ask: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await asyncio.wait_for(ask(), _PART_WAIT_SEC)
    except TimeoutError:
        return {"error": f"No answer within {_PART_WAIT_SEC} s"}
    except GatewayError as error:
        return {"error": str(error)}


@rpc.read
async def get_support_files(node: Node, _request: pb.get_support_files_req) -> pb.support_files:
    async def ask_target(method: str) -> Any:
        return await node.running().call(method)

    questions: dict[str, Callable[[], Awaitable[Any]]] = {name: partial(ask_target, name) for name in _TARGET_CALLS}
    questions |= {f"ceph_{name}": partial(_threads, node.cluster.ask_monitor, name) for name in _MONITOR_COMMANDS}
    parts = dict(zip(questions, await asyncio.gather(*map(_gather, questions.values())), strict=True))
    parts |= {
        "version": __version__,
        "settings": _settings(node),
        "roster": node.roster,
        "unstored_events": list(node.events.unstored),
        "machine": {"platform": platform.platform(), "cpus": sorted(os.sched_getaffinity(0)), "load": os.getloadavg()},
    }
    files = {f"{name}.json": _as_json(part) for name, part in parts.items()}
    files |= {"control.log": logs.RECENT.text(), "target.log": OUTPUT.text()}
    return pb.support_files(files={name: without_keys(text) for name, text in files.items()})
