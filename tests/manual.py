"""Run the Python blocks of a Markdown page.

A line `<!-- not run -->` just above a block skips it. A line `<!-- needs: pymc, bambi -->` anywhere
skips the page where those modules are not installed.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^(<!-- not run -->\s*)?^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def extract_blocks(text):
    """Return the blocks to run, each padded so that a traceback gives the page's line numbers."""
    return [
        "\n" * text.count("\n", 0, match.start(2)) + match[2]
        for match in BLOCK.finditer(text)
        if not match[1]
    ]


def run_page(page, tmp_path, monkeypatch):
    """Run a page in an empty directory, and return its variables."""
    text = page.read_text("utf-8")
    for modules in re.findall(r"<!-- needs: (.*?) -->", text):
        for module in modules.split(","):
            pytest.importorskip(module.strip())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    namespace = {"__name__": "__main__"}
    for block in extract_blocks(text):
        exec(compile(block, str(page), "exec"), namespace)
    return namespace
