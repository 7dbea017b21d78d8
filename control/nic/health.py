"""Each volume's present state, as SPDK sees it."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Any

from control.model.errors import GatewayError
from control.nic import images
from control.nic.agent import Agent
from control.nic.paths import path_of
from control.nic.records import Path, Phase, Volume

_ANSWER_SEC = 5
_USABLE = ("optimized", "non_optimized")


@dataclass
class Health:
    volume: Volume
    state: str = "ok"
    reason: str = ""
    # SPDK's description of the block device that the host uses.
    disk: dict[str, Any] = field(default_factory=dict)
    # The state of each path, and why if it is missing.
    paths: dict[Path, tuple[str, str]] = field(default_factory=dict)


async def examine(agent: Agent, volumes: list[Volume]) -> list[Health]:
    try:
        async with asyncio.timeout(_ANSWER_SEC):
            for paths in agent.initiators:
                with contextlib.suppress(GatewayError):
                    await paths.observe()
            return await asyncio.gather(*(_examine(agent, volume) for volume in volumes))
    except TimeoutError:
        return [Health(volume, "down", f"SPDK has not answered in {_ANSWER_SEC} s") for volume in volumes]


async def _examine(agent: Agent, volume: Volume) -> Health:
    health, app = Health(volume), agent.volumes.paths(volume).app
    failure, stall = agent.failure(volume.name), ""
    try:
        base = volume.uuid and await app.bdev(volume.uuid)
        health.disk = (base if volume.runs_in_snap else await app.bdev(volume.name)) or {}
        if volume.image:
            image = base and (await app.call("bdev_rbd_get_images", name=images.bdev_name(volume)))[0]
            stall = (
                image["error"] or ("" if image["serving"] else "Its lock is not held") if image else "It is not open"
            )
        else:
            health.paths = _paths(agent, volume, base or {})
            stall = "" if any(state == "active" for state, _ in health.paths.values()) else "No path serves it"
    except GatewayError as error:
        failure = error
    missing = [str(path) for path, (state, _) in health.paths.items() if state == "missing"]
    if volume.phase != Phase.ATTACHED:
        health.state, health.reason = volume.phase, str(failure or "")
    elif failure or not health.disk or agent.busy(volume.name):
        health.state, health.reason = "down", str(failure or "It is being set up")
    elif stall:
        health.state, health.reason = "waiting", stall
    elif missing:
        health.state, health.reason = "degraded", f"No path through {', '.join(missing)}"
    return health


def _paths(agent: Agent, volume: Volume, base: dict[str, Any]) -> dict[Path, tuple[str, str]]:
    initiator, link = agent.volumes.paths(volume), agent.store.card.links.get(volume.link)
    holders = base.get("driver_specific", {}).get("nvme", ())
    ana = {path_of(each["trid"]): each["ns_data"].get("ana_state", _USABLE[0]) for each in holders}
    states = {}
    for path in sorted(link.paths if link else ()):
        if not initiator.connected(volume.link, path):
            states[path] = "missing", initiator.failure(volume.link, path) or "Connecting"
        elif path not in ana:
            states[path] = "missing", "The gateway does not offer this namespace"
        else:
            states[path] = "active" if ana[path] in _USABLE else "standby", ""
    return states
