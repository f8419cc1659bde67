"""Annealing paths to a Gaussian whose normalizing constant is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from normals import normal, normals

from jaxbridge._core.density import Density
from jaxbridge._core.layout import get_position_struct
from jaxbridge._estimators.bridge.paths import (
    NUM_SEGMENTS,
    Schedule,
    TransformedProposal,
    apply_forward,
    apply_inverse,
    run_paths,
)
from jaxbridge._estimators.inputs import read_key
from jaxbridge._proposals.base import DiagonalAffine
from jaxbridge._proposals.gaussian import Gaussian
from jaxbridge._proposals.mixture import GaussianMixtureTransform, Modes
from jaxbridge._targets.function import read_target

MEAN, SD, LOGML, NUM_PATHS = 1.0, 0.7, 1.5, 4000
DRAWS = MEAN + SD * normals(shape=(1, NUM_PATHS, 2))[0]
IDENTITY = DiagonalAffine(np.zeros(2), np.ones(2))


def anneal_normal(
    transform, tail_weight=0.03, num_transitions=2, step_size=0.6, adaptation_rate=0.0, stream=0
):
    """Return paths between the transform's proposal and the normal posterior."""
    target, draws = read_target(normal, DRAWS, (MEAN, SD, LOGML), None, None)
    density = Density.from_target(target, get_position_struct(draws.values))
    proposal = TransformedProposal(transform, jnp.float32(tail_weight))
    schedule = Schedule(
        jnp.linspace(0, 1, NUM_SEGMENTS + 1) ** 2,  # asymmetric, so that direction matters
        jnp.log(step_size * jnp.linspace(1.2, 0.8, NUM_SEGMENTS)),
        num_integration_steps=jnp.int32(2),
        num_transitions=jnp.int32(num_transitions),
    )
    starts = apply_inverse(transform, jnp.asarray(DRAWS))
    args = density, proposal, schedule, starts, read_key(0), stream, adaptation_rate
    return jax.device_get(run_paths(*args))


def assert_mean_close(values, expected, max_se):
    se = values.std() / np.sqrt(len(values))
    assert abs(values.mean() - expected) < 4 * se < 4 * max_se


@pytest.mark.parametrize("tail_weight", [1e-6, 0.3])
@pytest.mark.parametrize("num_transitions", [1, 4])
def test_paths_both_directions_have_unbiased_weights(num_transitions, tail_weight):
    paths = anneal_normal(IDENTITY, tail_weight, num_transitions)
    forward, reverse = paths.log_weights.sum(2) - LOGML
    assert_mean_close(np.exp(forward), 1, max_se=0.03)
    assert_mean_close(np.exp(-reverse), 1, max_se=0.05)
    # Crooks's identity, for a bounded function: E[f(w) exp(w)] forward equals E[f(w)] in reverse.
    assert_mean_close(1 / (1 + np.exp(-forward)) - 1 / (1 + np.exp(reverse)), 0, max_se=0.01)


def test_paths_more_transitions_lower_weight_variance():
    short, long = (anneal_normal(IDENTITY, num_transitions=count) for count in (1, 4))
    assert np.all(long.log_weights.sum(2).var(1) < short.log_weights.sum(2).var(1) / 2)


def test_paths_zero_step_size_give_importance_weights():
    paths = anneal_normal(IDENTITY, tail_weight=1e-6, step_size=1e-12)
    expected = jax.vmap(lambda x: normal(x, MEAN, SD, LOGML) - normal(x))(DRAWS)
    np.testing.assert_allclose(paths.log_weights[1].sum(1), expected, atol=1e-3)


@pytest.mark.parametrize(("step_size", "sign"), [(0.01, 1), (5.0, -1)])
def test_paths_adaptation_corrects_step_size_only_if_enabled(step_size, sign):
    fixed, adapted = (
        anneal_normal(IDENTITY, step_size=step_size, adaptation_rate=rate) for rate in (0.0, 2.0)
    )
    expected = np.log(step_size * np.linspace(1.2, 0.8, NUM_SEGMENTS))
    np.testing.assert_allclose(fixed.log_step_size - expected, 0, atol=0.01)
    assert np.all(sign * (adapted.log_step_size - expected).mean(2) > 1)


def test_paths_different_streams_have_uncorrelated_proposal_weights():
    first, second = (anneal_normal(IDENTITY, stream=i).log_weights[0].sum(1) for i in (0, 1))
    assert abs(np.corrcoef(first, second)[0, 1]) < 4 / np.sqrt(NUM_PATHS)


def test_paths_mixture_proposal_stay_in_their_component():
    # The boundary between the components passes through the bulk of the posterior.
    factors = np.stack(2 * [np.eye(2)])
    modes = Modes(np.log([0.6, 0.4]), Gaussian(np.array([[0.0, 1], [2, 1]]), factors, factors))
    transform = jax.tree.map(jnp.asarray, GaussianMixtureTransform(modes, IDENTITY))
    paths = anneal_normal(transform)
    log_weights = paths.log_weights.sum(2)
    assert np.isfinite(log_weights[1]).all() and np.isneginf(log_weights[0]).any()
    for direction, components in enumerate(paths.component):
        positions, _ = apply_forward(transform, paths.end[direction], components)
        labels = np.asarray(transform.modes.assign_labels(positions))
        has_weight = np.isfinite(log_weights[direction])
        np.testing.assert_array_equal(labels[has_weight], components[has_weight])
        assert 0.3 < components.mean() < 0.5
        assert np.abs(paths.end - paths.start)[direction].mean() > 0.3
    assert_mean_close(np.exp(log_weights[0] - LOGML), 1, max_se=0.03)
