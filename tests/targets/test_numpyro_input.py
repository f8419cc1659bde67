"""How `from_numpyro` reads models and draws, and what it rejects."""

import importlib.util
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import jaxbridge as jb

Y = np.array([0.5, 1.5, 2.0])


def regression(y=None, prior_sd=1.0):
    beta = sample("beta", dist.Normal(0, prior_sd).expand([3]))
    sigma = sample("sigma", dist.HalfNormal())
    numpyro.deterministic("mean", 2 * beta)
    sample("y", dist.Normal(2 * beta, sigma), obs=y)


@pytest.fixture
def draws():
    rng = np.random.default_rng(0)
    return {"beta": rng.normal(size=(2, 50, 3)), "sigma": rng.gamma(2, size=(2, 50))}


@pytest.fixture(scope="module")
def mcmc():
    result = MCMC(
        NUTS(regression),
        num_warmup=50,
        num_samples=50,
        num_chains=2,
        thinning=3,
        chain_method="vectorized",
        progress_bar=False,
    )
    result.run(jax.random.key(0), Y, extra_fields=["potential_energy"])
    return result


def test_import_does_not_load_numpyro():
    code = "import sys, jaxbridge; jaxbridge.from_numpyro; sys.exit('numpyro' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_read_ignores_entries_that_are_not_latent_sites(draws):
    extras = {"y": np.ones((2, 50, 3)), "mean": np.ones(7), "diverging": [True], "note": "text"}
    swapped = {name: draws[name].swapaxes(0, 1) for name in ("sigma", "beta")}
    values = jb.from_numpyro(regression, Y).read(extras | swapped, 1).values
    np.testing.assert_equal(values, draws)


def test_read_sampler_log_density_equals_the_target_density(mcmc, monkeypatch):
    target = jb.from_numpyro(regression, Y)
    values, sampler_log_density = target.read(mcmc, None)[:2]
    expected = jax.vmap(jax.vmap(lambda draw: target.log_density(target.unconstrain(draw))))(values)
    np.testing.assert_allclose(sampler_log_density, expected, atol=1e-3)

    monkeypatch.setattr(mcmc, "get_extra_fields", lambda group_by_chain: {})
    only_last = target.read(mcmc, None).sampler_log_density
    assert np.isnan(only_last[:, :-1]).all()
    np.testing.assert_array_equal(only_last[:, -1], sampler_log_density[:, -1])


def test_read_fit_of_a_larger_model_raises(mcmc):
    with pytest.raises(ValueError, match="sampler drew sigma, which is not a latent site"):
        jb.from_numpyro(handlers.condition(regression, {"sigma": 1.0}), Y).read(mcmc, None)


def test_read_missing_site_raises(draws):
    with pytest.raises(ValueError, match="lack the latent site sigma; they hold beta"):
        jb.from_numpyro(regression, Y).read({"beta": draws["beta"]}, 0)
    with pytest.raises(ValueError, match=r"lack the latent site y.*If it is data"):
        jb.from_numpyro(regression).read(draws, 0)
    with pytest.raises(TypeError, match="dict with the latent sites beta, sigma"):
        jb.from_numpyro(regression, Y).read(draws["beta"], 0)


def test_read_wrong_shape_raises(draws):
    target = jb.from_numpyro(regression, Y)
    with pytest.raises(ValueError, match=r"beta .* needs \(draw, 3\)\. Pass chain_axis=0"):
        target.read(draws, None)
    with pytest.raises(ValueError, match=r"beta have shape \(2, 50, 1\).*fitted with"):
        target.read(draws | {"beta": draws["beta"][..., :1]}, 0)


def test_from_numpyro_mcmc_as_model_raises(mcmc):
    with pytest.raises(TypeError, match="model function first, not MCMC"):
        jb.from_numpyro(mcmc)


def test_unconstrain_outside_the_support_is_not_finite():
    unconstrained = jb.from_numpyro(regression, Y).unconstrain({"beta": Y, "sigma": -1.0})
    assert np.isfinite(unconstrained["beta"]).all() and not np.isfinite(unconstrained["sigma"])


