"""Time every estimator through every interface, first call and warm, on two sizes of regression.

By default, "auto" runs through each interface and kind of call, and every other estimator through
NumPyro. Any selection option instead runs all combinations of the values given, and only prints.
"""

import argparse
import itertools
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxbridge as jb
from reference_models import regression
from reference_models.problems import Problem
from reference_models.regression import INTERFACES

from ..accuracy import summarize_errors
from ..draws import NUM_CHAINS
from ..process import run_in_fresh_process
from ..results import Row, Table
from ..timing import time_calls

PACKAGES = ("pymc",)
METHODS = ("auto", "gaussian", "normal", "warp3", "flow", "annealed")
ESTIMATORS = (*METHODS, "importance", "harmonic_mean", "naive", "smc", "sensitivity")
CALLS = ("eager", "vmap", "study")
SIZES = {"small": (200, 4), "large": (5000, 20)}  # Rows and predictors.
BATCH_SIZE = 32
MAX_CALLS, MAX_WARM_SECONDS = 12, 2


class Case(NamedTuple):
    estimator: str
    interface: str
    call: str
    size: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES)
    parser.add_argument("--calls", nargs="+", choices=CALLS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES)


def run_command(options: argparse.Namespace) -> Iterator[Table]:
    is_custom = any((options.estimators, options.interfaces, options.calls, options.sizes))
    if is_custom:
        cases = itertools.product(
            options.estimators or ["auto"],
            options.interfaces or ["NumPyro"],
            options.calls or ["eager"],
            options.sizes or SIZES,
        )
    else:
        batchable = [name for name in INTERFACES if name != "Bambi"]  # JAX cannot map a DataTree.
        cases = itertools.chain(
            itertools.product(["auto"], INTERFACES, ["eager"], SIZES),
            itertools.product(["auto"], batchable, ["vmap", "study"], ["small"]),
            itertools.product(ESTIMATORS[2:], ["NumPyro"], ["eager"], SIZES),
        )
    rows = []
    for case in itertools.starmap(Case, cases):
        precision = "float64" if case.interface in ("PyMC", "Bambi") else "float32"
        rows.append(run_in_fresh_process(_measure_case, case, precision=precision))
    yield "interfaces-cases", rows
    if not is_custom:
        yield from pivot_cases(rows)


def pivot_cases(cases: list[Row]) -> Iterator[Table]:
    """Arrange the cases with a row for each interface, and then for each other estimator."""
    by_interface, by_estimator = {}, {}
    keys = itertools.product([*SIZES, "vmap", "study"], ["first_seconds", "warm_ms"])
    unmeasured = dict.fromkeys(f"{group}_{key}" for group, key in keys)
    for case in cases:
        name, interface = case["estimator"], case["interface"]
        if name == "auto":
            row = by_interface.setdefault(interface, unmeasured | {"interface": interface})
        else:
            row = by_estimator.setdefault(
                name, {"estimator": f'"{name}"' if name in METHODS else name}
            )
        group = case["size"] if case["call"] == "eager" else case["call"]
        row |= {f"{group}_{key}": case[key] for key in ("first_seconds", "warm_ms")}
    yield "interfaces", list(by_interface.values())
    yield "interfaces-estimators", list(by_estimator.values())


def _build_estimator(case: Case, problem: Problem) -> Callable[[Any, Any], Any]:
    """Return a function of draws and a key. It builds the target, so that this is timed too."""
    build_target = regression.make_target_factory(problem, case.interface)
    options = {"chain_axis": 0, "check": False}

    def estimate(draws: Any, key: Any) -> Any:
        match case.estimator:
            case "sensitivity":
                make_target = partial(jb.from_numpyro, regression.numpyro_model, *problem.args)
                values = np.linspace(1, 1.2, 5)
                curve = jb.sensitivity(
                    make_target, draws, key, fitted_at=1.0, values=values, **options
                )
                return jax.tree.map(lambda leaf: leaf[0], curve)
            case "importance":
                return jb.importance(build_target(), draws, key, **options)
            case "harmonic_mean":
                return jb.harmonic_mean(build_target(), draws, **options)
            case "naive" | "smc":
                return getattr(jb, case.estimator)(build_target(), key, check=False)
        return jb.bridge(build_target(), draws, key, method=case.estimator, **options)

    return estimate


def _measure_case(case: Case) -> Row:
    logging.disable(logging.WARNING)
    problem = regression.build_problem(*SIZES[case.size])
    estimate, shape = _build_estimator(case, problem), (NUM_CHAINS, problem.sampler.num_draws)
    rngs = map(np.random.default_rng, range(BATCH_SIZE))
    sets = [
        regression.convert_draws(problem.sampler.sample(rng, shape), case.interface) for rng in rngs
    ]
    stacked = None if case.call == "eager" else jax.tree.map(lambda *x: np.stack(x), *sets)

    def replicate(key: jax.Array) -> Any:
        index = jax.random.randint(key, (), 0, BATCH_SIZE)
        return estimate(jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], stacked), key)

    def summarize(result: Any) -> np.ndarray:
        is_reliable = case.call == "study" or result.reliable  # A study masks failures with NaN.
        return np.reshape([np.where(is_reliable, result.logml, np.nan), result.se], (2, -1))

    estimate_batch = jax.jit(jax.vmap(estimate))
    run = {
        "eager": lambda seed: estimate(sets[seed], seed),
        "vmap": lambda seed: estimate_batch(stacked, np.arange(BATCH_SIZE) + seed * BATCH_SIZE),
        "study": lambda seed: jb.study(replicate, seed, 4 * BATCH_SIZE),
    }[case.call]
    calls = (partial(run, seed) for seed in range(MAX_CALLS))
    timing = time_calls(calls, summarize, MAX_WARM_SECONDS)
    warm_ms = 1000 * timing.warm_seconds / timing.results[0].shape[1]
    return (
        case._asdict()
        | summarize_errors(*np.hstack(timing.results), problem.logml)
        | {"first_seconds": timing.first_seconds, "warm_ms": warm_ms}
    )
