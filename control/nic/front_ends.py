"""Disks for a virtual machine: NVMe over vfio-user, and virtio-blk over vhost-user."""

import asyncio
import collections
import contextlib
import errno
import json
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import quoteattr

from control.model.errors import GatewayError, require
from control.nic.records import SERIAL_BYTES, FrontEnd, Volume
from control.nic.spdk import Application

MAX_NAMESPACES = 64

_MAX_SOCKET_PATH_BYTES = 107
# vfio-user can map no more than its default of 128 KiB for a command.
_TRANSPORTS = {
    "VFIOUSER": {"max_queue_depth": 1024},
    "TCP": {"max_io_size": 1 << 20, "io_unit_size": 128 << 10, "in_capsule_data_size": 16 << 10},
}
# The largest page of any host.
_BLOCKER_BYTES = 64 << 10
_LIBVIRT_QEMU = "http://libvirt.org/schemas/domain/qemu/1.0"
# libvirt hands PCI slots out from the lowest, and does not know that a vfio-user device has one.
_LIBVIRT_SLOT, _LIBVIRT_BLOCKER_SLOT = "0x18", "0x19"
_LIBVIRT_DISK = """\
<disk type="vhostuser" device="disk" snapshot="no">
  <driver name="qemu" type="raw"/>
  <source type="unix" path={path}>
    <reconnect enabled="yes" timeout="1"/>
  </source>
  <target dev="vdb" bus="virtio"/>
</disk>"""


class Host(NamedTuple):
    """The one host that a subsystem admits. Its keys are names in the keyring, by SPDK's parameter."""

    nqn: str
    key_names: dict[str, str]


class Subsystems:
    """NVMe subsystems in our application."""

    def __init__(self, app: Application) -> None:
        self._app = app
        # SPDK refuses a change to a subsystem while another has it paused.
        self._locks: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    async def find(self, name: str) -> dict[str, Any] | None:
        return next((each for each in await self._app.call("nvmf_get_subsystems") if each["nqn"] == nqn(name)), None)

    async def expose(self, name: str, volume: Volume, address: dict[str, str], host: Host | None = None) -> None:
        call, transport, nsid = self._app.call, address["trtype"], volume.disk_nsid
        async with self._locks[transport]:
            if all(each["trtype"] != transport for each in await call("nvmf_get_transports")):
                await call("nvmf_create_transport", trtype=transport, **_TRANSPORTS[transport])
        async with self._locks[nqn(name)]:
            if not (found := await self.find(name) or {}):
                identity = {"serial_number": volume.device[:SERIAL_BYTES], "model_number": "Ceph volume"}
                limits = {"max_namespaces": MAX_NAMESPACES, "allow_any_host": host is None}
                await call("nvmf_create_subsystem", nqn=nqn(name), **identity, **limits)
            if host and not found.get("hosts"):
                await call("nvmf_subsystem_add_host", nqn=nqn(name), host=host.nqn, **host.key_names)
            elif host and found["hosts"] != [{"nqn": host.nqn, **host.key_names}]:
                await call("nvmf_subsystem_set_keys", nqn=nqn(name), host=found["hosts"][0]["nqn"], **host.key_names)
            if all(each["nsid"] != nsid for each in found.get("namespaces", ())):
                ids = {"nsid": nsid, "uuid": volume.uuid, "nguid": volume.uuid.replace("-", "")}
                await call("nvmf_subsystem_add_ns", nqn=nqn(name), namespace={"bdev_name": volume.name, **ids})
            if not found.get("listen_addresses"):
                await call("nvmf_subsystem_add_listener", nqn=nqn(name), listen_address=address)

    async def delete(self, name: str) -> bool:
        """False if there was none."""
        async with self._locks[nqn(name)]:
            if found := await self.find(name):
                await self._app.call("nvmf_delete_subsystem", nqn=nqn(name))
            return bool(found)


def nqn(name: str) -> str:
    return f"nqn.2016-06.io.spdk:nic:{name}"


def _compact(options: Mapping[str, object]) -> str:
    return json.dumps(options, separators=(",", ":"))


