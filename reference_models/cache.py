"""A disk cache for arrays that are slow to compute: draws, reference values and estimates."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

CACHE_DIRECTORY = Path(__file__).parents[1] / "benchmarks" / ".cache"


def load_or_compute(key: str, compute: Callable[[], ArrayLike]) -> np.ndarray:
    """Load the array stored under `key`, computing and storing it first on a cache miss."""
    path = CACHE_DIRECTORY / f"{key}.npy"
    if not path.exists():
        write_atomically(path, lambda temporary_path: np.save(temporary_path, compute()))
    return np.load(path)


def load_or_compute_arrays(
    key: str, compute: Callable[[], Mapping[str, Any]], overwrite: bool = False
) -> dict[str, np.ndarray]:
    """Like `load_or_compute`, for named arrays. `overwrite` computes them on a cache hit too."""
    path = CACHE_DIRECTORY / f"{key}.npz"
    if overwrite or not path.exists():
        write_atomically(path, lambda temporary_path: np.savez(temporary_path, **compute()))
    with np.load(path) as arrays:
        return dict(arrays)


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Write by a rename, so that a concurrent or interrupted run never leaves a truncated file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.getpid()}{path.suffix}")
    write(temporary_path)
    temporary_path.replace(path)
