"""Sample and cache sets of posterior draws. After changing a problem, delete its cached sets."""

import argparse

from reference_models.problems import PROBLEMS

from ..arguments import add_count
from ..draws import load_draws


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problems", nargs="+", choices=PROBLEMS)
    add_count(parser, "--num-sets", 20, "sets of draws for each problem")


def run_command(options: argparse.Namespace) -> None:
    for name in options.problems:
        for index in range(options.num_sets):
            load_draws(name, index)
