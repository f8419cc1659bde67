"""Lists with one array or pytree for each chain, of any lengths."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._backend.dispatch import is_traced
from .._core.layout import restore_key_order
from .._core.target import PyTree


@dataclasses.dataclass(frozen=True)
class ChainList:
    """A pytree leaf with one array for each chain. It has a shape before anything is copied."""

    chains: Sequence[Any]

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(map(len, self.chains))

    @property
    def shape(self) -> tuple[int, ...]:
        """Unequal chains are joined end to end, which discards no draw."""
        lengths, event_shape = self.lengths, np.shape(self.chains[0])[1:]
        if len(set(lengths)) > 1:
            return (1, sum(lengths), *event_shape)
        return (len(lengths), lengths[0], *event_shape)

    def to_array(self) -> Any:
        xp = jnp if is_traced(self.chains) else np
        return xp.concatenate([xp.asarray(chain) for chain in self.chains]).reshape(self.shape)


def wrap_chains(node: Any) -> Any:
    """Return a list of one variable's chains as a `ChainList`, and any other node as it is."""
    if type(node) in (list, tuple) and _have_common_event_shape([np.shape(x) for x in node]):
        return ChainList(node)
    return node


def group_chains(tree: PyTree) -> PyTree:
    """Replace each list of chains in draws with `chain_axis=0` by a pytree of `ChainList`s."""
    if type(tree) is dict:
        return {name: group_chains(node) for name, node in tree.items()}
    if type(tree) not in (list, tuple) or not _is_list_of_chains(tree):
        return tree
    grouped = jax.tree.map(lambda *chains: ChainList(chains), *tree, is_leaf=is_list_of_numbers)
    return restore_key_order(tree[0], grouped)


def is_list_of_numbers(node: Any) -> bool:
    while isinstance(node, list) and node and isinstance(node[0], list):
        node = node[0]
    return isinstance(node, list) and bool(node) and isinstance(node[0], int | float | np.number)


def _is_list_of_chains(nodes: Sequence[PyTree]) -> bool:
    """Return whether the elements are chains, and not parameters of shape (chain, draw, ...)."""
    flattened = [jax.tree.flatten(node, is_list_of_numbers) for node in nodes]
    if len({structure for _, structure in flattened}) != 1:
        return False
    shapes = [[np.shape(leaf) for leaf in leaves] for leaves, _ in flattened]
    if not all(map(_have_common_event_shape, zip(*shapes, strict=True))):
        return False
    # If both readings fit, the longer of the first two axes counts draws.
    batch_shapes = {shape[:2] for node in shapes for shape in node}
    return len(batch_shapes) > 1 or any(len(x) == 1 or x[0] > x[1] for x in batch_shapes)


def _have_common_event_shape(shapes: Sequence[tuple[int, ...]]) -> bool:
    return all(shapes) and len({shape[1:] for shape in shapes}) == 1
