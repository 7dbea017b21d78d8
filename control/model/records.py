"""The stored configuration, one record per OMAP key. But for OWN_FIELDS, names and keys are upstream's format."""

from typing import Annotated, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct

from control.model.names import endpoint, parse_address, parse_uuid

MODEL_NUMBER = "Ceph bdev Controller"
DEFAULT_PORT = 4420
DEFAULT_SECURE_PORT = 4421
DEFAULT_KMIP_PORT = 5696
MAX_NSID = 2048

Nsid = Annotated[int, Meta(ge=1, le=MAX_NSID)]
Unsigned = Annotated[int, Meta(ge=0)]
Transport = Literal["TCP", "RDMA"]


class Secret(Struct, frozen=True):
    """A key as it is stored. Empty means none."""

    text: str = ""
    encrypted: bool = False

    def __bool__(self) -> bool:
        return bool(self.text)


class Record(Struct, frozen=True):
    PREFIX: ClassVar[str]

    subsystem_nqn: str

    @property
    def parts(self) -> tuple[object, ...]:
        """What tells this record from the others of its kind in the subsystem."""
        return ()

    @property
    def key(self) -> str:
        return "_".join(map(str, (self.PREFIX, self.subsystem_nqn, *self.parts)))


class Limits(Struct, frozen=True):
    """For a whole subsystem. Zero means no limit."""

    rw_ios_per_second: Unsigned = 0
    rw_mbytes_per_second: Unsigned = 0
    r_mbytes_per_second: Unsigned = 0
    w_mbytes_per_second: Unsigned = 0


class Subsystem(Record, frozen=True):
    PREFIX = "subsystem"

    serial_number: str
    max_namespaces: Nsid = 256
    enable_ha: bool = True
    no_group_append: bool = True
    dhchap_key: str = ""
    key_encrypted: bool = False
    network_mask: tuple[str, ...] = ()
    secure_listeners: bool = False
    port: Unsigned = 0
    model_name: str = ""
    use_group_config_network_masks: bool = False
    qos: Limits | None = None

    @property
    def dhchap(self) -> Secret:
        return Secret(self.dhchap_key, self.key_encrypted)

    @property
    def model(self) -> str:
        return self.model_name or MODEL_NUMBER

    @property
    def listens_by_mask(self) -> bool:
        return bool(self.network_mask) or self.use_group_config_network_masks


class ImageSpec(Struct, frozen=True):
    pool: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return "/".join(filter(None, (self.pool, self.namespace, self.name)))


class ImageId(Struct, frozen=True):
    """What stays the same through an image's life. Format 1 has no ID, so the prefix of its objects stands in."""

    FORMAT_1_PREFIX: ClassVar[str] = "rb."

    pool_id: int
    namespace: str
    id: str

    @property
    def format_1(self) -> bool:
        return self.id.startswith(self.FORMAT_1_PREFIX)


class Image(Struct, frozen=True):
    """One particular image, and the name that it had when it was looked up."""

    id: ImageId
    spec: ImageSpec
    in_trash: bool = False

    def __str__(self) -> str:
        return str(self.spec)

    def target_parameters(self) -> dict[str, object]:
        """How `bdev_rbd_create` is told of it."""
        names = {"pool_name": self.spec.pool, "namespace_name": self.spec.namespace, "rbd_name": self.spec.name}
        return {**names, "pool_id": self.id.pool_id, "image_id": "" if self.id.format_1 else self.id.id}


class Encryption(Struct, frozen=True):
    format: Literal["none", "luks1", "luks2"] = "none"
    key_id: str = ""


