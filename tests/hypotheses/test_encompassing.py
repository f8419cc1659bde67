"""Restrictions, against exact Bayes factors."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxbridge as jb
from jaxbridge._backend.traced_function import trace_function
from jaxbridge._hypotheses.indices import check_indices
from jaxbridge._hypotheses.margins import evaluate_margins
from reference_models.hypotheses import HYPOTHESES, order_means

MEANS = order_means([0.02, 0.0, 0.0], 0.03)
FIRST_MEAN = stats.norm(0.02 / (1 + 0.03**2), 0.03 / math.hypot(1, 0.03))


def assert_log_bf_close(result, expected, max_se=0.05):
    assert 0 < result.se <= max_se
    assert abs(result.log_bf - expected) < 4 * result.se


@pytest.mark.parametrize(
    ("name", "precision"),
    [("one-sided", "float64"), ("rare-restriction", "float32")],
    indirect=["precision"],
)
def test_encompassing_reference_problem_matches_exact_value(name, precision):
    hypothesis = HYPOTHESES[name]()
    assert_log_bf_close(hypothesis.run_test(0), hypothesis.log_bf)


def test_encompassing_order_against_data_reports_prior_probability():
    hypothesis = order_means(np.linspace(0.5, -0.5, 9), 0.3)
    result = hypothesis.run_test(0)
    assert_log_bf_close(result, hypothesis.log_bf)
    assert abs(result.log_prior_prob + math.lgamma(10)) < 4 * result.log_prior_prob_se < 0.01


def test_encompassing_two_unequal_tails_counts_both():
    posterior = FIRST_MEAN.sf(0.165) + FIRST_MEAN.cdf(-0.13)
    prior = stats.norm.sf(0.165) + stats.norm.cdf(-0.13)
    result = MEANS.run_test(0, restriction=lambda x: abs(x["means"][0] - 0.0175) > 0.1475)
    assert_log_bf_close(result, math.log(posterior / prior))


@pytest.mark.parametrize(
    "restriction",
    [
        jax.jit(lambda x: jnp.any(x["means"] > np.array([0.16, 0.14, 0.14]))),
        lambda x: (x["means"][0] > 0.16) | (100 * x["means[1]"] > 14) | (x["means[2]"] > 0.14),
        lambda x: jnp.max((x["means"] - np.array([0.16, 0.14, 0.14])) * np.array([1, 100, 1])) / 2,
    ],
    ids=["jitted any", "different units", "maximum in different units"],
)
def test_encompassing_three_separate_parts_counts_all(restriction):
    posterior = FIRST_MEAN.sf(0.16) + 2 * stats.norm.sf(0.14 / FIRST_MEAN.std())
    prior = 1 - stats.norm.cdf([0.16, 0.14, 0.14]).prod()
    assert_log_bf_close(MEANS.run_test(0, restriction=restriction), math.log(posterior / prior))


def test_encompassing_restriction_true_at_every_draw_divides_by_prior():
    result = MEANS.run_test(0, restriction=lambda x: [1 + x["means"], 1 - x["means"]])
    assert_log_bf_close(result, -3 * math.log(1 - 2 * stats.norm.sf(1)), max_se=0.005)


def test_encompassing_target_se_runs_longer_chains():
    result = MEANS.run_test(0, restriction=lambda x: x["means"][0] < 0, target_se=0.015)
    assert_log_bf_close(result, math.log(2 * FIRST_MEAN.cdf(0)), max_se=0.015)


def test_encompassing_restricted_prior_is_renormalized():
    def model():
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        numpyro.factor("positive", jnp.where(mean > 0, 0, -jnp.inf))
        numpyro.sample("y", dist.Normal(mean, 1), obs=2.0)

    posterior = stats.truncnorm(-(2**0.5), np.inf, 1, 0.5**0.5)
    draws = {"mean": posterior.rvs(4000, random_state=0)}
    result = jb.encompassing_bayes_factor(
        jb.from_numpyro(model), draws, 0, restriction=lambda x: x["mean"] > 1
    )
    assert_log_bf_close(result, posterior.logsf(1) - math.log(2 * stats.norm.sf(1)))


def test_encompassing_prior_without_sampler_counts_tail_that_posterior_lacks(monkeypatch):
    log_likelihood = lambda x: dist.Normal(x["mean"], 0.2).log_prob(3.0)  # noqa: E731
    target = jb.from_prior({"mean": dist.Normal(0, 1)}, log_likelihood)
    isolate = type(target).isolate_prior
    monkeypatch.setattr(type(target), "isolate_prior", lambda *x: isolate(*x)._replace(sample=None))
    draws = {"mean": np.random.default_rng(0).normal(3 / 1.04, 0.2 / 1.04**0.5, 4000)}
    result = jb.encompassing_bayes_factor(
        target, draws, 0, restriction=lambda x: abs(x["mean"]) > 1
    )
    assert_log_bf_close(result, -math.log(2 * stats.norm.sf(1)))


def test_encompassing_under_jit_and_grad_matches_exact_values():
    draws = {"mean": np.random.default_rng(0).normal(-3, 0.5**0.5, 4000)}

    def compute_log_bf(y):
        log_likelihood = lambda x: dist.Normal(x["mean"], 1).log_prob(y)  # noqa: E731
        target = jb.from_prior({"mean": dist.Normal(0, 1)}, log_likelihood)
        result = jb.encompassing_bayes_factor(target, draws, 0, restriction=lambda x: x["mean"] > 0)
        return result.log_bf, result

    gradient, result = jax.jit(jax.grad(compute_log_bf, has_aux=True))(-6.0)
    exact = lambda y: jax.scipy.stats.norm.logcdf(y / 2**0.5) + math.log(2)  # noqa: E731
    assert_log_bf_close(result, exact(-6.0))
    np.testing.assert_allclose(gradient, jax.grad(exact)(-6.0), atol=0.05)


def test_encompassing_empty_restriction_is_unreliable():
    with pytest.raises(jb.UnreliableEstimate, match="0 of 4,000 draws") as error:
        MEANS.run_test(0, restriction=lambda x: x["means"][0] == 0.5)
    assert error.value.estimate.status is jb.Status.UNRESOLVED_HYPOTHESIS


@pytest.mark.parametrize(
    ("restriction", "error", "message"),
    [
        ("delta > 0", TypeError, "must be a function"),
        (lambda x: 0 < x["delta"] < 1, TypeError, r"\(a < b\) & \(b < c\)"),
        (lambda x: True, ValueError, "depends on no parameter"),
        (lambda x: x["beta"] > 0, ValueError, "no parameter 'beta'"),
        (lambda x: x["variance"] > 1, ValueError, "prior of variance is improper"),
        (lambda x: jnp.log(x["delta"] - 1), ValueError, "NaN at a posterior draw"),
    ],
)
def test_encompassing_invalid_restriction_names_cause(restriction, error, message):
    with pytest.raises(error, match=message):
        HYPOTHESES["one-sided"]().run_test(0, restriction=restriction)


@pytest.mark.parametrize("index", [3, -4, np.array([1, 3])])
def test_encompassing_index_out_of_range_raises(index):
    with pytest.raises(ValueError, match=r"out of range for an array of shape \(3,\)"):
        MEANS.run_test(0, restriction=lambda x: x["means"][index] > 0)


def test_check_indices_in_range_or_with_mode_accepts():
    def read(x):
        return x[np.array([-3, 2])], x[x.argmax() - 1], x.at[np.array([5])].get(mode="clip")

    assert check_indices(trace_function(read, jnp.ones(3))) is None


@pytest.mark.parametrize(
    ("restriction", "expected"),
    [
        (lambda x: jnp.all(jnp.diff(x) > 0), [3, -2]),
        (lambda x: (x[0] < 2) & (x[1] <= 3), [1, -1]),
        (lambda x: jnp.array([x[0] > 0, x[1] > 0]), [1, 4]),
        (lambda x: (x[0] > 2) | ~(x[1] > 9), [5]),
        (lambda x: jnp.any(x > 7), [-3]),
        (lambda x: x.argmax() == 1, [1]),
        (lambda x: x - 3, [-2, 1, -1]),
        (lambda x: jnp.maximum(x[0], x[2]) > x[1], [-2]),
        (lambda x: 3 - jnp.minimum(x, 1.5), [2, 1.5, 1.5]),
        (lambda x: x.max() - x.min() < jnp.array([2.0, 5.0]), [-1, 2]),
        (lambda x: jnp.outer(x, x).max(1) > x, [3, 12, 6]),
        (lambda x: x[2] * x.max() + x.min() / -2 > x, [6.5, 3.5, 5.5]),
        (lambda x: jnp.maximum(1.0, 2.0) > x[0], [1]),
        (lambda x: (x > 7).max(), [-3]),
        (lambda x: jnp.maximum(x, 1.5)[x.argmin()], [1.5]),
        (lambda x: jnp.diff(jnp.sort(x)) > 1.5, [-0.5, 0.5]),
        (lambda x: jnp.ptp(x) > jnp.clip(x[1], 0, 1.5), [1.5]),
        (lambda x: x.at[1].set(-jnp.inf).max() > x.at[0].set(-jnp.inf).max(), [-2]),
    ],
)
def test_evaluate_margins_comparisons_give_signed_distances(restriction, expected):
    position = {"x": jnp.array([1.0, 4.0, 2.0])}
    traced = trace_function(lambda position: [restriction(position["x"])], position)
    holds, margins, _ = evaluate_margins(traced, position)
    assert margins.tolist() == expected
    assert holds == (min(expected) > 0)


@pytest.mark.parametrize(
    "restriction",
    [
        lambda x: 2 * x.max() > 0,
        lambda x: -x.max() / 3,
        lambda x: jnp.sort(x)[-1] > 0,
        lambda x: jnp.nanmax(x) > 0,
        lambda x: x.max(keepdims=True) > 0,
        lambda x: jnp.maximum(0.0, 0 * x[0]) < x.max(),
    ],
    ids=["product", "quotient", "sort", "jitted function", "keepdims", "second maximum"],
)
def test_evaluate_margins_with_scales_is_independent_of_units_in_extremum(restriction):
    def compute_scaled_margins(units):
        def evaluate(x, scales=None):
            traced = trace_function(lambda position: [restriction(position["x"] * units)], {"x": x})
            return evaluate_margins(traced, {"x": x}, scales)

        scales = [abs(part) + (part == 0) for part in evaluate(jnp.ones(3)).nested]
        return evaluate(jnp.array([-1.0, -4.0, -2.0]), scales).values

    expected = compute_scaled_margins(np.ones(3))
    assert compute_scaled_margins(np.array([8.0, 0.25, 1.0])) == pytest.approx(expected)
