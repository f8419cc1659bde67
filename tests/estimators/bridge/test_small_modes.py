"""A mode that is too small to be among the few draws that the Laplace stage bridges."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats.norm import logpdf

import jaxbridge as jb


def log_density(x, weight, offset):
    minor, major = logpdf(x[0], offset, 0.5) + jnp.log(weight), logpdf(x[0]) + jnp.log1p(-weight)
    return jnp.logaddexp(minor, major) + logpdf(x[1], jnp.sin(x[0]))


@pytest.mark.parametrize(("weight", "offset", "num_fits"), [(0.01, 15.0, 6), (0.005, 6.0, 30)])
def test_bridge_with_small_mode_of_hyperparameter_counts_its_mass(weight, offset, num_fits):
    for seed in range(num_fits):
        rng = np.random.default_rng(seed)
        draws = rng.normal(size=(4000, 2))
        draws[:, 0] = np.where(rng.random(4000) < weight, offset + draws[:, 0] / 2, draws[:, 0])
        draws[:, 1] += np.sin(draws[:, 0])
        estimate = jb.bridge(log_density, draws, seed, args=(weight, offset))
        assert abs(estimate.logml) < 4 * estimate.se
