"""Write each saved result between its `<!-- table: NAME -->` and `<!-- end table -->` markers."""

import argparse
import re
import sys
from pathlib import Path

from ..process import ROOT
from ..results import RESULTS_DIRECTORY, format_result
from ..schema import MANUAL_TABLES

# The body excludes comments, so that a missing end marker cannot consume the next table.
TABLE_BLOCK = re.compile(r"<!-- table: (\S+) -->(?:(?!<!--).)*<!-- end table -->", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date")
    parser.add_argument("--docs-directory", type=Path, default=ROOT / "docs")
    parser.add_argument("--results-directory", type=Path, default=RESULTS_DIRECTORY)


def run_command(options: argparse.Namespace) -> None:
    pages = {path: path.read_text("utf-8") for path in sorted(options.docs_directory.glob("*.md"))}
    names = {name for text in pages.values() for name in TABLE_BLOCK.findall(text)}
    if mismatched := sorted(names ^ MANUAL_TABLES.keys()):
        sys.exit(
            f"Each of the tables {mismatched} needs both an entry in MANUAL_TABLES "
            f"and a pair of markers in {options.docs_directory}."
        )

    def format_block(match: re.Match) -> str:
        table = format_result(options.results_directory, match[1])
        return f"<!-- table: {match[1]} -->\n\n{table}\n\n<!-- end table -->"

    outdated = []
    for path, text in pages.items():
        if (expected := TABLE_BLOCK.sub(format_block, text)) != text:
            outdated.append(path.name)
            if not options.check:
                path.write_text(expected, "utf-8")
    if options.check and outdated:
        sys.exit(f"Out of date: {', '.join(outdated)}. Run `python -m benchmarks tables`.")
