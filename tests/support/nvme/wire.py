"""Commands, completions and the data structures that they carry."""

import struct
import uuid
from dataclasses import dataclass, field
from enum import IntEnum


class Admin(IntEnum):
    GET_LOG_PAGE = 0x02
    IDENTIFY = 0x06
    ABORT = 0x08
    SET_FEATURES = 0x09
    GET_FEATURES = 0x0A
    ASYNC_EVENT = 0x0C
    KEEP_ALIVE = 0x18
    FABRICS = 0x7F


class Io(IntEnum):
    FLUSH = 0x00
    WRITE = 0x01
    READ = 0x02
    COMPARE = 0x05
    WRITE_ZEROES = 0x08
    DATASET_MANAGEMENT = 0x09
    RESERVATION_REGISTER = 0x0D
    RESERVATION_REPORT = 0x0E
    RESERVATION_ACQUIRE = 0x11
    RESERVATION_RELEASE = 0x15
    CANCEL = 0x18
    COPY = 0x19


class Status(IntEnum):
    """The status code type in the high byte, the status code in the low one."""

    SUCCESS = 0x000
    INVALID_OPCODE = 0x001
    INVALID_FIELD = 0x002
    INTERNAL_ERROR = 0x006
    ABORTED_BY_REQUEST = 0x007
    ABORTED_QUEUE_DELETED = 0x008
    ABORTED_FAILED_FUSED = 0x009
    ABORTED_MISSING_FUSED = 0x00A
    INVALID_NAMESPACE = 0x00B
    COMMAND_SEQUENCE_ERROR = 0x00C
    SGL_LENGTH_INVALID = 0x00F
    SGL_TYPE_INVALID = 0x011
    ATOMIC_WRITE_UNIT_EXCEEDED = 0x014
    HOST_ID_INCONSISTENT_FORMAT = 0x018
    KEEP_ALIVE_INVALID = 0x01A
    WRITE_PROTECTED = 0x020
    COMMAND_INTERRUPTED = 0x021
    TRANSIENT_TRANSPORT_ERROR = 0x022
    LBA_OUT_OF_RANGE = 0x080
    CAPACITY_EXCEEDED = 0x081
    NAMESPACE_NOT_READY = 0x082
    RESERVATION_CONFLICT = 0x083
    INVALID_QUEUE_ID = 0x101
    EVENT_LIMIT_EXCEEDED = 0x105
    FEATURE_NOT_SAVEABLE = 0x10D
    FEATURE_NOT_CHANGEABLE = 0x10E
    FEATURE_NOT_NAMESPACE_SPECIFIC = 0x10F
    CONNECT_INCOMPATIBLE_FORMAT = 0x180
    CONNECT_BUSY = 0x181
    CONNECT_INVALID_PARAMETERS = 0x182
    SIZE_LIMIT_EXCEEDED = 0x183
    CONNECT_INVALID_HOST = 0x184
    INCOMPATIBLE_NAMESPACE = 0x185
    OVERLAPPING_RANGE = 0x187
    AUTHENTICATION_REQUIRED = 0x191
    WRITE_FAULT = 0x280
    UNRECOVERED_READ_ERROR = 0x281
    COMPARE_FAILURE = 0x285
    INTERNAL_PATH_ERROR = 0x300
    ANA_PERSISTENT_LOSS = 0x301
    ANA_INACCESSIBLE = 0x302
    ANA_TRANSITION = 0x303


class Ana(IntEnum):
    OPTIMIZED = 0x1
    NON_OPTIMIZED = 0x2
    INACCESSIBLE = 0x3
    PERSISTENT_LOSS = 0x4
    CHANGE = 0xF


@dataclass(frozen=True)
class Command:
    opcode: int
    nsid: int = 0  # For a fabrics command, its type.
    dwords: tuple[int, ...] = ()  # Command dwords 10 onwards.
    data: bytes = field(default=b"", repr=False)
    read_length: int = 0
    fuse: int = 0

    def encode(self, identifier: int, in_capsule: bool) -> bytes:
        data_pointer = struct.pack("<QI3xB", 0, len(self.data) or self.read_length, 0x01 if in_capsule else 0x5A)
        head = struct.pack("<BBHI16x", self.opcode, 0x40 | self.fuse, identifier, self.nsid)
        return head + data_pointer + struct.pack("<6I", *self.dwords, *[0] * (6 - len(self.dwords)))


