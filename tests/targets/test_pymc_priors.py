"""PyMC and Bambi models whose prior, as written, does not integrate to 1."""

import jax
import numpy as np
import pytest
from normals import assert_logml_close
from scipy import stats

import jaxbridge as jb

pm = pytest.importorskip("pymc")

import pytensor  # noqa: E402
import pytensor.tensor as pt  # noqa: E402
from pymc.distributions import transforms  # noqa: E402

from reference_models.priors import model_of  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The `pymc.dims`", "ignore:Numba will use object")

Y = np.array([0.3, 1.1, 0.4, 2.0])
ORDERED = {"x": np.sort(np.random.default_rng(0).normal(size=(4000, 3)))}


@pytest.fixture(autouse=True)
def float64(default_precision):
    jax.config.update("jax_enable_x64", True)


def bridge_model(build, draws=ORDERED):
    return jb.bridge(jb.from_pymc(model_of(build)), draws, 0, method="gaussian")


def restrict(condition):
    return pm.Potential("term", pt.switch(pt.all(condition), 0, -np.inf))


def restrict_order():
    restrict(pt.diff(pm.Normal("x", shape=3)) > 0)


def transform_order():
    pm.Normal("x", shape=3, transform=transforms.ordered)


def order_flat():
    x = pm.Flat("x", shape=3, transform=transforms.ordered)
    pm.Potential("term", pm.logp(pm.Normal.dist(), x))


@pytest.mark.optimised
@pytest.mark.parametrize("build", [restrict_order, transform_order, order_flat])
def test_bridge_ordered_prior_is_renormalized(build):
    estimate = bridge_model(build)
    assert_logml_close(estimate, 0)
    assert "x was renormalised: as written, the log of its integral is -1.7" in repr(estimate)


@pytest.mark.parametrize("build", [restrict_order, transform_order])
def test_bridge_ordered_prior_with_its_own_constant_keeps_its_value(build):
    estimate = bridge_model(lambda: (build(), pm.Potential("constant", pt.log(6))))
    assert_logml_close(estimate, 0)
    assert "renormalised" not in repr(estimate)


def test_bridge_ordered_truncated_prior_integrates_to_one():
    def build():
        pm.Truncated("x", pm.Gamma.dist(2, 1), lower=1, shape=3, transform=transforms.ordered)

    uniform = np.random.default_rng(0).random((4000, 3))
    draws = {"x": np.sort(stats.gamma(2).isf(uniform * stats.gamma(2).sf(1)))}
    assert_logml_close(bridge_model(build, draws), 0)


TERMS = {
    "censored": (lambda x: pm.Potential("term", pm.logcdf(pm.Normal.dist(x[0]), Y)), "likelihood"),
    "black box": (
        lambda x: pm.Potential("term", pytensor.wrap_py([pt.dvector], [pt.dscalar])(np.sum)(x)),
        "likelihood",
    ),
    "scalar data": (lambda x: pm.Potential("term", x * pm.Data("y", 2.0)), "likelihood"),
    "observed": (lambda x: restrict(x[0] > pm.Normal("y", observed=Y)), "likelihood"),
    "bound": (lambda x: restrict(x[[1, 0]] > pm.Data("lower", 0.5)), "prior"),
    "uniform": (lambda x: pm.Potential("term", pm.logp(pm.Uniform.dist(), x)), "prior"),
    "logarithm": (lambda x: pm.Potential("term", pt.log(x[0] < x[1])), "prior"),
    "array bound": (lambda x: restrict(x[0] > Y), None),
    "penalty": (lambda x: pm.Potential("term", -(x**2)), None),
}


@pytest.mark.parametrize("name", TERMS)
def test_specify_prior_assigns_each_potential_its_role(name):
    statement, role = TERMS[name]
    target = jb.from_pymc(model_of(lambda: statement(pm.Normal("x", shape=2))))
    if role is None:
        with pytest.raises(ValueError, match="term could be part of the prior"):
            target.specify_prior()
        target, role = target.declare_terms(prior="term"), "prior"
    assert bool(target.specify_prior().integrals) == (role == "prior")


