"""One NVMe/TCP connection. Submitting never blocks, even when the target has stopped reading."""

import contextlib
import itertools
import queue
import socket
import struct
import threading
from concurrent.futures import Future
from enum import IntEnum

from crc32c import crc32c

from .wire import Command, Completion

HEADER_DIGEST, DATA_DIGEST, LAST_PDU, IMPLIED_SUCCESS = 1, 2, 4, 8


class Pdu(IntEnum):
    CONNECTION_REQUEST = 0
    CONNECTION_RESPONSE = 1
    HOST_TERMINATION = 2
    TERMINATION = 3
    COMMAND = 4
    RESPONSE = 5
    DATA_TO_CONTROLLER = 6
    DATA_TO_HOST = 7
    READY_TO_TRANSFER = 9


def _digest(data) -> bytes:
    return struct.pack("<I", crc32c(data))


def connection_request(digests: int) -> bytes:
    return struct.pack("<4BIHBBI112x", Pdu.CONNECTION_REQUEST, 0, 128, 0, 128, 0, 0, digests, 0)


def frame(digests: int, kind: Pdu, header: bytes, data: bytes = b"", flags: int = 0) -> bytes:
    """A whole PDU; `header` is the part that follows the common header."""
    flags |= digests if data else digests & HEADER_DIGEST
    trailer = _digest(data) if flags & DATA_DIGEST else b""
    start = 8 + len(header) + 4 * (flags & HEADER_DIGEST)
    length = start + len(data) + len(trailer)
    header = struct.pack("<4BI", kind, flags, 8 + len(header), start if data else 0, length) + header
    return header + (_digest(header) if flags & HEADER_DIGEST else b"") + data + trailer


class QueuePair:
    def __init__(self, address: str, port: int, digests: bool, timeout_s: float):
        self.in_capsule_limit = 8192
        self.closed = threading.Event()
        self._pending: dict[int, tuple[Command, bytearray, Future]] = {}
        self._identifiers = itertools.cycle(range(0xFFFF))
        self._lock = threading.Lock()
        self._outgoing = queue.SimpleQueue()
        self._socket = socket.create_connection((address, port), timeout_s)
        self.local_port = self._socket.getsockname()[1]
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Closing discards what is unsent, so that it cannot arrive after the host has given up on it.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._stream = self._socket.makefile("rb")
        try:
            self._negotiate(HEADER_DIGEST | DATA_DIGEST if digests else 0)
        except OSError:
            self._stream.close()
            self._socket.close()
            raise
        self._socket.settimeout(None)
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._send_all, self._receive_all)]
        for thread in self._threads:
            thread.start()

    def _negotiate(self, digests: int) -> None:
        self._socket.sendall(connection_request(digests))
        kind, self._digests, self.max_data = struct.unpack_from("<B10xBI", self._read(128))
        if kind != Pdu.CONNECTION_RESPONSE or self._digests != digests:
            raise ConnectionError(f"the target answered with PDU type {kind} and digests {self._digests}")

    def _read(self, length: int) -> bytes:
        data = self._stream.read(length)
        if len(data) < length:
            raise ConnectionResetError("the connection is closed")
        return data

    def submit(self, *commands: Command) -> list[Future]:
        """Sends commands back to back. A future gives a Completion, or raises ConnectionError."""
        futures = [Future() for _ in commands]
        with self._lock:
            for command, future in zip(commands, futures, strict=True):
                if self.closed.is_set():
                    future.set_exception(ConnectionResetError("the connection is closed"))
                    continue
                identifier = next(each for each in self._identifiers if each not in self._pending)
                self._pending[identifier] = command, bytearray(command.read_length), future
                inline = command.data if len(command.data) <= self.in_capsule_limit else b""
                self._outgoing.put(frame(self._digests, Pdu.COMMAND, command.encode(identifier, bool(inline)), inline))
        return futures

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):
            while pdu := self._outgoing.get():
                self._socket.sendall(pdu)

    def _receive_all(self) -> None:
        try:
            while True:
                self._receive()
        except Exception as error:  # Whatever it is, every waiter must hear of it.
            with self._lock:
                self.closed.set()
                pending, self._pending = self._pending, {}
            self._outgoing.put(None)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._stream.close()
            self._socket.close()
            for _, _, future in pending.values():
                future.set_exception(error)

    def _receive(self) -> None:
        common = self._read(8)
        kind, flags, header_length, data_start, length = struct.unpack("<4BI", common)
        pdu = common + self._read(length - 8)
        if kind == Pdu.TERMINATION:
            raise ConnectionAbortedError(f"the target ended the connection with status {pdu[8]}")
        if self._digests:
            assert pdu[header_length : header_length + 4] == _digest(pdu[:header_length]), "bad header digest"
        if kind == Pdu.RESPONSE:
            result, identifier, status = struct.unpack_from("<Q4xHH", pdu, 8)
            self._complete(identifier, status, result)
            return
        identifier, tag, offset, count = struct.unpack_from("<HHII", pdu, 8)
        command, buffer, _ = self._pending[identifier]
        if kind == Pdu.READY_TO_TRANSFER:
            for start in range(offset, offset + count, self.max_data):
                end = min(start + self.max_data, offset + count)
                header = struct.pack("<HHII4x", identifier, tag, start, end - start)
                last = LAST_PDU if end == offset + count else 0
                self._outgoing.put(frame(self._digests, Pdu.DATA_TO_CONTROLLER, header, command.data[start:end], last))
            return
        assert kind == Pdu.DATA_TO_HOST, f"unexpected PDU type {kind}"
        buffer[offset : offset + count] = data = pdu[data_start : data_start + count]
        if self._digests:
            assert pdu[-4:] == _digest(data), "bad data digest"
        if flags & IMPLIED_SUCCESS:
            self._complete(identifier, 0, 0)

    def _complete(self, identifier: int, status: int, result: int) -> None:
        with self._lock:
            _, buffer, future = self._pending.pop(identifier)
        future.set_result(Completion.decode(status, result, buffer))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