@dataclass(frozen=True)
class Completion:
    status: int
    do_not_retry: bool
    result: int  # Dwords 0 and 1.
    data: bytes = field(repr=False)

    @classmethod
    def decode(cls, status_field: int, result: int, data: bytes) -> "Completion":
        return cls(status_field >> 1 & 0x7FF, bool(status_field >> 15), result, bytes(data))

    @property
    def path_error(self) -> bool:
        return self.status >> 8 == 3

    def check(self) -> "Completion":
        if self.status:
            raise NvmeError(self)
        return self


class NvmeError(Exception):
    def __init__(self, completion: Completion):
        self.completion, self.status = completion, completion.status
        name = Status(self.status).name if self.status in set(Status) else "status"
        super().__init__(f"{name} ({self.status:#x})")


def number(data: bytes, offset: int, length: int) -> int:
    return int.from_bytes(data[offset : offset + length], "little")


def text(data: bytes, offset: int, length: int) -> str:
    return data[offset : offset + length].partition(b"\0")[0].decode().rstrip()


class Structure:
    """Identify data whose fields read by their names in the specification; `raw` has the rest."""

    numbers: dict[str, tuple[int, int]]

    def __init__(self, raw: bytes):
        self.raw = raw
        for name, place in self.numbers.items():
            setattr(self, name, number(raw, *place))


class ControllerData(Structure):
    # fmt: off
    numbers = {  # noqa: RUF012
        "cmic": (76, 1), "mdts": (77, 1), "cntlid": (78, 2), "oaes": (92, 4), "anagrpmax": (344, 4),
        "oacs": (256, 2), "aerl": (259, 1), "sgls": (536, 4),
        "nanagrpid": (348, 4), "nn": (516, 4), "oncs": (520, 2), "fuses": (522, 2), "vwc": (525, 1),
        "awun": (526, 2), "awupf": (528, 2), "acwu": (532, 2), "mnan": (540, 4), "ioccsz": (1792, 4),
    }
    # fmt: on

    def __init__(self, raw: bytes):
        super().__init__(raw)
        self.serial, self.model, self.subnqn = text(raw, 4, 20), text(raw, 24, 40), text(raw, 768, 256)


class NamespaceData(Structure):
    # fmt: off
    numbers = {  # noqa: RUF012
        "nsze": (0, 8), "ncap": (8, 8), "nuse": (16, 8),
        "nsfeat": (24, 1), "flbas": (26, 1), "nmic": (30, 1), "rescap": (31, 1),
        "dlfeat": (33, 1), "nawun": (34, 2), "nawupf": (36, 2), "nacwu": (38, 2), "noiob": (46, 2), "npwg": (64, 2),
        "npwa": (66, 2), "npdg": (68, 2), "npda": (70, 2), "nows": (72, 2), "anagrpid": (92, 4), "nsattr": (99, 1),
    }
    # fmt: on

    def __init__(self, raw: bytes):
        super().__init__(raw)
        self.block_size = 1 << raw[130 + 4 * (self.flbas & 0xF)]
        self.size = self.nsze * self.block_size
        self.nguid = raw[104:120]


@dataclass(frozen=True)
class DiscoveryEntry:
    subnqn: str
    traddr: str
    trsvcid: str
    trtype: int
    adrfam: int
    subtype: int
    treq: int
    portid: int
    sectype: int

    @classmethod
    def decode(cls, raw: bytes) -> "DiscoveryEntry":
        names = text(raw, 256, 256), text(raw, 512, 256), text(raw, 32, 32)
        return cls(*names, *struct.unpack_from("<4BH", raw), raw[768])


@dataclass(frozen=True)
class Reservations:
    generation: int
    type: int
    persists: bool
    keys: dict[uuid.UUID, int]  # By host id.
    holders: set[uuid.UUID]

    @classmethod
    def decode(cls, raw: bytes) -> "Reservations":
        generation, kind, count, persists = struct.unpack_from("<IBH2xB", raw)
        entries = [struct.unpack_from("<2xB5xQ16s", raw, 64 + 64 * index) for index in range(count)]
        keys = {uuid.UUID(bytes=host): key for _, key, host in entries}
        return cls(
            generation, kind, bool(persists), keys, {uuid.UUID(bytes=host) for held, _, host in entries if held & 1}
        )
