"""Bridges under jit, vmap and grad. Compiling is slow, so one program does all three."""

import functools

import hierarchy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from densities import ROTATION, ridge, sample_ridge

import jaxbridge as jb

CASES = [("gaussian", "float64"), ("normal", "float32")]
parametrize_cases = pytest.mark.parametrize(("method", "precision"), CASES, indirect=["precision"])

# Member 1 has a NaN in its data.
DATA = np.stack([hierarchy.Y, hierarchy.Y, 0.8 * hierarchy.Y - 0.5])
SCALES = np.array([1.0, 1.0, 2.0])
DRAWS = [hierarchy.sample_posterior(seed, DATA[seed], SCALES[seed]) for seed in range(3)]
DATA[1, 3] = np.nan
VALID_INDICES = [0, 2]
EXACT = np.array([hierarchy.compute_logml(DATA[i], SCALES[i]) for i in VALID_INDICES])


@functools.cache
def run_batch(method, precision):
    """Return the derivatives in the prior's scale, and the estimates."""

    def run_bridge(scale, y, draws, seed):
        target = jb.from_numpyro(hierarchy.model, y, scale)
        result = jb.bridge(target, draws, jax.random.key(seed), method=method)
        return result.logml, result

    draws = jax.tree.map(lambda *parts: np.stack(parts), *DRAWS)
    run = jax.jit(jax.vmap(jax.grad(run_bridge, has_aux=True)))
    return jax.device_get(run(SCALES, DATA, draws, np.arange(3)))


def test_hierarchy_quadrature_matches_published_values():
    assert hierarchy.compute_logml() == pytest.approx(-37.798306, abs=1e-6)
    assert hierarchy.compute_logml(scale=4.0) == pytest.approx(-39.046967, abs=1e-6)


@parametrize_cases
def test_bridge_vmap_isolates_invalid_member(method, precision):
    _, estimates = run_batch(method, precision)
    assert estimates.logml.dtype == precision
    assert estimates.reliable.tolist() == [True, False, True]
    assert np.isnan(estimates.logml[1])
    assert np.all(np.abs(estimates.logml[VALID_INDICES] - EXACT) < 4 * estimates.se[VALID_INDICES])
    assert np.all(estimates.se[VALID_INDICES] < 0.1)


@parametrize_cases
def test_bridge_grad_matches_exact_derivative(method, precision):
    gradients, _ = run_batch(method, precision)
    finite_difference = (
        hierarchy.compute_logml(DATA[2], 2.001) - hierarchy.compute_logml(DATA[2], 1.999)
    ) / 0.002
    # The derivative is the mean of (mu² / s² − 1) / s, over at least 500 effective points.
    for index, exact in zip(VALID_INDICES, [-0.72955, finite_difference], strict=True):
        scale = SCALES[index]
        se = np.std(DRAWS[index]["mu"] ** 2 / scale**3) / np.sqrt(500)
        assert abs(gradients[index] - exact) < 4 * se
    assert np.isnan(gradients[1])


def test_bridge_default_traces_in_float64_under_vmap_and_grad():
    def compute_logml(scale, y):
        return jb.bridge(jb.from_numpyro(hierarchy.model, y, scale), DRAWS[0], 0).logml

    jax.config.update("jax_enable_x64", True)
    gradients = jax.eval_shape(jax.vmap(jax.grad(compute_logml)), SCALES, DATA)
    assert (gradients.shape, gradients.dtype) == (SCALES.shape, np.float64)


def tilted_ridge(x, tilt):
    return ridge(x) + tilt * (ROTATION @ x)[1]


@pytest.mark.parametrize("method", ["gaussian", "flow", "annealed"])
@pytest.mark.optimised
def test_bridge_grad_on_ridge_matches_exact_derivative(method):
    def estimate_logml(tilt):
        options = {"args": (tilt,), "chain_axis": 0, "method": method, "check": False}
        return jb.bridge(tilted_ridge, sample_ridge(), 0, **options).logml

    # The tilted coordinate is the square of a standard normal.
    assert abs(jax.grad(estimate_logml)(0.0) - 1) < 4 * np.sqrt(2 / sample_ridge()[..., 0].size)


def log_density(position, scale):
    mu, v = position["mu"], position["v"]
    normal = jax.scipy.stats.norm.logpdf
    # With no constraint declared, this and its derivatives are NaN at points with v < 0.
    prior = normal(mu, 0, scale) - 2 * jnp.log(v) - 1 / v + 0 * jnp.sqrt(scale * v)
    return prior + normal(hierarchy.Y, mu, jnp.sqrt(1 + v)).sum()


def test_bridge_closure_has_second_derivative_unless_unreliable():
    def estimate_logml(scale):
        return jb.bridge(lambda x: log_density(x, scale), DRAWS[0], 0, method="normal").logml

    @jax.jit
    def compute_derivatives(scale):
        return jax.jvp(jax.grad(estimate_logml), (scale,), (1.0,))

    first, second = compute_derivatives(1.0)
    mu = DRAWS[0]["mu"]
    exact = np.diff([hierarchy.compute_logml(scale=s) for s in (0.99, 1, 1.01)], 2)[0] / 0.01**2
    assert abs(first + 0.72955) < 4 * np.std(mu**2) / np.sqrt(len(mu))
    influence = -3 * mu**2 + (mu**2 - np.mean(mu**2)) ** 2
    assert abs(second - exact) < 4 * influence.std() / np.sqrt(len(mu))
    # The draws are not from the density with this scale.
    assert np.isnan(compute_derivatives(0.1)).all()


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["broadcast", "vmap"])
def test_comparison_batched_estimates_matches_each_member(transform):
    a, b = run_batch("normal", "float32")[1], run_batch("warp3", "float32")[1]
    factor = transform(jb.bayes_factor)(a, b)
    comparison = transform(lambda a, b: jb.compare({"a": a, "b": b}, prior=[3, 1]))(a, b)
    assert np.isnan(factor.log_bf[1]) and np.isnan(comparison.prob[1]).all()
    for index in VALID_INDICES:
        assert factor.se[index] == pytest.approx(np.hypot(a.se[index], b.se[index]), rel=1e-5)
        assert abs(factor.log_bf[index]) < 4 * factor.se[index]
        assert abs(comparison.prob[index, 0] - 0.75) < 4 * comparison.prob_se[index, 0] < 0.1
