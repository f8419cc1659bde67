"""The exchanges of two components and the sign changes to test, from names and shapes alone."""

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._backend.arrays import use_numpy, xp
from ..._core.layout import Layout
from ..._core.relabeling import ComponentAxes

MAX_COMPONENTS = 16
"""A longer axis is taken to index groups or observations. The weights cost its length cubed."""
_MAX_COMPONENTS_FOR_ALL_PAIRS = 6
"""Beyond this only neighbours are exchanged, which still generates every permutation."""
_MAX_SUBSETS = 64
"""Of the axes of one length: all subsets of 6 axes, and the smallest and largest ones of more."""
_MAX_NEGATED_ARRAYS = 3
"""In one sign change, such as that of an item response model's ability, slope and difficulty."""
_MAX_UNMATCHED_SCALARS = 5
"""Up to this many scalars whose names have nothing in common are exchanged in every pairing."""
_MAX_CANDIDATES, _MAX_TABLE_SIZE = 1200, 2**21
"""Rows and elements of the tables. The rows suffice for 6 components in any of 6 arrays."""


class Candidates(NamedTuple):
    """Each candidate maps an expanded row z to `signs * z[indices]`. The first is the identity."""

    indices: Any
    signs: Any
    contains: Any
    """At [a, b], whether candidate a does all that b does, and more or later in the table."""
    families: Any
    """The index in `axes` of the arrays that a candidate permutes, or 0 for a sign change."""
    pairs: Any
    """The components that it exchanges, as a symmetric mask of shape (component, component)."""
    axes: ComponentAxes

    @property
    def is_flip(self) -> Any:
        return self.families == 0

    @property
    def is_changed(self) -> Any:
        """Whether each candidate moves or negates each element."""
        return (self.indices != xp.arange(self.indices.shape[1])) | (self.signs < 0)

    def find_elements(self, is_selected: Any) -> Any:
        """Return the mask of the elements that any of the selected candidates changes."""
        return (self.is_changed & is_selected[:, None]).any(0)

    def find_overlaps(self, elements: Any) -> Any:
        """Return the mask of the candidates that change any of these elements."""
        return (self.is_changed & elements).any(1)


class _Axis(NamedTuple):
    """An axis of one array, or a sequence of arrays with a component in each."""

    arrays: frozenset[int]
    elements: np.ndarray
    """Indices into the expanded row, of shape (component, element)."""


class _Family(NamedTuple):
    """Axes that are transformed together."""

    axes: tuple[_Axis, ...]
    is_permutation: bool
    reflected: _Axis | None = None

    def list_moves(self) -> list[tuple[int, ...]]:
        """Return the pairs of components to exchange, or the single components to negate."""
        components = range(len(self.axes[0].elements))
        if self.is_permutation and len(components) > _MAX_COMPONENTS_FOR_ALL_PAIRS:
            return list(itertools.pairwise(components))
        return list(itertools.combinations(components, 1 + self.is_permutation))


