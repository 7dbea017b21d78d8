"""The group's configuration in the shape of the YAML file, for `export` to print and `apply` to compare."""

from argparse import Namespace
from typing import Any

import yaml

from control.api.proto import gateway_pb2 as pb
from control.cli import values
from control.cli.client import Client
from control.cli.output import Output
from control.cli.schema import Entry
from control.model.records import QOS_LIMITS


def _given(**settings: Any) -> Entry:
    return {name: value for name, value in settings.items() if value}


def _limits(stored: Any) -> Entry:
    return _given(**{name: getattr(stored, name) for name in QOS_LIMITS})


def _namespace(stored: Any, pinned: set[str]) -> Entry:
    # What can be changed later is stated even at its default, since `apply` leaves alone what a file omits.
    return {
        **_given(
            nsid=stored.nsid,
            pool=stored.rbd_pool_name,
            rados_namespace=stored.rados_namespace_name,
            image=stored.rbd_image_name,
            data_pool=stored.rbd_data_pool_name,
            size=stored.size,
            block_size=stored.block_size,
            uuid=stored.uuid,
            read_only=stored.read_only,
            force=stored.force,
            load_balancing_group=stored.uuid in pinned and stored.anagrpid,
            encryption=[
                {"format": pb.EncryptionFormat.Name(layer.format), "key_id": layer.key_id}
                for layer in stored.encryption_entries
                if layer.format
            ],
            encryption_algorithm=stored.encryption_algorithm
            and pb.EncryptionAlgorithm.Name(stored.encryption_algorithm),
        ),
        "auto_visible": not stored.no_auto_visible,
        "auto_resize": not stored.disable_auto_resize,
        "trash_image": stored.trash_image,
        "location": stored.location,
        "qos": {},
    }


def fetch(client: Client) -> list[Entry]:
    config = client.require("get_configuration")
    subsystems = {
        stored.subsystem_nqn: _given(
            nqn=stored.subsystem_nqn,
            serial_number=stored.serial_number,
            model_name=stored.model_name,
            max_namespaces=stored.max_namespaces,
            dhchap_key=stored.dhchap_key,
            network_masks=[] if stored.use_group_config_network_masks else list(stored.network_mask),
            use_group_masks=stored.use_group_config_network_masks,
            port=stored.port,
            secure_listeners=stored.secure_listeners,
        )
        for stored in sorted(config.subsystems, key=lambda stored: stored.subsystem_nqn)
    }

    for qos in config.subsystem_limits:
        subsystems[qos.subsystem_nqn]["qos"] = _limits(qos)

    def add(nqn: str, kind: str, entry: Entry) -> Entry:
        # A record whose subsystem is corrupt or missing is `status`'s to report.
        subsystems.get(nqn, {}).setdefault(kind, []).append(entry)
        return entry

    for server in config.kmip_endpoints:
        for at in server.endpoints:
            add(server.subsystem_nqn, "kmip_servers", _given(name=server.server_name, address=at.address, port=at.port))
    for host in sorted(config.hosts, key=lambda host: host.host_nqn):
        keys = _given(psk=host.psk, dhchap_key=host.dhchap_key, dhchap_controller_key=host.dhchap_ctrlr_key)
        add(host.subsystem_nqn, "hosts", {"nqn": host.host_nqn, **keys})
    for at in sorted(config.listeners, key=lambda at: (at.host_name, at.traddr, at.trsvcid)):
        address = at.traddr.strip("[]")
        entry = _given(host_name=at.host_name, address=address, port=at.trsvcid, secure=at.secure, force=at.force)
        add(at.nqn, "listeners", entry | _given(rdma=at.transport == "RDMA"))
    pinned = set(config.pinned)
    namespaces = {
        (stored.subsystem_nqn, stored.nsid): add(stored.subsystem_nqn, "namespaces", _namespace(stored, pinned))
        for stored in sorted(config.namespaces, key=lambda stored: stored.nsid)
    }
    for qos in config.qos:
        namespaces.get((qos.subsystem_nqn, qos.nsid), {})["qos"] = _limits(qos)
    for mask in sorted(config.namespace_hosts, key=lambda mask: mask.host_nqn):
        namespaces.get((mask.subsystem_nqn, mask.nsid), {}).setdefault("hosts", []).append(mask.host_nqn)
    return list(subsystems.values())


def export(client: Client, out: Output, args: Namespace) -> int:
    document = {"subsystems": fetch(client)}
    for subsystem in document["subsystems"]:
        for namespace in subsystem.get("namespaces", ()):
            # A size is there to create or grow the image, which the gateway does in whole MiB.
            if namespace.get("size", 0) % values.MIB:
                del namespace["size"]
            elif "size" in namespace:
                namespace["size"] = values.exact_size(namespace["size"])
    if out.format == "json":
        out.data(document)
    else:
        out.line(yaml.dump(document, Dumper=yaml.CSafeDumper, sort_keys=False).rstrip())
    return 0
