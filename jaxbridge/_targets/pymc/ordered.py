"""The prior mass of the ordered region, by which PyMC does not normalize an ordered prior."""

import math
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors

# Quantiles in the quadrature grid, and the largest change of the log mass on halving the grid. The
# trapezoid rule's error is a third of that change. Heuristics that keep it far below a typical se.
GRID_SIZE, QUADRATURE_TOLERANCE = 8000, 1e-4


def flatten_transform(transform: Any) -> list[Any]:
    """Return the transforms that a chain is made of, in the order of `forward`."""
    if hasattr(transform, "transform_list"):
        return [step for part in transform.transform_list for step in flatten_transform(part)]
    return [] if transform is None else [transform]


def get_ordered_transform(transform: Any) -> Any:
    """Return the `Ordered` transform that a chain ends on, or None."""
    last = flatten_transform(transform)[-1:]
    return last[0] if last and isinstance(last[0], pm.distributions.transforms.Ordered) else None


def is_exchangeable(rv: Any) -> bool:
    """Return whether the elements along the last axis are independent, with equal parameters."""

    def is_shared(parameter: Any) -> bool:
        if isinstance(parameter, Constant) and parameter.data.ndim:
            return bool(np.all(parameter.data == parameter.data[..., :1]))
        return all(parameter.type.broadcastable[-1:])

    op = rv.owner.op
    if isinstance(
        op, TruncatedRV
    ):  # It has no signature. Its inputs start with a generator and size.
        return all(is_shared(part) for part in rv.owner.inputs[2:] if hasattr(part, "ndim"))
    return op.ndim_supp == 0 and all(map(is_shared, op.dist_params(rv.owner)))


def compute_log_mass(model: Any, rv: Any, draws: np.ndarray) -> float:
    """Return the log prior probability that a variable is in order, given draws of it."""
    *batch_shape, num_elements = draws.shape[1:]
    if is_exchangeable(rv):
        return -math.prod(batch_shape) * math.lgamma(num_elements + 1)
    transform = model.rvs_to_transforms[rv]
    if (
        rv.owner.op.ndim_supp != 0
        or not {*model.basic_RVs, *model.data_vars}.isdisjoint(ancestors(rv.owner.inputs))
        or not {step.name for step in flatten_transform(transform)[:-1]} <= {"log", "logodds"}
    ):
        raise _make_error(
            rv, "its elements are neither exchangeable nor independent with fixed priors"
        )

    grid = np.quantile(draws, np.linspace(0, 1, GRID_SIZE)).reshape(-1, *[1] * rv.ndim)
    try:
        log_cdf = pm.logcdf(rv, grid, warn_rvs=False).eval(mode="FAST_COMPILE")
    except NotImplementedError:
        raise _make_error(rv, "its distribution has no logcdf for computing the constant") from None
    cdf = np.broadcast_to(np.exp(np.asarray(log_cdf)), (GRID_SIZE, *batch_shape, num_elements))
    cdf = np.concatenate([np.zeros_like(cdf[:1]), cdf, np.ones_like(cdf[:1])])
    cdf = cdf if get_ordered_transform(transform).ascending else cdf[..., ::-1]
    fine = _integrate_log_mass(cdf)
    coarse = _integrate_log_mass(np.concatenate([cdf[:-1:2], cdf[-1:]]))
    if not abs(fine - coarse) < QUADRATURE_TOLERANCE:
        raise _make_error(rv, "the remaining mass is too small for the quadrature to converge")
    return fine + (fine - coarse) / 3  # Richardson's extrapolation


def _integrate_log_mass(cdf: np.ndarray) -> float:
    """Integrate P(x₁ < … < xₖ ≤ t) = ∫ P(x₁ < … < xₖ₋₁ ≤ s) dFₖ(s), from (grid, ..., k)."""
    probability = np.ones(cdf.shape[:-1])
    for increments in np.moveaxis(np.diff(cdf, axis=0), -1, 0):
        probability[1:] = np.cumsum(increments * (probability[1:] + probability[:-1]) / 2, axis=0)
        probability[0] = 0
    return float(np.log(probability[-1]).sum())


def _make_error(rv: Any, reason: str) -> ValueError:
    return ValueError(
        f"The ordered transform cuts off part of the prior of {rv.name}, so that it does not "
        f"integrate to 1, and {reason}. Give all elements the same prior, or "
        "build the vector from positive increments, or write the density with an "
        "ordered pm.Flat and pm.Potential."
    )
