"""Bayes factors and model probabilities: their values, their standard errors and how they print."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxbridge as jb


def make_estimate(logml, se, status=jb.Status.OK):
    logml, se = jnp.asarray(logml, float), jnp.asarray(se, float)
    solved = jb.solve(np.zeros(4000), np.zeros(1500))
    return dataclasses.replace(solved, logml=logml, se=se, code=jnp.asarray(status, jnp.int32))


def test_bayes_factor_of_independent_estimates_adds_errors_in_quadrature(precision):
    a, b = make_estimate(-37.534131, 0.003), make_estimate(-37.798306, 0.004)
    factor = jb.bayes_factor(a, b)
    assert factor.bf == pytest.approx(1.302356, abs=1e-5)
    assert factor.se == pytest.approx(0.005)
    assert jb.bayes_factor(b, a).log_bf == -factor.log_bf
    assert jb.bayes_factor(a, -37.798306).se == pytest.approx(0.003)
    assert "bf=1.3024 ± 0.0065" in repr(factor)


def test_bayes_factor_beyond_float64_range_prints():
    assert jb.bayes_factor(make_estimate(200, 0.01), 0).bf == pytest.approx(math.exp(200))
    assert "(1.970 ± 0.020)e+434" in repr(jb.bayes_factor(make_estimate(1000, 0.01), 0))
    assert "bf=2e+434 ×/÷ 3," in repr(jb.bayes_factor(make_estimate(1000, math.log(3)), 0))


def test_bayes_factor_of_batch_prints_table():
    lines = repr(
        jb.bayes_factor(np.array([math.log(3), math.nan]), make_estimate(0, 0.01))
    ).splitlines()
    assert "3.000 ± 0.030" in lines[1] and "nan" in lines[2]


def test_compare_with_distant_logmls_does_not_overflow(precision):
    result = jb.compare({"c": 0, "a": 800, "b": 801})
    assert result.names == ("c", "a", "b")
    np.testing.assert_allclose(result.prob, [0, 0.268941, 0.731059], atol=1e-6)
    assert not result.prob_se.any()


@pytest.mark.parametrize("prior", [[0.6, 0.4], (3, 2), {"H1": 0.4, "H0": 0.6}])
def test_compare_with_prior_weights_applies_them(prior):
    result = jb.compare({"H0": -37.534131, "H1": -37.798306}, prior)
    assert result.prob[0] == pytest.approx(0.661423, abs=1e-6)


def test_compare_prob_se_matches_simulated_std():
    logml, se = np.array([0, 0.5, -1]), np.array([0.01, 0.03, 0.02])
    result = jb.compare(dict(zip("abc", map(make_estimate, logml, se, strict=True), strict=True)))
    simulated = special.softmax(np.random.default_rng(0).normal(logml, se, (100_000, 3)), axis=1)
    np.testing.assert_allclose(result.prob_se, simulated.std(0), rtol=0.01)


@pytest.mark.parametrize(
    "prior", [[-1, 2], [1], [1, 1, 1], [0, 0], [1, math.nan], {"a": 1, "c": 1}]
)
def test_compare_with_invalid_prior_raises(prior):
    with pytest.raises(ValueError, match="prior"):
        jb.compare({"a": 0.0, "b": 1.0}, prior)


def test_compare_with_unreliable_estimate_raises_or_gives_nan_in_batch():
    reliable, unreliable = make_estimate(0, 0.01), make_estimate(1, 0.01, jb.Status.POOR_OVERLAP)
    with pytest.raises(jb.UnreliableEstimate, match=r"'unreliable' .*POOR_OVERLAP"):
        jb.compare({"reliable": reliable, "unreliable": unreliable})
    with pytest.raises(jb.UnreliableEstimate, match="POOR_OVERLAP"):
        jb.bayes_factor(reliable, unreliable)
    batch = jax.tree.map(lambda *parts: jnp.stack(parts), reliable, unreliable)
    np.testing.assert_array_equal(jax.jit(jb.bayes_factor)(batch, reliable).log_bf, [0, np.nan])
    np.testing.assert_array_equal(jb.compare({"a": batch, "b": reliable}).prob[:, 0], [0.5, np.nan])


def test_repr_rounds_to_two_digits_of_se():
    a, b = make_estimate(-37.534131, 0.00312), make_estimate(-37.798306, 0.004)
    assert "logml=-37.5341 ± 0.0031" in repr(a)
    header, first, second = repr(jb.compare({"H0": a, "H1": b})).splitlines()[:3]
    assert "probability" in header and second.startswith("H1")
    assert first.startswith("H0") and "0.5657 ± 0.0012" in first


def test_compare_with_fit_instead_of_estimate_raises():
    xarray = pytest.importorskip("xarray")
    for fit in (xarray.DataTree(), xarray.Dataset(), object()):
        with pytest.raises(TypeError, match=r"'H0' must be an Estimate.*bridge"):
            jb.compare({"H0": fit, "H1": 0.0})


def test_compare_under_jit_matches_eager(precision):
    def compare_models(a, b):
        return jb.compare({"far": 0.0, "a": a, "b": b, "excluded": 900.0}, prior=[1, 1, 1, 0])

    inputs = make_estimate(800.0, 0.03), make_estimate(801.0, 0.04)
    for result in (compare_models(*inputs), jax.jit(compare_models)(*inputs)):
        np.testing.assert_allclose(result.prob, [0, 0.268941, 0.731059, 0], atol=1e-6)
        np.testing.assert_allclose(result.prob_se[1:3], 0.268941 * 0.731059 * 0.05, rtol=1e-4)


def test_compare_with_unreliable_estimate_names_model():
    with pytest.raises(jb.UnreliableEstimate, match="'b' is unreliable"):
        jb.compare({"a": 0, "b": make_estimate(1.0, 0.01, status=jb.Status.HEAVY_TAILS)})


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_compare_gives_bayes_factors_over_reference_in_given_order(transform, precision):
    def compare_models(a, b):
        models = {"b": b, "exact": -3.0, "a": a}
        return jb.compare(models, [9, 1, 1]), jb.compare(models, reference="b")

    best, named = transform(compare_models)(make_estimate(1, 0.03), make_estimate(0, 0.04))
    assert (best.reference, named.reference) == ("a", "b")
    np.testing.assert_allclose([best.log_bf, named.log_bf], [[-1, -4, 0], [0, -3, 1]])
    np.testing.assert_allclose(best.log_bf_se, [0.05, 0.03, 0], rtol=1e-6)
    np.testing.assert_allclose(named.log_bf_se, [0, 0.04, 0.05], rtol=1e-6)
    assert best.to_pandas()["log_bf"].to_dict() == {"b": -1, "exact": -4, "a": 0}
    assert [row[0] for row in best.to_table().rows[1:]] == ["b", "a", "exact"]


def test_compare_of_batch_has_reference_for_each_element():
    models = {"a": np.array([1.0, -2.0, np.nan]), ("b", 1): 0.0, "c": -1.0}
    result = jb.compare(models)
    assert result.reference[:2].tolist() == ["a", ("b", 1)]
    np.testing.assert_array_equal(result.log_bf[:, 0], [0, -2, np.nan])
    np.testing.assert_array_equal(jb.compare(models, reference="c").log_bf[2], [np.nan, 1, 0])
    assert repr(result).count("reference") == 2


@pytest.mark.parametrize("reference", ["c", 0, ["a"]])
def test_compare_with_unknown_reference_raises(reference):
    with pytest.raises(ValueError, match="one of the names 'a', 'b'"):
        jb.compare({"a": 0.0, "b": 1.0}, reference=reference)


def test_table_from_tiny_to_huge_factors_prints_in_both_bases():
    models = {k: jb.Estimate.from_logml(k * math.log(10), 0.01) for k in (-300, 300, 0)}
    comparison = jb.compare(models, reference=0)
    header, best, reference, worst = comparison.to_table(base=10).rows
    assert header[1:3] == ["log10ml", "log10 BF"] and reference[3] == "1 (reference)"
    assert best[2:] == ["300.0000 ± 0.0061", "(1.000 ± 0.014)e+300", "0.333", "> 0.9999"]
    assert (worst[3], worst[5]) == ("(1.000 ± 0.014)e-300", "(1.000 ± 0.014)e-600")
    assert "690.776 ± 0.014" in repr(comparison)
    with pytest.raises(ValueError, match="base is 2"):
        comparison.to_table(base=2)


def test_repr_of_many_models_counts_omitted_rows():
    comparison = jb.compare({index: index / 100 for index in range(1024)})
    assert repr(comparison).splitlines()[1].startswith("1023") and "992 less" in repr(comparison)
    assert len(comparison.to_table().rows) == 1025


def test_bayes_factor_says_which_model_it_favors():
    a, b = make_estimate(0, 0.01), make_estimate(math.log(4), 0.01)
    assert "favour the second model over the first model by a factor of 4.0" in repr(
        jb.bayes_factor(a, b)
    )
    assert "favour H1 over H0" in repr(jb.bayes_factor(b, a, names=("H1", "H0")))
    assert "neither" in repr(jb.bayes_factor(a, 0.015))
    batch = jb.bayes_factor(a, np.array([-1, 1, 0.015, np.nan]), names=("a", "b"))
    assert batch.favored.tolist() == ["a", "b", None, None]
    with pytest.raises(ValueError, match="two names"):
        jb.bayes_factor(a, b, names="ab")


def test_compare_with_series_reads_names_from_index():
    pandas = pytest.importorskip("pandas")
    comparison = jb.compare(pandas.Series({"a": 0.0, "b": math.log(3)}))
    assert comparison.names == ("a", "b") and comparison.prob == pytest.approx([0.25, 0.75])
    with pytest.raises(ValueError, match="models repeats the names 'a'"):
        jb.compare(pandas.Series([0.0, 1.0], ["a", "a"]))


def test_comparison_of_batch_with_tuple_names_converts_to_pandas():
    pytest.importorskip("pandas")
    frame = jb.compare({("a", "c"): np.arange(2.0), ("a", "b"): 5.0}).to_pandas()
    assert frame.index[2] == (1, ("a", "c")) and frame["logml"].tolist() == [0, 5, 1, 5]


def test_bayes_factor_with_dict_keys_as_names_favors_by_name():
    models = {"a": 0.0, "b": 1.0}
    assert jb.bayes_factor(*models.values(), names=models.keys()).favored == "b"


def test_compare_with_invalid_batch_shapes_or_prior_names_argument():
    with pytest.raises(ValueError, match=r"\(3,\) in 'a', \(2,\) in 'b'"):
        jb.compare({"a": np.zeros(3), "b": np.zeros(2)})
    with pytest.raises(TypeError, match="prior is 'uniform'"):
        jb.compare({"a": 0.0}, prior="uniform")
