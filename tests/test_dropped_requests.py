"""An OSD that drops a client's requests without a word holds them up for a while, and not for good."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support.direct import BLOCK, OBJECT, Disk
from support.waiting import wait_for

POOL = "merging"
OLD, NEW = b"o" * BLOCK, b"n" * BLOCK


class MergingPool:
    """Has two PGs, on an OSD that holds nothing else."""

    def __init__(self, lab):
        self.lab = lab
        # The merge has to be over before the gateway gives its connection up.
        for name in ("mgr_stats_period", "mgr_tick_period", "mon_tick_interval"):
            lab.ceph("config", "set", "global", name, 1)
        lab.ceph("config", "set", "mon", "paxos_propose_interval", 0.05)
        # Ceph merges nothing while a pool is degraded.
        lab.ceph("osd", "pool", "set", lab.pool, "size", 1, "--yes-i-really-mean-it")
        lab.ceph("osd", "crush", "set", "osd.1", 1, "root=apart", "host=own")
        lab.ceph("osd", "crush", "rule", "create-replicated", POOL, "apart", "host")
        lab.ceph("osd", "pool", "create", POOL, 2, 1, "replicated", POOL, "--size=1", "--yes-i-really-mean-it")
        lab.ceph("osd", "pool", "application", "enable", POOL, "rbd")

    def await_pgs(self, count, state):
        def reached():
            states = [pg["state"] for pg in self.lab.ceph_json("pg", "ls-by-pool", POOL).get("pg_stats", [])]
            return len(states) == count and all(state in each for each in states)

        wait_for(reached, f"{count} PGs that are {state}", 90, interval_s=0.5)

    def set(self, name, value):
        self.lab.ceph("osd", "pool", "set", POOL, name, value, "--yes-i-really-mean-it")

    def is_in_second_pg(self, name):
        return self.lab.ceph_json("osd", "map", POOL, name)["pgid"].endswith(".1")

    @contextlib.contextmanager
    def backoffs_going_stale(self, gateway):
        """The second PG turns away what the gateway sends meanwhile, and is merged before the gateway hears of that."""
        self.set("size", 2)
        self.set("min_size", 2)
        self.await_pgs(2, "peered")
        (address,) = self.lab.ceph_json("osd", "find", 1)["addrs"]["addrvec"]
        rule = f"tcp sport {address['addr'].rpartition(':')[2]} drop"
        gateway.on_node("nft", f"table inet held {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}")
        try:
            yield
            self.set("size", 1)
            self.set("pg_num", 1)
            self.await_pgs(1, "active+clean")
        finally:
            gateway.on_node("nft", "delete table inet held")

    def split(self):
        self.set("pg_num", 2)
        self.await_pgs(2, "active+clean")


@pytest.mark.long
@pytest.mark.lab(osds=2, config={"spdk.direct_path": False})
def test_a_placement_group_that_is_merged_under_a_backoff_serves_again_after_a_split(lab):
    pool = MergingPool(lab)
    lab.rbd("create", "--size=16M", f"--object-size={OBJECT}B", f"--data-pool={POOL}", "image")
    with lab.image("image") as image:
        prefix = image.block_name_prefix()
    offset = OBJECT * next(number for number in range(64) if pool.is_in_second_pg(f"{prefix}.{number:016x}"))
    disk = Disk(lab, "image")
    disk.write(offset, OLD)
    # The control plane's turn comes with a name that is looked up in that PG.
    name = next(name for number in range(64) if pool.is_in_second_pg(f"rbd_id.{(name := f'absent{number}')}"))

    def look_for_image():
        fields = {"subsystem_nqn": disk.export.nqn, "rbd_pool_name": POOL, "rbd_image_name": name, "block_size": BLOCK}
        return lab.gateway.raw.namespace_add(timeout=120, **fields).status

    answer = look_for_image()
    with ThreadPoolExecutor() as threads:
        with pool.backoffs_going_stale(lab.gateway):
            waiting = [disk.start_write(offset, OLD), threads.submit(look_for_image)]
        assert not wait(waiting, 90).not_done
        pool.split()

        write, lookup = waiting = [disk.start_write(offset, NEW), threads.submit(look_for_image)]
        assert not wait(waiting, 5).done, "this Ceph does not drop them"
        assert not wait(waiting, 60).not_done
    write.result().check()
    assert lookup.result() == answer
    assert disk.read(offset, BLOCK) == NEW
    assert lab.gateway.spdk("gateway_get_osd_events")["librados_stalled"] >= 1
