"""Measure the error and time of `bridge` beside R's bridgesampling, on the same draws."""

import argparse
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median_low
from typing import NamedTuple

import numpy as np

import jaxbridge as jb
from reference_models.cache import CACHE_DIRECTORY, write_atomically
from reference_models.problems import PROBLEMS, Problem

from .. import rbridge
from ..accuracy import summarize_errors
from ..arguments import add_count, add_precision, add_resume, add_rscript
from ..checkpoints import load_or_measure, print_row
from ..density import time_density
from ..draws import load_draws
from ..process import run_in_fresh_process
from ..results import Row, Table
from ..timing import count_warm_compilations, time_calls

METHODS = ("auto", "normal", "warp3", "gaussian", "flow", "annealed")
# Above this, R is slow and returns no estimate.
MAX_R_DIMENSIONS = 1000

# RMSE of bayesfast 0.1.0.dev2, the Gaussianized bridge sampler of Jia and Seljak 2019, with as many
# proposals as draws. Measured once, on 11 to 40 other sets of draws.
BAYESFAST_RMSE = {
    "hier": 0.0172,
    "schools": 0.00891,
    "wells": 0.00497,
    "radon": 1.43,
    "funnel": 0.015,
    "banana": 0.102,
    "cauchy": 0.0495,
    "ring": 0.0872,
}
DESCRIPTIONS = {
    "mtcars": "a regression on raw scales",
    "mroz": "a binary regression on raw scales",
    "oxboys": "correlated effects, centred",
    "funnel": "Neal's funnel",
    "banana": "16 thin rotated bananas",
    "cauchy": "two Cauchy modes in each coordinate",
    "ring": "a cycle of rings",
    "tails": "t with 2 degrees of freedom",
    "skew": "logs of Gamma(½)",
    "modes": "three unequal Gaussians",
    "ridge": "six thin parabolas",
    "elliptic": "a multivariate t",
    "lopsided": "two unequal skewed modes",
    "waves": "three thin sine ridges",
    "lsat": "a Rasch model",
    "groups": "a centred hierarchical model",
}


class Suite(NamedTuple):
    """The settings of the table of the same name, which describes the first of `methods`."""

    num_sets: dict[str, int]  # For each problem.
    methods: tuple[str, ...] = ("auto",)
    r_methods: tuple[str, ...] = ()
    num_r_sets: int = 12
    num_timed_r_sets: int = 2
    target_se: float | None = None


