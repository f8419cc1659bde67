"""Find the variables whose prior has no finite integral, and describe that prior's form."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_context

from ..._backend.dispatch import is_traced, jit
from ..._backend.traced_function import TracedFunction, trace_function
from .structure import Support, Term

if TYPE_CHECKING:
    from .target import StructuredTarget

# The distances along each ray, on the unconstrained scale. The last exceeds any prior's scale.
RADII = 2.0 ** np.arange(31)
# In nats for each element. A ray ends where the log Jacobian has changed by more, before a
# constrained value rounds onto its bound.
MAX_LOG_JACOBIAN = 34.0
# Rays follow the diagonal, and the axes of this many elements.
MAX_AXES = 8
# Indicators are tested along this many random directions, and the same sorted both ways, since an
# order or a sign restriction may exclude every axis and the diagonal.
NUM_RANDOM_DIRECTIONS = 64
# In nats. The mass of successive shells must fall by more than rounding could explain.
MIN_DECAY = 0.01
# The unconstrained values at which the description quotes the terms on a variable.
QUOTED_VALUES = (-1.0, 0.5, 2.0)


def find_improper_priors(
    target: StructuredTarget, terms: list[Term]
) -> tuple[dict[str, str], list[Term]]:
    """Return a description of each improper prior, and the prior terms that are part of none."""
    structure = target.prior_structure
    supports = {**structure.flat, **structure.custom}
    improper = {
        name
        for name, support in supports.items()
        if not support.is_bounded and not _is_integrable(target, name, terms)
    }
    improper -= {name for name in improper if _is_bounded(target, name, improper, terms)}
    # A factor on an improper variable has an arbitrary constant, which its other variables share.
    factors = [term for term in terms if not term.is_density]
    for _ in factors:
        for term in factors:
            if term.smooth_variables & improper:
                improper |= term.smooth_variables & structure.flat.keys()
    absorbed = [
        term
        for term in terms
        if term.smooth_variables & improper or (term.variables and term.variables <= improper)
    ]
    descriptions = {
        name: _describe_prior(target, name, support, absorbed)
        for name, support in supports.items()
        if name in improper
    }
    return descriptions, [term for term in terms if term not in absorbed]


def _is_integrable(target: StructuredTarget, name: str, terms: list[Term]) -> bool:
    """Return whether the mass decays along rays in one variable, with the others held fixed."""
    names = {term.name for term in terms if name in term.smooth_variables}
    if not names and name in target.prior_structure.flat:
        return False
    directions = _build_directions(math.prod(target.unconstrained_shapes[name]))
    return _has_decay(target, [name], {name, *names}, directions[:, None] * RADII[:, None])


def _is_bounded(target: StructuredTarget, name: str, improper: set[str], terms: list[Term]) -> bool:
    """Return whether indicators make a variable integrable, with the `improper` ones they read."""
    indicators = [term for term in terms if name in term.variables - term.smooth_variables]
    if not indicators:
        return False
    shapes = target.unconstrained_shapes
    variables = [other for other in shapes if any(other in term.variables for term in indicators)]
    moved = improper.intersection(variables)
    sizes = [math.prod(shapes[other]) for other in variables]
    is_moved = np.repeat([other in moved for other in variables], sizes)
    normals = np.random.default_rng(0).normal(size=(NUM_RANDOM_DIRECTIONS, sum(sizes)))
    # The offsets give sorted rows of one sign too.
    ascending = np.sort(normals) + 4 * normals[:, :1]
    directions = np.vstack([_build_directions(sum(sizes)), normals, ascending, ascending[:, ::-1]])
    directions = directions[directions[:, is_moved].any(1)]
    lengths = np.abs(directions[:, is_moved]).max(1)[:, None, None]
    rays = directions[:, None] * np.where(is_moved, RADII[:, None] / lengths, 1)
    names = {term.name for term in terms if term in indicators or term.smooth_variables & moved}
    return _has_decay(target, variables, moved | names, rays)


def _build_directions(size: int) -> np.ndarray:
    axes = np.arange(size) == np.linspace(0, size - 1, min(size, MAX_AXES)).round()[:, None]
    directions = np.concatenate([axes, np.ones((1, size))])
    return np.concatenate([directions, -directions])


def _has_decay(
    target: StructuredTarget, variables: list[str], names: set[str], rays: np.ndarray
) -> bool:
    """Return whether the mass of the parts in `names` decays at the end of every ray."""
    log_density, log_jacobian = _evaluate_rows(target, variables, names, rays)
    # A dependent variable's bounds may add to the Jacobian, so the first two radii always count.
    limit = MAX_LOG_JACOBIAN * np.count_nonzero(rays[:, :1], axis=2)
    is_resolved = np.abs(log_jacobian - log_jacobian[:, :1]) < limit
    last = np.maximum(is_resolved.cumprod(1).sum(1) - 1, 1)
    inner, outer = (log_density[np.arange(len(rays)), index] for index in (last - 1, last))
    return not np.any((outer > -np.inf) & (outer + math.log(2) > inner - MIN_DECAY))


def _describe_prior(
    target: StructuredTarget, name: str, support: Support, terms: list[Term]
) -> str:
    size = math.prod(target.unconstrained_shapes[name])
    form = f"{support.name}, size {size}"
    names = {term.name for term in terms if name in term.variables}
    if not names and name in target.prior_structure.flat:
        return f"flat, {form}"
    names |= {name} & target.prior_structure.custom.keys()
    rows = np.outer(QUOTED_VALUES, np.arange(1, size + 1))
    values = ", ".join(f"{value:z.3f}" for value in _evaluate_rows(target, [name], names, rows)[0])
    return f"{form}, log density {values} at fixed points"


def _evaluate_rows(
    target: StructuredTarget, variables: list[str], names: set[str], rows: np.ndarray
) -> Any:
    """Return these parts and the log Jacobian at flat values of `variables`, as NumPy arrays."""

    def evaluate(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        position = target.fill_position(0.0)
        ends = np.cumsum([position[name].size for name in variables])
        for name, part in zip(variables, jnp.split(row, ends[:-1]), strict=True):
            position[name] = part.reshape(position[name].shape)
        return target.evaluate_parts(position, frozenset(names)), target.constrain(position)[1]

    function = trace_function(evaluate, jax.ShapeDtypeStruct(rows.shape[-1:], float))
    # The result is static, so under a trace every unknown argument stands at 1.
    arrays = [np.ones(x.shape, x.dtype) if is_traced(x) else x for x in function.arrays]
    with eval_context():
        flat_rows = rows.reshape(-1, rows.shape[-1])
        results = _map_rows(dataclasses.replace(function, arrays=arrays), flat_rows)
        return [np.asarray(result).reshape(rows.shape[:-1]) for result in results]


@jit()
def _map_rows(function: TracedFunction, rows: np.ndarray) -> Any:
    return jax.vmap(function)(jnp.asarray(rows, float))
