"""Plot error against warm time, from the cases that the last run of a `peers` suite saved."""

import argparse
import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from .peers import SUITES, get_records_path

STYLES = {
    ("R", "normal"): ("R, normal", "s", "#999999"),
    ("R", "warp3"): ("R, warp3", "o", "#555555"),
    ("jaxbridge", "normal"): ("jaxbridge, normal", "s", "#56b4e9"),
    ("jaxbridge", "auto"): ("jaxbridge, default", "o", "#0072b2"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, help="the image to write")
    parser.add_argument("--suite", choices=SUITES, default="standard")
    default = ["hier", "schools", "wells", "radon"]
    parser.add_argument("--problems", nargs="+", default=default, help=f"default: {default}")


def run_command(options: argparse.Namespace) -> None:
    path = get_records_path(options.suite)
    if not path.exists():
        sys.exit(f"{path} does not exist. Run `python -m benchmarks peers {options.suite}` first.")
    cases = json.loads(path.read_text())
    cases = [case for case in cases if case["problem"] in options.problems]
    problems = list(dict.fromkeys(case["problem"] for case in cases))

    figure = Figure(figsize=(2.3 * len(problems), 2.9), layout="constrained")
    panels = figure.subplots(1, len(problems), sharex=True, sharey=True, squeeze=False)[0]
    for case in cases:
        if style := STYLES.get((case["library"], case["method"])):
            label, marker, color = style
            axes = panels[problems.index(case["problem"])]
            axes.loglog(case["warm_ms"], case["rmse"], marker, c=color, label=label)
    for problem, axes in zip(problems, panels, strict=True):
        axes.set(title=problem, xlabel="warm time (ms)")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("error of logml (nats)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(options.output, dpi=110)
