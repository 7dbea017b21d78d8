"""The Ceph cluster, laid out so that a fault can hit one pool and spare another."""

import json

from support.coded import CODED_POOLS, create_coded_pool
from support.commands import ask_admin_socket, lab_command

OSDS = 3  # Those that faults hit. One more holds the bystanders' pool, and nothing else.
SECURE_OSD = 1  # It insists on secure mode, so a write that is resent to or from it changes mode.
BYSTANDERS_POOL, NEIGHBOURS_POOL = "bystanders", "neighbours"
TICKET_LIFE_S = 60
SETTINGS = {
    "auth_mon_ticket_ttl": TICKET_LIFE_S,
    "auth_service_ticket_ttl": TICKET_LIFE_S,
    # Each round waits for the PGs' states, and some for a quota to act.
    "mgr_stats_period": 1,
    "mgr_tick_period": 1,
    "mon_tick_interval": 1,
}


class Cluster:
    def __init__(self, lab):
        self.lab = lab
        lab.disturb_cluster()
        for name, value in SETTINGS.items():
            self.command("config set", who="global", name=name, value=str(value))
        self.command("config set", who=f"osd.{SECURE_OSD}", name="ms_service_mode", value="secure")
        for index in range(OSDS):
            self.command("osd crush set", id=index, weight=1.0, args=["root=default", "host=shared"])
        self.command("osd crush set", id=OSDS, weight=1.0, args=["root=apart", "host=own"])
        # Each root has one host, so these pools have one OSD for each PG, however many replicas they want.
        for pool, root in ((BYSTANDERS_POOL, "apart"), (NEIGHBOURS_POOL, "default")):
            self.command("osd crush rule create-replicated", name=pool, root=root, type="host")
            self.command("osd pool create", pool=pool, pg_num=1, pool_type="replicated", rule=pool, size=1)
            self.command("osd pool application enable", pool=pool, app="rbd")
        for pool in CODED_POOLS:
            create_coded_pool(lab, pool)

    def command(self, prefix, manager=False, **arguments):
        """Asks the monitor or the manager, without the time that `ceph` takes to start."""
        ask = self.lab.rados.mgr_command if manager else self.lab.rados.mon_command
        request = json.dumps({"prefix": prefix, "format": "json"} | arguments)
        status, output, message = ask(request, b"")
        assert status == 0, f"{prefix}: {message}"
        # `osd blocklist ls` prints a second document, for address ranges.
        return json.JSONDecoder().raw_decode(output.decode().lstrip())[0] if output.strip() else None

    def set_pool(self, pool, name, value):
        self.command("osd pool set", pool=pool, var=name, val=str(value), yes_i_really_mean_it=True)

    def is_full(self, pool):
        (found,) = (each for each in self.command("osd dump")["pools"] if each["pool_name"] == pool)
        return "full_quota" in found["flags_names"]

    def primary(self, pool, name):
        """The OSD that takes an object's requests, or -1."""
        return self.command("osd map", pool=pool, object=name)["acting_primary"]

    def direct_modes(self, index):
        """Of the direct path's connections to an OSD. No other client announces two addresses."""
        listed = self.lab.ceph_json("tell", f"osd.{index}", "messenger", "dump", "client")["messenger"]["connections"]
        direct = [each["async_connection"] for each in listed if len(each["addrvec"]) == 2]
        return {each["protocol"]["v2"]["con_mode"] for each in direct}

    def blocklist(self):
        return {entry["addr"] for entry in self.command("osd blocklist ls")}

    def pgs(self):
        """As their primaries last told the manager."""
        return self.command("pg dump", manager=True, dumpcontents=["pgs"])["pg_stats"]

    def pg_states(self):
        return [pg["state"] for pg in self.pgs()]

    def ask_osd(self, index, prefix, **arguments):
        return ask_admin_socket(f"/lab/ceph/ceph-osd.{index}.asok", prefix, **arguments)

    def track_ops(self):
        """The lab's OSDs start without a list of their requests, which the evidence of a hang needs."""
        for index in range(OSDS + 1):
            self.ask_osd(index, "config set", var="osd_enable_op_tracker", val=["true"])

    def _is_current(self, pg, osds):
        """The manager keeps a PG's last report through a restart of its OSDs, and through a move."""
        acting = self.command("pg map", pgid=pg["pgid"])["acting"]
        started = [osd["up_from"] for osd in osds if osd["osd"] in acting]
        return pg["acting"] == acting and pg["reported_epoch"] >= max(started, default=0)

    def has_recovered(self):
        """With a replica behind, the next OSD to fail would take the only good copy away. Merges may go on."""
        daemons = lab_command("env", "--details")["processes"].values()
        assert sum(line[:1] == ["ceph-osd"] for line in daemons) == OSDS + 1, "an OSD has ended"
        osd_map, pgs = self.command("osd dump"), self.pgs()
        pools, osds = osd_map["pools"], osd_map["osds"]
        return (
            all(osd["up"] for osd in osds)
            and all(pool["pg_num"] >= pool["pg_num_target"] for pool in pools)
            and len(pgs) == sum(pool["pg_num"] for pool in pools)
            and all("active" in pg["state"] and "degraded" not in pg["state"] for pg in pgs)
            and all(self._is_current(pg, osds) for pg in pgs)
        )
