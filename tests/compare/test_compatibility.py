"""Comparisons of models with different data or unmatched improper priors."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxbridge as jb
from jaxbridge._core.observations import ObservedArray, summarize_arrays
from jaxbridge._core.prior_summary import PriorSummary

Y = np.random.default_rng(0).lognormal(size=30)
NOISE = np.random.default_rng(1).normal(size=4000)
FLAT, POSITIVE = "flat on the real line", "flat above 0"


def model(y, family=dist.Normal, scale=1.0):
    numpyro.sample("y", family(numpyro.sample("mu", dist.Normal(0, scale))), obs=y)


def sample_posterior(y):
    return {"mu": y.sum() / (len(y) + 1) + NOISE / np.sqrt(len(y) + 1)}


def bridge_normal(y):
    return jb.bridge(jb.from_numpyro(model, y), sample_posterior(y), 0, method="normal")


def make_estimate(y=None, improper=None, is_complete=True):
    observations = None if y is None else summarize_arrays([ObservedArray(y)], is_complete)
    prior = None if improper is None else PriorSummary(improper=tuple(improper.items()))
    estimate = jb.Estimate.from_logml(-17.0, 0.1)
    return dataclasses.replace(estimate, observations=observations, prior=prior)


def test_bayes_factor_of_different_rows_raises_unless_unchecked():
    fewer, full = bridge_normal(Y[:27]), bridge_normal(Y)
    for first in (fewer, fewer + 1.0, pickle.loads(pickle.dumps(fewer))):
        with pytest.raises(
            ValueError, match=r"different data.* 27 .* 30\b.*same rows.*check=False"
        ):
            jb.bayes_factor(first, full + 0)
    assert jb.bayes_factor(fewer, full, check=False).log_bf == fewer.logml - full.logml
    assert jb.compare({"a": fewer, "b": full}, check=False).prob.sum() == pytest.approx(1)


def test_bayes_factor_of_log_response_needs_jacobian(precision):
    of_log = bridge_normal(np.log(Y))
    target = jb.from_numpyro(model, Y[::-1], dist.LogNormal)
    of_y = jb.bridge(target, sample_posterior(np.log(Y)), 1, method="normal")
    with pytest.raises(ValueError, match=r"not the same ones.*log Jacobian"):
        jb.bayes_factor(of_log, of_y)
    shifted = of_log - np.log(Y).sum()
    factor = jb.bayes_factor(shifted, of_y)
    assert abs(factor.log_bf) < 4 * factor.se
    exact = stats.multivariate_normal(cov=np.eye(30) + 1).logpdf(np.log(Y)) - np.log(Y).sum()
    assert abs(shifted.logml - exact) < 4 * shifted.se


def test_study_with_traced_data_gives_nan_only_for_different_data():
    def replicate(key):
        y = jax.random.normal(key, (30,))
        first, second = bridge_normal(y), bridge_normal(y.at[0].add(y[0] > 0)[::-1])
        return jb.bayes_factor(first, second).log_bf, y[0] > 0

    log_bf, is_changed = jb.study(replicate, 0, 12)
    assert 0 < is_changed.sum() < 12
    np.testing.assert_array_equal(np.isnan(log_bf), is_changed)


def test_gradient_in_data_passes_through_comparison():
    def compute_log_bf(y):
        estimate = jb.bridge(jb.from_numpyro(model, y), sample_posterior(Y), 0, method="normal")
        return jb.bayes_factor(estimate, make_estimate(Y)).log_bf

    gradient = jax.grad(compute_log_bf)
    np.testing.assert_allclose(
        gradient(jnp.asarray(Y)), Y.sum() / 31 - Y, atol=4 / (31 * 4000) ** 0.5
    )
    assert np.isnan(gradient(jnp.asarray(Y).at[0].add(0.01))).all()


def test_sensitivity_curve_records_observations():
    make_target = functools.partial(jb.from_numpyro, model, Y, dist.Normal)
    curve = jb.sensitivity(make_target, sample_posterior(Y), 0, fitted_at=1.0, values=[1.0, 1.1])
    assert np.isfinite(jb.bayes_factor(curve, make_estimate(Y)).log_bf).all()
    assert np.isnan(jb.bayes_factor(curve, make_estimate(Y[1:])).log_bf).all()


def test_compare_names_mismatched_pair_after_models_that_prove_nothing():
    models = {"number": -17.0, "function": make_estimate(), "shifted": make_estimate(Y + 1) + 0}
    models |= {"partial": make_estimate(Y[:9], is_complete=False), "y": make_estimate(Y)}
    np.testing.assert_allclose(jb.compare(models).prob, 0.2)
    with pytest.raises(ValueError, match="'y' and 'log y' are of different data"):
        jb.compare(models | {"log y": make_estimate(np.log(Y))})
    with pytest.raises(ValueError, match="'more' has at least 60"):
        jb.compare({"more": make_estimate(np.tile(Y, 2), is_complete=False)} | models)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_batch_with_different_data_gives_nan_for_that_element(transform, precision):
    estimates = [make_estimate(Y), make_estimate(Y[1:]), make_estimate(-Y), make_estimate(-Y) + 0]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *estimates)
    factor = transform(jb.bayes_factor)(batch, estimates[0])
    np.testing.assert_array_equal(factor.log_bf, [0, np.nan, np.nan, 0])
    prob = transform(jb.compare)({"a": estimates[0], "b": batch}).prob
    np.testing.assert_array_equal(prob[:, 0], [0.5, np.nan, np.nan, 0.5])


@pytest.mark.parametrize(
    "improper", [{"a": FLAT}, {}, {"a": FLAT, "b": FLAT}, {"a": FLAT, "b": FLAT, "s": POSITIVE}]
)
def test_unmatched_improper_prior_raises_or_gives_nan(improper):
    first, second = make_estimate(Y, {"mu": FLAT, "sigma": POSITIVE}), make_estimate(Y, improper)
    for pair in [(first, second), (second + 0, first)]:
        with pytest.raises(ValueError, match=r"improper priors.*\(flat .*proper prior to each"):
            jb.bayes_factor(*pair)
    assert jb.bayes_factor(first, second, check=False).log_bf == 0
    assert np.isnan(jax.jit(jb.bayes_factor)(first, second).log_bf)


def test_improper_priors_of_same_forms_match_under_any_names():
    first = make_estimate(Y, {"mu": FLAT, "sigma": POSITIVE})
    second = make_estimate(Y, {"s": POSITIVE, "a": FLAT})
    comparison = jb.compare({"function": make_estimate(), 1: first, 2: second, "number": -17})
    np.testing.assert_allclose(comparison.prob, 0.25)


@pytest.mark.parametrize("pair", [(-17.0, 0.1), [-17.0, 0.1], (-17.0, 0.1, 500)])
def test_logml_and_se_as_sequence_raises(pair):
    with pytest.raises(TypeError, match=r"'b' is a .*from_logml"):
        jb.compare({"a": make_estimate(), "b": pair})
    with pytest.raises(TypeError, match="from_logml"):
        jax.jit(jb.bayes_factor)(pair, 0.0)
