"""Find a model's observed data in a trace of it, and summarize them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from ..._backend.dependence import Dependence, Flow, find_dependences
from ..._backend.private_models import get_mask
from ..._backend.traced_function import TracedFunction
from ..._core.observations import ObservationSummary, ObservedArray, summarize_arrays
from ..bound_function import BoundFunction
from .supports import WRAPPERS, unwrap_distribution

_LATENT = 0
"""The index of the trace's input, from which every latent site has its value."""


def record_observations[Result](
    run: Callable[..., Result], model: BoundFunction
) -> Callable[..., tuple[Result, list[Any], list[Any]]]:
    """Return a function to trace: `run(model, *inputs)`, with the observed arrays and factors.

    `run` must run the model once, with its first input in every latent site.
    """

    def run_and_record(*inputs: jax.Array) -> tuple[Result, list[Any], list[Any]]:
        recorder = handlers.trace(model.function)
        result = run(dataclasses.replace(model, function=recorder), *inputs)
        arrays, factors = [], []
        for site in recorder.trace.values():
            if site["type"] == "sample" and site["is_observed"]:
                if isinstance(base := unwrap_distribution(site["fn"]), dist.Unit):
                    factors.append(_to_array(base.log_factor))
                else:
                    arrays.append(_read_site(site))
        return result, arrays, factors

    return run_and_record


def summarize_trace(traced: TracedFunction) -> ObservationSummary | None:
    """Summarize the values in a trace of `record_observations` that depend on no latent site."""
    structure = jax.tree.structure(traced.output_shapes)
    _, arrays, factors = structure.unflatten(range(structure.num_leaves))
    dependences = find_dependences(traced.program)
    is_complete = all(_is_indicator(dependences[index]) for index in factors)
    known = []
    for array in arrays:
        parts = [dependences[index] for index in jax.tree.leaves(array)]
        if parts and not any(_LATENT in part for part in parts):
            known.append(array)
        # A value that only rearranges latent sites is part of the prior.
        elif not (parts and parts[0] == {_LATENT: Flow.COPY}):
            is_complete = False
    indices, structure = jax.tree.flatten(known)
    return summarize_arrays(structure.unflatten(traced.get_fixed_outputs(indices)), is_complete)


def _is_indicator(factor: Dependence) -> bool:
    """Return whether a factor only restricts latent sites. Others may hold data or a Jacobian."""
    return factor.get(_LATENT) == Flow.STEP == max(factor.values())


def _read_site(site: Mapping[str, Any]) -> ObservedArray | None:
    """Return None if the site does not say which values it observes, and how often."""
    values, distribution = _to_array(site["value"]), site["fn"]
    # A scale may be a frequency weight, which stands for repeated rows.
    if site["scale"] is not None or values.dtype.kind not in "fiub":
        return None
    shape, masks = distribution.batch_shape + (1,) * distribution.event_dim, []
    while isinstance(distribution, WRAPPERS):
        if (mask := get_mask(distribution)) is not True:
            masks.append(_to_array(mask).reshape(np.shape(mask) + (1,) * distribution.event_dim))
        distribution = distribution.base_dist
    try:
        return ObservedArray(values, tuple(masks), np.broadcast_shapes(shape, values.shape))
    except ValueError:  # A user's distribution need not declare its shapes.
        return None


def _to_array(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value)
