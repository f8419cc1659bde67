"""Read BlackJAX states: stacked, in a list, as (states, infos) or as (last state, history)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._backend.dispatch import is_traced
from .base import RawDraws, SamplerStatistics, has_fields
from .chains import ChainList, wrap_chains

# In other states, such as those of elliptical slice sampling, `logdensity` is the likelihood.
_STATES_WITH_POSTERIOR_DENSITY = {
    f"{kind}State" for kind in ("HMC", "DynamicHMC", "GHMC", "MALA", "RW", "Barker", "Integrator")
}
_REMEDY_BY_NDIM = {
    0: "Pass the states of all steps, not the last one.",
    1: "Leave out chain_axis for one chain, and pass the states of all steps.",
    2: "Pass chain_axis=0 for (chain, draw) or chain_axis=1 for (draw, chain).",
}


def accepts_source(source: Any) -> bool:
    while type(source) in (list, tuple) and source:
        source = source[0]
    return _is_state(source)


def read_draws(source: Any, chain_axis: int | None) -> RawDraws:
    position, log_density, batch_shape = _read_history(source, chain_axis)
    if len(batch_shape) != (1 if chain_axis is None else 2):
        remedy = _REMEDY_BY_NDIM.get(
            len(batch_shape), "Reshape them to (chain, draw), and pass chain_axis=0."
        )
        raise ValueError(f"The BlackJAX states have the batch shape {batch_shape}. {remedy}")
    return RawDraws(position, chain_axis, log_density)


def read_statistics(source: Any, chain_axis: int | None) -> SamplerStatistics:
    nodes = jax.tree.leaves(source, is_leaf=has_fields)
    flags = [node.is_divergent for node in nodes if has_fields(node, "is_divergent")]
    if not flags:
        return SamplerStatistics(chain_axis)
    return SamplerStatistics(chain_axis, _stack(flags, chain_axis) if flags[1:] else flags[0])


def _read_history(source: Any, chain_axis: int | None) -> tuple[Any, Any, tuple[int, ...]]:
    """Return the positions, the posterior log density or None, and the batch shape."""
    if _is_state(source):
        has_density = type(source).__name__ in _STATES_WITH_POSTERIOR_DENSITY
        shape = np.shape(source.logdensity)
        return source.position, source.logdensity if has_density else None, shape
    if type(source) is tuple and len(source) == 2 and _is_state(source[0]):
        first, second = source
        if not _is_state(second) or np.ndim(first.logdensity) != np.ndim(second.logdensity):
            return _read_pair(first, second, chain_axis)
    parts = [_read_history(part, None) for part in source]
    stacked = jax.tree.map(lambda *xs: _stack(xs, chain_axis), *(part[:2] for part in parts))
    return *stacked, (len(parts), *parts[0][2])


def _read_pair(first: Any, second: Any, axis: int | None) -> tuple[Any, Any, tuple[int, ...]]:
    """Read (states, infos), or the last state and what a `transform` recorded at each step."""
    nodes = jax.tree.leaves(second, is_leaf=has_fields)
    if states := list(filter(_is_state, nodes)):
        return _read_history(states[0], axis)
    batch_shape, step_axis = np.shape(first.logdensity), int(axis == 0)
    if len(batch_shape) != (axis is not None):
        return _read_history(first, axis)
    last_leaves, structure = jax.tree.flatten(first.position)

    def is_positions(node: Any) -> bool:
        return jax.tree.structure(node) == structure and all(
            np.ndim(steps) > step_axis
            and steps.shape[:step_axis] + steps.shape[step_axis + 1 :] == np.shape(last)
            for steps, last in zip(jax.tree.leaves(node), last_leaves, strict=True)
        )

    # The search does not enter an info, whose momentum has the shape of the positions.
    nodes = jax.tree.leaves(second, is_leaf=lambda node: is_positions(node) or has_fields(node))
    matches = list(filter(is_positions, nodes))
    if len(matches) == 1:
        return matches[0], None, jax.tree.leaves(matches[0])[0].shape[: len(batch_shape) + 1]
    if not batch_shape or matches:
        raise ValueError(
            f"The BlackJAX history has {len(matches)} entries with the shape of the positions, and "
            "exactly one is required. Pass the positions of all steps themselves."
        )
    return _read_history(first, axis)


def _stack(leaves: Any, chain_axis: int | None) -> Any:
    if chain_axis == 0 and isinstance(chains := wrap_chains(leaves), ChainList):
        return chains
    return (jnp if is_traced(leaves) else np).stack(leaves)


def _is_state(node: Any) -> bool:
    return has_fields(node, "position", "logdensity")
