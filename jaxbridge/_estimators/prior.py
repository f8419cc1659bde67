"""What the estimators that sample their own points share: the prior, and the checks of rounding."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._backend.arrays import xp
from .._backend.dispatch import jit_or_numpy, stop_gradient
from .._backend.traced_function import TracedFunction, trace_function
from .._core.density import Density
from .._core.precision import can_retry_in_float64, check_precision
from .._core.status import DiagnosticResult, select_first_failure
from .._core.target import PyTree, Target
from .._diagnostics.thresholds import Check
from .._numerics.rounding import (
    compute_log_density_rounding,
    compute_mean_and_std,
    compute_rounding_std,
)
from .._numerics.weight_statistics import mask_invalid
from .inputs import check_num_parameters


class TracedDistribution(NamedTuple):
    """A normalised distribution of flat unconstrained points, such as a target's prior."""

    sampler: TracedFunction
    """Maps a key to one unconstrained position."""
    density: Density

    @classmethod
    def from_functions(
        cls, target: Target, sample: Callable, log_prob: Callable, key: jax.Array
    ) -> TracedDistribution:
        sampler = trace_function(sample, key, is_random=True)
        check_num_parameters(sum(leaf.size for leaf in jax.tree.leaves(sampler.output_shapes)))
        density = Density.from_target(target, sampler.output_shapes, log_prob)
        return stop_gradient(cls(sampler, density))

    @classmethod
    def from_prior(cls, target: Target, key: jax.Array) -> TracedDistribution:
        """Trace a target's prior, or raise if it has no proper one."""
        return cls.from_functions(target, target.sample_prior, target.log_prior, key)

    def sample(self, key: jax.Array, num_points: int) -> jax.Array:
        positions = self.density.map(self.sampler, jax.random.split(key, num_points))
        return flatten_positions(self.density, positions)

    def log_prob(self, points: jax.Array) -> jax.Array:
        return self.density.to_float64()(points)


def compute_log_ratio(log_density: jax.Array, log_proposal: jax.Array) -> jax.Array:
    """Return log(density / proposal), with -inf where that is NaN or +inf."""
    return mask_invalid(log_density - log_proposal)


def flatten_positions(density: Density, positions: PyTree) -> jax.Array:
    """Return unconstrained positions as rows. One that rounded onto a bound moves just inside."""
    points = density.layout.flatten(jax.tree.map(lambda x: x[None], positions))[0].astype(float)
    return xp.where(xp.isinf(points), xp.sign(points) * get_bound_value(), points)


def get_bound_value() -> float:
    """Return the unconstrained value that stands for a bound. Its exponential is a normal float."""
    return 0.9 * math.log(jnp.finfo(jnp.result_type(float)).max)


@jit_or_numpy()
def check_rounding(points: jax.Array, log_density: jax.Array) -> tuple[jax.Array, DiagnosticResult]:
    """Return the rounding error of logml, from posterior points, and its checks."""
    limits = jnp.finfo(points.dtype)
    mean, std = compute_mean_and_std(points)
    ratios = compute_rounding_std(mean, std, float(limits.eps)) / (std + limits.tiny)
    rounding = compute_log_density_rounding(log_density, points.shape[1])
    return xp.hypot(rounding, xp.square(xp.minimum(ratios, 1)).sum()), select_first_failure(
        Check.DRAW_ROUNDING.evaluate(ratios), Check.DENSITY_ROUNDING.evaluate(rounding)
    )


def check_point_precision(
    points: jax.Array, log_density: jax.Array, target_se: float | None
) -> None:
    """Require float64 if float32 does not resolve these posterior points or their log densities."""
    if can_retry_in_float64():
        rounding, result = check_rounding(points, log_density)
        check_precision(result.code, rounding, target_se)
