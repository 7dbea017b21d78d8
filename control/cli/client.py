"""A connection to one gateway, with its methods bound from the descriptors."""

import errno
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from control.api.proto import gateway_pb2, nic_pb2, operations_pb2
from control.cli.values import MIB, endpoint

METHODS = {
    method.name: method
    for module in (gateway_pb2, operations_pb2, nic_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Refused(Exception):
    """A call that a longer command depends on has failed."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, address: str, port: int, credentials: grpc.ChannelCredentials | None, max_mib: int) -> None:
        self.target = endpoint(address, port)
        self._credentials = credentials
        self._max_mib = max_mib
        options = [("grpc.max_receive_message_length", max_mib * MIB)]
        if credentials:
            self._channel = grpc.secure_channel(self.target, credentials, options)
        else:
            self._channel = grpc.insecure_channel(self.target, options)

    def peer(self, address: str, port: int) -> "Client":
        return Client(address, port, self._credentials, self._max_mib)

    def call(self, rpc: str, timeout: float | None = None, /, **fields: Any) -> Any:
        """Returns the reply. A transport failure becomes a reply with EINVAL, where the reply has a status."""
        method = METHODS[rpc]
        request_type, reply_type = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        invoke = self._channel.unary_unary(
            f"/{method.containing_service.name}/{rpc}", request_type.SerializeToString, reply_type.FromString
        )
        try:
            return invoke(request_type(**fields), timeout=timeout)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                raise Refused(errno.EACCES, error.details() or "") from None
            if "status" not in method.output_type.fields_by_name:
                raise Refused(2, self._explain(error)) from None
            failure: dict[str, Any] = {"status": errno.EINVAL, "error_message": self._explain(error)}
            return reply_type(**failure)

    def require(self, rpc: str, timeout: float | None = None, /, **fields: Any) -> Any:
        reply = self.call(rpc, timeout, **fields)
        if reply.status:
            raise Refused(reply.status, reply.error_message)
        return reply

    def _explain(self, error: grpc.RpcError) -> str:
        tls = "that it trusts these certificates" if self._credentials else "whether it needs --client-cert"
        advice = {
            grpc.StatusCode.UNAVAILABLE: f"Check that it runs, --server-address and --server-port, and {tls}.",
            grpc.StatusCode.UNIMPLEMENTED: "It lacks this command: call a gateway that has been upgraded.",
            grpc.StatusCode.RESOURCE_EXHAUSTED: "Raise --max-message-length, or ask for one subsystem.",
        }.get(error.code(), "See its log.")
        return f"No answer from the gateway at {self.target}: {error.details()}\n{advice}"
