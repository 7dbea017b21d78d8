"""The target's settings follow the machine, and the configuration wins."""

import pytest

from control.model.config import SpdkSection
from control.target import tuning

MIB = 1 << 20


@pytest.fixture
def tune(monkeypatch):
    def tune(cpus, **settings):
        monkeypatch.setattr(tuning, "_usable_cpus", lambda: list(range(cpus)))
        return tuning.tune(SpdkSection(**settings))

    return tune


def value_of(flag, tuned):
    return tuned.arguments[tuned.arguments.index(flag) + 1]


def test_reactors_keep_off_the_cores_given_to_librbd(tune):
    tuned = tune(4, librbd_core_mask="0x3")
    assert (value_of("-m", tuned), tuned.client_cpus) == ("[2,3]", [0, 1])
    assert value_of("-m", tune(1, librbd_core_mask="0x1")) == "[0]"


def test_extra_arguments_replace_ours(tune):
    arguments = tune(4, tgt_cmd_extra_args="--cpumask=0x1 -s 900").arguments
    assert ("-m" in arguments, arguments.count("-s"), arguments[-3:]) == (False, 1, ["--cpumask=0x1", "-s", "900"])


@pytest.mark.parametrize(("rendered", "queues"), [(7, 16), (3, 3), (64, 64)])
def test_only_cephadms_own_queue_count_reads_as_unset(tune, rendered, queues):
    tuned = tune(64, transport_tcp_options={"max_io_qpairs_per_ctrlr": rendered})
    assert tuned.transport["max_io_qpairs_per_ctrlr"] == queues


@pytest.mark.parametrize(("cpus", "ceiling", "clients"), [(2, 32, 1), (16, 32, 8), (16, 3, 3)])
def test_cluster_connections_is_a_ceiling(tune, cpus, ceiling, clients):
    assert tune(cpus, cluster_connections=ceiling).shared_clients == clients


def test_buffers_leave_half_of_a_configured_memory_size(tune):
    pools = dict(tune(16, mem_size=1024).early_calls)["iobuf_set_options"]
    total = sum(pools[f"{size}_pool_count"] * pools[f"{size}_bufsize"] for size in ("small", "large"))
    assert 500 * MIB < total <= 512 * MIB
