"""Model-averaged draws: their distribution, their errors, and the fits that they read."""

import collections
import types

import jax
import numpy as np
import numpyro
import pytest

import jaxbridge as jb
from reference_models.model_sets import build_factorial_models

xarray = pytest.importorskip("xarray")

RNG = np.random.default_rng(0)
COMPARISON = jb.compare({"small": 0.0, "large": np.log(3)})
VALUES = RNG.normal([1, 2], 0.1, (4, 250, 2))
A, B = np.moveaxis(VALUES, -1, 0)
SMALL = {"a": RNG.normal(5, 0.1, 1000)}


def average_fit(fit, small=SMALL, **options):
    return jb.average_draws(COMPARISON, {"small": small, "large": fit}, 0, **options)


def make_labeled(means, labels, dim="term"):
    values = RNG.normal(means, 1e-3, (2, 50, len(means)))
    return xarray.Dataset({"beta": (("chain", "draw", dim), values)}, {dim: labels})


def test_average_draws_keeps_joint_draws_and_fills_absent_parameters(precision):
    tree = average_fit({"b": B.ravel(), "a": A.ravel()}, num_draws=10_000)
    a, b = tree.posterior["a"].values, tree.posterior["b"].values
    is_small = tree.sample_stats["model"].values == "small"
    assert a.shape == (1, 10_000) and abs(is_small.mean() - 0.25) < 4 * (3 / 16 / 10_000) ** 0.5
    assert (b[is_small] == 0).all() and np.isin(a[is_small], SMALL["a"]).all()
    assert {*zip(a[~is_small], b[~is_small], strict=True)} == {*map(tuple, VALUES.reshape(-1, 2))}
    assert tree["mean"]["b"] == pytest.approx(0.75 * B.mean())
    filled = average_fit({"b": B.ravel(), "a": A.ravel()}, {}, fill_value={"b": np.inf})
    assert np.isinf(filled.posterior["b"]).any() and filled.posterior["a"].min() == 0


def test_average_draws_in_arviz_has_ess_of_distinct_draws():
    arviz = pytest.importorskip("arviz")
    fits = {"only": {"a": RNG.normal(size=200), "s/v": RNG.normal(size=(200, 2))}}
    summary = arviz.summary(jb.average_draws(jb.compare({"only": 0.0}), fits, 0))
    assert list(summary.index) == ["a", "s.v[0]", "s.v[1]"] and summary["ess_bulk"].max() < 400


def test_mean_se_over_replications_covers_exact_mean():
    models = {name: build_factorial_models()[name] for name in ("b", "a * b")}
    logmls = {name: model.compute_logml() for name, model in models.items()}
    exact = jb.compare(logmls).prob[1] * models["a * b"].compute_means()["a"]
    z_scores = []
    for seed in range(100):  # The draws and the probabilities contribute about equally.
        rng = np.random.default_rng(seed)
        noisy = {k: jb.Estimate.from_logml(rng.normal(x, 0.03), 0.03) for k, x in logmls.items()}
        fits = {name: model.sample(rng, 1000, 0.5) for name, model in models.items()}
        tree = jb.average_draws(jb.compare(noisy), fits, seed, var_names="a", num_draws=1)
        z_scores.append(float((tree["mean"]["a"] - exact) / tree["mean_se"]["a"]))
    assert np.sqrt(np.mean(np.square(z_scores))) == pytest.approx(1, abs=0.22)


def build_emcee_sampler():
    emcee = pytest.importorskip("emcee")

    def log_prob(x):
        return -50 * np.square(x - [1, 2]).sum(-1)

    sampler = emcee.EnsembleSampler(16, 2, log_prob, vectorize=True)
    sampler.random_state = np.random.RandomState(0).get_state()
    sampler.run_mcmc(VALUES[0, :16], 300)
    return sampler, {"column_names": {"large": ["a", "b"]}}


def build_numpyro_mcmc():
    def model():
        a = numpyro.sample("a", numpyro.distributions.Normal(1, 0.1))
        numpyro.deterministic("b", 2 * a)
        numpyro.deterministic("is_large", a > 1)

    kernel = numpyro.infer.NUTS(model)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=100, num_samples=500, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return mcmc, {}


def build_multitrace():
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        pm.Deterministic("b", 2 * pm.LogNormal("a"))
        traces = [pm.backends.NDArray(model=model) for _ in A]
    for chain, (trace, values) in enumerate(zip(traces, A, strict=True)):
        trace.setup(len(values), chain)
        for value in values:
            trace.record({"a_log__": np.array(np.log(value))}, in_warmup=False)
    return pm.backends.base.MultiTrace(traces), {}


def build_weighted_points():
    points = RNG.normal([1.1, 2.1], 0.2, (4000, 2))
    return points, (np.square(points - [1.1, 2.1]) / 0.08 - np.square(points - [1, 2]) / 0.02).sum(
        1
    )


