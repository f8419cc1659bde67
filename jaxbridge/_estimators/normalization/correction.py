"""Turn a target's `PriorSpecification` into a correction of its estimate."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._backend.arrays import select, subsample_evenly, xp
from ..._backend.batching import any_in_batch
from ..._backend.dispatch import is_traced, jit_or_numpy, stop_gradient
from ..._backend.traced_function import trace_function
from ..._core.density import Density
from ..._core.layout import Layout
from ..._core.prior_specification import PriorIntegral, PriorSpecification
from ..._core.prior_summary import PriorSummary
from ..._core.status import Status
from ..._core.target import Target
from ..._estimate import Estimate
from ..derivative import differentiate_log_integral
from .ensemble import bridge_ensemble
from .sampling import MAX_SE, NUM_POINTS, Integral, average_weights

# The error of the log integral to aim for: below that of most default estimates of logml.
DEFAULT_SE = 0.002
# The default budgets: values to sample, and draws for each chain.
MAX_SAMPLED_VALUES, NUM_ENSEMBLE_ROUNDS = 2**24, 64
# A `target_se` below the first number multiplies the budgets by the second.
PRECISE_TARGET_SE, PRECISE_BUDGET_FACTOR = 0.01, 8
# Above this error of a log integral, the next sampler or the ensemble runs too.
MAX_ACCEPTED_SE = 0.02
# Two values of a log integral differ if they are further apart than this many standard errors,
# plus the rounding of a constant that a user typed with three decimals.
MAX_Z_SCORE, CONSTANT_TOLERANCE = 4.5, 0.0005

_LIKELIHOOD_REMEDY = "Or integrate it as written, with target.declare_terms(likelihood={terms})."
_FAILURES = (
    "The integral of the prior of {variables} did not converge: it is infinite, or its shape is "
    f"too far from Gaussian. {Status.UNNORMALIZED_PRIOR.cure} {_LIKELIHOOD_REMEDY}",
    "The integral of the prior of {variables} depends on a parameter whose own prior is improper. "
    "Give that parameter a proper prior, or add the conditional constant to the model.",
    "The prior of {variables} is restricted, and the model has a constant term that is not the "
    "restriction's own constant. Among {terms}, declare each constant with "
    "target.declare_terms(prior=[...]) or target.declare_terms(likelihood=[...]).",
)


class Correction(NamedTuple):
    """What to subtract from the logml of `Target.log_density`."""

    log_mass: Any
    se: Any
    failures: Any
    """Whether each entry of `_FAILURES` holds."""


def compute_correction(
    target: Target,
    prior: PriorSpecification,
    layout: Layout,
    points: jax.Array,
    key: jax.Array,
    target_se: float | None = None,
) -> Correction:
    """Integrate the prior, given unconstrained posterior points."""
    rows = points.reshape(-1, layout.size)
    rows = stop_gradient(subsample_evenly(rows, min(len(rows), NUM_POINTS)))
    # The estimators fold no such number into the same key.
    key = jax.random.fold_in(key, 2**31 - 2)
    estimates = [
        _integrate_prior(target, layout, rows, key, target_se, integral)
        for integral in prior.integrals
    ]
    return _combine_estimates(
        estimates or [(np.float64(0), np.float64(0))],
        np.float64(prior.included_log_mass),
        prior.constant,
        is_presumed=prior.is_presumed_normalized,
    )


def apply_correction(
    estimate: Estimate, prior: PriorSpecification, correction: Correction | None
) -> Estimate:
    """Return the estimate under the normalised prior. Eagerly, raise if there is none."""
    if correction is None:
        return dataclasses.replace(estimate, prior=PriorSummary(prior.improper))
    if not is_traced((correction.failures, estimate.code)) and estimate.code == Status.OK:
        for has_failed, message in zip(correction.failures, _FAILURES, strict=True):
            if has_failed:
                details = message.format(variables=", ".join(prior.variables), terms=[*prior.terms])
                status = Status.UNNORMALIZED_PRIOR
                raise ValueError(f"{status.cause} {details} ({status})")
    included = np.float64(prior.included_log_mass)
    logml, se, code, log_mass, log_mass_se = _correct_values(
        estimate.logml, estimate.se, estimate.code, correction, included, prior.is_valid
    )
    summary = PriorSummary(prior.improper, prior.variables, log_mass, log_mass_se)
    return dataclasses.replace(estimate, logml=logml, se=se, code=code, prior=summary)


def remove_correction(estimate: Estimate, prior: PriorSpecification) -> Estimate:
    """Return the estimate for `Target.log_density` as it is written."""
    summary = estimate.prior
    if summary is None or summary.log_mass is None or summary.log_mass_se is None:
        return estimate
    logml = estimate.logml + summary.log_mass - prior.included_log_mass
    se = abs(estimate.se**2 - summary.log_mass_se**2) ** 0.5
    return dataclasses.replace(estimate, logml=logml, se=se)


def _integrate_prior(
    target: Target,
    layout: Layout,
    rows: jax.Array,
    key: jax.Array,
    target_se: float | None,
    integral: PriorIntegral,
) -> tuple[jax.Array, jax.Array]:
    shapes = integral.select(layout.get_shapes())
    density = Density.from_target(target, shapes, integral.log_density).to_float64()
    is_precise = target_se is not None and target_se < PRECISE_TARGET_SE
    budget = PRECISE_BUDGET_FACTOR if is_precise else 1

    def run_ensemble() -> Integral:
        columns = jax.tree.leaves(integral.select(_index_columns(layout)))
        starts = rows[:, np.concatenate(columns)].astype(float)
        return bridge_ensemble(stop_gradient(density), starts, key, budget * NUM_ENSEMBLE_ROUNDS)

    def run_sampler(sample: Callable[[jax.Array], Any]) -> Integral:
        sampler = stop_gradient(trace_function(sample, key, is_random=True))
        max_batches = budget * MAX_SAMPLED_VALUES // (NUM_POINTS * density.layout.size) + 1
        goal = min(DEFAULT_SE, (target_se or np.inf) / 4)
        return average_weights(sampler, density.layout, key, goal, np.int32(max_batches))

    stages = [*(functools.partial(run_sampler, each) for each in integral.samplers), run_ensemble]
    result = functools.reduce(_improve_integral, stages[1:], stages[0]())
    return differentiate_log_integral(result.log_mass, density, result.points), result.se


def _improve_integral(result: Integral, run_stage: Callable[[], Integral]) -> Integral:
    """Run another stage if the error is large, and return the better result."""
    is_imprecise = result.se > MAX_ACCEPTED_SE

    def improve() -> Integral:
        other = run_stage()
        return select(is_imprecise & (other.se < result.se), other, result)

    if is_traced(is_imprecise):
        return jax.lax.cond(any_in_batch(is_imprecise), improve, lambda: result)
    return improve() if is_imprecise else result


def _index_columns(layout: Layout) -> Any:
    """Return a position that holds each parameter's indices in the flat vector."""
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in layout.shapes])
    return layout.structure.unflatten(np.split(np.arange(layout.size), ends[:-1]))


