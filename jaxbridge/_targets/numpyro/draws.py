"""Select a model's latent sites from an `MCMC` object or a dict of draws."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from ..._backend.private_models import has_model
from ..._core.target import Draws
from ..._readers.registry import read_raw_draws
from ..bound_function import BoundFunction
from ..model import select_variables
from .sites import ModelSites
from .stale_bounds import recover_draws


def read_site_draws(
    model: BoundFunction, sites: ModelSites, draws: Any, chain_axis: int | None
) -> Draws:
    """Return the draws of the continuous latent sites, with the sampler's log density."""
    raw = read_raw_draws(draws, chain_axis)
    values = select_variables(
        raw,
        sites.shapes,
        container="the model's MCMC object",
        noun="latent site",
        remedy="If it is data, pass that to from_numpyro as to MCMC.run. Otherwise pass the model "
        "that was fitted, under the same handlers, and the draws of all its sites.",
    )
    # Enumerating a model that was not written for it can broadcast into another density.
    if sampled := [name for name in sites.unmarked if name in raw.values]:
        raise TypeError(
            f"The draws hold the discrete site {', '.join(sampled)}, which must be summed out. If "
            "the model broadcasts over its states, mark it with infer={'enumerate': 'parallel'} "
            "and pass the same draws. Otherwise sum it out by hand."
        )
    if not _has_unconstrained_state(draws, values):
        return Draws(values)
    if dynamic := [site.name for site in sites.continuous if site.has_dynamic_bounds]:
        values = recover_draws(model, values, {name: draws.last_state.z[name] for name in dynamic})
    # The sampler's log density has a different Jacobian for an angle.
    if any(site.circular for site in sites.continuous):
        return Draws(values)
    return Draws(values, _read_sampler_log_density(draws, next(iter(values.values())).shape[:2]))


def _has_unconstrained_state(draws: Any, values: dict[str, Any]) -> bool:
    """Return whether `draws` is an MCMC object with these sites' unconstrained state."""
    state = getattr(draws, "last_state", None)
    if not isinstance(getattr(state, "z", None), dict):
        return False
    sampled: dict[str, Any] = draws.last_state.z
    if not sampled.keys() >= values.keys():  # a reparametrised fit stores them as deterministic
        return False
    extra = [name for name in sampled if name not in values and sampled[name].dtype.kind == "f"]
    if extra:
        raise ValueError(
            f"The sampler drew {', '.join(extra)}, which is not a latent site of this model. Pass "
            "the model and arguments that were fitted. If that site does not affect the others, "
            "pass mcmc.get_samples(group_by_chain=True) with chain_axis=0."
        )
    # The state of a Gibbs kernel, or of a `potential_fn`, may hold constrained values.
    return has_model(draws.sampler) and hasattr(state, "potential_energy")


def _read_sampler_log_density(mcmc: Any, shape: tuple[int, ...]) -> Any:
    """Return minus the potential energy: of every draw if collected, or else of the last one."""
    collected = mcmc.get_extra_fields(group_by_chain=True).get("potential_energy")
    energy = mcmc.last_state.potential_energy if collected is None else collected
    xp = jnp if isinstance(energy, Tracer) else np
    known = -xp.asarray(energy).reshape(shape[0], -1)
    unknown = xp.full((shape[0], shape[1] - known.shape[1]), np.nan, known.dtype)
    return xp.concatenate([unknown, known], axis=1)
