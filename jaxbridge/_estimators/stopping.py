"""When an estimator stops sampling, and what it advises if `target_se` was not reached."""

import warnings
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from .._backend.arrays import xp
from .._backend.dispatch import stop_gradient
from .._core.sample import PosteriorSample
from .._diagnostics.thresholds import Check
from .._estimate import Estimate
from .._numerics.bridge_variance import BridgeVariance
from .inputs import MAX_EVALS

_MAX_FIXED_FRACTION = 0.8
"""Of the target variance. A larger error that sampling cannot remove is named as the cause."""


class StoppingRule(NamedTuple):
    """Sample until the variance of logml reaches a target, or the budget ends."""

    target_variance: ArrayLike
    """NaN leaves the choice to the estimator."""
    max_evals: ArrayLike

    @classmethod
    def from_target_se(cls, target_se: float, max_evals: int) -> StoppingRule:
        """Return a rule that leaves a tenth of the variance for the error's other parts."""
        return cls(0.9 * target_se**2, np.int32(max_evals))

    def should_continue(self, variance: ArrayLike, num_evals_after_step: ArrayLike) -> jax.Array:
        """Return whether another step is needed, and fits in the budget. NaN needs none."""
        return xp.greater(variance, self.target_variance) & xp.less_equal(
            num_evals_after_step, self.max_evals
        )

    def resolve_target(self, default_variance: ArrayLike, rounding: jax.Array) -> StoppingRule:
        """Return the rule for the sampling variance alone, given the rounding error of logml."""
        # A noisy `se` above a third of its limit could fail the check by chance.
        requested = xp.minimum(self.target_variance, (Check.STANDARD_ERROR.threshold / 3) ** 2)
        target = xp.where(xp.isnan(requested), default_variance, requested - xp.square(rounding))
        # At half the rounding error, sampling adds only 12% to `se`.
        return self._replace(target_variance=xp.maximum(target, xp.square(rounding) / 4))


def warn_unmet_target_se(
    estimate: Estimate,
    target_se: float,
    variance: BridgeVariance | None,
    sample: PosteriorSample | None,
) -> None:
    """Warn if a reliable estimate has a larger error than `target_se`, and name the remedy."""
    se, num_evals = float(estimate.se), int(estimate.num_evals)
    if not estimate.reliable or se <= target_se:
        return
    max_fixed_variance = _MAX_FIXED_FRACTION * target_se**2
    num_draws = sample.log_density.size if sample else 0
    missed_se = float(stop_gradient(sample.missed_mass.error)) if sample else 0
    prior_se = estimate.prior and estimate.prior.log_mass_se
    prior_se = 0 if prior_se is None else float(stop_gradient(prior_se))
    if variance is None:
        logml = float(stop_gradient(estimate.logml))
        is_rounded = np.finfo(estimate.se.dtype).eps * abs(logml) > target_se / 2
    else:  # Rounding alone takes most of the target variance.
        is_rounded = se**2 - float(variance.total) > max_fixed_variance
    factor = (se / target_se) ** 2
    required_evals = 1.5 * factor * num_evals  # with a margin, since `se` is itself an estimate
    # An error above `se` is no part of it, since the Laplace stage has counted that mass.
    if max_fixed_variance < missed_se**2 <= se**2:
        remedy = (
            f"Mass that the draws may lack in the neck of a funnel adds {missed_se:.2g}. Write the "
            "model in non-centred form, or sample for longer with a higher target acceptance rate."
        )
    elif prior_se**2 > max(max_fixed_variance, se**2 / 2):
        remedy = (
            f"The integral of the restricted prior adds {prior_se:.2g}. Write that prior as a "
            "normalised distribution, such as a truncated one."
        )
    elif is_rounded:
        remedy = 'Rounding is the limit: call jax.config.update("jax_enable_x64", True) first.'
    # Proposals far outnumber draws, so this part is from regions that few proposals reach.
    elif (
        variance and variance.from_draws > variance.from_proposals and estimate.method != "annealed"
    ):
        remedy = (
            "Most of it comes from the posterior draws, so more evaluations would help little. "
            f"About {_format_count(factor * num_draws)} draws would reach it."
        )
    elif required_evals <= MAX_EVALS:
        remedy = f"Raise max_evals to about {_format_count(required_evals)}."
    else:
        remedy = (
            f"It would take about {_format_count(required_evals)} evaluations, and the limit of "
            f"max_evals is {MAX_EVALS:,}. Raise target_se, or reparameterise the model."
        )
    warnings.warn(
        f"target_se={target_se:g} was not reached: the standard error is {se:.2g} after "
        f"{num_evals:,} evaluations. {remedy}",
        RuntimeWarning,
        stacklevel=4,
    )


def _format_count(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"
