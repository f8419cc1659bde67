"""Find what each variable and potential of a model depends on, from the model's graph."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Constant
from pytensor.link.jax.ops import JAXOp
from pytensor.tensor.basic import Alloc
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor
from pytensor.tensor.variable import TensorConstant

from ..._backend import private_models
from ..._backend.dependence import Flow
from ..normalization.structure import (
    PriorStructure,
    Source,
    Support,
    Term,
    classify_value,
    is_observed_extreme,
)
from . import validation
from .ordered import flatten_transform, get_ordered_transform, is_exchangeable

_ROUNDING_OPS = (ps.Floor, ps.Ceil, ps.Sign, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero)
_SUPPORTS = {
    (): Support.from_bounds(-np.inf, np.inf),
    ("log",): Support.from_bounds(0, np.inf),
    ("logodds",): Support.from_bounds(0, 1),
    ("log", "ordered"): Support("positive ordered"),
}
_BOUNDED_TRANSFORMS = {"logodds", "simplex", "circular"}


def find_structure(
    model: Any,
    data: Mapping[Any, Any],
    narrowing: list[str],
    included_log_mass: Mapping[str, float],
) -> PriorStructure:
    """Return the structure of the prior, given the value of each shared variable."""
    variables, transforms = model.free_RVs, model.rvs_to_transforms
    sources = {rv: _find_sources(model, rv.owner.inputs) for rv in variables}
    flat = list(filter(validation.is_improper, variables))
    custom = list(filter(private_models.lacks_random_method, variables))
    parents = {
        rv.name: frozenset(part.name for part in variables if part in sources[rv])
        for rv in variables
    }
    structure = PriorStructure(parents=parents)
    # A transform in `narrowing` may cover the prior for some data, and not for other data.
    with_data = {rv.name for rv in variables if not data.keys().isdisjoint(sources[rv])}
    unverified = [
        rv.name
        for rv in variables
        if not (rv in flat or rv in custom or get_ordered_transform(transforms[rv]))
        and (
            not validation.is_plain(rv)
            or (rv.name in narrowing and with_data & structure.find_ancestors([rv.name]))
        )
    ]
    return structure._replace(
        terms=tuple(_describe_potential(model, data, term) for term in model.potentials),
        flat={rv.name: _describe_support(rv, transforms[rv]) for rv in flat},
        custom={rv.name: _describe_support(rv, transforms[rv]) for rv in custom},
        imputed=frozenset(rv.name for rv in variables if validation.is_partly_observed(rv)),
        unsampled=frozenset(name for name in included_log_mass if not is_exchangeable(model[name])),
        unverified={name: name for name in unverified},
        included_log_mass=included_log_mass,
        has_observations=bool(model.observed_RVs),
    )


def _describe_potential(model: Any, data: Mapping[Any, Any], potential: Any) -> Term:
    flows = _find_sources(model, [potential])
    variables = {rv.name: flows[rv] for rv in model.free_RVs if rv in flows}
    smooth = frozenset(name for name, flow in variables.items() if flow >= Flow.SMOOTH)
    is_indicator = bool(variables) and not smooth
    values = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    observed = {*model.observed_RVs, *(data.keys() & _find_sources(model, values))}
    arrays = _read_constants(data, _find_sources(model, values))
    sources = [Source.LITERAL]
    for part, flow in flows.items():
        if part in observed:
            sources.append(Source.OBSERVED)
        elif is_indicator and flow is Flow.INDEX:
            continue
        elif part.owner is not None and _is_opaque(part.owner.op):
            sources.append(Source.ARRAY)
        elif part in data:
            sources.append(classify_value(data[part], is_indicator))
        elif isinstance(part, Constant) and np.size(part.data) > 1:
            sources.append(classify_value(part.data, is_indicator))
    bounds = _read_constants(data, [part for part, flow in flows.items() if flow is Flow.STEP])
    if is_indicator and any(is_observed_extreme(bound, arrays) for bound in bounds):
        sources.append(Source.ARRAY)
    return Term(potential.name, frozenset(variables), smooth, max(sources))


def _read_constants(data: Mapping[Any, Any], parts: Collection[Any]) -> list[Any]:
    """Return the values of the data containers and the constant tensors among `parts`."""
    shared = [data[part] for part in parts if part in data]
    return shared + [part.data for part in parts if isinstance(part, TensorConstant)]


def _find_sources(model: Any, outputs: list[Any]) -> dict[Any, Flow]:
    """Return the nodes from whose values these are computed, back to the model's variables."""
    blockers, flows = set(model.basic_RVs), dict[Any, Flow]()
    pending = [(output, Flow.SMOOTH) for output in outputs]
    while pending:
        variable, flow = pending.pop()
        if not getattr(variable.type, "dtype", "float").startswith("float"):
            flow = min(flow, Flow.STEP)
        if flows.get(variable, 0) < flow:
            flows[variable] = flow
            if variable.owner is not None and variable not in blockers:
                pending += ((part, min(flow, limit)) for part, limit in _get_inputs(variable.owner))
    return flows


def _is_opaque(op: Any) -> bool:
    """Return whether an `Op` runs the user's own code, which may hold the data."""
    is_builtin = type(op).__module__.startswith(("pymc.", "pytensor."))
    return isinstance(op, FromFunctionOp | JAXOp) or not (
        is_builtin or isinstance(op, RNGConsumerOp)
    )


def _get_inputs(node: Any) -> Iterator[tuple[Any, Flow]]:
    """Yield the inputs of a node, except those that only give a shape."""
    op, scalar_op = node.op, getattr(node.op, "scalar_op", None)
    for index, part in enumerate(node.inputs):
        if isinstance(op, Shape | Shape_i) or (isinstance(scalar_op, ps.Second) and not index):
            continue
        if isinstance(op, AdvancedSubtensor) and index:
            yield part, Flow.INDEX
        elif not (isinstance(op, Alloc | Reshape | SpecifyShape) and index):
            yield part, Flow.STEP if isinstance(scalar_op, _ROUNDING_OPS) else Flow.SMOOTH


def _describe_support(rv: Any, transform: Any) -> Support:
    steps = flatten_transform(transform)
    names = tuple(step.name for step in steps)
    has_both_bounds = any(
        all(bound is not None for bound in step.args_fn(*rv.owner.inputs))
        for step in steps
        if hasattr(step, "args_fn")
    )
    is_bounded = has_both_bounds or not _BOUNDED_TRANSFORMS.isdisjoint(names)
    return _SUPPORTS.get(names) or Support(" ".join(names), is_bounded)
