"""The memory limit is found wherever the cgroup is mounted, and the queues get what it leaves."""

import pytest

from control.model.errors import GatewayError
from control.target import memory

MIB = 1 << 20


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": 64 * MIB}, 64 * MIB),
        ("0::/", {"memory.max": "max"}, None),
        ("0::/", {}, None),
        ("0::/pod/ours", {"pod/ours/memory.max": "max", "pod/memory.max": 64 * MIB, "other/memory.max": 1}, 64 * MIB),
        ("4:memory:/outside/ours\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": 64 * MIB}, 64 * MIB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": (1 << 63) - 4096}, None),
    ],
)
def test_the_limit_is_the_lowest_on_the_way_up(tmp_path, membership, files, limit):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()} | {"proc/self/cgroup": membership}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert memory.cgroup_limit(tmp_path) == limit


@pytest.mark.parametrize(
    ("limit_mib", "chosen_mib", "cache_mib", "queues_mib"),
    [(2048, None, 120, 968), (8192, None, 888, 6344), (768, None, 0, 128), (2048, 0, 0, 1088), (2048, 960, 960, 128)],
)
def test_the_cache_and_the_queues_share_what_is_left(monkeypatch, limit_mib, chosen_mib, cache_mib, queues_mib):
    monkeypatch.setattr(memory, "cgroup_limit", lambda: limit_mib * MIB)
    calls = dict(memory.budget_calls(2, 256 * MIB, 16 << 10, chosen_mib))
    assert calls["gateway_create_parent_cache"]["bytes"] == cache_mib * MIB
    assert calls["gateway_set_queue_memory"]["total_bytes"] == queues_mib * MIB


def test_a_cache_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "cgroup_limit", lambda: 2048 * MIB)
    with pytest.raises(GatewayError, match=r"parent_cache_mb is 961.*room for 960"):
        memory.budget_calls(2, 256 * MIB, 16 << 10, 961)


def test_headroom_counts_the_page_cache_as_free(tmp_path):
    stat = f"anon 1\nactive_file {4 * MIB}\ninactive_file {6 * MIB}\n"
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    for name, value in {"max": 64 * MIB, "current": 40 * MIB, "stat": stat}.items():
        (tmp_path / f"sys/fs/cgroup/memory.{name}").write_text(str(value))
    assert memory.headroom(tmp_path) == 34 * MIB
