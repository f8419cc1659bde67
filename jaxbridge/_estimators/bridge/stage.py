"""Run one stage: sample log weights until the stopping rule is met, then build the estimate."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
from jax.typing import ArrayLike

from ..._backend.arrays import xp
from ..._backend.dispatch import jit_or_numpy, while_loop
from ..._core.density import Density
from ..._core.sample import PosteriorSample
from ..._core.status import DiagnosticResult
from ..._diagnostics.weights import check_bridge_solution, check_two_samples
from ..._estimate import LogDensities
from ..._numerics.bridge_variance import BridgeSolution
from ..finalize import RawEstimate, build_estimate
from ..log_weights import WeightedPoints, build_two_samples
from ..stopping import StoppingRule

DEFAULT_SE = 0.0125
"""The largest default target, in nats: a 95% interval of ±2.5% for the marginal likelihood."""


class StageProblem(NamedTuple):
    """The input of a stage."""

    density: Density
    sample: PosteriorSample
    transform: Any
    """The proposal's transforms, stacked by fold."""
    key: jax.Array
    rule: StoppingRule
    """Its `max_evals` includes `sample.num_evals`."""
    max_se: ArrayLike | None = None
    """In place of the threshold of `Check.STANDARD_ERROR`."""
    tail_variance: ArrayLike = 0.0
    """That of the `FittedProposal`."""


class Progress(NamedTuple):
    """The state of a stage after a step."""

    solution: BridgeSolution
    target_variance: jax.Array
    num_evals: jax.Array
    """At proposals, at reflections and along paths."""
    should_continue: jax.Array


class BridgeWeights(NamedTuple):
    """Both sides of a bridge."""

    draws: WeightedPoints
    proposals: WeightedPoints
    """The first round."""
    tail_weight: jax.Array | None
    log_ratio_draws: jax.Array
    log_ratio_proposals: jax.Array
    """Of all rounds, with shape (fold, capacity)."""
    log_proposal: jax.Array | None
    """Of all rounds, if `keep` is set."""
    num_invalid: ArrayLike


class WeightSampler[Setup, State](Protocol):
    """A hashable source of log weights. `Setup` is constant, and is not carried by the loop."""

    def init(
        self, problem: StageProblem, capacity: int, keep: bool, report: Callable[[int], object]
    ) -> tuple[Setup, State, Progress]:
        """Take or plan the first step. `report` is called with each count of evaluations."""
        ...

    def step(self, setup: Setup, state: State, progress: Progress) -> tuple[State, Progress]: ...

    def get_weights(self, setup: Setup, state: State) -> BridgeWeights: ...


class StageRun(NamedTuple):
    """A finished stage, with what it needs to continue."""

    raw: RawEstimate
    progress: Progress
    two_sample_test: DiagnosticResult
    setup: Any
    state: Any


def run_stage(
    problem: StageProblem,
    sampler: WeightSampler[Any, Any],
    capacity: int,
    keep: bool,
    report: Callable[[int], object] = int,
    earlier: StageRun | None = None,
) -> StageRun:
    """Sample until the rule is met, from the start or from an `earlier` run.

    `capacity` is an upper bound on the rule's `max_evals`, which fixes the shapes under a trace.
    """
    if earlier is None:
        setup, state, progress = sampler.init(problem, capacity, keep, report)
    else:
        setup, state, progress = earlier.setup.resume(
            earlier.state, earlier.progress, problem.rule, capacity, report
        )
    state, progress = while_loop(
        lambda carry: carry[1].should_continue,
        lambda carry: sampler.step(setup, *carry),
        (state, progress),
    )
    sample, weights = problem.sample._replace(draws=None), sampler.get_weights(setup, state)
    test = earlier.two_sample_test if earlier else _test_two_samples(sample, *weights[:3])
    raw = _build_stage_estimate(sample, weights, progress, test, problem.max_se)
    return StageRun(raw, progress, test, setup, state)


@jit_or_numpy()
def _test_two_samples(
    sample: PosteriorSample,
    draws: WeightedPoints,
    proposals: WeightedPoints,
    tail_weight: jax.Array | None,
) -> DiagnosticResult:
    return check_two_samples(build_two_samples(sample, draws, proposals, tail_weight))


@jit_or_numpy()
def _build_stage_estimate(
    sample: PosteriorSample,
    weights: BridgeWeights,
    progress: Progress,
    two_sample_test: DiagnosticResult,
    max_se: ArrayLike | None,
) -> RawEstimate:
    draws, proposals, tail_weight, at_draws, at_proposals, log_proposal, num_invalid = weights
    root, variance = progress.solution
    kept = None
    if log_proposal is not None:
        of_draws, of_proposals = (
            draws.compute_log_proposal(tail_weight).ravel(),
            log_proposal.ravel(),
        )
        kept = LogDensities(
            at_draws.ravel() + of_draws, of_draws, at_proposals.ravel() + of_proposals, of_proposals
        )
    return build_estimate(
        root.logml,
        xp.sqrt(variance.total + xp.square(sample.rounding)),
        sample.diagnostics,
        check_bridge_solution(progress.solution, max_se),
        two_sample_test,
        num_evals=sample.num_evals + xp.asarray(progress.num_evals, xp.int32),
        nan_fraction=xp.asarray(num_invalid, root.logml.dtype) / progress.num_evals,
        ess=sample.ess,
        num_iterations=root.num_iterations,
        log_ratios=(at_draws, at_proposals[:, : proposals.log_density.shape[2]]),
        plot_points=(draws.points.plot_points, proposals.points.plot_points),
        iterates=root.iterates,
        kept=kept,
        missed_mass=sample.missed_mass,
    )._replace(variance=variance)
