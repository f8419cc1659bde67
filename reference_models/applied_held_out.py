"""Further models of the applied families. No setting of jaxbridge is to be tuned on them.

Each reference value integrates the latent variables out in NumPy, and the rest numerically.
"""

from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

from .applied import AppliedModel, sample_standard_normal
from .cache import load_or_compute
from .problems import _mixed
from .problems._integration import MAX_SE, estimate_log_integral, gaussian_marginal_log_prob
from .problems._problem import encode_groups, load_r_dataset

COEFFICIENT_SD = 2.0
JITTER = 1e-6
"""Added to the diagonal of the Gaussian process's correlation matrix."""
LENGTH_PRIOR = (5.0, 5.0)
"""The inverse gamma's shape and scale, for inputs with unit sd."""
TREND_SCALES = np.array([0.3, 0.01, 1.0])
"""Of the half-normal priors on the sds of the level's steps, the slope's steps and the noise."""
INITIAL_SLOPE_SD = 0.05
GLOBAL_SCALE = 0.1
SLAB_PRIOR = (2.0, 8.0)
"""The inverse gamma's shape and scale: a Student t slab with 4 degrees of freedom and scale 2."""


def rats(rat: np.ndarray, time: np.ndarray, y: np.ndarray) -> None:
    """A correlated intercept and slope for each rat, centred."""
    beta = numpyro.sample("beta", dist.Normal(0, COEFFICIENT_SD).expand([2]))
    sd = numpyro.sample("sd", dist.HalfNormal(1).expand([2]))
    factor = numpyro.sample("factor", dist.LKJCholesky(2, 2.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    population = dist.MultivariateNormal(beta, scale_tril=sd[:, None] * factor)
    effects = numpyro.sample("effects", population.expand([rat.max() + 1]))
    numpyro.sample("y", dist.Normal(effects[rat, 0] + effects[rat, 1] * time, sigma), obs=y)


@cache
def load_rats() -> tuple[np.ndarray, ...]:
    table = load_r_dataset("nlme", "BodyWeight")
    return encode_groups(table["Rat"]), *stats.zscore(table[["Time", "weight"]].to_numpy(float)).T


def compute_rats_logml() -> tuple[float, float]:
    priors = np.full(2, COEFFICIENT_SD), np.ones(3)
    return _mixed.compute_logml("rats", *load_rats(), *priors), MAX_SE


def epilepsy(patient: np.ndarray, design: np.ndarray, y: np.ndarray) -> None:
    """A Poisson regression with an intercept for each patient."""
    beta = numpyro.sample("beta", dist.Normal(0, COEFFICIENT_SD).expand(design.shape[1:]))
    sd = numpyro.sample("sd", dist.HalfNormal(1))
    z = sample_standard_normal("z", patient.max() + 1)
    numpyro.sample("y", dist.Poisson(jnp.exp(design @ beta + sd * z[patient])), obs=y)


@cache
def load_epilepsy() -> tuple[np.ndarray, ...]:
    table = load_r_dataset("MASS", "epil")
    columns = np.ones(len(table)), table["lbase"], table["trt"] == "progabide", table["V4"]
    return encode_groups(table["subject"]), np.column_stack(columns), table["y"].to_numpy(np.int32)


def compute_epilepsy_logml() -> tuple[float, float]:
    patient, design, y = load_epilepsy()
    membership = np.eye(patient.max() + 1)[patient]
    # The step is the posterior sd of the best determined effect, so the error is under 1e-8.
    effects, step = np.linspace(-3.5, 3.5, 126, retstep=True)

    def log_integrand(x: np.ndarray) -> np.ndarray:
        log_rates, sd = x[:, 1:] @ design.T, np.exp(x[:, :1])
        rates = np.exp(log_rates) @ membership
        terms = np.outer(y @ membership, effects) - rates[..., None] * np.exp(effects)
        terms += stats.norm.logpdf(effects, scale=sd)[:, None] + np.log(step)
        likelihood = log_rates @ y - special.gammaln(y + 1).sum()
        likelihood += special.logsumexp(terms, 2).sum(1)
        prior = stats.norm.logpdf(x[:, 1:], scale=COEFFICIENT_SD).sum(1)
        return prior + _log_scale_log_prob(x[:, :1], stats.halfnorm) + likelihood

    return estimate_log_integral("epilepsy", log_integrand, [-0.7, 1.8, 1, -0.3, -0.2], 2**12)


def temperature(distances: np.ndarray, y: np.ndarray) -> None:
    """A Gaussian process with a Matérn 3/2 kernel, whose latent values are parameters."""
    length = numpyro.sample("length", dist.InverseGamma(*LENGTH_PRIOR))
    sd = numpyro.sample("sd", dist.HalfNormal(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    scaled = 3**0.5 * distances / length
    factor = jnp.linalg.cholesky((1 + scaled) * jnp.exp(-scaled) + JITTER * np.eye(len(y)))
    values = sd * (factor @ sample_standard_normal("z", len(y)))
    numpyro.sample("y", dist.Normal(values, sigma), obs=y)


@cache
def load_temperature() -> tuple[np.ndarray, ...]:
    table = load_r_dataset("datasets", "nhtemp")
    year, y = stats.zscore(table[["time", "value"]].to_numpy(float)).T
    return np.abs(year[:, None] - year), y


def compute_temperature_logml() -> tuple[float, float]:
    distances, y = load_temperature()
    length_prior = stats.invgamma(LENGTH_PRIOR[0], scale=LENGTH_PRIOR[1])

    def log_integrand(x: np.ndarray) -> np.ndarray:
        length, sd, sigma = np.exp(x).T[..., None, None]
        scaled = 3**0.5 * distances / length
        covariance = sd**2 * (1 + scaled) * np.exp(-scaled)
        covariance += (sd**2 * JITTER + sigma**2) * np.eye(len(y))
        prior = _log_scale_log_prob(x[:, :1], length_prior)
        prior += _log_scale_log_prob(x[:, 1:], stats.halfnorm)
        squares = np.linalg.solve(covariance, y) @ y
        return prior - (squares + np.linalg.slogdet(2 * np.pi * covariance).logabsdet) / 2

    return estimate_log_integral("temperature", log_integrand, np.zeros(3), 2**11)


def discoveries(y: np.ndarray) -> None:
    """A local linear trend."""
    start = numpyro.sample("start", dist.Normal(0, np.array([COEFFICIENT_SD, INITIAL_SLOPE_SD])))
    sd = numpyro.sample("sd", dist.HalfNormal(TREND_SCALES))
    slope = start[1] + sd[1] * jnp.cumsum(sample_standard_normal("slope_steps", len(y)))
    level = start[0] + jnp.cumsum(slope + sd[0] * sample_standard_normal("level_steps", len(y)))
    numpyro.sample("y", dist.Normal(level, sd[2]), obs=y)


@cache
def load_discoveries() -> tuple[np.ndarray, ...]:
    counts = load_r_dataset("datasets", "discoveries")["value"].to_numpy(float)
    return (stats.zscore(np.sqrt(counts)),)


def compute_discoveries_logml() -> tuple[float, float]:
    """Use the midpoint rule, which converges fast on a function that is even in each sd."""
    (y,) = load_discoveries()
    cumsum, time = np.tri(len(y)), np.arange(1, len(y) + 1)
    initial = COEFFICIENT_SD**2 + INITIAL_SLOPE_SD**2 * np.outer(time, time)
    level, slope = (part @ part.T for part in (cumsum, cumsum @ cumsum))

    def integrate(num_nodes: int) -> float:
        steps = np.array([1.0, 0.05, 1.5]) / num_nodes  # The posterior is negligible beyond these.
        sd = (np.arange(num_nodes)[:, None] + 0.5) * steps
        log_weights = stats.halfnorm.logpdf(sd, scale=TREND_SCALES) + np.log(steps)
        terms = []
        for i, j in np.ndindex(num_nodes, num_nodes):
            values, vectors = np.linalg.eigh(
                initial + sd[i, 0] ** 2 * level + sd[j, 1] ** 2 * slope
            )
            likelihood = stats.norm.logpdf(y @ vectors, scale=np.sqrt(values + sd[:, 2:] ** 2))
            weights = log_weights[i, 0] + log_weights[j, 1] + log_weights[:, 2]
            terms.append(likelihood.sum(1) + weights)
        return special.logsumexp(terms)

    coarse, fine = load_or_compute(
        "logml/discoveries-grids", lambda: [integrate(45), integrate(60)]
    )
    return fine, abs(fine - coarse)


def mileage(design: np.ndarray, y: np.ndarray) -> None:
    """A regression with the regularised horseshoe prior of Piironen and Vehtari (2017)."""
    tau = numpyro.sample("tau", dist.HalfCauchy(GLOBAL_SCALE))
    scales = tau * numpyro.sample("scales", dist.HalfCauchy(1).expand(design.shape[1:]))
    slab_variance = numpyro.sample("slab_variance", dist.InverseGamma(*SLAB_PRIOR))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    z = sample_standard_normal("z", design.shape[1])
    beta = z * scales / jnp.sqrt(1 + scales**2 / slab_variance)
    numpyro.sample("y", dist.Normal(design @ beta, sigma), obs=y)


@cache
def load_mileage() -> tuple[np.ndarray, ...]:
    table = load_r_dataset("datasets", "mtcars").drop(columns="rownames")
    y = table.pop("mpg").to_numpy(float)
    return stats.zscore(table.to_numpy(float)), stats.zscore(y)


def compute_mileage_logml() -> tuple[float, float]:
    design, y = load_mileage()
    priors = (
        stats.halfnorm,
        stats.invgamma(SLAB_PRIOR[0], scale=SLAB_PRIOR[1]),
        stats.halfcauchy(scale=GLOBAL_SCALE),
        stats.halfcauchy,
    )

    def log_integrand(x: np.ndarray) -> np.ndarray:
        parts = np.split(x, [1, 2, 3], axis=1)
        sigma, slab_variance, tau, scales = map(np.exp, parts)
        sd = ((tau * scales) ** -2 + 1 / slab_variance) ** -0.5
        prior = sum(map(_log_scale_log_prob, parts, priors, strict=True))
        return prior + gaussian_marginal_log_prob(y, design * sd[:, None], sigma[:, 0])

    return estimate_log_integral("mileage", log_integrand, np.zeros(3 + design.shape[1]), 2**15)


def _log_scale_log_prob(log_scales: np.ndarray, prior: stats.rv_continuous) -> np.ndarray:
    """The log density of (point, parameter) logs of independent values, with the Jacobian."""
    return (prior.logpdf(np.exp(log_scales)) + log_scales).sum(1)


HELD_OUT_MODELS = {
    "rats": AppliedModel(rats, load_rats, compute_rats_logml),
    "epilepsy": AppliedModel(epilepsy, load_epilepsy, compute_epilepsy_logml),
    "temperature": AppliedModel(temperature, load_temperature, compute_temperature_logml),
    "discoveries": AppliedModel(discoveries, load_discoveries, compute_discoveries_logml),
    "mileage": AppliedModel(mileage, load_mileage, compute_mileage_logml, target_acceptance=0.95),
}
