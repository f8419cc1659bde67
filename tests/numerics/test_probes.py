"""The probes that measure the noise of a density and detect an infinite integral."""

import numpy as np
import pytest
from normals import normals

from jaxbridge._backend.arrays import use_numpy
from jaxbridge._numerics.probes import analyze_probes, design_probes, mark_curved

DRAWS = normals(shape=(1, 1000, 3))[0]
SLOW, FAST = (1.0, 100.0, 1.0), (1.0, 2.0, 1.0)
"""Autocorrelation times, at which parameter 1 has an ESS of 10 and of 500."""


def build_probes(draws, autocorrelation_time):
    """Return the design and the points, as `prepare_sample` makes them."""
    mean, std = draws.mean(0), draws.std(0)
    with use_numpy():
        design, start, steps = design_probes(
            (draws - mean) / std, -mean / std, np.array(autocorrelation_time)
        )
    return design, draws[start] + std * steps


def run_probes(log_density, draws=DRAWS, autocorrelation_time=SLOW):
    design, points = build_probes(draws, autocorrelation_time)
    with use_numpy():
        return analyze_probes(design, log_density(*points.T))


def test_design_probes_many_parameters_selects_the_slowest():
    design, points = build_probes(normals(shape=(1, 1000, 40))[0], np.arange(1.0, 41) / 4)
    assert design.masks.argmax(1).tolist() == list(range(39, 7, -1))
    assert design.has_low_ess.tolist() == 20 * [True] + 12 * [False]
    assert points.shape == (22 + 2 + 2 + 4 * 32, 40)


def test_analyze_probes_smooth_proper_density_reports_nothing():
    result = run_probes(lambda a, b, c: -(a**2 + b**2 + c**2) / 2)
    assert result.noise < 1e-12
    assert not result.is_flat.any() and not result.is_non_integrable.any()


@pytest.mark.parametrize("noise_sd", [1e-6, 0.1])
def test_analyze_probes_noisy_density_estimates_noise_sd(noise_sd):
    rng = np.random.default_rng(0)
    estimates = [
        run_probes(lambda a, b, c: rng.normal(-(a**2 + b**2 + c**2) / 2, noise_sd)).noise
        for _ in range(100)
    ]
    assert np.median(estimates) == pytest.approx(noise_sd, rel=0.2)


def test_analyze_probes_discontinuity_on_line_is_not_noise():
    design, points = build_probes(DRAWS, SLOW)
    values = -np.square(points).sum(1) / 2 - (np.arange(len(points)) > 10)
    with use_numpy():
        assert analyze_probes(design, values).noise < 1e-12


def test_analyze_probes_ignored_parameter_is_flat():
    assert run_probes(lambda a, b, c: -(a**2 + b**2) / 2).is_flat.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("log_marginal", "autocorrelation_time", "expected"),
    [
        (lambda b: -0.5 * np.log1p(b**2), SLOW, True),
        (lambda b: -0.5 * np.log1p(b**2), FAST, False),
        (lambda b: -np.log1p(b**2), SLOW, False),
        (lambda b: np.maximum(-(b**2) / 2, -5), SLOW, True),
        (lambda b: np.maximum(-(b**2) / 2, -50), SLOW, False),
    ],
    ids=["1/x", "1/x with high ESS", "Cauchy", "plateau", "negligible plateau"],
)
def test_analyze_probes_slow_tail_with_low_ess_is_non_integrable(
    log_marginal, autocorrelation_time, expected
):
    result = run_probes(
        lambda a, b, c: log_marginal(b) - (a**2 + c**2) / 2, DRAWS, autocorrelation_time
    )
    assert result.is_non_integrable.tolist() == [False, expected, False]


def test_analyze_probes_linear_ridge_is_non_integrable():
    draws = DRAWS @ np.array([[1, 0, 0], [-20, 20, 0], [0, 0, 1]])
    result = run_probes(lambda a, b, c: -((a + b) ** 2 + c**2) / 2, draws)
    assert result.is_non_integrable.tolist() == [False, True, False]


def test_design_probes_constant_product_is_followed_by_curved_probes():
    draws = np.stack([np.exp(-DRAWS[:, 1]), np.exp(DRAWS[:, 1]), DRAWS[:, 2]], axis=1)
    _, points = build_probes(draws, SLOW)
    curved = points[mark_curved(len(points))]
    np.testing.assert_allclose(curved[:, 0] * curved[:, 1], [1, 1])
    assert np.all(curved[:, 1] > 10 * draws[:, 1].std())
    result = run_probes(lambda a, b, c: -50 * (a * b - 1) ** 2 - c**2 / 2, draws)
    assert result.is_non_integrable.tolist() == [False, True, False]
