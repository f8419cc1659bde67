"""Log weights of held-out draws and of rounds of independent proposals."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from ..._backend.arrays import select, slice_filled_prefix, update_slice, xp
from ..._backend.branches import make_zeros
from ..._backend.dispatch import MAX_NUMPY_ELEMENTS, is_traced, jit_or_numpy, while_loop
from ..._core.sample import PosteriorSample
from ..._numerics.bridge_equation import LogRatios
from ..._numerics.bridge_variance import BridgeSolution, solve_bridge
from ..._numerics.lattice import MAX_DIMENSIONS as MAX_LATTICE_DIMENSIONS
from ..._numerics.lattice import Lattice
from ..._numerics.splits import Split
from ..._proposals.base import fit_tail_weight
from ..log_weights import (
    SamplingDesign,
    TransformedPoints,
    WeightedPoints,
    attach_log_density,
    sample_proposals,
    subsample_for_plot,
    weight_draws,
)
from ..stopping import StoppingRule
from .stage import DEFAULT_SE, BridgeWeights, Progress, StageProblem

_TEXTBOOK_VARIANCE_RATIO = 10
"""The default target is a third of the error that textbook Warp-III would have."""
_MIN_DEFAULT_SE = 1e-4
"""In nats. No decision depends on a smaller error."""
_MIN_ROUND_SIZE = 256
"""For each fold. A smaller round takes no less time, and gives a noisier variance."""
_MIN_LATTICES = 16
"""In a round, by default. Their spread is the error, and is skewed."""
_MAX_DRAW_ODDS = 1 / 6
"""The draws' weight in the bridge, relative to the proposals'. Draws that are wrong by too little
for the two-sample test shift logml by up to 5 `se` at equal weights, and by about 1 at these."""
_INITIAL_ROUNDS, _BUFFER_GROWTH = 64, 8
"""The first capacity of an eager call's buffer, and the factor by which it grows."""
_MAX_ROUND_GROWTH = 6
"""The factor by which the rounds may grow before the variance is estimated again."""
_VARIANCE_MARGIN = 1.2
"""Rounds are planned for this factor below the target, so that one more step usually suffices."""


class _Buffer(NamedTuple):
    num_rounds: jax.Array
    num_planned_rounds: jax.Array
    log_ratios: jax.Array
    log_proposal: jax.Array | None
    num_invalid: jax.Array


class _State(NamedTuple):
    buffer: _Buffer
    first_round: WeightedPoints


