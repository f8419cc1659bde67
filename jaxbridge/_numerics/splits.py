"""Which draws train a proposal and which are bridged. No draw does both for one proposal."""

import enum

import jax

from .._backend.arrays import xp


class Split(enum.Enum):
    """A division of each chain."""

    HALF = enum.auto()
    """Train on the first half and bridge the second, as the textbook does."""
    CYCLIC = enum.auto()
    """Bridge each third with a fit to the third before it. That uses every draw, and leaves the
    three errors uncorrelated, as two swapped halves would not."""
    HOLDOUT = enum.auto()
    """Bridge only the last third. A proposal with many parameters gains more from one good fit."""

    def apply(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the training and held-out parts of (chain, draw, ...), as (fold, point, ...)."""
        num_chains, length, *shape = values.shape
        if self is not Split.CYCLIC:
            end = length // 2 if self is Split.HALF else length - length // 3
            return values[:, :end].reshape(1, -1, *shape), values[:, end:].reshape(1, -1, *shape)
        thirds = values[:, length % 3 :].reshape(num_chains, 3, -1, *shape)
        held_out = thirds.swapaxes(0, 1).reshape(3, -1, *shape)
        return xp.roll(held_out, 1, axis=0), held_out


def merge_folds(held_out: jax.Array, num_chains: int) -> jax.Array:
    """Put held-out values of shape (fold, point, ...) back in the order (chain, draw, ...)."""
    num_folds, _, *shape = held_out.shape
    by_chain = held_out.reshape(num_folds, num_chains, -1, *shape)
    return by_chain.swapaxes(0, 1).reshape(num_chains, -1, *shape)


def thin_folds(points: jax.Array, num_chains: int, min_points: int) -> jax.Array:
    """Keep at least `min_points` of (fold, point, ...), evenly spaced in every chain."""
    num_folds, num_points, *shape = points.shape
    by_chain = points.reshape(num_folds, num_chains, -1, *shape)
    return by_chain[:, :, :: max(num_points // min_points, 1)].reshape(num_folds, -1, *shape)
