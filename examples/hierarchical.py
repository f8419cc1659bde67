"""Do twenty group effects have a mean of zero (H0), or an unknown mean (H1)?

The data are from the hierarchical example of R's bridgesampling package (Gronau, Singmann and
Wagenmakers), where the exact Bayes factor is known.
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxbridge as jb

y = jnp.array([
    1.19365332, 1.95745331, -0.72161754, -1.87380833, -1.16928239, 0.51960853, -0.03610041,
    0.42508815, 0.41119221, -0.81236980, 0.72967357, 3.48186722, 2.31126381, 2.00029422,
    -0.27643507, 1.06882370, -0.95083599, -1.89651101, 2.56019737, 0.23703060,
])  # fmt: skip


def zero_mean(y, mu=0.0):
    variance = numpyro.sample("variance", dist.InverseGamma(1, 1))
    with numpyro.plate("groups", len(y)):
        theta = numpyro.sample("theta", dist.Normal(mu, jnp.sqrt(variance)))
        numpyro.sample("y", dist.Normal(theta, 1), obs=y)


def unknown_mean(y):
    zero_mean(y, mu=numpyro.sample("mu", dist.Normal(0, 1)))


def marginal_likelihood(model, key):
    fit_key, bridge_key = jax.random.split(key)
    mcmc = MCMC(
        NUTS(model),
        num_warmup=1000,
        num_samples=2000,
        num_chains=4,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(fit_key, y)
    return jb.bridge(jb.from_numpyro(model, y), mcmc, bridge_key)


h0 = marginal_likelihood(zero_mean, jax.random.key(0))
h1 = marginal_likelihood(unknown_mean, jax.random.key(1))

print(f"H0: {h0}")
print(f"H1: {h1}")
print(f"\n{jb.bayes_factor(h0, h1)}\nThe exact Bayes factor is 1.302356.\n")
print(jb.compare({"H0": h0, "H1": h1}))
