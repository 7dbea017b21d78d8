"""Host access in the target."""

import itertools
from collections import Counter
from typing import NamedTuple

from control.model.errors import GatewayError
from control.model.names import ANY
from control.model.records import Host, KeptHost
from control.store.secrets import Vault
from control.target.context import Context
from control.target.jobs import Job


class _Keys(NamedTuple):
    """In clear text. The field names are those of the target's parameters."""

    psk: str
    dhchap_key: str
    dhchap_ctrlr_key: str


class Hosts:
    def __init__(self, context: Context, vault: Vault) -> None:
        self._context = context
        self._vault = vault
        self._allowed: dict[tuple[str, str], _Keys] = {}
        # For each host, the names of its keys in the target's keyring.
        self._key_names: dict[tuple[str, str], dict[str, str]] = {}
        self._numbers = itertools.count()

    def job(self, nqn: str, host_nqn: str) -> Job:
        return Job(self.apply, (nqn, host_nqn))

    def closed_subsystems(self) -> set[str]:
        jobs = (job.arguments for job in self._context.jobs.failures if job.apply == self.apply)
        refused = Counter(nqn for nqn, host_nqn in jobs if (nqn, host_nqn) not in self._allowed)
        return {nqn for nqn, count in refused.items() if count == self._context.state.scope(nqn).count(Host)}

    async def apply(self, nqn: str, host_nqn: str) -> None:
        try:
            wanted = self._wanted(nqn, host_nqn)
        except GatewayError:
            # A host whose keys cannot be read must not stay in with its old ones.
            await self._become(nqn, host_nqn, None)
            raise
        await self._become(nqn, host_nqn, wanted)

    def _wanted(self, nqn: str, host_nqn: str) -> _Keys | None:
        scope = self._context.state.scope(nqn)
        if not (self._context.usable(nqn) and scope.exists and (host := scope.get(Host, host_nqn))):
            return None
        return _Keys(*map(self._vault.reveal, (host.tls, host.dhchap, host.controller or scope.subsystem.dhchap)))

    async def _become(self, nqn: str, host_nqn: str, wanted: _Keys | None) -> None:
        if (live := self._context.subsystems.get(nqn)) is None:
            return
        place = (nqn, host_nqn)
        live.members.add(self.job(*place))
        if place in self._allowed and (wanted is None or wanted.psk != self._allowed[place].psk):
            await self._remove(nqn, host_nqn)
            del self._allowed[place]
        if wanted and wanted != self._allowed.get(place):
            await self._allow(nqn, host_nqn, wanted)
            self._allowed[place] = wanted
        await self._forget_unused_keys(place, wanted)
        if wanted is None:
            live.members.discard(self.job(*place))

    async def _allow(self, nqn: str, host_nqn: str, keys: _Keys) -> None:
        call = self._context.rpc.call
        if host_nqn == ANY:
            await call("nvmf_subsystem_allow_any_host", nqn=nqn, allow_any_host=True)
            return
        names = self._key_names.setdefault((nqn, host_nqn), {})
        for key in filter(None, keys):
            if key not in names:
                name = f"key{next(self._numbers)}"
                await call("keyring_memory_add_key", name=name, key=key)
                names[key] = name
        parameters = {parameter: names[key] for parameter, key in keys._asdict().items() if key}
        if (nqn, host_nqn) in self._allowed:
            parameters.pop("psk", None)
            await call("nvmf_subsystem_set_keys", nqn=nqn, host=host_nqn, **parameters)
        else:
            await call("nvmf_subsystem_add_host", nqn=nqn, host=host_nqn, **parameters)

    async def _remove(self, nqn: str, host_nqn: str) -> None:
        if host_nqn == ANY:
            await self._context.rpc.call("nvmf_subsystem_allow_any_host", nqn=nqn, allow_any_host=False)
        else:
            keep = self._context.state.scope(nqn).get(KeptHost, host_nqn) is not None
            await self._context.rpc.call("nvmf_subsystem_remove_host", nqn=nqn, host=host_nqn, keep_connections=keep)

    async def _forget_unused_keys(self, place: tuple[str, str], used: _Keys | None) -> None:
        names = self._key_names.get(place, {})
        for key in names.keys() - set(used or ()):
            await self._context.rpc.call("keyring_memory_remove_key", name=names.pop(key))
        if not names:
            self._key_names.pop(place, None)
