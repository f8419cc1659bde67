"""Targets from PyMC models. Draws have few shapes, to share compiled code."""

import functools
import math
import os
import subprocess
import sys
from inspect import signature
from unittest import mock

import jax
import normals
import numpy as np
import pytest
from scipy import integrate, stats

import jaxbridge as jb

pm = pytest.importorskip("pymc")

import pytensor  # noqa: E402
import pytensor.tensor as pt  # noqa: E402
import xarray  # noqa: E402

from reference_models import (  # noqa: E402
    priors,
    pymc_models,
)

pytestmark = pytest.mark.filterwarnings("ignore:Numba will use object mode")

Y = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])
GROUP = np.arange(10) % 2
THETA = {"theta": np.random.default_rng(0).beta(3, 9, (4, 1000))}


@pytest.fixture(autouse=True)
def float64(default_precision):
    """PyMC's JAX back end switches float64 on when it is imported, and relies on it."""
    jax.config.update("jax_enable_x64", True)


assert_logml_close = functools.partial(normals.assert_logml_close, max_se=0.05)


def build_model():
    with pm.Model(coords={"group": ["b", "a"], "row": range(10)}) as model:
        mean = pm.Normal("mean", 0, pm.Data("scale", 2.0), dims="group")
        sigma = pm.HalfNormal("sigma", 2)
        mu = pm.Deterministic("mu", mean[pm.Data("index", GROUP, dims="row")], dims="row")
        pm.Normal("y", mu, sigma, observed=pm.Data("outcome", Y, dims="row"), dims="row")
        pm.Potential("tilt", -sigma * np.full(2, 0.5))
    return model


def compute_exact_logml(scale=2.0):
    def integrand(sigma):
        cov = scale**2 * (GROUP[:, None] == GROUP) + sigma**2 * np.eye(10)
        return stats.multivariate_normal.pdf(Y, cov=cov) * stats.halfnorm.pdf(sigma, 0, 2)

    area, _ = integrate.quad(lambda sigma: integrand(sigma) * math.exp(-sigma), 0.05, 20, epsabs=0)
    return math.log(area)


@functools.cache
def fit_model(sampler="nutpie"):
    library = pytest.importorskip(sampler)
    if sampler == "blackjax" and "progress_bar" not in str(signature(library.window_adaptation)):
        pytest.skip("PyMC passes BlackJAX an option that this version no longer has.")
    model = build_model()
    options = {"nuts": {"chain_method": "vectorized"}} if sampler in ("numpyro", "blackjax") else {}
    # PyMC's JAX samplers ask for 100 devices, which other tests must not inherit.
    jax.devices()
    with mock.patch.dict(os.environ):
        idata = pm.sample(
            tune=300,
            chains=4,
            cores=1,
            model=model,
            nuts_sampler=sampler,
            random_seed=1,
            progressbar=False,
            compute_convergence_checks=False,
            **options,
        )
    return model, idata


def evaluate_density(target, position):
    return float(target.log_density(target.unconstrain(position)))


@pytest.mark.parametrize("sampler", ["pymc", "nutpie", "numpyro", "blackjax"])
def test_bridge_each_back_end_gives_exact_logml_and_sampler_log_density(sampler):
    model, idata = fit_model(sampler)
    target = jb.from_pymc(model)
    assert not target.on_host
    assert_logml_close(jb.bridge(target, idata, 0), compute_exact_logml())
    values, sampler_log_density = target.read(idata, None)[:2]
    position = {name: draws[2, 5] for name, draws in values.items()}
    assert sampler_log_density[2, 5] == pytest.approx(evaluate_density(target, position))


def test_bridge_rearranged_result_gives_the_same_logml(tmp_path):
    model, idata = fit_model()
    target = jb.from_pymc(model)
    posterior = idata.posterior.to_dataset()
    xarray.DataTree.from_dict({"posterior": posterior.drop_attrs()}).to_netcdf(tmp_path / "fit.nc")
    expected = jb.bridge(target, idata, 0).logml
    with xarray.open_datatree(tmp_path / "fit.nc") as from_file:
        for draws in (
            from_file,
            idata.posterior,
            posterior.sortby("group").transpose("group", "draw", "chain", ...),
        ):
            assert jb.bridge(target, draws, 0).logml == expected
    arrays = {name: posterior[name].to_numpy() for name in ("sigma", "mu", "mean")}
    assert jb.bridge(target, arrays, 0, chain_axis=0).logml == expected


