"""The manual's measured tables agree with the JSON files in benchmarks/results."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run_tables(*arguments):
    # -S hides site-packages, so this fails if the subcommand imports a third-party package.
    command = [sys.executable, "-S", "-m", "benchmarks", "tables", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture
def copy_options(tmp_path):
    """Copy the pages and the results, and return the options that select the copies."""
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("*.png"))
    results = shutil.copytree(ROOT / "benchmarks/results", tmp_path / "results")
    return "--docs-directory", docs, "--results-directory", results


def test_tables_committed_pages_agree_with_results():
    process = run_tables("--check")
    assert process.returncode == 0, process.stderr


def test_tables_changed_result_fails_check_until_regenerated(tmp_path, copy_options):
    path, page = tmp_path / "results/smc.json", tmp_path / "docs/benchmarks.md"
    result = json.loads(path.read_text("utf-8"))
    result["rows"][0] |= {"rmse": 0.00000123, "first_seconds": 98765, "warm_seconds": None}
    path.write_text(json.dumps(result))
    original = page.read_text("utf-8")

    process = run_tables("--check", *copy_options)
    assert process.returncode == 1 and "Out of date: benchmarks.md." in process.stderr
    assert page.read_text("utf-8") == original

    assert run_tables(*copy_options).returncode == 0
    assert "| 0.0000012 | 99,000 | – |" in page.read_text("utf-8")
    assert run_tables("--check", *copy_options).returncode == 0


def test_tables_missing_result_writes_placeholder(tmp_path, copy_options):
    (tmp_path / "results/smc.json").unlink()
    assert run_tables(*copy_options).returncode == 0
    text = (tmp_path / "docs/benchmarks.md").read_text("utf-8")
    assert "<!-- table: smc -->\n\nNot measured yet.\n\n<!-- end table -->" in text


def test_tables_missing_end_marker_names_table(tmp_path, copy_options):
    page = tmp_path / "docs/libraries.md"
    page.write_text(page.read_text("utf-8").replace("<!-- end table -->", "", 1), "utf-8")
    process = run_tables(*copy_options)
    assert process.returncode == 1 and "['libraries-accuracy']" in process.stderr
