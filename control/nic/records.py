"""What the agent remembers. Keys appear by name only."""

import re
from enum import StrEnum

from msgspec import Struct, field

from control.model import names
from control.model.errors import require
from control.model.records import ImageId, ImageSpec

# Both NVMe and virtio hold a serial number to this.
SERIAL_BYTES = 20

# A socket's path has room for it.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


class FrontEnd(StrEnum):
    VFIO_USER = "vfio-user"
    VHOST_USER = "vhost-user"
    SNAP_NVME = "snap-nvme"
    SNAP_VIRTIO_BLK = "snap-virtio-blk"

    @property
    def is_snap(self) -> bool:
        return self in (FrontEnd.SNAP_NVME, FrontEnd.SNAP_VIRTIO_BLK)

    @property
    def is_nvme(self) -> bool:
        return self in (FrontEnd.VFIO_USER, FrontEnd.SNAP_NVME)


class Phase(StrEnum):
    ATTACHING = "attaching"
    ATTACHED = "attached"
    DETACHING = "detaching"


class Path(Struct, frozen=True, order=True):
    address: str
    port: int

    def __str__(self) -> str:
        return names.endpoint(self.address, self.port)


class Access(Struct, frozen=True):
    """How a subsystem is reached. The keys are files in the key folder."""

    transport: str = "tcp"
    dhchap_key: str = ""
    dhchap_ctrlr_key: str = ""
    psk: str = ""


class Link(Struct, frozen=True):
    """The connections to one subsystem, which its volumes share. The paths let a restart do without `discovery`."""

    name: str
    nqn: str
    discovery: Path
    access: Access
    paths: frozenset[Path]


class Limits(Struct, frozen=True):
    """Per second, under SPDK's names. 0 is no limit."""

    rw_ios_per_sec: int = 0
    rw_mbytes_per_sec: int = 0
    r_mbytes_per_sec: int = 0
    w_mbytes_per_sec: int = 0


class Volume(Struct, frozen=True):
    name: str
    front_end: FrontEnd
    # A socket's name or a PCI function. Volumes on an NVMe front end may share it, each with its own `disk_nsid`.
    device: str
    disk_nsid: int = 0
    # Either a namespace of a link, or an image.
    link: str = ""
    nsid: int = 0
    image: ImageSpec | None = None
    # What finds the image: `image` only follows its name. The first release neither stores nor keeps this.
    image_id: ImageId | None = None
    # Learnt at the first attach. From then on it is what finds the namespace, since an NSID can be reused.
    uuid: str = ""
    # What the first attach looks for, where it was given no NSID.
    wanted_uuid: str = ""
    read_only: bool = False
    key_file: str = ""
    kmip_key: str = ""
    limits: Limits = field(default_factory=Limits)
    phase: Phase = Phase.ATTACHING

    @property
    def encrypted(self) -> bool:
        return bool(self.key_file or self.kmip_key)

    @property
    def serial(self) -> str:
        return self.name[:SERIAL_BYTES]

    @property
    def runs_in_snap(self) -> bool:
        """SNAP's own initiator serves it. Any other volume needs code that only our SPDK application has."""
        return self.front_end.is_snap and not (self.encrypted or self.image or self.read_only)


class Card(Struct):
    format: int
    host_nqn: str
    links: dict[str, Link] = {}
    volumes: dict[str, Volume] = {}
    # The addresses of this card's Ceph clients, newest last, and whether that one may still have writes under way.
    ceph_clients: list[str] = []
    unfenced: bool = False


def check_name(what: str, name: str) -> None:
    require(_NAME.fullmatch(name), f"{what} {name!r} must be 1 to 64 letters, digits, '-' or '_'")
    # SPDK finds block devices by name and by UUID alike, so the host could be given another volume, or ciphertext.
    require(not _UUID.fullmatch(name), f"{what} cannot be a bare UUID: use one such as volume-{name}")


def parse_uuid(text: str) -> str:
    require(_UUID.fullmatch(text), f"{text!r} is not a UUID")
    return text.lower()


def parse_image(text: str) -> ImageSpec:
    names.check_text("The image", text)
    parts = text.split("/")
    require(len(parts) in (2, 3) and all(parts) and "@" not in text, f"{text!r} is not POOL/[NAMESPACE/]IMAGE")
    return ImageSpec(parts[0], parts[1] if len(parts) == 3 else "", parts[-1])
