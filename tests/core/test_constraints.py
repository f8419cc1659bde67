"""Draws and densities on a constrained scale. Each case has three unconstrained dimensions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from normals import (
    SHAPE,
    assert_logml_close,
    gaussian_stage,
    log_gammas,
    normal,
    normals,
    raises_status,
)
from numpyro.distributions import constraints
from scipy import special, stats

import jaxbridge as jb
from jaxbridge._core.constraints import Circle, constrain_value, unconstrain_value

INF = math.inf
GAMMAS = np.exp(log_gammas())


def gamma(x):
    return (jnp.log(x) - x).sum()


def test_bridge_elementwise_bounds_give_exact_logml(precision):
    def density(x):
        return gamma(x[0] - 1) + gamma(-2 - x[1]) + jax.scipy.stats.beta.logpdf(x[2], 2, 5, -1, 4)

    between = np.random.default_rng(0).beta(2, 5, SHAPE[:2]) * 4 - 1
    draws = np.stack([GAMMAS[..., 0] + 1, -2 - GAMMAS[..., 1], between], -1)
    limits = jb.bounds([1, -INF, -1], [INF, -2, 3])
    assert_logml_close(gaussian_stage(density, draws, constraints=limits), 0, max_se=0.01)


@pytest.mark.parametrize(
    ("constraint", "sign"),
    [
        (constraints.positive, 1),
        (constraints.softplus_positive, 1),
        (constraints.less_than(0.0), -1),
        (constraints.interval(0.0, INF), 1),
        (constraints.independent(constraints.nonnegative, 1), 1),
    ],
    ids=str,
)
def test_bridge_half_line_gives_exact_logml(constraint, sign):
    estimate = gaussian_stage(lambda x: gamma(sign * x), sign * GAMMAS, constraints=constraint)
    assert_logml_close(estimate, 0, max_se=0.01)


def test_bridge_ordered_vector_gives_exact_logml():
    estimate = gaussian_stage(normal, np.sort(normals()), constraints=constraints.ordered_vector)
    assert_logml_close(estimate, -math.log(6), max_se=0.01)


def test_bridge_simplex_gives_exact_logml_and_rejects_another_sum(precision):
    def density(position):
        return jnp.log(position["x"]) @ np.array([1, 2, 3]) + normal(position["real"])

    draws = {
        "x": np.random.default_rng(0).dirichlet([2, 3, 4], SHAPE[:2]),
        "real": normals()[..., 0],
    }
    declared = {"x": constraints.simplex}
    assert_logml_close(gaussian_stage(density, draws, constraints=declared), -8.119696, max_se=0.01)
    with raises_status(jb.Status.OUTSIDE_CONSTRAINT, match=r"x\[0\] at chain 0, draw 0"):
        gaussian_stage(density, draws | {"x": 1.1 * draws["x"]}, constraints=declared)


def test_bridge_covariance_matrix_gives_exact_logml():
    draws = stats.wishart(6, np.eye(2)).rvs(SHAPE[:2], random_state=0)
    density = dist.Wishart(6.0, scale_matrix=np.eye(2)).log_prob
    assert_logml_close(gaussian_stage(density, draws, constraints=constraints.positive_definite), 0)


def test_bridge_correlation_matrix_gives_exact_logml():
    # Scaled Wishart matrices with 4 degrees of freedom are uniform, on a set of volume π²/2.
    covariance = stats.wishart(4, np.eye(3)).rvs(SHAPE[:2], random_state=0)
    sd = np.sqrt(np.diagonal(covariance, axis1=2, axis2=3))
    draws = covariance / sd[..., None] / sd[..., None, :]
    estimate = gaussian_stage(lambda _: 0.0, draws, constraints=constraints.corr_matrix)
    assert_logml_close(estimate, math.log(math.pi**2 / 2), max_se=0.02)


def test_bridge_zero_sum_vector_gives_exact_logml():
    draws = normals(shape=(*SHAPE[:2], 4))
    draws -= draws.mean(-1, keepdims=True)
    estimate = gaussian_stage(normal, draws, constraints=constraints.zero_sum(1))
    assert_logml_close(estimate, -math.log(2 * math.pi) / 2)


def von_mises(angles, mode, concentration):
    return (concentration * jnp.cos(angles - mode)).sum()


@pytest.mark.parametrize(("mode", "concentration"), [(0, 0.5), (math.pi, 0.5), (math.pi, 50)])
@pytest.mark.parametrize("start", [-math.pi, 0])
def test_bridge_angles_with_any_mode_and_range_give_exact_logml(
    mode, concentration, start, precision
):
    draws = np.random.default_rng(0).vonmises(mode, concentration, SHAPE)
    draws = (draws - start) % (2 * math.pi) + start
    args = (float(mode), float(concentration))
    estimate = gaussian_stage(von_mises, draws, args=args, constraints=constraints.circular)
    assert_logml_close(estimate, 3 * math.log(2 * math.pi * special.i0(concentration)), max_se=0.02)


@pytest.mark.parametrize("value", [-0.5, 0.0])
def test_bridge_draw_outside_or_on_its_bound_raises(value):
    draws = GAMMAS.copy()
    draws[2, 17, 1] = value
    with raises_status(jb.Status.OUTSIDE_CONSTRAINT, match=r"position\[1\] at chain 2, draw 17"):
        gaussian_stage(gamma, draws, constraints=jb.bounds(0))


def test_bridge_draw_rounded_onto_its_bound_in_float32_raises():
    draws = np.random.default_rng(0).beta(0.1, 0.1, SHAPE)
    with raises_status(jb.Status.OUTSIDE_CONSTRAINT, match=r"at chain 0, draw \d+.*float64"):
        gaussian_stage(
            dist.Beta(np.full(3, 0.1), 0.1).to_event(1).log_prob,
            draws,
            constraints=constraints.unit_interval,
        )


@pytest.mark.parametrize(
    ("constraint", "error", "message"),
    [
        ({"sigma": constraints.positive}, ValueError, "has an entry sigma"),
        (jb.bounds([0, 0]), ValueError, r"bounds of shape \(2,\)"),
        ("positive", TypeError, "Use a continuous constraint"),
        (constraints.nonnegative_integer, TypeError, "Use a continuous constraint"),
        (constraints.corr_matrix, ValueError, "needs 2 axes"),
        (constraints.sphere, TypeError, "no map to the real line"),
    ],
    ids=str,
)
def test_bridge_invalid_constraint_raises(constraint, error, message):
    with pytest.raises(error, match=message):
        gaussian_stage(gamma, GAMMAS, constraints=constraint)


@pytest.mark.parametrize("limits", [(1, 0), (0, 0), (math.nan, 1)])
def test_bounds_empty_interval_raises(limits):
    with pytest.raises(ValueError, match="below its upper bound"):
        jb.bounds(*limits)


@pytest.mark.parametrize(
    "constraint",
    [
        None,
        jb.bounds([-INF, 1, -INF], [INF, INF, -2]),
        jb.bounds(-1, 3),
        Circle(math.pi),
        constraints.ordered_vector,
        constraints.simplex,
    ],
    ids=["none", "half lines", "interval", "circle", "ordered", "simplex"],
)
def test_constrain_value_has_the_exact_inverse_and_jacobian(constraint):
    @jax.jit
    def evaluate(point):
        value, log_jacobian = constrain_value(constraint, point)
        # A simplex's last element is redundant.
        jacobian = jax.jacfwd(lambda x: constrain_value(constraint, x)[0][:3])(point)
        return unconstrain_value(constraint, value), log_jacobian, jacobian

    point = np.array([-1.2, 0.4, 0.9])
    restored, log_jacobian, jacobian = evaluate(point)
    np.testing.assert_allclose(restored, point, atol=1e-5)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-5)
