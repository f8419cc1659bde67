"""Measure jaxbridge in float64 on fits from other libraries. It needs the extras bambi and test."""

import argparse
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pymc as pm
from arviz_base import from_dict
from numpy.typing import ArrayLike
from scipy import stats

import jaxbridge as jb
from reference_models import functions, numpyro_models, priors, pymc_models, radial_velocity
from reference_models.data import EXACT, SMALL_PROBLEMS
from reference_models.problems import PROBLEMS

from ..accuracy import format_stages, summarize_errors, summarize_estimates
from ..arguments import add_count, add_subset
from ..checkpoints import print_row
from ..draws import load_draws
from ..process import run_in_fresh_process
from ..results import Row, Table
from ..timing import time_interleaved

PACKAGES = ("pymc",)
NUTS_OPTIONS = {
    "chains": 4,
    "cores": 1,
    "random_seed": 0,
    "progressbar": False,
    "compute_convergence_checks": False,
}
BAMBI_MODELS = ("plain", "mixed", "logistic")
TIMED_MODELS = ("hier", "schools", "wells", "radon")
TRUNCATED_NORMAL, RADIAL_VELOCITY = "normal in a box", "radial velocity"


class EmceeOptions(NamedTuple):
    num_dimensions: int
    walkers: int
    steps: int
    center: ArrayLike = 0.0
    radius: float = 0.1


EMCEE_OPTIONS = {
    "beta-binomial": EmceeOptions(1, 16, 750),
    TRUNCATED_NORMAL: EmceeOptions(3, 32, 1000),
    RADIAL_VELOCITY: EmceeOptions(7, 32, 5000, radial_velocity.TRUE_POSITION, 0.001),
    "schools": EmceeOptions(10, 40, 3000),
    "H1": EmceeOptions(22, 64, 6000),
}


def _select_models(names: Iterable[str], options: argparse.Namespace) -> list[str]:
    return [name for name in names if name in options.models]


def _fit_models(options: argparse.Namespace) -> Iterator[tuple[str, str, jb.Estimate, float]]:
    """Yield the library, model, estimate and exact value, with each library's own sampler."""
    from reference_models import bambi_models

    bridge = partial(jb.bridge, key=0, check=False)
    for name in _select_models(EXACT, options):
        model = pymc_models.build(name)
        idata = pm.sample(model=model, nuts={"target_accept": 0.9}, **NUTS_OPTIONS)
        yield "PyMC", name, bridge(jb.from_pymc(model), idata), EXACT[name]

        states = functions.fit_blackjax(name, 0)
        yield "BlackJAX", name, bridge(functions.in_jax(name), states, chain_axis=0), EXACT[name]

        size, function = (
            SMALL_PROBLEMS[name].num_dimensions,
            partial(functions.log_density, name=name),
        )
        sampler = functions.fit_emcee(function, size, 0, max(4 * size, 16), 1000 * size)
        target = jb.from_numpy(function, vectorized=True)
        yield "NumPy, with emcee", name, bridge(target, sampler), EXACT[name]
    for name in _select_models(BAMBI_MODELS, options):
        model, exact = bambi_models.build(name)
        idata = model.fit(nuts={"target_accept": 0.95}, **NUTS_OPTIONS)
        yield "Bambi", name, bridge(jb.from_bambi(model), idata), exact


def measure_accuracy(options: argparse.Namespace) -> Iterator[Table]:
    cases = [
        {"library": library, "model": name, "status": str(estimate.status)}
        | summarize_estimates([estimate], exact)
        for library, name, estimate, exact in _fit_models(options)
    ]
    yield "accuracy-cases", cases
    rows = []
    for library in dict.fromkeys(case["library"] for case in cases):
        group = [case for case in cases if case["library"] == library]
        models = ", ".join(case["model"] for case in group)
        # A failed estimate has no error, which makes the maximum NaN.
        max_z = float(np.array([case["max_z"] for case in group], float).max())
        rows.append({"library": library, "models": models, "max_z": max_z})
    yield "libraries-accuracy", rows


def measure_priors(options: argparse.Namespace) -> Iterator[Table]:
    """Estimate logml = 0 for PyMC priors with no data, on exact draws."""
    unsupported = {name: prior for name, (prior, _) in priors.REFUSED.items()}
    groups = {"scalar": priors.SCALARS, "array": priors.VECTORS, "unsupported": unsupported}
    rows = []
    for group, builders in groups.items():
        values, rejected = [], []
        for seed, (name, prior) in enumerate(list(builders.items())[: options.max_priors]):
            model = priors.model_of(prior)
            try:
                target = jb.from_pymc(model)
                estimate = jb.bridge(target, priors.exact_draws(model, seed), 0, chain_axis=0)
                values.append((estimate.logml, estimate.se))
            except TypeError, ValueError:
                values.append((np.nan, np.nan))
                rejected.append(name)
        labels = {"group": group, "rejected": "; ".join(rejected) or "none"}
        rows.append(labels | summarize_errors(*np.transpose(values), 0.0))
    yield "libraries-priors", rows


