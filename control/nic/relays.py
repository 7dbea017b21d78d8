"""Hands disks of our application to SNAP, over NVMe/TCP on loopback.

Any process on the card can reach that port, or take it while our application is down. So each side proves itself to
the other by DH-HMAC-CHAP, with keys that the agent makes for the volume.
"""

import base64
import errno
import os
import secrets
import uuid
import zlib
from pathlib import Path

from msgspec.structs import replace

from control.model.config import NicSection
from control.model.errors import GatewayError
from control.nic import front_ends
from control.nic.front_ends import Host, Subsystems
from control.nic.paths import FOR_EVER
from control.nic.records import Volume
from control.nic.spdk import Application
from control.target.rpc import TargetError

_ROLES = ("dhchap_key", "dhchap_ctrlr_key")


class Relays:
    def __init__(
        self, config: NicSection, own: Application, snap: Application, subsystems: Subsystems, host_nqn: str
    ) -> None:
        self._own, self._snap, self._subsystems, self._host_nqn = own, snap, subsystems, host_nqn
        self._port = config.snap_relay_port
        # SNAP takes keys from files alone, and sees key_dir. No client of the API can name a file in this folder.
        self._folder = Path(config.key_dir, ".relay").absolute()

    async def open(self, volume: Volume) -> str:
        """Returns SNAP's name for the disk."""
        name = _name(volume)
        try:
            keys = await self._load_keys(self._snap, volume)
        except TargetError:
            cause = f"SNAP cannot read the relay's keys: it must see {self._folder}, and run as the agent's user"
            raise GatewayError(errno.ENOKEY, cause) from None
        host = Host(self._host_nqn, await self._load_keys(self._own, volume))
        address = {"trtype": "TCP", "adrfam": "ipv4", "traddr": "127.0.0.1", "trsvcid": str(self._port)}
        # SNAP may also see the namespace beneath, through a link that other volumes use, and UUIDs must differ.
        relayed = replace(volume, disk_nsid=1, uuid=str(uuid.uuid5(uuid.UUID(volume.uuid), "relay")))
        await self._subsystems.expose(name, relayed, address, host)
        if not await self._snap.bdev(f"{name}n1"):
            peers = {"subnqn": front_ends.nqn(name), "hostnqn": self._host_nqn}
            await self._snap.call("bdev_nvme_attach_controller", name=name, **address, **peers, **keys, **FOR_EVER)
        elif not await self._connected_with(keys):
            # It dates from an agent that made no keys, or the files were lost. Detaching would remove the host's disk.
            await self._snap.call("bdev_nvme_set_keys", name=name, **keys)
        return f"{name}n1"

    async def close(self, volume: Volume) -> None:
        name = _name(volume)
        await self._snap.remove("bdev_nvme_detach_controller", name=name)
        await self._subsystems.delete(name)
        for app in (self._snap, self._own):
            await app.remove_keys(_key_prefix(volume))
        try:
            for role in _ROLES:
                if (file := self._file(volume, role)).exists():
                    file.unlink()
        except OSError as error:
            raise GatewayError(errno.EIO, f"Cannot remove the relay's keys: {error}") from None

    async def _connected_with(self, keys: dict[str, str]) -> bool:
        """The keyring holds one reference to a key, and a controller that was attached with it holds another."""
        held = {key["name"] for key in await self._snap.call("keyring_get_keys") if key["refcnt"] > 1}
        return held.issuperset(keys.values())

    def _file(self, volume: Volume, role: str) -> Path:
        return self._folder / f"{volume.name}.{role}"

    async def _load_keys(self, app: Application, volume: Volume) -> dict[str, str]:
        """Returns their names in the application's keyring."""
        names = {}
        for role in _ROLES:
            file = self._file(volume, role)
            names[role] = await app.load_key(f"{_key_prefix(volume)}.{role}", _read_or_make_key(file), file)
        return names


def _name(volume: Volume) -> str:
    return f"relay:{volume.name}"


def _key_prefix(volume: Volume) -> str:
    """Without a colon, which in a key's name would select a keyring."""
    return f"relay.{volume.name}"


def _read_or_make_key(file: Path) -> str:
    try:
        if not file.exists():
            secret = secrets.token_bytes(32)
            checked = secret + zlib.crc32(secret).to_bytes(4, "little")
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = file.with_name(f"{file.name}.new")
            # SPDK refuses a key file that others may read.
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as output:
                output.write(f"DHHC-1:00:{base64.b64encode(checked).decode()}:")
                output.flush()
                os.fsync(output.fileno())
            draft.replace(file)
        return file.read_text()
    except OSError as error:
        raise GatewayError(errno.ENOKEY, f"Cannot keep the relay's keys in {file.parent}: {error.strerror}") from None
