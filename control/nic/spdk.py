"""The SPDK applications that the agent drives: ours, and a BlueField's SNAP service. Both outlive the agent."""

import asyncio
import contextlib
import errno
import logging
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from control.model.config import Config
from control.model.errors import GatewayError
from control.target.rpc import Rpc, TargetError
from control.target.tuning import tune

log = logging.getLogger(__name__)

# Whoever is in the agent's group, such as QEMU, may use the disks' sockets.
UMASK = 0o007

_RESTART_SEC = 1
_CONNECT_PERIOD_SEC = 0.05
# A gateway that leaves an admin command unanswered for 2 s is dropped. A stall in Ceph delays I/O alone.
_INITIATOR = {
    "action_on_timeout": "reset",
    "timeout_us": 30_000_000,
    "timeout_admin_us": 2_000_000,
    "keep_alive_timeout_ms": 10_000,
    "io_queue_requests": 2048,
}


def disk_folder(config: Config) -> Path:
    return Path(config.nic.run_dir, "disks").absolute()


def _rpc_socket(config: Config) -> Path:
    return Path(config.nic.run_dir, "private", "spdk.sock")


def prepare_command(config: Config) -> list[str]:
    """Makes the folders that our application needs, and returns its command line."""
    disk_folder(config).mkdir(parents=True, exist_ok=True)
    # Its RPC socket hands out keys.
    _rpc_socket(config).parent.mkdir(mode=0o700, exist_ok=True)
    tuned = [argument for argument in tune(config.spdk).arguments if argument != "--interrupt-mode"]
    own = ["-r", str(_rpc_socket(config)), "-S", str(disk_folder(config)), "-P", str(config.nic.poll_us)]
    return [config.nic.tgt_path, "--wait-for-rpc", *own, *tuned]


class Application:
    """Whatever listens on an RPC socket, through its restarts."""

    _REMOVE_KEY = "keyring_file_remove_key"

    def __init__(self, title: str, socket: Path) -> None:
        self.title = title
        self.socket = socket
        self.problem = f"{title} has not answered on {socket}"
        self._rpc: Rpc | None = None
        # Until this is set, it may be serving hosts although `running` is false.
        self.contacted = asyncio.Event()

    @property
    def running(self) -> bool:
        return self._rpc is not None

    async def call(self, method: str, /, **params: Any) -> Any:
        if self._rpc is None:
            raise GatewayError(errno.EAGAIN, self.problem)
        return await self._rpc.call(method, **params)

    async def remove(self, method: str, /, **params: Any) -> None:
        """A call that deletes something, which may be gone already."""
        try:
            await self.call(method, **params)
        except TargetError as error:
            if error.target_code not in (errno.ENODEV, errno.ENOENT, errno.ENOKEY):
                raise

    async def bdev(self, name: str) -> dict[str, Any] | None:
        """By name or by UUID."""
        with contextlib.suppress(TargetError):
            return dict((await self.call("bdev_get_bdevs", name=name))[0])
        return None

    async def load_key(self, prefix: str, key: str, file: Path) -> str:
        """Returns its name in SPDK's keyring. A changed file gets a new name, since connections hold the old key."""
        name = f"{prefix}.{file.stat().st_mtime_ns}"
        try:
            await self._add_key(name, key, file)
        except TargetError as error:
            if error.target_code != errno.EEXIST:
                raise
        return name

    async def remove_keys(self, prefix: str) -> None:
        for key in await self.call("keyring_get_keys"):
            if key["name"].startswith(f"{prefix}.") and not key["removed"]:
                await self.remove(self._REMOVE_KEY, name=key["name"])

    async def _add_key(self, name: str, key: str, file: Path) -> None:
        await self.call("keyring_file_add_key", name=name, path=str(file))

    async def follow(self, on_start: Callable[[], None]) -> None:
        while True:
            try:
                rpc = await self._connect()
                await self._initialize(rpc)
            except (OSError, GatewayError) as error:
                if self.problem != (problem := f"{self.title} is not running ({self.socket}: {error})"):
                    log.warning("%s", problem)
                self.problem = problem
                self.contacted.set()
            else:
                self._rpc = rpc
                self.contacted.set()
                on_start()
                await rpc.closed.wait()
                self._rpc, self.problem = None, f"{self.title} has ended"
                log.warning("%s", self.problem)
            await asyncio.sleep(_RESTART_SEC)

    async def _connect(self) -> Rpc:
        return await Rpc.connect(self.socket)

    async def _initialize(self, rpc: Rpc) -> None:
        await rpc.call("framework_wait_init")
        # Refused once a controller exists, ours or another's. Without our disks above it, the initiator must retry.
        with contextlib.suppress(TargetError):
            await rpc.call("bdev_nvme_set_options", **_INITIATOR, bdev_retry_count=-1)


class OwnApplication(Application):
    _REMOVE_KEY = "keyring_memory_remove_key"

    def __init__(self, config: Config) -> None:
        super().__init__("SPDK", _rpc_socket(config))
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None

    async def _add_key(self, name: str, key: str, file: Path) -> None:
        await self.call("keyring_memory_add_key", name=name, key=key)

    async def _connect(self) -> Rpc:
        try:
            return await super()._connect()
        except (FileNotFoundError, ConnectionRefusedError):
            if not self._config.nic.start_spdk:
                raise
        if self._process is None or self._process.poll() is not None:
            command = prepare_command(self._config)
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, umask=UMASK, start_new_session=True)
        while self._process.poll() is None:
            await asyncio.sleep(_CONNECT_PERIOD_SEC)
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return await super()._connect()
        raise GatewayError(errno.EIO, f"it ended at once with status {self._process.returncode}")

    async def _initialize(self, rpc: Rpc) -> None:
        if "framework_start_init" in await rpc.call("rpc_get_methods", current=True):
            for method, params in tune(self._config.spdk).early_calls:
                await rpc.call(method, **params)
            # Our disks retry within 20 ms, where the initiator would wait for a second and give up after ten.
            await rpc.call("bdev_nvme_set_options", **_INITIATOR, bdev_retry_count=0, enable_flush=True)
            await rpc.call("framework_start_init")
        await rpc.call("framework_wait_init")
