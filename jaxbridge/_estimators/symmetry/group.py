"""From the density at the candidates' images to a group, and to the pivots that relabel draws."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._backend.arrays import fori_loop, map_column_blocks, take, xp
from ..._backend.dispatch import jit_or_numpy
from ..._core.relabeling import GroupFactor
from .candidates import Candidates

_MIN_TOLERANCE = 2e-4
"""In nats. An asymmetry this small changes logml by less than any usual `se`."""
_TOLERANCE_FACTOR = 8
"""The multiple of the log density's rounding error by which equal values may differ."""
_MIN_BARRIER = 1.5
"""In nats: the drop in log density halfway to an image that shows it to be in another mode. A
log-concave density has none, and two Gaussians that are 5 sds apart have about this."""
_MAX_IMBALANCE, _MAX_PERSISTENCE = 0.5, 0.6
"""The mean and the lag-1 autocorrelation of the sign of a draw minus its image. They are 0 for
chains that cover both, with a standard error of 0.09 from 128 independent draws."""
_MIN_SEPARATION = 5
"""In sds of a draw minus its image: beyond this no draw is near the images."""
_MIN_MASS_RATIO = 0.01
"""The ratio of the density at an image to that at the draw. It estimates the mass of the other
mode, and a smaller one changes logml by less than the default `se`."""
_MAX_FLIPS = 16
"""Independent sign changes in one factor of the group: one for each of the most components."""
_MAX_RETESTED = 4
"""Candidates outside the group that are tested again after relabelling. Others count as missed."""
_NUM_EM_STEPS = 10
"""Separated components need two or three. Any pivots give a valid partition of unity."""
_MAX_BLOCK_SIZE = 2**14
"""Elements of the candidates' tables that are applied to the draws at a time."""


class Evidence(NamedTuple):
    """What the log densities show, with one row for each candidate."""

    is_invariant: jax.Array
    has_barrier: jax.Array
    has_other_mode: jax.Array
    """For each element too: whether the image has mass though no draw is near it."""
    is_excluded: jax.Array
    """Whether the images are outside the support."""


class Selection(NamedTuple):
    """The state of the choice of the group's factors. Masks are over the candidates."""

    is_generator: jax.Array
    """Invariant, and no product of smaller candidates."""
    is_unbalanced: jax.Array
    """The draws favour one side of it, so that ignoring it gives a wrong value."""
    is_pending: jax.Array
    """It is unbalanced or separates modes, and no factor has it yet."""
    is_permuted: jax.Array
    """With `is_negated`, a mask of the elements that the factors so far change."""
    is_negated: jax.Array


@jit_or_numpy()
def analyze_images(
    candidates: Candidates, draws: jax.Array, values: jax.Array, noise_std: jax.Array
) -> Evidence:
    """Interpret the log densities, of shape (image or midpoint, test draw, candidate)."""
    at_draws = values[0, :, :1]
    changes = values - at_draws
    tolerance = compute_tolerance(at_draws, draws.shape[1], noise_std)
    is_invariant = (xp.abs(changes[0]) <= tolerance).all(0)
    mean, variance = draws.mean(0), draws.var(0)
    gaps = mean - candidates.signs * mean[candidates.indices]
    is_separated = xp.square(gaps) > _MIN_SEPARATION**2 * (variance + variance[candidates.indices])
    has_mass = (changes[0] > math.log(_MIN_MASS_RATIO)).all(0)
    has_barrier = ~(changes[-1].mean(0) >= -_MIN_BARRIER)
    has_other_mode = is_separated & (has_mass & ~is_invariant)[:, None]
    return Evidence(is_invariant, has_barrier, has_other_mode, (values[0] == -xp.inf).all(0))


def compute_tolerance(values: Any, num_elements: int, noise_std: Any) -> Any:
    """Return how far a log density may be from these values, and count as equal."""
    spacing = jnp.finfo(values.dtype).eps * (abs(values) + num_elements)
    return _MIN_TOLERANCE + _TOLERANCE_FACTOR * (spacing + noise_std)


