"""A summary of a model's observed values, of a fixed size, and the test that two differ.

A checksum detects a change in one value, however many there are. It also detects rounding, so where
checksums differ, the number of changed values and their moments tell rounding from other data.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._backend.arrays import use_numpy, xp
from .._backend.dispatch import is_traced, jit, stop_gradient
from .._backend.isolation import call_isolated

_FLOAT32 = np.finfo(np.float32)
_NUM_HASH_BITS = 16
"""A change of one value leaves the checksum as it is with probability 2⁻¹⁶."""
_COUNT_MARGIN = 4
"""The estimated number of changed values is too low by this factor with probability 0.001, since
it is a mean of 16 squares."""
_MIN_RELATIVE_MAGNITUDE = 1e-12
"""A value under this fraction of the largest is 0: it is what float64 leaves of a cancellation."""
_MIN_ROUNDED_FRACTION = 1e-3
"""A heuristic: a transform that is computed in another way changes the last bits of none of the
non-integer values, or of more than this fraction."""
_MEAN_RTOL, _STD_RTOL = 1e-6, 1e-4
"""How far rounding may move a value, relative to the mean (8 float32 epsilons) and to the standard
deviation (800, for data that were centered in float32 on a mean of that many deviations)."""


class ObservationSummary(NamedTuple):
    """A summary of the observed values, rounded to float32, that ignores their order."""

    num_values: Any
    num_fractional: Any
    """How many are not integers. Only those can have been rounded."""
    checksum: Any
    """For each bit of a hash, the number of values that set it."""
    moments: Any
    """The mean, the standard deviation, the mean absolute deviation and the upper semideviation."""
    is_complete: Any
    """False if the model may have further data, such as in a factor."""
    is_transformed: Any = np.False_
    """Whether the user added a log Jacobian, so that logml is that of other values."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ObservedArray:
    """The values of one site. They count once for each element of `shape` that every mask keeps."""

    values: Any
    masks: tuple[Any, ...] = ()
    shape: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})


def summarize_arrays(
    arrays: Sequence[ObservedArray], is_complete: bool
) -> ObservationSummary | None:
    """Return the summary of all the arrays, or None if nothing is known of the data."""
    if not (arrays or is_complete):
        return None
    if is_traced(arrays):
        return _summarize_traced(stop_gradient(arrays), np.bool_(is_complete))
    with use_numpy():
        return _compute_summary(arrays, np.bool_(is_complete))


@jit()
def _summarize_traced(arrays: Sequence[ObservedArray], is_complete: Any) -> ObservationSummary:
    return call_isolated(_compute_summary, arrays, is_complete, x64=True)


def _compute_summary(arrays: Sequence[ObservedArray], is_complete: Any) -> ObservationSummary:
    values = xp.concatenate([xp.zeros(0, np.float32), *map(_flatten_array, arrays)])
    is_observed = ~xp.isnan(values)
    cutoff = _MIN_RELATIVE_MAGNITUDE * xp.abs(values).max(initial=0, where=xp.isfinite(values))
    values = xp.nan_to_num(xp.where(xp.abs(values) > cutoff, values, 0))
    num_values = is_observed.sum(dtype=np.int32)

    def compute_mean(terms: jax.Array) -> jax.Array:
        return terms.sum(where=is_observed, dtype=np.float64) / xp.maximum(num_values, 1)

    mean = compute_mean(values)
    deviations = values.astype(np.float64) - mean
    std, upper = (xp.sqrt(compute_mean(x * x)) for x in (deviations, xp.maximum(deviations, 0)))
    moments = xp.stack([mean, std, compute_mean(xp.abs(deviations)), upper]).astype(np.float32)
    bits = (_hash_values(values) >> np.arange(_NUM_HASH_BITS, dtype=np.uint16)[:, None]) & 1
    num_fractional = (values != xp.round(values)).sum(dtype=np.int32)
    checksum = bits.sum(1, dtype=np.int32)
    return ObservationSummary(num_values, num_fractional, checksum, moments, is_complete)


def _flatten_array(array: ObservedArray) -> jax.Array:
    """Return a float32 vector, with NaN for each masked value."""
    values = xp.asarray(array.values).astype(np.float32)
    for mask in (*array.masks, np.broadcast_to(True, array.shape)):
        values = xp.where(xp.asarray(mask), values, np.float32(np.nan))
    return values.ravel()


def _hash_values(values: jax.Array) -> jax.Array:
    """Apply the finalizer of Appleby's MurmurHash3. It maps 0, and so a masked value, to 0."""
    bits = values.view(np.uint32)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return (bits ^ (bits >> 16)).astype(np.uint16)


def has_different_count(reference: ObservationSummary, other: ObservationSummary) -> jax.Array:
    """Return whether the numbers of values are known to differ. Incomplete ones are too low."""
    excess = other.num_values - reference.num_values
    return (reference.is_complete & (excess > 0)) | (other.is_complete & (excess < 0))


def has_different_values(reference: ObservationSummary, other: ObservationSummary) -> jax.Array:
    """Return whether as many values are known to differ by more than rounding."""
    is_known = reference.is_complete & other.is_complete
    is_known &= ~(reference.is_transformed | other.is_transformed)
    # Each changed value adds -1, 0 or 1 to each count, with variance 1/2 (Alon, Matias and Szegedy
    # 1999). Ties raise this estimate, which errs towards accepting.
    num_changed = 2 * xp.square((other.checksum - reference.checksum).astype(float)).mean(-1)
    counts = reference.num_fractional, other.num_fractional
    is_exact = xp.maximum(*counts) == 0
    is_isolated = num_changed < _MIN_ROUNDED_FRACTION * xp.minimum(*counts)

    moments = xp.abs(reference.moments)
    mean, std = moments[..., :1], moments[..., 1:2]
    max_changed = _COUNT_MARGIN * num_changed
    fraction = xp.minimum(max_changed / xp.maximum(reference.num_values, 1), 1)[..., None]
    tolerance = fraction * (_MEAN_RTOL * mean + _STD_RTOL * std) + _FLOAT32.eps * (moments + std)
    has_other_moments = (xp.abs(other.moments - reference.moments) > tolerance).any(-1)
    return is_known & (num_changed > 0) & (is_exact | is_isolated | has_other_moments)
