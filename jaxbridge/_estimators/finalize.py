"""Build an `Estimate`, and apply the contract: a number, invalid input, or `UnreliableEstimate`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._backend.arrays import subsample_evenly, xp
from .._backend.dispatch import is_staging, is_traced
from .._backend.isolation import call_in_blocks
from .._backend.private_api import is_eager
from .._core.layout import Layout
from .._core.precision import check_precision, retry_in_float64
from .._core.prior_specification import PriorSpecification
from .._core.sample import MissedMass, PosteriorSample
from .._core.status import DiagnosticResult, Status, select_first_failure
from .._core.target import Draws, Target
from .._diagnostics.draws import check_missed_mass
from .._diagnostics.thresholds import Check
from .._estimate import (
    MAX_PLOT_RATIOS,
    Estimate,
    Summary,
    UnreliableEstimate,
    attach_labels,
    preserve_float64,
)
from .._numerics.bridge_variance import BridgeVariance
from .inputs import read_key
from .messages import describe_failure
from .normalization.correction import apply_correction, compute_correction
from .stopping import warn_unmet_target_se


class RawEstimate(NamedTuple):
    """An estimate with no labels, and the first check that it failed."""

    estimate: Estimate
    diagnostics: DiagnosticResult
    variance: BridgeVariance | None = None


class EstimatorResult(NamedTuple):
    """A raw estimate with the context that its labels and messages need."""

    raw: RawEstimate
    method: str
    layout: Layout | None = None
    posterior: tuple[Draws, PosteriorSample] | None = None
    advise: Callable[[Check], str] = lambda failure: failure.remedy
    """Returns the remedy for a failed check, in terms of the estimator's own arguments."""


def build_estimate(
    logml: jax.Array,
    se: jax.Array,
    *diagnostics: DiagnosticResult,
    num_evals: ArrayLike,
    nan_fraction: ArrayLike,
    ess: ArrayLike = 0.0,
    num_iterations: ArrayLike = 0,
    log_ratios: tuple[jax.Array | None, jax.Array | None] = (None, None),
    plot_points: tuple[jax.Array | None, jax.Array | None] = (None, None),
    iterates: jax.Array | None = None,
    kept: Any = None,
    missed_mass: MissedMass | None = None,
) -> RawEstimate:
    """Construct every estimate. Pairs are (at the draws, at the proposals)."""
    if missed_mass is not None:  # It explains any failure but the first, which is the sample's.
        se = xp.hypot(se, missed_mass.error).astype(se.dtype)
        diagnostics = diagnostics[0], check_missed_mass(missed_mass), *diagnostics[1:]
    failure = select_first_failure(*diagnostics)
    subsample = jax.tree.map(
        lambda part: subsample_evenly(part.ravel(), MAX_PLOT_RATIOS), log_ratios
    )
    estimate = Estimate(
        logml,
        se,
        failure.code,
        niter=xp.asarray(num_iterations, np.int32),
        num_evals=xp.asarray(num_evals, np.int32),
        effective_draws=xp.asarray(ess, se.dtype),
        nan_share=xp.asarray(nan_fraction, se.dtype),
        method="",
        summary=Summary(subsample[0], subsample[1], iterates, *plot_points),
        kept=kept,
    )
    return RawEstimate(estimate, failure)


def run_estimator(
    target: Target,
    attempt: Callable[[], EstimatorResult],
    check: bool,
    target_se: float | None,
    key: jax.Array | None = None,
) -> Estimate:
    """Run an estimator in the precision that it needs, and return or raise its result."""

    def attempt_and_check(prior: PriorSpecification | None) -> EstimatorResult:
        result = attempt()
        check_precision(result.raw.estimate.code)
        return _normalize_result(result, target, prior, key, target_se) if prior else result

    def compute_result() -> EstimatorResult:
        with target.evaluating():
            result = retry_in_float64(functools.partial(attempt_and_check, target.specify_prior()))
            observations = target.summarize_observations()
        raw, symmetry = result.raw, result.posterior and result.posterior[1].symmetry
        estimate = dataclasses.replace(
            raw.estimate, observations=observations, symmetry=symmetry, terms=target.formula_terms
        )
        return result._replace(raw=raw._replace(estimate=estimate))

    if not is_eager() and is_staging():
        # The mask is outside the call, so that a derivative does not repeat the checks.
        return mask_with_nan(call_in_blocks(lambda: _label_estimate(compute_result())), check)
    result = compute_result()
    estimate = finalize_estimate(result, check)
    if target_se is not None and not is_traced((estimate.se, estimate.code)):
        sample = result.posterior[1] if result.posterior else None
        warn_unmet_target_se(estimate, target_se, result.raw.variance, sample)
    return estimate


def _normalize_result(
    result: EstimatorResult,
    target: Target,
    prior: PriorSpecification,
    key: jax.Array | None,
    target_se: float | None,
) -> EstimatorResult:
    """Divide the marginal likelihood by the integral of the prior."""
    estimate, correction = result.raw.estimate, None
    points = result.posterior[1].draws if result.posterior else estimate.summary.draws
    is_invalid = not is_traced(estimate.code) and Status(int(estimate.code)).invalid
    if prior.needs_correction and not is_invalid:
        assert result.layout is not None and points is not None
        key = read_key(0) if key is None else key
        correction = compute_correction(target, prior, result.layout, points, key, target_se)
    estimate = apply_correction(estimate, prior, correction)
    return result._replace(raw=result.raw._replace(estimate=estimate))


def finalize_estimate(result: EstimatorResult, check: bool) -> Estimate:
    """Return the labelled estimate, or raise. Invalid input raises even without `check`."""
    estimate = _label_estimate(result)
    if is_traced(estimate):
        return mask_with_nan(estimate, check)
    status, estimate = Status(int(estimate.code)), preserve_float64(estimate)
    if status is Status.OK or not (check or status.invalid):
        return estimate
    details = describe_failure(result.raw.diagnostics, result.layout, result.posterior)
    remedy = result.advise(Check(int(result.raw.diagnostics.check)))
    message = " ".join(filter(None, [status.cause, details, remedy, f"({status})"]))
    raise ValueError(message) if status.invalid else UnreliableEstimate(message, estimate)


def _label_estimate(result: EstimatorResult) -> Estimate:
    return attach_labels(result.raw.estimate, result.method, result.layout)


def mask_with_nan(estimate: Estimate, check: bool) -> Estimate:
    """Under a trace, replace by NaN what an eager call would raise on."""
    # A NumPy target gives float64 even while JAX is in float32.
    with jax.enable_x64(jax.enable_x64.value or estimate.se.dtype == np.float64):
        invalid = jnp.array([status.value for status in Status if status.invalid])
        is_masked = ~estimate.reliable if check else jnp.isin(estimate.code, invalid)
        # A product makes the derivative NaN too, where `where` would make it zero.
        factor = jnp.where(is_masked, jnp.nan, 1)
        return dataclasses.replace(estimate, logml=estimate.logml * factor, se=estimate.se * factor)