POINTS, LOG_WEIGHTS = build_weighted_points()
NAMED_POINTS = {"a": POINTS[:, 0], "b": POINTS[:, 1]}
DATASET = xarray.Dataset({"a": (("draw", "chain"), A.T), "b": (("chain", "draw"), B)})
BY_CHAIN = {"chain_axis": {"large": 0}}
State = collections.namedtuple("HMCState", "position logdensity")
Particles = collections.namedtuple("SMCState", "particles weights")
CONTAINERS = {
    "dict by chain": lambda: ({"a": A, "b": B, "empty": VALUES[..., :0]}, BY_CHAIN),
    "unequal chains": lambda: ([{"a": A[i, i:], "b": B[i, i:]} for i in range(4)], BY_CHAIN),
    "data frame": lambda: (DATASET.to_dataframe(), {}),
    "DataTree": lambda: (xarray.DataTree.from_dict({"posterior": DATASET}), {}),
    "stacked Dataset": lambda: (DATASET.stack(sample=("chain", "draw")), {}),
    "BlackJAX": lambda: (State({"a": A, "b": B}, A), BY_CHAIN),
    "SMC": lambda: (Particles(NAMED_POINTS, np.exp(LOG_WEIGHTS)), {}),
    "log_weights": lambda: (NAMED_POINTS, {"log_weights": {"large": LOG_WEIGHTS}}),
    "dynesty": lambda: (
        types.SimpleNamespace(samples=POINTS, logwt=LOG_WEIGHTS),
        {"column_names": {"large": ["a", "b"]}},
    ),
    "emcee": build_emcee_sampler,
    "MultiTrace": build_multitrace,
    "NumPyro": build_numpyro_mcmc,
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_average_draws_from_each_container_has_exact_means(container):
    fit, options = CONTAINERS[container]()
    tree = average_fit(fit, **options)
    for name, expected in {"a": 2, "b": 1.5}.items():
        assert abs(tree["mean"][name] - expected) < 4 * tree["mean_se"][name] < 0.06
    is_large = tree.sample_stats["model"].values == "large"
    assert tree.posterior["b"].values[is_large].mean() == pytest.approx(2, abs=0.04)


def test_average_draws_matches_elements_by_label():
    tree = average_fit(make_labeled([8, 4], ["z", "x"]), make_labeled([4, 12], ["x", "y"], "other"))
    assert tree["mean"]["beta"].to_series().to_dict() == pytest.approx(
        {"x": 4, "y": 3, "z": 6}, abs=0.01
    )
    tree = average_fit(make_labeled([2, 1], [1, 0]), make_labeled([1, 2], [0, 1]))
    np.testing.assert_allclose(tree.posterior["beta"][0], [[1, 2]] * 4000, atol=0.01)


@pytest.mark.parametrize(
    ("fit", "options", "message"),
    [
        ({"a": VALUES[0]}, {}, r"elements of a .* \(\) in 'small', \(2,\) in 'large'"),
        ({"a": A}, {}, "too few draws: 4"),
        (VALUES[0], {}, "'large' are one unnamed array"),
        (VALUES[0], {"column_names": {"large": ["a"]}}, "name for each column"),
        (SMALL, {"log_weights": LOG_WEIGHTS}, "dict by model name"),
        (SMALL, {"chain_axis": {"other": 0}}, "has the names 'other'"),
        (SMALL, {"var_names": ["a", "c"]}, "var_names has 'c'"),
        (SMALL, {"fill_value": {"c": 1}}, "fill_value has 'c'"),
        (SMALL, {"fill_value": None}, "Pass a number"),
        (SMALL, {"num_draws": 0}, "num_draws is 0"),
        (jb.Estimate.from_logml(0.0), {}, "not an Estimate"),
    ],
)
def test_average_draws_with_invalid_input_raises(fit, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        average_fit(fit, **options)


def test_average_draws_with_default_labels_of_other_length_raises():
    with pytest.raises(ValueError, match="cannot be matched"):
        average_fit(make_labeled([1, 2], [0, 1]), make_labeled([2], [0]))


def test_average_draws_with_missing_fit_batch_or_trace_raises():
    with pytest.raises(ValueError, match="lacks the models 'large'"):
        jb.average_draws(COMPARISON, {"small": SMALL}, 0)
    with pytest.raises(ValueError, match="selects one from a batch"):
        jb.average_draws(jb.compare({"small": np.zeros(2)}), {"small": SMALL}, 0)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(average_fit)(SMALL)


def test_average_draws_with_integer_labels_from_zero_matches_by_label():
    mean = average_fit(make_labeled([4, 8], [0, 1]), make_labeled([8, 4], [1, 2]))["mean"]["beta"]
    assert mean.sel(term=[0, 1, 2]).values == pytest.approx([3, 8, 1], abs=4e-4)
    fits = (make_labeled([4, 8], labels, "beta_dim_0") for labels in ([0, 1], [1, 2]))
    assert average_fit(*fits)["mean"]["beta"].values == pytest.approx([4, 8], abs=4e-4)


def test_average_draws_with_pandas_inputs_matches_columns_by_name():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": A.ravel(), "b": B.ravel()})
    fits = pandas.Series({"small": {"x": frame}, "large": {"x": frame[["b", "a"]], "y": A.ravel()}})
    options = {"var_names": pandas.Index(["x", "y"]), "fill_value": pandas.Series({"y": 4.0})}
    mean = jb.average_draws(COMPARISON, fits, 0, **options)["mean"]
    assert mean["x"].sel(x_dim_0=["a", "b"]).values == pytest.approx([A.mean(), B.mean()])
    assert mean["y"] == pytest.approx(1 + 0.75 * A.mean())


def test_average_draws_with_one_numbered_column_and_jax_fill_value_averages_it():
    tree = average_fit(A.ravel(), {}, column_names={"large": [0]}, fill_value=jax.numpy.ones(()))
    assert tree["mean"]["0"] == pytest.approx(0.25 + 0.75 * A.mean())


def test_average_draws_with_parameter_named_as_dimension_renames_it():
    tree = average_fit({"draw": A.ravel(), "a": B.ravel()})
    assert set(tree.posterior.data_vars) == set(tree["mean"].data_vars) == {"a", "draw_values"}
    assert tree["mean"]["draw_values"] == pytest.approx(0.75 * A.mean())
