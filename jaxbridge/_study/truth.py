"""Match the `truth` argument to the estimates that a study's function returns."""

from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr


def match_truth(
    truth: Any, shapes: dict[KeyPath, tuple[int, ...]], num_replications: int, is_stacked: bool
) -> dict[KeyPath, np.ndarray]:
    """Broadcast the pytree prefix `truth` to (replication, *shape) for each estimate it covers.

    If `is_stacked`, the arrays in `truth` already have the replication axis.
    """
    truths = {}
    for prefix, value in jax.tree.leaves_with_path(
        truth, is_leaf=lambda path, _: path in shapes, is_leaf_takes_path=True
    ):
        if value is None:
            continue
        name = f"truth{keystr(prefix)}"
        paths = [path for path in shapes if path[: len(prefix)] == prefix]
        if not paths:
            expected = ", ".join(f"result{keystr(path)}" for path in shapes) or "none"
            raise ValueError(
                f"{name} matches no estimate. The function's estimates are: {expected}. Give truth "
                "the same structure, or one number for all."
            )
        values = np.asarray(value)
        if values.dtype.kind not in "fiu" or not (is_stacked or np.isfinite(values).all()):
            raise ValueError(
                f"{name} is {value!r}. It must be a finite logml. For values that differ between "
                "replications, make truth one function of the key that returns them all."
            )
        if not is_stacked:
            values = values[None]
        elif isinstance(value, tuple | list):
            values = np.moveaxis(values, 1, 0)
        for path in paths:
            if values.shape[1:] not in ((), shapes[path]):
                raise ValueError(
                    f"{name} has shape {values.shape[1:]}, but the estimate of one replication has "
                    f"shape {shapes[path]}. For a value that differs between replications, make "
                    "truth a function of the key."
                )
            # Broadcasting aligns trailing axes, so transpose to align the replication axis.
            transposed_shape = (*shapes[path][::-1], num_replications)
            truths[path] = np.broadcast_to(values.astype(float).T, transposed_shape).T
    return truths
