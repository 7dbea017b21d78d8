"""One run of the SPDK target."""

import asyncio
import contextlib
import errno
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from control.model.config import Config
from control.model.errors import GatewayError, require
from control.store.derivation import lock_path
from control.target import network
from control.target.output import OUTPUT
from control.target.rpc import PATCHED_REQUEST_BYTES, Rpc
from control.target.tuning import Tuning, tune

# Each image is opened on a thread of its own, whose heap would otherwise keep 2 MiB pages that it hardly uses.
_ENVIRONMENT = {"MIMALLOC_ALLOW_THP": "0"}


@dataclass(frozen=True)
class Target:
    process: asyncio.subprocess.Process
    rpc: Rpc
    tuning: Tuning
    version: str


@contextlib.asynccontextmanager
async def run_target(config: Config, io_stats: bool) -> AsyncIterator[Target]:
    """The process has ended by the time that the block is left. It keeps no state, so it is simply killed."""
    async with OUTPUT.pipe() as stderr, _run(config, io_stats, stderr) as target:
        yield target


@contextlib.asynccontextmanager
async def _run(config: Config, io_stats: bool, stderr: int) -> AsyncIterator[Target]:
    tuning = tune(config.spdk)
    socket = Path(config.spdk.rpc_socket_dir, config.spdk.rpc_socket_name)
    try:
        socket.parent.mkdir(parents=True, exist_ok=True)
        # The socket takes keys and opens images, so it is for our user only. Its own session keeps a terminal's
        # Ctrl-C from ending the target before it has drained.
        process = await asyncio.create_subprocess_exec(
            *(config.spdk.tgt_path, "--wait-for-rpc", "-r", str(socket), *tuning.arguments),
            env=_ENVIRONMENT | os.environ | {"NVMEOF_DERIVATION_LOCK": str(lock_path(config))},
            stderr=stderr,
            umask=0o077,
            start_new_session=True,
        )
    except OSError as error:
        raise GatewayError(errno.EIO, f"Cannot start the target: {error}") from error
    try:
        rpc = await _connect(process, socket, config.spdk.timeout)
        await _initialize(rpc, config, tuning, io_stats)
        yield Target(process, rpc, tuning, (await rpc.call("spdk_get_version"))["version"])
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _connect(process: asyncio.subprocess.Process, socket: Path, timeout_sec: float) -> Rpc:
    deadline = asyncio.get_running_loop().time() + timeout_sec
    while True:
        await asyncio.sleep(0.01)
        require(process.returncode is None, f"The target ended at once with status {process.returncode}", errno.EIO)
        require(asyncio.get_running_loop().time() < deadline, f"The target did not open {socket}", errno.ETIMEDOUT)
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return await Rpc.connect(socket, PATCHED_REQUEST_BYTES)


async def _initialize(rpc: Rpc, config: Config, tuning: Tuning, io_stats: bool) -> None:
    # Room for discovery, and for subsystems that are still being removed or that a peer's higher limit let in.
    await rpc.call("nvmf_set_max_subsystems", max_subsystems=max(1024, 2 * config.gateway.max_subsystems))
    for method, params in tuning.early_calls + tuning.budget_calls:
        await rpc.call(method, **params)
    await rpc.call("framework_start_init")
    await rpc.call("nvmf_create_transport", **tuning.transport)
    await rpc.call("gateway_set_pacing", max_delay_us=config.spdk.max_batch_delay_us)
    if config.spdk.cnc_enable:
        await rpc.call("gateway_enable_copy")
    if config.spdk.has_rdma and network.has_rdma_device():
        # Now, before peers watch the heartbeat: pinning the memory holds a reactor for seconds.
        # SPDK's default would have the reactors' caches ask for more buffers than the pools have.
        defaults = {"trtype": "RDMA", "num_shared_buffers": 511}
        sizes = {name: tuning.transport[name] for name in ("max_io_size", "io_unit_size", "max_io_qpairs_per_ctrlr")}
        await rpc.call("nvmf_create_transport", **defaults | sizes | config.spdk.transport_rdma_options)
    await rpc.call("nvmf_enable_ctrl_io_stats", trtype="TCP", enable=io_stats)
    if config.spdk.log_level:
        await rpc.call("log_set_level", level=config.spdk.log_level)
        await rpc.call("log_set_print_level", level=config.spdk.log_level)
