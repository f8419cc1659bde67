"""Measure the error and time of `smc` beside PyMC's `sample_smc`, each with its defaults.

Imports and building the model are not timed. PyMC's estimate is the log of the mean over its
chains. This needs the extra `pymc`.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import jaxbridge as jb
from reference_models import numpyro_models
from reference_models.problems import PROBLEMS

from ..accuracy import summarize_errors
from ..arguments import add_count, add_subset
from ..process import run_in_fresh_process
from ..results import Row, Table
from ..timing import time_calls

PACKAGES = ("pymc",)


def _build_jaxbridge_estimator(name: str) -> Callable[[int], float]:
    target = numpyro_models.build_target(name)
    return lambda seed: float(jb.smc(target, seed).logml)


def _build_pymc_estimator(name: str) -> Callable[[int], float]:
    import pymc as pm

    from reference_models import pymc_models

    model = pymc_models.build(name)

    def estimate_logml(seed: int) -> float:
        options = {"progressbar": False, "compute_convergence_checks": False}
        stats = pm.sample_smc(model=model, random_seed=seed, **options).sample_stats
        # Each chain has NaN at every stage but its last.
        stages = np.hstack(list(stats["log_marginal_likelihood"].values.ravel())).astype(float)
        chain_logml = stages[~np.isnan(stages)]
        return float(np.logaddexp.reduce(chain_logml) - np.log(len(chain_logml)))

    return estimate_logml


LIBRARIES = {"jaxbridge": _build_jaxbridge_estimator, "PyMC": _build_pymc_estimator}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subset(parser, "--problems", numpyro_models.MODELS)
    add_count(parser, "--num-runs", 10, "for each problem and library", minimum=2)


def run_command(options: argparse.Namespace) -> Iterator[Table]:
    cases = itertools.product(options.problems, LIBRARIES)
    yield "smc", [run_in_fresh_process(_measure_case, *case, options.num_runs) for case in cases]


def _measure_case(name: str, library: str, num_runs: int) -> Row:
    estimate_logml = LIBRARIES[library](name)
    timing = time_calls((partial(estimate_logml, seed) for seed in range(num_runs)), float)
    return summarize_errors(timing.results, np.full(num_runs, np.nan), PROBLEMS[name].logml) | {
        "problem": name,
        "library": library,
        "first_seconds": timing.first_seconds,
        "warm_seconds": timing.warm_seconds,
    }
