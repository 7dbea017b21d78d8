"""The group's shared record of its gateways: who is alive, who owns what, and who is fenced."""

import re

from msgspec import Struct, field

from control.model.records import Socket

ROSTER_FORMAT = 1
# Tells this release's gateways from the first one's, which drops any new field of a member when it rewrites the roster.
INCARNATION_PREFIX = "2-"
# How long a target stays blocklisted when nobody knows that it has ended.
UNCONFIRMED_FENCE_SEC = 30 * 86400
_CONTROLLER_IDS_PER_GATEWAY = 2040
# No ANA group has this number.
ANY_GROUP = 0

# By subsystem, the NQNs of the hosts that are connected to one gateway.
Hosts = dict[str, frozenset[str]]


def controller_ids(group_id: int) -> range:
    """Upstream's ranges, so that a host can be connected to both kinds of gateway."""
    return range((group_id - 1) * _CONTROLLER_IDS_PER_GATEWAY + 1, group_id * _CONTROLLER_IDS_PER_GATEWAY + 1)


def machine_of(client: str) -> str:
    """The IP address in a Ceph client's, such as `[v2:192.0.2.1:0/7]` or `[2001:db8::1]:0/7`."""
    found = re.search(r"(\[[0-9a-f:.]+\]|[0-9.]+):\d+/", client)
    return found[1] if found else client


class Path(Struct, frozen=True, array_like=True, order=True):
    """A listener that hosts can reach now."""

    socket: Socket
    secure: bool


class Problem(Struct, frozen=True, array_like=True, order=True):
    kind: str
    name: str
    reason: str
    # The Unix time at which it began, or 0 if that is not known. The first release drops this.
    since: int = 0


class Gap(Struct, frozen=True, array_like=True):
    """What a gateway lacks of the hosts of an ANA group."""

    # How many are connected to a peer and not to it. Only the first few are counted.
    missing: int = 0
    # One of them has had time enough to connect.
    lasting: bool = False
    # One that did without it is connected nowhere now, and may be rebooting.
    away: bool = False


class Stuck(Struct, frozen=True, array_like=True, order=True):
    """A namespace whose image waits for Ceph, and so cannot drain."""

    nqn: str
    # The ANA group in which it was last served.
    group: int
    nsid: int
    uuid: str


class Report(Struct, frozen=True):
    """What a running gateway says of itself."""

    paths: dict[str, tuple[Path, ...]] = field(default_factory=dict)
    # By subsystem, the ANA groups that hold a namespace that this gateway cannot open; all if it can admit no host.
    unable: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # By subsystem that it listens for, then ANA group. The entry ANY_GROUP is for all of the subsystem's hosts, and
    # stands for every group that has no entry.
    gaps: dict[str, dict[int, Gap]] = field(default_factory=dict)
    # Subsystems whose hosts have yet to be compared with the peers'. Beside the first release, which knows no gaps,
    # also those of which a peer has more.
    awaited: tuple[str, ...] = ()
    # For each subsystem that any gateway awaits, how many hosts are connected here.
    host_counts: dict[str, int] = field(default_factory=dict)
    addresses: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    location: str = ""
    # Stopping, or disabled through the Ceph monitor.
    retiring: bool = False
    # Still opening its images.
    starting: bool = False

    def gap(self, nqn: str, group: int) -> Gap:
        gaps = self.gaps.get(nqn, {})
        return gaps.get(group) or gaps.get(ANY_GROUP) or Gap()

    def has_all_hosts(self, nqn: str, group: int) -> bool:
        """Whether the group's namespaces may come to this gateway by choice."""
        return nqn not in self.awaited and self.gap(nqn, group) == Gap()


class Member(Struct, frozen=True):
    """A gateway. It has an incarnation for as long as one run of its target may write."""

    name: str
    group_id: int
    host_name: str
    addr: str
    port: int
    # Its machine's boot, network namespace and management port. Two gateways with one seat cannot both be running.
    seat: str
    # Its control plane's Ceph client, which writes no image data and is never fenced.
    manager: str = ""
    incarnation: str = ""
    clients: tuple[str, ...] = ()
    drained: bool = False
    report: Report = field(default_factory=Report)
    # It has read the configuration up to this version, and has withdrawn every image that this moved to another group.
    # A negative number says nothing.
    settled: int = 0
    # It serves a namespace that moved to it only once every peer's `settled` has reached this version.
    needs: int = 0
    # Why it has called moves off. It goes on serving their groups, whatever the placement.
    stuck: tuple[Stuck, ...] = ()
    # Rises every few seconds while peers wait for it, to show that its control plane runs.
    pulse: int = 0
    # The encryption keys in its file, the newest first. The first release drops this.
    key_ids: tuple[str, ...] = ()

    @property
    def willing(self) -> bool:
        return not (self.drained or self.report.retiring)

    @property
    def binds_images(self) -> bool:
        """False for the first release, which opens images by name."""
        return self.incarnation.startswith(INCARNATION_PREFIX)


class Fence(Struct, frozen=True):
    incarnation: str
    clients: tuple[str, ...]
    claimant: str
    seat: str = ""
    # The process is known to have ended, so it has no lease, and its blocklist entries may expire.
    dead: bool = False
    done: bool = False
    # The Unix time of its entries' first renewal. The first release drops this, which only prolongs them.
    renewed_since: int = 0
    # The name of its member. The first release drops this too.
    gateway: str = ""


class Roster(Struct, frozen=True):
    format: int = ROSTER_FORMAT
    generation: int = 0
    members: dict[str, Member] = field(default_factory=dict)
    # Subsystem, then ANA group, to a member's name.
    owners: dict[str, dict[int, str]] = field(default_factory=dict)
    fences: tuple[Fence, ...] = ()
    fences_done: int = 0
    # While upstream gateways run in the group: their Ceph clients that have died or frozen with an image open.
    upstream: tuple[str, ...] | None = None

    def live(self) -> list[Member]:
        return sorted((member for member in self.members.values() if member.incarnation), key=lambda m: m.group_id)

    def has_first_release(self) -> bool:
        return any(member.incarnation and not member.binds_images for member in self.members.values())

    def fencing(self) -> bool:
        return any(not fence.done for fence in self.fences)


class Observation(Struct, frozen=True):
    """The roster and the heartbeats, by incarnation, at one instant."""

    roster: Roster
    beats: dict[str, bytes]
