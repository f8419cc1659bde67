"""The base distribution of the proposals."""

import jax
import numpy as np
import pytest
from scipy import integrate, special

from jaxbridge._proposals.base import compute_base_log_density, sample_base


@pytest.mark.parametrize("tail_weight", [None, 1e-6, 0.07, 0.5])
def test_base_density_for_tail_weight_is_normalized_and_matches_sampler(tail_weight):
    num_dimensions, num_points, radii = 5, 20_000, np.geomspace(1e-3, 1e4, 4000)
    with jax.enable_x64(True):
        ray = radii[:, None] * np.eye(num_dimensions)[0]
        density = np.exp(compute_base_log_density(ray, tail_weight))
        points = sample_base(jax.random.key(0), (num_dimensions, num_points), tail_weight)
    sphere_area = 2 * np.pi ** (num_dimensions / 2) / special.gamma(num_dimensions / 2)
    cdf = integrate.cumulative_trapezoid(
        sphere_area * radii**num_dimensions * density, np.log(radii)
    )
    assert cdf[-1] == pytest.approx(1, abs=1e-4)
    for level in (0.1, 0.5, 0.99):
        fraction = np.mean(np.linalg.norm(points, axis=0) < np.interp(level, cdf, radii[1:]))
        assert abs(fraction - level) < 4 * np.sqrt(level * (1 - level) / num_points)
