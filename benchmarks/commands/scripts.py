"""Measure import time, first-call time, NumPyro's overhead, and scaling with the input size."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import jax
import numpy as np

import jaxbridge as jb
from reference_models import numpyro_models, regression
from reference_models.problems import PROBLEMS

from ..arguments import add_count, add_subset
from ..draws import NUM_CHAINS, load_draws
from ..process import run_in_fresh_process
from ..results import Table
from ..timing import time_calls, time_interleaved

type Measurements = list[tuple[str, float, str]]  # Quantity, value and unit.


def measure_import(num_warm_calls: int, _: int) -> Measurements:
    # `time_calls` imports JAX, so it cannot time that import.
    code = (
        "from time import perf_counter as now\n"
        "start = now(); import jax; middle = now(); import jaxbridge\n"
        "print((now() - start) / (middle - start))"
    )
    with tempfile.TemporaryDirectory() as directory:  # The first run writes bytecode, as pip does.
        variables = os.environ | {"PYTHONPYCACHEPREFIX": directory, "PYTHONDONTWRITEBYTECODE": ""}
        run = partial(subprocess.check_output, [sys.executable, "-c", code], env=variables)
        ratios = [float(run()) for _ in range(num_warm_calls + 1)]
    return [("`import jaxbridge` over `import jax`", median(ratios[1:]), "ratio")]


def measure_first_call(*_: int) -> Measurements:
    from numpyro.infer import MCMC, NUTS

    model, (y,) = partial(numpyro_models.hier, has_mean=True), PROBLEMS["hier"].args
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=4000, progress_bar=False)
    calls = [
        lambda: (mcmc.run(jax.random.key(0), y), mcmc.get_samples()),
        lambda: jb.bridge(jb.from_numpyro(model, y), mcmc, 1),
    ]
    nuts_seconds, bridge_seconds = time_calls(calls).seconds
    return [
        ("NUTS on H1: one chain, 1,000 of warm-up and 4,000 draws", nuts_seconds, "s"),
        ("the first default call after it", bridge_seconds, "s"),
    ]


def measure_overhead(num_warm_calls: int, _: int) -> Measurements:
    def measure_model(name: str) -> tuple[str, float, str]:
        problem, draws = PROBLEMS[name], load_draws(name, 0)
        named_draws = numpyro_models.constrain_draws(name, draws)
        bridge = partial(jb.bridge, chain_axis=0)
        functions = [
            lambda key: bridge(numpyro_models.build_target(name), named_draws, key),
            partial(bridge, problem.log_density, draws, args=problem.args),
        ]
        numpyro_seconds, jax_seconds = time_interleaved(functions, num_warm_calls)
        quantity = f"`{name}` through NumPyro over the same density in JAX, warm"
        return quantity, numpyro_seconds / jax_seconds, "ratio"

    return [measure_model(name) for name in numpyro_models.MODELS]


def measure_scaling(num_warm_calls: int, _: int) -> Measurements:
    reference, more_draws, more_rows = (
        time_calls([_build_regression_call(*size)] * (num_warm_calls + 1)).warm_seconds
        for size in ((2000, 4000), (2000, 40_000), (20_000, 4000))
    )
    return [
        ("ten times the 4,000 draws of a regression, warm", more_draws / reference, "ratio"),
        ("ten times its 2,000 rows, warm", more_rows / reference, "ratio"),
    ]


def measure_large_data(_: int, num_rows: int) -> Measurements:
    timing = time_calls([_build_regression_call(num_rows, 4000)])
    return [
        (f"{num_rows:,} rows and 4,000 draws, first call", timing.first_seconds, "s"),
        ("peak memory of that process", timing.peak_bytes[0] / 1e9, "GB"),
    ]


def _build_regression_call(num_rows: int, num_draws: int) -> Callable[[], jb.Estimate]:
    problem = regression.build_problem(num_rows, 8)
    draws = problem.sampler.sample(np.random.default_rng(0), (NUM_CHAINS, num_draws // NUM_CHAINS))
    options = {"args": problem.args, "chain_axis": 0, "constraints": regression.CONSTRAINTS}
    return partial(jb.bridge, problem.log_density, draws, 0, **options)


# Each takes `num_warm_calls` and `num_rows`.
PARTS = {
    "import": measure_import,
    "first-call": measure_first_call,
    "overhead": measure_overhead,
    "scaling": measure_scaling,
    "large-data": measure_large_data,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subset(parser, "--parts", PARTS)
    add_count(parser, "--num-warm-calls", 20, "for each median")
    add_count(parser, "--num-rows", 1_000_000, "of the large regression", minimum=100)


def run_command(options: argparse.Namespace) -> Iterator[Table]:
    args = options.num_warm_calls, options.num_rows
    rows = [
        {"quantity": quantity, "value": value, "unit": unit}
        for part in options.parts
        for quantity, value, unit in run_in_fresh_process(PARTS[part], *args)
    ]
    yield "scripts", rows
