"""The seeded differential test: see support/differential.py."""

import pytest
from support.differential import run_differential


def test_matches_the_model_and_librbd(lab):
    run_differential(lab, seed=1, rounds=6, generations=2)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2, 8))
def test_matches_the_model_and_librbd_at_length(lab, seed):
    run_differential(lab, seed, rounds=18, generations=3)
