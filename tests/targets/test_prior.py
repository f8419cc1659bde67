"""Targets that split into a prior and a likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import reparam
from scipy import special, stats

import jaxbridge as jb

Y = np.array([0.3, -1.2, 0.8])


def plated():
    scale = sample("scale", dist.HalfNormal(2))
    with numpyro.plate("units", 3):
        sample("y", dist.Normal(0, sample("sd", dist.Uniform(0, scale))), obs=Y)


def scoped():
    handlers.scope(plated, "group")()


def with_factor():
    numpyro.factor("y", jnp.log(sample("fractions", dist.Dirichlet(jnp.ones(3)))[0]))


def scanned():
    def step(_, y):
        return None, sample("y", dist.Normal(0, sample("sd", dist.Exponential(1))), obs=y)

    scan(step, None, jnp.asarray(Y))


def enumerated():
    shift = sample("k", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
    sample("y", dist.Normal(sample("x", dist.Normal(3.0 * shift, 1)), 1), obs=Y[0])


def angle():
    sample("y", dist.Normal(jnp.cos(sample("x", dist.VonMises(3.0, 2.0))), 1), obs=Y[0])


def decentered():
    with handlers.reparam(config={"x": reparam.LocScaleReparam(0)}):
        sample("y", dist.Normal(sample("x", dist.Normal(1, 2)), 1), obs=Y[0])


def plated_log_prior(scale, sd):
    return stats.halfnorm.logpdf(scale, 0, 2) - len(sd) * np.log(scale)


# A model, its log prior and its log likelihood on the constrained scale.
SPLITS = [
    (plated, plated_log_prior, lambda scale, sd: stats.norm.logpdf(Y, 0, sd).sum()),
    (scoped, plated_log_prior, lambda scale, sd: stats.norm.logpdf(Y, 0, sd).sum()),
    (with_factor, lambda fractions: np.log(2), lambda fractions: np.log(fractions[0])),
    (scanned, lambda sd: -sd.sum(), lambda sd: stats.norm.logpdf(Y, 0, sd).sum()),
    (
        enumerated,
        lambda x: special.logsumexp(stats.norm.logpdf(x, [0, 3]), b=[0.7, 0.3]),
        lambda x: stats.norm.logpdf(Y[0], x),
    ),
    (angle, lambda x: stats.vonmises.logpdf(x, 2, 3), lambda x: stats.norm.logpdf(Y[0], np.cos(x))),
    (decentered, stats.norm.logpdf, lambda z: stats.norm.logpdf(Y[0], 1 + 2 * z)),
]


@pytest.mark.parametrize(("model", "prior", "likelihood"), SPLITS, ids=lambda f: f.__name__)
def test_from_numpyro_density_splits_into_prior_and_likelihood(model, prior, likelihood):
    target = jb.from_numpyro(model)

    @jax.jit
    def evaluate_terms(key):
        unconstrained = target.sample_prior(key)
        return (
            *target.constrain(unconstrained),
            target.log_prior(unconstrained),
            target.log_density(unconstrained),
        )

    position, log_jacobian, log_prior, log_density = jax.device_get(
        evaluate_terms(jax.random.key(0))
    )
    values = jax.tree.leaves(position)
    assert log_prior - log_jacobian == pytest.approx(prior(*values), abs=1e-4)
    assert log_density - log_prior == pytest.approx(likelihood(*values), rel=1e-4)


def test_from_prior_passes_a_dict_or_an_array_with_args():
    named = jb.from_prior({"b": dist.Normal(0, 2), "a": dist.Normal()}, lambda p: p["a"] * p["b"])
    expected = stats.norm.logpdf([1.0, 3.0], 0, [1, 2]).sum() + 3
    assert named.log_density({"a": 1.0 * jnp.ones(()), "b": jnp.array(3.0)}) == pytest.approx(
        expected, abs=1e-5
    )
    unnamed = jb.from_prior(dist.Normal(jnp.zeros(3)), lambda x, y: x @ y, args=(Y,))
    x = jnp.ones(3)
    assert unnamed.log_density(x) - unnamed.log_prior(x) == pytest.approx(Y.sum(), abs=1e-5)


def test_read_list_of_chains_or_draws_gives_one_array():
    chains = np.random.default_rng(0).normal(size=(2, 50, 3))
    target = jb.from_prior(dist.Normal(jnp.zeros(3)), jnp.sum)
    assert np.array_equal(target.read(list(chains), 0).values, chains)
    assert np.array_equal(target.read(list(chains[0]), None).values, chains[:1])
    assert target.read([chains[0], chains[1, 1:]], 0).values.shape == (1, 99, 3)


@pytest.mark.parametrize(
    ("prior", "likelihood", "error", "message"),
    [
        (stats.norm(), jnp.sum, TypeError, "NumPyro distribution"),
        ({"n": dist.Poisson(1.0)}, jnp.sum, TypeError, "prior of n is a Poisson"),
        ({0: dist.Normal()}, jnp.sum, TypeError, "must be strings"),
        ({}, jnp.sum, ValueError, "is empty"),
        (dist.Normal(), 1.0, TypeError, "must be a function"),
        (dist.Normal(), lambda x: x * Y, ValueError, r"shape \(3,\)"),
    ],
)
def test_from_prior_invalid_argument_raises(prior, likelihood, error, message):
    with pytest.raises(error, match=message):
        jb.from_prior(prior, likelihood)
