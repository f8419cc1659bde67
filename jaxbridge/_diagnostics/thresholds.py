"""Every check that can fail: its status, its statistic, its threshold and its remedy.

docs/calibration.md has the measured rate at which these thresholds reject valid input.
"""

import enum
import math
from typing import Any

import numpy as np

from .._backend.arrays import xp
from .._core.status import DiagnosticResult, Status

MIN_FLEXIBLE_ESS = 100
"""A flexible proposal follows fewer effective draws so closely that it confirms them, even under an
improper posterior. The Laplace stage is exempt, since its draws carry almost no weight."""
_WIDEN_PROPOSAL = "Pass more draws, or reparameterise towards a Gaussian posterior."
_CHANGE_PROPOSAL = "Use more points, or bridge or smc, whose weights are bounded."
_RUN_LONGER = "Run the sampler for longer, or reparameterise the model."


def _define_maximum(status: Status, statistic: str, threshold: float, remedy: str = "") -> tuple:
    return status, statistic, True, threshold, remedy or status.cure


def _define_minimum(status: Status, statistic: str, threshold: float, remedy: str = "") -> tuple:
    return status, statistic, False, threshold, remedy or status.cure


def _forbid_condition(status: Status, remedy: str = "") -> tuple:
    """Define a check of a condition, which has no statistic."""
    return _define_maximum(status, "", 0, remedy)