def test_log_density_with_new_data_does_not_recompile(compilations):
    def model(y, prior_sd):
        sample("y", dist.Normal(sample("mu", dist.Normal(0, prior_sd)), 1), obs=y)

    jb.from_numpyro(model, Y, prior_sd=1.0).log_density({"mu": 0.0})
    compilations.clear()
    value = jb.from_numpyro(model, Y + 1, prior_sd=2.0).log_density({"mu": 0.0})
    assert not compilations
    assert value == pytest.approx(stats.norm.logpdf(Y + 1).sum() + stats.norm.logpdf(0, 0, 2))


def test_log_density_of_wrapped_model_uses_current_closure():
    y = 0.0

    @handlers.scope(prefix="a")
    def model():
        sample("y", dist.Normal(sample("mu", dist.Normal()), 1), obs=y)

    first = jb.from_numpyro(model).log_density({"a/mu": 0.0})
    y = 2.0
    assert jb.from_numpyro(model).log_density({"a/mu": 0.0}) == pytest.approx(first - 2)


class Unvalidated(dist.Distribution):
    support = constraints.positive

    def log_prob(self, value):
        return -value


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize(
    ("likelihood", "inside", "outside"),
    [
        (lambda x: dist.Exponential(x), 1.0, -1.0),
        (lambda x: dist.Uniform(0, x).expand([1]).to_event(1), np.ones(1) / 2, np.ones(1) * 2),
        (lambda x: dist.Poisson(x), 1.0, 1.5),
        (lambda x: dist.Normal(x), 1.0, np.nan),
        (lambda x: Unvalidated(), 1.0, -1.0),
    ],
)
def test_log_density_with_observation_outside_the_support_is_not_finite(
    likelihood, inside, outside, validate
):
    def model(y):
        sample("y", likelihood(sample("x", dist.Exponential())), obs=y)

    with numpyro.validation_enabled(validate):
        assert np.isfinite(jb.from_numpyro(model, inside).log_density({"x": 0.0}))
        assert not np.isfinite(jb.from_numpyro(model, outside).log_density({"x": 0.0}))


def test_log_density_of_large_float32_simplex_is_finite():
    target = jb.from_numpyro(lambda: sample("p", dist.Dirichlet(jnp.ones(2000))))
    unconstrained = 0.1 * np.random.default_rng(0).normal(size=(200, 1999))
    assert np.isfinite(jax.vmap(target.log_density)({"p": unconstrained})).all()


def test_log_density_sums_out_a_hidden_markov_chain():
    transition = np.array([[0.8, 0.2], [0.3, 0.7]])

    def model(y):
        shift = sample("shift", dist.Normal())

        def step(state, observed):
            next_state = dist.Categorical(jnp.asarray(transition)[state])
            state = sample("state", next_state, infer={"enumerate": "parallel"})
            sample("y", dist.Normal(shift * state, 1), obs=observed)
            return state, None

        scan(step, 0, y)

    forward = np.array([0, -np.inf])
    for observed in Y:
        forward = special.logsumexp(forward[:, None], 0, b=transition)
        forward += stats.norm.logpdf(observed, [0, 1.5])
    target = jb.from_numpyro(model, Y)
    value = target.log_density(target.unconstrain({"shift": 1.5}))
    assert value == pytest.approx(special.logsumexp(forward) + stats.norm.logpdf(1.5), abs=1e-4)


def test_log_density_with_support_dependent_on_a_discrete_site_raises():
    def model():
        z = sample("z", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        sample("x", dist.Uniform(0, 1 + z))

    with pytest.raises(ValueError, match="site x depends on a discrete site"):
        jb.from_numpyro(model).log_density({"x": 0.0})


def test_from_numpyro_without_funsor_names_the_extra(monkeypatch):
    def model():
        sample("x", dist.Normal(sample("z", dist.Bernoulli(0.5))))

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r'site z .* pip install "\.\[enumerate\]"'):
        jb.from_numpyro(model)


class PositiveNormal(dist.Normal):
    support = constraints.positive


def with_support(prior, support):
    prior.support = support
    return prior


def sample_under(handler, prior, **options):
    with handler:
        sample("x", prior, **options)


def run_in_scan(body):
    scan(lambda carry, _: (carry, body()), 0, None, length=2)


