"""What naive Monte Carlo, importance sampling, the harmonic mean and SMC have in common."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scalar_model import (
    assert_matches_exact,
    compute_logml,
    get_posterior,
    make_target,
    sample_posterior,
)
from scipy import stats

import jaxbridge as jb
from reference_models.conjugate import CONJUGATE

ESTIMATORS = {
    "naive": lambda target, draws, key, **options: jb.naive(target, key, **options),
    "importance": jb.importance,
    "harmonic_mean": lambda target, draws, key, **options: jb.harmonic_mean(
        target, draws, **options
    ),
    "smc": lambda target, draws, key, **options: jb.smc(target, key, **options),
}
parametrize_estimators = pytest.mark.parametrize("name", ESTIMATORS)


@parametrize_estimators
def test_estimator_conjugate_model_matches_exact(name):
    target, logml, draw = CONJUGATE["normal-inverse-gamma"]
    estimate = ESTIMATORS[name](target(), draw(np.random.default_rng(0), 4000), 0)
    assert_matches_exact(estimate, logml)
    assert estimate.method == name


@parametrize_estimators
def test_estimator_large_constant_shifts_logml_in_float64(name, precision):
    estimate = ESTIMATORS[name](make_target(log_weights=(-1e5, -np.inf)), sample_posterior(), 0)
    assert estimate.summary.proposals.dtype == np.float64
    assert abs(float(estimate.logml) + 1e5 - compute_logml()) < 4 * estimate.se < 0.04


@parametrize_estimators
def test_estimator_replications_have_calibrated_se(name):
    target = make_target()
    runs = [ESTIMATORS[name](target, sample_posterior(seed=seed), seed) for seed in range(100)]
    z_scores = np.array([(run.logml - compute_logml()) / run.se for run in runs])
    assert abs(z_scores.mean()) < 0.4
    assert 0.72 < z_scores.std() < 1.28


@parametrize_estimators
def test_estimator_vmap_of_grad_matches_eager_and_isolates_invalid_member(name):
    def run_estimator(y, draws):
        estimate = ESTIMATORS[name](make_target(y), draws, 0)
        return estimate.logml, estimate

    ys = np.array([1.0, np.nan, -0.5])
    draws = np.stack([sample_posterior(y) for y in np.nan_to_num(ys)])
    batched = jax.vmap(jax.grad(run_estimator, has_aux=True))
    gradients, batch = jax.jit(batched)(ys, draws)
    assert batch.reliable.tolist() == [True, False, True]
    assert np.isnan(batch.logml[1])
    for index in (0, 2):
        eager = run_estimator(ys[index], draws[index])[1]
        tolerance = 4 * float(eager.se) if name == "smc" else 1e-4
        assert batch.logml[index] == pytest.approx(float(eager.logml), abs=tolerance)
        assert gradients[index] == pytest.approx(-ys[index] / 1.25, abs=0.25)


@pytest.mark.parametrize("name", ["naive", "smc"])
def test_estimator_target_se_is_reached_within_max_evals(name):
    assert_matches_exact(
        ESTIMATORS[name](make_target(), None, 0, target_se=jnp.array(1e-3)),
        compute_logml(),
        max_se=0.001,
    )
    with pytest.warns(RuntimeWarning, match="Raise max_evals"):
        capped = ESTIMATORS[name](make_target(), None, 0, target_se=3e-4, max_evals=350_000)
    assert 250_000 < capped.num_evals <= 350_000


@pytest.mark.parametrize("name", ["naive", "importance", "smc"])
def test_estimator_truncated_likelihood_matches_exact(name):
    tail_mass = get_posterior().sf(1.0)
    draws = get_posterior().isf(tail_mass * np.random.default_rng(0).random(4000))
    assert_matches_exact(
        ESTIMATORS[name](make_target(lower_bound=1.0), draws, 0),
        compute_logml() + np.log(tail_mass),
    )


def flat_prior():
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.factor("y", -(x**2))


def run_defensive_importance(target, key):
    return jb.importance(target, {"x": sample_posterior()}, key, prior_weight=0.3)


# A function is a valid first argument of `importance`, so only its `prior_weight` is in error.
@pytest.mark.parametrize(
    ("estimator", "error"),
    [(jb.naive, TypeError), (jb.smc, TypeError), (run_defensive_importance, ValueError)],
)
def test_estimator_improper_or_missing_prior_raises(estimator, error):
    with pytest.raises(ValueError, match="that of x is flat"):
        estimator(jb.from_numpyro(flat_prior), 0)
    with pytest.raises(error, match="from_prior"):
        estimator(lambda position: -(position["x"] ** 2), 0)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("naive", {"num_draws": 10}, ValueError, "num_draws is 10"),
        ("naive", {"num_draws": 1e12}, ValueError, "num_draws"),
        ("naive", {"num_draws": 1000, "max_evals": 500}, ValueError, "less than one round"),
        ("smc", {"num_particles": 200.5}, ValueError, "whole number"),
        ("smc", {"target_se": 0}, ValueError, "target_se"),
        ("harmonic_mean", {"shrink": 1.5}, ValueError, "shrink"),
        ("importance", {"prior_weight": -0.1}, ValueError, "from 0 to 1"),
        ("importance", {"proposal": stats.norm()}, TypeError, "NumPyro distribution"),
        ("importance", {"proposal": dist.Cauchy}, TypeError, "class Cauchy"),
        ("importance", {"proposal": dist.Beta}, ValueError, "outside the support of Beta"),
        ("importance", {"proposal": dist.Normal(np.zeros(2))}, ValueError, r"shape \(2,\)"),
        (
            "importance",
            {"proposal": {"a": dist.Normal(), "b": dist.Normal()}},
            ValueError,
            "is for a, b",
        ),
    ],
)
def test_estimator_invalid_option_names_it(name, options, error, message):
    with pytest.raises(error, match=message):
        ESTIMATORS[name](make_target(), sample_posterior(), 0, **options)


@pytest.mark.parametrize("name", ["importance", "harmonic_mean"])
def test_estimator_nonfinite_draw_names_index(name):
    draws = sample_posterior()
    draws[7] = np.nan
    with pytest.raises(ValueError, match="draw 7"):
        ESTIMATORS[name](make_target(), draws, 0)


@pytest.mark.parametrize("name", ["naive", "smc"])
def test_estimator_float32_unresolved_parameter_fails_only_under_jit(name):
    call = partial(ESTIMATORS[name], make_target(1e7 + 1, center=1e7), None)
    assert_matches_exact(call(0), compute_logml())
    assert jax.jit(call)(0).status is jb.Status.LOW_PRECISION


@pytest.mark.parametrize("estimator", [jb.bridge, jb.importance])
def test_estimator_unmet_target_se_warns_under_grad(estimator):
    options = {"method": "gaussian"} if estimator is jb.bridge else {}

    def estimate_logml(y):
        target, draws = make_target(y), sample_posterior()
        return estimator(target, draws, 0, target_se=1e-6, max_evals=20_000, **options).logml

    with pytest.warns(RuntimeWarning, match="target_se=1e-06 was not reached"):
        gradient = jax.grad(estimate_logml)(1.0)
    assert gradient == pytest.approx(-1 / 1.25, abs=0.15)
