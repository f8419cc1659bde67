"""The summary statistics of weights, and the check of their tail."""

import jax
import numpy as np
import pytest

from jaxbridge._numerics.weight_statistics import (
    compute_weight_statistics,
    estimate_tail_shape,
    merge_weight_statistics,
)


@pytest.mark.parametrize("shift", [0.0, 5.0, -np.inf])
def test_merge_weight_statistics_two_sets_matches_their_union(shift):
    log_weights = np.random.default_rng(0).normal(size=(2, 400)) + np.array([[shift], [0]])
    merged = jax.jit(
        lambda first, second: merge_weight_statistics(
            compute_weight_statistics(first), compute_weight_statistics(second)
        )
    )(*log_weights)
    weights = np.exp(log_weights)
    assert merged.log_mean == pytest.approx(np.log(weights.mean()), abs=1e-5)
    assert merged.squared_cv == pytest.approx(weights.var() / weights.mean() ** 2, rel=1e-4)
    np.testing.assert_allclose(merged.largest, np.sort(log_weights, None)[:-61:-1], rtol=1e-6)


def test_tail_shape_exceeds_half_only_for_infinite_variance():
    rng, shape = np.random.default_rng(0), (100, 10_000)
    is_heavy_tailed = jax.jit(
        jax.vmap(
            lambda log_weights: (
                estimate_tail_shape(compute_weight_statistics(log_weights), 0.5) > 0.5
            )
        )
    )
    assert is_heavy_tailed(0.65 * rng.exponential(size=shape)).all()  # Pareto
    assert is_heavy_tailed(2.5 * rng.normal(size=shape)).all()
    assert not is_heavy_tailed(0.2 * rng.exponential(size=shape)).any()
    assert not is_heavy_tailed(-2500 * rng.chisquare(1, shape)).any()  # a sharp likelihood
    assert not is_heavy_tailed(np.where(rng.random(shape) < 0.01, 0, -np.inf)).any()
