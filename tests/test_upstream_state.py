"""A cluster can change from upstream's gateway to ours, and back."""

import base64
import json
from pathlib import Path

import pytest
from cryptography.fernet import Fernet, InvalidToken
from support.credentials import KeyServer, dhchap_key, tls_key
from support.lab import MIB
from support.management import OTHER_HOST, admits, served, stored
from support.nvme import HOST_NQN, Controller

pytestmark = pytest.mark.lab(gateways=0)

NQN = "nqn.2016-06.io.spdk:swapped"
CONFIG = {"kmip.cert_dir": "/lab/shared/{server_name}"}
KEYED_NQN = "nqn.2016-06.io.spdk:keyed"


def configure(lab):
    api, address = lab.gateway.api, lab.gateway.addr
    api.create_subsystem(subsystem_nqn=NQN, enable_ha=True, max_namespaces=40, network_mask=["198.51.100.0/24"])
    api.create_listener(nqn=NQN, host_name="gw0", traddr=address, trsvcid=4420, adrfam="ipv4")
    api.create_listener(nqn=NQN, host_name="gw0", traddr=f"[{lab.gateway.addr6}]", trsvcid=4420, adrfam="ipv6")
    for host in (HOST_NQN, OTHER_HOST):
        api.add_host(subsystem_nqn=NQN, host_nqn=host)
    KeyServer(lab.shared / "keys")  # Upstream insists on its certificates.
    api.add_kmip_server_endpoints(subsystem_nqn=NQN, server_name="keys", endpoints=[{"address": "192.0.2.1"}])
    lab.rbd("namespace", "create", "rbd/tenant")
    variants = {
        1: {"trash_image": True},
        7: {"block_size": 4096, "no_auto_visible": True, "rados_namespace_name": "tenant"},
        40: {"read_only": True, "disable_auto_resize": True},
    }
    for nsid, variant in variants.items():
        image = {"rbd_pool_name": "rbd", "rbd_image_name": f"disk{nsid}", "create_image": True, "size": 8 * MIB}
        api.namespace_add(subsystem_nqn=NQN, nsid=nsid, **image, **{"block_size": 512} | variant)
    api.namespace_add_host(subsystem_nqn=NQN, nsid=7, host_nqn=HOST_NQN)
    api.namespace_set_qos_limits(subsystem_nqn=NQN, nsid=1, rw_ios_per_second=9000, r_mbytes_per_second=70)
    api.namespace_resize(subsystem_nqn=NQN, nsid=1, new_size=12)
    api.namespace_resize(subsystem_nqn=NQN, nsid=40, new_size=0)


def as_hosts_and_clients_see_it(gateway):
    seen = {}
    for host_nqn, address in ((HOST_NQN, gateway.addr), (OTHER_HOST, gateway.addr6)):
        with Controller(address, NQN, host_nqn=host_nqn, io_queues=0) as host:
            data = host.data
            seen[host_nqn] = data.serial, data.model, data.nn, data.anagrpmax, host.cntlid // 2040
            # The descriptor list has the UUID and the NGUID.
            seen[host_nqn, "namespaces"] = {
                nsid: host.identify(3, nsid).hex().rstrip("0") for nsid in host.namespaces()
            }
    seen["sizes"] = {bdev["name"]: (bdev["block_size"], bdev["num_blocks"]) for bdev in gateway.spdk("bdev_get_bdevs")}
    seen["automatic listener"] = admits(gateway.ceph_addr, NQN)
    seen["namespaces"] = sorted(gateway.cli_json("namespace", "list")["namespaces"], key=lambda each: each["nsid"])
    for namespace in seen["namespaces"]:
        namespace.pop("cluster_name", None)
    for command in (f"subsystem list -n {NQN}", "subsystem list_kmip_server_endpoints", f"host list -n {NQN}"):
        seen[command] = gateway.cli_json(*command.split())
    seen[f"host list -n {NQN}"]["hosts"].sort(key=lambda host: host["nqn"])
    return seen


def complete(gateway):
    return all(admits(address, NQN) for address in (gateway.addr, gateway.addr6, gateway.ceph_addr))


def upstreams_cipher():
    block = "".join(Path("/lab/encryption.key").read_text().split("-----")[2].split())
    return Fernet(base64.urlsafe_b64encode(base64.b64decode(block)[:32]))


def secret_tokens(lab):
    records = [json.loads(value) for key, value in stored(lab).items() if KEYED_NQN in key]
    return [base64.b64decode(each[name]) for each in records for name in ("psk", "dhchap_key") if each.get(name)]


def test_upstreams_state_opens_in_ours_and_its_secrets_are_sealed_anew(lab, guest, wait_for):
    gateway = lab.add_gateway(CONFIG, upstream=True)
    lab.disturb_cluster()  # The monitor now knows the gateway.
    configure(lab)
    keys = subsystem_key, host_key, psk = dhchap_key(), dhchap_key(), tls_key()
    gateway.api.create_subsystem(subsystem_nqn=KEYED_NQN, enable_ha=True, dhchap_key=subsystem_key)
    gateway.api.add_host(subsystem_nqn=KEYED_NQN, host_nqn=guest.host_nqn, dhchap_key=host_key, psk=psk)
    gateway.api.create_listener(nqn=KEYED_NQN, host_name="gw0", traddr=gateway.addr, trsvcid=4420, adrfam="ipv4")
    assert {upstreams_cipher().decrypt(token).decode() for token in secret_tokens(lab)} == set(keys)
    before, tokens, records = as_hosts_and_clients_see_it(gateway), secret_tokens(lab), stored(lab)

    gateway.restart(CONFIG)
    served(lab, gateway.addr, NQN).write(1, 0, bytes(512))
    assert as_hosts_and_clients_see_it(gateway) == before
    wait_for(lambda: not set(tokens) & set(secret_tokens(lab)))
    assert len(secret_tokens(lab)) == 3
    for token in secret_tokens(lab):
        with pytest.raises(InvalidToken):
            upstreams_cipher().decrypt(token)
    assert {key: value for key, value in records.items() if NQN in key}.items() <= stored(lab).items()
    assert guest.connect(gateway, KEYED_NQN, "-S", subsystem_key, check=False).returncode
    guest.connect(gateway, KEYED_NQN, "-S", host_key, "-C", subsystem_key)
    assert not gateway.api.get_status().problems


def test_our_state_opens_in_upstreams(lab, wait_for):
    gateway = lab.add_gateway(CONFIG)
    lab.disturb_cluster()
    configure(lab)
    served(lab, gateway.addr, NQN)
    before = as_hosts_and_clients_see_it(gateway)
    gateway.restart(CONFIG, upstream=True)
    wait_for(lambda: complete(gateway))
    assert as_hosts_and_clients_see_it(gateway) == before
    again = {"rbd_pool_name": "rbd", "rbd_image_name": "disk1", "block_size": 512}
    assert gateway.raw.namespace_add(subsystem_nqn=NQN, **again).status
    gateway.api.namespace_delete(subsystem_nqn=NQN, nsid=1, i_am_sure=True)
    assert lab.rbd("ls") == "disk40\n"
