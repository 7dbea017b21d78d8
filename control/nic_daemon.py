"""nvmeof-nic [-c FILE]: runs the SmartNIC agent."""

import argparse
import asyncio
import os
import signal
from pathlib import Path

from msgspec.structs import replace

from control import logs
from control.model.config import Config, GatewaySection
from control.nic import spdk
from control.startup import read_config, run_and_exit

_DEFAULT_CONFIG = Path("/etc/nvmeof-nic/nic.conf")


async def _run(config: Config) -> None:
    # Imported here so that --check works where Ceph is not installed.
    from control.api import nic
    from control.api.callers import Callers
    from control.api.proto import nic_pb2
    from control.api.server import ApiServer
    from control.nic.agent import Agent

    logs.configure(config.logs, "nic")
    listening = GatewaySection(addr=config.nic.addr, port=config.nic.port, enable_auth=config.nic.enable_auth)
    callers = Callers("nic", config.nic.allowed_clients)
    server = ApiServer(replace(config, gateway=listening), callers)
    agent = Agent(config)
    stop = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(each) for each in (agent.run(), callers.follow_this_machine())]
        nic.serve_metrics(agent, callers)
        await server.serve([nic_pb2], nic.rpc, agent)
        await stop.wait()
        for task in running:
            task.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(prog="nvmeof-nic", description="Presents Ceph volumes to a host as local disks.")
    parser.add_argument("-c", "--config", type=Path, help=f"default: {_DEFAULT_CONFIG}, if it exists")
    parser.add_argument("--check", action="store_true", help="print the settings that the file gives, and exit")
    parser.add_argument("--spdk", action="store_true", help="run the data path alone, for [nic] start_spdk = False")
    arguments = parser.parse_args()
    logs.log_to_stderr()
    config = (
        read_config(arguments.config or _DEFAULT_CONFIG) if arguments.config or _DEFAULT_CONFIG.exists() else Config()
    )
    if arguments.check:
        print(config.nic)
    elif arguments.spdk:
        try:
            command = spdk.prepare_command(config)
            os.umask(spdk.UMASK)
            os.execvp(command[0], command)
        except OSError as error:
            raise SystemExit(f"Cannot start {config.nic.tgt_path}: {error}") from None
    else:
        asyncio.run(run_and_exit(_run(config)))


if __name__ == "__main__":
    main()