def test_specify_prior_describes_improper_priors_as_for_numpyro():
    import numpyro
    import numpyro.distributions as dist

    def build():
        sigma = pm.HalfFlat("sigma")
        pm.Potential("jeffreys", -pt.log(sigma))
        pm.Normal("y", pm.Flat("mu"), sigma, observed=Y)

    def model():
        sigma = numpyro.sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))
        numpyro.factor("jeffreys", -jax.numpy.log(sigma))
        mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(mu, sigma), obs=Y)

    improper = dict(jb.from_pymc(model_of(build)).specify_prior().improper)
    assert improper.keys() == {"sigma", "mu"}
    assert improper == dict(jb.from_numpyro(model).specify_prior().improper)


def build_dims_prior(is_censored):
    import pymc.dims as pmd
    from pymc.dims.distributions.transforms import log_transform

    pm.modelcontext(None).add_coord("unit", range(2))
    if is_censored:
        pmd.Censored("x", pmd.Normal.dist(), lower=0, dims="unit")
    else:
        pmd.Normal("x", dims="unit", default_transform=log_transform)


INVALID_PRIORS = {
    "dims, log transform": (lambda: build_dims_prior(False), "narrower"),
    "dims, censored": (lambda: build_dims_prior(True), "point mass"),
    "custom, censored": (
        lambda: pm.CustomDist(
            "x", dist=lambda size: pm.Censored.dist(pm.Normal.dist(size=size), 0, None)
        ),
        "point mass",
    ),
    "custom, clipped": (
        lambda: pm.CustomDist("x", dist=lambda size: pt.clip(pm.Normal.dist(size=size), 0, 9)),
        "point mass",
    ),
    "custom, wrong constant": (
        lambda: pm.CustomDist(
            "x", logp=lambda x: -(x**2) / 2, random=lambda rng, size: rng.normal(size=size)
        ),
        "does not integrate",
    ),
}


@pytest.mark.parametrize("name", INVALID_PRIORS)
def test_from_pymc_density_that_disagrees_with_its_sampler_raises(name):
    build, message = INVALID_PRIORS[name]
    with pytest.raises((TypeError, ValueError), match=message):
        jb.from_pymc(model_of(build))


def test_from_pymc_valid_custom_and_dims_priors_pass():
    import pymc.dims as pmd

    with pm.Model(coords={"unit": range(2)}) as model:
        pmd.HalfNormal("scale", dims="unit")
        pm.CustomDist("x", dist=lambda size: pt.exp(pm.Normal.dist(size=size)), shape=2)
    assert jb.from_pymc(model).prior_structure.unverified.keys() == {"x"}


def test_from_pymc_transform_that_new_data_make_too_narrow_raises():
    model = model_of(lambda: pm.Normal("x", pm.Data("mu", 10.0), transform=transforms.log))
    jb.from_pymc(model)
    pm.set_data({"mu": 0.0}, model=model)
    with pytest.raises(ValueError, match="x is narrower than its prior"):
        jb.from_pymc(model)


def test_from_bambi_without_scaling_records_flat_priors():
    bmb = pytest.importorskip("bambi")
    from reference_models import bambi_models

    target = jb.from_bambi(bmb.Model("y ~ x", bambi_models.table(), auto_scale=False))
    assert dict(target.specify_prior().improper)["x"] == "flat, from -inf to inf, size 1"


@pytest.mark.parametrize("wrap", [float, lambda bound: pm.Data("bound", bound)])
def test_specify_prior_potential_at_an_observed_extreme_is_undecided(wrap):
    def build_target(bound):
        def build():
            upper = pm.Pareto("upper", alpha=2, m=1)
            pm.Uniform("y", 0, upper, observed=Y)
            restrict(upper > wrap(bound))

        return jb.from_pymc(model_of(build))

    with pytest.raises(ValueError, match="term could be part of the prior"):
        build_target(Y.max()).specify_prior()
    assert build_target(1.5).specify_prior().terms == ("term",)
