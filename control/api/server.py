"""The gRPC server, and the one place where an exception becomes an errno."""

import asyncio
import errno
import logging
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message_factory import GetMessageClass

from control.api import (
    calls,
    connections,
    doctor,
    gateway,
    history,
    hosts,
    listeners,
    maintenance,
    namespaces,
    operations,
    procedures,
    recovery,
    statistics,
    status,
    subsystems,
    support,
    volumes,
)
from control.api.callers import Callers
from control.api.proto import gateway_pb2, operations_pb2
from control.api.registry import Handler, Registry
from control.ha.node import Node
from control.model import names
from control.model.config import Config
from control.model.errors import GatewayError

log = logging.getLogger(__name__)

# Importing these is what registers their handlers.
_HANDLER_MODULES = (
    connections,
    doctor,
    gateway,
    history,
    hosts,
    listeners,
    maintenance,
    namespaces,
    operations,
    procedures,
    recovery,
    statistics,
    status,
    subsystems,
    support,
    volumes,
)
# Requests may hold keys, so only these fields are logged.
_LOGGED_FIELDS = {"subsystem_nqn", "nqn", "nsid", "host_nqn", "rbd_pool_name", "rbd_image_name", "traddr", "trsvcid"}
_LOGGED_FIELDS |= {"volume", "front_end"}


class ApiServer:
    def __init__(self, config: Config, callers: Callers) -> None:
        settings = config.gateway
        self._callers = callers
        self._has_mtls = settings.enable_auth
        size = settings.max_message_length_in_mb << 20
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", size)])
        self._changes: set[asyncio.Task[Any]] = set()
        # Gets each change's method, request, caller and error.
        self._record: Callable[[str, Any, str, str], None] = lambda *_: None
        address = names.endpoint(str(names.parse_address(settings.addr)), settings.port)
        try:
            if settings.enable_auth:
                self._server.add_secure_port(address, _credentials(config))
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:
            cause = "it is in use, or is not this machine's" + (", or [mtls] is wrong" if settings.enable_auth else "")
            raise GatewayError(errno.EADDRINUSE, f"Cannot serve on {address}: {cause}") from None

    async def start(self, node: Node) -> None:
        self._record = partial(history.record_call, node)
        await self.serve((gateway_pb2, operations_pb2), calls.rpc, node)

    async def serve(self, modules: Iterable[ModuleType], registry: Registry, node: object) -> None:
        """Each method of the modules' services goes to the handler of its name, with `node` and the request."""
        for module in modules:
            for service in module.DESCRIPTOR.services_by_name.values():
                # On the wire a unary call is a stream of one request. Served as that, it can be refused unread.
                methods: dict[str, Any] = {
                    method.name: grpc.stream_unary_rpc_method_handler(
                        self._behaviour(registry, node, method.name, GetMessageClass(method.output_type)),
                        GetMessageClass(method.input_type).FromString,
                        lambda reply: reply.SerializeToString(),
                    )
                    for method in service.methods
                }
                self._server.add_generic_rpc_handlers(
                    [grpc.method_handlers_generic_handler(service.full_name, methods)]
                )
        await self._server.start()

    def _behaviour(self, registry: Registry, node: object, method: str, reply_type: Any) -> Handler:
        handler, read_only = registry.methods[method]

        async def answer(request: Any) -> Any:
            try:
                return await handler(node, request)
            except GatewayError as error:
                return error
            except Exception as error:
                log.exception("Internal error in %s", method)
                return GatewayError.internal(error)

        async def change(request: Any, caller: str) -> Any:
            outcome = await answer(request)
            error = str(outcome) if isinstance(outcome, GatewayError) else ""
            fields = {field.name: value for field, value in request.ListFields() if field.name in _LOGGED_FIELDS}
            log.info("%s", names.without_keys(f"{method} {fields} from {caller}: {repr(error) if error else 'done'}"))
            self._record(method, request, caller, error)
            return outcome

        async def fail(context: Any, error: GatewayError, code: grpc.StatusCode) -> Any:
            # get_subsystems has no status field, and for set_ana_state a status of 1 means success.
            if method in ("get_subsystems", "set_ana_state"):
                await context.abort(code, str(error))
            return reply_type(status=error.code, error_message=str(error))

        async def behave(requests: Any, context: Any) -> Any:
            address = _peer_address(context.peer())
            if not (self._has_mtls or self._callers.trusts(address)):
                return await fail(context, self._callers.refuse(address), grpc.StatusCode.PERMISSION_DENIED)
            request: Any = await anext(requests, None)
            if request is None:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The call has no request")
            if read_only:
                outcome = await answer(request)
            else:
                # A change runs to its end even if the client goes away.
                task = asyncio.create_task(change(request, _caller(context)))
                self._changes.add(task)
                task.add_done_callback(self._changes.discard)
                outcome = await asyncio.shield(task)
            if isinstance(outcome, GatewayError):
                return await fail(context, outcome, grpc.StatusCode.INTERNAL)
            return outcome

        return behave


def _peer_address(peer: str) -> str:
    """gRPC names a peer by a URI: ipv4:192.0.2.1:49152, or ipv6:%5B2001:db8::1%5D:49152."""
    return unquote(peer).partition(":")[2].rpartition(":")[0]


def _caller(context: Any) -> str:
    """Its address, and with mTLS the name in its certificate."""
    subjects = context.auth_context().get("x509_common_name", ())
    return " as ".join((_peer_address(context.peer()), *(each.decode(errors="replace") for each in subjects)))


def _credentials(config: Config) -> grpc.ServerCredentials:
    """As with upstream, the client's own certificate is the root of trust."""
    files = (config.mtls.server_key, config.mtls.server_cert, config.mtls.client_cert)
    try:
        key, certificate, trusted = (Path(name).read_bytes() for name in files)
    except OSError as error:
        raise GatewayError(errno.ENOENT, f"enable_auth needs the files in [mtls]: {error}") from None
    return grpc.ssl_server_credentials([(key, certificate)], trusted, require_client_auth=True)
