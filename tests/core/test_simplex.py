"""The stick-breaking transform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions.transforms import StickBreakingTransform

from jaxbridge._core.simplex import constrain_simplex, unconstrain_simplex


@pytest.mark.parametrize("seed", range(4))
def test_round_trip_keeps_each_elements_relative_precision(seed, precision):
    value = jax.nn.softmax(np.random.default_rng(seed).uniform(-60, 0, (5, 6)))
    restored, _ = constrain_simplex(unconstrain_simplex(value))
    np.testing.assert_allclose(restored, value, rtol=500 * jnp.finfo(precision).eps)


def test_coordinates_are_numpyros_and_the_jacobian_is_the_derivatives():
    point = jnp.array([0.3, -1.0, 2.0])
    value, log_jacobian = constrain_simplex(point)
    np.testing.assert_allclose(value, StickBreakingTransform()(point), rtol=1e-5)
    jacobian = jax.jacfwd(lambda x: constrain_simplex(x)[0][:-1])(point)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], rel=1e-5)
