"""The generalized harmonic mean."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._backend.arrays import squared_norm, xp
from .._backend.dispatch import jit_or_numpy
from .._core.sample import PosteriorSample
from .._core.status import Status
from .._core.target import PyTree, Target
from .._diagnostics.thresholds import Check
from .._diagnostics.weights import (
    WeightMean,
    check_two_samples,
    check_weight_ess,
    check_weight_tail,
)
from .._estimate import Estimate, LogDensities
from .._numerics.autocorrelation import compute_autocorrelation_time
from .._numerics.splits import Split, merge_folds
from .._numerics.weight_statistics import compute_weight_statistics
from .._proposals.base import ComposedTransform, DiagonalAffine
from .._proposals.cross_fit import GaussianFitter
from .._targets.function import read_target
from .derivative import attach_derivative
from .finalize import EstimatorResult, RawEstimate, build_estimate, run_estimator
from .inputs import check_size, read_key
from .log_weights import (
    SamplingDesign,
    WeightedPoints,
    attach_log_density,
    build_two_samples,
    sample_proposals,
    weight_draws,
)
from .messages import add_draw_remedies
from .sample import fit_gaussian, prepare_sample

_MIN_VALIDATION_POINTS = 512
"""For each fold."""


def harmonic_mean(
    target: Callable[..., Any] | Target,
    draws: Any,
    *,
    shrink: float | None = None,
    args: tuple[Any, ...] = (),
    chain_axis: int | None = None,
    log_weights: Any = None,
    constraints: PyTree = None,
    check: bool = True,
    keep: bool = False,
) -> Estimate:
    """Estimate the log marginal likelihood by the generalized harmonic mean.

        1 / p(y) ≈ mean of g(θ) / (p(y | θ) p(θ)),  θ ~ posterior     (Gelfand and Dey 1994)

    The density g must have lighter tails than the posterior. Here it is a Gaussian on the
    unconstrained scale, narrowed by `shrink` and cut off at an ellipsoid that holds about 96% of it
    (Geweke 1999). Each third of the draws is averaged under a fit to another third.

    The estimate takes no random numbers. A fixed set of points from g checks it: they show whether
    g has mass where the draws do not go, and whether the draws come from the density.

    Args:
        target: A target, or a log density function as in `bridge`.
        draws: Posterior draws, as in `bridge`.
        shrink: The standard deviations of g as a fraction of the fitted ones, above 0 and at most
            1. Narrowing costs more in more dimensions, so the default rises from 0.84 for one
            parameter towards 1.
        args: As in `bridge`.
        chain_axis: As in `bridge`.
        log_weights: As in `bridge`.
        constraints: As in `bridge`.
        check: As in `bridge`.
        keep: Also return the four log densities in `kept`. The proposal there is g.

    Returns:
        An `Estimate`, whose error allows for autocorrelation.

    Raises:
        UnreliableEstimate: If the weights have a heavy tail, or g has mass that the draws miss.

    Example:
        >>> import jaxbridge as jb, numpy as np, numpyro.distributions as dist
        >>> target = jb.from_prior(dist.Beta(1, 1), lambda p: dist.Binomial(10, p).log_prob(2))
        >>> draws = np.random.default_rng(0).beta(3, 9, 4000)
        >>> print(f"{jb.harmonic_mean(target, draws).logml:.1f}")  # log(1 / 11)
        -2.4
    """
    if shrink is not None and not (isinstance(shrink, numbers.Real) and 0 < float(shrink) <= 1):
        raise ValueError(f"shrink must be None, or above 0 and at most 1, not {shrink!r}.")
    target, posterior = read_target(target, draws, args, chain_axis, constraints, log_weights)
    check_size(posterior)

    def attempt() -> EstimatorResult:
        density, sample = prepare_sample(target, posterior)
        key, num_dimensions = read_key(0), density.layout.size
        fitted, sample = fit_gaussian(GaussianFitter(), density, sample, key)
        scale = np.full((3, num_dimensions), shrink or math.sqrt(1 - 0.3 / num_dimensions**0.5))
        narrow = ComposedTransform(
            (fitted.transform, DiagonalAffine(*jax.device_put((0 * scale, scale))))
        )
        shape = (3, max(sample.log_density.size // 3, _MIN_VALIDATION_POINTS), num_dimensions)
        points, positions = sample_proposals(narrow, key, 0, shape, None, SamplingDesign())
        held_out = weight_draws(density, sample, narrow, Split.CYCLIC, SamplingDesign())
        validation = attach_log_density(points, [density(positions)])
        raw = _build_estimate(sample._replace(draws=None), held_out, validation, keep=keep)
        raw = attach_derivative(raw, density, sample.draws)
        advise = add_draw_remedies(_advise, (posterior, sample))
        return EstimatorResult(raw, "harmonic_mean", density.layout, (posterior, sample), advise)

    return run_estimator(target, attempt, check, None)


def _advise(failure: Check) -> str:
    if failure.status in (Status.POOR_OVERLAP, Status.HEAVY_TAILS):
        return "Pass more draws, try another shrink, or use bridge, whose weights are bounded."
    return failure.remedy


@jit_or_numpy("keep")
def _build_estimate(
    sample: PosteriorSample, draws: WeightedPoints, validation: WeightedPoints, keep: bool
) -> RawEstimate:
    from scipy.special import gammainc

    num_dimensions = len(sample.std)
    # The mean of the squared radius, plus two standard deviations.
    limit = num_dimensions + 2 * math.sqrt(2 * num_dimensions)

    def compute_log_truncation(side: WeightedPoints) -> jax.Array:
        """Return log(g / the Gaussian)."""
        log_mass = math.log(gammainc(num_dimensions / 2, limit / 2))
        return xp.where(squared_norm(side.points.base) < limit, -log_mass, -xp.inf)

    at_draws, at_points = draws.compute_log_ratios(None), validation.compute_log_ratios(None)
    log_weights = merge_folds(compute_log_truncation(draws) - at_draws, len(sample.log_density))
    weights = compute_weight_statistics(log_weights.ravel())
    inflation = compute_autocorrelation_time(xp.exp(log_weights - weights.log_mean)[..., None])[0]
    truncation = compute_log_truncation(validation)
    at_validation = xp.where(truncation > -xp.inf, truncation - at_points, xp.nan)
    mean = WeightMean(weights, inflation, sample.rounding, at_validation)
    kept = [
        values.ravel()
        for side in (draws, validation)
        for values in (
            side.log_density - side.points.log_det,
            side.compute_log_proposal(None) + compute_log_truncation(side),
        )
    ]
    return build_estimate(
        -weights.log_mean,
        mean.se,
        sample.diagnostics,
        check_weight_ess(mean),
        check_two_samples(build_two_samples(sample, draws, validation, None)),
        check_weight_tail(mean),
        num_evals=sample.num_evals + at_points.size,
        nan_fraction=validation.num_invalid / at_points.size,
        ess=sample.ess,
        log_ratios=(at_draws, at_points),
        plot_points=(draws.points.plot_points, validation.points.plot_points),
        kept=LogDensities(*kept) if keep else None,
        missed_mass=sample.missed_mass,
    )
