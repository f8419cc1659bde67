"""Command-line options that several subcommands share."""

import argparse
from collections.abc import Collection

type OptionGroup = argparse.ArgumentParser | argparse._ArgumentGroup


def add_count(
    parser: argparse.ArgumentParser,
    flag: str,
    default: int | None,
    description: str,
    minimum: int = 1,
) -> None:
    """Add an integer option with a lower bound. A default of None depends on the suite."""

    def parse_count(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be an integer of at least {minimum}: {text}")
        return int(text)

    default_text = "the suite's" if default is None else default
    help_text = f"{description} (default: {default_text})"
    parser.add_argument(flag, type=parse_count, default=default, metavar="N", help=help_text)


def add_subset(parser: OptionGroup, flag: str, choices: Collection) -> None:
    """Add an option that selects some of `choices`, and all of them by default."""
    parser.add_argument(flag, nargs="+", choices=choices, default=[*choices], help="default: all")


def add_rscript(parser: OptionGroup, default: str | None = None) -> None:
    """Add `--rscript` and `--no-r`. `options.rscript` is None if R is not to run."""
    help_text = f"the Rscript of an R that has bridgesampling (default: {default or 'no R'})"
    parser.add_argument("--rscript", default=default, metavar="PATH", help=help_text)
    parser.add_argument("--no-r", dest="rscript", action="store_const", const=None, help="skip R")


def add_precision(parser: argparse.ArgumentParser, default: str | None) -> None:
    """Add `--precision`, for jaxbridge. Samplers always run in float64."""
    help_text = f"default: {default or 'that of each case'}"
    parser.add_argument(
        "--precision", choices=("float32", "float64"), default=default, help=help_text
    )


def add_resume(parser: argparse.ArgumentParser) -> None:
    help_text = "reuse the timed rows of earlier runs with these settings and this source code"
    parser.add_argument("--resume", action="store_true", help=help_text)
