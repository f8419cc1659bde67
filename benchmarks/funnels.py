"""The default `bridge` call on default NUTS fits of hierarchies, which have divergences."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from blackjax.mcmc.hmc import HMCState
from blackjax.mcmc.nuts import NUTSInfo

from reference_models.cache import load_or_compute, load_or_compute_arrays
from reference_models.problems import Problem, centered, schools

from .accuracy import estimate_or_nan, summarize_errors
from .checkpoints import get_checkpoint_prefix, print_row
from .draws import Fit, sample_nuts
from .results import Row

_NONCENTERED = dataclasses.replace(
    schools.PROBLEM, name="noncentered-schools", sampler=centered.DEFAULT_NUTS
)
PROBLEMS = {problem.name: problem for problem in (*centered.PROBLEMS, _NONCENTERED)}
CONTAINERS = ("arrays", "states")
CALLS = ("eager", "jit(vmap)")
BATCH_SIZE = 10


def measure_cells(options: argparse.Namespace) -> Iterator[Row]:
    """Yield a row for each posterior, container and call. A posterior's rows share their fits."""
    precision = options.precision or "float32"
    jax.config.update("jax_enable_x64", precision == "float64")
    names = [name for name in PROBLEMS if name in options.posteriors]
    for name, call, container in itertools.product(names, options.calls, options.containers):
        estimate_batch = _build_estimator(PROBLEMS[name], container, call, precision)
        prefix = f"{get_checkpoint_prefix()}/fits-{name}-{container}-{call}-{precision}"
        indices = range(-(-options.num_replications // BATCH_SIZE))
        batches = [
            load_or_compute(f"{prefix}/{index}", partial(estimate_batch, index))
            for index in indices
        ]
        counts = [load_batch(name, index)["is_divergent"].sum((1, 2)) for index in indices]
        row = {"posterior": name, "draws": container, "call": call}
        row |= summarize_errors(*np.concatenate(batches, axis=1), PROBLEMS[name].logml)
        yield print_row("calibration-fits", row | {"num_divergences": float(np.median(counts))})


def load_batch(name: str, index: int) -> Fit:
    """Return `BATCH_SIZE` fits, as arrays of shape (replication, chain, draw, ...)."""

    def sample_batch() -> Fit:
        fits = [sample_nuts(PROBLEMS[name], seed) for seed in _get_seeds(index)]
        return jax.tree.map(lambda *parts: np.stack(parts), *fits)

    return load_or_compute_arrays(f"calibration/fits/{name}/{index}", sample_batch)


def _get_seeds(batch_index: int) -> np.ndarray:
    return batch_index * BATCH_SIZE + np.arange(BATCH_SIZE)


def _build_estimator(
    problem: Problem, container: str, call: str, precision: str
) -> Callable[[int], np.ndarray]:
    """Return a function from a batch's index to its logml and se, which are NaN on failure."""

    def estimate_logml(fit: Fit, seed: Any) -> tuple[Any, Any]:
        draws = fit["position"]
        if container == "states":
            info = dict.fromkeys(NUTSInfo._fields) | {"is_divergent": fit["is_divergent"]}
            draws = HMCState(draws, fit["log_density"], None), NUTSInfo(**info)
        return estimate_or_nan(problem.log_density, draws, seed, args=problem.args)

    estimate_vectorized = jax.jit(jax.vmap(estimate_logml))

    def estimate_batch(index: int) -> np.ndarray:
        fits, seeds = load_batch(problem.name, index), _get_seeds(index)
        fits |= {field: fits[field].astype(precision) for field in ("position", "log_density")}
        if call != "eager":
            return np.array(estimate_vectorized(fits, seeds), float)
        members = ({field: fits[field][row] for field in fits} for row in range(BATCH_SIZE))
        return np.array(list(map(estimate_logml, members, seeds, strict=True)), float).T

    return estimate_batch
