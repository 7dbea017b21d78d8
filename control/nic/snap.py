"""Disks on a BlueField's PCI functions, through SNAP 4. Untried on hardware: see docs/smartnic.md."""

import asyncio
import contextlib
import errno
from collections.abc import Collection
from typing import Any

from control.model.config import NicSection
from control.model.errors import GatewayError, require
from control.nic.records import FrontEnd, Volume
from control.nic.spdk import Application
from control.target.rpc import TargetError

_KINDS = {FrontEnd.SNAP_NVME: "NVME", FrontEnd.SNAP_VIRTIO_BLK: "VBLK"}
# What a function shows until the host has enumerated it.
_NO_ADDRESS = "00:00.0"


class Snap:
    def __init__(self, config: NicSection, app: Application) -> None:
        self._config, self._app = config, app
        self._lock = asyncio.Lock()
        self._resumed: set[str] = set()

    async def functions(self, front_end: FrontEnd) -> dict[str, dict[str, Any]]:
        """By PCI address, each physical function before its virtual ones."""
        listed = await self._app.call("emulation_function_list", all=True)
        physical = [each for each in listed if each["emulation_type"] == _KINDS[front_end]]
        every = (function for each in physical for function in (each, *(each.get("vfs") or ())))
        return {function["pci_bdf"]: function for function in every if function["pci_bdf"] != _NO_ADDRESS}

    async def namespaces(self) -> dict[int, dict[str, Any]] | None:
        """None if there is no subsystem yet."""
        for subsystem in await self._app.call("nvme_subsystem_list"):
            if subsystem["nqn"] == self._config.snap_nqn:
                return {each["nsid"]: each for each in subsystem.get("namespaces") or ()}
        return None

    async def expose(self, volume: Volume, bdev: str) -> None:
        async with self._lock:
            function = (await self.functions(volume.front_end)).get(volume.device)
            if function is None:
                raise GatewayError(errno.ENXIO, f"SNAP does not list function {volume.device}")
            if volume.front_end == FrontEnd.SNAP_NVME:
                await self._expose_namespace(volume, bdev, function.get("ctrl_id", ""))
            elif function.get("ctrl_id"):
                require(await self._is_our_virtio(volume, function), f"{volume.device} is in use", errno.EADDRINUSE)
            else:
                place = {"vhca_id": function["vhca_id"]}
                await self._app.call("virtio_blk_controller_create", **place, bdev=bdev, vblk_id=volume.serial)

    async def withdraw(self, volume: Volume, device_shared: bool) -> None:
        async with self._lock:
            function = (await self.functions(volume.front_end)).get(volume.device, {})
            if volume.front_end == FrontEnd.SNAP_NVME:
                await self._withdraw_namespace(volume, function.get("ctrl_id", ""), device_shared)
            elif await self._is_our_virtio(volume, function):
                await self._app.call("virtio_blk_controller_destroy", ctrl_id=function["ctrl_id"], force=True)

    async def _is_our_virtio(self, volume: Volume, function: dict[str, Any]) -> bool:
        wanted = function.get("ctrl_id"), volume.serial
        return any(
            (each["ctrl_id"], each["vblk_id"]) == wanted for each in await self._app.call("virtio_blk_controller_list")
        )

    async def _expose_namespace(self, volume: Volume, bdev: str, controller: str) -> None:
        call, nqn, nsid = self._app.call, self._config.snap_nqn, volume.disk_nsid
        if (namespaces := await self.namespaces()) is None:
            await call("nvme_subsystem_create", nqn=nqn)
        if namespace := (namespaces or {}).get(nsid):
            require(namespace["uuid"] == volume.uuid, f"SNAP's namespace {nsid} is another's", errno.EADDRINUSE)
            if controller in _controllers(namespace):
                if controller not in self._resumed:
                    # An earlier agent may have ended just before this step. A running controller may refuse it.
                    with contextlib.suppress(TargetError):
                        await self._resume(controller)
                return
        else:
            await call("nvme_namespace_create", nqn=nqn, nsid=nsid, uuid=volume.uuid, bdev_type="spdk", bdev_name=bdev)
        running = any(controller in _controllers(each) for each in (namespaces or {}).values())
        if not controller:
            created = await call("nvme_controller_create", nqn=nqn, pci_bdf=volume.device, suspended=True)
            controller = created["ctrl_id"]
        await call("nvme_controller_attach_ns", ctrl_id=controller, nsid=nsid)
        if not running:
            await self._resume(controller)

    async def _resume(self, controller: str) -> None:
        await self._app.call("nvme_controller_resume", ctrl_id=controller)
        self._resumed.add(controller)

    async def _withdraw_namespace(self, volume: Volume, controller: str, device_shared: bool) -> None:
        namespaces = await self.namespaces() or {}
        if namespaces.get(volume.disk_nsid, {}).get("uuid") != volume.uuid:
            return
        if controller in _controllers(namespaces.pop(volume.disk_nsid)):
            await self._app.call("nvme_controller_detach_ns", ctrl_id=controller, nsid=volume.disk_nsid)
        if controller and not device_shared and all(controller not in _controllers(ns) for ns in namespaces.values()):
            await self._app.call("nvme_controller_destroy", ctrl_id=controller, force=True)
        await self._app.call("nvme_namespace_destroy", nqn=self._config.snap_nqn, nsid=volume.disk_nsid)


def _controllers(namespace: dict[str, Any]) -> Collection[str]:
    return [each["ctrl_id"] for each in namespace.get("controllers") or ()]
