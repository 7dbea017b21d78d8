"""Namespaces that are open and served, and yet answer hosts' commands with errors."""

import errno
import os
import time

from control.model.records import Namespace
from control.model.roster import Problem
from control.target.context import Context
from control.target.waits import MOST_NAMED

# A host may stop at its first error, and monitoring must still get to see that.
_SHOWN_MS = 15_000


def _reason(namespace: Namespace, error: int, lacks_keys: bool) -> str:
    if lacks_keys:
        return (
            f"Image {namespace.image} cannot decrypt what it inherits, since an ancestor has been migrated: "
            "restart this gateway, or delete the namespace and add it again"
        )
    if error == errno.EROFS:
        return f"Writes to {namespace.image} fail: another client keeps its lock, or it is a mirror that is not primary"
    return f"I/O to {namespace.image} fails: {os.strerror(error)}"


class Failures:
    def __init__(self, context: Context) -> None:
        self._context = context
        # By UUID. A problem keeps its start, or each sample would change the roster.
        self._since: dict[str, int] = {}
        self.problems: list[Problem] = []

    async def sample(self) -> None:
        rows = await self._context.rpc.call("bdev_rbd_get_failing", age_ms=_SHOWN_MS)
        stored = self._context.state.by_uuid
        found = {uuid: row for row in rows if (uuid := row["name"].removeprefix("bdev_").lower()) in stored}
        self._since = {uuid: self._since.get(uuid, int(time.time())) for uuid in found}
        self.problems = []
        for since, uuid in sorted((since, uuid) for uuid, since in self._since.items()):
            if len(self.problems) == MOST_NAMED:
                more = "So are more namespaces: `nvmeof-cli namespace list_data_paths` counts their failures"
                self.problems.append(Problem("failing", "more", more, since))
                break
            namespace = stored[uuid]
            reason = _reason(namespace, found[uuid]["error"], found[uuid]["lacks_keys"])
            self.problems.append(Problem("failing", f"{namespace.subsystem_nqn}/{namespace.nsid}", reason, since))
