"""The gateway process, from its start to its end."""

import asyncio
import contextlib
import signal

from control import logs
from control.api.callers import Callers
from control.api.cluster_callers import ClusterCallers
from control.api.metrics import serve_metrics
from control.api.server import ApiServer
from control.ha.chores import Chores
from control.ha.node import Node
from control.model.config import Config
from control.store.ceph import Threads
from control.store.stalls import StallWatch

_SIGN_OFF_SEC = 5
_LAST_EVENTS_SEC = 0.5
# More than handing over and signing off may take.
_LONGEST_STOP_SEC = 20


async def run(config: Config) -> None:
    callers = Callers("gateway", config.gateway.allowed_clients)
    # First, since holding the port is what proves that no earlier gateway is still running here.
    server = ApiServer(config, callers)
    node = await Threads("connect", 1)(Node, config)
    logs.configure(config.logs, node.name)
    await node.store.open()
    await node.bindings.open()
    # Before our entry in the service map replaces that of an upstream gateway with our name.
    await node.upstream.find_machines((await node.rosters.look()).roster)
    await node.monitor_threads(node.cluster.register_service, node.name)
    stop = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    async with asyncio.TaskGroup() as tasks:
        work = (node.bulletin.listen(), node.store.run_commits(), node.events.run(), node.serve(), Chores(node).run())
        cluster_callers = ClusterCallers(node, callers)
        watches = (callers.follow_this_machine(), cluster_callers.run(), StallWatch(node.cluster).run())
        running = [tasks.create_task(each) for each in (*work, *watches)]
        await cluster_callers.until_known()
        serve_metrics(node, callers)
        await server.start(node)
        await stop.wait()
        # The kernel then ends us and so the target, even if a call to Ceph blocks the event loop.
        signal.alarm(_LONGEST_STOP_SEC)
        await node.hand_over()
        await node.events.until_stored(_LAST_EVENTS_SEC)
        for task in running:
            task.cancel()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SIGN_OFF_SEC):
            await node.sign_off()
