"""The base install, as a process in which the optional libraries cannot be found."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import importlib.abc, math, sys

OPTIONAL = "arviz arviz_base bambi emcee matplotlib pandas pymc pytensor xarray".split()
requested = []

class ImportBlocker(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name in OPTIONAL:
            requested.append(name)
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, ImportBlocker())

import numpy as np
import jaxbridge as jb

draws = np.random.default_rng(0).normal(size=(4000, 2))
estimate = jb.bridge(lambda x: -(x**2).sum() / 2, draws, 0, method="normal")
assert abs(estimate.logml - math.log(2 * math.pi)) < 4 * estimate.se
print(estimate, estimate._repr_html_(), jb.compare({"a": estimate, "b": 0}), jb.from_numpy(sum))
assert not requested, requested
assert not {"blackjax", "numpyro", "optax"} & set(sys.modules)

for extra, call in {
    "pymc": lambda: jb.from_pymc(None),
    "bambi": lambda: jb.from_bambi(None),
    "pandas": estimate.to_pandas,
    "plot": lambda: jb.plot.overlap(estimate),
}.items():
    try:
        call()
    except ImportError as error:
        assert f'pip install ".[{extra}]"' in str(error), error
    else:
        raise AssertionError(extra)
"""


def test_base_install_runs_bridge_and_names_missing_extras():
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
