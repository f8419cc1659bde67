"""The coordinates in which a symmetry only permutes and negates elements.

They are the unconstrained ones, except that a simplex or a sum to zero keeps all its elements: its
transform drops one, and does not commute with a permutation. The log Jacobian of either transform
is invariant, so a permutation preserves volume on the unconstrained scale too.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from .._backend.arrays import xp
from .._backend.dispatch import jit, jit_or_numpy, stop_gradient
from .._backend.private_api import preserve_dtype
from .._backend.traced_function import TracedFunction, trace_function
from .layout import Layout
from .target import PyTree, Target


@jit()
def unconstrain_draws(transform: TracedFunction, values: PyTree) -> PyTree:
    """Apply the traced `Target.unconstrain` to arrays of shape (chain, draw, ...)."""
    return jax.vmap(jax.vmap(transform))(values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Coordinates:
    """The maps between unconstrained rows and *expanded* rows. Without a simplex they are equal."""

    layout: Layout = dataclasses.field(metadata={"static": True})
    expanded: Layout = dataclasses.field(metadata={"static": True})
    unconstrain: TracedFunction | None = None
    position: PyTree = None
    """Any draw, which gives `unconstrain` valid values of the other parameters."""
    constrain: TracedFunction | None = None

    @classmethod
    def from_draws(cls, layout: Layout, values: PyTree, unconstrain: TracedFunction) -> Coordinates:
        """Return the coordinates of draws on the user's scale. `expand` needs `trace_constrain`."""
        constrained = Layout.from_draws(values)
        if constrained.structure != layout.structure:
            return cls(layout, layout)
        shapes = tuple(
            full if shape and full == (*shape[:-1], shape[-1] + 1) else shape
            for shape, full in zip(layout.shapes, constrained.shapes, strict=True)
        )
        if shapes == layout.shapes:
            return cls(layout, layout)
        return cls(layout, Layout(layout.structure, shapes), unconstrain, _get_first_draw(values))

    @property
    def is_expanded(self) -> tuple[bool, ...]:
        """For each array, whether it is on the constrained scale."""
        return tuple(a != b for a, b in zip(self.layout.shapes, self.expanded.shapes, strict=True))

    def select_arrays(self, if_expanded: PyTree, otherwise: PyTree) -> PyTree:
        """Return a pytree with each array from one of two pytrees."""
        if self.layout == self.expanded:
            return otherwise
        rows = zip(self.is_expanded, *map(jax.tree.leaves, (if_expanded, otherwise)), strict=True)
        return self.layout.structure.unflatten(a if flag else b for flag, a, b in rows)

    def trace_constrain(self, target: Target) -> Coordinates:
        """Return the same coordinates with `constrain`, at the cost of one trace of the model."""
        if self.layout == self.expanded:
            return self
        constrain = trace_function(
            lambda position: self.select_arrays(target.constrain(position)[0], position),
            self.layout.get_shapes(),
        )
        return dataclasses.replace(self, constrain=stop_gradient(constrain))

    def expand(self, rows: jax.Array) -> jax.Array:
        """Map unconstrained rows to expanded rows."""
        return rows if self.layout == self.expanded else _expand_rows(self, rows)

    def contract(self, rows: jax.Array, like: PyTree = None) -> jax.Array:
        """Map expanded rows to unconstrained rows.

        Args:
            rows: Shape (point, expanded size).
            like: In an eager call, the user's draws. The rows are padded to their shape and dtype,
                so that `unconstrain_draws` does not compile again.
        """
        if self.unconstrain is None:
            return rows
        shape = (1, len(rows)) if like is None else jax.tree.leaves(like)[0].shape[:2]
        if math.prod(shape) < len(rows):
            return self.contract(rows)
        without_programs = dataclasses.replace(self, unconstrain=None, constrain=None)
        arrays, positions = _build_positions(without_programs, rows, shape=shape)
        if like is not None:
            positions = jax.tree.map(
                lambda new, old: preserve_dtype(np.asarray(new, old.dtype)), positions, like
            )
        unconstrained = unconstrain_draws(self.unconstrain, positions)
        return flatten_rows(self.select_arrays(unconstrained, arrays), num_rows=len(rows))


@jit_or_numpy()
def _get_first_draw(values: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[0, 0], values)


@jit()
def _expand_rows(coordinates: Any, rows: jax.Array) -> jax.Array:
    arrays = jax.vmap(lambda row: coordinates.constrain(coordinates.layout.unflatten(row)))(rows)
    return coordinates.expanded.flatten(jax.tree.map(lambda leaf: leaf[None], arrays))[0]


@jit_or_numpy("shape")
def _build_positions(
    coordinates: Coordinates, rows: jax.Array, shape: tuple[int, ...]
) -> tuple[PyTree, PyTree]:
    """Return the rows as arrays with these leading axes, and positions with their simplices."""
    padded = rows[np.minimum(np.arange(math.prod(shape)), len(rows) - 1)]
    arrays = coordinates.expanded.split(padded.reshape(*shape, -1))
    others = jax.tree.map(lambda x: xp.broadcast_to(x, shape + x.shape), coordinates.position)
    return arrays, coordinates.select_arrays(arrays, others)


@jit_or_numpy("num_rows")
def flatten_rows(arrays: PyTree, num_rows: int) -> jax.Array:
    """Return the first flat rows of arrays of shape (chain, draw, ...)."""
    flat = Layout.from_draws(arrays).flatten(arrays)
    return flat.reshape(-1, flat.shape[2])[:num_rows]