class Procedure(Struct, frozen=True):
    """A rollback or a migration of a namespace. `ha.procedures` describes the steps."""

    id: str
    step: Literal["checking", "preparing", "rolling_back", "copying", "cleaning", "failed"]
    # The image that it began with, and the size that hosts saw then.
    image: Image
    size: int
    format: Literal[1] = 1
    # Of a rollback. The ID is what counts.
    snapshot: str = ""
    snapshot_id: int = 0
    force: bool = False
    # The Unix time after which it must not stop the hosts.
    deadline: int = 0
    # Of a migration. The ID is set in the commit that makes that image the disk.
    destination: ImageSpec | None = None
    data_pool: str = ""
    destination_id: ImageId | None = None
    # The incarnation that carries it out.
    worker: str = ""
    percent: int = 0
    # Why its step is being tried again.
    error: str = ""
    # Why it will not succeed, with an errno.
    failure: str = ""
    failure_code: int = 0

    @property
    def kind(self) -> str:
        return "migration" if self.destination else "rollback"

    @property
    def own_snapshot(self) -> str:
        """Has the data as it was when the hosts were stopped."""
        return f"nvmeof-{self.kind}-{self.id}"

    @property
    def draft(self) -> ImageSpec:
        """The new image's name while it is being made or discarded. No other image ever has it."""
        assert self.destination
        return ImageSpec(self.destination.pool, self.destination.namespace, self.own_snapshot)

    @property
    def new_image(self) -> Image:
        assert self.destination and self.destination_id
        return Image(self.destination_id, self.destination)


class NamespacePart(Record, frozen=True):
    nsid: Nsid

    @property
    def parts(self) -> tuple[object, ...]:
        return (self.nsid,)


class Namespace(NamespacePart, frozen=True):
    PREFIX = "namespace"

    rbd_pool_name: str
    rbd_image_name: str
    uuid: str
    block_size: Annotated[int, Meta(ge=1)]
    anagrpid: Nsid = 1
    rados_namespace_name: str = ""
    rbd_data_pool_name: str = ""
    create_image: bool = False
    size: Unsigned = 0
    force: bool = False
    no_auto_visible: bool = False
    trash_image: bool = False
    disable_auto_resize: bool = False
    read_only: bool = False
    location: str = ""
    encryption_entries: tuple[Encryption, ...] = ()
    encryption_algorithm: Literal["no_algorithm", "aes128", "aes256"] = "no_algorithm"
    # IMAGE@SNAPSHOT, as it was called when it was added. The namespace's image is then a clone that we made of it.
    snapshot: str = ""
    # One that has failed stays until the next, so that whoever began it can learn why.
    procedure: Procedure | None = None
    # By an upstream gateway, which stores that as the sign of `anagrpid`. Ours are in `Pins`.
    pinned: bool = False

    def __post_init__(self) -> None:
        parse_uuid(self.uuid)

    @property
    def image(self) -> ImageSpec:
        """The name on record. It may have passed to another image: `Bindings` finds the namespace's own."""
        return ImageSpec(self.rbd_pool_name, self.rados_namespace_name, self.rbd_image_name)

    @property
    def under_way(self) -> Procedure | None:
        return self.procedure if self.procedure and self.procedure.step != "failed" else None

    @property
    def suspended(self) -> bool:
        """No gateway may have its image open."""
        return self.procedure is not None and self.procedure.step in ("preparing", "rolling_back")

    @property
    def moved_to(self) -> ImageId | None:
        """Its image, from the instant at which a migration makes that the disk until it has cleaned up."""
        return procedure.destination_id if (procedure := self.under_way) else None

    @property
    def shown_image_name(self) -> str:
        return self.snapshot or self.rbd_image_name

    @property
    def takes_its_image(self) -> bool:
        """When it is deleted."""
        return self.trash_image or bool(self.snapshot)

    @property
    def bdev_name(self) -> str:
        return f"bdev_{self.uuid}"

    @property
    def encryption(self) -> tuple[Encryption, ...]:
        return tuple(entry for entry in self.encryption_entries if entry.format != "none")