def test_read_sliced_result_keeps_sampler_log_density_aligned():
    model, idata = fit_model()
    target = jb.from_pymc(model)
    full = target.read(idata, None)
    sliced = target.read(idata.sel(chain=[0, 3], draw=slice(100, None, 3)), None)
    assert np.array_equal(sliced.values["mean"], full.values["mean"][[0, 3], 100::3])
    assert np.array_equal(sliced.sampler_log_density, full.sampler_log_density[[0, 3], 100::3])
    only_posterior = idata.copy()
    only_posterior["posterior"] = idata.posterior.to_dataset().isel(draw=slice(None, None, -1))
    assert target.read(only_posterior, None).sampler_log_density is None


def test_set_data_does_not_recompile_and_old_draws_mismatch(caplog):
    model, idata = fit_model()
    before = jb.from_pymc(model)
    first = jb.bridge(before, idata, 0)
    try:
        pm.set_data({"outcome": Y + 0.1, "index": GROUP[::-1]}, model=model)
        with jax.log_compiles():
            assert jb.bridge(before, idata, 0).logml == first.logml
            after = jb.bridge(jb.from_pymc(model), idata, 0, check=False)
    finally:
        pm.set_data({"outcome": Y, "index": GROUP}, model=model)
    assert after.status == jb.Status.DENSITY_MISMATCH
    assert "Compiling" not in caplog.text


def test_grad_of_logml_in_data_matches_quadrature():
    model, idata = fit_model()

    def logml(scale):
        return jb.bridge(jb.from_pymc(model, data={"scale": scale}), idata, 0).logml

    terms = (np.square(idata.posterior["mean"]).sum("group") / 8 - 1).to_numpy()
    expected = (compute_exact_logml(2.001) - compute_exact_logml(1.999)) / 0.002
    assert abs(jax.grad(logml)(2.0) - expected) < 4 * terms.std() / math.sqrt(terms.size / 3)


def test_from_pymc_changed_model_gives_the_new_density():
    model, position = build_model(), {"mean": np.zeros(2), "sigma": np.array(1.0)}
    before = evaluate_density(jb.from_pymc(model), position)
    with model:
        pm.Potential("more", pt.constant(3.0))
    assert evaluate_density(jb.from_pymc(model), position) == pytest.approx(before + 3)
    shorter = {"index": GROUP[:9], "outcome": Y[:9]}
    pm.set_data(shorter, model=model, coords={"row": range(9)})
    expected = before + 3 - stats.norm.logpdf(Y[9])
    assert evaluate_density(jb.from_pymc(model), position) == pytest.approx(expected)


def test_bridge_with_jax_in_float32_gives_exact_logml():
    target = jb.from_pymc(pymc_models.build("beta-binomial"))
    jax.config.update("jax_enable_x64", False)
    assert_logml_close(jb.bridge(target, THETA, 0, chain_axis=0), -math.log(11))
    assert not jax.config.jax_enable_x64


FIRST_IN_JIT = """
import jax, jaxbridge as jb, numpy as np, pymc as pm
with pm.Model() as model:
    pm.Binomial("k", 10, pm.Beta("theta", 1, 1), observed=2)
run = jax.jit(lambda theta: jb.bridge(jb.from_pymc(model), {"theta": theta}, 0, method="normal"))
for seed in range(2):
    estimate = run(np.random.default_rng(seed).beta(3, 9, 4000))
    assert abs(estimate.logml + np.log(11)) < 4 * estimate.se < 0.02
"""


def test_from_pymc_first_call_inside_jit_gives_exact_logml():
    subprocess.run([sys.executable, "-c", FIRST_IN_JIT], check=True)


@pytest.mark.parametrize("method", ["naive", "smc"])
def test_prior_based_estimator_gives_exact_logml(method):
    assert_logml_close(getattr(jb, method)(jb.from_pymc(fit_model()[0]), 0), compute_exact_logml())


# One for each transform and each conversion to JAX. The benchmark runs them all.
SCALARS = [
    "Cauchy",
    "TruncatedNormal",
    "Pareto",
    "Triangular",
    "VonMises at π",
    "Interpolated",
    "NormalMixture",
    "Truncated Gamma",
    "HalfNormal, no transform",
    "Gamma, softplus",
]