class _Rounds(NamedTuple):
    shape: tuple[int, int, int]
    """Of one round: (fold, point, parameter)."""
    max_rounds: int
    design: SamplingDesign
    evals_per_point: int
    max_draw_odds: float
    max_lattice_gain: float

    @property
    def evals_per_round(self) -> int:
        return self.evals_per_point * self.shape[0] * self.shape[1]

    def limit_to(self, capacity: int) -> _Rounds:
        return self._replace(max_rounds=max(capacity // self.evals_per_round, 1))


class _Setup(NamedTuple):
    problem: StageProblem
    rounds: _Rounds
    report: Callable[[int], object]
    draws: WeightedPoints
    tail_weight: jax.Array | None
    log_ratio_draws: jax.Array

    def resume(
        self,
        state: _State,
        progress: Progress,
        rule: StoppingRule,
        capacity: int,
        report: Callable[[int], object],
    ) -> tuple[_Setup, _State, Progress]:
        """Plan further rounds under another rule."""
        problem, rounds = self.problem._replace(rule=rule), self.rounds.limit_to(capacity)
        setup, buffer = self._replace(problem=problem, rounds=rounds, report=report), state.buffer
        if is_traced(buffer):
            buffer = _grow_buffer(buffer, length=rounds.max_rounds * rounds.shape[1])
        buffer, progress = _assess_rounds(setup, buffer, np.float64("nan"), progress.solution)
        return setup, state._replace(buffer=buffer), progress


@dataclasses.dataclass(frozen=True)
class DirectSampler:
    """A `WeightSampler` that evaluates the density at the proposal's own points."""

    split: Split
    reflect: bool = True
    """Whether to average the density with its reflection, as Warp-III does."""
    is_fixed_size: bool = False
    """Whether to make one normal proposal for each held-out draw, as the textbook does."""
    lattice_size: int = 1
    """The points in each randomised lattice. With 1, the proposals are independent. Lattices
    gain a hundredfold over a few hyperparameters. For a Gaussian proposal they gained 1.5-fold, and
    their errors were too skewed to hold."""
    max_lattice_gain: float = math.inf
    """The largest variance reduction that `se` may assume. A proposal that is fitted to draws errs
    in the tails, which few lattices reach."""
    max_lattice_parameters: float = math.inf
    """With more, the coordinates that no lattice covers cause the variance, which lattices only
    make noisier to measure."""
    use_numpy: bool = False
    """Whether the transform is written with `xp`, so that an eager call need not compile it."""
    max_draws: int | None = None
    """If set, about this many held-out draws of each fold are bridged."""
    round_size: int | None = None
    """By default, a round has as many evaluations as there are draws."""
    has_normal_base: bool = False
    """Otherwise the base distribution has a fitted tail weight."""
    num_gradients: int = 0
    num_leading: int | None = None
    """These two are those of the `FittedProposal`."""

    def init(
        self, problem: StageProblem, capacity: int, keep: bool, report: Callable[[int], object]
    ) -> tuple[_Setup, _State, Progress]:
        density, sample, transform, *_ = problem
        num_leading, lattice = self.num_leading or density.layout.size, None
        is_lattice_useful = density.layout.size <= self.max_lattice_parameters
        if self.lattice_size > 1 and num_leading <= MAX_LATTICE_DIMENSIONS and is_lattice_useful:
            lattice = Lattice(self.lattice_size, num_leading)
        # A transform that takes gradients cannot be compiled.
        is_small = sample.draws.size <= MAX_NUMPY_ELEMENTS or self.num_gradients > 0
        design = SamplingDesign(self.reflect, lattice, self.use_numpy and is_small)
        draws = weight_draws(density, sample, transform, self.split, design, self.max_draws)
        num_folds, size, num_dimensions = draws.points.base.shape
        evals_per_point = (1 + self.reflect) * (1 + self.num_gradients)
        if not self.is_fixed_size:
            min_size = max(_MIN_ROUND_SIZE, _MIN_LATTICES * self.lattice_size)
            size = max(sample.log_density.size // (2 * num_folds), min_size)
            size = self.round_size or size - size % self.lattice_size
        odds = math.inf if self.is_fixed_size else _MAX_DRAW_ODDS
        shape = num_folds, size, num_dimensions
        rounds = _Rounds(shape, 1, design, evals_per_point, odds, self.max_lattice_gain)
        rounds = rounds.limit_to(0 if self.is_fixed_size else capacity)
        # A traced loop needs its whole buffer at the start.
        num_rounds = rounds.max_rounds if is_traced(problem) else _INITIAL_ROUNDS
        length = size * min(num_rounds, rounds.max_rounds)
        tail_weight, log_ratios, buffer = _init_buffer(
            draws,
            sampler=self,
            num_chains=len(sample.draws),
            length=length,
            keep=keep,
        )
        setup = _Setup(problem, rounds, report, draws, tail_weight, log_ratios)
        if is_traced(problem) and rounds.max_rounds > 1:
            return setup, *_plan_first_step(setup, buffer)
        buffer, first_round = _add_round(setup, buffer, [])
        buffer, progress = _assess_rounds(setup, buffer, np.float64("nan"))
        if rounds.max_rounds == 1:  # A constant, so that a trace compiles no loop.
            progress = progress._replace(should_continue=np.False_)
        return setup, _State(buffer, first_round), progress

    def step(self, setup: _Setup, state: _State, progress: Progress) -> tuple[_State, Progress]:
        buffer, prefetched = state.buffer, []
        length, size = buffer.log_ratios.shape[1], setup.rounds.shape[1]
        max_length = setup.rounds.max_rounds * size
        if length < max_length and length < buffer.num_planned_rounds * size:
            buffer = _grow_buffer(buffer, length=min(_BUFFER_GROWTH * length, max_length))

        def add_round(state: _State) -> _State:
            buffer, latest = _add_round(setup, state.buffer, prefetched)
            if is_traced(buffer):
                return _State(buffer, select(buffer.num_rounds == 1, latest, state.first_round))
            return state._replace(buffer=buffer)

        buffer, first_round = while_loop(
            lambda state: state.buffer.num_rounds < state.buffer.num_planned_rounds,
            add_round,
            state._replace(buffer=buffer),
        )
        buffer, progress = _assess_rounds(setup, buffer, progress.target_variance)
        return _State(buffer, first_round), progress

    def get_weights(self, setup: _Setup, state: _State) -> BridgeWeights:
        buffer, first_round = state
        sides = setup.draws, first_round, setup.tail_weight, setup.log_ratio_draws
        return BridgeWeights(*sides, buffer.log_ratios, buffer.log_proposal, buffer.num_invalid)


def _plan_first_step(setup: _Setup, buffer: _Buffer) -> tuple[_State, Progress]:
    """Return placeholders, so that a trace compiles the round and the solver once, in the loop."""
    base = xp.zeros(setup.rounds.shape, buffer.log_ratios.dtype)
    values = xp.zeros((1 + setup.rounds.design.reflect, *base.shape[:2]), base.dtype)
    points = TransformedPoints(base, values, subsample_for_plot(base))
    target = xp.full((), xp.nan, base.dtype)
    progress = make_zeros(jax.eval_shape(lambda: _assess_rounds(setup, buffer, target)[1]))
    progress = progress._replace(target_variance=target, should_continue=xp.array(True))
    return _State(buffer, WeightedPoints(points, values, xp.int32(0))), progress


def _add_round(setup: _Setup, buffer: _Buffer, prefetched: list) -> tuple[_Buffer, WeightedPoints]:
    (density, _, transform, key, *_), rounds = setup.problem, setup.rounds

    def sample_round(index: ArrayLike) -> tuple:
        return sample_proposals(
            transform, key, index, rounds.shape, setup.tail_weight, rounds.design
        )

    points, positions = prefetched.pop() if prefetched else sample_round(buffer.num_rounds)
    values = density(positions)
    if not is_traced((buffer, values)) and buffer.num_rounds + 1 < buffer.num_planned_rounds:
        prefetched.append(sample_round(buffer.num_rounds + 1))  # It runs while NumPy works below.
    weighted = attach_log_density(points, [values])
    setup.report(rounds.evals_per_round)
    return _store_round(buffer, weighted, setup.tail_weight), weighted


def _assess_rounds(
    setup: _Setup, buffer: _Buffer, target: ArrayLike, solution: BridgeSolution | None = None
) -> tuple[_Buffer, Progress]:
    problem = setup.problem
    sample, rule, floor = problem.sample._replace(draws=None), problem.rule, problem.tail_variance
    num_planned_rounds, progress = _plan_rounds(
        sample, setup.log_ratio_draws, buffer, rule, floor, target, solution, rounds=setup.rounds
    )
    return buffer._replace(num_planned_rounds=num_planned_rounds), progress


@jit_or_numpy("sampler", "num_chains", "length", "keep")
def _init_buffer(
    draws: WeightedPoints,
    sampler: DirectSampler,
    num_chains: int,
    length: int,
    keep: bool,
) -> tuple[jax.Array | None, jax.Array, _Buffer]:
    """Return the base's tail weight, the draws' log ratios by chain, and an empty buffer."""
    base = draws.points.base
    has_normal_base = sampler.is_fixed_size or sampler.has_normal_base
    tail_weight = None if has_normal_base else fit_tail_weight(base, draws.warp3_log_density)
    empty = xp.full((len(base), length), -xp.inf, base.dtype)
    buffer = _Buffer(
        xp.int32(0), xp.int32(1), empty, empty + xp.nan if keep else None, draws.num_invalid
    )
    log_ratios = draws.compute_log_ratios(tail_weight).reshape(len(base), num_chains, -1)
    return tail_weight, log_ratios, buffer


@jit_or_numpy("length")
def _grow_buffer(buffer: _Buffer, length: int) -> _Buffer:
    def pad_rows(values: jax.Array, fill_value: float) -> jax.Array:
        return xp.pad(values, ((0, 0), (0, length - values.shape[1])), constant_values=fill_value)

    kept = None if buffer.log_proposal is None else pad_rows(buffer.log_proposal, xp.nan)
    return buffer._replace(log_ratios=pad_rows(buffer.log_ratios, -xp.inf), log_proposal=kept)


@jit_or_numpy(donate_first=True)  # A copy for each round would cost rounds².
def _store_round(buffer: _Buffer, latest: WeightedPoints, tail_weight: jax.Array | None) -> _Buffer:
    start, kept = buffer.num_rounds * latest.log_density.shape[2], buffer.log_proposal
    return _Buffer(
        buffer.num_rounds + 1,
        buffer.num_planned_rounds,
        update_slice(buffer.log_ratios, start, latest.compute_log_ratios(tail_weight)),
        None
        if kept is None
        else update_slice(kept, start, latest.compute_log_proposal(tail_weight)),
        buffer.num_invalid + latest.num_invalid,
    )


@jit_or_numpy("rounds")
def _plan_rounds(
    sample: PosteriorSample,
    at_draws: jax.Array,
    buffer: _Buffer,
    rule: StoppingRule,
    tail_variance: ArrayLike,
    target: ArrayLike,
    solution: BridgeSolution | None,
    rounds: _Rounds,
) -> tuple[jax.Array, Progress]:
    """Return the total number of rounds. A `target` of NaN and a missing `solution` are found."""
    (num_folds, size, num_dimensions), num_draws = rounds.shape, sample.log_density.size
    ess = at_draws.size * xp.minimum(sample.ess / num_draws, 1)
    num_proposals = buffer.num_rounds * size
    at_proposals = slice_filled_prefix(num_proposals, buffer.log_ratios)
    lattice_size = rounds.design.lattice.size if rounds.design.lattice else 1
    ratios = LogRatios(at_draws, at_proposals, num_proposals, ess)
    solution = solution or solve_bridge(
        ratios,
        lattice_size=lattice_size,
        max_draw_odds=rounds.max_draw_odds,
        max_lattice_gain=rounds.max_lattice_gain,
        min_proposal_variance=tail_variance,
    )

    # At best the variance falls as one over the number of points.
    points_per_round = num_folds * size * solution.variance.lattice_gain
    ess = solution.variance.draw_count
    num_points = ess + buffer.num_rounds * points_per_round
    unit_variance = xp.fmin(solution.variance.total, 1) * num_points
    from_moments = num_dimensions * (num_dimensions + 1) / sample.ess
    textbook = (unit_variance + from_moments) / ((sample.ess + num_draws) / 2)
    default = textbook / _TEXTBOOK_VARIANCE_RATIO
    rule = rule.resolve_target(xp.clip(default, _MIN_DEFAULT_SE**2, DEFAULT_SE**2), sample.rounding)
    target = xp.where(xp.isnan(target), rule.target_variance, target)

    def count_rounds(variance: ArrayLike) -> jax.Array:
        return xp.ceil((unit_variance / variance - ess) / points_per_round)

    overhead = (rounds.evals_per_point - 1) * at_draws.size
    num_evals = overhead + buffer.num_rounds * rounds.evals_per_round
    limit = (rule.max_evals - (sample.num_evals + overhead)) // rounds.evals_per_round
    limit = xp.minimum(limit, rounds.max_rounds)
    planned = xp.minimum(count_rounds(target / _VARIANCE_MARGIN), limit)
    planned = xp.minimum(planned, _MAX_ROUND_GROWTH * buffer.num_rounds)
    should_continue = rule._replace(target_variance=target).should_continue(
        solution.variance.total, sample.num_evals + num_evals + rounds.evals_per_round
    )
    should_continue &= (planned > buffer.num_rounds) & (sample.diagnostics.code == 0)
    return planned.astype(xp.int32), Progress(solution, target, num_evals, should_continue)