_STANDARD = ("hier", "schools", "wells", "radon", "quine", "lung", "cbpp", "wages", "sleepstudy")
_JIA_SELJAK = ("funnel", "banana", "cauchy", "ring")
_ROTATED = ("tails", "skew", "modes", "ridge", "elliptic", "lopsided", "waves")
SUITES = {
    "standard": Suite(dict.fromkeys(_STANDARD, 12), ("auto", "normal"), rbridge.METHODS),
    "scales": Suite(dict.fromkeys(("mtcars", "mroz", "oxboys"), 12), r_methods=("warp3",)),
    "hard": Suite(
        dict.fromkeys(_JIA_SELJAK + _ROTATED, 8),
        r_methods=("warp3",),
        num_r_sets=1,
        num_timed_r_sets=1,
    ),
    "flow": Suite(dict.fromkeys(_JIA_SELJAK, 16), ("flow",)),
    "target-se": Suite(dict.fromkeys(("hier", "schools", "radon", "cbpp"), 12), target_se=0.002),
    "large": Suite({"lsat": 5, "groups": 16}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, "default: the suite's"
    add("suite", choices=SUITES)
    add("--problems", nargs="+", choices=PROBLEMS, help=default)
    add("--methods", nargs="+", choices=METHODS, default=[], help="to run after the suite's")
    add("--r-methods", nargs="+", choices=rbridge.METHODS, help=default)
    add("--target-se", type=float, help=default)
    add_precision(parser, "float32")
    add_count(parser, "--num-sets", None, "sets of draws for each problem", minimum=2)
    add_count(parser, "--num-r-sets", None, "sets for R's error, whose estimates are cached")
    add_count(parser, "--num-timed-r-sets", None, "of those, the sets that R runs on every time")
    add_rscript(parser, default="Rscript")
    add_resume(parser)


def get_records_path(suite_name: str) -> Path:
    return CACHE_DIRECTORY / f"peers-{suite_name}.json"


def run_command(options: argparse.Namespace) -> Iterator[Table]:
    suite, path = _override_suite(SUITES[options.suite], options), get_records_path(options.suite)
    all_cases, rows = [], []
    for name, num_sets in suite.num_sets.items():
        key = "peers", name, num_sets, options.precision, *suite[1:]
        measure = partial(_measure_problem, PROBLEMS[name], suite, options)
        cases = load_or_measure(key, measure, options.resume)
        all_cases += cases
        rows.append(print_row(options.suite, _merge_cases(PROBLEMS[name], cases, suite.methods[0])))
    path.write_text(json.dumps(all_cases))
    print(f"Every estimate and time is in {path}", file=sys.stderr)
    yield "peers-cases", all_cases
    yield options.suite, [*rows, _average_ratios(rows)] if options.suite == "standard" else rows


def _override_suite(suite: Suite, options: argparse.Namespace) -> Suite:
    return Suite(
        {
            name: options.num_sets or suite.num_sets.get(name, max(suite.num_sets.values()))
            for name in options.problems or suite.num_sets
        },
        tuple(dict.fromkeys([*suite.methods, *options.methods])),
        tuple(options.r_methods or suite.r_methods) if options.rscript else (),
        options.num_r_sets or suite.num_r_sets,
        options.num_timed_r_sets or suite.num_timed_r_sets,
        options.target_se or suite.target_se,
    )


def _measure_problem(problem: Problem, suite: Suite, options: argparse.Namespace) -> list[dict]:
    """Return one case for each library and method, with its summary and its raw values."""
    name, num_sets = problem.name, suite.num_sets[problem.name]
    for index in range(num_sets):  # Sampling in the measured process would warm it up.
        load_draws(name, index)
    has_r = suite.r_methods and problem.num_dimensions <= MAX_R_DIMENSIONS
    r_cases = list(_measure_r(problem, suite, options.rscript)) if has_r else []
    cases = [
        run_in_fresh_process(
            _time_bridge, name, method, num_sets, suite.target_se, precision=options.precision
        )
        for method in suite.methods
    ]
    # A set that fails the first method's diagnostics is excluded from every library's error.
    is_included = np.array(cases[0]["reliable"])
    return [_summarize_case(problem, case, is_included) for case in r_cases + cases]


def _measure_r(problem: Problem, suite: Suite, rscript: str) -> Iterator[dict]:
    """Yield a case for each method. R runs on the timed sets, and on those not yet cached."""
    version = rbridge.get_versions(rscript)["bridgesampling"]
    indices = range(min(suite.num_r_sets, suite.num_sets[problem.name]))
    path = CACHE_DIRECTORY / f"R/{version}/{problem.name}.json"
    estimates = json.loads(path.read_text()) if path.exists() else {}
    seeds = [
        index
        for index in indices
        if index < suite.num_timed_r_sets
        or any(f"{method} {index}" not in estimates for method in suite.r_methods)
    ]
    sets = (load_draws(problem.name, index) for index in seeds)
    for method, runs in rbridge.run_problem(problem, sets, suite.r_methods, rscript, seeds).items():
        for index, *estimate in zip(seeds, runs.logml, runs.se, strict=True):
            estimates[f"{method} {index}"] = estimate
        write_atomically(path, lambda temporary: temporary.write_text(json.dumps(estimates)))
        logml, se = zip(*(estimates[f"{method} {index}"] for index in indices), strict=True)
        # R iterates for long on a set that has not mixed, and the lower median ignores one of two.
        warm_ms = 1000 * median_low(runs.seconds)
        yield {"library": "R", "method": method, "logml": logml, "se": se, "warm_ms": warm_ms}


def _time_bridge(name: str, method: str, num_sets: int, target_se: float | None) -> dict:
    problem = PROBLEMS[name]
    bridge = partial(jb.bridge, problem.log_density, args=problem.args, chain_axis=0, check=False)
    calls = (
        partial(bridge, load_draws(name, index), index, method=method, target_se=target_se)
        for index in range(num_sets)
    )

    def summarize(one: jb.Estimate) -> tuple:
        stage = one.stages[-1].proposal
        return float(one.logml), float(one.se), bool(one.reliable), int(one.num_evals), stage

    timing = time_calls(calls, summarize)
    logml, se, reliable, num_evals, stages = zip(*timing.results, strict=True)
    draws = load_draws(name, 0)
    evals_per_draw = float(np.median(num_evals)) / draws[..., 0].size
    density_seconds = time_density(problem.log_density, draws, problem.args).warm_seconds
    return {
        "library": "jaxbridge",
        "method": method,
        "logml": logml,
        "se": se,
        "reliable": reliable,
        "seconds": timing.seconds,
        "evals_per_draw": evals_per_draw,
        "density_ratio": timing.warm_seconds / (evals_per_draw * density_seconds),
        "final_stage": " or ".join(sorted(set(map(str, stages)))),
        "first_seconds": timing.first_seconds,
        "warm_seconds": timing.warm_seconds,
        "warm_ms": 1000 * timing.warm_seconds,
        "num_compilations": count_warm_compilations(timing),
        "peak_gb": timing.peak_bytes[-1] / 1e9,
    }


def _summarize_case(problem: Problem, case: dict, is_included: np.ndarray) -> dict:
    logml = np.array(case["logml"])
    included = np.where(is_included[: len(logml)], logml, np.nan)
    has_failed = ~np.isfinite(logml) | ~np.asarray(case.get("reliable", True))
    return (
        case
        | summarize_errors(included, case["se"], problem.logml)
        | {
            "problem": problem.name,
            "num_failed": int(has_failed.sum()),
            "max_error": float(np.fmax.reduce(np.abs(logml - problem.logml))),
        }
    )


def _merge_cases(problem: Problem, cases: list[dict], method: str) -> Row:
    """Return the case of `method`, with the figures of its peers as further columns."""
    by_method = {(case["library"], case["method"]): case for case in cases}
    row = by_method["jaxbridge", method] | {
        "description": DESCRIPTIONS.get(problem.name),
        "num_dimensions": problem.num_dimensions,
        "bayesfast_rmse": BAYESFAST_RMSE.get(problem.name),
        "normal_ms": by_method.get(("jaxbridge", "normal"), {}).get("warm_ms"),
    }
    for r_method in rbridge.METHODS:
        r_case = by_method.get(("R", r_method), {})
        row[f"r_{r_method}_rmse"] = r_case.get("rmse")
        row[f"r_{r_method}_ms"] = r_case.get("warm_ms")
    peer_errors = [row[f"{peer}_rmse"] for peer in ("r_normal", "r_warp3", "bayesfast")]
    return row | {
        "rmse_ratio": _divide(row["rmse"], min(filter(None, peer_errors), default=None)),
        "warp3_rmse_ratio": _divide(row["rmse"], row["r_warp3_rmse"]),
        "speedup": _divide(row["r_warp3_ms"], row["warm_ms"]),
        "normal_speedup": _divide(row["r_normal_ms"], row["normal_ms"]),
    }


def _average_ratios(rows: list[Row]) -> Row:
    mean_row: Row = {"problem": "geometric mean"}
    for key in ("warp3_rmse_ratio", "speedup", "normal_speedup"):
        ratios = [row[key] for row in rows if row[key]]
        mean_row[key] = geometric_mean(ratios) if ratios else None
    return mean_row


def _divide(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None
