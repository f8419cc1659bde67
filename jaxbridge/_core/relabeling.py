"""Reduce a symmetric density to one of its copies, by a smooth partition of unity.

Let the weights w(gx) sum to 1 over a group G. If p is invariant, |G| w p has the integral of p, and
mapping a draw x to gx with probability w(gx) samples it, whichever labelling x had. Here w(x) is
the probability that a sequential matching of the components to Gaussian pivots keeps every label
and sign. It is a step function between separated modes, and has no hard edge where they overlap.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._backend.arrays import cond, fori_loop, matmul, sigmoid, xp
from .._backend.dispatch import jit, jit_or_numpy
from .coordinates import Coordinates

_EXCLUDED_SCORE = -1e30
"""In nats. Unlike -inf, it leaves differences and gradients finite."""


class ComponentAxes(NamedTuple):
    """How the labels of components index an expanded row. Arrays have shape (2, element).

    The second row is for an array with two component axes, such as a transition matrix.
    """

    labels: jax.Array
    """The component of each element, or -1."""
    strides: jax.Array
    """The distance to the same element of the next component. An element with label 0 and stride
    0 is negated when two components are exchanged, as the logit of a scalar weight is."""

    @property
    def is_reflected(self) -> jax.Array:
        return (self.labels[0] == 0) & (self.strides[0] == 0)

    def compute_sources(self, permutations: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the index and the sign of the element that moves to each index.

        Component k receives component `permutations[..., k]`.
        """
        shifts = permutations[..., self.labels] - self.labels
        indices = xp.arange(self.labels.shape[1]) + (shifts * self.strides).sum(-2)
        is_negated = self.is_reflected & (shifts[..., 0, :] != 0)
        return indices.astype(np.int32), (1 - 2 * is_negated).astype(np.int8)

    def compute_orbit_sources(self, orbits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return, at [j, e], the counterpart of element e in component j, or e if it has none."""
        components = xp.arange(len(orbits))
        return self.compute_sources(xp.where(orbits, components[:, None], components))


class GroupFactor(NamedTuple):
    """Permutations of one set of components with sign changes, and the pivots that undo them."""

    axes: ComponentAxes
    orbits: jax.Array
    """Whether two components are exchangeable, of shape (component, component)."""
    ranks: jax.Array
    """The step at which each pivot is matched to one of the remaining components."""
    flips: jax.Array
    """Disjoint masks of elements that are negated together, of shape (flip, element). Each lies
    within one component, or outside all that move. Unused rows are empty."""
    mean: jax.Array
    precision: jax.Array
    """With `mean`, the Gaussian pivot of each element. It is 0 for an element that is ignored."""

    @property
    def choices(self) -> jax.Array:
        """The components that remain for each pivot, if the earlier ones keep their labels."""
        return self.orbits & (self.ranks >= self.ranks[:, None])

    @property
    def log_num_permutations(self) -> jax.Array:
        return xp.log(self.choices.sum(1).astype(self.mean.dtype)).sum()

    @property
    def log_order(self) -> jax.Array:
        return self.log_num_permutations + math.log(2) * self.flips.any(1).sum(
            dtype=self.mean.dtype
        )

    def gather_components(self, rows: jax.Array) -> jax.Array:
        """Return, at [point, j, e], the value that component j has for element e."""
        indices, signs = self.axes.compute_orbit_sources(self.orbits)
        return rows[:, indices] * signs

    def compute_log_weights(self, rows: jax.Array) -> jax.Array:
        """Return log(|G| w) at expanded rows."""
        log_weights = (math.log(2) - xp.logaddexp(0, -self._compute_sign_logits(rows))).sum(-1)
        if len(self.orbits) == 1:
            return log_weights
        scores = self._compute_scores(rows)
        totals = _compute_masked_logsumexp(scores, self.choices, axis=2)
        log_probabilities = xp.diagonal(scores, axis1=1, axis2=2) - totals
        return log_weights + log_probabilities.sum(1) + self.log_num_permutations

    def relabel(self, rows: jax.Array, seed: jax.Array | int) -> jax.Array:
        """Map each expanded row x to gx with probability w(gx)."""
        num_components = len(self.orbits)
        uniforms = _hash_to_uniform(seed, (len(rows), num_components + len(self.flips)))
        if num_components > 1:
            permutations = self._sample_permutations(rows, uniforms[:, :num_components])
            indices, signs = self.axes.compute_sources(permutations)
            rows = xp.take_along_axis(rows, indices, 1) * signs
        is_flipped = uniforms[:, num_components:] > sigmoid(self._compute_sign_logits(rows))
        is_negated = matmul(is_flipped.astype(rows.dtype), self.flips.astype(rows.dtype)) > 0
        return xp.where(is_negated, -rows, rows)

    def _compute_sign_logits(self, values: jax.Array) -> jax.Array:
        """Return the log odds of keeping each sign, from values of shape (..., element)."""
        return _multiply_rows(values, self.flips * (2 * self.precision * self.mean))

    def _compute_scores(self, rows: jax.Array) -> jax.Array:
        """Return, at [point, k, j], the log odds that component j has pivot k, not a later one."""
        components = xp.arange(len(self.orbits))
        values, members = self.gather_components(rows), self.axes.labels[0] == components[:, None]
        log_precision = xp.log(xp.where(self.precision > 0, self.precision, 1))
        terms = (log_precision - self.precision * xp.square(values - self.mean)) / 2
        # Summing over both signs makes the match independent of them.
        sign_terms = xp.logaddexp(0, -self._compute_sign_logits(values))
        has_flip = (members[:, None] & self.flips).any(2)
        matches = (_multiply_rows(terms, members) + _multiply_rows(sign_terms, has_flip)).mT
        is_later = self.orbits & (self.ranks > self.ranks[:, None])
        later = _compute_masked_logsumexp(matches[:, None], is_later[..., None], axis=2)
        return matches - xp.where(is_later.any(1, keepdims=True), later, 0)

    def _sample_permutations(self, rows: jax.Array, uniforms: jax.Array) -> jax.Array:
        scores, components = self._compute_scores(rows), xp.arange(len(self.orbits))

        def assign_pivot(state: tuple) -> tuple:
            step, is_free, permutations = state
            pivot = (self.ranks == step).argmax()
            logits = xp.where(is_free & self.orbits[pivot], scores[:, pivot], -xp.inf)
            cumulative = xp.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
            is_above = cumulative > uniforms[:, pivot, None] * cumulative[:, -1:]
            chosen = is_above.argmax(1).astype(np.int32)[:, None]
            permutations = xp.where(components == pivot, chosen, permutations)
            return step + 1, is_free & (components != chosen), permutations

        initial = xp.int32(0), xp.ones(uniforms.shape, bool), xp.zeros(uniforms.shape, np.int32)
        return fori_loop(len(components), assign_pivot, initial)[2]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Relabeling:
    """The partition of unity of a product of groups that act on different elements."""

    coordinates: Coordinates
    factors: tuple[GroupFactor, ...]
    is_active: jax.Array | None = None
    """Under a trace, whether any member of the batch has a symmetry."""

    def add_log_weight(self, point: jax.Array, log_density: jax.Array) -> jax.Array:
        """Add log(|G| w) at one unconstrained point, inside compiled code."""

        def add_weights(total: jax.Array) -> jax.Array:
            rows = self.coordinates.expand(point[None])
            log_weight = sum(factor.compute_log_weights(rows)[0] for factor in self.factors)
            # The scores overflow only where the density is zero.
            log_weight = jnp.where(jnp.isnan(log_weight), -jnp.inf, log_weight)
            return total + log_weight.astype(total.dtype)

        if self.is_active is None:
            return add_weights(log_density)
        return cond(self.is_active, add_weights, log_density)

    def relabel(self, rows: jax.Array, first_seed: int = 0) -> jax.Array:
        """Map unconstrained rows to the copy that the pivots describe."""

        def map_rows(rows: jax.Array) -> jax.Array:
            expanded = _apply_factors(self.factors, self.coordinates.expand(rows), first_seed)
            return _select_relabeled(self.factors, rows, self.coordinates.contract(expanded))

        return map_rows(rows) if self.is_active is None else cond(self.is_active, map_rows, rows)


@jit()
def add_log_weights(relabeling: Relabeling, points: jax.Array, values: jax.Array) -> jax.Array:
    """Add log(|G| w) to the log densities at unconstrained points of shape (..., dimension)."""
    rows = jax.lax.collapse(points, 0, -1)
    return jax.vmap(relabeling.add_log_weight)(rows, values.ravel()).reshape(values.shape)


@jit()
def randomize_labels(relabeling: Relabeling, points: jax.Array) -> jax.Array:
    """Map each unconstrained point by a uniformly random element of the group."""
    factors = tuple(part._replace(precision=0 * part.precision) for part in relabeling.factors)
    uniform = dataclasses.replace(relabeling, factors=factors)
    # A relabelled draw is not independent of the random numbers that chose its labels.
    return uniform.relabel(jax.lax.collapse(points, 0, -1), len(factors)).reshape(points.shape)


@jit_or_numpy()
def _apply_factors(factors: tuple[GroupFactor, ...], rows: jax.Array, seed: int) -> jax.Array:
    for index, factor in enumerate(factors):
        rows = factor.relabel(rows, seed + index)
    return rows


@jit_or_numpy()
def _select_relabeled(
    factors: tuple[GroupFactor, ...], rows: jax.Array, relabeled: jax.Array
) -> jax.Array:
    """Keep a row exactly if there is no symmetry, or if it is invalid and must be reported."""
    is_valid = xp.isfinite(rows).all(1, keepdims=True)
    return xp.where(is_valid & (factors[0].log_order > 0), relabeled, rows)


def _multiply_rows(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Return `values @ weights.T` for values with any leading axes."""
    product = matmul(values.reshape(-1, values.shape[-1]), weights.astype(values.dtype).T)
    return product.reshape(*values.shape[:-1], len(weights))


def _compute_masked_logsumexp(values: jax.Array, mask: jax.Array, axis: int) -> jax.Array:
    values = xp.where(mask, values, _EXCLUDED_SCORE)
    largest = values.max(axis, keepdims=True)
    return largest.squeeze(axis) + xp.log(xp.exp(values - largest).sum(axis))


def _hash_to_uniform(seed: jax.Array | int, shape: tuple[int, int]) -> jax.Array:
    """Return pseudorandom numbers in (0, 1) that NumPy and JAX agree on, with no key.

    They are a counter, mixed by the 32-bit finaliser of MurmurHash3 (Appleby).
    """
    offset = xp.asarray([seed + 1]).astype(np.uint32) * np.uint32(0x9E3779B9)
    bits = xp.arange(math.prod(shape), dtype=np.uint32) + offset
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return ((bits >> 12).astype(np.float32).reshape(shape) + 0.5) / 2**20