class Check(enum.IntEnum):
    """A limit on one statistic. A threshold of NaN depends on the input: pass it to `evaluate`."""

    status: Status
    statistic: str
    is_maximum: bool
    threshold: float
    remedy: str

    def __new__(cls, *definition: Any):
        member = int.__new__(cls, len(cls.__members__) + 1)
        member._value_ = int(member)
        member.status, member.statistic, member.is_maximum, member.threshold, member.remedy = (
            definition
        )
        return member

    def evaluate(self, value: Any, *, threshold: Any = None, where: Any = True) -> DiagnosticResult:
        """Compare a scalar, or one value for each parameter, wherever `where` holds. NaN passes."""
        threshold = self.threshold if threshold is None else threshold
        value, index = xp.asarray(value).astype(np.float32), xp.int32(-1)
        failed = (value > threshold if self.is_maximum else value < threshold) & where
        if failed.ndim:
            index = failed.argmax().astype(np.int32)
            value, failed = xp.broadcast_to(value, failed.shape)[index], failed.any()
        code, check = (xp.int32(code) * failed for code in (self.status.value, self.value))
        return DiagnosticResult(code, check, index, value, xp.asarray(threshold, np.float32))

    def describe(self, result: DiagnosticResult) -> str:
        """Return a clause such as "the split R-hat is 3.1, above the limit of 2.5"."""
        side = "above the limit" if self.is_maximum else "below the minimum"
        value, threshold = float(result.value), float(result.threshold)
        return self.statistic and f"the {self.statistic} is {value:.3g}, {side} of {threshold:.3g}"

    NONFINITE_DRAW = _forbid_condition(Status.NONFINITE_DRAW)
    OUTSIDE_CONSTRAINT = _forbid_condition(Status.OUTSIDE_CONSTRAINT)
    NONFINITE_DENSITY = _forbid_condition(Status.NONFINITE_DENSITY)
    CONSTANT_PARAMETER = _forbid_condition(Status.CONSTANT_COLUMN)
    INTEGER_PARAMETER = _forbid_condition(Status.INTEGER_COLUMN)
    FLAT_DIRECTION = _forbid_condition(Status.FLAT_DIRECTION)
    NON_INTEGRABLE = _forbid_condition(Status.IMPROPER_POSTERIOR)
    LABEL_SWITCHING = _forbid_condition(Status.LABEL_SWITCHING)
    UNNORMALIZED_PRIOR = _forbid_condition(Status.UNNORMALIZED_PRIOR)
    SOLVER_ITERATIONS = _forbid_condition(Status.NOT_CONVERGED)

    DRAW_ROUNDING = _define_maximum(
        Status.LOW_PRECISION, "ratio of its rounding error to its sd", 0.1
    )
    """The ratio r biases logml by about r², so this admits 0.01 for each parameter."""
    DENSITY_ROUNDING = _define_maximum(
        Status.LOW_PRECISION, "rounding error of the log density", 0.25
    )
    """In nats. With any Monte Carlo error added, `se` would pass `STANDARD_ERROR`."""
    CONDITIONAL_ROUNDING = _define_maximum(Status.DEPENDENT_COLUMNS, "", 0.1)
    """As `DRAW_ROUNDING`, in the whitened coordinates of the fitted Gaussian. The ridge of the fit
    caps the ratio, so its value is not reported."""

    SPLIT_RHAT = _define_maximum(Status.NOT_MIXED, "split R-hat of block means", 2.5, _RUN_LONGER)
    """Means of 16 blocks a chain magnify a gap between chains, so the usual 1.01 does not apply."""
    STUCK_CHAINS = _define_maximum(
        Status.NOT_MIXED,
        "fraction of chains that never move",
        math.nan,
        "Initialise those chains elsewhere, or lower the step size, and sample again.",
    )
    """5%, plus the probability that a sampler with an acceptance rate of 5% makes no move."""
    WARMUP = _define_maximum(
        Status.NOT_MIXED,
        "drop in log density at the start of a chain",
        math.nan,
        "Discard the warm-up.",
    )
    """In nats below the lowest draw of the second halves: their own range, plus 10."""
    DUPLICATE_DRAWS = _define_maximum(Status.REPEATED_DRAWS, "number of repeated draws", math.nan)
    """Among 240 draws: 80% of the number expected if each draw occurs twice, and at least 24."""
    ESS = _define_minimum(Status.TOO_FEW_DRAWS, "effective sample size", math.nan)
    """The fitter's minimum. A singular fit is attributed to fewer than 2 for each parameter."""

    JUMP_ESS = _define_minimum(
        Status.TOO_FEW_DRAWS, "effective sample size that the lag-1 autocorrelation allows", 11
    )
    """So few draws pass any test. In 900 simulations each, four chains of 1,000 gave at most 10.7
    as AR(0.999), whose errors do not hold, and at least 11.4 as AR(0.99), whose errors do."""

    SAMPLER_RECORD = _define_maximum(
        Status.DENSITY_MISMATCH,
        "mean deviation from the sampler's log density",
        math.nan,
        "Pass the model, the data and the arguments that were sampled.",
    )
    """In nats: 0.02, which is below the default `se` of a poor fit, plus both rounding errors."""
    TWO_SAMPLE_TEST = _define_maximum(
        Status.DENSITY_MISMATCH,
        "ratio of the two-sample t statistic to its critical value",
        1.0,
    )
    """The critical value has a false positive rate of 1 in 10,000 calls."""

    MISSED_MASS = _define_maximum(
        Status.MISSED_MASS, "estimated fraction of the mass that the draws lack", 0.03
    )
    """Less than this is added to `se`. Exact draws of a funnel give up to about 0.01 by chance."""

    STANDARD_ERROR = _define_maximum(
        Status.POOR_OVERLAP, "standard error of logml", 0.3, _WIDEN_PROPOSAL
    )
    """In nats. Under poor overlap the delta-method formula saturates near 1, whatever the error."""
    BRIDGE_WEIGHT_ESS = _define_minimum(
        Status.HEAVY_TAILS, "ESS of the bridge weights", 10, _WIDEN_PROPOSAL
    )
    """The relative standard error of a variance from fewer terms exceeds 45%."""
    WEIGHT_ESS = _define_minimum(Status.POOR_OVERLAP, "ESS of the weights", 40, _CHANGE_PROPOSAL)
    """One-sided weights have no bound, so they need more terms than the bridge's."""
    WEIGHT_TAIL = _define_maximum(
        Status.HEAVY_TAILS, "Pareto shape of the weights", 0.5, _CHANGE_PROPOSAL
    )
    """Above 1/2 the weights have no variance."""
    UNSAMPLED_MASS = _define_maximum(
        Status.HEAVY_TAILS, "mass beyond the largest weight", math.nan, _CHANGE_PROPOSAL
    )
    """As a fraction: twice `se`, plus 3/n, the 95% bound on an event that n points did not show."""
    SUPPORT_GAP = _forbid_condition(
        Status.POOR_OVERLAP,
        "The proposal is zero where the posterior is not: widen its support, or set prior_weight.",
    )
    BOUNDARY_ROUNDING = _define_maximum(
        Status.LOW_PRECISION, "fraction of points on a bound", math.nan
    )
    """Points that were rounded onto a bound lose their weight, so this must be below the error."""

    UNRESOLVED_PARTICLES = _define_maximum(
        Status.LOW_PRECISION, "fraction of particles on a bound", 0.005
    )
    """The default `se` of `smc`, which the mass that they stand for must not exceed."""
    NUM_SMC_RUNS = _define_minimum(Status.PARTICLES_COLLAPSED, "number of finished runs", 2)
    """The first run chooses the schedule, and the second shows whether it can be repeated."""
    ISLAND_VARIANCE = _define_maximum(
        Status.PARTICLES_COLLAPSED, "variance of logml between islands", 1.0
    )
    """Beyond this, a few of the log-normal island estimates dominate their mean."""
    PILOT_EXCESS = _define_maximum(
        Status.PARTICLES_COLLAPSED, "excess of the pilot run's logml", math.nan
    )
    """A poor pilot is too low, so a high one saw mass that the later runs missed. The limit is 5
    standard errors, plus the bias of a mass matrix that is fitted to its own particles."""
    SMC_STANDARD_ERROR = _define_maximum(Status.PARTICLES_COLLAPSED, "standard error of logml", 0.3)
    """As `STANDARD_ERROR`."""

    REWEIGHTED_ESS = _define_minimum(Status.OUT_OF_REACH, "ESS of the reweighted points", 100)
    """With fewer, the standard error of the ratio is above about 0.1."""
    REWEIGHTED_TAIL = _forbid_condition(Status.OUT_OF_REACH)
    """The weights fail `WEIGHT_TAIL`, or the mass beyond every point exceeds √2 standard errors."""

    UNCOUNTED_SYMMETRY = _forbid_condition(
        Status.MISSED_MASS,
        "A permutation or sign change of it leaves the density invariant, and cannot be counted "
        "together with the other symmetries. Remove it with an ordered or a positive constraint. "
        "Under jit or vmap only one set of components is counted, so an eager call may succeed.",
    )
    APPROXIMATE_SYMMETRY = _forbid_condition(
        Status.MISSED_MASS,
        "A permutation or sign change of it leads to another mode, with over 1% of the density, "
        "as under label switching with unequal priors. Give the components the same prior, "
        "identify them with an ordered or a positive constraint, or use smc.",
    )
    """The modes are not copies of one another, so the draws of one do not measure the others."""
    RESTRICTED_SYMMETRY = _forbid_condition(
        Status.MISSED_MASS,
        "Its components are exchangeable, but a restriction excludes only some of their "
        "labellings, so the number of modes is not the order of a group. Order all the "
        "components, apply the same restriction to each, or use smc.",
    )
