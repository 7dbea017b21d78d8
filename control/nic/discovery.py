"""A small NVMe/TCP host that reads a discovery log. SPDK's own takes no keys, and connects to all that it finds."""

import asyncio
import contextlib
import errno
import ipaddress
import itertools
import os
import struct
import uuid
from collections.abc import AsyncGenerator
from typing import NamedTuple

from control.model.errors import GatewayError, require
from control.model.names import DISCOVERY_NQN
from control.nic.records import Path

_ANSWER_SEC = 3
_QUIET_SEC = 3
_KEEP_ALIVE_MS = 15_000
_RECORD_BYTES = 1024
_MAX_RECORDS = 16384
_CHUNK_BYTES = 32 * 1024

_IC_REQUEST, _IC_RESPONSE, _COMMAND, _RESPONSE, _DATA = 0, 1, 4, 5, 7
_DATA_ENDS_COMMAND = 0x08
_GET_LOG, _SET_FEATURES, _EVENT_REQUEST, _KEEP_ALIVE, _FABRICS = 0x02, 0x09, 0x0C, 0x18, 0x7F
_SET_PROPERTY, _CONNECT, _GET_PROPERTY = 0, 1, 4
_CONFIGURATION, _STATUS, _ENABLED = 0x14, 0x1C, 0x460001
_DISCOVERY_LOG, _EVENTS_FEATURE, _LOG_CHANGES = 0x70, 0x0B, 1 << 31
_EVENT_ID = 0xFFFE
_TRANSPORTS = {1: "rdma", 3: "tcp"}
_NVM_SUBSYSTEM = 2


class Entry(NamedTuple):
    nqn: str
    transport: str
    path: Path
    tls: bool


def parse_entries(records: bytes, source: str) -> set[Entry]:
    """Skips what we cannot connect to. A wildcard address stands for the one that was asked, `source`."""

    def text(start: int, length: int) -> str:
        return records[start : start + length].partition(b"\0")[0].decode(errors="replace").strip()

    entries = set()
    for at in range(0, len(records) - _RECORD_BYTES + 1, _RECORD_BYTES):
        transport = _TRANSPORTS.get(records[at])
        with contextlib.suppress(ValueError):
            address, port = ipaddress.ip_address(text(at + 512, 256)), int(text(at + 32, 32))
            if transport and records[at + 2] == _NVM_SUBSYSTEM and 0 < port < 65536:
                path = Path(source if address.is_unspecified else str(address), port)
                tls = transport == "tcp" and (records[at + 768] != 0 or records[at + 3] & 3 == 1)
                entries.add(Entry(text(at + 256, 256), transport, path, tls))
    return entries


