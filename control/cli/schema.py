"""Reads the YAML that `apply` takes.

Values are parsed from their text by the parser that their key names, not typed by YAML: an image called 007 or a
location called no stays what was written, and every error has a line number.
"""

import contextlib
import difflib
import errno
import ipaddress
from argparse import ArgumentTypeError
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from control.cli import values
from control.cli.client import Refused
from control.cli.views import image_path
from control.cli.yaml_tree import compose, fail, is_null
from control.model import names
from control.model.errors import GatewayError
from control.model.records import DEFAULT_KMIP_PORT, MAX_NSID, QOS_LIMITS
from control.model.rules.listeners import default_port
from control.model.rules.namespaces import check_block_size

Entry = dict[str, Any]


class Mapping(NamedTuple):
    # Each value is a parser of text, a Mapping, or a list that holds one of those.
    fields: dict[str, Any]
    required: tuple[str, ...] = ()
    # What no two entries of a list may share.
    identities: Callable[[Entry], list[str]] = lambda entry: []


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse


def image_of(namespace: Entry) -> str:
    return image_path(namespace["pool"], namespace.get("rados_namespace", ""), namespace["image"])


def listener_port(listener: Entry) -> int:
    return int(listener.get("port") or default_port(listener.get("secure", False)))


def listener_name(listener: Entry) -> str:
    address = ipaddress.ip_address(listener["address"]).compressed
    transport = " (RDMA)" if listener.get("rdma") else ""
    return f"{values.endpoint(address, listener_port(listener))}{transport} on {listener['host_name']}"


def key_server_name(server: Entry) -> str:
    return f"{server['name']} at {values.endpoint(server['address'], server.get('port') or DEFAULT_KMIP_PORT)}"


def _namespace_identities(namespace: Entry) -> list[str]:
    given = [f"{name} {namespace[name]}" for name in ("nsid", "uuid") if name in namespace]
    return given or [f"image {image_of(namespace)}"]


def _checked(check: Callable[[Any], object], parse: Callable[[str], Any] = str) -> Callable[[str], Any]:
    """Runs one of the gateway's own checks here, so that a bad value is found before anything is changed."""

    def checked_parse(text: str) -> Any:
        check(value := parse(text))
        return value

    return checked_parse


def _secret(check: Callable[[str], object]) -> Callable[[str], Any]:
    return _checked(lambda key: key == values.KEEP_KEY or check(key), values.key)


DHCHAP_KEY = _secret(partial(names.check_dhchap_key, "The key"))
HOST_NQN = _checked(partial(names.check_key_part, "The NQN", max_bytes=names.MAX_NQN_BYTES))
TEXT = _checked(partial(names.check_text, "The value"))
NAME = _checked(TEXT, values.name)
NSID = values.integer(1, MAX_NSID)
QOS = Mapping(dict.fromkeys(QOS_LIMITS, values.rate))


NAMESPACE = Mapping(
    {
        "nsid": NSID,
        "pool": NAME,
        "rados_namespace": TEXT,
        "image": NAME,
        "data_pool": TEXT,
        "size": values.size,
        "block_size": _checked(check_block_size, values.positive),
        "uuid": names.parse_uuid,
        "read_only": values.boolean,
        "auto_visible": values.boolean,
        "hosts": [HOST_NQN],
        "auto_resize": values.boolean,
        "trash_image": values.boolean,
        "location": TEXT,
        "load_balancing_group": values.positive,
        "qos": QOS,
        "encryption": [Mapping({"format": one_of("luks1", "luks2"), "key_id": NAME}, ("format", "key_id"))],
        "encryption_algorithm": one_of("aes128", "aes256"),
        "force": values.boolean,
    },
    ("pool", "image"),
    _namespace_identities,
)
HOST = Mapping(
    {"nqn": HOST_NQN, "psk": _secret(names.check_psk), "dhchap_key": DHCHAP_KEY, "dhchap_controller_key": DHCHAP_KEY},
    ("nqn",),
    lambda host: [host["nqn"]],
)
LISTENER = Mapping(
    {
        "host_name": values.host_name,
        "address": values.ip_address,
        "port": values.port,
        "secure": values.boolean,
        "rdma": values.boolean,
        "force": values.boolean,
    },
    ("host_name", "address"),
    lambda listener: [listener_name(listener)],
)
KEY_SERVER = Mapping(
    {"name": NAME, "address": values.host_name, "port": values.port},
    ("name", "address"),
    lambda server: [key_server_name(server)],
)
SUBSYSTEM = Mapping(
    {
        "nqn": _checked(partial(names.check_nqn, "The NQN", strict=True)),
        "serial_number": _checked(partial(names.check_text, "The value", max_bytes=20), values.name),
        "model_name": _checked(partial(names.check_text, "The value", max_bytes=40), values.name),
        "max_namespaces": NSID,
        "dhchap_key": DHCHAP_KEY,
        "network_masks": [_checked(names.parse_network)],
        "use_group_masks": values.boolean,
        "port": values.port,
        "secure_listeners": values.boolean,
        "qos": QOS,
        "kmip_servers": [KEY_SERVER],
        "hosts": [HOST],
        "listeners": [LISTENER],
        "namespaces": [NAMESPACE],
    },
    ("nqn",),
    lambda subsystem: [subsystem["nqn"]],
)
DOCUMENT = Mapping({"subsystems": [SUBSYSTEM]}, ("subsystems",))


