"""Read the weighted points of dynesty's `Results`, or of the sampler that holds them."""

from typing import Any

from .base import RawDraws, SamplerStatistics


def accepts_source(source: Any) -> bool:
    return hasattr(source, "logwt") or hasattr(source, "run_nested")


def read_draws(source: Any, chain_axis: int | None) -> RawDraws:
    return RawDraws(getattr(source, "results", source).samples, None)


def read_statistics(source: Any, chain_axis: int | None) -> SamplerStatistics:
    return SamplerStatistics(None, log_weights=getattr(source, "results", source).logwt)
