"""Monotone splines that map a standard normal to each coordinate's marginal distribution."""

from typing import NamedTuple

import jax
import numpy as np

from .._backend.arrays import subsample_evenly, to_column_major, xp
from .._backend.special import import_special_functions

_MAX_SORTED_DRAWS = 512  # sorting is slow, so a subsample locates the knots
_KNOTS_PER_CUBE_ROOT = 1.2  # a heuristic factor on a histogram's optimal rate, ∛num_draws
_MIN_KNOTS = 4  # the slope of each tail is a secant over three knots
_CUBIC_KNOT_WEIGHT = 0.3  # a heuristic that spaces knots more widely in the tails
# Repeated draws can make quantiles coincide. These keep the scale and all slopes positive.
_MIN_RELATIVE_SCALE, _MIN_INPUT_SPACING, _MIN_OUTPUT_SPACING = 1e-6, 1e-4, 1e-5


class MarginalSplines(NamedTuple):
    """position = center + scale · sinh(spline(base)), elementwise.

    The splines are monotone and rational quadratic (Gregory and Delbourgo 1982; Durkan et al.
    2019), and linear beyond their knots. The last three fields have shape (knot, dimension).
    """

    center: jax.Array
    scale: jax.Array
    inputs: jax.Array
    outputs: jax.Array
    slopes: jax.Array

    def forward(self, base: jax.Array) -> tuple[jax.Array, jax.Array]:
        base = to_column_major(base)
        clipped = xp.clip(base, self.inputs[0], self.inputs[-1])
        segment = self._find_segment(self.inputs, clipped)
        fraction = (clipped - segment.left) / segment.width
        slope = segment.compute_slope(fraction)
        output = segment.compute_value(fraction) + slope * (base - clipped)
        return self.center + self.scale * xp.sinh(output), self._compute_log_det(slope, output)

    def inverse(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        output = xp.arcsinh((to_column_major(position) - self.center) / self.scale)
        clipped = xp.clip(output, self.outputs[0], self.outputs[-1])
        segment = self._find_segment(self.outputs, clipped)
        fraction = segment.solve_fraction(clipped)
        slope = segment.compute_slope(fraction)
        base = segment.left + fraction * segment.width + (output - clipped) / slope
        return base, self._compute_log_det(slope, output)

    def _find_segment(self, knots: jax.Array, values: jax.Array) -> _Segment:
        width, height = xp.diff(self.inputs, axis=0), xp.diff(self.outputs, axis=0)
        slopes = (part * width / height for part in (self.slopes[:-1], self.slopes[1:]))
        tables = self.inputs[:-1], width, self.outputs[:-1], height, *slopes
        rows = xp.asarray(sum((values > knot).astype(xp.int8) for knot in knots[1:-1]), int)
        indices = rows * knots.shape[1] + xp.arange(knots.shape[1])
        return _Segment(*(xp.take(table.ravel(), indices.T, mode="clip").T for table in tables))

    def _compute_log_det(self, slope: jax.Array, output: jax.Array) -> jax.Array:
        exponential = xp.exp(output)  # NumPy vectorizes exp, and not cosh.
        return xp.log(self.scale / 2 * slope * (exponential + 1 / exponential)).sum(1)


class _Segment(NamedTuple):
    """A spline segment, as a function of t in [0, 1]. End slopes are relative to its secant."""

    left: jax.Array
    width: jax.Array
    bottom: jax.Array
    height: jax.Array
    left_slope: jax.Array
    right_slope: jax.Array

    def compute_value(self, t: jax.Array) -> jax.Array:
        numerator = self.height * t * (t + self.left_slope * (1 - t))
        return self.bottom + numerator / self._compute_denominator(t)

    def compute_slope(self, t: jax.Array) -> jax.Array:
        numerator = self.right_slope * t**2 + 2 * t * (1 - t) + self.left_slope * (1 - t) ** 2
        return self.height / self.width * numerator / self._compute_denominator(t) ** 2

    def solve_fraction(self, value: jax.Array) -> jax.Array:
        y = (value - self.bottom) / self.height
        linear = self.left_slope * (1 - y) - self.right_slope * y
        return 2 * y / (linear + 2 * y + xp.sqrt(linear**2 + 4 * y * (1 - y)))

    def _compute_denominator(self, t: jax.Array) -> jax.Array:
        return 1 + (self.left_slope + self.right_slope - 2) * t * (1 - t)


def fit_marginal_splines(draws: jax.Array) -> MarginalSplines:
    """Match each coordinate's empirical distribution function at some of its quantiles."""
    num_draws, num_sorted = len(draws), min(len(draws), _MAX_SORTED_DRAWS)
    special, draws = import_special_functions(), to_column_major(draws)
    ordered = xp.sort(subsample_evenly(draws, num_sorted).T, axis=1).T
    center = ordered[num_sorted // 2]
    octile_range = ordered[num_sorted * 7 // 8] - ordered[num_sorted // 8]
    scale = xp.maximum(octile_range, (ordered[-1] - ordered[0]) * _MIN_RELATIVE_SCALE)

    num_knots = max(round(_KNOTS_PER_CUBE_ROOT * num_draws ** (1 / 3)), _MIN_KNOTS)
    grid = np.linspace(-1, 1, num_knots)
    grid = (1 - _CUBIC_KNOT_WEIGHT) * grid + _CUBIC_KNOT_WEIGHT * grid**3
    levels = special.ndtr(special.ndtri(1 - 2 / num_sorted) * grid)
    quantiles = ordered[(levels * num_sorted).astype(int)]
    ranks = (quantiles[..., None] > draws.T).sum(2, dtype=draws.dtype) + 1
    knot_index = xp.arange(num_knots, dtype=draws.dtype)[:, None]
    inputs = special.ndtri(ranks / (num_draws + 1)) + _MIN_INPUT_SPACING * knot_index
    outputs = xp.arcsinh((quantiles - center) / scale) + _MIN_OUTPUT_SPACING * knot_index

    secants = xp.diff(outputs, axis=0) / xp.diff(inputs, axis=0)
    tails = [(outputs[a] - outputs[b]) / (inputs[a] - inputs[b]) for a, b in ((2, 0), (-1, -3))]
    slopes = xp.vstack([tails[0], 2 / (1 / secants[1:] + 1 / secants[:-1]), tails[1]])
    return MarginalSplines(center, scale, inputs, outputs, slopes)
