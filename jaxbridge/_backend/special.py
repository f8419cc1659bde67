"""The special functions that go with `xp`."""

import importlib
from typing import Any

import numpy as np

from .arrays import xp


def import_special_functions() -> Any:
    """Return SciPy's `special` module inside `use_numpy`, and otherwise JAX's."""
    return importlib.import_module(f"{'' if xp.ndarray is np.ndarray else 'jax.'}scipy.special")
