"""The rule that ends sampling."""

import math

import numpy as np
import pytest

from jaxbridge._estimators.stopping import StoppingRule


def test_from_target_se_reserves_a_tenth_of_the_variance():
    assert StoppingRule.from_target_se(0.1, 500) == pytest.approx((0.009, 500))


@pytest.mark.parametrize(
    ("variance", "num_evals_after_step", "expected"),
    [
        (0.5, 100, True),
        (math.inf, 100, True),
        (0.5, 101, False),
        (0.25, 50, False),
        (math.nan, 50, False),
    ],
)
def test_should_continue_only_above_target_and_within_budget(
    variance, num_evals_after_step, expected
):
    assert StoppingRule(0.25, 100).should_continue(variance, num_evals_after_step) == expected


@pytest.mark.parametrize(
    ("target_se", "rounding", "expected_se"),
    [(math.nan, 0, 0.02), (0.05, 0, 0.05), (0.05, 0.03, 0.04), (1.0, 0, 0.1), (0.01, 0.06, 0.03)],
    ids=["default", "requested", "less rounding", "third of the limit", "half of rounding"],
)
def test_resolve_target_each_request_returns_sampling_variance(target_se, rounding, expected_se):
    rule = StoppingRule(target_se**2, 100).resolve_target(0.02**2, np.float32(rounding))
    assert float(rule.target_variance) == pytest.approx(expected_se**2, rel=1e-5)
    assert rule.max_evals == 100
