"""QoS limits in the target's terms, and a subsystem's limit as the gateways share it."""

from collections.abc import Callable

from control.model.records import Limits, Namespace, Qos, Subsystem
from control.target.context import Context
from control.target.jobs import Job
from control.target.serving import Serving
from control.target.tuning import MIB

# By the field of a record: the target's name for the limit, and the field's unit in the target's.
_LIMITS = {
    "rw_ios_per_second": ("commands", 1),
    "rw_mbytes_per_second": ("bytes", MIB),
    "r_mbytes_per_second": ("read_bytes", MIB),
    "w_mbytes_per_second": ("written_bytes", MIB),
}


def rates(record: Qos | Limits | None) -> dict[str, int]:
    return {limit: rate * unit for name, (limit, unit) in _LIMITS.items() if (rate := getattr(record, name, 0))}


class SubsystemLimits:
    """Each gateway enforces the part of the limit that matches its part of the namespaces, so none asks another."""

    def __init__(self, context: Context, serving: Serving, is_open: Callable[[str], bool]) -> None:
        self._context, self._serving, self._is_open = context, serving, is_open
        # The subsystems that may have a limit in the target.
        self._applied: set[str] = set()

    def job(self, nqn: str) -> Job:
        return Job(self.apply, (nqn,))

    def review(self, nqn: str) -> None:
        subsystem = self._context.state.scope(nqn).get(Subsystem)
        if nqn in self._applied or (subsystem and subsystem.qos):
            self._context.jobs.start(self.job(nqn))

    def review_all(self) -> None:
        for nqn in self._applied:
            self.review(nqn)

    async def apply(self, nqn: str) -> None:
        scope = self._context.state.scope(nqn)
        whole = rates(scope.subsystem.qos) if scope.exists else {}
        if not whole and nqn not in self._applied:
            return
        namespaces = scope.all(Namespace)
        here = sum(each.anagrpid in self._serving.assignment.groups.get(nqn, ()) for each in namespaces)
        part = {limit: max(rate * here // max(len(namespaces), 1), 1) for limit, rate in whole.items()}
        self._applied.add(nqn)
        await self._context.rpc.call(
            "bdev_rbd_set_shared_limits",
            name=nqn,
            members=[each.bdev_name for each in namespaces if self._is_open(each.uuid.lower())],
            burst_us=self._context.config.spdk.qos_timeslice_in_usecs,
            **part,
        )
        if not whole:
            self._applied.remove(nqn)