@pytest.mark.parametrize("name", [*SCALARS, *priors.VECTORS])
@pytest.mark.filterwarnings("ignore:SplineWrapper")
def test_prior_only_model_integrates_to_one(name):
    model = priors.model_of((priors.SCALARS | priors.VECTORS)[name])
    assert_logml_close(
        jb.bridge(jb.from_pymc(model), priors.exact_draws(model, 0), 0, chain_axis=0), 0
    )


@pytest.mark.parametrize("name", priors.REFUSED)
def test_from_pymc_invalid_prior_raises(name):
    prior, cause = priors.REFUSED[name]
    error = TypeError if cause in ("point mass", "discrete") else ValueError
    with pytest.raises(error, match=cause):
        jb.from_pymc(priors.model_of(prior))


def test_sample_prior_matches_log_prior():
    with pm.Model() as model:
        top = pm.Uniform("top", 1, 2)
        x = pm.Uniform("x", 0, top, shape=2, transform=pm.distributions.transforms.ordered)
        pm.Normal("next", x[0] + pm.Normal("y", x[1], observed=5.0), 0.1)
    target = jb.from_pymc(model)
    unconstrained = jax.vmap(target.sample_prior)(jax.random.split(jax.random.key(0), 4000))
    position, log_jacobian = jax.vmap(target.constrain)(unconstrained)
    top, x, residual = position["top"], position["x"], position["next"] - position["x"][:, 0] - 5
    assert stats.kstest(x[:, 0] / top, stats.beta(1, 2).cdf).pvalue > 1e-3
    assert stats.kstest(residual, stats.norm(0, 0.1).cdf).pvalue > 1e-3
    expected = np.log(2 / top**2) + stats.norm.logpdf(residual, 0, 0.1)
    np.testing.assert_allclose(
        jax.vmap(target.log_prior)(unconstrained) - log_jacobian, expected, atol=1e-6
    )


def test_sample_prior_of_mixtures_and_angles_has_the_exact_distribution():
    with pm.Model(coords={"unit": range(3)}) as model:
        pm.NormalMixture("x", [0.2, 0.8], mu=[-9, 9], sigma=1, dims="unit")
        pm.VonMises("angle", pm.Normal("mean", 0, 1e-3, dims="unit"), 4)
    target = jb.from_pymc(model)
    assert not target.compiled.sample_prior.on_host
    draw = jax.jit(jax.vmap(lambda key: target.constrain(target.sample_prior(key))[0]))
    position = draw(jax.random.split(jax.random.key(0), 4000))
    assert stats.binomtest(int((position["x"] < 0).sum()), 12_000, 0.2).pvalue > 1e-3
    assert stats.kstest(position["angle"].ravel(), stats.vonmises(4).cdf).pvalue > 1e-3
    for name in ("x", "angle"):
        assert abs(np.corrcoef(position[name].T)[0, 1]) < 4 / math.sqrt(4000)


def test_log_density_of_rewritten_logistic_likelihood_is_exact():
    outcome, logit = GROUP == 1, 20 * (Y - 1.3)
    with pm.Model() as model:
        eta = pm.Flat("slope") * logit
        pm.Bernoulli("y", logit_p=eta, observed=outcome)
        pm.Binomial("k", 3, logit_p=eta, observed=GROUP)
    log_success, log_failure = -np.logaddexp(0, -logit), -np.logaddexp(0, logit)
    expected = np.where(
        outcome, math.log(3) + 2 * log_success + 2 * log_failure, 4 * log_failure
    ).sum()
    assert evaluate_density(jb.from_pymc(model), {"slope": np.array(1.0)}) == pytest.approx(
        expected
    )


def test_log_density_with_invalid_parameter_is_minus_infinity():
    with pm.Model() as model:
        pm.Gamma("y", pm.Normal("alpha"), 1, observed=2.0)
    assert evaluate_density(jb.from_pymc(model), {"alpha": np.array(-0.5)}) == -np.inf


def test_flat_prior_is_integrated_as_written_and_sample_prior_raises():
    with pm.Model() as model:
        theta = pm.Flat("theta", transform=pm.distributions.transforms.logodds)
        pm.Potential("kernel", 2 * pt.log(theta) + 8 * pt.log1p(-theta))
    target = jb.from_pymc(model)
    assert_logml_close(jb.bridge(target, THETA, 0, chain_axis=0), -math.log(11 * 45))
    with pytest.raises(ValueError, match="theta is flat"):
        target.sample_prior(jax.random.key(0))