@jit_or_numpy()
def start_selection(candidates: Candidates, draws: jax.Array, evidence: Evidence) -> Selection:
    """Find the symmetries to count. One mode that the chains cover needs no relabelling."""

    def measure_coverage(indices: jax.Array, signs: jax.Array) -> jax.Array:
        sides = xp.sign(draws[..., None] - signs * draws[:, indices])
        return xp.stack([xp.abs(sides.mean(0)), (sides[1:] * sides[:-1]).mean(0)]).max(1)

    tables, size = [candidates.indices.T, candidates.signs.T], _MAX_BLOCK_SIZE // draws.shape[1]
    imbalance, persistence = map_column_blocks(measure_coverage, tables, max(size, 1))
    is_generator = evidence.is_invariant & ~(candidates.contains & evidence.is_invariant).any(1)
    is_unbalanced = imbalance > _MAX_IMBALANCE
    is_needed = is_unbalanced | (persistence > _MAX_PERSISTENCE) | evidence.has_barrier
    no_elements = xp.zeros(draws.shape[1], bool)
    return Selection(
        is_generator, is_unbalanced, is_generator & is_needed, no_elements, no_elements
    )


@jit_or_numpy()
def select_factor(
    candidates: Candidates, draws: jax.Array, evidence: Evidence, state: Selection
) -> tuple[GroupFactor, Selection]:
    """Return the next factor of the group, on elements that the earlier ones do not change."""
    is_free = ~candidates.find_overlaps(state.is_permuted | state.is_negated)
    is_available = evidence.is_invariant & is_free
    is_swap, is_pending = _select_swaps(candidates, is_available, state.is_pending)
    orbits = _find_orbits((candidates.pairs & is_swap[:, None, None]).any(0))
    axes = take(candidates.axes, candidates.families[is_swap.argmax()])
    is_swapped = candidates.find_elements(is_swap)

    # An element of two components, such as a transition probability, belongs to neither.
    is_shared = is_swapped & (axes.labels[1] >= 0) & (axes.labels[1] != axes.labels[0])
    is_reflected, negated = is_swapped & axes.is_reflected, candidates.signs < 0
    labels = xp.where(is_swapped, axes.labels[0], -1)
    spans_components = (negated & (labels != labels[negated.argmax(1), None])).any(1)
    later = candidates.find_elements(is_pending & is_free & ~candidates.is_flip) & ~is_swapped
    is_blocked = spans_components | candidates.find_overlaps(is_shared | is_reflected | later)
    # A permutation maps the sign change of one component to that of another: take all or none.
    is_needed = is_pending | (state.is_generator & candidates.find_overlaps(is_swapped))
    is_eligible = is_needed & candidates.is_flip & is_free & ~is_blocked
    is_closed = candidates.find_elements(is_eligible)[axes.compute_orbit_sources(orbits)[0]].all(0)
    flips, is_chosen = _select_flips(negated, is_eligible & ~candidates.find_overlaps(~is_closed))

    is_feature = (is_swapped & ~is_shared) | flips.any(0)
    is_pending &= ~is_chosen
    # A candidate outside the group is harmless if relabelling undoes it, as it does -x for means
    # of -3 and 3. The identity is the first candidate.
    tested = xp.argsort(~(is_pending & state.is_unbalanced), stable=True)[:_MAX_RETESTED]
    tested = xp.concatenate([xp.zeros(1, tested.dtype), tested])
    images = candidates.signs[tested] * draws[:, candidates.indices[tested]]
    factor = GroupFactor(
        axes, orbits, xp.arange(len(orbits), dtype=xp.int32), flips, draws[-1], draws[-1]
    )
    factor, images = _fit_pivots(factor, images, is_feature)
    is_balanced = xp.abs(xp.sign(images - images[:, :1]).mean(0)).max(1) <= _MAX_IMBALANCE
    is_undone = ((xp.arange(len(is_free))[:, None] == tested) & is_balanced).any(1)
    return factor, state._replace(
        is_unbalanced=state.is_unbalanced & ~(is_undone & is_pending),
        is_pending=is_pending,
        is_permuted=state.is_permuted | (is_swapped & ~is_reflected),
        is_negated=state.is_negated | is_reflected | flips.any(0),
    )


