"""Measure the error and coverage of each estimator other than `bridge`.

Each replication has a new key and new exact posterior draws.
"""

import argparse
import itertools
from collections.abc import Iterator

import numpy as np

import jaxbridge as jb
from reference_models import numpyro_models
from reference_models.conjugate import CONJUGATE_PROBLEMS
from reference_models.problems import PROBLEMS

from ..accuracy import summarize_estimates
from ..arguments import add_count, add_subset
from ..results import Row, Table

NUM_POSTERIOR_DRAWS = 4000
ESTIMATORS = {
    "naive": lambda target, _, key, size: jb.naive(target, key, num_draws=size, check=False),
    "importance": lambda target, draws, key, size: jb.importance(
        target, draws, key, num_draws=size, check=False
    ),
    "harmonic_mean": lambda target, draws, *_: jb.harmonic_mean(target, draws, check=False),
    "smc": lambda target, _, key, __: jb.smc(target, key, check=False),
}
# The models of each suite, and its number of replications.
SUITES = {
    "conjugate": (("beta-binomial", "gamma-Poisson", "normal-inverse-gamma"), 200),
    "hier": (("hier",), 300),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument(
        "--models", nargs="+", choices=CONJUGATE_PROBLEMS, help="default: the suite's"
    )
    add_subset(parser, "--estimators", ESTIMATORS)
    add_count(parser, "--num-replications", None, "for each model and estimator")
    add_count(parser, "--num-draws", 10_000, "of naive and importance")
    add_count(parser, "--num-radon-runs", 3, "of naive on radon, in the hier suite", minimum=0)


def run_command(options: argparse.Namespace) -> Iterator[Table]:
    models, num_replications = SUITES[options.suite]
    rows = [
        _measure_estimator(*case, options.num_replications or num_replications, options.num_draws)
        for case in itertools.product(options.models or models, options.estimators)
    ]
    yield f"estimators-{options.suite}", rows
    if options.suite == "hier" and options.num_radon_runs:
        target, exact = numpyro_models.build_target("radon"), PROBLEMS["radon"].logml
        estimates = [jb.naive(target, key, check=False) for key in range(options.num_radon_runs)]
        mean_error = float(np.mean([estimate.logml for estimate in estimates])) - exact
        yield "naive-radon", [summarize_estimates(estimates, exact) | {"mean_error": mean_error}]


def _measure_estimator(model: str, estimator: str, num_replications: int, num_draws: int) -> Row:
    problem = CONJUGATE_PROBLEMS[model]
    target, estimates = problem.build_target(), []
    for seed in range(num_replications):
        draws = problem.sampler.sample(np.random.default_rng(seed), NUM_POSTERIOR_DRAWS)
        estimates.append(ESTIMATORS[estimator](target, draws, seed, num_draws))
    return {"model": model, "estimator": estimator} | summarize_estimates(estimates, problem.logml)
