"""Measure the coverage of the default `bridge` call for large counts, in JAX's default precision.

Each replication has a new key and new exact posterior draws.
"""

import argparse
import itertools
from collections.abc import Iterator

import jax
import numpy as np

import jaxbridge as jb
from reference_models.counts import FAMILIES, build_count_problem

from ..accuracy import summarize_estimates
from ..arguments import add_count, add_subset
from ..results import Table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subset(parser, "--families", FAMILIES)
    totals = [10**exponent for exponent in range(3, 8)]
    parser.add_argument("--totals", type=int, nargs="+", default=totals, help="default: 10³ to 10⁷")
    add_count(parser, "--num-replications", 200, "for each family and total")


def run_command(options: argparse.Namespace) -> Iterator[Table]:
    jax.config.update("jax_enable_x64", False)
    rows = []
    for family, total in itertools.product(options.families, options.totals):
        target, sample, logml = build_count_problem(family, total)
        estimates = [
            jb.bridge(target, sample(np.random.default_rng(seed)), seed, check=False)
            for seed in range(options.num_replications)
        ]
        rows.append({"family": family, "total": total} | summarize_estimates(estimates, logml))
    yield "counts", rows
