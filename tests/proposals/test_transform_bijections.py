"""Every transform is an exact bijection, and returns the log determinant of its Jacobian."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbridge._backend.arrays import stack
from jaxbridge._backend.dispatch import run_in_numpy
from jaxbridge._proposals.base import ComposedTransform, DiagonalAffine
from jaxbridge._proposals.coupling import Couplings
from jaxbridge._proposals.elliptical import Radial
from jaxbridge._proposals.gaussian import from_covariance, from_scales
from jaxbridge._proposals.ica import Linear
from jaxbridge._proposals.low_rank import LowRank
from jaxbridge._proposals.marginals import fit_marginal_splines
from jaxbridge._proposals.mixture import GaussianMixtureTransform, Modes

MEAN, SCALE = np.array([1.0, -2.0, 0.5]), np.array([0.5, 2.0, 3.0])
MATRIX = np.array([[0.2, 1.0, -0.4], [1.5, 0.3, 0.1], [-0.6, 0.8, 0.9]])
SKEWED_DRAWS = np.random.default_rng(0).gamma([1, 2, 5], size=(600, 3))
# The standard deviation of 1.5 puts some points beyond the outer knots of the splines.
BASE_POINTS = 1.5 * np.random.default_rng(2).standard_normal((50, 3))


def make_gaussian():
    return from_covariance(MEAN, MATRIX.T @ MATRIX)


def make_low_rank():
    directions = np.linalg.qr(MATRIX[:, :2])[0]
    return LowRank(MEAN, SCALE, directions, from_covariance(MEAN[:2], MATRIX[:2] @ MATRIX[:2].T))


def make_diagonal_affine():
    return DiagonalAffine(MEAN, SCALE)


def make_linear():
    return Linear.from_inverse_factor(MEAN, MATRIX)


def make_marginal_splines():
    return fit_marginal_splines(SKEWED_DRAWS)


def make_radial():
    return Radial(*(fit_marginal_splines(np.log(SKEWED_DRAWS[:, [i]]) / 2) for i in (1, 2)))


def make_couplings():
    layers = Couplings.init(jax.random.key(0), 3)
    weights = 0.2 * np.random.default_rng(1).normal(size=layers.output_weights.shape)
    return layers._replace(output_weights=weights)


def make_composition():
    return ComposedTransform((make_diagonal_affine(), make_linear(), make_gaussian()))


def make_mixture(distance=30.0):
    components = [from_scales(jnp.full(3, x), jnp.full(3, 1 + x / 20)) for x in (0.0, distance)]
    modes = Modes(jnp.log(jnp.array([0.7, 0.3])), stack(components))
    return GaussianMixtureTransform(modes, make_diagonal_affine())


@pytest.fixture(autouse=True)
def enable_float64(default_precision):
    with jax.enable_x64(True):
        yield


TRANSFORM_FACTORIES = [
    make_gaussian,
    make_low_rank,
    make_diagonal_affine,
    make_linear,
    make_marginal_splines,
    make_radial,
    make_couplings,
    make_composition,
    make_mixture,
]


@pytest.mark.parametrize("make_transform", TRANSFORM_FACTORIES)
def test_transform_round_trip_recovers_points_and_log_det_matches_jacobian(make_transform):
    @jax.jit
    def run_round_trip(points):
        transform = make_transform()
        position, log_det = transform.forward(points)
        jacobian = jax.vmap(jax.jacfwd(lambda z: transform.forward(z[None])[0][0]))(points)
        return jacobian, log_det, *transform.inverse(position)

    jacobian, log_det, recovered, inverse_log_det = run_round_trip(BASE_POINTS)
    expected = np.linalg.slogdet(jacobian)[1]
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(recovered, BASE_POINTS, atol=1e-6)
    np.testing.assert_allclose(log_det, expected, atol=1e-6)
    np.testing.assert_allclose(inverse_log_det, expected, atol=1e-6)


@pytest.mark.parametrize("make_transform", TRANSFORM_FACTORIES)
def test_transform_in_numpy_matches_compiled(make_transform):
    def run_round_trip(transform, points):
        position, log_det = transform.forward(points)
        return position, log_det, *transform.inverse(position)

    transform = jax.jit(make_transform)()
    expected = jax.jit(run_round_trip)(transform, BASE_POINTS)
    actual = run_in_numpy(run_round_trip, transform, BASE_POINTS)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-8), actual, expected)


def test_mixture_with_overlapping_components_gives_zero_weight_outside_own_region():
    @jax.jit
    def run_round_trip(points, labels):
        mixture = make_mixture(distance=1.0)
        position, log_det = mixture.forward_in_component(points, labels)
        return log_det, *mixture.inverse_with_component(position)

    labels = np.arange(len(BASE_POINTS)) % 2
    log_det, recovered, assigned, inverse_log_det = jax.device_get(
        run_round_trip(BASE_POINTS, labels)
    )
    in_component = assigned == labels
    assert 0 < in_component.mean() < 1
    assert np.isneginf(log_det[~in_component]).all()
    np.testing.assert_allclose(recovered[in_component], BASE_POINTS[in_component], atol=1e-6)
    np.testing.assert_allclose(inverse_log_det[in_component], log_det[in_component], atol=1e-6)