@functools.lru_cache(maxsize=16)
def build_candidates(layout: Layout, is_expanded: tuple[bool, ...]) -> Candidates:
    """Return the tables for expanded rows of this layout. An expanded array is never negated."""
    size, identity = layout.size, np.arange(layout.size, dtype=np.int32)
    families, capacity = [], min(_MAX_CANDIDATES, _MAX_TABLE_SIZE // size)
    for family in _list_families(layout, is_expanded):
        if (capacity := capacity - len(family.list_moves())) >= 0:
            families.append(family)
    lengths = [len(family.axes[0].elements) for family in families if family.is_permutation]
    components = np.arange(max(lengths, default=1))
    no_pair = np.zeros((len(components),) * 2, bool)

    rows = [(identity, np.ones(size, np.int8), np.int32(0), no_pair)]
    axes = [_build_component_axes(_Family((), True), size)]
    for family in families:
        if family.is_permutation:
            axes.append(_build_component_axes(family, size))
        for move in map(list, family.list_moves()):
            if family.is_permutation:
                permutation, pair = components.copy(), no_pair.copy()
                permutation[move], pair[move, move[::-1]] = move[::-1], True
                with use_numpy():
                    sources = axes[-1].compute_sources(permutation)
                rows.append((*sources, np.int32(len(axes) - 1), pair))
            else:
                signs = np.ones(size, np.int8)
                signs[np.concatenate([axis.elements[move[0]] for axis in family.axes])] = -1
                rows.append((identity, signs, np.int32(0), no_pair))

    indices, signs, family_indices, pairs = map(np.array, zip(*rows, strict=True))
    changes = np.hstack([indices != identity, signs < 0]).astype(np.float32)
    is_superset = changes @ changes.T == changes.sum(1)
    contains = is_superset & (~is_superset.T | np.tri(len(rows), k=-1, dtype=bool))
    contains[:, 0] = False
    stacked = ComponentAxes._make(map(np.array, zip(*axes, strict=True)))
    return Candidates(indices, signs, contains, family_indices, pairs, stacked)


def _list_families(layout: Layout, is_expanded: tuple[bool, ...]) -> list[_Family]:
    """Return the families, with the most plausible of each kind first."""
    with use_numpy():
        arrays: list[Any] = layout.structure.flatten_up_to(layout.split(np.arange(layout.size)))
    indices = [index for index, array in enumerate(arrays) if array.size]

    def stack_arrays(members: Sequence[int]) -> _Axis:
        return _Axis(frozenset(members), np.stack([arrays[index].ravel() for index in members]))

    def can_negate(axis: _Axis) -> bool:
        return not any(is_expanded[index] for index in axis.arrays)

    axes = [
        _Axis(frozenset([index]), np.moveaxis(arrays[index], axis, 0).reshape(length, -1))
        for index in indices
        for axis, length in enumerate(arrays[index].shape)
    ]
    sequences = list(map(stack_arrays, _match_names(layout, indices)))
    by_length = collections.defaultdict(list)
    for axis in axes + sequences:
        is_evenly_spaced = not np.diff(axis.elements, 2, axis=0).any()
        if 2 <= len(axis.elements) <= MAX_COMPONENTS and is_evenly_spaced:
            by_length[len(axis.elements)].append(axis)
    whole = list(filter(can_negate, (stack_arrays([index]) for index in indices)))
    scalars = [axis for axis in whole if axis.elements.size == 1]
    unmatched = [min(axis.arrays) for axis in scalars if _is_disjoint(axis, sequences)]
    pairs = itertools.combinations(unmatched * (len(unmatched) <= _MAX_UNMATCHED_SCALARS), 2)

    permuted = [*by_length.values(), list(map(stack_arrays, pairs))]
    negated = [whole, *(list(filter(can_negate, group)) for group in by_length.values())]
    kinds = [_list_permutations(group, scalars) for group in permuted]
    kinds += map(_list_sign_changes, negated)
    return [family for rank in itertools.zip_longest(*kinds) for family in rank if family]


def _match_names(layout: Layout, indices: list[int]) -> list[list[int]]:
    """Group arrays of one shape whose names differ in one number, or in the first or last word."""
    groups, names = collections.defaultdict(list), layout.names
    for index in indices:
        tokens = re.findall(r"\d+|[^\W\d_]+", names[index])
        numbers = [position for position, token in enumerate(tokens) if token.isdigit()]
        for position in numbers or ([0, len(tokens) - 1] if len(tokens) > 1 else []):
            pattern = (*tokens[:position], None, *tokens[position + 1 :])
            groups[pattern, layout.shapes[index]].append(index)
    return [members for members in groups.values() if len(members) > 1]


def _list_permutations(axes: list[_Axis], scalars: list[_Axis]) -> Iterator[_Family]:
    # Few arrays beside the mixture's have the same length, or the mixture has few arrays.
    sizes = sorted(range(1, len(axes) + 1), key=lambda size: min(size - 1, len(axes) - size))
    for subset in _list_subsets(axes, sizes, max_axes_per_array=2):
        yield _Family(subset, True)
        if len(subset[0].elements) == 2:
            others = (scalar for scalar in scalars if _is_disjoint(scalar, subset))
            yield from (_Family(subset, True, scalar) for scalar in others)


def _list_sign_changes(axes: list[_Axis]) -> Iterator[_Family]:
    sizes = range(1, _MAX_NEGATED_ARRAYS + 1)
    return (_Family(subset, False) for subset in _list_subsets(axes, sizes, max_axes_per_array=1))


def _list_subsets(
    axes: list[_Axis], sizes: Iterable[int], max_axes_per_array: int
) -> Iterator[tuple[_Axis, ...]]:
    def is_consistent(subset: tuple[_Axis, ...]) -> bool:
        counts = collections.Counter(axis.arrays for axis in subset)
        is_disjoint = sum(map(len, counts)) == len(frozenset().union(*counts))
        return is_disjoint and max(counts.values()) <= max_axes_per_array

    subsets = (
        subset
        for size in sizes
        for subset in itertools.islice(itertools.combinations(axes, size), _MAX_SUBSETS)
    )
    return itertools.islice(filter(is_consistent, subsets), _MAX_SUBSETS)


def _is_disjoint(axis: _Axis, others: Iterable[_Axis]) -> bool:
    return all(axis.arrays.isdisjoint(other.arrays) for other in others)


def _build_component_axes(family: _Family, size: int) -> Any:
    labels, strides = np.full((2, size), -1, np.int32), np.zeros((2, size), np.int32)
    for _, elements in family.axes:
        row = int(labels[0, elements[0, 0]] >= 0)
        labels[row, elements] = np.arange(len(elements))[:, None]
        strides[row, elements] = elements[1] - elements[0]
    if family.reflected is not None:
        labels[0, family.reflected.elements] = 0
    return ComponentAxes._make((labels, strides))
