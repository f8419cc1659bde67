"""The interface of every proposal's fitter, and the training data that the fitters share.

Non-Gaussian proposals are fitted to the first two thirds of each chain, and validated on the last
third.
"""

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import jax

from .._backend.arrays import take, xp
from .._backend.dispatch import jit_or_numpy
from .._core.density import Density
from .._core.sample import PosteriorSample
from .._numerics.splits import Split, thin_folds
from .base import TAIL_WEIGHT_GRID, Transform, compute_base_log_density
from .structure import LatentStructure, find_structure

# Heuristic limits: a fit costs O(num_dimensions³), and overfits a small sample.
MAX_PARAMETERS = 500
MIN_DRAWS = 150
MIN_DRAWS_PER_PARAMETER = 4
# Sizes to which the draws are thinned. Heuristics that trade the error of a fit for its time.
_NUM_TRAINING_DRAWS = 20_000
_NUM_VALIDATION_DRAWS = 1_000
_NUM_GRADIENTS = 2_500
_MIN_GRADIENTS_PER_PARAMETER = 12


class FittedProposal(NamedTuple):
    """A transform with a leading fold axis."""

    transform: Transform
    num_evals: int = 0
    """The gradients that a Gaussian fit took. `TrainingData` counts those of the others."""
    num_gradients: int = 0
    """The gradients of the density that the transform takes for each point."""
    num_leading: int | None = None
    """The leading base coordinates on which the weights chiefly depend. None is all of them."""
    is_valid: Any = True
    """Under a trace, a fitter sets this to False where an eager call would return None."""
    unresolved_mass: Any = 0.0
    """The fraction of the posterior in which the precision may not resolve the proposal."""
    tail_variance: Any = 0.0
    """A lower bound on the relative variance for one proposal, from regions that few reach."""


class ProposalFitter(Protocol):
    """The settings of one family of proposals. Hashable, so it can be static under `jit`."""

    @property
    def name(self) -> str: ...

    def is_applicable(self, num_draws: int, num_dimensions: int, has_gradient: bool) -> bool:
        """Return whether the family can be fitted to such a sample and density."""
        ...

    def fit_proposal(self, key: jax.Array, data: TrainingData) -> FittedProposal | None:
        """Return the proposal, or None if there is nothing to fit."""
        ...


class DrawSubset(NamedTuple):
    """Draws of shape (draw, dimension), and their log densities."""

    draws: jax.Array
    log_density: jax.Array


class TrainingData:
    """The inputs of the fitters in one call, each computed on first use and then cached."""

    def __init__(self, density: Density, sample: PosteriorSample):
        self.density, self.sample = density, sample
        self._results: dict[Hashable, tuple[Any, tuple]] = {}
        self.num_evals: Any = 0
        """The evaluations that the fitters have made."""

    @cached_property
    def training_set(self) -> DrawSubset:
        sample = self.sample
        return _thin_training_draws(sample.draws, sample.log_density, num_draws=_NUM_TRAINING_DRAWS)

    @cached_property
    def gradient_set(self) -> DrawSubset:
        """The training draws at which `gradients` is evaluated."""
        draws = self.sample.draws
        num_draws = max(_NUM_GRADIENTS, _MIN_GRADIENTS_PER_PARAMETER * draws.shape[-1])
        subset = _thin_training_draws(draws, self.sample.log_density, num_draws=num_draws)
        # Equal subsets must be one object, since `call_cached` compares identities.
        return self.training_set if len(subset.draws) == len(self.training_set.draws) else subset

    @cached_property
    def gradients(self) -> jax.Array | None:
        """The gradients of the log density at `gradient_set`, or None if it has none."""
        return self.compute_gradients(self.gradient_set.draws)

    def compute_gradients(self, points: Any) -> Any:
        """Return the density's gradients, or None if it has none, and count the evaluations."""
        gradients = self.density.compute_gradients(points)
        self.num_evals += 0 if gradients is None else math.prod(points.shape[:-1])
        return gradients

    @cached_property
    def structure(self) -> LatentStructure:
        structure, num_evals = find_structure(self.density, self.training_set.draws)
        self.num_evals += num_evals
        return structure

    @cached_property
    def validation_draws(self) -> jax.Array:
        return _thin_validation_draws(self.sample.draws)

    def call_cached[T](self, function: Callable[..., T], *args: Any, **settings: Hashable) -> T:
        """Call `function` once for identical `args` and equal `settings`, whichever fitter asks."""
        key = (function, *map(id, args), *settings.items())
        if key not in self._results:  # The reference to `args` keeps their ids unique.
            self._results[key] = function(*args, **settings), args
        return self._results[key][0]

    def build_proposal(self, transform: Transform, **fields: Any) -> FittedProposal:
        """Add the fold axis."""
        return FittedProposal(jax.tree.map(lambda part: part[None], transform), **fields)


def is_sample_supported(num_draws: int, num_dimensions: int) -> bool:
    """Return whether a sample is within the size limits of the non-Gaussian proposals."""
    min_draws = max(MIN_DRAWS, MIN_DRAWS_PER_PARAMETER * num_dimensions)
    return num_dimensions <= MAX_PARAMETERS and num_draws >= min_draws


@jit_or_numpy()
def compute_validation_log_likelihood(transform: Transform, draws: jax.Array) -> jax.Array:
    """Return the last fold's mean log density on the last third of (chain, draw, dimension).

    It is maximized over the tail weight of the base distribution.
    """
    base, log_det = take(transform, -1).inverse(_thin_validation_draws(draws))
    weights = xp.array(TAIL_WEIGHT_GRID, base.dtype)[:, None]
    means = (compute_base_log_density(base, weights) - log_det).mean(1)
    return xp.nan_to_num(means, nan=-xp.inf).max()


@jit_or_numpy("num_draws")
def _thin_training_draws(draws: jax.Array, log_density: jax.Array, num_draws: int) -> DrawSubset:
    training = (Split.HOLDOUT.apply(values)[0] for values in (draws, log_density))
    return DrawSubset(*(thin_folds(values, len(draws), num_draws)[0] for values in training))


@jit_or_numpy()
def _thin_validation_draws(draws: jax.Array) -> jax.Array:
    return thin_folds(Split.HOLDOUT.apply(draws)[1], len(draws), _NUM_VALIDATION_DRAWS)[0]
