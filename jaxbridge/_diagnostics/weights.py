"""Checks of a bridge's log weights, and of the mean of one-sided weights."""

from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from .._backend.arrays import xp
from .._core.status import DiagnosticResult, select_first_failure
from .._numerics.bridge_variance import BridgeSolution
from .._numerics.two_sample_test import TwoSamples, compute_test_statistics
from .._numerics.weight_statistics import (
    WeightStatistics,
    estimate_tail_shape,
    estimate_unsampled_mass,
)
from .thresholds import Check


class WeightMean(NamedTuple):
    """The mean of one-sided weights, as in importance sampling."""

    weights: WeightStatistics
    autocorrelation_time: ArrayLike
    rounding: jax.Array
    """The rounding error of a log weight."""
    validation_log_weights: jax.Array | None
    """The log weights at points from the numerator's distribution, if there are any."""

    @property
    def sampling_se(self) -> jax.Array:
        variance = self.autocorrelation_time * self.weights.corrected_variance
        return xp.sqrt(variance + xp.square(self.rounding))

    @property
    def unsampled_mass(self) -> jax.Array:
        if self.validation_log_weights is None:
            return xp.zeros_like(self.rounding)
        return estimate_unsampled_mass(self.weights, self.validation_log_weights)

    @property
    def se(self) -> jax.Array:
        """The standard error of the log of the mean."""
        return xp.hypot(self.sampling_se, self.unsampled_mass)


def check_bridge_solution(
    solution: BridgeSolution, max_se: ArrayLike | None = None
) -> DiagnosticResult:
    se = xp.nan_to_num(xp.sqrt(solution.variance.total), nan=xp.inf, posinf=xp.inf)
    return select_first_failure(
        Check.STANDARD_ERROR.evaluate(se, threshold=max_se),
        Check.BRIDGE_WEIGHT_ESS.evaluate(solution.variance.weight_ess),
        Check.SOLVER_ITERATIONS.evaluate(~solution.root.converged),
    )


def check_two_samples(samples: TwoSamples) -> DiagnosticResult:
    """Test that the draws come from the density."""
    by_parameter, overall = compute_test_statistics(samples)
    return select_first_failure(
        Check.TWO_SAMPLE_TEST.evaluate(by_parameter, where=by_parameter == by_parameter.max()),
        Check.TWO_SAMPLE_TEST.evaluate(overall),
    )


def check_weight_ess(mean: WeightMean) -> DiagnosticResult:
    return Check.WEIGHT_ESS.evaluate(xp.nan_to_num(mean.weights.ess / mean.autocorrelation_time))


def check_weight_tail(mean: WeightMean) -> DiagnosticResult:
    shape = estimate_tail_shape(mean.weights, Check.WEIGHT_TAIL.threshold)
    is_material = mean.autocorrelation_time * mean.weights.variance > xp.square(mean.rounding)
    num_points = 1 if mean.validation_log_weights is None else mean.validation_log_weights.size
    max_mass = 2 * mean.sampling_se + 3 / num_points
    return select_first_failure(
        Check.WEIGHT_TAIL.evaluate(shape, where=is_material),
        Check.UNSAMPLED_MASS.evaluate(mean.unsampled_mass, threshold=max_mass),
    )
