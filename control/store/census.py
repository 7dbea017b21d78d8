"""Which hosts are connected to each gateway. There may be thousands, so this is not in the roster, nor its object."""

import errno
import hashlib
import zlib
from collections.abc import Mapping

import msgspec

from control.model.errors import GatewayError, require
from control.model.roster import Hosts, Roster
from control.store.ceph import Cluster, Threads

_FORMAT = 1
# Both are followed by an incarnation. Gateways poll the digests, and read only the lists that they do not know.
_DIGEST = "digest."
_LIST = "list."


class _List(msgspec.Struct):
    format: int
    hosts: msgspec.Raw


def _digest(encoded: bytes) -> bytes:
    return hashlib.sha256(encoded).hexdigest().encode()


class Census:
    def __init__(self, cluster: Cluster) -> None:
        self._object = cluster.group_object("hosts")
        self._threads = Threads("census", 1)
        # By digest. Where all hosts connect to all gateways, there is one.
        self._known: dict[bytes, Hosts] = {}
        self._own: tuple[Hosts, bytes, bytes] | None = None

    async def read(self, roster: Roster) -> dict[str, Hosts]:
        """By name, the hosts of the running gateways that have listed theirs."""
        return await self._threads(lambda: self._lists(roster, self._digests()))

    async def exchange(self, roster: Roster, incarnation: str, own: Hosts) -> dict[str, Hosts]:
        """Stores our list, and then does as `read`."""
        return await self._threads(self._exchange, roster, incarnation, own)

    def _digests(self) -> dict[str, bytes]:
        return {key.removeprefix(_DIGEST): value for key, value in self._object.page(_DIGEST).items()}

    def _exchange(self, roster: Roster, incarnation: str, own: Hosts) -> dict[str, Hosts]:
        if self._own is None or self._own[0] is not own:
            listed = msgspec.Raw(msgspec.json.encode(own, order="sorted"))
            encoded = zlib.compress(msgspec.json.encode(_List(_FORMAT, listed)), level=1)
            self._own = own, encoded, _digest(encoded)
        _, encoded, digest = self._own
        digests = self._digests()
        if digests.get(incarnation) != digest:
            # If our roster is old, this drops a newcomer's list, and the newcomer stores it again.
            ended = digests.keys() - {member.incarnation for member in roster.live()}
            drop = [prefix + each for each in ended for prefix in (_DIGEST, _LIST)]
            self._object.write({}, {_DIGEST + incarnation: digest, _LIST + incarnation: encoded}, drop)
        self._known[digest] = own
        return self._lists(roster, digests | {incarnation: digest})

    def _lists(self, roster: Roster, digests: Mapping[str, bytes]) -> dict[str, Hosts]:
        found: dict[str, bytes] = {}
        for member in roster.live():
            digest = digests.get(member.incarnation)
            if digest and digest not in self._known:
                digest = self._learn(_LIST + member.incarnation)
            if digest:
                found[member.name] = digest
        self._known = {digest: self._known[digest] for digest in found.values()}
        return {name: self._known[digest] for name, digest in found.items()}

    def _learn(self, key: str) -> bytes | None:
        """Returns the list's digest, which may be newer than the one that led us here."""
        if (encoded := self._object.get(key).get(key)) is None:
            return None
        try:
            stored = msgspec.json.decode(zlib.decompress(encoded), type=_List)
            name = self._object.name
            require(stored.format == _FORMAT, f"{name} has format {stored.format}: upgrade this gateway", errno.EPROTO)
            self._known[digest := _digest(encoded)] = msgspec.json.decode(stored.hosts, type=Hosts)
        except (zlib.error, msgspec.DecodeError) as error:
            raise GatewayError(errno.EUCLEAN, f"{key} in {self._object.name} is corrupt: {error}") from None
        return digest
