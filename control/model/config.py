"""ceph-nvmeof.conf: its keys, defaults and checks. docs/configuration.md describes them."""

import configparser
import errno
import json
import re
import shlex
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta, Struct, field

from control.model.errors import GatewayError, require
from control.model.names import parse_address, parse_networks

MAX_GATEWAYS = 16

Port = Annotated[int, Meta(ge=1, le=65535)]
Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=86400)]
JsonObject = dict[str, Any]


def _check_networks(where: str, text: str) -> None:
    try:
        parse_networks(text)
    except GatewayError as error:
        raise GatewayError(errno.EINVAL, f"{where}: {error}") from None


class GatewaySection(Struct, frozen=True):
    name: str = ""
    group: str = ""
    addr: str = "127.0.0.1"
    port: Port = 5500
    override_hostname: str = ""
    enable_auth: bool = False
    allowed_clients: str = ""
    max_message_length_in_mb: Annotated[int, Meta(ge=1, le=2047)] = 4
    encryption_key: str = "/etc/ceph/encryption.key"
    enable_key_encryption: bool = True
    use_upstream_cipher: bool = False
    force_tls: bool = False
    verify_nqns: bool = True
    verify_keys: bool = True
    verify_listener_ip: bool = True
    listener_network_masks: str = ""
    state_update_interval_sec: Seconds = 5
    rebalance_period_sec: Annotated[float, Meta(ge=0, le=86400)] = 7
    max_ns_to_change_lb_grp: Amount = 8
    max_gws_in_grp: Annotated[int, Meta(ge=1, le=MAX_GATEWAYS)] = MAX_GATEWAYS
    max_subsystems: Count = 1024
    max_namespaces: Count = 4096
    max_namespaces_per_subsystem: Annotated[int, Meta(ge=1, le=2048)] = 512
    max_hosts: Count = 2048
    max_hosts_per_subsystem: Count = 128
    max_hosts_per_namespace: Count = 16
    max_namespaces_with_netmask: Amount = 1000
    io_stats_enabled: bool = True
    enable_prometheus_exporter: bool = True
    prometheus_exporter_ssl: bool = False
    prometheus_port: Port = 10008
    prometheus_bdev_pools: str = ""

    def __post_init__(self) -> None:
        parse_address(self.addr)
        _check_networks("[gateway] allowed_clients", self.allowed_clients)
        _check_networks("[gateway] listener_network_masks", self.listener_network_masks)


class LogSection(Struct, frozen=True):
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] = "INFO"
    log_files_enabled: bool = False
    log_files_rotation_enabled: bool = True
    max_log_file_size_in_mb: Count = 10
    max_log_files_count: Count = 20
    log_directory: str = "/var/log/ceph"


class DiscoverySection(Struct, frozen=True):
    addr: str = "0.0.0.0"
    port: Port = 8009

    def __post_init__(self) -> None:
        parse_address(self.addr)


class CephSection(Struct, frozen=True):
    pool: str = "rbd"
    config_file: str = "/etc/ceph/ceph.conf"
    id: str = "admin"


class MtlsSection(Struct, frozen=True):
    server_key: str = "/server.key"
    server_cert: str = "/server.cert"
    client_cert: str = "/client.cert"


class KmipSection(Struct, frozen=True):
    cert_dir: str = "./certs/kmip/{server_name}"


