"""A short run of `make chaos`, and proof that its checker sees what it must."""

import pytest
from chaos.checker import BLOCK, Corruption, Region, stamped
from chaos.rounds import SHAPE, Chaos


@pytest.mark.parametrize(
    ("found", "complaint"),
    [
        (stamped(1, 1000, 4), "an intact generation 4"),
        (stamped(1, 1001, 5), "block 1001"),
        (stamped(2, 1000, 5), "namespace 2"),
        (stamped(1, 1000, 5)[:512] + stamped(1, 1000, 4)[512:], "a damaged generation 5"),
        (bytes(BLOCK), "zeros"),
    ],
    ids=["stale", "misplaced", "other namespace", "torn", "lost"],
)
def test_the_checker_refuses(found, complaint):
    region = Region(1, 0)
    region.generations[1000] = 5
    region.check(1000, 1, stamped(1, 1000, 5), "a path")
    with pytest.raises(Corruption, match=f"holds .*{complaint}.*, not"):
        region.check(1000, 1, found, "a path")


@pytest.mark.lab(**SHAPE)
def test_nothing_acknowledged_is_lost(lab):
    chaos = Chaos(lab, seed=1)
    for number, fault in enumerate(["kill", "pause", "cut-ceph", "osd-restart"], 1):
        chaos.play(number, fault)

    # The checker is live: a block changed behind its back fails the run.
    writer = chaos.writers[0]
    writer.ending.set()
    writer.join()
    chaos.host.write(writer.region.nsid, writer.region.first, b"x" * BLOCK)
    with pytest.raises(Corruption):
        chaos.verify()
