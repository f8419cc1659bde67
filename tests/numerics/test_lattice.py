"""Randomly shifted lattices, and the variance that the bridge measures between them."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxbridge._backend.arrays import use_numpy
from jaxbridge._numerics.bridge_equation import LogRatios
from jaxbridge._numerics.bridge_variance import solve_bridge
from jaxbridge._numerics.lattice import Lattice


def test_sample_normals_has_one_point_in_each_stratum_of_leading_coordinates():
    normals = Lattice(64, 3).sample_normals(jax.random.key(0), (2, 5, 128))
    strata = np.sort((64 * stats.norm.cdf(normals)).astype(int).reshape(2, 5, 2, 64))
    assert (strata[:, :3] == np.arange(64)).all()
    assert (strata[:, 3:] != np.arange(64)).any(-1).all()


def test_sample_normals_each_point_is_standard_normal():
    points = Lattice(8, 2).sample_normals(jax.random.key(1), (4000, 3, 8))[..., 5]
    assert stats.kstest(np.square(points).sum(1), stats.chi2(3).cdf).pvalue > 1e-3


@pytest.mark.parametrize("num_dimensions", [1, 4])
def test_solve_bridge_on_lattices_has_smaller_calibrated_error(num_dimensions):
    """The density is a standard normal, and the proposal is wider."""
    rng, scale, shape = np.random.default_rng(0), 1.4, (300, num_dimensions, 1024)
    proposals = scale * np.asarray(
        Lattice(64, num_dimensions).sample_normals(jax.random.key(2), shape)
    )

    def compute_log_ratios(points):
        return (stats.norm.logpdf(points) - stats.norm.logpdf(points, 0, scale)).sum(-2)

    with use_numpy():
        solutions = [
            solve_bridge(
                LogRatios(at_draws[None, None], at_proposals[None], 1024, 1024.0),
                follows_training=False,
                lattice_size=64,
            )
            for at_draws, at_proposals in zip(
                compute_log_ratios(rng.standard_normal(shape)),
                compute_log_ratios(proposals),
                strict=True,
            )
        ]
    z_scores = np.array([root.logml / variance.total**0.5 for root, variance in solutions])
    assert abs(z_scores.mean()) < 4 / 300**0.5
    assert abs(np.mean(np.abs(z_scores) < 1.96) - 0.95) < 4 * (0.95 * 0.05 / 300) ** 0.5
    assert np.median([variance.lattice_gain for _, variance in solutions]) > 3
