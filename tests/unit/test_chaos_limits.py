"""Which limit `make chaos` holds a bystander to, and whom it lets be fenced."""

import pytest
from chaos.limits import Harm, Miss, Verdicts, Wait


def harm(monitors=True, **actions):
    result = Harm({"a", "b", "c"}, monitors=monitors)
    for gateway, action in actions.items():
        result.add(gateway, action)
    return result


@pytest.mark.parametrize(
    ("done", "served_by", "wait"),
    [
        (harm(), "ab", Wait.ELSEWHERE),
        (harm(b="kill", monitors=False), "a", Wait.ELSEWHERE),
        (harm(b="slow-link", c="drop-hosts"), "a", Wait.ELSEWHERE),
        (harm(a="kill"), "ab", Wait.LOSS),
        (harm(a="cut-hosts", b="pause"), "ac", Wait.LOSS),
        (harm(a="stop", b="slow-link"), "ac", Wait.LOSS),
        (harm(a="stop", b="slow-link"), "ab", Wait.OWN_LINK),
        (harm(a="drop-hosts"), "a", Wait.OWN_LINK),
        (harm(a="kill", b="drop-hosts"), "a", Wait.OWN_LINK),
        (harm(a="kill", monitors=False), "a", Wait.LOSS_WITHOUT_MONITORS),
        (harm(a="kill", b="kill", c="kill"), "a", Wait.LOSS_OF_ALL),
    ],
)
def test_the_class_of_a_wait(done, served_by, wait):
    assert done.wait_of(set(served_by)) is wait


@pytest.mark.parametrize("action", ["slow-link", "cut-hosts", "drop-hosts"])
def test_a_gateway_that_reaches_ceph_may_not_be_fenced(action):
    done = harm(a=action, b="cut-ceph")
    assert [done.may_be_fenced(gateway) for gateway in "abc"] == [False, True, False]


@pytest.mark.parametrize(("scale", "wait", "limit_s"), [(1, Wait.ELSEWHERE, 3), (1, Wait.LOSS, 5), (4, Wait.LOSS, 20)])
def test_a_wait_beyond_its_limit_fails(scale, wait, limit_s):
    verdicts = Verdicts(scale)
    verdicts.judge("round 1", [("host", wait, limit_s), ("other", Wait.LOSS_OF_ALL, 1000)], [])
    with pytest.raises(Miss, match="round 2: host waited"):
        verdicts.judge("round 2", [("host", wait, limit_s + 0.1)], [])


def test_keeping_going_lists_every_miss():
    verdicts = Verdicts(keep_going=True)
    verdicts.judge("round 1", [("host", Wait.LOSS, 6)], [])
    verdicts.judge("round 2", [("host", Wait.LOSS, 1)], ["a fence"])
    assert [miss.partition(":")[0] for miss in verdicts.misses] == ["round 1", "round 2"]
    assert verdicts.longest == {Wait.LOSS: (6, "round 1")}
