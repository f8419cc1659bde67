"""A mixture with one Gaussian component for each separated mode."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from .._backend.arrays import matmul, select, take, vmap, xp
from .._backend.dispatch import is_traced, jit_or_numpy, stop_gradient
from .._backend.special import import_special_functions
from .._numerics.rounding import compute_mean_and_std
from . import gaussian
from .base import ComposedTransform, Transform, compute_log_likelihood, select_best_fit
from .clustering import ClusteringConfig, cluster_draws, sample_indices
from .fitters import FittedProposal, TrainingData, is_sample_supported
from .gaussian import Gaussian

_MIN_TAIL_PROBABILITY = 1e-30  # keeps a normal quantile finite in float32
_NUM_SELECTION_DRAWS = 256  # select each component's fit: a heuristic that trades noise for time


class Modes(NamedTuple):
    """Weighted Gaussians that partition the space by their posterior probability."""

    log_weights: jax.Array
    components: Gaussian

    def assign_labels(self, position: jax.Array) -> jax.Array:
        """Return the index of each position's most probable component."""
        log_likelihoods = vmap(lambda fit: compute_log_likelihood(fit, position))(self.components)
        return (log_likelihoods + self.log_weights[:, None]).argmax(0)

    def apply_components(
        self, method: Callable[..., tuple], points: jax.Array, labels: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Apply a method of each point's Gaussian, whose log weight is taken off the log det."""
        outputs, log_det = vmap(lambda fit: method(fit, points))(self.components)
        mask = xp.arange(len(outputs))[:, None] == labels
        log_det = xp.where(mask, log_det - self.log_weights[:, None], 0).sum(0)
        return xp.where(mask[..., None], outputs, 0).sum(0), log_det


class GaussianMixtureTransform(NamedTuple):
    """A mixture as one transform, with an `inner` transform that all components share.

    The magnitude of the first base coordinate selects the component, and is then mapped back to a
    standard normal, so a point and its reflection have the same component. A point that is mapped
    into another component's region has zero weight.
    """

    modes: Modes
    inner: Transform

    def forward(self, base: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights, offsets = self._compute_intervals()
        probability = import_special_functions().erfc(xp.abs(base[:, 0]) / 2**0.5)
        labels = ((probability[:, None] >= offsets) & (weights > 0)).sum(1) - 1
        base, log_ratio = _set_first_quantile(
            base, (probability - offsets[labels]) / weights[labels]
        )
        position, log_det = self.forward_in_component(base, labels)
        return position, log_det + log_ratio

    def inverse(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights, offsets = self._compute_intervals()
        base, labels, log_det = self.inverse_with_component(position)
        probability = import_special_functions().erfc(xp.abs(base[:, 0]) / 2**0.5)
        base, log_ratio = _set_first_quantile(base, offsets[labels] + weights[labels] * probability)
        return base, log_det - log_ratio

    def forward_in_component(
        self, base: jax.Array, labels: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Like `forward`, with each point's component given."""
        whitened, inner_log_det = self.inner.forward(base)
        position, log_det = self.modes.apply_components(Gaussian.forward, whitened, labels)
        in_component = self.modes.assign_labels(stop_gradient(position)) == labels
        return position, xp.where(in_component, log_det + inner_log_det, -xp.inf)

    def inverse_with_component(self, position: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Invert `forward_in_component`: return base points, components and log determinants."""
        labels = self.modes.assign_labels(position)
        whitened, log_det = self.modes.apply_components(Gaussian.inverse, position, labels)
        base, inner_log_det = self.inner.inverse(whitened)
        return base, labels, log_det + inner_log_det

    def _compute_intervals(self) -> tuple[jax.Array, jax.Array]:
        weights = xp.exp(self.modes.log_weights)
        return weights, xp.cumsum(weights) - weights


@dataclasses.dataclass(frozen=True)
class MixtureFitter:
    """Fits a Gaussian to each mode. Other fitters use one to fit within the modes."""

    name = "mixture"
    clustering: ClusteringConfig = dataclasses.field(default_factory=ClusteringConfig)

    def is_applicable(self, num_draws: int, num_dimensions: int, has_gradient: bool) -> bool:
        return is_sample_supported(num_draws, num_dimensions)

    def fit_proposal(self, key: jax.Array, data: TrainingData) -> FittedProposal | None:
        if (modes := self.fit_modes(data)) is None:
            return None
        return data.build_proposal(GaussianMixtureTransform(modes, ComposedTransform(())))

    def fit_modes(self, data: TrainingData) -> Modes | None:
        """Return the modes, cached in `data`, or None if there is known to be only one."""
        subset = data.gradient_set
        labels = data.call_cached(cluster_draws, *subset, config=self.clustering)
        num_modes = self.clustering.max_modes if is_traced(labels) else np.asarray(labels).max() + 1
        if num_modes == 1:
            return None
        # A trace would compile the fits to gradients even if there is only one mode.
        gradients = None if is_traced(labels) else data.gradients
        arrays = subset.draws, gradients, labels, data.validation_draws
        return data.call_cached(_fit_components, *arrays, num_modes=int(num_modes))


def fit_within_modes(
    data: TrainingData, modes: Modes | None, fit_transform: Callable[[jax.Array], Transform]
) -> FittedProposal:
    """Return a proposal whose modes share one transform, fitted to the whitened training draws."""
    inner = fit_transform(data.call_cached(whiten_within_modes, data.training_set.draws, modes))
    return data.build_proposal(inner if modes is None else GaussianMixtureTransform(modes, inner))


@jit_or_numpy()
def whiten_within_modes(draws: jax.Array, modes: Modes | None) -> jax.Array:
    """Return each draw in the base space of its own mode."""
    if modes is None:
        return draws
    return modes.apply_components(Gaussian.inverse, draws, modes.assign_labels(draws))[0]


@jit_or_numpy("num_modes")
def _fit_components(
    draws: jax.Array,
    gradients: jax.Array | None,
    labels: jax.Array,
    validation_draws: jax.Array,
    num_modes: int,
) -> Modes:
    """Fit a Gaussian to each label. One without draws repeats the first, with zero weight."""
    sizes = (labels == xp.arange(num_modes)[:, None]).sum(1)
    log_weights = xp.log(sizes.astype(draws.dtype) / len(draws))
    mode_labels = xp.where(sizes > 0, xp.arange(num_modes), 0)
    mode_rows = vmap(lambda label: sample_indices(labels == label, len(draws)))(mode_labels)

    # After whitening by the pooled covariance, a small mode's diagonal fit inherits correlations.
    means = vmap(lambda rows: compute_mean_and_std(draws[rows])[0])(mode_rows)
    pooled = gaussian.fit_moments(draws - means[labels])._replace(mean=means[0])
    points, validation_points = pooled.inverse(draws)[0], pooled.inverse(validation_draws)[0]
    gradients = None if gradients is None else matmul(gradients, pooled.factor.T)
    fits = vmap(
        lambda rows: gaussian.fit_candidates(points[rows], points[rows], take(gradients, rows))
    )(mode_rows)
    diagonal_fits = Modes(log_weights, take(fits, (slice(None), -1)))
    validation_labels = diagonal_fits.assign_labels(validation_points)

    def select_component(candidates: Gaussian, label: jax.Array) -> Gaussian:
        rows = sample_indices(validation_labels == label, _NUM_SELECTION_DRAWS)
        return pooled.compose_with(select_best_fit(candidates, validation_points[rows]))

    components = vmap(select_component)(fits, mode_labels)
    # A single mode keeps the coordinate axes, along which its marginals are often simplest.
    diagonal = gaussian.from_scales(*compute_mean_and_std(draws))
    is_unimodal = sizes[0] == len(draws)
    return Modes(log_weights, select(is_unimodal, diagonal, components))


def _set_first_quantile(base: jax.Array, probability: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Give the first coordinate this two-sided tail probability. Return log φ(old) / φ(new) too."""
    quantile = import_special_functions().ndtri(xp.clip(probability, _MIN_TAIL_PROBABILITY, 1) / 2)
    first = -xp.sign(base[:, 0]) * quantile
    return xp.column_stack([first, base[:, 1:]]), (first**2 - base[:, 0] ** 2) / 2
