"""Select a model's free variables and the sampler's log density from PyMC's results."""

from typing import Any

import numpy as np

from ..._readers.base import RawDraws
from ..._readers.xarray import get_group
from ..model import Position, Shapes, select_variables

# Statistics of Metropolis, slice and plain HMC steps. With those, `lp` may belong to another point.
_NON_NUTS_STATISTICS = {"accept", "accepted", "nstep_in", "p_jump"}


def is_bambi_result(draws: Any) -> bool:
    """Return whether the draws are the result of a Bambi model's `fit`, or its posterior."""
    nodes = draws, get_group(draws, "posterior")
    return any(getattr(part, "attrs", {}).get("modeling_interface") == "bambi" for part in nodes)


def select_free_variables(model: Any, shapes: Shapes, raw: RawDraws) -> Position:
    """Return the draws of the variables in `shapes`, with axes and labels in the model's order."""
    if isinstance(raw.values, dict):
        aligned = {n: _align_labels(model, n, raw.values[n]) for n in shapes if n in raw.values}
        raw = raw._replace(values=raw.values | aligned)
    remedy = "Pass the model that was fitted, and keep every free variable in var_names."
    return select_variables(
        raw, shapes, container="the result of pm.sample", noun="free variable", remedy=remedy
    )


def _align_labels(model: Any, name: str, array: Any) -> Any:
    if getattr(array, "dims", ())[:2] != ("chain", "draw"):
        return array
    declared = model.named_vars_to_dims.get(name) or [None] * (array.ndim - 2)
    dims = [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(declared)]
    if sorted(dims) == sorted(array.dims[2:]) and tuple(dims) != array.dims[2:]:
        array = array.transpose("chain", "draw", *dims)
    for dim in set(dims) & set(array.xindexes):
        index, labels = array.get_index(dim), model.coords.get(dim) or range(array.sizes[dim])
        if index.is_unique and len(index) == len(labels):
            indices = index.get_indexer(list(labels))
            if (indices >= 0).all() and (np.diff(indices) < 0).any():
                array = array.isel({dim: indices})
    return array


def read_sampler_log_density(draws: Any, values: dict[str, Any]) -> np.ndarray | None:
    """Return the log density that NUTS recorded, if it is still aligned with the draws."""
    stats, posterior = get_group(draws, "sample_stats"), get_group(draws, "posterior")
    if stats is None or "energy" not in stats or _NON_NUTS_STATISTICS & set(stats.data_vars):
        return None
    lp = stats.get("lp", stats.get("logp"))  # nutpie's name is logp
    shape = next(iter(values.values())).shape[:2]
    if lp is None or (lp.dims, lp.shape) != (("chain", "draw"), shape):
        return None
    if not all(np.array_equal(stats[dim], posterior[dim]) for dim in lp.dims):
        return None
    lp, energy = np.asarray(lp), np.asarray(stats["energy"])
    # The NumPyro back end stores minus the log density, which correlates positively with energy.
    return -lp if np.nansum((lp - np.nanmean(lp)) * energy) > 0 else lp
