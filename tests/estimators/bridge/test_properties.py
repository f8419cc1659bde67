"""What must hold for every input, on seeded random cases."""

import jax.numpy as jnp
import numpy as np
import pytest
from normals import assert_logml_close, gaussian_stage, log_gamma, log_gammas

pytestmark = [
    pytest.mark.parametrize("seed", range(4)),
    pytest.mark.parametrize("method", ["gaussian", "normal", "warp3"]),
]


def test_bridge_added_constant_shifts_logml_by_it(seed, method, precision):
    draws, constant = log_gammas(seed), np.random.default_rng(seed).normal(0, 30)
    baseline, shifted = (
        gaussian_stage(log_gamma, draws, args=(c,), method=method) for c in (0.0, constant)
    )
    assert shifted.logml - constant == pytest.approx(
        float(baseline.logml), abs=0.05 * float(baseline.se)
    )
    assert shifted.se == pytest.approx(float(baseline.se), rel=0.02)


def transformed_density(y, shift, inverse, log_det):
    return log_gamma(jnp.matmul(y - shift, inverse, precision="highest")) - log_det


def test_bridge_affine_map_with_jacobian_keeps_logml(seed, method, precision):
    rng, draws = np.random.default_rng(seed), log_gammas(seed)
    scales = 10 ** rng.uniform(-4, 4, 3)
    matrix, shift = rng.normal(size=(3, 3)) * scales, rng.normal(0, 100, 3) * scales
    args = shift, np.linalg.inv(matrix), np.linalg.slogdet(matrix)[1]
    estimate = gaussian_stage(transformed_density, draws @ matrix + shift, args=args, method=method)
    assert_logml_close(estimate, 0, max_se=1.5 * gaussian_stage(log_gamma, draws, method=method).se)


def test_bridge_reversed_chain_order_gives_same_result(seed, method, precision):
    draws = log_gammas(seed, coefficient=0.5)
    first, second = (gaussian_stage(log_gamma, x, method=method) for x in (draws, draws[::-1]))
    assert second.logml == pytest.approx(float(first.logml), abs=0.05 * float(first.se))
    assert second.se == pytest.approx(float(first.se), rel=0.02)


def dict_density(position):
    return log_gamma(position["first"]) + log_gamma(position["rest"])


def test_bridge_reversed_dict_order_gives_same_result(seed, method):
    draws = log_gammas(seed)
    items = [("first", draws[..., 0]), ("rest", draws[..., 1:])]
    first, second = (
        gaussian_stage(dict_density, dict(x), method=method) for x in (items, items[::-1])
    )
    assert first.logml == second.logml


def test_bridge_repeated_draws_do_not_raise_ess(seed, method):
    distinct = log_gammas(seed)[:, :100]
    repeated = gaussian_stage(log_gamma, np.repeat(distinct, 10, axis=1), method=method)
    assert_logml_close(repeated, 0)
    assert 250 < repeated.effective_draws < 500
