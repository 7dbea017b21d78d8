"""The seeded differential test: see support/differential.py."""

import dataclasses
import itertools

import pytest
from support.coded import CODED_POOLS, create_coded_pool
from support.differential import LAYOUTS, run_differential
from support.waiting import wait_for


def test_matches_the_model_and_librbd(lab):
    run_differential(lab, seed=1, rounds=4, generations=3)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2, 8))
def test_matches_the_model_and_librbd_at_length(lab, seed):
    lab.ceph("osd", "pool", "create", "second")
    lab.rbd("pool", "init", "second")
    pools = itertools.cycle([lab.pool, "second", "second"])
    layouts = [dataclasses.replace(each, pool=next(pools)) for each in LAYOUTS[seed % 4 :] + LAYOUTS]
    run_differential(lab, seed, rounds=14, generations=5, layouts=layouts)


@pytest.mark.long
@pytest.mark.lab(osds=3, store="bluestore")
@pytest.mark.parametrize("step", [1, -1], ids=["coded-first", "optimized-first"])
def test_erasure_coded_pools_with_a_shard_down(lab, step):
    """Each kind of pool has a generation with all its shards, and one that starts as an OSD dies."""
    pools = itertools.cycle([create_coded_pool(lab, pool) for pool in CODED_POOLS[::step]])
    generation = itertools.count(1)

    def lose_a_shard():
        if next(generation) == 2:
            lab.osd(1 + step, "kill")

    layouts = [dataclasses.replace(each, data_pool=next(pools)) for each in LAYOUTS]
    run_differential(lab, seed=20 + step, rounds=4, generations=4, layouts=layouts, between=lose_a_shard)
    wait_for(lambda: "active+undersized+degraded" in lab.ceph("pg", "ls-by-pool", CODED_POOLS[0]), "a degraded PG")
