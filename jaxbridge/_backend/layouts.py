"""Keep the arrays around a gather or a scatter in the axis order that XLA gives them.

`vmap` turns `effects[group]` into an array of (point, observation), but XLA's CPU back end gathers
and scatters rows of (observation, point). The loops between them then read with a stride, and are
not vectorised. Here each operation on that shape is applied to transposed operands instead. XLA
cancels the transposes between consecutive operations.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from .private_api import Jaxpr, jaxprs_in_params

type AxisOrders = dict[tuple[int, ...], tuple[int, ...]]
"""For a shape, its axes from major to minor."""

_MIN_ROW_BYTES = 32
"""A shorter gathered row does not fill a vector register."""
_MIN_NUM_ROWS = 1024
"""With fewer observations, lowering the transposes takes longer than the strided reads do."""
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}
_ELEMENTWISE = {"add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp"}
_ELEMENTWISE |= {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite", "select_n"}
_ELEMENTWISE |= {"square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p"}
_ELEMENTWISE |= {"logistic", "tanh", "sin", "cos", "erf", "erfc", "lgamma", "digamma"}
_ELEMENTWISE |= {"convert_element_type", "copy", "stop_gradient"}


def select_axis_orders(jaxpr: Jaxpr) -> AxisOrders:
    """Put the indexed axes first, in the shapes that are gathered or scattered at any depth."""
    orders: AxisOrders = {}
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "gather":
            orders |= _order_axes(equation.outvars[0], params["dimension_numbers"].offset_dims)
        elif name == "scatter-add":
            window_axes = params["dimension_numbers"].update_window_dims
            orders |= _order_axes(equation.invars[2], window_axes)
        elif name != "isolated_call":
            for body in jaxprs_in_params(params):
                orders |= select_axis_orders(body)
    return orders


def _order_axes(variable: Any, row_axes: tuple[int, ...]) -> AxisOrders:
    """Return the order of a shape, and of what remains after a sum over its trailing row axes."""
    shape = variable.aval.shape
    indexed_axes = [axis for axis in range(len(shape)) if axis not in row_axes]
    leading_axes = [axis for axis in row_axes if axis < max(indexed_axes, default=0)]
    num_rows, row_size = (math.prod(shape[i] for i in x) for x in (indexed_axes, leading_axes))
    if num_rows < _MIN_NUM_ROWS or row_size * variable.aval.dtype.itemsize < _MIN_ROW_BYTES:
        return {}
    order = (*indexed_axes, *row_axes)
    return {shape[:rank]: order[:rank] for rank in range(indexed_axes[-1] + 1, len(shape) + 1)}


def get_axis_order(equation: Any, orders: AxisOrders) -> tuple[int, ...] | None:
    """Return the order in which `apply_transposed` should evaluate an equation, if any."""
    if equation.primitive.name in _REDUCTIONS:
        return orders.get(equation.invars[0].aval.shape)
    if equation.primitive.name in _ELEMENTWISE:
        return orders.get(equation.outvars[0].aval.shape)
    return None


def apply_transposed(
    function: Callable[..., jax.Array], order: tuple[int, ...], *operands: Any, **params: Any
) -> jax.Array:
    """Return `function(*operands, **params)`, computed with the operands' axes in this order."""
    transposed = [lax.transpose(x, order) if np.ndim(x) else x for x in operands]
    reduced_axes = params.get("axes", ())
    if reduced_axes:
        params["axes"] = tuple(sorted(map(order.index, reduced_axes)))
    result_order = [axis for axis in order if axis not in reduced_axes]
    return lax.transpose(function(*transposed, **params), np.argsort(result_order).tolist())
