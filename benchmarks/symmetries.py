"""The default `bridge` call on exact draws of mixtures and factor models, in every labelling."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial

import jax
import numpy as np

import jaxbridge as jb
from reference_models.cache import load_or_compute
from reference_models.mixtures import LABELINGS, FactorModel, NormalMixture

from .accuracy import estimate_or_nan, summarize_errors
from .checkpoints import get_checkpoint_prefix, print_row
from .results import Row

type Model = NormalMixture | FactorModel

# The distance between neighbouring clusters of the data, in standard deviations.
SEPARATIONS = {"overlapping": 2, "separated": 12}
# Wide enough for the means of six separated components.
PRIOR_COUNT = 0.002
NUM_FACTORS = 2


def measure_cells(options: argparse.Namespace) -> Iterator[Row]:
    """Yield a row for each model and library. Its replications cycle through `LABELINGS`."""
    precision = options.precision or "float32"
    jax.config.update("jax_enable_x64", precision == "float64")
    for name, library, model in _select_cells(options):
        get_target = cache(partial(_build_target, model, library))
        prefix = f"{get_checkpoint_prefix()}/symmetries-{name}-{library}-{precision}"
        estimates = [
            load_or_compute(f"{prefix}/{seed}", partial(_estimate_logml, model, get_target, seed))
            for seed in range(options.num_replications)
        ]
        summary = summarize_errors(*np.transpose(estimates), model.logml)
        yield print_row("calibration-symmetries", {"model": name, "library": library} | summary)


def _select_cells(options: argparse.Namespace) -> Iterator[tuple[str, str, Model]]:
    if "mixture" in options.posteriors:
        for size, kind in itertools.product(options.num_components, SEPARATIONS):
            model = NormalMixture((0.0,) * size, SEPARATIONS[kind], PRIOR_COUNT)
            for library in options.libraries:
                yield f"{size} {kind} components", library, model
    if "factor" in options.posteriors and "NumPyro" in options.libraries:
        yield f"{NUM_FACTORS} factors, scores integrated out", "NumPyro", FactorModel(NUM_FACTORS)
        yield f"{NUM_FACTORS} factors", "NumPyro", FactorModel(NUM_FACTORS, has_scores=True)


def _build_target(model: Model, library: str) -> jb.Target:
    if library == "PyMC" and isinstance(model, NormalMixture):
        return jb.from_pymc(model.build_pymc_model())
    return model.build_numpyro_target()


def _estimate_logml(
    model: Model, get_target: Callable[[], jb.Target], seed: int
) -> tuple[float, float]:
    draws = model.sample_posterior(np.random.default_rng(seed), LABELINGS[seed % len(LABELINGS)])
    return estimate_or_nan(get_target(), draws, seed)
