"""Summarize the observed data of a model."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ..._core.observations import ObservationSummary, ObservedArray, summarize_arrays

if TYPE_CHECKING:
    from .compilation import CompiledModel
    from .target import PyMCTarget

type _Reader = Callable[[list[Any]], ObservationSummary | None]

_READERS = weakref.WeakKeyDictionary["CompiledModel", _Reader]()


def summarize_observations(target: "PyMCTarget") -> ObservationSummary | None:
    """Summarize the observed variables, with the target's values of the `pm.Data`."""
    if target.compiled not in _READERS:
        _READERS[target.compiled] = _build_reader(target.compiled)
    return _READERS[target.compiled](target.data)


def _build_reader(compiled: "CompiledModel") -> _Reader:
    """Return a function of the traced data. It compiles only if a graph computes observations."""
    from pytensor.graph.basic import Constant

    from .program import Program

    model, fixed = compiled.graphs.model, compiled._fixed
    sources = list(map(_strip_conversions, compiled.graphs.observed.values()))
    variables = [variable for variable, _ in compiled.traced]
    is_complete = all(_is_indicator(potential, model) for potential in model.potentials)
    computed = [source for source in sources if source.owner is not None]
    program = Program(computed, None, compiled.traced, fixed) if computed else None
    fixed = fixed | {source: source.data for source in sources if isinstance(source, Constant)}

    def summarize_data(data: list[Any]) -> ObservationSummary | None:
        values = fixed | dict(zip(variables, data, strict=True))
        if program is not None:
            values |= zip(computed, program(jax.random.key(0), data), strict=True)
        arrays = [values[source] for source in sources]
        dense = [x for x in arrays if isinstance(x, jax.Array | np.ndarray | np.generic)]
        is_dense = len(dense) == len(arrays)
        return summarize_arrays(list(map(ObservedArray, dense)), is_complete and is_dense)

    return summarize_data


def _strip_conversions(variable: Any) -> Any:
    """Return a variable without the casts and changes of axes that PyMC adds to `observed`."""
    from pytensor.scalar.basic import Cast
    from pytensor.tensor.elemwise import DimShuffle
    from pytensor.xtensor.basic import TensorFromXTensor, XTensorFromTensor
    from pytensor.xtensor.shape import Transpose

    conversions = Cast, DimShuffle, TensorFromXTensor, XTensorFromTensor, Transpose
    while (node := variable.owner) and isinstance(
        getattr(node.op, "scalar_op", node.op), conversions
    ):
        variable = node.inputs[0]
    return variable


def _is_indicator(potential: Any, model: Any) -> bool:
    """Return whether a potential depends on the free variables, and only through booleans.

    Any other may hold data or a Jacobian.
    """
    from pytensor.graph.traversal import ancestors

    free, variables = set(model.free_RVs), list(ancestors([potential]))
    booleans = [variable for variable in variables if getattr(variable, "dtype", "") == "bool"]
    return not free.isdisjoint(variables) and free.isdisjoint(ancestors([potential], booleans))
