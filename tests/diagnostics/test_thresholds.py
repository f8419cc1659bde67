"""How a check compares its statistic with its threshold, and the message that it raises."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

import jaxbridge as jb
from jaxbridge._core.layout import Layout
from jaxbridge._diagnostics.thresholds import Check
from jaxbridge._estimators.finalize import EstimatorResult, build_estimate, finalize_estimate

LAYOUT = Layout.from_draws({"alpha": np.zeros((1, 1)), "beta": np.zeros((1, 1, 2))})

parametrize_checks = pytest.mark.parametrize(
    "check", [check for check in Check if check.statistic], ids=lambda check: check.name
)


def get_limits(check):
    """Return the options of `evaluate`, the threshold, and a value that fails it."""
    options = {"threshold": 7.0} if math.isnan(check.threshold) else {}
    threshold = options.get("threshold", check.threshold)
    return options, threshold, threshold * (1.5 if check.is_maximum else 0.5)


def get_message(result):
    raw = build_estimate(jnp.zeros(()), jnp.ones(()), result, num_evals=1, nan_fraction=0)
    with pytest.raises(ValueError) as exc_info:
        finalize_estimate(EstimatorResult(raw, "gaussian", LAYOUT), check=True)
    assert exc_info.type is (ValueError if raw.estimate.status.invalid else jb.UnreliableEstimate)
    return str(exc_info.value)


@parametrize_checks
def test_check_evaluate_fails_only_beyond_threshold(check):
    options, threshold, value = get_limits(check)
    failure = check.evaluate(value, **options)
    assert (failure.code, failure.check, failure.parameter_index) == (check.status, check, -1)
    assert check.evaluate(value, where=False, **options).code == jb.Status.OK
    for passing_value in (threshold, 2 * threshold - value, math.nan):
        assert check.evaluate(passing_value, **options).code == jb.Status.OK


@parametrize_checks
def test_check_failure_message_has_statistic_value_threshold_and_remedy(check):
    options, threshold, value = get_limits(check)
    message = get_message(check.evaluate(value, **options))
    side = "above the limit" if check.is_maximum else "below the minimum"
    assert f"The {check.statistic} is {value:g}, {side} of {threshold:g}." in message
    assert message.startswith(check.status.cause)
    assert check.remedy and message.endswith(f"{check.remedy} ({check.status})")
    assert "Parameter" not in message


@parametrize_checks
def test_check_failure_in_vector_names_first_failed_parameter(check):
    options, threshold, value = get_limits(check)
    message = get_message(check.evaluate(np.array([threshold, value, value]), **options))
    assert f"Parameter beta[0]: the {check.statistic} is {value:g}, " in message
    assert f" of {threshold:g}." in message


def test_check_failure_without_statistic_names_parameter():
    message = get_message(Check.FLAT_DIRECTION.evaluate(np.array([False, False, True])))
    assert "The parameter is beta[1]." in message
