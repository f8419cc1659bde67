"""Final rewrites of a graph for JAX, which make regressions as fast as handwritten ones."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
import pytensor.scalar as ps
import pytensor.tensor
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import node_rewriter, out2in
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All, Dot

pt: Any = pytensor.tensor  # Its decorated operations are typed as returning None.


class _MatrixVector(Op):
    """PyTensor's product makes the vector a column, which `vmap` turns into slow transposes."""

    def make_node(self, *inputs: Any) -> Apply:
        *operands, like = inputs
        return Apply(self, operands, [like.type()])

    def perform(self, node: Any, inputs: Any, output_storage: Any) -> None:
        output_storage[0][0] = inputs[0] @ inputs[1]


cast(Any, jax_funcify).register(_MatrixVector)(lambda *_, **__: jnp.matmul)


@node_rewriter([DimShuffle])
def _use_matrix_vector_product(_: Any, node: Any) -> list[Any] | None:
    product = node.inputs[0].owner
    if node.op.new_order != (0,) or product is None or not isinstance(product.op, Dot):
        return None
    matrix, column = product.inputs
    return [_MatrixVector()(matrix, column.dimshuffle(0), node.outputs[0])]


@node_rewriter([All])
def _remove_sigmoid_bound_check(_: Any, node: Any) -> list[Any] | None:
    if node.outputs[0].ndim or not _has_scalar_op(node.inputs[0], ps.LE):
        return None
    value, bound = node.inputs[0].owner.inputs
    at_least_one = isinstance(bound, Constant) and (bound.data >= 1).all()
    return [pt.constant(np.True_)] if at_least_one and _has_scalar_op(value, ps.Sigmoid) else None


@node_rewriter([pt.switch])
def _merge_softplus_branches(_: Any, node: Any) -> list[Any] | None:
    """switch(c, −softplus(−x), −softplus(x)) is −softplus(±x)."""
    condition, *branches = node.inputs
    for kind in (ps.Neg, ps.Softplus):
        if not all(_has_scalar_op(branch, kind) for branch in branches):
            return None
        branches = [branch.owner.inputs[0] for branch in branches]
    minus, plus = branches
    if _has_scalar_op(minus, ps.Neg) and minus.owner.inputs[0] is plus:
        return [-pt.softplus(pt.switch(condition, -1, 1).astype(plus.dtype) * plus)]
    return [-pt.softplus(pt.switch(condition, minus, plus))]


def _has_scalar_op(variable: Any, kind: type) -> bool:
    return isinstance(getattr(getattr(variable.owner, "op", None), "scalar_op", None), kind)


PERFORMANCE_REWRITES = out2in(
    _use_matrix_vector_product, _remove_sigmoid_bound_check, _merge_softplus_branches
)