class _Host:
    """One command at a time, beside the standing request for an event."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._ids = itertools.cycle(range(_EVENT_ID))
        self._changed = False

    async def start(self, host_nqn: str) -> None:
        self._writer.write(struct.pack("<BBBBI120x", _IC_REQUEST, 0, 128, 0, 128))
        require((await self._receive(_ANSWER_SEC))[0] == _IC_RESPONSE, "it does not speak NVMe/TCP", errno.EPROTO)
        host_id = uuid.uuid5(uuid.NAMESPACE_URL, host_nqn).bytes
        identity = struct.pack("<16sH238x256s256s256x", host_id, 0xFFFF, DISCOVERY_NQN.encode(), host_nqn.encode())
        await self._execute(_FABRICS, _CONNECT, (0, 31, _KEEP_ALIVE_MS), identity)
        await self._execute(_FABRICS, _SET_PROPERTY, (0, _CONFIGURATION, _ENABLED))
        async with asyncio.timeout(_ANSWER_SEC):
            while not (await self._execute(_FABRICS, _GET_PROPERTY, (0, _STATUS)))[0] & 1:
                await asyncio.sleep(0.01)
        await self._execute(_SET_FEATURES, 0, (_EVENTS_FEATURE, _LOG_CHANGES))

    async def read_log(self) -> bytes:
        """Also asks for an event at its next change."""
        self._changed = False
        self._send(_EVENT_REQUEST, _EVENT_ID, 0, ())
        while True:
            header = await self._read(0, _RECORD_BYTES)
            (count,) = struct.unpack_from("<Q", header, 8)
            require(count <= _MAX_RECORDS, f"it lists {count} entries", errno.EPROTO)
            end = (count + 1) * _RECORD_BYTES
            parts = [
                await self._read(at, min(_CHUNK_BYTES, end - at)) for at in range(_RECORD_BYTES, end, _CHUNK_BYTES)
            ]
            if (await self._read(0, _RECORD_BYTES))[:16] == header[:16]:
                return b"".join(parts)

    async def wait_for_change(self) -> None:
        while not self._changed:
            try:
                self._changed = (await self._receive(_QUIET_SEC))[0] == _RESPONSE
            except TimeoutError:
                await self._execute(_KEEP_ALIVE, 0, ())

    async def _read(self, offset: int, length: int) -> bytes:
        dwords = (_DISCOVERY_LOG | (length // 4 - 1) << 16, 0, offset)
        data = (await self._execute(_GET_LOG, 0, dwords, expected=length))[1]
        require(len(data) == length, "it sent a short log", errno.EPROTO)
        return data

    def _send(
        self, opcode: int, command_id: int, first: int, dwords: tuple[int, ...], data: bytes = b"", expected: int = 0
    ) -> None:
        buffer = struct.pack("<QI3xB", 0, len(data) or expected, 0x01 if data else 0x5A)
        command = struct.pack("<BBHI16x16s6I", opcode, 0x40, command_id, first, buffer, *(dwords + (0,) * 6)[:6])
        self._writer.write(struct.pack("<BBBBI", _COMMAND, 0, 72, 72 if data else 0, 72 + len(data)) + command + data)

    async def _execute(
        self, opcode: int, first: int, dwords: tuple[int, ...], data: bytes = b"", expected: int = 0
    ) -> tuple[int, bytes]:
        self._send(opcode, next(self._ids), first, dwords, data, expected)
        received = b""
        while True:
            pdu = await self._receive(_ANSWER_SEC)
            require(pdu[0] in (_DATA, _RESPONSE), "it ended the connection", errno.EPROTO)
            if pdu[0] == _DATA:
                received += pdu[pdu[3] :]
                require(len(received) <= expected, "it sent too much", errno.EPROTO)
                if pdu[1] & _DATA_ENDS_COMMAND:
                    return 0, received
                continue
            result, command_id, status = struct.unpack_from("<I8xHH", pdu, 8)
            if command_id == _EVENT_ID:
                self._changed = True
                continue
            require(not status >> 1, f"it refused a command with status {status >> 1 & 0x7FF:#x}", errno.EPROTO)
            return result, received

    async def _receive(self, timeout_sec: float) -> bytes:
        async with asyncio.timeout(timeout_sec):
            header = await self._reader.readexactly(8)
        (length,) = struct.unpack_from("<I", header, 4)
        require(24 <= length <= 2 * _CHUNK_BYTES, "it does not speak NVMe/TCP", errno.EPROTO)
        try:
            async with asyncio.timeout(_ANSWER_SEC):
                return header + await self._reader.readexactly(length - 8)
        except TimeoutError:
            raise GatewayError(errno.EPROTO, "it stopped in mid-answer") from None


async def watch(service: Path, host_nqn: str) -> AsyncGenerator[set[Entry]]:
    """Yields the log now and after each change, until it raises EHOSTUNREACH."""
    try:
        async with asyncio.timeout(_ANSWER_SEC):
            reader, writer = await asyncio.open_connection(service.address, service.port)
        with contextlib.closing(writer):
            host = _Host(reader, writer)
            await host.start(host_nqn)
            while True:
                yield parse_entries(await host.read_log(), service.address)
                await host.wait_for_change()
    except TimeoutError:
        cause = "it does not answer"
    except EOFError:
        cause = "it closed the connection"
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
    except GatewayError as error:
        cause = str(error)
    raise GatewayError(errno.EHOSTUNREACH, f"Cannot reach the discovery service at {service}: {cause}")


async def read_once(service: Path, host_nqn: str) -> set[Entry]:
    async with contextlib.aclosing(watch(service, host_nqn)) as logs:
        return await anext(logs)
