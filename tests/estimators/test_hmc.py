"""The leapfrog integrator and the Metropolis decision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbridge._estimators.hmc import accept_trajectory, integrate_trajectory

POSITION, MOMENTUM = np.random.default_rng(0).normal(size=(2, 50, 3))


@pytest.fixture(autouse=True)
def enable_float64(default_precision):
    jax.config.update("jax_enable_x64", True)


def log_density(position):
    """A skewed density of each row, with the position as its auxiliary value."""
    return (2 * position - jnp.exp(position)).sum(-1), position


@jax.jit
def integrate(position, momentum, step_size, num_steps):
    return integrate_trajectory(log_density, position, momentum, step_size, num_steps)


def test_integrate_trajectory_negated_momentum_returns_to_start():
    end = integrate(POSITION, MOMENTUM, 0.2, 7)
    reverse = integrate(end.position, -end.momentum, 0.2, 7)
    assert np.abs(end.position - POSITION).mean() > 0.5
    np.testing.assert_allclose(reverse.position, POSITION, atol=1e-10)
    np.testing.assert_allclose(reverse.momentum, -MOMENTUM, atol=1e-10)


def test_integrate_trajectory_one_step_matches_leapfrog_formula():
    end = integrate(POSITION, MOMENTUM, 0.2, 1)
    midpoint_momentum = MOMENTUM + 0.1 * (2 - np.exp(POSITION))
    position = POSITION + 0.2 * midpoint_momentum
    np.testing.assert_allclose(end.position, position)
    np.testing.assert_allclose(end.momentum, midpoint_momentum + 0.1 * (2 - np.exp(position)))


def test_integrate_trajectory_reports_energy_changes_and_initial_aux():
    end = integrate(POSITION, MOMENTUM, 0.2, 7)
    delta_log_density = log_density(end.position)[0] - log_density(POSITION)[0]
    np.testing.assert_allclose(end.delta_log_density, delta_log_density)
    np.testing.assert_allclose(end.delta_kinetic_energy, (end.momentum**2 - MOMENTUM**2).sum(1) / 2)
    np.testing.assert_array_equal(end.initial_aux, POSITION)


def test_integrate_trajectory_halved_step_size_quarters_energy_error():
    ends = (integrate(POSITION, MOMENTUM, 1 / num_steps, num_steps) for num_steps in (20, 40))
    coarse, fine = (np.abs(end.delta_log_density - end.delta_kinetic_energy).mean() for end in ends)
    assert coarse < 0.01
    assert coarse / fine == pytest.approx(4, rel=0.02)


def test_integrate_trajectory_one_point_matches_its_row():
    rows, point = integrate(POSITION, MOMENTUM, 0.2, 7), integrate(POSITION[4], MOMENTUM[4], 0.2, 7)
    for expected, actual in zip(rows, point, strict=True):
        np.testing.assert_allclose(actual, expected[4])


@pytest.mark.parametrize(
    ("delta_log_density", "delta_kinetic_energy", "expected"),
    [
        (1.0, 0.5, 1.0),
        (-1.0, -1.0, 1.0),
        (-0.5, 0.5, np.exp(-1)),
        (-np.inf, 0.0, 0.0),
        (np.inf, 0.0, 0.0),
        (np.nan, 0.0, 0.0),
        (0.0, np.nan, 0.0),
    ],
)
def test_accept_trajectory_energy_change_gives_metropolis_probability(
    delta_log_density, delta_kinetic_energy, expected
):
    uniforms = np.arange(100) / 100
    is_accepted, probability = accept_trajectory(
        jnp.array(delta_log_density), delta_kinetic_energy, jnp.log(uniforms)
    )
    assert float(probability) == pytest.approx(expected)
    np.testing.assert_array_equal(is_accepted, uniforms < expected)