def test_model_without_jax_form_runs_on_the_host():
    errors = []

    @pytensor.wrap_py([pt.dscalar, pt.lscalar], [pt.dscalar])
    def black_box(theta, k):
        if errors:
            raise errors[0]
        return np.array(
            math.log(math.comb(10, k)) + k * np.log(theta) + (10 - k) * np.log1p(-theta)
        )

    with pm.Model() as model:
        k = pm.Data("k", np.int64(2)).astype("int64")
        pm.Potential("likelihood", black_box(pm.Beta("theta", 1, 1), k))
    target = jb.from_pymc(model)
    assert target.on_host
    assert_logml_close(jb.bridge(target, THETA, 0, chain_axis=0), -math.log(11))
    errors.append(ZeroDivisionError("mine"))
    with pytest.raises(ZeroDivisionError, match="mine"):
        jb.bridge(target, THETA, 0, chain_axis=0)


def test_sample_prior_without_jax_sampler_runs_on_the_host():
    with pm.Model() as model:
        pm.Wald("x", 1, 2, shape=2)
    target = jb.from_pymc(model)
    x = np.exp(jax.vmap(target.sample_prior)(jax.random.split(jax.random.key(0), 1000))["x"])
    assert stats.kstest(x.ravel(), stats.invgauss(0.5, scale=2).cdf).pvalue > 1e-3


def test_data_that_determine_a_shape_are_compiled_as_constants():
    with pm.Model() as model:
        indices = pm.Data("keep", GROUP).nonzero()
        pm.Potential("terms", pm.logp(pm.Normal.dist(pm.Normal("mu")), pt.constant(Y)[indices]))
    for keep in (GROUP, 1 - GROUP):
        pm.set_data({"keep": keep}, model=model)
        target = jb.from_pymc(model)
        expected = stats.norm.logpdf([0, *Y[keep == 1]]).sum()
        assert not target.on_host
        assert evaluate_density(target, {"mu": np.array(0.0)}) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:The `pymc.dims`", "ignore::pymc.exceptions.ImputationWarning")
def test_log_density_with_named_axes_and_missing_observations_is_exact():
    import pymc.dims as pmd

    with pm.Model(coords={"group": ["a", "b"]}) as model:
        scale = pmd.HalfNormal("scale", pmd.Data("width", [1.0, 2.0], dims="group"), dims="group")
        pm.Normal("y", 0, scale.values, observed=np.array([np.nan, 0.5]))
    position = {"scale": np.array([0.5, 3.0]), "y_unobserved": np.array([0.1])}
    expected = stats.halfnorm.logpdf([0.5, 3], 0, [1, 2]) + np.log([0.5, 3])
    expected += stats.norm.logpdf([0.1, 0.5], 0, [0.5, 3])
    assert evaluate_density(jb.from_pymc(model), position) == pytest.approx(expected.sum())


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda mu: pm.Normal("y", mu, observed=pm.Minibatch(Y, batch_size=2), total_size=10),
        lambda mu: pm.Potential("noise", mu * pm.Normal.dist()),
    ],
)
def test_from_pymc_random_density_raises(likelihood):
    with pm.Model() as model:
        likelihood(pm.Normal("mu"))
    with pytest.raises(ValueError, match="density is random"):
        jb.from_pymc(model)


def test_from_pymc_invalid_input_raises():
    model, idata = fit_model()
    target, posterior = jb.from_pymc(model), idata.posterior.to_dataset()
    for draws, error, message in [
        (posterior.drop_vars("sigma"), ValueError, "lack the free variable sigma"),
        (posterior.sel(group=["a"]), ValueError, r"mean have shape \(4, 1000, 1\)"),
        (np.zeros((100, 3)), TypeError, "result of pm.sample"),
    ]:
        with pytest.raises(error, match=message):
            jb.bridge(target, draws, 0)
    with pytest.raises(TypeError, match=r"takes a pymc\.Model"):
        jb.from_pymc(idata)
    with pytest.raises(ValueError, match="'width'"):
        jb.from_pymc(model, data={"width": 1.0})
    with pytest.raises(ValueError, match="shape"):
        jb.from_pymc(model, data={"outcome": Y[:3]})
    with pytest.raises(TypeError, match="integers"):
        jb.from_pymc(model, data={"index": Y})
