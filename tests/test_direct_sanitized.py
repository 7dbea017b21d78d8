"""The target under AddressSanitizer with leak detection, and under ThreadSanitizer. `make test-sanitized` runs more."""

import pytest
from support.differential import run_differential
from support.sanitizers import add_sanitized_gateway, assert_no_findings


@pytest.mark.lab(gateways=0)
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_the_target_runs_clean_on_8_reactors(lab, sanitizer):
    gateway = add_sanitized_gateway(lab, sanitizer=sanitizer)
    assert len(gateway.spdk("framework_get_reactors")["reactors"]) == 8
    run_differential(lab, seed=9, rounds=4, generations=1)
    assert_no_findings(gateway)
