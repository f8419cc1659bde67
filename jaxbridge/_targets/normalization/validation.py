"""Test a variable's density against its own sampler and support. MCMC needs neither to agree.

Let p be the density and q any normalised proposal. If the sampler draws from p, and p integrates
to 1 on the support, then E_p[p / (p + q)] + E_q[p / (p + q)] = 1: this is the balance heuristic
(Veach and Guibas 1995). Its terms are bounded, so a poor q costs power and never a false alarm.
"""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._backend.callbacks import call_in_callback_scope
from ..._backend.dispatch import is_traced, jit, stop_gradient
from ..._backend.traced_function import TracedFunction, trace_function
from ..model import Position

if TYPE_CHECKING:
    from .target import StructuredTarget

# The test draws about this many values, within these limits on the number of draws. One variable
# then has a standard error of 0.002.
NUM_VALUES, MIN_DRAWS, MAX_DRAWS, NUM_HOST_DRAWS = 2**20, 512, 2**15, 2048
# In standard errors. Chance exceeds it once in 500 million elements.
MAX_Z_SCORE = 6.0
# A smaller deviation from 1 may be the error of a numerical sampler or special function.
MIN_DEVIATION = 0.002
# Rounding may put this many draws outside the support, or make this many equal.
MAX_ROUNDED_DRAWS = 4
# A draw is ignored if a constrained parent is further out on the unconstrained scale, where
# rounding would look like a point mass.
MAX_PARENT_VALUE = 12.0

_REMEDY = (
    "Use a distribution that is normalised on its support, such as a truncated one, and give it "
    "that support explicitly."
)


class _Failures(NamedTuple):
    """Each is 0 if the variable passes."""

    has_point_mass: Any
    outside_fraction: Any
    deviation: Any


def validate_densities(target: StructuredTarget) -> Any:
    """Raise if an unverified variable fails. Under a trace, return whether all pass."""
    labels = target.prior_structure.unverified
    if not labels:
        return True
    size = sum(map(math.prod, target.shapes.values()))
    limit = NUM_HOST_DRAWS if target.on_host else MAX_DRAWS
    num_draws = int(np.clip(NUM_VALUES // size, MIN_DRAWS, limit))

    def test_all(seed: jax.Array) -> dict[str, _Failures]:
        keys = jax.random.split(jax.random.key(seed, impl="philox4x32"), num_draws + 1)
        position = jax.vmap(target.sample_forward)(keys[1:])
        draws = jax.vmap(target.unconstrain)(position)
        return {name: _test_variable(target, name, position, draws, keys[0]) for name in labels}

    seed = np.uint32(0)
    trace = functools.partial(trace_function, test_all, seed, is_random=True)
    with target.evaluating():
        results = call_in_callback_scope(lambda: _run_tests(stop_gradient(trace()), seed))
    if is_traced(results):
        return ~jnp.stack([part != 0 for part in jax.tree.leaves(results)]).any()
    for name, failures in results.items():
        _raise_failure(labels[name], failures)
    return True


@jit()
def _run_tests(function: TracedFunction, seed: Any) -> dict[str, _Failures]:
    return function(seed)


def _raise_failure(label: str, failures: _Failures) -> None:
    if failures.has_point_mass:
        raise TypeError(
            f"The prior of {label} has a point mass, which an integral over continuous draws "
            "misses. Make a fixed value deterministic, or compare the point and the continuous "
            "part as two models."
        )
    if failures.outside_fraction:
        raise ValueError(
            f"The support or transform of {label} is narrower than its prior: it cuts off "
            f"{100 * failures.outside_fraction:.2g}% of the mass, so the prior does not integrate "
            f"to 1. {_REMEDY}"
        )
    if failures.deviation:
        raise ValueError(
            f"The prior density of {label} does not integrate to 1 over its support, or is not "
            f"that of its sampler: a statistic that must be 1 is {1 + failures.deviation:.3f}. "
            f"{_REMEDY}"
        )


def _test_variable(
    target: StructuredTarget, name: str, position: Position, draws: Position, key: jax.Array
) -> _Failures:
    own = draws[name]
    is_usable = _flatten_rows(jnp.isfinite(position[name])).all(1)
    for parent in target.prior_structure.parents[name]:
        is_resolved = jnp.abs(draws[parent]) < MAX_PARENT_VALUE
        if draws[parent].shape == position[parent].shape:
            is_resolved |= jnp.isfinite(draws[parent]) & (draws[parent] == position[parent])
        is_usable &= _flatten_rows(is_resolved).all(1)
    rows = jnp.where(is_usable[:, None], _flatten_rows(own), jnp.nan)
    num_outside = (is_usable & jnp.isnan(rows).any(1)).sum()
    ordered = jnp.sort(rows[:MIN_DRAWS], axis=0)
    has_point_mass = (ordered[MAX_ROUNDED_DRAWS:] == ordered[:-MAX_ROUNDED_DRAWS]).any()

    # The proposal is logistic in each element, with the quartiles of the draws.
    ranks = (~jnp.isnan(ordered)).sum(0) * np.arange(1, 4)[:, None] // 4
    lower, center, upper = jnp.take_along_axis(ordered, ranks, 0).reshape(3, *own.shape[1:])
    scale = (upper - lower) / math.log(9)

    def compute_responsibility(points: jax.Array) -> jax.Array:
        log_p = jax.vmap(lambda row: target.evaluate_elements(row, name))(draws | {name: points})
        log_q = jax.scipy.stats.logistic.logpdf(points, center, scale)
        log_q = log_q.sum(tuple(range(log_p.ndim, log_q.ndim)))
        return _flatten_rows(jax.nn.sigmoid(log_p - log_q))

    proposed = center + scale * jax.random.logistic(key, own.shape)
    # NaN counts as zero density at a proposal. At a draw it is the result of rounding.
    terms = jnp.nan_to_num(compute_responsibility(own), nan=1)
    terms += jnp.nan_to_num(compute_responsibility(proposed)) - 1
    terms = jnp.concatenate([terms, terms.mean(1, keepdims=True)], axis=1)
    count, mask = is_usable.sum(), is_usable[:, None]
    mean, variance = terms.mean(0, where=mask), terms.var(0, where=mask)
    # Bernstein's bound: the second term covers events too rare to show in the variance.
    limit = MAX_Z_SCORE * jnp.sqrt(variance / count) + MAX_Z_SCORE**2 / (3 * count)
    deviations = jnp.where(jnp.abs(mean) > jnp.maximum(limit, MIN_DEVIATION), mean, 0)
    return _Failures(
        has_point_mass,
        jnp.where(num_outside > MAX_ROUNDED_DRAWS, num_outside / count, 0),
        deviations[jnp.abs(deviations).argmax()],
    )


def _flatten_rows(values: jax.Array) -> jax.Array:
    return values.reshape(len(values), -1)