class Qos(NamespacePart, frozen=True):
    """Zero means no limit."""

    PREFIX = "qos"

    rw_ios_per_second: Unsigned = 0
    rw_mbytes_per_second: Unsigned = 0
    r_mbytes_per_second: Unsigned = 0
    w_mbytes_per_second: Unsigned = 0
    force: bool = False


QOS_LIMITS = ("rw_ios_per_second", "rw_mbytes_per_second", "r_mbytes_per_second", "w_mbytes_per_second")
# What upstream's records lack. Older gateways ignore these and carry them over, and they are stored only where set.
OWN_FIELDS = ("qos", "snapshot", "procedure")


class SizeRefresh(NamespacePart, frozen=True):
    """A new `stamp` makes every gateway read the image's size again."""

    PREFIX = "ns-refresh-size"

    stamp: str


class NamespaceHost(NamespacePart, frozen=True):
    PREFIX = "ns-host"

    host_nqn: str
    force: bool = True

    @property
    def parts(self) -> tuple[object, ...]:
        return (self.nsid, self.host_nqn)


class HostPart(Record, frozen=True):
    host_nqn: str

    @property
    def parts(self) -> tuple[object, ...]:
        return (self.host_nqn,)


class Host(HostPart, frozen=True):
    PREFIX = "host"

    psk: str = ""
    psk_encrypted: bool = False
    dhchap_key: str = ""
    key_encrypted: bool = False
    dhchap_ctrlr_key: str = ""
    ctrlr_key_encrypted: bool = False

    @classmethod
    def with_secrets(cls, nqn: str, host_nqn: str, tls: Secret, dhchap: Secret, controller: Secret) -> "Host":
        fields = (tls.text, tls.encrypted, dhchap.text, dhchap.encrypted, controller.text, controller.encrypted)
        return cls(nqn, host_nqn, *fields)

    @property
    def tls(self) -> Secret:
        return Secret(self.psk, self.psk_encrypted)

    @property
    def dhchap(self) -> Secret:
        return Secret(self.dhchap_key, self.key_encrypted)

    @property
    def controller(self) -> Secret:
        return Secret(self.dhchap_ctrlr_key, self.ctrlr_key_encrypted)


class KeptHost(HostPart, frozen=True):
    """A removed host whose present connections may stay."""

    PREFIX = "connected-del-host"


class Socket(NamedTuple):
    """Where a listener is. The address has its one canonical spelling."""

    address: str
    port: int
    transport: Transport = "TCP"

    def __str__(self) -> str:
        text = endpoint(self.address, self.port)
        return f"{text} (RDMA)" if self.transport == "RDMA" else text

    def covers(self, other: "Socket") -> bool:
        wildcard = parse_address(self.address).is_unspecified and (":" in self.address) == (":" in other.address)
        return (wildcard or self.address == other.address) and self[1:] == other[1:]


class Listener(Record, frozen=True):
    PREFIX = "listener"

    host_name: str
    traddr: str
    trsvcid: Annotated[int, Meta(ge=1, le=65535)]
    secure: bool = False
    transport: Transport = "TCP"

    def __post_init__(self) -> None:
        parse_address(self.traddr)

    @property
    def parts(self) -> tuple[object, ...]:
        return (self.host_name, self.transport, self.traddr, self.trsvcid)

    @property
    def socket(self) -> Socket:
        return Socket(str(parse_address(self.traddr)), self.trsvcid, self.transport)


class KmipEndpoint(Record, frozen=True):
    PREFIX = "kmip-server-endpoint"

    server_name: str
    address: str
    port: Unsigned = DEFAULT_KMIP_PORT

    @property
    def parts(self) -> tuple[object, ...]:
        return (self.server_name, self.address, self.port)


RECORD_TYPES: tuple[type[Record], ...] = (
    Subsystem,
    Namespace,
    Qos,
    SizeRefresh,
    NamespaceHost,
    Host,
    KeptHost,
    Listener,
    KmipEndpoint,
)
