"""The default and the defensive proposal of importance sampling, on the unconstrained scale."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._backend.arrays import take
from ..._backend.dispatch import jit
from ..._proposals.base import Transform, compute_base_log_density, sample_base

_EXTRA_SCALES, _TAIL_WEIGHTS = (0, 0.1, 0.2, 0.4), (0.25, 0.4, 0.6)
"""The grid of widths, over √dimension, and of tails. The draws say little about the far tails, so
even the lightest is heavy."""


class Proposal(Protocol):
    """A normalised distribution of points of shape (point, parameter), as a pytree."""

    def sample(self, key: jax.Array, num_points: int) -> jax.Array:
        """Return independent points. One that falls outside the target's support is NaN."""
        ...

    def log_prob(self, points: jax.Array) -> jax.Array: ...


class WidenedGaussian(NamedTuple):
    """A fitted Gaussian with a larger scale and heavier tails."""

    transform: Transform
    scale: jax.Array
    """Repeated for each parameter."""
    tail_weight: jax.Array

    def sample(self, key: jax.Array, num_points: int) -> jax.Array:
        base = sample_base(key, (len(self.scale), num_points), self.tail_weight).T
        return self.transform.forward(self.scale * base)[0]

    def log_prob(self, points: jax.Array) -> jax.Array:
        base, log_det = self.transform.inverse(points)
        log_base = compute_base_log_density(base / self.scale, self.tail_weight)
        return log_base - jnp.log(self.scale).sum() - log_det


@jit()
def fit_scale_and_tail_weight(
    transforms: Transform, draws: jax.Array, log_density: jax.Array
) -> WidenedGaussian:
    """Give the first fold's Gaussian the scale and the tails under which the weights vary least.

    The second moment of the weights is proportional to their mean at the posterior draws.
    """
    transform = take(transforms, 0)
    rows = jax.lax.collapse(draws, 0, 2)
    scales = 1 + jnp.array(_EXTRA_SCALES) / rows.shape[1] ** 0.5
    scales, tail_weights = (grid.ravel() for grid in jnp.meshgrid(scales, jnp.array(_TAIL_WEIGHTS)))

    def build_candidate(index: jax.Array) -> WidenedGaussian:
        return WidenedGaussian(
            transform, jnp.full(rows.shape[1], scales[index]), tail_weights[index]
        )

    log_proposal = jax.vmap(lambda index: build_candidate(index).log_prob(rows))(
        jnp.arange(len(scales))
    )
    return build_candidate(jax.nn.logsumexp(log_density.ravel() - log_proposal, axis=1).argmin())


class DefensiveMixture(NamedTuple):
    """No weight exceeds the likelihood over `prior_weight` (Hesterberg 1995)."""

    main: Proposal
    prior: Proposal
    prior_weight: ArrayLike

    def sample(self, key: jax.Array, num_points: int) -> jax.Array:
        keys = jax.random.split(key, 3)
        is_prior = jax.random.bernoulli(keys[0], self.prior_weight, (num_points, 1))
        from_prior = self.prior.sample(keys[1], num_points)
        return jnp.where(is_prior, from_prior, self.main.sample(keys[2], num_points))

    def log_prob(self, points: jax.Array) -> jax.Array:
        return jnp.logaddexp(
            jnp.log(self.prior_weight) + self.prior.log_prob(points),
            jnp.log(1 - self.prior_weight) + self.main.log_prob(points),
        )
