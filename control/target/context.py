"""What the jobs for subsystems, hosts, listeners and namespaces share."""

from dataclasses import dataclass, field

from control.model.config import Config
from control.model.state import State
from control.store.bindings import Bindings
from control.store.configuration import Store
from control.store.images import Images
from control.target.jobs import Job, Jobs
from control.target.rpc import Rpc


@dataclass
class LiveSubsystem:
    """A subsystem that exists in the target."""

    # Its serial number, its limit on namespaces and its model. To change any, it must be created anew.
    identity: tuple[str, int, str]
    # The jobs of the objects that are, or may be, part of it in the target.
    members: set[Job] = field(default_factory=set)
    listening: bool = False
    closing: bool = False


@dataclass
class Context:
    config: Config
    store: Store
    bindings: Bindings
    images: Images
    rpc: Rpc
    jobs: Jobs = field(default_factory=Jobs)
    subsystems: dict[str, LiveSubsystem] = field(default_factory=dict)
    images_opened: int = 0

    @property
    def state(self) -> State:
        """The stored configuration, as far as this gateway has read it."""
        return self.store.state

    def usable(self, nqn: str) -> LiveSubsystem | None:
        live = self.subsystems.get(nqn)
        return live if live and not live.closing else None
