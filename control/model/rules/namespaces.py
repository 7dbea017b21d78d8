import errno
import re
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from control.model import names
from control.model.config import GatewaySection
from control.model.errors import GatewayError, require
from control.model.rates import check_limits, rounded_iops
from control.model.records import ImageSpec, KmipEndpoint, Namespace, NamespaceHost, Qos, SizeRefresh
from control.model.rules.procedures import check_deletable
from control.model.state import Change, Scope, State

MIB = 1 << 20
MAX_IMAGE_BYTES = 1 << 60


def check_block_size(block_size: int) -> None:
    require(
        block_size in (512, 1024, 2048, 4096, 8192, 16384, 32768, 65536),
        f"Block size {block_size} is not a power of two from 512 to 65536",
    )


def check_size(size: int) -> None:
    require(0 < size <= MAX_IMAGE_BYTES, "The image size must be positive, and at most 1 EiB")
    require(size % MIB == 0, f"The image size, {size} bytes, is not a whole number of MiB")


def check_image_names(image: ImageSpec, data_pool: str) -> None:
    require(image.pool, "The RBD pool is missing", errno.ENODEV)
    require(image.name, "The RBD image is missing", errno.ENODEV)
    for text in (image.pool, data_pool, image.namespace):
        names.check_text("The pool or RADOS namespace", text)
    names.check_text("The image name", image.name)
    require(not set("/@") & set(image.name), "An image name may contain neither '/' nor '@'")


def check_request(namespace: Namespace) -> None:
    """What can be refused without looking at the state."""
    check_image_names(namespace.image, namespace.rbd_data_pool_name)
    if namespace.snapshot:
        names.check_text("The snapshot", namespace.snapshot, 511)
        require(re.fullmatch("[^/@]+@[^/@]+", namespace.snapshot), f"{namespace.snapshot!r} is not IMAGE@SNAPSHOT")
        require(not namespace.create_image, "A new image's name cannot contain '@', which marks a snapshot")
        require(namespace.read_only, "A snapshot cannot be written: use --read-only", errno.EROFS)
    names.check_text("The location", namespace.location)
    if namespace.create_image:
        check_size(namespace.size)
        require(len(namespace.encryption) <= 1, "A new image takes one encryption format")
    else:
        require(not namespace.size, "A size goes only with creating the image")
    for entry in namespace.encryption_entries:
        require(entry.format != "none" or not entry.key_id, "A key ID needs an encryption format")
        require(entry.format == "none" or entry.key_id, "An encryption format needs a key ID", errno.ENOKEY)
    require(
        len(namespace.encryption) in (0, len(namespace.encryption_entries)),
        "Either every encryption entry has a format, or none has",
    )
    require(
        namespace.encryption or namespace.encryption_algorithm == "no_algorithm",
        "An encryption algorithm needs an encryption format",
    )


def choose_nsid(state: State, scope: Scope, wanted: int) -> int:
    limit = scope.subsystem.max_namespaces
    if wanted:
        require(wanted <= limit, f"NSID {wanted} is above the subsystem's maximum, {limit}", errno.E2BIG)
        require(not scope.get(Namespace, wanted), f"NSID {wanted} is already in use", errno.EEXIST)
        return wanted
    for nsid in range(1, limit + 1):
        if not scope.get(Namespace, nsid) and f"{Namespace.PREFIX}_{scope.nqn}_{nsid}" not in state.unreadable:
            return nsid
    raise GatewayError(errno.E2BIG, f"{scope.nqn} already has its maximum of {limit} namespaces")


def check_group(scope: Scope, group: int, known: Mapping[int, str]) -> None:
    require(group in known, f"No gateway has load balancing group {group}", errno.ENODEV)
    # NVMe's ANAGRPMAX is the subsystem's number of namespaces.
    limit = scope.subsystem.max_namespaces
    require(group <= limit, f"A subsystem with at most {limit} namespaces cannot use load balancing group {group}")


def check_location(location: str, known: Mapping[int, str]) -> None:
    require(not location or location in known.values(), f"No gateway is at location {location!r}", errno.ENODEV)


def _source(namespace: Namespace) -> ImageSpec:
    return replace(namespace.image, name=namespace.shown_image_name)


def check_image_unused(state: State, namespace: Namespace, users: Collection[str], renamed: Collection[str]) -> None:
    """By UUID, `users` belong to the image, and `renamed` are known to have its name on record only."""
    if namespace.force:
        return
    others = [state.by_uuid[uuid] for uuid in users if uuid in state.by_uuid]
    others += [other for other in state.naming(namespace.image) if other.uuid.lower() not in renamed]
    if namespace.snapshot:
        others += [other for other in state.by_uuid.values() if _source(other) == _source(namespace)]
    if others:
        raise GatewayError(
            errno.EEXIST,
            f"Image {_source(namespace)} is already namespace {others[0].nsid} of {others[0].subsystem_nqn}: "
            "use --force to export it twice",
        )