def load(path: str) -> list[Entry]:
    """Returns the subsystems. A key file is looked for beside the YAML file."""
    try:
        root = compose(values.read_file(path))
        with contextlib.chdir(Path(path).expanduser().parent):
            return list(_read(root, DOCUMENT, "the file")["subsystems"])
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = " ".join(filter(None, (error.context, error.problem)))
        advice = "" if "nesting" in cause else " Indent with spaces, and put *, keys and @FILE in quotes."
        problem = f"line {line}: {cause}.{advice}"
    except yaml.YAMLError as error:
        problem = f"it is not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}"
    except ArgumentTypeError as error:
        problem = str(error)
    raise Refused(errno.EINVAL, f"{path}: {problem}\nNothing was changed.")


def _read(node: yaml.Node, shape: Any, name: str) -> Any:
    if isinstance(shape, Mapping):
        return _read_mapping(node, shape, name)
    if isinstance(shape, list):
        return _read_list(node, shape[0], name)
    if not isinstance(node, yaml.ScalarNode):
        fail(node, f"{name} must be a single value")
    try:
        return shape(node.value.strip())
    except (ArgumentTypeError, GatewayError, ValueError) as error:
        fail(node, f"{name}: {error}")


def _read_list(node: yaml.Node, shape: Any, name: str) -> list[Any]:
    if not isinstance(node, yaml.SequenceNode):
        fail(node, f"{name} must be a list, with `- ` before each entry")
    entries, seen = [], set()
    for item in node.value:
        entry = _read(item, shape, f"an entry of {name}")
        for identity in shape.identities(entry) if isinstance(shape, Mapping) else [entry]:
            if identity in seen:
                fail(item, f"{name} has {identity} twice")
            seen.add(identity)
        entries.append(entry)
    return entries


def _read_mapping(node: yaml.Node, shape: Mapping, name: str) -> Entry:
    if shape is HOST and isinstance(node, yaml.ScalarNode):
        return {"nqn": _read(node, shape.fields["nqn"], name)}
    if not isinstance(node, yaml.MappingNode):
        fail(node, f"{name} must have keys, such as `{next(iter(shape.fields))}:`")
    entry: Entry = {}
    for key, value in _pairs(node, shape, name).items():
        if not is_null(value):
            entry[key] = _read(value, shape.fields[key], key)
        elif not isinstance(shape.fields[key], list):
            # A template that failed to fill in a key or a mask must not yield an open host or namespace.
            fail(value, f"`{key}` has no value: give one, or remove the line")
    for key in shape.required:
        if key not in entry:
            fail(node, f"{name} lacks `{key}`")
    return entry


def _pairs(node: yaml.MappingNode, shape: Mapping, name: str, depth: int = 0) -> dict[str, yaml.Node]:
    """A mapping's own keys, over those that it merges with `<<`."""
    own: dict[str, yaml.Node] = {}
    merged: dict[str, yaml.Node] = {}
    for key_node, value in node.value:
        key = _read(key_node, str, "a key").lower().replace("-", "_")
        if key == "<<":
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode) or depth > 8:
                    fail(source, "`<<` takes mappings, nested at most 8 deep")
                merged = _pairs(source, shape, name, depth + 1) | merged
        elif key.startswith("x_"):
            continue  # As in Compose files: a place for anchors and notes.
        elif key not in shape.fields:
            known = difflib.get_close_matches(key, shape.fields, 1) or shape.fields
            fail(key_node, f"{name} has no key `{key}`; try {', '.join(known)}")
        elif key in own:
            fail(key_node, f"`{key}` is given twice")
        else:
            own[key] = value
    return merged | own
