"""Two bridges in the hosts' network namespace, one for NVMe hosts and one for Ceph. Nothing leads out."""

from .containers import HOSTS, Container

PREFIXES = {"hosts": ("192.0.2.", "2001:db8:1::"), "ceph": ("198.51.100.", "2001:db8:2::")}
HOSTS_NODE, GUEST_NODE, FIRST_GATEWAY_NODE = 1, 2, 10
MTU = 9000


def ipv4(side: str, node: int) -> str:
    return f"{PREFIXES[side][0]}{node}"


def ipv6(side: str, node: int) -> str:
    return f"{PREFIXES[side][1]}{node}"


def _configure(device: str, side: str, node: int) -> list[str]:
    return [
        f"address add {ipv4(side, node)}/24 dev {device}",
        f"address add {ipv6(side, node)}/64 dev {device} nodad",
        f"link set {device} mtu {MTU} up",
    ]


def create_bridges() -> None:
    for number, side in enumerate(PREFIXES):
        # Without an address of its own a bridge borrows a port's, and changes it when that port is cut.
        HOSTS.ip(f"link add {side} address 02:00:00:00:0{number}:01 type bridge", *_configure(side, side, HOSTS_NODE))


def attach(holder: Container, port: str, node: int) -> None:
    for side in PREFIXES:
        HOSTS.ip(
            f"link add {port}-{side} mtu {MTU} type veth peer name {side}0 netns {holder.running_pid()}",
            f"link set {port}-{side} master {side} up",
        )
        holder.ip(*_configure(f"{side}0", side, node))


def unplug(port: str, side: str) -> None:
    """The node sees its link go down."""
    HOSTS.ip(f"link set {port}-{side} down")


def drop(port: str, side: str) -> None:
    """Packets vanish, and the node's link stays up."""
    HOSTS.ip(f"link set {port}-{side} nomaster")


def heal(port: str) -> None:
    HOSTS.ip(*(f"link set {port}-{side} master {side} up" for side in PREFIXES))
