"""How many observations does a one-sample t-test need for a Bayes factor above 10?

Each replication simulates data with a standardised effect of 0.5, fits both models with BlackJAX's
NUTS at every sample size, and bridges both fits. H0 has no effect, H1 gives it a Cauchy(0, 1/√2)
prior, and both have the prior 1/σ² on the variance (Rouder and others 2009).
"""

import argparse

import blackjax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy import stats

import jaxbridge as jb

EFFECT, SIZES = 0.5, np.array([10, 20, 40, 60, 80, 120])
NUM_WARMUP, NUM_DRAWS = 100, 1000


def log_density_h0(position, n, mean, variance, effect=0.0):
    """The normal likelihood, from sufficient statistics, so that one shape serves every n."""
    log_sd = position["log_sd"]
    squares = variance * jnp.exp(-2 * log_sd) + (mean * jnp.exp(-log_sd) - effect) ** 2
    return -n * (log_sd + jnp.log(2 * jnp.pi) / 2 + squares / 2)


def log_density_h1(position, *data):
    effect = position["effect"]
    return log_density_h0(position, *data, effect) + stats.cauchy.logpdf(effect, 0, 0.5**0.5)


def fit_and_bridge(log_density, start, data, key):
    fit_key, bridge_key = jax.random.split(key)
    # The posterior variances are about 1 / n, so NUTS needs no adaptation.
    nuts = blackjax.nuts(lambda x: log_density(x, *data), 0.5, jnp.ones(len(start)) / data[0])

    def step(state, key):
        state, _ = nuts.step(key, state)
        return state, state.position

    step_keys = jax.random.split(fit_key, NUM_WARMUP + NUM_DRAWS)
    _, draws = jax.lax.scan(step, nuts.init(start), step_keys)
    draws = jax.tree.map(lambda leaf: leaf[NUM_WARMUP:], draws)
    return jb.bridge(log_density, draws, bridge_key, args=data, method="warp3")


def replicate(key):
    data_key, key0, key1 = jax.random.split(key, 3)
    y = EFFECT + jax.random.normal(data_key, (SIZES.max(),))

    def compute_bayes_factor(n):
        mask = jnp.arange(len(y)) < n
        data = (n, y.mean(where=mask), y.var(where=mask))
        null = fit_and_bridge(log_density_h0, {"log_sd": 0.0}, data, key0)
        effect = fit_and_bridge(log_density_h1, {"log_sd": 0.0, "effect": 0.0}, data, key1)
        return jb.bayes_factor(effect, null)

    return jax.vmap(compute_bayes_factor)(SIZES.astype(float))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--replications", type=int, default=400)
parser.add_argument("--output", default="design.png")
options = parser.parse_args()

# The shape is (replication, sample size). An estimate that fails a check gives NaN.
log_bf = jb.study(replicate, 0, options.replications).log_bf
num_reliable = np.isfinite(log_bf).sum(0)
power = (log_bf > np.log(10)).sum(0) / num_reliable
se = np.sqrt(power * (1 - power) / num_reliable)
print("   n  P(BF > 10)     failed")
for row in zip(SIZES, power, se, len(log_bf) - num_reliable, strict=True):
    print("{:4}  {:.3f} ± {:.3f}  {:6}".format(*row))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
low, median, high = np.exp(np.nanquantile(log_bf, [0.1, 0.5, 0.9], axis=0))
left.semilogy(SIZES, median, "o-", label="median")
left.fill_between(SIZES, low, high, alpha=0.25, label="80% of data sets")
left.axhline(10, color="0.5", linestyle=":", label="10")
left.set(xlabel="sample size", ylabel="Bayes factor for an effect")
left.legend(frameon=False, loc="upper left")
right.errorbar(SIZES, power, 1.96 * se, fmt="o-")
right.set(xlabel="sample size", ylabel="chance of a Bayes factor above 10", ylim=(0, 1.02))
figure.savefig(options.output, dpi=110)
