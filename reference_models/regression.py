"""A linear regression with exact draws, written for each interface.

    y ~ N(design @ beta, sigma),   beta ~ N(0, 1),   sigma ~ HalfNormal(2)

A position is a dict of the constrained parameters "beta" and "sigma".
"""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special

import jaxbridge as jb

from .problems import ExactSampler, Problem

INTERFACES = ("function", "NumPyro", "PyMC", "Bambi", "NumPy")
CONSTRAINTS = {"beta": None, "sigma": jb.bounds(0)}


def log_likelihood(position: dict, design: np.ndarray, y: np.ndarray, xp: ModuleType = jnp) -> Any:
    """Evaluate one position, or a batch on a leading axis, with NumPy or JAX as `xp`."""
    squares = xp.square(y - position["beta"] @ design.T).sum(-1)
    sigma = position["sigma"]
    return -squares / (2 * sigma**2) - len(y) * xp.log(sigma * math.sqrt(2 * math.pi))


def log_density(position: dict, design: np.ndarray, y: np.ndarray, xp: ModuleType = jnp) -> Any:
    prior = -(xp.square(position["beta"]) + math.log(2 * math.pi)).sum(-1) / 2
    prior -= (position["sigma"] ** 2 / 4 + math.log(2 * math.pi)) / 2
    return prior + log_likelihood(position, design, y, xp)


def numpyro_model(design: np.ndarray, y: np.ndarray, prior_sd: float = 1.0) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, prior_sd).expand(design.shape[1:]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(design @ beta, sigma), obs=y)


def build_problem(num_rows: int, num_predictors: int, seed: int | None = None) -> Problem:
    """Simulate data. Given sigma the model is Gaussian, so a grid gives the exact posterior."""
    rng = np.random.default_rng(num_rows if seed is None else seed)
    design = rng.standard_normal((num_rows, num_predictors))
    design += rng.standard_normal((num_rows, 1)) / 2
    y = rng.normal(design @ rng.standard_normal(num_predictors), 1.5)
    eigenvalues, eigenvectors = np.linalg.eigh(design.T @ design)
    projected = eigenvectors.T @ (design.T @ y)

    grid_step = 1e-2 / math.sqrt(num_rows)  # In log sigma.
    sigmas = 1.5 * np.exp(grid_step * np.arange(-2000, 2001))
    variance = sigmas**2
    explained = (projected**2 / (eigenvalues + variance[:, None])).sum(1)
    log_det = num_rows * np.log(2 * np.pi * variance)
    log_det += np.log1p(eigenvalues / variance[:, None]).sum(1)
    prior = np.log(sigmas * grid_step) - (variance / 4 + math.log(2 * math.pi)) / 2
    log_masses = prior - (log_det + (y @ y - explained) / variance) / 2

    def sample(rng: np.random.Generator, shape: tuple[int, ...], *_: np.ndarray) -> dict:
        sigma = rng.choice(sigmas, shape, p=special.softmax(log_masses))
        sigma *= np.exp(grid_step * rng.uniform(-0.5, 0.5, shape))
        precision = eigenvalues + sigma[..., None] ** 2
        rotated = rng.normal(projected / precision, sigma[..., None] / np.sqrt(precision))
        return {"beta": rotated @ eigenvectors.T, "sigma": sigma}

    logml, sampler = float(special.logsumexp(log_masses)), ExactSampler(sample, 1000)
    return Problem(
        "regression", num_predictors + 1, log_density, logml, lambda: (design, y), sampler
    )


def make_target_factory(problem: Problem, interface: str) -> Callable[[], jb.Target]:
    """Build the model in one of `INTERFACES`, and return the call that adapts it for jaxbridge."""
    design, y = problem.args
    match interface:
        case "function":  # Through `from_prior`, so that every estimator accepts it.
            prior = {"beta": dist.Normal().expand(design.shape[1:]), "sigma": dist.HalfNormal(2)}
            return partial(jb.from_prior, prior, lambda x: log_likelihood(x, design, y))
        case "NumPyro":
            return partial(jb.from_numpyro, numpyro_model, design, y)
        case "PyMC":
            return partial(jb.from_pymc, _build_pymc_model(design, y))
        case "Bambi":
            return partial(jb.from_bambi, _build_bambi_model(design, y))
        case "NumPy":
            options = {"vectorized": True, "args": (design, y, np), "constraints": CONSTRAINTS}
            return partial(jb.from_numpy, log_density, **options)
    raise ValueError(f"interface={interface!r} must be one of {INTERFACES}.")


def convert_draws(draws: dict[str, np.ndarray], interface: str) -> Any:
    """Return draws in the interface's format. Bambi has a variable for each coefficient."""
    if interface != "Bambi":
        return draws
    from arviz_base import from_dict

    columns = np.moveaxis(draws["beta"], -1, 0)
    coefficients = {f"x{index}": column for index, column in enumerate(columns)}
    return from_dict({"posterior": coefficients | {"sigma": draws["sigma"]}})


def _build_pymc_model(design: np.ndarray, y: np.ndarray) -> Any:
    import pymc as pm

    with pm.Model() as model:
        mean = design @ pm.Normal("beta", shape=design.shape[1])
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
    return model


def _build_bambi_model(design: np.ndarray, y: np.ndarray) -> Any:
    import bambi as bmb
    import pandas as pd

    names = [f"x{index}" for index in range(design.shape[1])]
    priors = {name: bmb.Prior("Normal", mu=0, sigma=1) for name in names}
    priors["sigma"] = bmb.Prior("HalfNormal", sigma=2)
    data = pd.DataFrame(design, columns=names).assign(y=y)
    model = bmb.Model(f"y ~ 0 + {' + '.join(names)}", data, priors=priors)
    model.build()
    return model
