"""Read emcee's sampler or backend, without its warm-up and thinned."""

from typing import Any

from .base import RawDraws, SamplerStatistics

# Successive steps are highly correlated, and each retained draw costs several evaluations. Thinning
# retains the larger of these numbers of draws: a heuristic trade of precision against time.
MIN_RETAINED_DRAWS = 12_000
MIN_RETAINED_DRAWS_PER_DIMENSION = 500
# emcee does not mark its warm-up, so the first third of the steps is discarded: a heuristic.
WARMUP_DIVISOR = 3


def accepts_source(source: Any) -> bool:
    return hasattr(source, "get_chain") and hasattr(source, "get_log_prob")


def read_draws(source: Any, chain_axis: int | None) -> RawDraws:
    if not source.iteration:
        raise ValueError("This sampler holds no draws. Call its `run_mcmc` method first.")
    num_walkers, num_dimensions = getattr(source, "backend", source).shape
    num_warmup = source.iteration // WARMUP_DIVISOR
    values = source.get_chain(discard=num_warmup)
    min_draws = max(MIN_RETAINED_DRAWS, MIN_RETAINED_DRAWS_PER_DIMENSION * num_dimensions)
    stride = max(len(values) * num_walkers // min_draws, 1)
    values = values[::stride]
    if getattr(source, "params_are_named", False):
        values = {name: values[..., index] for name, index in source.parameter_names.items()}
    return RawDraws(values, 1, source.get_log_prob(discard=num_warmup)[::stride])


def read_statistics(source: Any, chain_axis: int | None) -> SamplerStatistics:
    num_walkers = getattr(source, "backend", source).shape[0]
    return SamplerStatistics(chain_axis=1, num_evals=source.iteration * num_walkers)


def has_blobs(source: Any) -> bool:
    return accepts_source(source) and getattr(source, "backend", source).has_blobs()
