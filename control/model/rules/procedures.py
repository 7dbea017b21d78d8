"""Beginning a rollback or a migration, and moving it from step to step."""

import errno
from typing import Any

from msgspec.structs import replace

from control.model.errors import GatewayError, require
from control.model.records import ImageId, Namespace, Procedure
from control.model.state import Change, State


class Superseded(Exception):
    """The procedure is no longer this worker's."""


def check_idle(namespace: Namespace) -> None:
    if procedure := namespace.under_way:
        raise GatewayError(errno.EBUSY, f"A {procedure.kind} of namespace {namespace.nsid} is under way")


def check_deletable(namespace: Namespace) -> None:
    """One that keeps failing may never end, so it does not bar the way."""
    if not (namespace.procedure and namespace.procedure.error):
        check_idle(namespace)


def check_image_idle(state: State, image_id: ImageId) -> None:
    for namespace in state.by_uuid.values():
        if (procedure := namespace.under_way) and image_id in (procedure.image.id, procedure.destination_id):
            check_idle(namespace)


def begin(state: State, seen: Namespace, procedure: Procedure) -> Change:
    namespace = state.existing(seen.subsystem_nqn).namespace(seen.nsid)
    check_idle(namespace)
    check_image_idle(state, procedure.image.id)
    same = (namespace.uuid, namespace.image) == (seen.uuid, seen.image)
    require(same, f"Namespace {seen.nsid} has just changed: try again", errno.EAGAIN)
    return Change(put=(replace(namespace, procedure=procedure),))


def advance(state: State, uuid: str, old: Procedure, new: Procedure | None, **fields: Any) -> Change:
    """Refused if anybody else has touched the procedure, which is what stops a worker that has been replaced."""
    namespace = state.by_uuid.get(uuid)
    if namespace is None or namespace.procedure != old:
        raise Superseded
    return Change(put=(replace(namespace, procedure=new, **fields),))
