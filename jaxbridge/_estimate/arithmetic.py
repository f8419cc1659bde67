"""Estimates from the user's numbers: a logml that was computed elsewhere, or a shift of one."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._backend.dispatch import get_array_module, is_traced, stop_gradient
from .._core.status import Status
from .._numerics.rounding import compute_rounding_std
from .result import Result, preserve_float64

if TYPE_CHECKING:
    from . import Estimate


def read_numbers(value: Any, name: str, expected: str = "a number", remedy: str = "") -> Any:
    """Return a float array. A single concrete number must be finite."""
    is_container = isinstance(value, Mapping | Result)
    array = np.asarray(None) if is_container else get_array_module(value).asarray(value)
    if array.dtype.kind not in "fiu":
        message = f"{name} must be {expected}, but has the type {type(value).__name__}. {remedy}"
        raise TypeError(message.strip())
    if not (is_traced(array) or array.ndim or np.isfinite(array)):
        raise ValueError(f"{name} is {array}. It must be finite.")
    return array.astype(float)


def build_from_logml(estimate_type: type["Estimate"], logml: Any, se: Any) -> "Estimate":
    """Return an estimate with no evaluations. An invalid batch element gets NaN and a status."""
    xp = get_array_module((logml, se))
    logml, se = xp.broadcast_arrays(read_numbers(logml, "logml"), read_numbers(se, "se"))
    is_valid = xp.isfinite(logml) & xp.isfinite(se) & (se >= 0)
    if not (is_traced(is_valid) or is_valid.ndim or is_valid):
        raise ValueError(f"se is {se}. Pass the standard error of logml, which is >= 0.")
    logml, se = xp.where(is_valid, logml, xp.nan), xp.where(is_valid, se, xp.nan)
    code = xp.where(is_valid, Status.OK.value, Status.NONFINITE_DENSITY.value).astype(np.int32)
    counts, zeros = xp.zeros_like(code), xp.zeros_like(se)
    estimate = estimate_type(logml, se, code, counts, counts, zeros, zeros, method="external")
    return preserve_float64(estimate)


def shift_estimate[Tree: Estimate](estimate: Tree, constant: Any, sign: int) -> Tree:
    """Return the estimate of the density times exp(sign × constant). Batches broadcast."""
    remedy = "To compare two estimates, call jb.bayes_factor(a, b)."
    constant = sign * read_numbers(constant, "The constant that shifts an Estimate", remedy=remedy)
    xp = get_array_module((estimate, constant))
    ndim, shape = np.ndim(estimate.logml), np.shape(estimate.logml)
    if (batch_shape := np.broadcast_shapes(shape, constant.shape)) != shape:
        estimate = jax.tree.map(
            lambda leaf: xp.broadcast_to(leaf, batch_shape + np.shape(leaf)[ndim:]), estimate
        )
    constant = xp.where(xp.isfinite(constant), constant, xp.nan)

    def add_constant(values: Any) -> Any:
        trailing_axes = (None,) * (np.ndim(values) - len(batch_shape))
        return xp.asarray(values, float) + constant[..., *trailing_axes]

    def shift_fields(record: Any, *names: str) -> dict[str, Any]:
        return jax.tree.map(add_constant, {name: getattr(record, name) for name in names})

    logml, se = add_constant(estimate.logml), estimate.se
    if logml.dtype != np.float64:
        se = xp.asarray(se, float)
        rounding = compute_rounding_std(logml, se, np.finfo(logml.dtype).eps)
        se = xp.hypot(se, stop_gradient(rounding))
    summary, kept, observations = estimate.summary, estimate.kept, estimate.observations
    ratios = shift_fields(summary, "log_ratio_draws", "log_ratio_proposals", "path")
    if kept is not None:
        kept = kept._replace(
            **shift_fields(kept, "log_density_at_draws", "log_density_at_proposals")
        )
    if observations is not None:
        observations = observations._replace(is_transformed=np.ones(batch_shape, bool))
    fields = {"summary": dataclasses.replace(summary, **ratios), "observations": observations}
    return preserve_float64(dataclasses.replace(estimate, logml=logml, se=se, kept=kept, **fields))