def check_addition(state: State, config: GatewaySection, namespace: Namespace) -> None:
    scope = state.existing(namespace.subsystem_nqn)
    require(namespace.uuid not in state.by_uuid, f"UUID {namespace.uuid} is already in use", errno.EEXIST)
    require(
        len(state.by_uuid) < config.max_namespaces,
        f"The group already has {config.max_namespaces} namespaces (max_namespaces)",
        errno.E2BIG,
    )
    if namespace.no_auto_visible:
        _check_masked_count(scope, config)
    require(
        not namespace.encryption or scope.count(KmipEndpoint),
        f"{scope.nqn} has no KMIP server to fetch the passphrase from",
        errno.ENOKEY,
    )


def _check_masked_count(scope: Scope, config: GatewaySection) -> None:
    limit = config.max_namespaces_with_netmask
    require(
        sum(namespace.no_auto_visible for namespace in scope.all(Namespace)) < limit,
        f"{limit} namespaces of {scope.nqn} are visible to selected hosts only (max_namespaces_with_netmask)",
        errno.E2BIG,
    )


def delete(state: State, nqn: str, nsid: int, confirmed: bool) -> Change:
    scope = state.existing(nqn)
    namespace = scope.namespace(nsid)
    check_deletable(namespace)
    require(
        confirmed or not namespace.trash_image,
        f"Deleting namespace {nsid} also deletes image {namespace.image}: confirm with --i-am-sure",
    )
    return Change(drop=scope.namespace_records(nsid))


def update(state: State, nqn: str, nsid: int, **fields: Any) -> Change:
    return Change(put=(replace(state.existing(nqn).namespace(nsid), **fields),))


def unpin(state: State, uuids: Collection[str]) -> Change:
    """Of what an upstream gateway has pinned."""
    found = (state.by_uuid.get(uuid.lower()) for uuid in uuids)
    return Change(put=tuple(replace(each, pinned=False) for each in found if each and each.pinned))


def refresh_size(state: State, nqn: str, nsid: int, stamp: str) -> Change:
    state.existing(nqn).namespace(nsid)
    return Change(put=(SizeRefresh(nqn, nsid, stamp),))


def set_qos(state: State, nqn: str, nsid: int, limits: Mapping[str, int], force: bool) -> Change:
    """Limits that are not named stay as they are."""
    scope = state.existing(nqn)
    scope.namespace(nsid)
    check_limits(limits)
    qos = replace(scope.get(Qos, nsid) or Qos(nqn, nsid), force=force, **limits)
    return Change(put=(replace(qos, rw_ios_per_second=rounded_iops(qos.rw_ios_per_second)),))


def set_visibility(state: State, config: GatewaySection, nqn: str, nsid: int, visible: bool, force: bool) -> Change:
    scope = state.existing(nqn)
    namespace = scope.namespace(nsid)
    if namespace.no_auto_visible != visible:
        return Change()
    listed = tuple(host for host in scope.all(NamespaceHost) if host.nsid == nsid)
    if visible:
        require(force or not listed, f"Namespace {nsid} has a host list: use --force to drop it", errno.EBUSY)
    else:
        _check_masked_count(scope, config)
    return Change(put=(replace(namespace, no_auto_visible=not visible),), drop=listed)


def _masked_scope(state: State, config: GatewaySection, entry: NamespaceHost) -> Scope:
    scope = state.existing(entry.subsystem_nqn)
    names.check_nqn("The host NQN", entry.host_nqn, config.verify_nqns)
    require(scope.namespace(entry.nsid).no_auto_visible, f"Namespace {entry.nsid} is visible to all hosts")
    return scope


def add_host(state: State, config: GatewaySection, entry: NamespaceHost, force: bool) -> Change:
    scope = _masked_scope(state, config, entry)
    if scope.get(NamespaceHost, *entry.parts):
        return Change()
    require(
        len(scope.namespace_hosts.get(entry.nsid, ())) < config.max_hosts_per_namespace,
        f"Namespace {entry.nsid} already has {config.max_hosts_per_namespace} hosts (max_hosts_per_namespace)",
        errno.E2BIG,
    )
    require(
        force or scope.allows_host(entry.host_nqn),
        f"Host {entry.host_nqn} has no access to {scope.nqn}: add it there first, or use --force",
        errno.EACCES,
    )
    return Change(put=(entry,))


def delete_host(state: State, config: GatewaySection, entry: NamespaceHost) -> Change:
    listed = _masked_scope(state, config, entry).get(NamespaceHost, *entry.parts)
    require(listed, f"Host {entry.host_nqn} is not on the list of namespace {entry.nsid}", errno.ENODEV)
    return Change(drop=(entry,))
