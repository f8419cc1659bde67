"""Read the weighted particles of a BlackJAX SMC state, alone or with the info of its last step."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .._backend.dispatch import is_traced
from .base import RawDraws, SamplerStatistics, has_fields


def accepts_source(source: Any) -> bool:
    return has_fields(_get_state(source), "particles", "weights")


def read_draws(source: Any, chain_axis: int | None) -> RawDraws:
    state = _get_state(source)
    exponent = getattr(state, "tempering_param", 1)
    if not is_traced(exponent) and not np.allclose(exponent, 1):
        raise ValueError(
            f"The SMC state has tempering_param={np.min(exponent):.3g}, so its particles are not "
            "from the posterior. Step until it is 1, and pass the last state."
        )
    return RawDraws(state.particles, chain_axis)


def read_statistics(source: Any, chain_axis: int | None) -> SamplerStatistics:
    weights = _get_state(source).weights
    with np.errstate(divide="ignore", invalid="ignore"):
        log_weights = (jnp if is_traced(weights) else np).log(weights)
    return SamplerStatistics(chain_axis, log_weights=log_weights)


def _get_state(source: Any) -> Any:
    state = source[0] if type(source) is tuple and len(source) == 2 else source
    return getattr(state, "sampler_state", state)  # A tuned sampler wraps its state.
