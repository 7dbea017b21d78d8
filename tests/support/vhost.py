"""A virtio-blk driver that speaks vhost-user: one request at a time, in buffers cut as the caller likes."""

import mmap
import os
import select
import socket
import struct
import time
from itertools import pairwise

from .waiting import wait_for

SECTOR = 512
MEMORY_BYTES = 8 << 20
QUEUE_SIZE = 128
DESCRIPTORS, AVAILABLE, USED, HEADER, STATUS, DATA = 0, 0x1000, 0x2000, 0x3000, 0x3100, 0x10000
READ, WRITE, FLUSH, GET_ID, DISCARD, WRITE_ZEROES = 0, 1, 4, 8, 11, 13
NEXT, DEVICE_WRITES = 1, 2
FEATURES = 1 << 32 | 1 << 30 | 1 << 9 | 1 << 13 | 1 << 14  # Version 1, protocol features, flush, discard, zeroes.
CONFIG_SPACE = 1 << 9
GET_FEATURES, SET_FEATURES, SET_OWNER, SET_MEMORY, SET_SIZE, SET_ADDRESSES, SET_BASE = 1, 2, 3, 5, 8, 9, 10
SET_KICK, SET_CALL, SET_PROTOCOL_FEATURES, SET_ENABLED, GET_CONFIG = 12, 13, 16, 18, 24
VIRTUAL_BASE = 1 << 32


class DiskError(Exception):
    pass


class VirtioDisk:
    def __init__(self, path):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(30)
        self._socket.connect(str(path))
        self._files = memory, self._kick, self._call = os.memfd_create("guest"), os.eventfd(0), os.eventfd(0)
        os.ftruncate(memory, MEMORY_BYTES)
        self._memory = mmap.mmap(memory, MEMORY_BYTES)
        self._submitted = 0
        self._send(SET_OWNER)
        self._send(SET_PROTOCOL_FEATURES, struct.pack("<Q", CONFIG_SPACE))
        (offered,) = struct.unpack("<Q", self._ask(GET_FEATURES))
        self._send(SET_FEATURES, struct.pack("<Q", offered & FEATURES))
        self._send(SET_MEMORY, struct.pack("<I4x4Q", 1, 0, MEMORY_BYTES, VIRTUAL_BASE, 0), memory)
        self._send(SET_SIZE, struct.pack("<II", 0, QUEUE_SIZE))
        self._send(SET_BASE, struct.pack("<II", 0, 0))
        rings = (VIRTUAL_BASE + offset for offset in (DESCRIPTORS, USED, AVAILABLE))
        self._send(SET_ADDRESSES, struct.pack("<II4Q", 0, 0, *rings, 0))
        self._send(SET_CALL, bytes(8), self._call)
        self._send(SET_KICK, bytes(8), self._kick)
        self._send(SET_ENABLED, struct.pack("<II", 0, 1))
        self._ask(GET_FEATURES)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._socket.close()
        for file in self._files:
            os.close(file)
        self._files = ()

    def _send(self, request, payload=b"", *files):
        socket.send_fds(self._socket, [struct.pack("<III", request, 1, len(payload)) + payload], files)

    def _ask(self, request, payload=b""):
        self._send(request, payload)
        _, _, length = struct.unpack("<III", self._socket.recv(12, socket.MSG_WAITALL))
        return self._socket.recv(length, socket.MSG_WAITALL)

    @property
    def size(self):
        return SECTOR * struct.unpack_from("<Q", self._ask(GET_CONFIG, struct.pack("<III8x", 0, 8, 0)), 12)[0]

    def submit(self, kind, offset, data=b"", cuts=()):
        """`cuts` are the places in `data` where a new buffer begins."""
        self._memory[HEADER : HEADER + 16] = struct.pack("<I4xQ", kind, offset // SECTOR)
        self._memory[STATUS] = 0xFF
        self._memory[DATA : DATA + len(data)] = data
        self._length = len(data)
        edges = [0, *cuts, len(data)] if data else []
        direction = DEVICE_WRITES if kind in (READ, GET_ID) else 0
        buffers = [(DATA + start, end - start, NEXT | direction) for start, end in pairwise(edges)]
        for index, buffer in enumerate([(HEADER, 16, NEXT), *buffers, (STATUS, 1, DEVICE_WRITES)]):
            struct.pack_into("<QIHH", self._memory, DESCRIPTORS + 16 * index, *buffer, index + 1)
        self._submitted = (self._submitted + 1) & 0xFFFF
        # Every entry of the ring is descriptor 0. The index must change in one store.
        memoryview(self._memory).cast("H")[AVAILABLE // 2 + 1] = self._submitted
        os.eventfd_write(self._kick, 1)

    def wait(self, timeout_s=60) -> bytes:
        deadline = time.monotonic() + timeout_s
        while struct.unpack_from("<H", self._memory, USED + 2)[0] != self._submitted:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer from the disk in {timeout_s} s")
            ready = select.select([self._call, self._socket], [], [], 0.05)[0]
            if self._call in ready:
                os.eventfd_read(self._call)
            elif ready:
                raise ConnectionResetError("the disk's socket is closed")
        if self._memory[STATUS]:
            raise DiskError(f"status {self._memory[STATUS]}")
        return self._memory[DATA : DATA + self._length]

    def execute(self, *request, **options) -> bytes:
        self.submit(*request, **options)
        return self.wait()

    def read(self, offset, length, cuts=()) -> bytes:
        return self.execute(READ, offset, b"\xa5" * length, cuts)

    def write(self, offset, data, cuts=()):
        self.execute(WRITE, offset, data, cuts)

    def write_zeroes(self, offset, length):
        self.execute(WRITE_ZEROES, 0, struct.pack("<QI4x", offset // SECTOR, length // SECTOR))

    @property
    def serial(self) -> str:
        return self.execute(GET_ID, 0, bytes(20)).rstrip(b"\0 ").decode()


class ReconnectingDisk:
    """As QEMU does, it connects again when SPDK restarts, and repeats its request. It suits a `Writer`."""

    def __init__(self, path):
        self._path, self._disk = path, VirtioDisk(path)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._disk.close()

    def _execute(self, *request) -> bytes:
        while True:
            try:
                return self._disk.execute(*request)
            except ConnectionError:
                self._disk.close()
                self._disk = wait_for(lambda: VirtioDisk(self._path), f"{self._path} to return", 180, OSError)

    def read(self, _nsid, sector, sectors) -> bytes:
        return self._execute(READ, sector * SECTOR, b"\xa5" * sectors * SECTOR)

    def write(self, _nsid, sector, data):
        self._execute(WRITE, sector * SECTOR, data)
