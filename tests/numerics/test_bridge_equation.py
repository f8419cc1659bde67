"""The solver and its standard error, against pymbar and exact values."""

import jax
import numpy as np
import pytest
from normals import assert_logml_close, normals, raises_status

import jaxbridge as jb
from jaxbridge._numerics import bridge_equation


def sample_log_ratios(seed, distance, coefficient=0.0, logml=3.0):
    """Return the log ratios at draws and at proposals of unit normals `distance` sds apart."""
    draws = normals(seed, (1, 4000), coefficient)[0]
    proposals = distance + normals(seed + 1000, (1, 1500))[0]
    return [logml + distance**2 / 2 - distance * x for x in (draws, proposals)]


@pytest.mark.parametrize("distance", [0.1, 1.0, 4.0])
def test_solve_normal_ratios_matches_pymbar(distance, precision):
    bar = pytest.importorskip("pymbar.other_estimators").bar
    jax.config.update("jax_enable_x64", precision == "float64")  # Importing pymbar may set it.
    draws, proposals = sample_log_ratios(0, distance)
    expected, actual = bar(draws, -proposals, uncertainty_method="MBAR"), jb.solve(draws, proposals)
    tolerance = 1e-9 if precision == "float64" else 1e-5
    assert actual.logml == pytest.approx(expected["Delta_f"], abs=tolerance)
    # `solve` also estimates the autocorrelation, which adds a few percent of noise.
    assert actual.se == pytest.approx(expected["dDelta_f"], rel=0.1)
    assert actual.niter <= 8


@pytest.mark.parametrize("coefficient", [0.0, 0.9])
def test_solve_replications_have_calibrated_se(coefficient):
    cases = np.array([np.concatenate(sample_log_ratios(s, 1.0, coefficient)) for s in range(400)])
    estimates = jax.jit(jax.vmap(jb.solve))(cases[:, :4000], cases[:, 4000:])
    z_scores = (np.asarray(estimates.logml) - 3) / np.asarray(estimates.se)
    assert abs(z_scores.mean()) < 4 / 400**0.5
    assert abs(z_scores.std() - 1) < 4 / 800**0.5


@pytest.mark.parametrize("logml", [-1e5, 1e5])
def test_solve_extreme_logml_does_not_overflow(logml, precision):
    assert_logml_close(jb.solve(*sample_log_ratios(0, 1.0, logml=logml)), logml)


@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_solve_proposals_outside_support_count_as_zero(value):
    proposals = np.where(normals(0, (1, 1500))[0] > 0, 0, value)
    estimate = jb.solve(np.zeros(4000), proposals)
    assert estimate.logml == pytest.approx(np.log(np.mean(proposals == 0)), abs=1e-5)
    assert_logml_close(estimate, -np.log(2))
    assert ("NaN" in repr(estimate)) == np.isnan(value)


@pytest.mark.parametrize("distance", [8.0, 30.0, 1000.0])
def test_solve_distant_proposal_raises_poor_overlap(distance, precision):
    with raises_status(jb.Status.POOR_OVERLAP):
        jb.solve(*sample_log_ratios(0, distance))


def test_solve_no_proposal_in_support_raises_poor_overlap():
    with raises_status(jb.Status.POOR_OVERLAP):
        jb.solve(np.zeros(4000), np.full(1500, -np.inf))


def test_solve_iteration_limit_raises_not_converged(monkeypatch):
    monkeypatch.setattr(bridge_equation, "MAX_ITERATIONS", 1)
    draws, proposals = sample_log_ratios(0, 1.0)
    with raises_status(jb.Status.NOT_CONVERGED):
        jb.solve(draws[1:], proposals)  # a shape that no other test has compiled


def test_solve_invalid_log_ratios_names_index():
    draws, proposals = sample_log_ratios(0, 1.0)
    with pytest.raises(ValueError, match="at least 4 of each"):
        jb.solve(draws[:3], proposals)
    draws[7] = np.nan
    with raises_status(jb.Status.NONFINITE_DENSITY, match=r"log_ratio_draws\[7\]"):
        jb.solve(draws, proposals)
    draws[7], proposals[9] = 0, np.inf
    with raises_status(jb.Status.NONFINITE_DENSITY, match=r"log_ratio_proposals\[9\]"):
        jb.solve(draws, proposals)


def test_solve_float32_ratios_count_rounding_or_raise(precision):
    def sample_float32(logml):
        return [part.astype(np.float32) for part in sample_log_ratios(0, 0.01, logml=logml)]

    assert_logml_close(jb.solve(*sample_float32(-1e6 + 0.03)), -1e6 + 0.03)
    with raises_status(jb.Status.LOW_PRECISION):
        jb.solve(*sample_float32(-1e7))


def test_solve_list_of_traced_chains_matches_exact():
    draws, proposals = sample_log_ratios(0, 1.0)
    halves = draws.reshape(2, -1)
    assert_logml_close(jax.jit(lambda a, b: jb.solve([a, b], proposals))(*halves), 3)