class SpdkSection(Struct, frozen=True):
    tgt_path: str = "/usr/local/bin/nvmf_tgt"
    rpc_socket_dir: str = "/var/tmp"
    rpc_socket_name: str = "spdk.sock"
    timeout: Seconds = 60
    log_level: Literal["", "DEBUG", "INFO", "NOTICE", "WARNING", "ERROR"] = ""
    mem_size: Amount = 0
    tgt_cmd_extra_args: str = ""
    transports: Annotated[str, Meta(pattern=r"(?i)^((tcp|rdma)[ ,]*)+$")] = "tcp"
    transport_tcp_options: JsonObject = field(default_factory=dict)
    transport_rdma_options: JsonObject = field(default_factory=dict)
    iobuf_options: JsonObject = field(default_factory=dict)
    qos_timeslice_in_usecs: Amount = 0
    direct_path: bool = True
    parent_cache_mb: Amount | None = None
    cnc_enable: bool = True
    max_batch_delay_us: Annotated[int, Meta(ge=0, le=10_000)] = 400
    bdevs_per_cluster: Amount = 0
    flat_bdevs_per_cluster: Amount = 0
    cluster_connections: Amount = 0
    librbd_core_mask: str = ""
    ceph_client_options: JsonObject = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(
            not (self.bdevs_per_cluster and self.flat_bdevs_per_cluster),
            "set bdevs_per_cluster or flat_bdevs_per_cluster, not both",
        )
        self.extra_args()
        self.librbd_cpus()

    @property
    def has_rdma(self) -> bool:
        return "rdma" in self.transports.lower()

    def extra_args(self) -> list[str]:
        try:
            return shlex.split(self.tgt_cmd_extra_args)
        except ValueError as error:
            raise GatewayError(errno.EINVAL, f"tgt_cmd_extra_args: {error}") from None

    def client_options(self) -> dict[str, str]:
        """As Ceph spells them."""
        options = self.ceph_client_options
        return {name: value if isinstance(value, str) else json.dumps(value) for name, value in options.items()}

    def librbd_cpus(self) -> list[int]:
        return parse_cpus("librbd_core_mask", self.librbd_core_mask) if self.librbd_core_mask else []


class NicSection(Struct, frozen=True):
    """For the SmartNIC agent, in place of [gateway]: see docs/smartnic.md."""

    addr: str = "127.0.0.1"
    port: Port = 5500
    enable_auth: bool = False
    allowed_clients: str = ""
    enable_prometheus_exporter: bool = True
    prometheus_exporter_ssl: bool = False
    prometheus_port: Port = 10009
    host_nqn: str = ""
    state_dir: str = "/var/lib/nvmeof-nic"
    run_dir: str = "/run/nvmeof-nic"
    key_dir: str = "/etc/nvmeof-nic/keys"
    kmip_servers: str = ""
    tgt_path: str = "/usr/local/bin/nic_tgt"
    start_spdk: bool = True
    poll_us: Amount = 2000
    snap_socket: str = ""
    snap_nqn: str = "nqn.2022-10.io.nvda.nvme:0"
    snap_relay_port: Port = 4429

    def __post_init__(self) -> None:
        parse_address(self.addr)
        _check_networks("[nic] allowed_clients", self.allowed_clients)


class Config(Struct, frozen=True, rename={"logs": "gateway-logs"}):
    gateway: GatewaySection = field(default_factory=GatewaySection)
    logs: LogSection = field(default_factory=LogSection)
    discovery: DiscoverySection = field(default_factory=DiscoverySection)
    ceph: CephSection = field(default_factory=CephSection)
    mtls: MtlsSection = field(default_factory=MtlsSection)
    kmip: KmipSection = field(default_factory=KmipSection)
    spdk: SpdkSection = field(default_factory=SpdkSection)
    nic: NicSection = field(default_factory=NicSection)


# Upstream's keys for machinery that we do not have. cephadm renders most of them, so they are not reported.
_WITHOUT_EFFECT = {
    "gateway": """abort_on_errors abort_on_update_error allowed_consecutive_spdk_ping_failures
        break_update_interval_sec degrade_namespace_on_kmip_error enable_monitor_client
        enable_spdk_discovery_controller monitor_stop_grace omap_file_ignore_unlock_errors omap_file_lock_duration
        omap_file_lock_on_read omap_file_lock_retries omap_file_lock_retry_sleep_interval omap_file_update_attempts
        omap_file_update_reloads ping_spdk_under_lock prometheus_connection_list_cache_expiration
        prometheus_cycles_to_adjust_speed prometheus_frequency_slow_down_factor prometheus_startup_delay
        prometheus_stats_interval spdk_ping_interval_in_seconds state_update_notify state_update_timeout_in_msec
        subsystem_cache_expiration""",
    "gateway-logs": "max_log_directory_backups verbose_log_messages",
    "discovery": "abort_on_errors bind_retries_limit bind_sleep_interval",
    "mtls": "client_key root_ca_cert",
    "spdk": """cnc_chunk_blocks cnc_parallel_chunks cnc_rate_limiter_bytes conn_retries enable_dsa_acceleration
        log_file_dir notifications_interval protocol_log_level rbd_with_crc32c rpc_socket spdk_huge_pages""",
    "monitor": "log_file_dir port timeout",
}
# Here quotes are part of the text, as they are for upstream: without them it would be another gateway or group.
_VERBATIM = ("name", "group", "override_hostname")


