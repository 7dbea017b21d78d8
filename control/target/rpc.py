"""A pipelined JSON-RPC client for SPDK: any number of calls in flight, answered in any order."""

import asyncio
import errno
import itertools
import json
from pathlib import Path
from typing import Any, cast

import msgspec

from control.model.errors import GatewayError

# SPDK's server drops a connection whose request does not fit its buffer. A patch enlarges that in our own target.
_STOCK_REQUEST_BYTES = 32 * 1024
PATCHED_REQUEST_BYTES = 256 * 1024


class TargetError(GatewayError):
    """The target refused a call. Its code is kept apart, since a client could mistake it for one of ours."""

    def __init__(self, method: str, target_code: int, message: str) -> None:
        super().__init__(errno.EIO, f"{message} ({method})")
        self.target_code = target_code


class TargetGone(GatewayError):
    def __init__(self) -> None:
        super().__init__(errno.EAGAIN, "The target is restarting: try again")


class Rpc(asyncio.Protocol):
    def __init__(self, max_request_bytes: int) -> None:
        self._max_request_bytes = max_request_bytes
        self._transport: asyncio.Transport | None = None
        self._ids = itertools.count(1)
        self._pending: dict[int, tuple[str, asyncio.Future[Any]]] = {}
        self._partial = bytearray()
        self.closed = asyncio.Event()

    @classmethod
    async def connect(cls, path: Path, max_request_bytes: int = _STOCK_REQUEST_BYTES) -> "Rpc":
        _, rpc = await asyncio.get_running_loop().create_unix_connection(lambda: cls(max_request_bytes), str(path))
        return rpc

    def call(self, method: str, /, **params: Any) -> "asyncio.Future[Any]":
        """Sends at once, so calls reach the target in the order in which they are made. There is no time-out."""
        if self._transport is None:
            raise TargetGone
        call_id = next(self._ids)
        request = {"jsonrpc": "2.0", "id": call_id, "method": method} | ({"params": params} if params else {})
        if len(encoded := msgspec.json.encode(request)) >= self._max_request_bytes:
            raise GatewayError(errno.E2BIG, f"The {method} request is too large for the target")
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._pending[call_id] = method, answer
        self._transport.write(encoded)
        return answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        # SPDK ends each response with a newline, and writes none inside it.
        self._partial += data
        if b"\n" not in data:
            return
        *lines, self._partial = self._partial.split(b"\n")
        for line in lines:
            # Not msgspec: that refuses the invalid UTF-8 that a host may put in its NQN.
            response = json.loads(line.decode(errors="replace"))
            method, answer = self._pending.pop(response["id"])
            if answer.cancelled():
                continue
            if error := response.get("error"):
                answer.set_exception(TargetError(method, -error["code"], error["message"]))
            else:
                answer.set_result(response.get("result"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        for _, answer in self._pending.values():
            if not answer.cancelled():
                answer.set_exception(TargetGone())
        self._pending.clear()
        self.closed.set()
