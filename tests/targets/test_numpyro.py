"""NumPyro models whose log marginal likelihood is known exactly.

A new shape compiles for seconds, so every model is padded to 3 or 22 parameters, in 4 chains.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from normals import assert_logml_close
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs, Predictive, reparam
from scipy import special, stats

import jaxbridge as jb

Y = np.array([
    1.19365332, 1.95745331, -0.72161754, -1.87380833, -1.16928239, 0.51960853, -0.03610041,
    0.42508815, 0.41119221, -0.81236980, 0.72967357, 3.48186722, 2.31126381, 2.00029422,
    -0.27643507, 1.06882370, -0.95083599, -1.89651101, 2.56019737, 0.23703060,
])  # fmt: skip
bridge_gaussian = functools.partial(jb.bridge, method="gaussian")
SLEEP = np.array([1.2, 2.4, 1.3, 1.3, 0, 1, 1.8, 0.8, 4.6, 1.4])


def pad_model(model, num_padding):
    """Add standard normal parameters, which leave the marginal likelihood as it is."""

    def padded_model(*args):
        model(*args)
        sample("padding", dist.Normal().expand([num_padding]).to_event(1))

    return padded_model


def bridge_draws(model, args, draws, padding):
    """Bridge 4,000 independent draws of a model, with padding."""
    draws = draws | {"padding": np.random.default_rng(1).normal(size=(4000, padding))}
    chains = {name: np.reshape(part, (4, 1000, *part.shape[1:])) for name, part in draws.items()}
    return bridge_gaussian(
        jb.from_numpyro(pad_model(model, padding), *args), chains, 1, chain_axis=0
    )


def run_mcmc(model, *args, kernel=None, thinning=1):
    mcmc = MCMC(
        kernel or NUTS(model, target_accept_prob=0.9),
        num_warmup=300,
        num_samples=1000 * thinning,
        num_chains=4,
        thinning=thinning,
        chain_method="vectorized" if kernel is None else jax.vmap,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), *args)
    return mcmc


def sample_prior(model):
    draw = jax.jit(Predictive(model, num_samples=4000))
    return draw(jax.random.key(0))


def hierarchical(y, has_mean):
    mu = sample("mu", dist.Normal(0, 1)) if has_mean else 0.0
    v = sample("v", dist.InverseGamma(1, 1))
    with numpyro.plate("units", len(y)):
        theta = sample("theta", dist.Normal(mu, jnp.sqrt(v)))
        sample("y", dist.Normal(theta, 1), obs=y)


def test_hierarchical_model_with_fixed_mean_gives_exact_logml():
    rng = np.random.default_rng(0)
    grid = np.geomspace(0.01, 100, 100_000)
    likelihood = stats.norm.pdf(Y[:, None], 0, (grid + 1) ** 0.5).prod(0)
    weight = grid * stats.invgamma.pdf(grid, 1) * likelihood
    v = rng.choice(grid, 4000, p=weight / weight.sum())
    shrinkage = (v / (v + 1))[:, None]
    draws = {"v": v, "theta": rng.normal(shrinkage * Y, shrinkage**0.5)}
    assert_logml_close(bridge_draws(hierarchical, (Y, False), draws, 1), -37.534131)


def test_hierarchical_model_under_reparam_handler_gives_exact_logml():
    # With no `centered` argument, the reparametriser adds a param site.
    model = handlers.reparam(hierarchical, config={"theta": reparam.LocScaleReparam()})
    mcmc = run_mcmc(model, Y, True)
    assert_logml_close(bridge_gaussian(jb.from_numpyro(model, Y, True), mcmc, 1), -37.798306)
    # The centred model can read the same fit, but the sampler's density is on another scale.
    assert jb.from_numpyro(hierarchical, Y, True).read(mcmc, None).sampler_log_density is None


def test_t_test_with_improper_prior_gives_exact_logml():
    def model(d):
        variance = sample("variance", dist.ImproperUniform(constraints.positive, (), ()))
        numpyro.factor("jeffreys", -jnp.log(variance))
        delta = sample("delta", dist.TruncatedCauchy(0, 2**-0.5, low=0))
        sample("d", dist.Normal(jnp.sqrt(variance) * delta, jnp.sqrt(variance)), obs=d)

    # Under a flat prior on the mean the posterior is normal-inverse-gamma. Rejection does the rest.
    rng = np.random.default_rng(0)
    variance = SLEEP.var() * 10 / rng.chisquare(10, 100_000)
    delta = rng.normal(SLEEP.mean() / variance**0.5, 10**-0.5)
    accepted = (delta > 0) & (rng.uniform(size=delta.shape) < 1 / (1 + 2 * delta**2))
    draws = {"variance": variance[accepted][:4000], "delta": delta[accepted][:4000]}
    assert_logml_close(bridge_draws(model, (SLEEP,), draws, 1), -17.270717)


def scalar_priors():
    sample("beta", dist.Beta(2, 3))
    sample("gamma", dist.Gamma(3, 2))
    sample("half_cauchy", dist.HalfCauchy(2))
    sample("log_normal", dist.LogNormal(1, 2))
    sample("log_uniform", dist.LogUniform(1, 10))
    sample("pareto", dist.Pareto(2, 3))
    sample("student", dist.StudentT(5))
    sample("below", dist.TruncatedNormal(0, 1, high=0.5))
    sample("between", dist.TruncatedNormal(0, 1, low=-1, high=2))
    sample("weibull", dist.Weibull(1, 2), sample_shape=(2,))


def structured_priors():
    sample("simplex", dist.Dirichlet(jnp.array([2.0, 3, 4])))
    sample("correlation", dist.LKJ(3, 2.0))
    sample("cholesky", dist.LKJCholesky(3, 2.0))
    sample("covariance", dist.Wishart(6.0, scale_matrix=jnp.eye(2)))
    sample("contrasts", dist.ZeroSumNormal(1.0, (3,)))


class Rayleigh(dist.TransformedDistribution):
    support = constraints.softplus_positive

    def __init__(self):
        super().__init__(dist.Exponential(0.5), transforms.PowerTransform(0.5))


def transformed_priors():
    ordered = dist.TransformedDistribution(dist.Normal().expand([3]), transforms.OrderedTransform())
    sample("ordered", ordered)
    sample("rayleigh", Rayleigh())
    shifted = dist.TransformedDistribution(dist.Gamma(3), transforms.AffineTransform(2, 3))
    sample("shifted", shifted)  # its declared support is the whole line
    with handlers.reparam(config={"exp": reparam.TransformReparam()}):
        sample("exp", dist.TransformedDistribution(dist.Normal(), transforms.ExpTransform()))
    with handlers.scope(prefix="inner"), numpyro.plate("two", 2):
        sample("exp", dist.Exponential(numpyro.param("rate", 2.0)))


@pytest.mark.optimised
def test_unvalidated_model_in_a_large_batch_gives_exact_logml():
    with numpyro.validation_enabled(False):
        draws = sample_prior(transformed_priors)
        assert_logml_close(bridge_draws(lambda: transformed_priors(), (), draws, 14), 0)


def dependent_priors():
    a = sample("a", dist.Gamma(4))
    sample("below", dist.TruncatedNormal(a, 1, high=a))
    sample("fraction", dist.Uniform(0, a).expand([2]).to_event(1))
    stretch = transforms.AffineTransform(a, a, domain=constraints.unit_interval)
    sample("stretched", dist.TransformedDistribution(dist.Beta(2, 2), stretch))

    def step(previous, _):
        value = sample("walk", dist.Uniform(previous, previous + 1).expand([2]).to_event(1))
        return value.mean(), None

    scan(step, a, None, length=2)


@pytest.mark.parametrize(
    ("model", "num_dimensions"),
    [(scalar_priors, 11), (structured_priors, 13), (transformed_priors, 8), (dependent_priors, 9)],
)
def test_prior_only_model_integrates_to_one(model, num_dimensions):
    assert_logml_close(bridge_draws(model, (), sample_prior(model), 22 - num_dimensions), 0)


def test_angle_with_mass_at_pi_gives_small_se(precision):
    def model():
        sample("angle", dist.VonMises(jnp.array([math.pi, 1.0]), 8.0))

    angles = np.random.default_rng(0).vonmises([math.pi, 1], 8, (4000, 2))
    estimate = bridge_draws(model, (), {"angle": angles}, 1)
    assert_logml_close(estimate, 0)
    assert estimate.se < 0.005  # with the branch cut at ±π, the draws would form two modes


def test_circular_reparam_is_integrated_over_one_period():
    @handlers.reparam(config={"angle": reparam.CircularReparam()})
    def model():
        sample("angle", dist.VonMises(3.0, 2.0))

    rng = np.random.default_rng(0)
    unwrapped = rng.vonmises(3, 2, 4000) + 2 * math.pi * rng.integers(-3, 3, 4000)
    assert_logml_close(bridge_draws(model, (), {"angle_unwrapped": unwrapped}, 2), 0)


def test_draws_with_one_stale_bound_are_recovered():
    def bounded():
        a = sample("a", dist.Gamma(4))
        sample("below", dist.TruncatedNormal(a, 1, high=a))
        sample("above", dist.Pareto(a, 3).expand([2]).to_event(1))
        sample("fraction", dist.Uniform(0, a).expand([2]).to_event(1))
        sample("gap", dist.Uniform(-a, 0).expand([1]).to_event(1))

    model = pad_model(bounded, 15)
    mcmc = run_mcmc(model, thinning=2)
    assert_logml_close(bridge_gaussian(jb.from_numpyro(model), mcmc, 1), 0)
    with pytest.raises(ValueError, match=r"outside its constraint.* (above|below)"):
        bridge_gaussian(jb.from_numpyro(model), mcmc.get_samples(True), 1, chain_axis=0)


def test_draws_with_two_stale_bounds_raise_unless_the_model_has_a_deterministic_site():
    def model(has_deterministic):
        a = sample("a", dist.Normal())
        sample("x", dist.Uniform(a, a + 1).expand([2]).to_event(1))
        if has_deterministic:
            numpyro.deterministic("twice", 2 * a)

    with pytest.raises(ValueError, match=r"Both bounds of the site x .* numpyro\.deterministic"):
        bridge_gaussian(jb.from_numpyro(model, False), run_mcmc(model, False), 1)
    assert_logml_close(bridge_gaussian(jb.from_numpyro(model, True), run_mcmc(model, True), 1), 0)


def mixture(y, marked):
    mu = sample("mu", dist.Normal(0, 1))
    with numpyro.plate("units", len(y)):
        z = sample("z", dist.Bernoulli(0.3), infer={"enumerate": "parallel"} if marked else {})
        sample("y", dist.Normal(mu + 2 * z, 1), obs=y)


def mixture_logml(y):
    mu = np.linspace(-6, 6, 2001)[:, None]
    likelihood = 0.7 * stats.norm.pdf(y, mu) + 0.3 * stats.norm.pdf(y, mu + 2)
    joint = np.log(likelihood).sum(1) + stats.norm.logpdf(mu[:, 0])
    return special.logsumexp(joint) + math.log(12 / 2000)


padded_mixture = pad_model(mixture, 2)


def test_enumerated_site_is_summed_out_and_other_data_raise():
    mcmc = run_mcmc(padded_mixture, Y, True)
    estimate = bridge_gaussian(jb.from_numpyro(padded_mixture, Y, True), mcmc, 1)
    assert_logml_close(estimate, mixture_logml(Y))
    with pytest.raises(jb.UnreliableEstimate, match="do not come from this density"):
        bridge_gaussian(jb.from_numpyro(padded_mixture, Y + 0.2, True), mcmc, 1)


def test_gibbs_draws_raise_unless_the_discrete_site_is_marked():
    mcmc = run_mcmc(padded_mixture, Y, False, kernel=DiscreteHMCGibbs(NUTS(padded_mixture)))
    with pytest.raises(TypeError, match=r"discrete site z.*'enumerate': 'parallel'"):
        bridge_gaussian(jb.from_numpyro(padded_mixture, Y, False), mcmc, 1)
    estimate = bridge_gaussian(jb.from_numpyro(padded_mixture, Y, True), mcmc, 1)
    assert_logml_close(estimate, mixture_logml(Y))


def normal_mean(y, scale=1.0):
    mu = sample("mu", dist.Normal(0, scale))
    sample("y", dist.Normal(mu, 1), obs=y)


def normal_mean_draws(y, weight=1):
    precision = weight * len(y) + 1
    return np.random.default_rng(0).normal(weight * y.sum() / precision, precision**-0.5, 4000)


def normal_mean_logml(y):
    return stats.multivariate_normal.logpdf(y, cov=np.eye(len(y)) + 1)


def test_model_that_needs_concrete_arguments_gives_exact_logml():
    def model(y, group):
        with numpyro.plate("groups", len(np.unique(group))):
            mu = sample("mu", dist.Normal())
        is_observed = ~np.isnan(y)
        sample("y", dist.Normal(mu[group[is_observed]], 1), obs=y[is_observed])

    y, group = np.append(Y, np.nan), np.arange(21) % 2
    rng = np.random.default_rng(0)
    mu = rng.normal([Y[::2].sum() / 11, Y[1::2].sum() / 11], 11**-0.5, (4000, 2))
    exact = normal_mean_logml(Y[::2]) + normal_mean_logml(Y[1::2])
    assert_logml_close(bridge_draws(model, (y, group), {"mu": mu}, 1), exact)


def test_scaled_and_masked_observations_give_exact_logml():
    def model(y):
        mu = sample("mu", dist.Normal())
        with handlers.scale(scale=2.0), handlers.mask(mask=~jnp.isnan(y)):
            sample("y", dist.Normal(mu, 1), obs=y)

    draws = {"mu": normal_mean_draws(Y, weight=2)}
    estimate = bridge_draws(model, (np.append(Y, np.nan),), draws, 2)
    assert_logml_close(estimate, normal_mean_logml(np.tile(Y, 2)))


def test_from_numpyro_traced_data_give_exact_density():
    def log_density(y):
        return jb.from_numpyro(normal_mean, y=y).log_density({"mu": 0.0})

    def logml(y):
        return bridge_gaussian(
            jb.from_numpyro(normal_mean, y=y), {"mu": normal_mean_draws(Y)}, 1
        ).logml

    data = np.stack([Y, Y + 1])
    exact = stats.norm.logpdf(data).sum(1) + stats.norm.logpdf(0)
    np.testing.assert_allclose(jax.jit(jax.vmap(log_density))(data), exact, rtol=1e-5)
    assert jax.eval_shape(jax.vmap(logml), data).shape == (2,)
