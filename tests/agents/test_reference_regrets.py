"""The stored regrets are those of the program that claims to have written them."""

import math

import pytest
from reference_regrets import CASES, measure, stored


@pytest.mark.parametrize("case", CASES)
def test_a_few_fresh_runs_agree_with_the_stored_figure(case):
    fresh, (mean, error) = measure(case, runs=150, seed=100), stored(case)
    assert abs(fresh["mean"] - mean) < 4 * math.hypot(fresh["standard_error"], error)