def _truncated_normal_log_density(x: np.ndarray) -> np.ndarray:
    """A normal likelihood under a uniform prior that is written as a test of the bounds."""
    return np.where((np.abs(x) < 1).all(-1), -np.square(x - 0.5).sum(-1) / 2, -np.inf)


def _build_emcee_problem(name: str) -> tuple[Callable[[np.ndarray], np.ndarray], float]:
    """Return a vectorized log density and its logml."""
    if name == RADIAL_VELOCITY:
        return radial_velocity.log_density, radial_velocity.compute_logml()[0]
    if name == TRUNCATED_NORMAL:
        mass = stats.norm.cdf(0.5) - stats.norm.cdf(-1.5)
        return _truncated_normal_log_density, 3 * np.log(np.sqrt(2 * np.pi) * mass)
    return partial(functions.log_density, name=name), EXACT[name]


def measure_coverage(options: argparse.Namespace) -> Iterator[Table]:
    """Measure the coverage of the 95% interval over independent emcee runs."""
    rows = []
    for name in _select_models(("beta-binomial", TRUNCATED_NORMAL, "schools"), options):
        function, exact = _build_emcee_problem(name)
        target, estimates = jb.from_numpy(function, vectorized=True), []
        for seed in range(options.num_replications):
            sampler = functions.fit_emcee(function, seed=seed, **EMCEE_OPTIONS[name]._asdict())
            estimates.append(jb.bridge(target, sampler, seed, check=False))
        row = {"model": name} | summarize_estimates(estimates, exact)
        rows.append(print_row("libraries-coverage", row))
    yield "coverage-cases", rows
    yield "libraries-coverage", rows


def measure_evaluations(options: argparse.Namespace) -> Iterator[Table]:
    """Count the points at which emcee, and then the default call, evaluate a NumPy density."""
    names, table = _select_models(EMCEE_OPTIONS, options), "libraries-evaluations"
    yield table, [print_row(table, _count_evaluations(name)) for name in names]


def _count_evaluations(name: str) -> Row:
    (function, exact), batch_sizes = _build_emcee_problem(name), []

    def log_density(x: np.ndarray) -> np.ndarray:
        batch_sizes.append(x[..., 0].size)
        return function(x)

    sampler = functions.fit_emcee(log_density, seed=0, **EMCEE_OPTIONS[name]._asdict())
    sampler_evals = sum(batch_sizes)
    estimate = jb.bridge(jb.from_numpy(log_density, vectorized=True), sampler, 0, check=False)
    num_evals = sum(batch_sizes) - sampler_evals
    return {
        "model": name,
        "num_dimensions": sampler.ndim,
        "sampler_evals": sampler_evals,
        "num_evals": num_evals,
        "ratio": num_evals / sampler_evals,
        "se": float(estimate.se),
        "error": float(estimate.logml) - exact,
        "stages": format_stages(estimate),
    }


def measure_speed(options: argparse.Namespace) -> Iterator[Table]:
    """Compare a warm call on a PyMC model and its DataTree with the same density in JAX."""
    rows = [
        run_in_fresh_process(_time_pymc_model, name, options.num_warm_calls, precision="float64")
        for name in _select_models(TIMED_MODELS, options)
    ]
    yield "libraries-speed", rows


def _time_pymc_model(name: str, num_warm_calls: int) -> Row:
    problem, draws, model = PROBLEMS[name], load_draws(name, 0), pymc_models.build(name)
    idata = from_dict({"posterior": numpyro_models.constrain_draws(name, draws)})
    calls = [
        partial(jb.bridge, problem.log_density, draws, args=problem.args, chain_axis=0),
        lambda key: jb.bridge(jb.from_pymc(model), idata, key),
    ]
    jax_seconds, pymc_seconds = time_interleaved(calls, num_warm_calls)
    return {"problem": name, "ratio": pymc_seconds / jax_seconds}


PARTS = {
    "accuracy": measure_accuracy,
    "priors": measure_priors,
    "coverage": measure_coverage,
    "evaluations": measure_evaluations,
    "speed": measure_speed,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subset(parser, "--parts", PARTS)
    models = dict.fromkeys([*EXACT, *BAMBI_MODELS, *EMCEE_OPTIONS, *TIMED_MODELS])
    add_subset(parser, "--models", models)
    add_count(parser, "--num-replications", 200, "emcee runs for each model")
    add_count(parser, "--num-warm-calls", 20, "for each median")
    add_count(parser, "--max-priors", len(priors.SCALARS), "in each group of priors")


def run_command(options: argparse.Namespace) -> Iterator[Table]:
    jax.config.update("jax_enable_x64", True)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for part in options.parts:
        yield from PARTS[part](options)
