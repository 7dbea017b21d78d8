"""Asks every gateway of the group. Upstream's calls answer for one, and the dashboard counts on that."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from control.cli.client import Client, Refused

PEER_TIMEOUT_SEC = 2


class Answers(NamedTuple):
    # By gateway name, the one that was called first. A reply may carry a failure.
    replies: dict[str, Any]
    # The running gateways that could not be asked.
    silent: list[str]


def _ask_peer(client: Client, gateway: Any, rpc: str, fields: dict[str, Any]) -> Any:
    peer = client.peer(gateway.addr, gateway.port)
    try:
        # A loopback or wildcard address leads to another gateway, which would be counted twice.
        if peer.require("get_gateway_info", PEER_TIMEOUT_SEC).name == gateway.name:
            return peer.call(rpc, **fields)
    except Refused:
        pass
    return None


def ask_all(client: Client, rpc: str, fields: dict[str, Any]) -> Answers:
    """Upstream's gateway cannot list its group, and then stands alone, with no name."""
    gateways = client.call("get_status").gateways
    called = next((gateway.name for gateway in gateways if gateway.answering), "")
    peers = [gateway for gateway in gateways if not gateway.answering and gateway.state != "down"]
    with ThreadPoolExecutor(len(peers) + 1) as pool:
        asked = {peer.name: pool.submit(_ask_peer, client, peer, rpc, fields) for peer in peers if peer.addr}
        replies = {called: client.call(rpc, **fields)}
        replies |= {name: reply for name, answer in asked.items() if (reply := answer.result()) is not None}
    return Answers(replies, [peer.name for peer in peers if peer.name not in replies])
