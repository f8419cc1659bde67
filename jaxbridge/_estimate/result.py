"""How results hold their values: scalars as Python numbers, and float64 without rounding."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._backend.dispatch import is_traced


class Result:
    """A dataclass of arrays that pickles them as NumPy's.

    JAX would round float64 to float32 when it loads them in a process with its default precision.
    """

    se: Any

    def __getstate__(self) -> dict[str, Any]:
        return vars(self if is_traced(self) else jax.device_get(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: to_python_number(value) for name, value in state.items()})

    def _has_values(self) -> bool:
        is_numeric = isinstance(self.se, jax.Array | np.ndarray | np.generic | float)
        return is_numeric and not is_traced(self)


def preserve_float64[Tree: Result](result: Tree) -> Tree:
    """Return an eager result with its scalar fields as Python numbers.

    Its arrays are JAX's, or NumPy's if JAX would round their float64 to float32.
    """
    if is_traced(result):
        return result
    leaves = jax.tree.leaves(result)
    if not jax.enable_x64.value and any(getattr(x, "dtype", None) == np.float64 for x in leaves):
        result = jax.device_get(result)
    elif not all(isinstance(leaf, jax.Array) for leaf in leaves):
        result = jax.device_put(result)
    fields = {name: to_python_number(value) for name, value in vars(result).items()}
    return dataclasses.replace(result, **fields)  # pyright: ignore[reportArgumentType]


def to_python_number(value: Any) -> Any:
    """Convert a concrete scalar array, and return any other value as it is.

    A float becomes an `np.float64`: a subclass of `float` that also has an array's attributes.
    """
    if getattr(value, "shape", None) != () or is_traced(value):
        return value
    number = np.asarray(value).item()
    return np.float64(number) if isinstance(number, float) else number
