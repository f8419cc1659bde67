"""Measure how often logml ± 1.96 se covers the exact value."""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import numpy as np

from reference_models.cache import load_or_compute
from reference_models.problems import Problem
from reference_models.problems.calibration import CALIBRATION_PROBLEMS

from .. import funnels, rbridge
from ..accuracy import estimate_or_nan, summarize_errors
from ..arguments import add_count, add_precision, add_rscript, add_subset
from ..checkpoints import get_checkpoint_prefix, print_row
from ..draws import NUM_CHAINS
from ..replications import BATCH_SIZE, load_batch
from ..results import Row, Table

# These run under vmap. The others run eagerly, where "auto" has every stage.
GAUSSIAN_METHODS = ("normal", "warp3", "gaussian")
STAGE_METHODS = ("auto", "flow", "annealed")
MAX_R_DIMENSIONS = 20  # With 100, R takes over a second for each replication.


class Case(NamedTuple):
    """One kind of input, on which each method runs."""

    posterior: str
    sampler: str
    precision: str
    num_draws: int = 1000  # In each chain.


CASES = (
    Case("binomial", "independent", "float32"),
    Case("binomial", "Metropolis", "float32"),
    Case("ordered", "independent", "float64"),
    Case("ordered", "Metropolis", "float32"),
    Case("student", "independent", "float32"),
    Case("student", "AR 0.9", "float64"),
    Case("student", "AR 0.99", "float32"),
    Case("bimodal", "AR 0.5", "float64"),
    Case("skewed", "AR 0.8", "float32"),
    Case("skewed", "AR 0.99", "float32"),
    Case("skewed", "Metropolis", "float32"),
    Case("schools", "NUTS", "float32"),
    Case("funnel", "independent", "float64", 500),
    Case("logistic", "independent", "float32"),
    Case("gaussian", "independent", "float64", 100),
)
STAGE_CASES = [case for case in CASES if case.sampler in ("AR 0.5", "AR 0.8", "AR 0.9", "NUTS")]
# The cases of a suite, and its methods.
SUITES = {"gaussian": (CASES, GAUSSIAN_METHODS), "stages": (STAGE_CASES, STAGE_METHODS)}
NUM_REPLICATIONS = {"gaussian": 500, "stages": 200, "fits": 100, "symmetries": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", choices=NUM_REPLICATIONS)
    posteriors = [*CALIBRATION_PROBLEMS, *funnels.PROBLEMS, "mixture", "factor"]
    add_subset(parser, "--posteriors", posteriors)
    add_count(parser, "--num-replications", None, "rounded up to whole batches")
    add_precision(parser, None)

    group = parser.add_argument_group("gaussian and stages")
    methods = GAUSSIAN_METHODS + STAGE_METHODS
    group.add_argument("--methods", nargs="+", choices=methods, help="default: the suite's")
    add_subset(group, "--samplers", sorted({case.sampler for case in CASES}))
    group.add_argument(
        "--eager", action="store_true", help="no vmap, so that cases of one shape compile once"
    )
    add_rscript(group)

    group = parser.add_argument_group("fits")
    add_subset(group, "--containers", funnels.CONTAINERS)
    add_subset(group, "--calls", funnels.CALLS)

    group = parser.add_argument_group("symmetries")
    add_subset(group, "--libraries", ("NumPyro", "PyMC"))
    group.add_argument(
        "--num-components", nargs="+", type=int, default=range(2, 7), help="default: 2 to 6"
    )


def run_command(options: argparse.Namespace) -> Iterator[Table]:
    options.num_replications = options.num_replications or NUM_REPLICATIONS[options.suite]
    if options.suite == "fits":
        yield "calibration-fits", list(funnels.measure_cells(options))
    elif options.suite == "symmetries":
        from .. import symmetries

        yield "calibration-symmetries", list(symmetries.measure_cells(options))
    else:
        yield from _measure_methods(options)


def _measure_methods(options: argparse.Namespace) -> Iterator[Table]:
    cases, methods = SUITES[options.suite]
    num_batches = math.ceil(options.num_replications / BATCH_SIZE)
    rows, coverage_rows = [], []
    for case in cases:
        if case.posterior in options.posteriors and case.sampler in options.samplers:
            case = case._replace(precision=options.precision or case.precision)
            measured = _measure_case(case, options.methods or methods, num_batches, options)
            case_rows = [print_row("calibration-cases", row) for row in measured]
            rows += case_rows
            coverage_rows.append(
                case_rows[0] | {row["method"]: row["coverage"] for row in case_rows}
            )
    if options.suite == "gaussian":
        yield "calibration-gaussian", rows
    else:
        yield "calibration-cases", rows
        yield "calibration-stages", coverage_rows


def _measure_case(
    case: Case, methods: tuple[str, ...], num_batches: int, options: argparse.Namespace
) -> Iterator[Row]:
    jax.config.update("jax_enable_x64", case.precision == "float64")
    problem = CALIBRATION_PROBLEMS[case.posterior]
    estimators = {method: _build_estimator(problem, method, options.eager) for method in methods}
    load = lru_cache(maxsize=1)(partial(load_batch, case.posterior, case.sampler, case.num_draws))

    def estimate_batch(method: str, index: int) -> np.ndarray:
        seeds = index * BATCH_SIZE + np.arange(BATCH_SIZE)
        return estimators[method](load(index).astype(case.precision), seeds)

    def estimate_in_r() -> np.ndarray:
        sets = (draws for index in range(num_batches) for draws in load(index))
        runs = rbridge.run_problem(problem, sets, ["normal"], options.rscript)["normal"]
        return np.array([runs.logml, runs.se])

    prefix = f"{get_checkpoint_prefix()}/{'-'.join(map(str, (*case, options.eager)))}"
    estimates, means, variances = {method: [] for method in estimators}, [], []
    for index in range(num_batches):
        means.append(load(index).mean((1, 2)))
        variances.append(load(index).var((0, 1, 2)))
        for method, batches in estimates.items():
            compute = partial(estimate_batch, method, index)
            batches.append(load_or_compute(f"{prefix}/{method}-{index}", compute))
    # From the variance of the replications' means, so that it is independent of jaxbridge.
    ess = np.median(np.mean(variances, 0) / np.concatenate(means).var(0, ddof=1))

    for method, batches in estimates.items():
        r_coverage = None
        # R has no standard error for "warp3".
        if method == "normal" and options.rscript and problem.num_dimensions <= MAX_R_DIMENSIONS:
            key = f"calibration/R/{case.posterior}-{case.sampler}-{case.num_draws}-{num_batches}"
            r_logml, r_se = load_or_compute(key, estimate_in_r)
            r_coverage = summarize_errors(r_logml, r_se, problem.logml)["coverage"]
        yield summarize_errors(*np.concatenate(batches, axis=1), problem.logml) | {
            "posterior": case.posterior,
            "num_dimensions": problem.num_dimensions,
            "draws": f"{NUM_CHAINS * case.num_draws:,} {case.sampler}",
            "ess": float(ess),
            "precision": case.precision,
            "method": method,
            "r_coverage": r_coverage,
        }


def _build_estimator(problem: Problem, method: str, eager: bool) -> Callable[..., np.ndarray]:
    """Return a function from a batch of draws and seeds to logml and se, NaN on failure."""
    estimate_logml = partial(estimate_or_nan, problem.log_density, args=problem.args, method=method)
    if eager or method not in GAUSSIAN_METHODS:
        return lambda *batch: np.array(list(map(estimate_logml, *batch, strict=True)), float).T
    estimate_batch = jax.jit(jax.vmap(estimate_logml))
    return lambda *batch: np.array(estimate_batch(*batch), float)
