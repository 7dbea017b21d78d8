"""An NVMe/TCP connection that sends whatever it is told to, and reads only when asked."""

import socket
import struct

from .controller import ENABLE, HOST_NQN, connect_command
from .queue_pair import DATA_DIGEST, HEADER_DIGEST, IMPLIED_SUCCESS, LAST_PDU, Pdu, connection_request, frame
from .wire import Command, Completion

IN_CAPSULE, BY_TRANSPORT = 0x01, 0x5A  # Types of data pointer.


class RawQueue:
    """Reading raises ConnectionError once the target has ended the connection."""

    def __init__(self, address: str, port: int = 4420, *, digests: bool = False, negotiate: bool = True):
        self.socket = socket.create_connection((address, port), 30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.digests = HEADER_DIGEST | DATA_DIGEST if digests else 0
        self.cntlid = 0xFFFF
        self._stream = self.socket.makefile("rb")
        if negotiate:
            self.send(connection_request(self.digests))
            self.receive()

    def __enter__(self) -> "RawQueue":
        return self

    def __exit__(self, *_) -> None:
        self.close()

    def close(self) -> None:
        self._stream.close()
        self.socket.close()

    def connect(self, nqn: str, host_nqn: str = HOST_NQN, *, enable: bool = True, **fields) -> "RawQueue":
        self.cntlid = self.execute(connect_command(nqn, host_nqn, **fields)).check().result & 0xFFFF
        if enable and not fields.get("queue_id"):
            self.execute(ENABLE).check()
        return self

    def capsule(self, command: Command, identifier: int = 0, *, pointer: tuple[int, int] | None = None) -> bytes:
        """`pointer` replaces the data pointer's type and length. Only IN_CAPSULE puts the data into the capsule."""
        fits = 0 < len(command.data) <= 8192
        kind, length = pointer or (IN_CAPSULE if fits else BY_TRANSPORT, len(command.data) or command.read_length)
        entry = bytearray(command.encode(identifier, in_capsule=False))
        entry[32:40] = struct.pack("<I3xB", length, kind)
        return frame(self.digests, Pdu.COMMAND, bytes(entry), command.data if kind == IN_CAPSULE else b"")

    def data_for(self, request: bytes, data: bytes) -> bytes:
        """The PDU that answers a Ready to Transfer."""
        header = request[8:12] + struct.pack("<II4x", 0, len(data))
        return frame(self.digests, Pdu.DATA_TO_CONTROLLER, header, data, LAST_PDU)

    def send(self, *pdus: bytes) -> None:
        self.socket.sendall(b"".join(pdus))

    def _read(self, length: int) -> bytes:
        data = self._stream.read(length)
        if len(data) < length:
            raise ConnectionResetError("the connection is closed")
        return data

    def receive(self) -> bytes:
        common = self._read(8)
        return common + self._read(int.from_bytes(common[4:], "little") - 8)

    def completion(self, data: bytes = b"") -> tuple[int, Completion]:
        """The next command's identifier and completion. Sends `data` if the target asks for any."""
        received = b""
        while True:
            pdu = self.receive()
            if pdu[0] == Pdu.TERMINATION:
                raise ConnectionAbortedError(f"the target ended the connection with status {pdu[8]}")
            if pdu[0] == Pdu.RESPONSE:
                result, identifier, status = struct.unpack_from("<Q4xHH", pdu, 8)
                return identifier, Completion.decode(status, result, received)
            identifier, length = struct.unpack_from("<H6xI", pdu, 8)
            if pdu[0] == Pdu.READY_TO_TRANSFER:
                self.send(self.data_for(pdu, data[:length].ljust(length, b"\0")))
                continue
            received += pdu[pdu[3] : pdu[3] + length]
            if pdu[1] & IMPLIED_SUCCESS:
                return identifier, Completion.decode(0, 0, received)

    def execute(self, command: Command, *, pointer: tuple[int, int] | None = None) -> Completion:
        self.send(self.capsule(command, pointer=pointer))
        return self.completion(command.data)[1]

    def statuses(self, *commands: Command) -> list[int]:
        """Sends commands back to back, and gives their statuses in the same order."""
        self.send(*(self.capsule(command, identifier) for identifier, command in enumerate(commands)))
        completions = dict(self.completion() for _ in commands)
        return [completions[identifier].status for identifier in range(len(commands))]

    def read_until_closed(self) -> list[bytes]:
        pdus = []
        try:
            while True:
                pdus.append(self.receive())
        except ConnectionError:
            return pdus
