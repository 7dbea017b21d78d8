"""Hosts' commands that wait, and what for. The target is sampled, so a command pays nothing for this."""

import time
from collections import Counter, deque
from dataclasses import dataclass
from urllib.parse import unquote

from control.model.records import Namespace, Qos
from control.model.roster import Problem
from control.target.context import Context

_SLOW_MS = 250
_STUCK_MS = 5000
# A namespace is slow or throttled if it was so in most of the last samples.
_SAMPLES = 5
_MOST_SAMPLES = 3
# Of each kind, since the roster holds them.
MOST_NAMED = 10
_AWAITED = {"takeover": "the takeover of its image", "lease": "the OSD that holds this gateway's heartbeat"}
_LIMITS = {
    "rw_ios_per_second": "IOPS",
    "rw_mbytes_per_second": "MiB/s",
    "r_mbytes_per_second": "MiB/s of reads",
    "w_mbytes_per_second": "MiB/s of writes",
}


@dataclass(frozen=True)
class InFlight:
    """The commands of one namespace, host or OSD. All but their number is of the oldest."""

    commands: int
    age_ms: int
    # "ceph", "room", "limit", "takeover" or "lease".
    waits_for: str
    # The primary of its object, or -1 where the direct path does not know that.
    osd: int
    bdev_name: str
    host_nqn: str

    @property
    def uuid(self) -> str:
        return self.bdev_name.removeprefix("bdev_").lower()


def _kind(samples: list[InFlight], still_waits: bool) -> tuple[str, InFlight] | None:
    """What is wrong with a namespace that had these waits lately, and the one that shows it best."""
    latest = samples[-1]
    if still_waits and latest.waits_for == "room":
        return "full", latest
    if still_waits and latest.waits_for != "limit" and latest.age_ms >= _STUCK_MS:
        return "stuck", latest
    samples = [each for each in samples if each.waits_for != "room"]
    if len(samples) < _MOST_SAMPLES:
        return None
    causes = Counter((each.waits_for, each.osd) for each in samples)
    typical = max(samples, key=lambda each: causes[each.waits_for, each.osd])
    return "throttled" if typical.waits_for == "limit" else "slow", typical


class Waits:
    def __init__(self, context: Context) -> None:
        self._context = context
        # Each by UUID.
        self._samples: deque[dict[str, InFlight]] = deque(maxlen=_SAMPLES)
        self._since: dict[tuple[str, str], int] = {}
        self.problems: list[Problem] = []
        self.sampled = time.monotonic()

    async def in_flight(self, by: str, nqn: str = "", age_ms: int = 0) -> list[InFlight]:
        rows = await self._context.rpc.call("gateway_get_in_flight", by=by, nqn=nqn, age_ms=age_ms)
        return [InFlight(**row | {"host_nqn": unquote(row["host_nqn"])}) for row in rows]

    async def sample(self) -> None:
        latest = {each.uuid: each for each in await self.in_flight("namespace", age_ms=_SLOW_MS)}
        self._samples.append(latest)
        self.sampled = time.monotonic()
        found = {}
        for uuid in set().union(*self._samples):
            samples = [sample[uuid] for sample in self._samples if uuid in sample]
            if uuid in self._context.state.by_uuid and (verdict := _kind(samples, uuid in latest)):
                found[verdict[0], uuid] = verdict[1]
        # A problem keeps its start, or each sample would change the roster.
        now = time.time()
        self._since = {key: self._since.get(key, int(now - wait.age_ms / 1000)) for key, wait in found.items()}
        self.problems = self._describe(found)

    def _describe(self, found: dict[tuple[str, str], InFlight]) -> list[Problem]:
        problems = []
        named: Counter[str] = Counter()
        for since, (kind, uuid) in sorted((since, key) for key, since in self._since.items()):
            named[kind] += 1
            if named[kind] <= MOST_NAMED:
                namespace = self._context.state.by_uuid[uuid]
                reason = self._reason(kind, namespace, found[kind, uuid])
                problems.append(Problem(kind, f"{namespace.subsystem_nqn}/{namespace.nsid}", reason, since))
            elif named[kind] == MOST_NAMED + 1:
                problems.append(Problem(kind, "more", "So are more namespaces: `nvmeof-cli top` shows all", since))
        return problems

    def _reason(self, kind: str, namespace: Namespace, wait: InFlight) -> str:
        pool = namespace.rbd_data_pool_name or namespace.rbd_pool_name
        if kind == "full":
            return f"Writes to {namespace.image} wait, since pool {pool} is full: free some space, or raise its quota"
        if kind == "throttled":
            qos = self._context.state.scope(namespace.subsystem_nqn).get(Qos, namespace.nsid)
            limits = [f"{rate} {unit}" for name, unit in _LIMITS.items() if (rate := getattr(qos, name, 0))]
            return f"I/O to {namespace.image} waits for its QoS limit" + (f" of {', '.join(limits)}" if limits else "")
        osd = f"osd.{wait.osd}" if wait.osd >= 0 else "an OSD"
        awaited = _AWAITED.get(wait.waits_for, f"{osd} in pool {pool}")
        if kind == "stuck":
            return f"I/O to {namespace.image} is stuck: it waits for {awaited}"
        return f"I/O to {namespace.image} is slow: it waits over {_SLOW_MS} ms for {awaited}"
