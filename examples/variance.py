"""How does each estimator's variance change with the number of draws and with the dimension?

Each of d counts is 2 and has a Poisson rate of its own, with an Exponential(1) prior. The posterior
is Gamma(3, 2) for each rate, so it can be drawn exactly, and the marginal likelihood is 8 ** -d.
"""

import argparse
import math

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpyro.distributions as dist
import pandas as pd

import jaxbridge as jb

DRAWS, DIMENSIONS = (256, 1024, 4096), (1, 4, 16)


def log_likelihood(rates):
    return jnp.sum(2 * jnp.log(rates) - rates - math.log(2))


def run_study(num_draws, dimension, replications):
    target = jb.from_prior(dist.Exponential(jnp.ones(dimension)), log_likelihood)

    def replicate(key):
        draws_key, key = jax.random.split(key)
        draws = jax.random.exponential(draws_key, (3, num_draws, dimension)).sum(0) / 2
        # check=False keeps the estimates that fail a check, to show how they fail.
        return {
            "naive": jb.naive(target, key, num_draws=num_draws, check=False),
            "smc": jb.smc(target, key, num_particles=num_draws, check=False),
            "harmonic mean": jb.harmonic_mean(target, draws, check=False),
            "importance": jb.importance(target, draws, key, check=False),
        } | {
            f"bridge, {method}": jb.bridge(target, draws, key, method=method, check=False)
            for method in ("normal", "warp3", "gaussian")
        }

    studies = jb.study(replicate, 0, replications, truth=-dimension * math.log(8))
    setting = {"draws": num_draws, "dimension": dimension}
    return [{"estimator": name} | setting | study.summary() for name, study in studies.items()]


def plot_variance(ax, table, x_column, title):
    for name, rows in table.sort_values(x_column, kind="stable").groupby("estimator"):
        (line,) = ax.loglog(rows[x_column], rows["sd"] ** 2, "o-", label=name)
        unreliable = rows[rows["refused"] > 0.5]
        ax.plot(
            unreliable[x_column], unreliable["sd"] ** 2, "o", color=line.get_color(), mfc="white"
        )
    ticks = table[x_column].unique()
    ax.set_xticks(ticks, ticks)
    ax.set_xticks([], minor=True)
    ax.set(xlabel=x_column, title=title)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--replications", type=int, default=100)
parser.add_argument("--output", default="variance.png")
options = parser.parse_args()

settings = {(n, DIMENSIONS[1]) for n in DRAWS} | {(DRAWS[1], d) for d in DIMENSIONS}
table = pd.DataFrame(
    row for setting in sorted(settings) for row in run_study(*setting, options.replications)
)
print(table.drop(columns=["method", "replications"]).round(4).to_string(index=False))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
plot_variance(
    left, table[table["dimension"] == DIMENSIONS[1]], "draws", f"{DIMENSIONS[1]} parameters"
)
plot_variance(right, table[table["draws"] == DRAWS[1]], "dimension", f"{DRAWS[1]:,} draws")
left.set_ylabel("variance of logml")
figure.legend(
    *left.get_legend_handles_labels(), loc="outside right", title="hollow: mostly refused"
)
figure.savefig(options.output, dpi=110)