@jit_or_numpy("is_presumed")
def _combine_estimates(
    estimates: list[tuple[Any, Any]], included: Any, constant: Any, is_presumed: bool
) -> Correction:
    def is_zero(value: Any, error: Any) -> Any:
        return xp.abs(value) <= MAX_Z_SCORE * error + CONSTANT_TOLERANCE

    (log_mass, se), (other, other_se) = estimates[0], estimates[-1]
    has_converged = (se < MAX_SE) & (other_se < MAX_SE)
    is_constant = is_zero(log_mass - other, xp.hypot(se, other_se))
    if is_presumed:
        differs = has_converged & is_constant & ~is_zero(log_mass, se)
        return Correction(xp.where(differs, log_mass, 0), xp.where(differs, se, 0), xp.zeros(3) > 0)
    is_unmatched = xp.asarray(False)
    if constant is not None:
        # Without a restriction, the constant can only belong to the likelihood.
        is_own = is_zero(log_mass + included + constant, se)
        is_unmatched = ~is_own & ~is_zero(log_mass + included, se)
        # The value is that of the model as written. The derivative is still that of the integral.
        exact = log_mass - stop_gradient(log_mass + included + constant) + constant
        log_mass, se = xp.where(is_own, exact, log_mass), xp.where(is_own, 0, se)
    return Correction(log_mass, se, xp.stack([~has_converged, ~is_constant, is_unmatched]))


@jit_or_numpy()
def _correct_values(
    logml: Any, se: Any, code: Any, correction: Correction, included: Any, is_valid: Any
) -> tuple[Any, ...]:
    has_failed = (correction.failures.any() | ~xp.asarray(is_valid)) & (code == Status.OK.value)
    code = xp.where(has_failed, Status.UNNORMALIZED_PRIOR.value, code).astype(code.dtype)
    cast = functools.partial(xp.asarray, dtype=logml.dtype)
    values = logml - correction.log_mass, xp.hypot(se, correction.se)
    return *map(cast, values), code, cast(correction.log_mass + included), cast(correction.se)
