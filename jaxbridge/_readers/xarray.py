"""Read ArviZ's `DataTree`, or xarray data with a dimension of draws. Labels are preserved."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .base import RawDraws, SamplerStatistics


def accepts_source(source: Any) -> bool:
    if _is_tree(source):
        return True
    arrays = list(source.values()) if isinstance(source, Mapping) else [source]
    return all(hasattr(array, "dims") for array in arrays) and any(map(_has_draw_dim, arrays))


def read_draws(source: Any, chain_axis: int | None) -> RawDraws:
    if _is_tree(source):
        groups = list(source.children if hasattr(source, "children") else source.groups())
        if "posterior" in groups:
            source = source["posterior"]
        elif groups or getattr(source, "name", None) not in (None, "posterior"):
            raise ValueError(
                "The DataTree has no posterior group; it holds "
                f"{', '.join(groups) or source.name}. Pass the result of sampling the posterior."
            )
        source = source.data_vars
    if not isinstance(source, Mapping):
        return RawDraws(_order_dims(source), 0)
    return RawDraws({name: _order_dims(x) for name, x in source.items() if _has_draw_dim(x)}, 0)


def read_statistics(source: Any, chain_axis: int | None) -> SamplerStatistics:
    if _is_tree(source) and getattr(source, "name", None) == "posterior":
        source = source.parent
    stats, posterior = get_group(source, "sample_stats"), get_group(source, "posterior")
    if stats is None or posterior is None or "diverging" not in stats:
        return SamplerStatistics(0)
    flags = stats["diverging"]
    is_aligned = "draw" in flags.dims and all(
        posterior.sizes.get(dim) == flags.sizes[dim]
        and np.array_equal(flags[dim], posterior.indexes.get(dim, flags[dim]))
        for dim in {"chain", "draw"} & set(flags.dims)
    )
    return SamplerStatistics(0, _order_dims(flags) if is_aligned else None)


def get_group(source: Any, name: str) -> Any:
    """Return a group of a `DataTree`, or None if there is no such tree or group."""
    return source[name] if _is_tree(source) and name in source else None


def _is_tree(source: Any) -> bool:
    return type(source).__name__ in ("DataTree", "InferenceData")


def _has_draw_dim(array: Any) -> bool:
    return bool({"draw", "sample"} & set(array.dims))


def _order_dims(array: Any) -> Any:
    """Return a `DataArray` with the dimensions (chain, draw, ...)."""
    if "draw" not in array.dims:
        # `arviz.extract` stacks the chains and may shuffle them, which would hide autocorrelation.
        if order := [name for name in ("chain", "draw") if name in array.coords]:
            array = array.sortby(order)
        sizes = [len(np.unique(array[name])) for name in order]
        array = array.drop_vars(["sample", *order], errors="ignore")
        if len(sizes) == 2 and math.prod(sizes) == array.sizes["sample"]:
            array = array.coarsen(sample=sizes[1]).construct(sample=("chain", "draw"))
        else:
            array = array.rename(sample="draw")
    if "chain" not in array.dims:
        array = array.expand_dims("chain")
    return array.transpose("chain", "draw", ...)
