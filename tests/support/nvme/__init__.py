"""An NVMe/TCP host, for tests that need exact commands and statuses."""

from .controller import DISCOVERY_NQN, HOST_NQN, Controller, discover
from .multipath import Multipath
from .wire import Admin, Ana, Command, Completion, Io, NvmeError, Status

__all__ = [
    "DISCOVERY_NQN",
    "HOST_NQN",
    "Admin",
    "Ana",
    "Command",
    "Completion",
    "Controller",
    "Io",
    "Multipath",
    "NvmeError",
    "Status",
    "discover",
]
