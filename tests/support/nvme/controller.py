"""A host's association with one controller: an admin queue and, for I/O controllers, I/O queues."""

import contextlib
import queue
import struct
import threading
import time
import uuid
from concurrent.futures import Future

from .queue_pair import QueuePair
from .wire import (
    Admin,
    Ana,
    Command,
    Completion,
    ControllerData,
    DiscoveryEntry,
    Io,
    NamespaceData,
    Reservations,
    number,
)

HOST_NQN = "nqn.2014-08.org.nvmexpress:uuid:6c616200-0000-4000-8000-000000000001"
DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
PROPERTY_SET, CONNECT, PROPERTY_GET = 0, 1, 4
CAPABILITIES, CONFIGURATION, CONTROLLER_STATUS = 0x00, 0x14, 0x1C
NUMBER_OF_QUEUES, EVENT_CONFIGURATION = 0x07, 0x0B
CHANGED_NAMESPACES_LOG, ANA_LOG, DISCOVERY_LOG = 0x04, 0x0C, 0x70
ENABLE = Command(Admin.FABRICS, PROPERTY_SET, (0, CONFIGURATION, 0x460001))


def _split(value: int) -> tuple[int, int]:
    return value & 0xFFFFFFFF, value >> 32


def connect_command(nqn, host_nqn=HOST_NQN, *, host_id=None, cntlid=0xFFFF, queue_id=0, entries=32, keep_alive_ms=0):
    host_id = host_id or uuid.uuid5(uuid.NAMESPACE_OID, host_nqn)
    data = struct.pack("<16sH238x256s256s256x", host_id.bytes, cntlid, nqn.encode(), host_nqn.encode())
    return Command(Admin.FABRICS, CONNECT, (queue_id << 16, entries - 1, keep_alive_ms), data)


