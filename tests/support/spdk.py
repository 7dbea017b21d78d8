"""SPDK's JSON-RPC, for looking inside a target and for driving one that has no control plane."""

import json
import socket


class SpdkError(Exception):
    def __init__(self, method, error):
        super().__init__(f"{method}: {error['message']} ({error['code']})")
        self.code, self.message = error["code"], error["message"]


def spdk_call(path, method, /, timeout_s=120, **params):
    request = {"jsonrpc": "2.0", "id": 1, "method": method} | ({"params": params} if params else {})
    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(timeout_s)
        channel.connect(str(path))
        channel.sendall(json.dumps(request).encode())
        line = channel.makefile().readline()
    if not line:
        raise ConnectionResetError(f"the target went away during {method}")
    reply = json.loads(line)
    if "error" in reply:
        raise SpdkError(method, reply["error"])
    return reply["result"]