NORMAL, BERNOULLI = dist.Normal(), dist.Bernoulli(0.5)
NARROW = transforms.AffineTransform(0, 1, domain=constraints.positive)
INVALID_MODELS = {
    "subsampling": (
        lambda: sample_under(numpyro.plate("rows", 10, subsample_size=5), NORMAL),
        "plate rows subsamples",
    ),
    "random numbers": (lambda: jax.random.normal(numpyro.prng_key()), "random numbers of its own"),
    "blocked latent": (lambda: sample_under(handlers.block(), NORMAL), "blocked latent site"),
    "random param": (lambda: numpyro.param("x", jax.random.normal), "param site x .* random"),
    "obs_mask": (lambda: sample("x", NORMAL.expand([3]), obs=Y, obs_mask=Y > 1), "obs_mask"),
    "mask": (lambda: sample_under(handlers.mask(mask=False), NORMAL), "site x is masked"),
    "partial mask": (lambda: sample("x", NORMAL.mask(Y > 1).to_event(1)), "site x is masked"),
    "masked discrete": (lambda: sample("x", BERNOULLI.mask(False)), "site x is masked"),
    "scale": (lambda: sample_under(handlers.scale(scale=0.5), NORMAL), "x is under handlers.scale"),
    "subclassed support": (lambda: sample("x", PositiveNormal()), "site x is overridden"),
    "assigned support": (
        lambda: sample("x", with_support(dist.Normal(), constraints.positive).expand([2])),
        "site x is overridden",
    ),
    "ordered support": (
        lambda: sample("x", with_support(dist.Normal(Y), constraints.ordered_vector)),
        "site x is overridden",
    ),
    "widened support": (
        lambda: sample("x", with_support(dist.HalfNormal(), constraints.real)),
        "site x is overridden",
    ),
    "support in scan": (
        lambda: run_in_scan(lambda: sample("x", with_support(dist.Normal(), constraints.positive))),
        "site x is overridden",
    ),
    "narrow transform": (
        lambda: sample("x", dist.TransformedDistribution(NORMAL, NARROW)),
        "domain",
    ),
    "narrow mixture": (
        lambda: sample(
            "x",
            dist.MixtureGeneral(
                dist.Categorical(np.ones(2) / 2),
                [NORMAL, dist.HalfNormal()],
                support=constraints.positive,
            ),
        ),
        "site x, MixtureGeneral, is narrower than its prior",
    ),
    "point mass": (lambda: sample("x", dist.Delta(1.0)), "site x, Delta, has a point mass"),
    "sphere": (lambda: sample("x", dist.ProjectedNormal(Y)), "site x.*ProjectedNormalReparam"),
    "infinite discrete": (lambda: sample("x", dist.Poisson(1)), "site x .* cannot be enumerated"),
    "offset discrete": (lambda: sample("x", dist.DiscreteUniform(1, 3)), "x does not start at 0"),
    "discrete with no plate": (
        lambda: sample("x", BERNOULLI.expand([2])),
        "site x .* without a plate",
    ),
}


@pytest.mark.parametrize("kind", INVALID_MODELS)
def test_from_numpyro_invalid_model_raises(kind):
    statement, message = INVALID_MODELS[kind]

    def model():
        sample("valid", NORMAL)
        statement()

    error = TypeError if kind in ("point mass", "sphere", "infinite discrete") else ValueError
    with pytest.raises(error, match=message):
        jb.from_numpyro(model)


def test_from_numpyro_without_latent_sites_raises():
    with pytest.raises(ValueError, match="no continuous latent site"):
        jb.from_numpyro(lambda: sample("y", NORMAL, obs=Y))


def test_bridge_model_in_place_of_its_target_raises(draws):
    def qualified(x, y):
        numpyro.sample("y", dist.Normal(x), obs=y)

    for model in (regression, qualified):
        with pytest.raises(TypeError, match="from_numpyro"):
            jb.bridge(model, draws, 0, chain_axis=0)


def test_repr_shows_parameters_without_data():
    assert repr(jb.from_numpyro(regression, Y)) == "NumPyroTarget(beta[3], sigma)"