class Controller:
    """Methods wait, and raise NvmeError for a bad status; `submit` returns futures, for commands in flight."""

    def __init__(
        self,
        address: str,
        nqn: str,
        port: int = 4420,
        *,
        host_nqn: str = HOST_NQN,
        host_id: uuid.UUID | None = None,
        digests: bool = False,
        io_queues: int = 1,
        keep_alive_s: float = 120,
        send_keep_alives: bool = True,
        timeout_s: float = 60,
    ):
        self.address, self.port, self.nqn, self.host_nqn = address, port, nqn, host_nqn
        self.host_id = host_id or uuid.uuid5(uuid.NAMESPACE_OID, host_nqn)
        self.timeout_s = timeout_s
        self.events = queue.SimpleQueue()  # The log page that each asynchronous event names.
        self.queues: list[QueuePair] = []
        self.cntlid = 0xFFFF
        self._block_sizes: dict[int, int] = {}
        try:
            self._add_queue(digests, 32, keep_alive_s)
            self._enable()
            self.data = self.identify_controller()
            if nqn != DISCOVERY_NQN and io_queues:
                self.admin(Command(Admin.SET_FEATURES, 0, (NUMBER_OF_QUEUES, (io_queues - 1) * 0x10001)))
                self.queue_depth = min(self._property(CAPABILITIES, wide=True) & 0xFFFF, 1023)
                for _ in range(io_queues):
                    self._add_queue(digests, self.queue_depth + 1, 0).in_capsule_limit = self.data.ioccsz * 16 - 64
            self.admin(Command(Admin.SET_FEATURES, 0, (EVENT_CONFIGURATION, self.data.oaes)))
        except BaseException:
            self.close()
            raise
        self._request_event()
        if keep_alive_s and send_keep_alives:
            threading.Thread(target=self._keep_alive, args=(keep_alive_s / 4,), daemon=True).start()

    def _add_queue(self, digests: bool, entries: int, keep_alive_s: float) -> QueuePair:
        index = len(self.queues)
        self.queues.append(pair := QueuePair(self.address, self.port, digests, self.timeout_s))
        shape = {"queue_id": index, "entries": entries, "keep_alive_ms": int(keep_alive_s * 1000)}
        connect = connect_command(self.nqn, self.host_nqn, host_id=self.host_id, cntlid=self.cntlid, **shape)
        self.cntlid = self.execute(connect, index).check().result & 0xFFFF
        return pair

    def _property(self, offset: int, wide: bool = False) -> int:
        return self.admin(Command(Admin.FABRICS, PROPERTY_GET, (int(wide), offset))).result

    def _enable(self) -> None:
        self.admin(ENABLE)
        deadline = time.monotonic() + self.timeout_s
        while not self._property(CONTROLLER_STATUS) & 1:
            if time.monotonic() > deadline:
                raise TimeoutError("the controller did not become ready")

    def _keep_alive(self, period_s: float) -> None:
        while not self.queues[0].closed.wait(period_s):
            self.submit(Command(Admin.KEEP_ALIVE), queue_id=0)

    def _request_event(self) -> None:
        def deliver(future: Future) -> None:
            if not future.exception() and not future.result().status:
                self.events.put(future.result().result >> 16 & 0xFF)
                self._request_event()

        self.submit(Command(Admin.ASYNC_EVENT), queue_id=0).add_done_callback(deliver)

    @property
    def connected(self) -> bool:
        return not any(pair.closed.is_set() for pair in self.queues)

    def close(self) -> None:
        for pair in reversed(self.queues):
            pair.close()

    def __enter__(self) -> "Controller":
        return self

    def __exit__(self, *_) -> None:
        self.close()

    def submit(self, command: Command, queue_id: int = 1) -> Future:
        """The caller keeps no more than `queue_depth` commands in flight on a queue."""
        return self.queues[queue_id].submit(command)[0]

    def execute(self, command: Command, queue_id: int = 1) -> Completion:
        """Returns the completion, whatever its status."""
        return self.submit(command, queue_id).result(self.timeout_s)

    def admin(self, command: Command) -> Completion:
        return self.execute(command, 0).check()

    def identify(self, structure: int, nsid: int = 0) -> bytes:
        return self.admin(Command(Admin.IDENTIFY, nsid, (structure,), read_length=4096)).data

    def identify_controller(self) -> ControllerData:
        return ControllerData(self.identify(1))

    def identify_namespace(self, nsid: int) -> NamespaceData:
        return NamespaceData(self.identify(0, nsid))

    def namespaces(self) -> list[int]:
        found = []
        while page := [nsid for (nsid,) in struct.iter_unpack("<I", self.identify(2, max(found, default=0))) if nsid]:
            found += page
            if len(page) < 1024:
                break
        return found

    def namespace_uuid(self, nsid: int) -> uuid.UUID:
        descriptors = self.identify(3, nsid)
        while descriptors[0] != 3:
            descriptors = descriptors[4 + descriptors[1] :]
        return uuid.UUID(bytes=descriptors[4:20])

    def log_page(self, page: int, length: int, *, nsid: int = 0, offset: int = 0, specific: int = 0) -> bytes:
        count = length // 4 - 1
        dwords = (page | specific << 8 | (count & 0xFFFF) << 16, count >> 16, *_split(offset))
        return self.admin(Command(Admin.GET_LOG_PAGE, nsid, dwords, read_length=length)).data

    def ana_groups(self) -> dict[int, tuple[Ana, list[int]]]:
        """Each ANA group's state and namespaces."""
        raw = self.log_page(ANA_LOG, 16 + 32 * self.data.nanagrpid + 4 * self.data.nn)
        groups, offset = {}, 16
        for _ in range(number(raw, 8, 2)):
            group, count, state = struct.unpack_from("<II8xB", raw, offset)
            groups[group] = Ana(state & 0xF), list(struct.unpack_from(f"<{count}I", raw, offset + 32))
            offset += 32 + 4 * count
        return groups

    def ana_states(self) -> dict[int, Ana]:
        """Each namespace's ANA state."""
        return {nsid: state for state, nsids in self.ana_groups().values() for nsid in nsids}

    def changed_namespaces(self) -> list[int]:
        return [nsid for (nsid,) in struct.iter_unpack("<I", self.log_page(CHANGED_NAMESPACES_LOG, 4096)) if nsid]

    def discovery_log(self) -> tuple[int, list[DiscoveryEntry]]:
        """The generation counter and the entries."""
        while True:
            header = self.log_page(DISCOVERY_LOG, 1024)
            pages = [
                self.log_page(DISCOVERY_LOG, 1024, offset=1024 * (1 + each)) for each in range(number(header, 8, 8))
            ]
            if self.log_page(DISCOVERY_LOG, 1024)[:16] == header[:16]:
                return number(header, 0, 8), [DiscoveryEntry.decode(page) for page in pages]

    def wait_for_event(self, log_page: int, timeout_s: float = 30) -> None:
        """Waits for an event that names this log page. Reading the page arms the next one."""
        deadline = time.monotonic() + timeout_s
        with contextlib.suppress(queue.Empty):
            while self.events.get(timeout=max(0, deadline - time.monotonic())) != log_page:
                continue
            return
        raise TimeoutError(f"no event for log page {log_page:#x}")

    def block_size(self, nsid: int) -> int:
        if nsid not in self._block_sizes:
            size = self.identify_namespace(nsid).block_size
            if size < 512:
                raise LookupError(f"namespace {nsid} is not active")
            self._block_sizes[nsid] = size
        return self._block_sizes[nsid]

    def read_command(self, nsid: int, lba: int, blocks: int) -> Command:
        return Command(Io.READ, nsid, (*_split(lba), blocks - 1), read_length=blocks * self.block_size(nsid))

    def write_command(self, nsid: int, lba: int, data: bytes, opcode: int = Io.WRITE, fuse: int = 0) -> Command:
        blocks, rest = divmod(len(data), self.block_size(nsid))
        assert not rest, "data must be whole blocks"
        return Command(opcode, nsid, (*_split(lba), blocks - 1), bytes(data), fuse=fuse)

    def read(self, nsid: int, lba: int, blocks: int) -> bytes:
        return self.execute(self.read_command(nsid, lba, blocks)).check().data

    def write(self, nsid: int, lba: int, data: bytes) -> None:
        self.execute(self.write_command(nsid, lba, data)).check()

    def compare(self, nsid: int, lba: int, data: bytes) -> None:
        self.execute(self.write_command(nsid, lba, data, Io.COMPARE)).check()

    def flush(self, nsid: int) -> None:
        self.execute(Command(Io.FLUSH, nsid)).check()

    def write_zeroes_command(self, nsid: int, lba: int, blocks: int, deallocate: bool = False) -> Command:
        return Command(Io.WRITE_ZEROES, nsid, (*_split(lba), blocks - 1 | deallocate << 25))

    def write_zeroes(self, nsid: int, lba: int, blocks: int, deallocate: bool = False) -> None:
        self.execute(self.write_zeroes_command(nsid, lba, blocks, deallocate)).check()

    def deallocate_command(self, nsid: int, *ranges: tuple[int, int]) -> Command:
        """Each range is (first block, number of blocks)."""
        data = b"".join(struct.pack("<4xIQ", blocks, lba) for lba, blocks in ranges)
        return Command(Io.DATASET_MANAGEMENT, nsid, (len(ranges) - 1, 4), data)

    def deallocate(self, nsid: int, *ranges: tuple[int, int]) -> None:
        self.execute(self.deallocate_command(nsid, *ranges)).check()

    def copy_command(self, nsid: int, lba: int, *ranges: tuple[int, int, int], form: int = 2) -> Command:
        """Each range is an NSID, an LBA and a number of blocks."""
        data = b"".join(struct.pack("<I4xQH14x", source, first, blocks - 1) for source, first, blocks in ranges)
        return Command(Io.COPY, nsid, (*_split(lba), form << 8 | len(ranges) - 1), data)

    def copy(self, nsid: int, lba: int, *ranges: tuple[int, int, int]) -> None:
        self.execute(self.copy_command(nsid, lba, *ranges)).check()

    def compare_and_write(self, nsid: int, lba: int, expected: bytes, data: bytes) -> tuple[int, int]:
        """Returns the statuses of the compare and of the write."""
        pair = self.write_command(nsid, lba, expected, Io.COMPARE, 1), self.write_command(nsid, lba, data, Io.WRITE, 2)
        compare, write = (future.result(self.timeout_s).status for future in self.queues[1].submit(*pair))
        return compare, write

    def register(self, nsid: int, key: int, *, current: int = 0, action: int = 0, persist: bool | None = None) -> None:
        """Actions: 0 register, 1 unregister, 2 replace."""
        dword = action | (0 if persist is None else 2 + persist) << 30
        self.execute(Command(Io.RESERVATION_REGISTER, nsid, (dword,), struct.pack("<QQ", current, key))).check()

    def acquire(self, nsid: int, key: int, kind: int, *, action: int = 0, preempted: int = 0) -> None:
        """Actions: 0 acquire, 1 preempt, 2 preempt and abort. Kind 1 is write exclusive, 2 exclusive access."""
        data = struct.pack("<QQ", key, preempted)
        self.execute(Command(Io.RESERVATION_ACQUIRE, nsid, (action | kind << 8,), data)).check()

    def release(self, nsid: int, key: int, kind: int = 0, *, clear: bool = False) -> None:
        self.execute(Command(Io.RESERVATION_RELEASE, nsid, (clear | kind << 8,), struct.pack("<Q", key))).check()

    def reservations(self, nsid: int) -> Reservations:
        report = Command(Io.RESERVATION_REPORT, nsid, (1023, 1), read_length=4096)
        return Reservations.decode(self.execute(report).check().data)


def discover(address: str, port: int = 8009, **options) -> list[DiscoveryEntry]:
    with Controller(address, DISCOVERY_NQN, port, **options) as controller:
        return controller.discovery_log()[1]
