"""Read PyMC's `MultiTrace`."""

from typing import Any

import numpy as np

from .base import RawDraws, SamplerStatistics


def accepts_source(source: Any) -> bool:
    return type(source).__name__ == "MultiTrace"


def read_draws(source: Any, chain_axis: int | None) -> RawDraws:
    chains = {
        name: source.get_values(name, combine=False, squeeze=False) for name in source.varnames
    }
    return RawDraws({name: np.stack(arrays) for name, arrays in chains.items()}, 0)


def read_statistics(source: Any, chain_axis: int | None) -> SamplerStatistics:
    if "diverging" not in source.stat_names:
        return SamplerStatistics(0)
    chains = source.get_sampler_stats("diverging", combine=False, squeeze=False)
    return SamplerStatistics(0, np.stack(chains))
