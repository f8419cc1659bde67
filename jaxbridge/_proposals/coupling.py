"""Coupling layers (Dinh et al. 2017), for dependence that no closed form captures."""

from typing import NamedTuple

import jax
import numpy as np

from .._backend.arrays import fori_loop, matmul, take, xp

_MIN_WIDTH, _MAX_WIDTH = 16, 64  # hidden units: a heuristic that trades capacity for time
_ACTIVATION_MEAN = 1.35  # E √(1 + z²) for a standard normal z
_MAX_LOG_SLOPE = 4  # a soft bound on each log scale and log slope, which keeps training stable


class Couplings(NamedTuple):
    """Each layer transforms half of the coordinates, conditional on the other half.

    Its inverse is x + gain · softsign(x), where x = (position − shift) / scale. Fields have a
    leading layer axis. Internally points are columns, since XLA vectorizes the last axis.
    """

    hidden_weights: jax.Array
    hidden_bias: jax.Array
    output_weights: jax.Array

    @classmethod
    def init(cls, key: jax.Array, num_dimensions: int) -> Couplings:
        """Return the identity transform, with random hidden weights."""
        num_layers, num_inputs = len(_build_permutations(num_dimensions)), num_dimensions // 2
        width = min(max(num_dimensions, _MIN_WIDTH), _MAX_WIDTH)
        noise = jax.random.normal(key, (num_layers, width, num_inputs + 1), xp.float32)
        bias, weights = xp.split(noise.astype(float), [1], axis=-1)
        shape = (num_layers, 3 * (num_dimensions - num_inputs), 2 * num_inputs + width + 1)
        return cls(weights / max(num_inputs, 1) ** 0.5, bias / 2, xp.zeros(shape))

    def forward(self, base: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._apply_layers(base, is_inverse=False)

    def inverse(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._apply_layers(position, is_inverse=True)

    def _apply_layers(self, points: jax.Array, is_inverse: bool) -> tuple[jax.Array, jax.Array]:
        permutations = _build_permutations(points.shape[1])
        layers = jax.tree.map(xp.asarray, (self, permutations, permutations.argsort(1)))

        def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            columns, log_det, index = state
            layer, permutation, inverse_permutation = take(layers, index)
            inputs, outputs = xp.split(_permute_rows(columns, permutation), [len(columns) // 2])
            shift, log_scale, gain = layer._evaluate_conditioner(inputs)
            if is_inverse:
                inner = (outputs - shift) * xp.exp(-log_scale)
                outputs = inner + gain * inner / (1 + xp.abs(inner))
            else:
                inner = _invert_softsign_residual(outputs, gain)
                outputs = shift + inner * xp.exp(log_scale)
            log_det += (log_scale - xp.log(1 + gain / xp.square(1 + xp.abs(inner)))).sum(0)
            columns = _permute_rows(xp.concatenate([inputs, outputs]), inverse_permutation)
            return columns, log_det, index + (1 if is_inverse else -1)

        initial = points.T, xp.zeros_like(points[:, 0]), 0 if is_inverse else len(permutations) - 1
        columns, log_det, _ = fori_loop(len(permutations), step, initial)
        return columns.T, log_det

    def _evaluate_conditioner(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        hidden = xp.concatenate([inputs, matmul(self.hidden_weights, inputs) + self.hidden_bias])
        # This even activation is asymptotically linear, and so is the extrapolation.
        activations = xp.sqrt(1 + xp.square(hidden)) - _ACTIVATION_MEAN
        features = xp.concatenate([inputs / 2, activations, xp.ones_like(hidden[:1])])
        shift, *logs = xp.split(matmul(self.output_weights, features), 3)
        log_scale, log_slope = (x / xp.sqrt(1 + xp.square(x / _MAX_LOG_SLOPE)) for x in logs)
        return shift, log_scale, xp.exp(log_slope) - 1


def _invert_softsign_residual(value: jax.Array, gain: jax.Array) -> jax.Array:
    """Solve x + gain · x / (1 + |x|) = value, a quadratic equation, without cancellation."""
    linear = 1 + gain - xp.abs(value)
    total = xp.abs(linear) + xp.sqrt(xp.square(linear) + 4 * xp.abs(value))
    return xp.where(linear > 0, 2 * value / total, xp.sign(value) * total / 2)


def _permute_rows(array: jax.Array, permutation: jax.Array) -> jax.Array:
    return xp.take(array, permutation, axis=0, mode="clip")


def _build_permutations(num_dimensions: int) -> np.ndarray:
    """Return each layer's order of the coordinates. It conditions on the first half."""
    identity = np.arange(num_dimensions)
    odd_first = np.concatenate([identity[1::2], identity[::2]])
    return np.stack([identity, odd_first, odd_first[::-1], identity[::-1]])
