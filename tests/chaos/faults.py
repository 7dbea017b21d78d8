"""Each fault is a generator: it breaks something, yields while that lasts, and mends it."""

import functools

from support.commands import lab_command

OSDS = 3
MENDS = {
    "kill": "start",
    "kill-target": "start",
    "stop": "start",
    "pause": "resume",
    "cut-ceph": "heal",
    "cut-hosts": "heal",
    "drop-hosts": "heal",
}


def _on_gateways(actions):
    for gateway, action in actions:
        gateway.act(action)
    yield ", ".join(f"{action} {gateway}" for gateway, action in actions)
    for gateway, action in actions:
        gateway.act(MENDS[action])


def one_gateway(action, lab, random):
    return _on_gateways([(random.choice(lab.gateways), action)])


def two_gateways(lab, random):
    return _on_gateways([(gateway, random.choice(list(MENDS))) for gateway in random.sample(lab.gateways, 2)])


def kill_all(lab, random):
    return _on_gateways([(gateway, "kill") for gateway in lab.gateways])


def one_osd(action, mend, lab, random):
    index = random.randrange(OSDS)
    lab.osd(index, action)
    yield f"{action} osd.{index}"
    lab.osd(index, mend)


def osd_out(lab, random):
    index = random.randrange(OSDS)
    lab.ceph("osd", "out", index)
    yield f"osd.{index} out"
    lab.ceph("osd", "in", index)


def mon_restart(lab, random):
    lab.mon("kill")
    yield "kill mon"
    lab.mon("start")


def pg_num(lab, random):
    count = random.choice([8, 12, 16, 24, 32])
    lab.ceph("osd", "pool", "set", lab.pool, "pg_num", count)
    yield f"pg_num {count}"


def socket_failures(lab, random):
    one_in = random.choice([50, 200, 1000])
    lab.ceph("config", "set", "osd", "ms_inject_socket_failures", one_in)
    yield f"one in {one_in} of the OSDs' socket calls fails"
    lab.ceph("config", "rm", "osd", "ms_inject_socket_failures")


def ceph_recovered(lab):
    """With a replica behind, the next OSD to fail would take the only good copy away."""
    daemons = lab_command("env", "--details")["processes"].values()
    assert sum(line[:1] == ["ceph-osd"] for line in daemons) == OSDS, "an OSD has ended"
    osds = lab.ceph_json("osd", "stat")
    if osds["num_up_osds"] < OSDS:
        return False
    states = [each["name"] for each in lab.ceph_json("pg", "stat")["pg_summary"]["num_pg_by_state"]]
    return all("active" in state and "degraded" not in state for state in states)


FAULTS = {action: functools.partial(one_gateway, action) for action in MENDS} | {
    "two-gateways": two_gateways,
    "kill-all": kill_all,
    "osd-restart": functools.partial(one_osd, "kill", "start"),
    "osd-pause": functools.partial(one_osd, "pause", "resume"),
    "osd-out": osd_out,
    "mon-restart": mon_restart,
    "pg-num": pg_num,
    "socket-failures": socket_failures,
}
