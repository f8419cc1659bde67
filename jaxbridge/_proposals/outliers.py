"""Measure what a small round of Laplace proposals is likely to miss, such as a small mode.

The stage bridges only a few draws, which can all miss such a region too. So the most outlying draws
are weighted in addition.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backend.arrays import xp


class OutlierErrors(NamedTuple):
    """The errors of logml that the proposals' own spread may not show."""

    uncovered_mass: Any
    """The fraction of the draws whose weights are so high that no round is likely to get there."""
    tail_variance: Any
    """The relative variance, for one proposal, from the far tails of the hyperparameters."""


@dataclasses.dataclass(frozen=True)
class OutlierTest:
    """Compares the weights of the most outlying draws of interleaved groups with typical ones."""

    num_groups: int = 32
    max_weight_ratio: float = 2
    """To the median weight. A round seldom samples a small region whose weights are higher."""
    max_weight_deviations: float = 6
    """In median absolute deviations of the log weights. Their usual spread is already in `se`."""
    tail_quantile: float = 2.27
    """Of the normal. The tails hold 6 of a round's 512 points, 3 on each side of one dimension, so
    that a round misses any smaller region in at least 1 call of 20."""

    def estimate_errors(
        self,
        distances: Any,
        squared_radii: Any,
        num_hyperparameters: Any,
        compute_log_weights: Callable[[Any], Any],
    ) -> OutlierErrors:
        """Return both errors.

        Args:
            distances: For each draw, its largest distance from the mean, in sds.
            squared_radii: For each draw, of its hyperparameters in the proposal's normal base.
            num_hyperparameters: The degrees of freedom of those radii.
            compute_log_weights: From the indices of draws to their log weights.
        """
        group_size, half = len(distances) // self.num_groups, self.num_groups // 2
        in_tails = _find_group_maxima(squared_radii, half)
        rows = [_find_group_maxima(distances, self.num_groups), in_tails]
        log_weights = compute_log_weights(xp.concatenate([*rows, np.arange(half) * 2 * group_size]))
        outlying, at_tails, typical = xp.split(log_weights, [2 * half, 3 * half])
        center = xp.median(typical)

        margin = self.max_weight_deviations * xp.median(xp.abs(typical - center))
        margin += math.log(self.max_weight_ratio)
        is_uncovered = outlying > center + margin
        # The count in each group is taken as Poisson.
        uncovered_mass = xp.minimum(-xp.log1p(-is_uncovered.mean()) / group_size, 1)

        # A lattice does nothing for so rare a region. Its variance is then that of importance
        # sampling: the mean, over the posterior, of the weight within it.
        spread = 2 / (9 * num_hyperparameters)  # For the χ² quantile (Wilson and Hilferty 1931).
        limit = num_hyperparameters * (1 - spread + self.tail_quantile * xp.sqrt(spread)) ** 3
        is_tail = squared_radii > limit
        # A higher weight is uncovered mass, or is in a neck that the precision does not resolve.
        is_counted = is_tail[in_tails] & (at_tails <= center + margin)
        weights = xp.where(is_counted, xp.exp(xp.minimum(at_tails - center, margin)), 0)
        mean_weight = weights.sum() / xp.maximum(is_counted.sum(), 1)
        return OutlierErrors(uncovered_mass, mean_weight * is_tail.mean())


def _find_group_maxima(values: Any, num_groups: int) -> Any:
    """Return the index of the largest value in each interleaved group. A compiled sort is slow."""
    groups = values[: len(values) - len(values) % num_groups].reshape(-1, num_groups)
    return groups.argmax(0) * num_groups + np.arange(num_groups)
