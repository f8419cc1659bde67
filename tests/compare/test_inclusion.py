"""Inclusion Bayes factors: their values, their errors, and how terms are read."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxbridge as jb
from reference_models import model_sets
from reference_models.model_sets import FACTORIAL_TERMS

LOGML = np.log([1.0, 2, 3, 5, 7])
SE = np.array([0.01, 0.03, 0.02, 0.04, 0.02])


def compute_inclusion(logml=LOGML, prior=None, matched=False, terms=FACTORIAL_TERMS):
    models = {name: jb.Estimate.from_logml(logml[i], SE[i]) for i, name in enumerate(terms)}
    return jb.inclusion_bayes_factors(jb.compare(models, prior), terms, matched=matched)


@pytest.mark.parametrize("matched", [False, True])
@pytest.mark.parametrize("case", model_sets.read_bayestestr()["cases"])
def test_inclusion_on_same_logmls_equals_bayestestr(case, matched):
    for actual, expected in model_sets.pair_with_bayestestr(case, matched):
        np.testing.assert_allclose(actual, expected, atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_inclusion_of_factorial_models_has_exact_values(transform, precision):
    result = transform(compute_inclusion)(LOGML)
    assert result.names == ("a", "b", "a:b")
    np.testing.assert_allclose(result.bf, [14 / 4 / 1.5, 15 / 3 / 1.5, 7 / 11 * 4], rtol=1e-5)
    np.testing.assert_allclose(result.prob, np.array([14, 15, 7]) / 18, rtol=1e-5)
    matched = transform(lambda logml: compute_inclusion(logml, matched=True))(LOGML)
    np.testing.assert_allclose(matched.bf, [7 / 4, 8 / 3, 7 / 5], rtol=1e-5)
    assert matched.to_pandas().loc["a:b", "se"] == pytest.approx(np.hypot(0.04, 0.02))


@pytest.mark.parametrize("matched", [False, True])
def test_inclusion_errors_match_simulated_std(matched):
    prior = [1, 2, 1, 3, 2]
    simulated = np.random.default_rng(0).normal(LOGML, SE, (20_000, 5)).T
    batch, result = (compute_inclusion(logml, prior, matched) for logml in (simulated, LOGML))
    np.testing.assert_allclose(result.se, batch.log_bf.std(0), rtol=0.02)
    np.testing.assert_allclose(result.prob_se, batch.prob.std(0), rtol=0.02)


def test_inclusion_beyond_float64_range_stays_finite():
    result = compute_inclusion(np.array([0, 2000.0, 0, 2000, -3000]))
    np.testing.assert_allclose(result.log_bf[::2], [2000 - np.log(1.5), -5000 + np.log(2)])
    assert np.isfinite(result.se).all() and "e+868" in repr(result) and "e-2172" in repr(result)


def test_inclusion_of_undefined_term_is_nan_and_leaves_other_gradients_finite():
    def compute_log_bf(logml):
        return compute_inclusion(logml, prior=[1, 1, 1, 1, 0]).log_bf

    result = compute_inclusion(prior=[1, 1, 1, 1, 0])
    assert np.isnan(result.log_bf[2]) and result.prob[2] == 0 and "no Bayes factor" in repr(result)
    gradient = jax.jit(jax.grad(lambda logml: compute_log_bf(logml)[0]))(LOGML)
    np.testing.assert_allclose(gradient, [-1 / 4, 2 / 7, -3 / 4, 5 / 7, 0], atol=1e-6)


def test_inclusion_in_study_gives_nan_only_for_failed_replications():
    def replicate(key):
        is_failed = jax.random.bernoulli(key)
        return compute_inclusion(jax.numpy.where(is_failed, np.nan, LOGML)), is_failed

    result, is_failed = jb.study(replicate, 0, 8)
    assert 0 < is_failed.sum() < 8 and np.isnan(result.log_bf[is_failed]).all()
    np.testing.assert_allclose(result.bf[~is_failed, 2], 28 / 11, rtol=1e-5)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("a:b", "b : a", True),
        ("(a:b|g)", "b:a | g", True),
        ("a|g", "g|a", False),
        ("a|g", "a:g", False),
        ("I(x[1:2] * 2):b", "b:I(x[1:2] * 2)", True),
        ("f(a:b)", "f(b:a)", False),
        ("sigma ~ a:b", "sigma~b:a", True),
        ("sigma ~ a", "a", False),
    ],
)
def test_terms_in_other_spelling_are_same_only_if_equivalent(first, second, is_same):
    result = compute_inclusion(terms={0: [], 1: [first], 2: [second]})
    assert result.names == ((first,) if is_same else (first, second))


def test_terms_of_estimates_apply_unless_given():
    own = dataclasses.replace(jb.Estimate.from_logml(1.0), terms=("a",))
    comparison = jb.compare({"own": own + 1, "number": 0.0})
    assert jb.inclusion_bayes_factors(comparison, {"number": []}).log_bf.tolist() == [2]
    assert jb.inclusion_bayes_factors(comparison, {"number": ["b"], "own": []}).names == ("b",)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (None, "model 0 are not known"),
        ({0: [], 2: ["a"]}, "has the names 2"),
        ({0: [], 1: "ab"}, "list of non-empty strings"),
        ({0: [], 1: [1]}, "list of non-empty strings"),
        ({0: [], 1: ["a * b"]}, "is a formula"),
        ({0: [], 1: []}, "No model has a term"),
        ([[], ["a"]], "must map"),
    ],
)
def test_inclusion_with_invalid_terms_raises(terms, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.inclusion_bayes_factors(jb.compare({0: 0.0, 1: 1.0}), terms)


def test_inclusion_of_1024_models_is_exact_and_compiles_nothing(compilations):
    effects = {f"x{index}": index - 4.5 for index in range(10)}
    terms = model_sets.list_subsets(list(effects))
    models = {
        name: jb.Estimate.from_logml(sum(map(effects.get, subset)), 0.01)
        for name, subset in terms.items()
    }
    result = jb.inclusion_bayes_factors(jb.compare(models), terms, matched=True)
    assert dict(zip(result.names, result.log_bf, strict=True)) == pytest.approx(effects)
    assert not compilations


@pytest.mark.parametrize(
    "terms",
    [
        {"first": ["I(x**2)"], "second": ["I(x ** 2)", "z"]},
        {"first": {"I(x**2)": True, "z": False}, "second": {"I(x**2)": 1, "z": 1}},
    ],
    ids=["whitespace", "indicators"],
)
def test_inclusion_with_other_forms_of_terms_finds_shared_term(terms):
    result = compute_inclusion(terms=terms)
    assert result.names == ("I(x**2)", "z")
    assert result.log_bf == pytest.approx([np.nan, np.log(2)], nan_ok=True)
