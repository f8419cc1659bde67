"""Compare the default `bridge` call of this checkout with that of another checkout.

Only the `jaxbridge` package comes from the other checkout. The two alternate, in fresh processes.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import jaxbridge as jb
from reference_models.problems import PROBLEMS

from ..arguments import add_count, add_subset
from ..draws import NUM_CHAINS, load_draws
from ..environment import read_version
from ..process import ROOT, run_in_fresh_process
from ..results import Row, Table
from ..timing import Timing, count_warm_compilations, time_calls

NUM_SETS = 4  # The calls cycle through this many sets of draws.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkout", type=Path, required=True, metavar="PATH")
    add_subset(parser, "--problems", ("hier", "schools", "wells", "radon"))
    add_count(parser, "--num-repetitions", 5, "processes for each problem and checkout")
    add_count(parser, "--num-warm-calls", 24, "warm calls in each process")
    add_count(parser, "--num-closures", 200, "calls that each have a new closure", minimum=2)
    add_count(parser, "--closure-timeout", 30, "seconds after which those calls stop early")


def run_command(options: argparse.Namespace) -> Iterator[Table]:
    if not (options.checkout / "jaxbridge").is_dir():
        sys.exit(f"--checkout={options.checkout} has no jaxbridge directory. Pass a clone's root.")
    checkouts = {"baseline": options.checkout, "current": ROOT}
    versions = {label: read_version(checkout) for label, checkout in checkouts.items()}
    with tempfile.TemporaryDirectory() as temporary:
        # Both packages are copied, so that neither starts with cached bytecode.
        ignore = shutil.ignore_patterns("__pycache__")
        for label, checkout in checkouts.items():
            package = Path(temporary, label, "jaxbridge")
            shutil.copytree(checkout / "jaxbridge", package, ignore=ignore)

        def run_in_checkout(label: str, function: Callable[..., Timing], *args: object) -> Timing:
            directory = Path(temporary, label)
            return run_in_fresh_process(
                _call_with_package, directory, function, *args, import_directory=directory
            )

        rows = [_compare_speed(name, run_in_checkout, options) for name in options.problems]
        yield "baseline-speed", [row | {"baseline_version": versions["baseline"]} for row in rows]

        rows = []
        for label, version in versions.items():
            args = options.num_closures, options.closure_timeout
            timing = run_in_checkout(label, _time_closures, *args)
            rows.append({"checkout": label, "version": version} | _summarize_closures(timing))
        yield "baseline-closures", rows


def _call_with_package(directory: Path, function: Callable[..., Timing], *args: object) -> Timing:
    if not Path(jb.__file__).is_relative_to(directory):
        raise RuntimeError(f"jaxbridge was imported from {jb.__file__}, expected {directory}.")
    return function(*args)


def _compare_speed(
    name: str, run_in_checkout: Callable[..., Timing], options: argparse.Namespace
) -> Row:
    sets = [load_draws(name, index) for index in range(NUM_SETS)]
    args = name, PROBLEMS[name].args, sets, options.num_warm_calls
    timings: dict[str, list[Timing]] = {"baseline": [], "current": []}
    for repetition in range(options.num_repetitions):
        for label in sorted(timings, reverse=repetition % 2 == 1):
            timings[label].append(run_in_checkout(label, _time_default_call, *args))
    (baseline_first, baseline_warm), (first, warm) = (
        (median(one.first_seconds for one in runs), median(one.warm_seconds for one in runs))
        for runs in timings.values()
    )
    return {
        "problem": name,
        "baseline_first_seconds": baseline_first,
        "first_seconds": first,
        "first_ratio": first / baseline_first,
        "baseline_warm_ms": 1000 * baseline_warm,
        "warm_ms": 1000 * warm,
        "warm_ratio": warm / baseline_warm,
    }


def _time_default_call(
    name: str, args: tuple, sets: list[np.ndarray], num_warm_calls: int
) -> Timing:
    bridge = partial(jb.bridge, PROBLEMS[name].log_density, args=args, chain_axis=0)
    keys = range(num_warm_calls + 1)
    return time_calls(partial(bridge, sets[key % len(sets)], key) for key in keys)


def _time_closures(num_calls: int, timeout_seconds: float) -> Timing:
    from reference_models import regression

    def build_call(seed: int) -> Callable[[], jb.Estimate]:
        problem = regression.build_problem(200, 4, seed)
        design, y = problem.args
        draws = problem.sampler.sample(np.random.default_rng(seed), (NUM_CHAINS, 1000))
        return partial(
            jb.bridge,
            lambda position: regression.log_density(position, design, y),
            draws,
            seed,
            constraints=regression.CONSTRAINTS,
            chain_axis=0,
            check=False,
        )

    return time_calls(map(build_call, range(num_calls)), max_warm_seconds=timeout_seconds)


def _summarize_closures(timing: Timing) -> Row:
    return {
        "num_calls": len(timing.seconds),
        "num_compilations": count_warm_compilations(timing),
        "warm_ms": 1000 * timing.warm_seconds,
        "memory_growth_mb": (timing.resident_bytes[-1] - timing.resident_bytes[0]) / 1e6,
    }
