"""Turn a decision of the policy into a run of a stage, and the run into a record."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._backend.arrays import xp
from ..._backend.dispatch import is_traced, jit, use_library_of
from ..._core.density import Density
from ..._core.sample import MissedMass, PosteriorSample
from ..._diagnostics.thresholds import MIN_FLEXIBLE_ESS
from ..._proposals.fitters import FittedProposal
from ..finalize import RawEstimate
from ..stopping import StoppingRule
from .budget import Budget
from .methods import ANNEALED, CONDITIONAL, DEFAULT_STAGES, GAUSSIAN, LAPLACE, Stage
from .policy import Decision, StageHistory, StageRecord
from .stage import StageProblem, StageRun, run_stage

_MIN_FIT_IMPROVEMENT = 0.02
"""The gain in mean held-out log likelihood, in nats, for which another proposal is bridged."""
_LAPLACE_POINTS = 600
"""In its smallest run: one round, and the draws that it is bridged with."""
_MIN_LAPLACE_SE = 1e-4
"""A smaller spread between eight lattices misses the far tails: on eight schools, 2 of 100 errors
were beyond 5 `se`."""
_MAX_LAPLACE_SE = 0.1
"""Its weights are hardly bounded, so a larger error means a tail that may have no integral."""


class StageRunner(NamedTuple):
    """What all stages of a call share."""

    density: Density
    sample: PosteriorSample
    key: jax.Array
    budget: Budget
    keep: bool

    @property
    def has_few_draws(self) -> Any:
        return ~(self.sample.ess >= MIN_FLEXIBLE_ESS)

    def find_applicable_stages(self, has_gradient: bool) -> np.ndarray:
        """Return whether the shapes and the density allow each of `DEFAULT_STAGES`."""
        num_draws, num_dimensions = self.sample.log_density.size, self.density.layout.size
        is_applicable = [
            stage.fitter.is_applicable(num_draws, num_dimensions, has_gradient)
            and (has_gradient or stage is not ANNEALED)
            # Their finite differences would leave the trust region.
            and not (self.density.needs_trust_region and stage in (LAPLACE, CONDITIONAL))
            for stage in DEFAULT_STAGES
        ]
        return np.array(is_applicable)

    def init_history(self, is_applicable: np.ndarray) -> StageHistory:
        needs_draws = np.array([stage not in (GAUSSIAN, LAPLACE) for stage in DEFAULT_STAGES])
        is_untried = is_applicable & ~(needs_draws & self.has_few_draws)
        return StageHistory(is_untried, shared_evals=self.sample.num_evals.astype(float))

    def compute_capacity(self, stage: Stage) -> int:
        """Return the most evaluations that a stage with direct sampling can be given."""
        return self.budget.max_evals or stage.budget_factor * self.budget.count_proposal_evals(True)

    def limit_evals(
        self, history: StageHistory, decision: Decision, proposal: FittedProposal
    ) -> tuple[Any, Any]:
        """Return a run's `max_evals`, shared ones included, and whether its first round fits."""
        max_evals = self.sample.num_evals + decision.max_evals
        if self.budget.max_evals is None:
            return max_evals, True
        with use_library_of(history):
            own_evals = xp.asarray(history.records.num_evals)[decision.index]
            available = (
                self.budget.max_evals - history.num_evals + self.sample.num_evals + own_evals
            )
            required = _LAPLACE_POINTS * proposal.num_gradients
            can_run = (own_evals > 0) | (required <= xp.maximum(available, 0))
            return xp.minimum(max_evals, available), can_run

    def run_stage(
        self,
        stage: Stage,
        proposal: FittedProposal,
        decision: Decision,
        max_evals: Any,
        capacity: int,
        earlier: StageRun | None = None,
        report: Callable[[int], object] = int,
    ) -> StageRun:
        """Bridge a proposal, with at most `capacity` evaluations whatever `max_evals` is."""
        sample, target_se, max_se = self.sample, self.budget.target_se, None
        with use_library_of(sample):
            target = decision.target_variance if target_se is None else target_se**2
            rule = StoppingRule(xp.asarray(target, float), xp.asarray(max_evals, np.float32))
        sampler: Any = stage.sampler
        if proposal.num_leading:
            fields = {"num_gradients": proposal.num_gradients, "num_leading": proposal.num_leading}
            sampler = dataclasses.replace(sampler, **fields)
        if stage.counts_missed_mass:
            sample = sample._replace(missed_mass=_get_unresolved_mass(sample, proposal, target_se))
            max_se = _MAX_LAPLACE_SE
        is_later = is_traced(decision.index) or decision.index > 0
        key = derive_key(self.key, decision.index) if is_later else self.key
        problem = StageProblem(
            self.density, sample, proposal.transform, key, rule, max_se, proposal.tail_variance
        )
        return run_stage(problem, sampler, capacity, self.keep, report, earlier)

    def build_record(self, stage: Stage, decision: Decision, raw: RawEstimate) -> StageRecord:
        estimate, _, variance = raw
        assert variance is not None
        with use_library_of(raw):
            return StageRecord(
                xp.asarray(estimate.code),
                xp.where(variance.total < xp.inf, variance.total, xp.inf).astype(float),
                xp.asarray(estimate.num_evals - self.sample.num_evals, float),
                xp.asarray(decision.max_evals, float),
                xp.square(self.sample.missed_mass.error * (not stage.counts_missed_mass)).astype(
                    float
                ),
            )


def improves_fit(score: Any, best_score: Any) -> Any:
    """Return whether a mean held-out log likelihood justifies bridging its proposal."""
    return score > best_score + _MIN_FIT_IMPROVEMENT


@jit()
def derive_key(key: jax.Array, index: Any) -> jax.Array:
    # Samplers fold small numbers into their key, so these come from the other end of the range.
    return jax.random.fold_in(key, 2**30 + index)


def _get_unresolved_mass(
    sample: PosteriorSample, proposal: FittedProposal, target_se: float | None
) -> MissedMass:
    """Return what the Laplace stage still misses: the neck that the precision cannot resolve.

    Differences of gradients fail where a scale is under √epsilon of its typical value, and a prior
    that is flat at zero puts about that fraction of the mass there.
    """
    floor = min(_MIN_LAPLACE_SE, (target_se or math.inf) / 2)
    in_funnel = max(2 * math.sqrt(np.finfo(sample.std.dtype).eps), floor)
    with use_library_of(sample):
        error = xp.where(sample.missed_mass.parameter_index >= 0, in_funnel, floor)
        error = xp.maximum(error, proposal.unresolved_mass / 2)
    return MissedMass(error=error.astype(np.float32))
