"""A connection to a gateway, with its methods bound from the descriptors."""

import errno
from collections.abc import Sequence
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
PROBE_SEC = 2


class Refused(Exception):
    """A call that a longer command depends on has failed."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Of several targets it uses the first that answers. No call is sent twice, since it may have had its effect."""

    def __init__(
        self,
        targets: Sequence[str],
        credentials: grpc.ChannelCredentials | None,
        max_mib: int,
        timeout_sec: float | None,
    ) -> None:
        self._credentials, self._max_mib, self._timeout_sec = credentials, max_mib, timeout_sec
        options = [("grpc.max_receive_message_length", max_mib * MIB)]
        self._channels = {
            target: grpc.secure_channel(target, credentials, options)
            if credentials
            else grpc.insecure_channel(target, options)
            for target in targets
        }
        self.target = targets[0]
        self._answered = False

    def peer(self, address: str, port: int) -> "Client":
        return Client([endpoint(address, port)], self._credentials, self._max_mib, self._timeout_sec)

    def _bind(self, target: str, rpc: str) -> Any:
        method = METHODS[rpc]
        request_type, reply_type = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        return self._channels[target].unary_unary(
            f"/{method.containing_service.name}/{rpc}", request_type.SerializeToString, reply_type.FromString
        )

    def _choose(self) -> None:
        wait_sec = min(PROBE_SEC, self._timeout_sec or PROBE_SEC)
        question = gateway_pb2.get_gateway_info_req()
        probes = {each: self._bind(each, "get_gateway_info").future(question, wait_sec) for each in self._channels}
        ready = (each for each, probe in probes.items() if not probe.exception() and not probe.result().status)
        chosen = next(ready, None)
        self.target, self._answered = chosen or next(iter(probes)), chosen is not None
        for probe in probes.values():
            probe.cancel()

    def call(self, rpc: str, timeout: float | None = None, /, **fields: Any) -> Any:
        """Returns the reply. A transport failure becomes a reply with an errno, where the reply has a status."""
        method, timeout = METHODS[rpc], timeout or self._timeout_sec
        if len(self._channels) > 1 and not self._answered:
            self._choose()
        try:
            return self._bind(self.target, rpc)(GetMessageClass(method.input_type)(**fields), timeout=timeout)
        except grpc.RpcError as error:
            explanation = self._explain(error, timeout)
            self._answered = False
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                raise Refused(errno.EACCES, error.details() or "") from None
            if "status" not in method.output_type.fields_by_name:
                raise Refused(2, explanation) from None
            status = errno.ETIMEDOUT if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED else errno.EINVAL
            failure: dict[str, Any] = {"status": status, "error_message": explanation}
            return GetMessageClass(method.output_type)(**failure)

    def require(self, rpc: str, timeout: float | None = None, /, **fields: Any) -> Any:
        reply = self.call(rpc, timeout, **fields)
        if reply.status:
            raise Refused(reply.status, reply.error_message)
        return reply

    def _explain(self, error: grpc.RpcError, timeout_sec: float | None) -> str:
        tls = "that it trusts these certificates" if self._credentials else "whether it needs --client-cert"
        advice = {
            grpc.StatusCode.UNAVAILABLE: f"Check that it runs, --server-address and --server-port, and {tls}.",
            grpc.StatusCode.DEADLINE_EXCEEDED: f"Waited {timeout_sec or 0:g} s (--timeout). "
            "A change may still take effect: see `status`, and look before you repeat it.",
            grpc.StatusCode.UNIMPLEMENTED: "It lacks this command: call a gateway that has been upgraded.",
            grpc.StatusCode.RESOURCE_EXHAUSTED: "Raise --max-message-length, or ask for one subsystem.",
        }.get(error.code(), "See its log.")
        asked = self.target if self._answered else " or ".join(self._channels)
        return f"No answer from the gateway at {asked}: {error.details()}\n{advice}"