def _select_swaps(
    candidates: Candidates, is_available: jax.Array, is_pending: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the invariant exchanges of one family, and the candidates that remain pending."""
    sizes, is_swap = candidates.is_changed.sum(1), is_available & ~candidates.is_flip
    family = candidates.families[(sizes * (is_swap & is_pending)).argmax()]
    is_required = is_swap & (candidates.families == family)
    is_pending = is_pending & ~is_required
    # Where clusters have equal sizes, exchanging their means without their weights is invariant at
    # most draws but not at all. So arrays that can follow the permutation do.
    reserved = candidates.find_elements(is_pending) & ~candidates.find_elements(is_required)
    is_swap &= is_required | (candidates.contains & is_required).any(1)
    is_swap &= ~candidates.find_overlaps(reserved)
    by_family = is_swap & (candidates.families == xp.arange(len(candidates.axes.labels))[:, None])
    is_complete = by_family.sum(1) == is_required.sum()
    return by_family[((by_family * sizes).sum(1) * is_complete).argmax()], is_pending


def _select_flips(negated: jax.Array, is_eligible: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the masks of the first disjoint sign changes, and which candidates they are."""
    indices = xp.argsort(~is_eligible, stable=True)[:_MAX_FLIPS]
    flips = negated[indices] & is_eligible[indices, None]
    flips &= ~(flips & (flips.cumsum(0) > 1)).any(1, keepdims=True)
    return flips, ((xp.arange(len(negated))[:, None] == indices) & flips.any(1)).any(1)


def _find_orbits(pairs: jax.Array) -> jax.Array:
    """Return the reflexive and transitive closure of a symmetric relation."""
    orbits = pairs | xp.eye(len(pairs), dtype=bool)
    for _ in range((len(pairs) - 1).bit_length()):
        orbits = (orbits[:, :, None] & orbits).any(1)
    return orbits


def _fit_pivots(
    factor: GroupFactor, images: jax.Array, is_feature: jax.Array
) -> tuple[GroupFactor, jax.Array]:
    """Fit the pivots by stochastic EM, from the draw in `factor.mean`, and relabel the images.

    `images` has shape (draw, candidate, element), and the fit is to those under the identity.
    """
    draws, rows = images[:, 0], images.reshape(-1, images.shape[2])

    def invert_variance(variance: jax.Array) -> jax.Array:
        is_used = is_feature & (variance > jnp.finfo(draws.dtype).tiny)
        return xp.where(is_used, 1 / xp.where(is_used, variance, 1), 0)

    def update_pivots(state: tuple) -> tuple:
        step, mean, precision, _ = state
        relabeled = factor._replace(mean=mean, precision=precision).relabel(rows, step)
        relabeled = relabeled.reshape(images.shape)
        mean, variance = relabeled[:, 0].mean(0), relabeled[:, 0].var(0)
        return step + 1, mean, invert_variance(variance), relabeled

    # The distance to the nearest component does not depend on the labels, and is small only in the
    # elements that separate the components.
    values = factor.gather_components(draws)
    is_unsigned = factor.flips.any(0)
    offsets = xp.where(is_unsigned, xp.abs(values) - xp.abs(factor.mean), values - factor.mean)
    initial = xp.int32(1), factor.mean, invert_variance(xp.square(offsets).min(1).mean(0)), images
    _, mean, precision, images = fori_loop(_NUM_EM_STEPS, update_pivots, initial)
    return _rank_pivots(factor._replace(mean=mean, precision=precision)), images


def _rank_pivots(factor: GroupFactor) -> GroupFactor:
    """Match the outermost pivots first. One between two others could take the wrong neighbour."""
    mean = xp.where(factor.flips.any(0), xp.abs(factor.mean), factor.mean)
    means, precisions = factor.gather_components(xp.stack([mean, factor.precision]))
    terms = xp.abs(precisions).mean(0) * xp.square(mean - means.mean(0))
    components = xp.arange(len(factor.orbits))
    distances = xp.where(factor.axes.labels[0] == components[:, None], terms, 0).sum(1)
    return factor._replace(ranks=xp.argsort(xp.argsort(-distances)).astype(xp.int32))
