"""The control plane's one Ceph connection, and OMAP objects on it. Calls block: run them on `Threads`."""

import asyncio
import contextlib
import errno
import functools
import json
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import rados
import rbd

from control.model.config import Config
from control.model.errors import GatewayError
from control.store import login

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# In the metadata of our entries in Ceph's service map, and never in upstream's.
OUR_SERVICE_KEY = "ownership"

# A full pool must stop neither a failover nor the deletion that frees space.
_OPERATION_FULL_FORCE = 128
_PAGE_KEYS = 1024
_NOTIFY_TIMEOUT_MS = 1000
_SLOW_LOGIN_SEC = 15


class Threads:
    """Threads for one kind of blocking call, so that a hang in one kind never holds up another."""

    def __init__(self, name: str, most: int) -> None:
        self._executor = ThreadPoolExecutor(most, name)

    async def __call__(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        call = functools.partial(function, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._executor, call)


@contextlib.contextmanager
def ceph_errors(action: str) -> Iterator[None]:
    """Ceph's own codes would pass for ones that clients take as success, so all become EIO."""
    try:
        yield
    except (rados.Error, rbd.Error) as error:
        raise GatewayError(errno.EIO, f"Ceph failed to {action}: {error}") from error


def connect(config: Config, more_options: Mapping[str, str] | None = None) -> Any:
    options = {"ms_async_op_threads": "1", "rbd_cache": "false", "admin_socket": "", **(more_options or {})}
    # With a second thread, closing an image just after opening it can free it under the first one.
    options["librados_thread_count"] = "1"
    # Ceph itself says nothing until client_mount_timeout, which is five minutes by default.
    notice = threading.Timer(_SLOW_LOGIN_SEC, log.warning, ("Still waiting for Ceph: %s", login.NO_ANSWER))
    notice.start()
    try:
        connection = rados.Rados(conffile=config.ceph.config_file, rados_id=config.ceph.id, conf=options)
        connection.connect()
    except rados.Error as error:
        failure = f"Ceph failed to connect as client.{config.ceph.id} with {config.ceph.config_file}: {error}"
        raise GatewayError(errno.EIO, failure + login.explain_failure(config, error.errno)) from error
    finally:
        notice.cancel()
    return connection


def service_name(gateway_name: str) -> str:
    """Its name in the service map. cephadm reports any other as stray."""
    return gateway_name.removeprefix("client.nvmeof.")


class Cluster:
    def __init__(self, config: Config, admin_socket: Path | None = None) -> None:
        self.config = config
        self.admin_socket = admin_socket
        self.pool = config.ceph.pool
        self.group = config.gateway.group
        self.rados = connect(config, {"admin_socket": str(admin_socket or ""), "admin_socket_mode": "0600"})
        with ceph_errors(f"open pool {self.pool!r}"):
            self._await_pool()
            self.ioctx = self.rados.open_ioctx(self.pool)
        # A watch counts as a write, and would wait for room.
        self.ioctx.set_osdmap_full_try()
        self.fsid: str = self.rados.get_fsid()

    def _await_pool(self) -> None:
        """Rook starts a gateway while it is still making the pool."""
        if not self.rados.pool_exists(self.pool):
            log.warning("Waiting for pool %r ([ceph] pool), which does not exist", self.pool)
            while not self.rados.pool_exists(self.pool):
                time.sleep(1)

    def group_object(self, suffix: str) -> "OmapObject":
        return OmapObject(self.ioctx, ".".join(filter(None, ("nvmeof", self.group, suffix))))

    def ask_monitor(self, prefix: str, **arguments: str | int) -> Any:
        """The command's JSON answer, or None if the monitor refuses it."""
        with ceph_errors(f"answer {prefix!r}"):
            status, output, _ = self.rados.mon_command(
                json.dumps({"prefix": prefix, "format": "json", **arguments}), b""
            )
        return json.loads(output) if status == 0 and output else None

    def blocklist(self, address: str, seconds: int) -> None:
        with ceph_errors(f"blocklist {address}"):
            self.rados.blocklist_add(address, seconds)

    def register_service(self, name: str) -> None:
        daemon = service_name(name)
        metadata = {"id": daemon, "pool_name": self.pool, "daemon_type": "gateway", "group": self.group}
        metadata[OUR_SERVICE_KEY] = "roster"
        with ceph_errors("register the gateway in the service map"):
            self.rados.service_daemon_register("nvmeof", daemon, metadata)


class OmapObject:
    def __init__(self, ioctx: Any, name: str) -> None:
        self.ioctx = ioctx
        self.name = name

    def get(self, *keys: str) -> dict[str, bytes]:
        return self._read(lambda op: self.ioctx.get_omap_vals_by_keys(op, keys))

    def page(self, prefix: str, after: str = "") -> dict[str, bytes]:
        return self._read(lambda op: self.ioctx.get_omap_vals(op, after, prefix, _PAGE_KEYS))

    def all(self, prefix: str = "") -> dict[str, bytes]:
        """Not atomic: an OSD returns a limited number of keys at a time."""
        values: dict[str, bytes] = {}
        while page := self.page(prefix, next(reversed(values), "")):
            values.update(page)
        return values

    def _read(self, request: Callable[[Any], tuple[Any, int]]) -> dict[str, bytes]:
        with ceph_errors(f"read {self.name}"), rados.ReadOpCtx() as op:
            entries, _ = request(op)
            try:
                self.ioctx.operate_read_op(op, self.name)
            except rados.ObjectNotFound:
                return {}
            return {key: value or b"" for key, value in entries}

    def create(self) -> None:
        with ceph_errors(f"create {self.name}"), rados.WriteOpCtx() as op:
            op.new(rados.LIBRADOS_CREATE_IDEMPOTENT)
            self.ioctx.operate_write_op(op, self.name, flags=_OPERATION_FULL_FORCE)

    def write(
        self,
        expect: Mapping[str, bytes],
        put: Mapping[str, bytes],
        drop: Collection[str] = (),
        call: tuple[str, str, bytes] | None = None,
    ) -> bool:
        """One atomic compare-and-write; an absent key equals b"". False if a comparison or the class call refuses."""
        with ceph_errors(f"write {self.name}"), rados.WriteOpCtx() as op:
            for key, value in expect.items():
                op.omap_cmp(key, value, rados.LIBRADOS_CMPXATTR_OP_EQ)
            if call:
                op.execute(*call)
            # Setting comes first, since it creates the object and removing does not.
            if put:
                self.ioctx.set_omap(op, tuple(put), tuple(put.values()))
            if drop:
                self.ioctx.remove_omap_keys(op, tuple(drop))
            try:
                self.ioctx.operate_write_op(op, self.name, flags=_OPERATION_FULL_FORCE)
            except rados.OSError as error:
                if error.errno in (errno.ECANCELED, errno.EBUSY):
                    return False
                raise
        return True

    def notify(self, message: str = "", done: Callable[[int | None], object] = lambda _: None) -> None:
        """Does not wait. `done` gets, on Ceph's thread, how many watchers answered, or None if one stayed silent."""

        def completed(_completion: Any, _status: int, answers: list[Any] | None, _silent: Any) -> None:
            done(None if answers is None else len(answers))

        with ceph_errors(f"notify {self.name}"):
            self.ioctx.aio_notify(self.name, completed, message, _NOTIFY_TIMEOUT_MS)
