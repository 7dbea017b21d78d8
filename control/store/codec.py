"""Records to and from upstream's OMAP values, which are requests in protobuf's JSON."""

import json
from typing import Any

import msgspec

from control.model.errors import GatewayError
from control.model.names import parse_network
from control.model.records import (
    OWN_FIELDS,
    QOS_LIMITS,
    RECORD_TYPES,
    KmipEndpoint,
    Listener,
    Namespace,
    Record,
    SizeRefresh,
    Subsystem,
)

VERSION_KEY = "omap_version"
NOT_RECORDS = (VERSION_KEY, "update-trigger")

_TYPES = {kind.PREFIX: kind for kind in RECORD_TYPES}
_64_BIT_FIELDS = ("size", *QOS_LIMITS)
# An older gateway would serve a suspended namespace's image in the middle of its change. It refuses a block size of 0.
_HIDDEN_BLOCK_SIZE = "suspended_block_size"
# Upstream 1.8.2 does not have these, so they are stored only where they are set.
_OPTIONAL_FIELDS = (*OWN_FIELDS, "model_name", "use_group_config_network_masks")


class UnreadableRecord(Exception):
    """Its text never quotes the value, which may hold a key."""


def decode(key: str, value: bytes) -> Record:
    prefix, _, rest = key.partition("_")
    if (kind := _TYPES.get(prefix)) is None:
        raise UnreadableRecord("unknown kind of record")
    try:
        record = msgspec.convert(_fields(kind, rest, value), kind, strict=False)
        if isinstance(record, Subsystem):
            for mask in record.network_mask:
                parse_network(mask)
    except (msgspec.DecodeError, UnicodeDecodeError, GatewayError) as error:
        raise UnreadableRecord(f"corrupt record: {error}") from None
    if record.key != key:
        raise UnreadableRecord(f"corrupt record: its value belongs under {record.key!r}")
    return record


class _KmipValue(msgspec.Struct):
    subsystem_nqn: str
    server_name: str
    endpoints: list[dict[str, Any]]


def _fields(kind: type[Record], key_parts: str, value: bytes) -> dict[str, Any]:
    if kind is SizeRefresh:
        nqn, _, nsid = key_parts.rpartition("_")
        return {"subsystem_nqn": nqn, "nsid": nsid, "stamp": value.decode()}
    if kind is KmipEndpoint:
        # The value may list several endpoints; the key says which one this is.
        stored = msgspec.json.decode(value, type=_KmipValue)
        address, _, port = key_parts.removeprefix(f"{stored.subsystem_nqn}_{stored.server_name}_").rpartition("_")
        return {**msgspec.structs.asdict(stored), "address": address, "port": port}
    fields = msgspec.json.decode(value, type=dict[str, Any])
    if kind is Listener:
        fields["subsystem_nqn"] = fields.get("nqn")
    elif kind is Namespace:
        group = msgspec.convert(fields.get("anagrpid", 1), int, strict=False)
        fields |= {"anagrpid": abs(group), "pinned": group < 0}
        if _HIDDEN_BLOCK_SIZE in fields:
            fields["block_size"] = fields[_HIDDEN_BLOCK_SIZE]
    return fields


def encode(record: Record, previous: bytes | None = None) -> bytes:
    """Fields of `previous` that we do not know are carried over."""
    if isinstance(record, SizeRefresh):
        return record.stamp.encode()
    fields = (json.loads(previous) if previous else {}) | msgspec.to_builtins(record)
    fields = {name: value for name, value in fields.items() if value or name not in _OPTIONAL_FIELDS}
    for name in _64_BIT_FIELDS:
        if name in fields:
            fields[name] = str(fields[name])
    fields.pop(_HIDDEN_BLOCK_SIZE, None)
    if isinstance(record, Namespace):
        fields["anagrpid"] = -record.anagrpid if fields.pop("pinned") else record.anagrpid
        if record.suspended:
            fields[_HIDDEN_BLOCK_SIZE], fields["block_size"] = record.block_size, 0
    elif isinstance(record, Listener):
        fields["nqn"] = fields.pop("subsystem_nqn")
        fields["adrfam"] = int(":" in record.traddr)
    elif isinstance(record, KmipEndpoint):
        fields["endpoints"] = [{"address": fields.pop("address"), "port": fields.pop("port")}]
    return json.dumps(fields).encode()
