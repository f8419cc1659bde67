"""Turn a restriction's booleans into margins, which show the way to a region that has no draws."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.dtypes import canonicalize_dtype

from .._backend.traced_function import TracedFunction
from .._targets.model import Position
from .programs import expose_values, inline_calls, list_avals

_SIGNS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_CONNECTIVES: dict[str, Callable[..., Any]] = {
    "and": jnp.minimum,
    "min": jnp.minimum,
    "or": jnp.maximum,
    "max": jnp.maximum,
    "not": jnp.negative,
}
_REDUCTIONS = {
    "reduce_and": jnp.min,
    "reduce_min": jnp.min,
    "reduce_or": jnp.max,
    "reduce_max": jnp.max,
}
_EXTREMA = {"max": 1, "min": -1, "reduce_max": 1, "reduce_min": -1}
_MOVEMENTS = {"broadcast_in_dim", "concatenate", "reshape", "squeeze", "stack", "transpose"}
_PRODUCTS = {"mul": 2, "div": 1, "dynamic_slice": 1, "gather": 1}
"""How many leading operands it is linear in, one at a time."""
_LINEAR = {"add", "sub", "neg", "rev", "slice", "select_n", "convert_element_type"}
_LINEAR |= {*_MOVEMENTS, *_PRODUCTS}
_MAX_PAIRS = 1024
"""Of alternatives of two extrema in one sum. With more, only the first extremum is expanded."""

type Term = tuple[Callable[[Any], Any], int]
"""A linear function, and the index of its argument in the program."""


class Margins(NamedTuple):
    """A restriction at one position."""

    holds: jax.Array
    values: jax.Array
    """All are at least 0 wherever the restriction holds."""
    nested: list[jax.Array]
    """The unscaled margins that a connective such as | combines, in the order of evaluation."""


def evaluate_margins(
    restriction: TracedFunction, position: Position, scales: Sequence[Any] | None = None
) -> Margins:
    """Evaluate a restriction. `scales` gives the nested margins a common unit.

    The margin of `a > b` is a − b. A boolean that no comparison of floats explains has ±1.
    """
    nested: list[jax.Array] = []
    program = inline_calls(restriction.program)
    producers = [None] * len(program.input_avals)
    producers += [each for each in program.instructions for _ in each.result_avals]
    avals = list_avals(program)
    logical = [each for each in program.instructions if each.result_avals[:1]]
    logical = [
        each
        for each in logical
        if each.result_avals[0].dtype == bool
        or each.primitive.name in {"sort", *_EXTREMA, *_LINEAR}
    ]
    indices = sorted({*program.outputs, *(index for each in logical for index in each.operands)})
    values = expose_values(restriction, program, indices)(position)

    def get_operation(index: int, kind: Any = jnp.bool) -> tuple[str, Any]:
        producer = producers[index] if index >= 0 else None
        if producer is None or producer.bodies or not jnp.issubdtype(avals[index].dtype, kind):
            return "", None
        return producer.primitive.name, producer

    @functools.cache
    def count_alternatives(index: int) -> int:
        """Return the number of operands of the extrema that a value is linear in, or 0."""
        name, producer = get_operation(index, jnp.floating)
        if name in _LINEAR:
            return max(map(count_alternatives, producer.operands[: _PRODUCTS.get(name)]))
        if name == "sort" and len(producer.operands) == 1:
            size = avals[index].shape[dict(producer.params)["dimension"]]
            return size if size * size <= _MAX_PAIRS else 0
        if name not in _EXTREMA:
            return 0
        axes = dict(producer.params).get("axes", ())
        size = math.prod(avals[producer.operands[0]].shape[axis] for axis in axes)
        return size * sum(max(count_alternatives(each), 1) for each in producer.operands)

    def expand_linear(term: Term) -> list[Term]:
        """Return terms with the same sum, each of which is an extremum or contains none."""
        apply, index = term
        name, producer = get_operation(index, jnp.floating)
        if name not in _LINEAR or not count_alternatives(index):
            return [term]
        operands = [values[i].astype(canonicalize_dtype(avals[i].dtype)) for i in producer.operands]
        positions = range(len(operands))
        if name in _PRODUCTS:
            positions = [0 if count_alternatives(producer.operands[0]) else 1]
        else:
            positions = positions[name == "select_n" :]  # Its first operand is the predicate.
            operands[positions[0] :] = (jnp.zeros_like(operands[i]) for i in positions)

        def apply_operand(position: int, value: Any) -> Any:
            if name == "convert_element_type":
                return apply(value)
            value = jnp.asarray(value, operands[position].dtype)
            arguments = [*operands[:position], value, *operands[position + 1 :]]
            return apply(producer.primitive.bind(*arguments, **dict(producer.params)))

        terms = [(functools.partial(apply_operand, i), producer.operands[i]) for i in positions]
        return [*itertools.chain(*map(expand_linear, terms))]

    def compute_sum(terms: list[Term], offset: Any, is_nested: bool) -> jax.Array:
        """Return `offset` plus the terms. `maximum(a, b) > c` is `(a > c) | (b > c)`."""
        terms = [*itertools.chain(*map(expand_linear, terms))]
        extrema = [term for term in terms if count_alternatives(term[1])][:2]
        if math.prod(count_alternatives(index) for _, index in extrema) > _MAX_PAIRS:
            extrema = extrema[:1]
        offset = sum((f(values[i]) for f, i in terms if (f, i) not in extrema), offset)
        if not extrema:
            if not is_nested:
                return offset
            nested.append(offset)
            return offset / scales[len(nested) - 1] if scales else offset
        total: Any = sum((f(values[i]) for f, i in extrema), offset)
        (apply, index), *others = extrema
        (name, producer), shape = get_operation(index, jnp.floating), avals[index].shape
        params = dict(producer.params)
        axes = (params["dimension"],) if name == "sort" else params.get("axes", ())

        def apply_alternatives(operand: Any) -> Any:
            """The alternatives get a first axis, against which the other terms broadcast."""

            def apply_row(row: Any) -> Any:
                row = jnp.expand_dims(row, axes) if name == "sort" else row
                return jnp.broadcast_to(apply(jnp.broadcast_to(row, shape)), total.shape)

            rows = jnp.moveaxis(operand, axes, range(len(axes)))
            return jax.vmap(apply_row)(jax.lax.collapse(rows, 0, len(axes)))

        parts = [[(apply_alternatives, each), *others] for each in producer.operands]
        margins = jnp.concatenate([compute_sum(part, offset, True) for part in parts])
        slope = jnp.broadcast_to(apply(jnp.ones_like(values[index])), total.shape)
        if name == "sort":  # An order statistic of the operand is one of the margins too.
            ranks = apply(jax.lax.broadcasted_iota(slope.dtype, shape, *axes))
            ranks = jnp.rint(ranks / jnp.where(slope, slope, 1)).astype(int)
            ranks = jnp.where(slope > 0, ranks, len(margins) - 1 - ranks)
            margin = jnp.take_along_axis(jnp.sort(margins, 0), ranks[None], 0)[0]
        else:  # Two masked elements, as in `where(mask, x, -inf).max()`, have a difference of NaN.
            is_maximum = slope * _EXTREMA[name] > 0
            margin = jnp.where(is_maximum, jnp.nanmax(margins, 0), jnp.nanmin(margins, 0))
        return jnp.where(jnp.isnan(total), total, margin)

    def compute_margin(index: int, is_nested: bool = True) -> jax.Array:
        if jnp.issubdtype(avals[index].dtype, jnp.floating):
            return compute_sum([(jnp.positive, index)], 0, is_nested).astype(float)
        name, producer = get_operation(index)
        if name in _SIGNS and jnp.issubdtype(avals[producer.operands[0]].dtype, jnp.floating):
            larger, smaller = producer.operands[:: _SIGNS[name]]
            return compute_sum([(jnp.positive, larger), (jnp.negative, smaller)], 0, is_nested)
        if name in _CONNECTIVES:
            return _CONNECTIVES[name](*map(compute_margin, producer.operands))
        if name in _REDUCTIONS:
            axes = dict(producer.params)["axes"]
            return _REDUCTIONS[name](compute_margin(producer.operands[0]), axes)
        if name in _MOVEMENTS:
            margins = map(compute_margin, producer.operands)
            return producer.primitive.bind(*margins, **dict(producer.params))
        value = values[index]
        return jnp.where(value, 1.0, -1.0) if value.dtype == bool else value.astype(float)

    def split_conjunction(index: int) -> list[jax.Array]:
        """Keep conditions that must all hold apart, since their units may differ."""
        name, producer = get_operation(index)
        if name in {"and", "reduce_and", *_MOVEMENTS}:
            return [*itertools.chain(*map(split_conjunction, producer.operands))]
        return [compute_margin(index, is_nested=False).ravel()]

    holds = jnp.stack([(values[index] > 0).all() for index in program.outputs]).all()
    margins = jnp.concatenate([*itertools.chain(*map(split_conjunction, program.outputs))])
    return Margins(holds, margins, nested)
