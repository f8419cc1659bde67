"""A user's function with its arguments, which it receives exactly as they were passed."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.layout import format_key_path, restore_key_order


@dataclasses.dataclass(frozen=True)
class BoundFunction:
    """Calling it with `*leading` calls `function(*leading, *args, **kwargs)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    converts_arrays: bool = False
    """Whether NumPy arrays are passed as JAX arrays, as a jitted sampler would pass them."""

    def __call__(self, *leading: Any) -> Any:
        args, kwargs = arguments = self.args, self.kwargs
        if self.converts_arrays:
            args, kwargs = restore_key_order(arguments, jax.tree.map(_convert_array, arguments))
        return self.function(*leading, *args, **kwargs)


def trace_with_array_fallback[Result](
    bound: BoundFunction, trace: Callable[[BoundFunction], Result]
) -> Result:
    """Return `trace(bound)`. Retry with JAX arrays if NumPy arrays fail, as in `data[tracer]`."""
    try:
        try:
            return trace(bound)
        except jax.errors.TracerArrayConversionError, AttributeError:
            return trace(dataclasses.replace(bound, converts_arrays=True))
    except TypeError as error:
        # Converting pandas data could change the model: it aligns on labels, and uses ddof=1.
        leaves = jax.tree.leaves_with_path({"args": bound.args, **bound.kwargs})
        names = [format_key_path(path) for path, leaf in leaves if hasattr(type(leaf), "to_numpy")]
        if not names:
            raise
        raise TypeError(
            f"The function fails with the labelled data in {', '.join(names)}, and JAX takes only "
            "arrays. Call .to_numpy() on each column or table before it meets a parameter, with "
            "dtype=float if its types are mixed. The original error is above."
        ) from error


def check_args(args: Any) -> tuple[Any, ...]:
    """Return the parameter `args` as a tuple, or raise `TypeError`."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. Pass args=(data,).")
    return tuple(args)


def _convert_array(leaf: Any) -> Any:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub"
    return jnp.asarray(leaf) if is_numeric else leaf
