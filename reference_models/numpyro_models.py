"""Models with a proper prior and a known log marginal likelihood, as targets."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxbridge as jb

from .problems import PROBLEMS


def hier(y: jax.Array, has_mean: bool = False) -> None:
    """H0, or H1 if `has_mean`."""
    mu = numpyro.sample("mu", dist.Normal(0, 1)) if has_mean else 0
    v = numpyro.sample("v", dist.InverseGamma(1, 1))
    theta = numpyro.sample("theta", dist.Normal(mu, jnp.sqrt(v)).expand(y.shape))
    numpyro.sample("y", dist.Normal(theta, 1), obs=y)


def schools(y: jax.Array, s: jax.Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    z = numpyro.sample("z", dist.Normal(0, 1).expand(y.shape))
    numpyro.sample("y", dist.Normal(mu + tau * z, s), obs=y)


def radon(county: jax.Array, basement: jax.Array, y: jax.Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10))
    sd_a = numpyro.sample("sd_a", dist.HalfNormal(1))
    sd_y = numpyro.sample("sd_y", dist.HalfNormal(1))
    a = numpyro.sample("a", dist.Normal(mu, sd_a).expand([int(county.max()) + 1]))
    numpyro.sample("y", dist.Normal(a[county] + beta * basement, sd_y), obs=y)


MODELS: dict[str, Callable[..., None]] = {"hier": hier, "schools": schools, "radon": radon}


def build_target(name: str) -> jb.Target:
    """Return the NumPyro model of one of the problems, with its data."""
    return jb.from_numpyro(MODELS[name], *PROBLEMS[name].args)


def constrain_draws(name: str, draws: np.ndarray) -> dict[str, np.ndarray]:
    """Convert a problem's flat, unconstrained draws to named, constrained parameters."""
    x = np.moveaxis(draws, -1, 0)
    posterior = {
        "hier": lambda: {"v": np.exp(x[0]), "theta": draws[..., 1:]},
        "schools": lambda: {"mu": x[0], "tau": np.exp(x[1]), "z": draws[..., 2:]},
        "wells": lambda: {"beta": draws},
        "radon": lambda: (
            {"mu": x[0], "beta": x[1], "a": draws[..., 4:]}
            | {"sd_a": np.exp(x[2]), "sd_y": np.exp(x[3])}
        ),
    }
    return posterior[name]()
