"""Latent-variable models of real data, non-centred and in NumPyro, with their exact logml."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.stats import zscore

from .problems._problem import encode_groups, load_r_dataset


class AppliedModel(NamedTuple):
    model: Callable[..., None]
    load_args: Callable[[], tuple[Any, ...]]
    reference: tuple[float, float] | Callable[[], tuple[float, float]]
    """(logml, its error) from integrating the latent variables out, or a function for them."""
    target_acceptance: float = 0.9

    @property
    def logml(self) -> float:
        return self.load_reference()[0]

    def load_reference(self) -> tuple[float, float]:
        return self.reference() if callable(self.reference) else self.reference


def sample_standard_normal(name: str, *shape: int) -> jax.Array:
    return numpyro.sample(name, dist.Normal(0, 1).expand(shape))


def exam(school: np.ndarray, reading: np.ndarray, y: np.ndarray) -> None:
    """A correlated intercept and slope for each school."""
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([2]))
    sd = numpyro.sample("sd", dist.HalfNormal(1).expand([2]))
    factor = numpyro.sample("factor", dist.LKJCholesky(2, 1.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    effects = beta + sample_standard_normal("z", school.max() + 1, 2) @ (sd[:, None] * factor).T
    mean = effects[school, 0] + effects[school, 1] * reading
    numpyro.sample("y", dist.Normal(mean, sigma), obs=y)


def nile(y: np.ndarray) -> None:
    """A local level."""
    start = numpyro.sample("start", dist.Normal(0, 2))
    sd = numpyro.sample("sd", dist.HalfNormal(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    level = start + sd * jnp.cumsum(sample_standard_normal("z", len(y)))
    numpyro.sample("y", dist.Normal(level, sigma), obs=y)


def crime(design: np.ndarray, y: np.ndarray) -> None:
    """A regression with a horseshoe prior."""
    tau = numpyro.sample("tau", dist.HalfCauchy(0.1))
    scales = numpyro.sample("scales", dist.HalfCauchy(1).expand(design.shape[1:]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    beta = tau * scales * sample_standard_normal("z", design.shape[1])
    numpyro.sample("y", dist.Normal(design @ beta, sigma), obs=y)


def volatility(y: np.ndarray) -> None:
    """Stochastic volatility, with a stationary AR(1) log variance."""
    mean = numpyro.sample("mean", dist.Normal(0, 2))
    phi = numpyro.sample("phi", dist.Beta(5, 1.5))
    sd = numpyro.sample("sd", dist.HalfNormal(1))
    innovations = sd * sample_standard_normal("z", len(y))
    first = innovations[0] / jnp.sqrt(1 - phi**2)
    _, rest = jax.lax.scan(lambda h, step: (phi * h + step,) * 2, first, innovations[1:])
    log_variance = mean + jnp.concatenate([first[None], rest])
    numpyro.sample("y", dist.Normal(0, jnp.exp(log_variance / 2)), obs=y)


def verbagg(person: np.ndarray, item: np.ndarray, anger: np.ndarray, y: np.ndarray) -> None:
    """A logistic regression with crossed effects."""
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([2]))
    sd = numpyro.sample("sd", dist.HalfNormal(1).expand([2]))
    u = sample_standard_normal("u", person.max() + 1)
    v = sample_standard_normal("v", item.max() + 1)
    logits = beta[0] + beta[1] * anger + sd[0] * u[person] + sd[1] * v[item]
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


@cache
def load_exam() -> tuple[np.ndarray, ...]:
    table = load_r_dataset("mlmRev", "Exam")
    return encode_groups(table["school"]), *table[["standLRT", "normexam"]].to_numpy().T


@cache
def load_nile() -> tuple[np.ndarray, ...]:
    return (zscore(load_r_dataset("datasets", "Nile")["value"].to_numpy(float)),)


@cache
def load_crime() -> tuple[np.ndarray, ...]:
    table = load_r_dataset("MASS", "UScrime").drop(columns="rownames")
    y = np.log(table.pop("y").to_numpy(float))
    return zscore(table.to_numpy(float)), zscore(y)


@cache
def load_volatility() -> tuple[np.ndarray, ...]:
    return (load_r_dataset("MASS", "SP500")["dat"].to_numpy()[:500],)


@cache
def load_verbagg() -> tuple[np.ndarray, ...]:
    table = load_r_dataset("lme4", "VerbAgg")
    groups = map(encode_groups, (table["id"], table["item"]))
    return *groups, zscore(table["Anger"].to_numpy(float)), (table["r2"] == "Y").to_numpy(np.int32)


APPLIED_MODELS = {
    "exam": AppliedModel(exam, load_exam, (-4679.2071, 0.0004)),
    "nile": AppliedModel(nile, load_nile, (-130.9115, 0.0002)),
    "crime": AppliedModel(crime, load_crime, (-57.973, 0.003), target_acceptance=0.95),
    "volatility": AppliedModel(volatility, load_volatility, (-676.211, 0.002)),
    "verbagg": AppliedModel(verbagg, load_verbagg, (-4102.375, 0.001)),
}