def parse_cpus(what: str, text: str) -> list[int]:
    """A CPU set as SPDK spells it: a hexadecimal mask, or a list such as [0,2-3]."""
    try:
        if text.startswith("["):
            spans = [part.split("-") for part in text.strip("[]").split(",")]
            cpus = {cpu for span in spans for cpu in range(int(span[0]), min(int(span[-1]), 4095) + 1)}
        else:
            mask = int(text, 16)
            cpus = {cpu for cpu in range(mask.bit_length()) if mask > 0 and mask >> cpu & 1}
    except ValueError:
        cpus = set()
    require(cpus, f"{what} {text!r} is neither a mask such as 0xf0 nor a list such as [4-7]")
    return sorted(cpus)


def parse_config(*texts: str) -> tuple[Config, list[str]]:
    """Returns the configuration, and the unknown keys that were ignored. A later text's keys win."""
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        # Without indentation, an indented key cannot pass for the rest of the value above it.
        for text in texts:
            parser.read_file((line.strip() for line in _logical_lines(text)), "the file")
    except configparser.Error as error:
        raise GatewayError(errno.EINVAL, str(error)) from None
    section_types = {entry.encode_name: entry.type for entry in msgspec.structs.fields(Config)}
    values: dict[str, dict[str, Any]] = {}
    unknown = []
    for title in parser.sections():
        section = title.strip().lower()
        known = get_type_hints(section_types[section], include_extras=True) if section in section_types else {}
        for key, value in parser[title].items():
            if key not in known:
                if key not in _WITHOUT_EFFECT.get(section, "").split():
                    unknown.append(f"[{section}] {key}")
            elif value := value if key in _VERBATIM else _unquoted(value):
                values.setdefault(section, {})[key] = _parse_value(f"[{section}] {key}", value, known[key])
    return msgspec.convert(values, Config), unknown


def _logical_lines(text: str) -> list[str]:
    """Joins the lines of a JSON value that is spread over several."""
    lines: list[str] = []
    for line in text.splitlines():
        previous = lines[-1].strip() if lines else ""
        if line[:1].isspace() and not previous.startswith(("#", ";")) and previous.count("{") > previous.count("}"):
            lines[-1] += line
        else:
            lines.append(line)
    return lines


def _unquoted(text: str) -> str:
    quoted = text.startswith(("'", '"')) and text.endswith(text[0]) and text.count(text[0]) == 2
    return text[1:-1] if quoted else text


def _with_numbers(pairs: JsonObject) -> JsonObject:
    """SPDK refuses a number in quotes."""
    is_number = re.compile(r"0|[1-9][0-9]{0,19}").fullmatch
    return {name: int(each) if isinstance(each, str) and is_number(each) else each for name, each in pairs.items()}


def _parse_value(where: str, text: str, kind: Any) -> Any:
    value: Any = text
    try:
        if kind is bool:
            value = configparser.ConfigParser.BOOLEAN_STATES.get(text.lower(), text)
        elif kind == JsonObject:
            value = json.loads(text, object_hook=_with_numbers)
        elif getattr(kind, "__origin__", None) is Literal:
            value = text.upper()
        return msgspec.convert(value, kind, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise GatewayError(errno.EINVAL, f"{where} = {text!r}: {error}") from None
