"""The decoders' fuzzer and the target itself, built with AddressSanitizer and UndefinedBehaviorSanitizer."""

import json

import pytest
from support.differential import run_differential
from support.waiting import wait_for

pytestmark = pytest.mark.lab(gateways=0)


def run_program(lab, *command):
    node = lab.add_gateway(image="gateway-sanitized", command=command)
    wait_for(lambda: not node.running, f"{command[0]} to end", 200)
    last_line = node.logs().splitlines()[-1]
    assert last_line.startswith("{"), node.logs()[-4000:]
    return json.loads(last_line)


def test_the_decoders_survive_fuzzing(lab):
    summary = run_program(lab, "decoder_fuzz", "1", "3000")
    assert summary["rounds"] == 3000
    assert min(summary["answers"], summary["rejections"]) > 1000


def test_16_reactors_and_1000_osds_stay_within_their_descriptors(lab):
    """No OSD answers, so every request is left to librbd."""
    assert run_program(lab, "osd_queue_test") == {"taken": 0, "most": 2240 + 2 * 16, "left": 0}


def test_the_target_runs_clean(lab):
    target = lab.add_gateway(image="gateway-sanitized").target_pid
    run_differential(lab, seed=9, rounds=4, generations=1)
    assert lab.gateway.target_pid == target  # A finding ends it.
