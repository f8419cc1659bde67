"""Read NumPyro's `MCMC` object."""

from typing import Any

from .base import RawDraws, SamplerStatistics


def accepts_source(source: Any) -> bool:
    return hasattr(source, "get_samples") and hasattr(source, "last_state")


def read_draws(source: Any, chain_axis: int | None) -> RawDraws:
    if source.last_state is None:
        raise ValueError("This MCMC object holds no draws. Call its `run` method first.")
    return RawDraws(source.get_samples(group_by_chain=True), 0)


def read_statistics(source: Any, chain_axis: int | None) -> SamplerStatistics:
    fields = source.get_extra_fields(group_by_chain=True)
    # A Gibbs kernel nests the state of its HMC kernel.
    return SamplerStatistics(0, fields.get("diverging", fields.get("hmc_state.diverging")))
