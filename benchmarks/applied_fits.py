"""NumPyro's NUTS fits of the applied models, in float64, cached in `benchmarks/.cache/applied`."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from arviz_base import from_dict
from numpyro.infer import MCMC, NUTS

from reference_models import insteval
from reference_models.applied import APPLIED_MODELS
from reference_models.applied_held_out import HELD_OUT_MODELS
from reference_models.cache import load_or_compute_arrays

from .draws import NUM_CHAINS
from .process import run_in_fresh_process

type Fit = dict[str, np.ndarray]
"""Each latent site and "diverging", as (chain, draw, ...). A timed fit also has "cpu_seconds"."""

MODELS = APPLIED_MODELS | HELD_OUT_MODELS | {"insteval": insteval.MODEL}
NUM_WARMUP, NUM_DRAWS = 500, 1000


def load_timed_fit(name: str, overwrite: bool = False) -> Fit:
    """Return a fit that a new process made as a user would, with compilation in its time."""
    return load_or_compute_arrays(
        f"applied/{name}/timed",
        lambda: run_in_fresh_process(_time_sampler, name, precision="float64"),
        overwrite,
    )


def load_fit(name: str, index: int) -> Fit:
    """Return replication `index`. All replications of a model share one compiled chain."""

    def sample_chains() -> Fit:
        with jax.enable_x64(True):
            keys = jax.random.split(jax.random.key(1 + index), NUM_CHAINS)
            chains = list(map(_build_chain(name), keys))
            return jax.tree.map(lambda *parts: np.concatenate(parts), *chains)

    return load_or_compute_arrays(f"applied/{name}/{index}", sample_chains)


def to_datatree(fit: Fit) -> Any:
    """Return the fit as ArviZ data, which holds its divergences."""
    sites = {name: fit[name] for name in fit if name not in ("diverging", "cpu_seconds")}
    return from_dict({"posterior": sites, "sample_stats": {"diverging": fit["diverging"]}})


def _time_sampler(name: str) -> Fit:
    MODELS[name].load_args()  # Neither the data nor the backend's start is the sampler's cost.
    jax.devices()
    start = time.process_time()
    fit = jax.device_get(_run_nuts(name, jax.random.key(0), NUM_CHAINS))
    return fit | {"cpu_seconds": np.array(time.process_time() - start)}


@cache
def _build_chain(name: str) -> Callable[[jax.Array], Fit]:
    return jax.jit(lambda key: _run_nuts(name, key, 1))


def _run_nuts(name: str, key: jax.Array, num_chains: int) -> Fit:
    applied = MODELS[name]
    mcmc = MCMC(
        NUTS(applied.model, target_accept_prob=applied.target_acceptance),
        num_warmup=NUM_WARMUP,
        num_samples=NUM_DRAWS,
        num_chains=num_chains,
        chain_method="sequential",
        progress_bar=False,
    )
    mcmc.run(key, *applied.load_args())
    return mcmc.get_samples(group_by_chain=True) | mcmc.get_extra_fields(group_by_chain=True)