class VirtualFrontEnds:
    def __init__(self, app: Application, subsystems: Subsystems, folder: Path) -> None:
        self._app, self._subsystems, self._folder = app, subsystems, folder

    def socket(self, volume: Volume) -> Path:
        place = self._folder / volume.device
        return place / "cntrl" if volume.front_end == FrontEnd.VFIO_USER else place

    def qemu_arguments(self, volume: Volume, **properties: str) -> list[str]:
        name, path = f"disk-{volume.device}", str(self.socket(volume))
        if volume.front_end == FrontEnd.VFIO_USER:
            device = {"driver": "vfio-user-pci", "id": name, "socket": {"type": "unix", "path": path}}
            return ["-device", _compact(device | properties)]
        chardev = f"socket,id={name},path={path.replace(',', ',,')},reconnect-ms=500"
        return ["-chardev", chardev, "-device", f"vhost-user-blk-pci,id={name},chardev={name}"]

    def migration_blocker(self, volume: Volume, **properties: str) -> list[str]:
        """More arguments, which make QEMU refuse to migrate or save a guest with a vfio-user disk.

        It would leave behind the controller's state, and what the controller wrote to memory meanwhile. Of the
        devices that it does refuse for, this is the plainest: one page of memory, which no stock driver claims.
        """
        if volume.front_end != FrontEnd.VFIO_USER:
            return []
        name = f"no-migration-{volume.device}"
        page = {"qom-type": "memory-backend-ram", "id": name, "size": _BLOCKER_BYTES}
        device = {"driver": "ivshmem-plain", "id": name, "memdev": name, "master": "off"}
        return ["-object", _compact(page), "-device", _compact(device | properties)]

    def libvirt_xml(self, volume: Volume) -> str:
        """libvirt has no element for a vfio-user device, and can only pass QEMU's arguments on."""
        if volume.front_end == FrontEnd.VFIO_USER:
            words = self.qemu_arguments(volume, addr=_LIBVIRT_SLOT)
            words += self.migration_blocker(volume, addr=_LIBVIRT_BLOCKER_SLOT)
            arguments = "".join(f"  <qemu:arg value={quoteattr(word)}/>\n" for word in words)
            return f'<qemu:commandline xmlns:qemu="{_LIBVIRT_QEMU}">\n{arguments}</qemu:commandline>'
        return _LIBVIRT_DISK.format(path=quoteattr(str(self.socket(volume))))

    async def is_plugged_in(self, volume: Volume) -> bool:
        if volume.front_end == FrontEnd.VHOST_USER:
            return bool((await self._vhost(volume)).get("sessions"))
        return bool(await self._app.call("nvmf_subsystem_get_controllers", nqn=nqn(volume.device)))

    def check_vacant(self, volume: Volume) -> None:
        """SPDK would take a live socket over. One that a dead process left behind is removed."""
        path, place = self.socket(volume), self._folder / volume.device
        require(len(bytes(path)) <= _MAX_SOCKET_PATH_BYTES, f"{path} is too long for a socket", errno.ENAMETOOLONG)
        for candidate in (place, path):
            if candidate.is_socket():
                with socket.socket(socket.AF_UNIX) as probe:
                    probe.setblocking(False)
                    dead = probe.connect_ex(str(candidate)) == errno.ECONNREFUSED
                require(dead, f"Another program is listening on {candidate}", errno.EADDRINUSE)
                candidate.unlink()
        usable = not path.exists() and (not place.exists() or (place != path and place.is_dir()))
        require(usable, f"{place} exists, and is not a disk's socket", errno.EADDRINUSE)

    async def expose(self, volume: Volume) -> None:
        if volume.front_end == FrontEnd.VHOST_USER:
            if not await self._vhost(volume):
                self.check_vacant(volume)
                disk = await self._app.bdev(volume.name)
                read_only = bool(disk and disk["driver_specific"].get("read_only"))
                await self._app.call(
                    "vhost_create_blk_controller", ctrlr=volume.device, dev_name=volume.name, readonly=read_only
                )
            return
        if not await self._subsystems.find(volume.device):
            self.check_vacant(volume)
        self.socket(volume).parent.mkdir(exist_ok=True)
        address = {"trtype": "VFIOUSER", "traddr": str(self.socket(volume).parent), "trsvcid": "0"}
        await self._subsystems.expose(volume.device, volume, address)

    async def withdraw(self, volume: Volume, device_shared: bool) -> None:
        """Call this after deleting the disk, which has already removed its namespace."""
        if volume.front_end == FrontEnd.VFIO_USER:
            if not device_shared:
                await self._subsystems.delete(volume.device)
                with contextlib.suppress(OSError, GatewayError):
                    self.check_vacant(volume)
                    self.socket(volume).parent.rmdir()
        elif await self._vhost(volume):
            # SPDK would spin until the last session ends, so no new one may begin after the check.
            self.socket(volume).unlink(missing_ok=True)
            lingers = "Its disk is gone, but the virtual machine still has the device plugged in"
            require(not (await self._vhost(volume)).get("sessions"), lingers, errno.ETXTBSY)
            await self._app.call("vhost_delete_controller", ctrlr=volume.device)

    async def _vhost(self, volume: Volume) -> dict[str, Any]:
        controllers = await self._app.call("vhost_get_controllers")
        return next((each for each in controllers if each["ctrlr"] == volume.device), {})
