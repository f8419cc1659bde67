"""`Estimate.from_logml`, and the sum of an estimate and a constant."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from normals import gaussian_stage, log_gamma, log_gammas

import jaxbridge as jb

ESTIMATE = jb.Estimate.from_logml(-17.0, 0.1)


def test_from_logml_carries_error_into_bayes_factor(precision):
    factor = jb.bayes_factor(jb.Estimate.from_logml(-100_000.001, 0.3), ESTIMATE - 99_983)
    assert (factor.log_bf, factor.se) == pytest.approx((-0.001, 0.1**0.5))
    assert repr(ESTIMATE) == "Estimate(logml=-17.00 ± 0.10, method='external', num_evals=0)"
    assert jb.Estimate.from_logml(3).se == 0


@pytest.mark.parametrize("arguments", [(np.nan, 0.0), (np.inf, 0.0), (0.0, -1.0), (0.0, np.nan)])
def test_from_logml_with_invalid_value_raises_or_gives_nan(arguments):
    with pytest.raises(ValueError, match=r"^(logml|se) is "):
        jb.Estimate.from_logml(*arguments)
    for function in (jb.Estimate.from_logml, jax.jit(jb.Estimate.from_logml)):
        batch = function(*np.array([arguments, (1.0, 0.5)]).T)
        assert batch.reliable.tolist() == [False, True]
        np.testing.assert_array_equal(batch.logml, [np.nan, 1])


@pytest.mark.parametrize("convert", [int, float, np.float32, np.asarray, jnp.asarray])
def test_shift_by_any_scalar_changes_only_logml(convert, precision):
    constant = convert(2)
    for shifted in (ESTIMATE + constant, constant + ESTIMATE, ESTIMATE - -constant):
        assert (shifted.logml, shifted.se, shifted.status) == (-15, 0.1, jb.Status.OK)
        assert isinstance(shifted.logml, float)


def test_shift_equals_estimate_of_scaled_density():
    shifted = gaussian_stage(log_gamma, log_gammas(), keep=True) + 5
    expected = gaussian_stage(log_gamma, log_gammas(), keep=True, args=(5.0,))
    for get_part in (lambda e: e.logml, lambda e: e.kept, lambda e: e.summary.log_ratio_draws):
        actual, reference = (jax.tree.leaves(get_part(e)) for e in (shifted, expected))
        np.testing.assert_allclose(np.hstack(actual), np.hstack(reference), atol=0.01)
    batch = shifted + np.array([0.0, 1.0])
    assert jax.tree.all(jax.tree.map(lambda leaf: len(leaf) == 2, batch))
    np.testing.assert_allclose(batch.summary.path[1], shifted.summary.path + 1, atol=1e-5)


def test_shift_under_transformations_matches_eager(precision):
    constants = np.array([1.0, 2.0, np.inf])
    for function in (ESTIMATE.__sub__, jax.jit(ESTIMATE.__sub__), jax.vmap(ESTIMATE.__sub__)):
        np.testing.assert_array_equal(function(constants).logml, [-18, -19, np.nan])
    assert jax.grad(lambda constant: (constant + ESTIMATE).logml)(1.0) == 1


def test_shift_in_float32_trace_adds_rounding_to_se():
    shifted = jax.jit(lambda constant: jb.Estimate.from_logml(0.003) + constant)(1e6)
    assert 0 < abs(float(shifted.logml) - 1_000_000.003) < 4 * shifted.se < 0.2


def test_shift_by_invalid_operand_raises():
    with pytest.raises(TypeError, match="bayes_factor"):
        ESTIMATE - ESTIMATE
    with pytest.raises(TypeError, match="unsupported operand"):
        1.0 - ESTIMATE
    with pytest.raises(ValueError, match=r"-inf\. It must be finite"):
        ESTIMATE + -np.inf
