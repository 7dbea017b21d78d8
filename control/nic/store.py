"""The card's one state file."""

import errno
import fcntl
import os
import uuid
from pathlib import Path

import msgspec

from control.model.errors import GatewayError, require
from control.nic.records import Card, Link, Volume

_FORMAT = 1
# Only while a volume is read-only: the first release would make it writable, and so must refuse the file.
_READ_ONLY_FORMAT = 2


class Store:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "volumes.json"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder = os.open(folder, os.O_RDONLY)
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._path.exists():
                self.card = msgspec.json.decode(self._path.read_bytes(), type=Card)
            else:
                self.commit(Card(_FORMAT, f"nqn.2014-08.org.nvmexpress:uuid:{uuid.uuid4()}"))
        except BlockingIOError:
            raise GatewayError(errno.EBUSY, f"Another agent is using {folder}") from None
        except (OSError, msgspec.DecodeError) as error:
            raise GatewayError(errno.EIO, f"Cannot load {self._path}: {error}") from None
        require(self.card.format in (_FORMAT, _READ_ONLY_FORMAT), f"{self._path} was written by a newer agent")

    def commit(self, card: Card) -> None:
        """Takes effect only once it would survive a power cut."""
        read_only = any(volume.read_only for volume in card.volumes.values())
        card = msgspec.structs.replace(card, format=_READ_ONLY_FORMAT if read_only else _FORMAT)
        draft = self._path.with_suffix(".new")
        try:
            with draft.open("wb") as file:
                file.write(msgspec.json.format(msgspec.json.encode(card, order="deterministic")))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
            os.fsync(self._folder)
        except OSError as error:
            raise GatewayError(errno.EIO, f"Cannot write {self._path}: {error}") from None
        self.card = card

    def change(self, **fields: object) -> None:
        self.commit(msgspec.structs.replace(self.card, **fields))

    def add(self, volume: Volume, link: Link | None) -> None:
        links = self.card.links | ({link.name: link} if link else {})
        self.change(volumes=self.card.volumes | {volume.name: volume}, links=links)

    def update(self, name: str, **fields: object) -> Volume:
        self.add(volume := msgspec.structs.replace(self.card.volumes[name], **fields), None)
        return volume

    def put_link(self, link: Link) -> None:
        self.change(links=self.card.links | {link.name: link})

    def remove(self, name: str) -> None:
        """A link goes with its last volume."""
        volumes = {key: volume for key, volume in self.card.volumes.items() if key != name}
        used = {volume.link for volume in volumes.values()}
        self.change(volumes=volumes, links={key: link for key, link in self.card.links.items() if key in used})
