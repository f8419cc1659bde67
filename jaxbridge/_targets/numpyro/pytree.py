"""A model's arguments as the leaves of a pytree, so that a target can be an argument of `jit`."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.dtypes import canonicalize_dtype
from numpyro.distributions import Distribution

from ..._backend.private_api import preserve_dtype
from ..._backend.program import serialize_constant
from ..._backend.traced_function import TracedFunction, trace_function
from ..._core.layout import restore_key_order
from ..bound_function import BoundFunction


@dataclasses.dataclass(frozen=True)
class ArgumentStructure:
    """A bound model without its leaves. Two are equal if they trace to the same computation."""

    model: BoundFunction = dataclasses.field(compare=False)
    leaf_indices: tuple[int, ...]
    trace: Hashable = None

    def unflatten(self, leaves: Sequence[Any]) -> BoundFunction:
        """Return the model, bound to these leaves."""
        if not self.leaf_indices:
            return self.model  # Flattening drops a distribution's undeclared attributes.
        arguments = self.model.args, self.model.kwargs
        values, structure = jax.tree.flatten(arguments, _is_opaque)
        for index, leaf in zip(self.leaf_indices, leaves, strict=True):
            values[index] = leaf
        args, kwargs = restore_key_order(arguments, structure.unflatten(values))
        return dataclasses.replace(self.model, args=args, kwargs=kwargs)


def flatten_arguments(
    model: BoundFunction,
    dtype_kinds: Sequence[str],
    evaluate: Callable[[BoundFunction, Any], Any],
    shapes: Any,
) -> tuple[list[Any], ArgumentStructure]:
    """Return as many of the arguments as the model can take as tracers, and the rest.

    Args:
        model: The model and its arguments.
        dtype_kinds: Sets of NumPy dtype kinds to make leaves, such as "fiub", tried in turn.
        evaluate: `evaluate(model, position)` is the log density.
        shapes: The shapes of one position.
    """
    leaves, structure, traced = trace_arguments(model, dtype_kinds, evaluate, shapes)
    constants = (id(x) if isinstance(x, Tracer) else serialize_constant(x) for x in traced.arrays)
    return leaves, dataclasses.replace(structure, trace=(traced.signature, *constants))


def trace_arguments(
    model: BoundFunction,
    dtype_kinds: Sequence[str],
    evaluate: Callable[[BoundFunction, Any], Any],
    shapes: Any,
) -> tuple[list[Any], ArgumentStructure, TracedFunction]:
    """Return the same, and the trace of `evaluate` as a function of the leaves and the position."""
    values = jax.tree.leaves((model.args, model.kwargs), _is_opaque)

    def flatten_kinds(kinds: str) -> tuple[list[Any], ArgumentStructure, TracedFunction]:
        indices = tuple(index for index, value in enumerate(values) if _has_kind(value, kinds))
        structure = ArgumentStructure(model, indices)
        leaves = [preserve_dtype(values[index]) for index in indices]
        types = [jax.ShapeDtypeStruct(x.shape, canonicalize_dtype(x.dtype)) for x in leaves]
        traced = trace_function(
            lambda leaves, position: evaluate(structure.unflatten(leaves), position), types, shapes
        )
        return leaves, structure, traced

    for kinds in dtype_kinds:
        # Code that needs a concrete value can raise any type of exception on a tracer.
        with contextlib.suppress(Exception):
            return flatten_kinds(kinds)
    return flatten_kinds("")


def _is_opaque(value: Any) -> bool:
    """Return whether this is a distribution that declares no `pytree_data_fields`."""
    return isinstance(value, Distribution) and not jax.tree.leaves(value)


def _has_kind(value: Any, kinds: str) -> bool:
    if isinstance(value, Tracer):
        return True
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return getattr(value.dtype, "kind", "key") in kinds
    return isinstance(value, int | float) and np.dtype(type(value)).kind in kinds
