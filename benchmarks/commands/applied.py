"""Measure the default `bridge` call on latent-variable models in NumPyro, beside their sampler.

`cost` gives its CPU time as a fraction of the sampler's. `coverage` samples again for each call.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import jaxbridge as jb
from reference_models.applied import APPLIED_MODELS
from reference_models.applied_held_out import HELD_OUT_MODELS
from reference_models.cache import load_or_compute

from ..accuracy import format_stages, summarize_errors
from ..applied_fits import MODELS, NUM_DRAWS, load_fit, load_timed_fit, to_datatree
from ..arguments import add_count, add_precision, add_resume
from ..checkpoints import get_checkpoint_prefix, load_or_measure, print_row
from ..density import time_density
from ..draws import NUM_CHAINS
from ..process import run_in_fresh_process
from ..results import Row, Table
from ..timing import time_calls

PACKAGES = ("numpyro",)
# 200 in all, and more of a model whose fit is cheap.
NUM_FITS = {"exam": 4, "nile": 95, "crime": 85, "volatility": 13, "verbagg": 3}
NUM_HELD_OUT_FITS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", choices=("cost", "coverage"))
    add("--models", nargs="+", choices=MODELS, help="default: the suite's, without insteval")
    add("--reuse-fits", action="store_true", help="use cached sampler times, as insteval does")
    add_precision(parser, "float64")
    add_count(parser, "--num-warm-calls", 3, "for each median")
    add_count(parser, "--num-fits", None, "for the coverage of each model")
    add_resume(parser)


def run_command(options: argparse.Namespace) -> Iterator[Table]:
    if options.suite == "coverage":
        yield "applied-coverage", list(_measure_coverage(options))
        return
    rows = []
    for name in options.models or APPLIED_MODELS | HELD_OUT_MODELS:
        key = "applied", name, options.precision, options.num_warm_calls
        row = load_or_measure(key, partial(_measure_cost, name, options), options.resume)
        rows.append(print_row("applied-cost", row))
    yield "applied-cost", rows


def _measure_cost(name: str, options: argparse.Namespace) -> Row:
    MODELS[name].load_reference()  # Computing it in the measured process would raise its peak.
    load_timed_fit(name, overwrite=not options.reuse_fits and name != "insteval")
    args = name, options.num_warm_calls
    return run_in_fresh_process(_time_bridge, *args, precision=options.precision)


def _time_bridge(name: str, num_warm_calls: int) -> Row:
    applied, fit = MODELS[name], load_timed_fit(name)
    build_target = partial(jb.from_numpyro, applied.model, *applied.load_args())
    draws, sampler_seconds = to_datatree(fit), float(fit["cpu_seconds"])

    def estimate_logml(key: int) -> jb.Estimate:
        return jb.bridge(build_target(), draws, key, check=False)

    timing = time_calls(
        (partial(estimate_logml, key) for key in range(1 + num_warm_calls)), lambda one: one
    )
    first, *warm = timing.results
    evals_per_draw = np.median([one.num_evals for one in warm]) / (NUM_CHAINS * NUM_DRAWS)
    density_seconds = evals_per_draw * time_density(build_target(), draws).warm_cpu_seconds
    return {
        "problem": name,
        "num_dimensions": _count_dimensions(build_target(), draws),
        "sampler_seconds": sampler_seconds,
        "first_fraction": timing.cpu_seconds[0] / sampler_seconds,
        "warm_fraction": timing.warm_cpu_seconds / sampler_seconds,
        "density_ratio": timing.warm_cpu_seconds / density_seconds,
        "se": float(first.se),
        "error": float(first.logml) - applied.logml,
        "stages": "; ".join(dict.fromkeys(map(format_stages, timing.results))),
        "peak_gb": timing.peak_bytes[-1] / 1e9,
    }


def _count_dimensions(target: jb.Target, draws: object) -> int:
    position = jax.tree.map(lambda leaf: leaf[0, 0], target.read(draws, None).values)
    return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(target.unconstrain, position)))


def _measure_coverage(options: argparse.Namespace) -> Iterator[Row]:
    jax.config.update("jax_enable_x64", options.precision == "float64")
    pooled = []
    for name in options.models or NUM_FITS:
        num_fits = options.num_fits or NUM_FITS.get(name, NUM_HELD_OUT_FITS)
        prefix = f"{get_checkpoint_prefix()}/applied-{name}-{options.precision}"
        estimates = [
            load_or_compute(f"{prefix}/{index}", partial(_estimate_replication, name, index))
            for index in range(num_fits)
        ]
        (logml, se), (exact, exact_se) = np.transpose(estimates), MODELS[name].load_reference()
        pooled.append([logml - exact, np.hypot(se, exact_se)])
        yield print_row("applied-coverage", {"problem": name} | summarize_errors(*pooled[-1], 0))
    summary = summarize_errors(*np.concatenate(pooled, axis=1), 0)
    yield {"problem": "all models"} | {
        key: value for key, value in summary.items() if key not in ("rmse", "median_se")
    }


def _estimate_replication(name: str, index: int) -> tuple[float, float]:
    """Return logml, or NaN if it is unreliable, and se."""
    target = jb.from_numpyro(MODELS[name].model, *MODELS[name].load_args())
    estimate = jb.bridge(target, to_datatree(load_fit(name, index)), index, check=False)
    if not estimate.reliable:
        print(f"{name} {index}: {format_stages(estimate)}", file=sys.stderr)
    return float(estimate.logml) if estimate.reliable else math.nan, float(estimate.se)
