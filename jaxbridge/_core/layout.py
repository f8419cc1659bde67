"""Between a pytree of parameters and one flat vector."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from .._backend.arrays import xp
from .target import PyTree


def format_key_path(path: tuple[Any, ...]) -> str:
    """Return the name that messages use for a leaf of the draws."""
    return jax.tree_util.keystr(path, simple=True, separator=".") or "position"


def restore_key_order(template: PyTree, tree: PyTree) -> PyTree:
    """Return `tree` with its dicts in the order of those in `template`. JAX sorts their keys."""
    if type(tree) is dict:
        return {key: restore_key_order(part, tree[key]) for key, part in template.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(restore_key_order, template, tree, strict=True))
    return tree


def get_position_struct(values: PyTree) -> PyTree:
    """Return the shapes of one draw, in the precision that JAX works in."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[2:], dtype), values)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each element of a pytree sits in a flat vector."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def from_draws(cls, values: PyTree) -> Layout:
        """Return the layout of one draw, from arrays of shape (chain, draw, ...)."""
        leaves, structure = jax.tree.flatten(values)
        return cls(structure, tuple(leaf.shape[2:] for leaf in leaves))

    @property
    def sizes(self) -> list[int]:
        """The number of elements of each array."""
        return [math.prod(shape) for shape in self.shapes]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each array."""
        paths = jax.tree.leaves_with_path(self.structure.unflatten(range(len(self.shapes))))
        return tuple(format_key_path(path) for path, _ in paths)

    @property
    def is_flat(self) -> bool:
        """Whether a position is one array with no name."""
        return jax.tree_util.treedef_is_leaf(self.structure)

    def get_shapes(self) -> PyTree:
        """Return one position, with a `ShapeDtypeStruct` for each array."""
        return self.structure.unflatten(jax.ShapeDtypeStruct(shape, float) for shape in self.shapes)

    def flatten(self, values: PyTree) -> jax.Array:
        """Return draws of shape (chain, draw, size)."""
        leaves = jax.tree.leaves(values)
        rows = [leaf.reshape(*leaf.shape[:2], math.prod(leaf.shape[2:])) for leaf in leaves]
        return rows[0] if len(rows) == 1 else xp.concatenate(rows, axis=2)

    def unflatten(self, vector: jax.Array) -> PyTree:
        """Return one position."""
        pieces = jax.lax.split(vector, self.sizes)
        return jax.tree.unflatten(self.structure, map(xp.reshape, pieces, self.shapes, strict=True))

    def split(self, rows: Any) -> PyTree:
        """Return the arrays of flat vectors with any leading axes."""
        pieces = xp.split(rows, np.cumsum(self.sizes[:-1], dtype=int), axis=-1)
        shapes = (rows.shape[:-1] + shape for shape in self.shapes)
        return self.structure.unflatten(map(xp.reshape, pieces, shapes, strict=True))

    def format_name(self, flat_index: int) -> str:
        """Return a name such as `theta[3]` for an index of the vector."""
        for name, shape in zip(self.names, self.shapes, strict=True):
            if flat_index < math.prod(shape):
                index = [int(i) for i in np.unravel_index(flat_index, shape)]
                return f"{name}{index or ''}"
            flat_index -= math.prod(shape)
        raise IndexError(flat_index)
