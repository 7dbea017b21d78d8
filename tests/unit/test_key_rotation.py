"""In whatever order the key files are edited, a gateway that restarts can read every secret."""

import base64
import random

import pytest

from control.model.config import GatewaySection
from control.model.records import Host, Secret, Subsystem
from control.model.state import Change, State
from control.store.secrets import Vault

NQN = "nqn.2016-06.io.spdk:keyed"


def pem(dice):
    return f"-----BEGIN PRIVATE KEY-----\n{base64.b64encode(dice.randbytes(48)).decode()}\n-----END PRIVATE KEY-----\n"


@pytest.mark.parametrize("seed", range(10))
def test_a_rotation_in_any_order_loses_no_secret(tmp_path, seed):
    dice = random.Random(seed)
    old, new, files = pem(dice), pem(dice), [tmp_path / name for name in "abc"]
    state, vaults = State().changed(Change(put=(Subsystem(NQN, "1"),))), {}

    def start(file):
        return Vault(GatewaySection(encryption_key=str(file)), lambda: [each.key_ids for each in vaults.values()])

    def work():
        nonlocal state
        for vault in dice.choices(list(vaults.values()), k=3):
            name = f"host{dice.random()}"
            host = Host.with_secrets(NQN, name, vault.seal(name, for_upstream=False), Secret(), Secret())
            state = state.changed(Change(put=(host,)))
            if dice.random() < 0.3:
                state = state.changed(vault.migration(state))
        for restarted in map(start, files):
            assert all(restarted.reveal(host.tls) == host.host_nqn for host in state.all(Host))

    for file in files:
        file.write_text(old)
        vaults[file] = start(file)
    work()
    for text in (new + old, new):
        for file in dice.sample(files, len(files)):
            file.write_text(text)
            vaults[file].reload()
            work()
        state = state.changed(vaults[files[0]].migration(state))
        assert vaults[files[0]].audit(state) == (state.scope(NQN).count(Host), [])
