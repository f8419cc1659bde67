"""A normalizing flow, which needs no gradients: a Gaussian copula, then coupling layers."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._backend.arrays import matmul, select, stack
from .._backend.dispatch import jit, jit_or_numpy
from .base import ComposedTransform, compute_log_likelihood, select_best_fit
from .copula import CopulaFitter
from .coupling import Couplings
from .fitters import FittedProposal, TrainingData, is_sample_supported
from .ica import Linear
from .mixture import MixtureFitter, Modes, fit_within_modes, whiten_within_modes

# Heuristic settings of AdamW. Gradient noise grows with num_dimensions, so the learning rate falls
# with it. Overfitting grows with num_dimensions / num_draws, and so does the weight decay.
_MAX_LEARNING_RATE, _LEARNING_RATE_SCALE = 0.01, 0.3
_MAX_WEIGHT_DECAY, _WEIGHT_DECAY_SCALE = 5, 100
_MAX_GRADIENT_NORM = 5.0  # limits the influence of a batch with outliers
_SECOND_MOMENT_DECAY = 0.99  # averages over 100 steps, since training is short
_AVERAGING_RATE = 0.03  # averages the parameters over about 30 steps, to reduce their noise
_DRAWS_PER_VALIDATION_POINT = 10  # trades training data for the accuracy of early stopping


class _Parameters(NamedTuple):
    linear_correction: jax.Array
    """Its strict triangles define the unit LU factors of a matrix, whose determinant is 1."""
    couplings: Couplings


class _TrainingState(NamedTuple):
    epoch: jax.Array
    carry: tuple
    """The parameters, their moving average, and the optimizer's state."""
    best_parameters: _Parameters
    best_loss: jax.Array
    num_epochs_without_improvement: jax.Array


@dataclasses.dataclass(frozen=True)
class FlowFitter:
    """Trains coupling layers and the better copula's axes by maximum likelihood.

    The defaults are heuristics that trade training time for fit.
    """

    name = "flow"
    batch_size: int = 128
    steps_per_epoch: int = 50
    max_epochs: int = 40
    max_epochs_without_improvement: int = 6
    min_improvement: float = 0.01
    """The decrease in validation loss, in nats for each draw, that counts as an improvement."""
    mixture: MixtureFitter = dataclasses.field(default_factory=MixtureFitter)

    def is_applicable(self, num_draws: int, num_dimensions: int, has_gradient: bool) -> bool:
        return is_sample_supported(num_draws, num_dimensions)

    def fit_proposal(self, key: jax.Array, data: TrainingData) -> FittedProposal:
        modes = self.mixture.fit_modes(data)

        def fit_flow(draws: jax.Array) -> ComposedTransform:
            copulas = [CopulaFitter(use_ica).fit_copula(data, draws) for use_ica in (False, True)]
            copula = _select_copula(copulas, data.validation_draws, modes)
            return self._train_flow(key, copula, draws)

        return fit_within_modes(data, modes, fit_flow)

    @jit("self")
    def _train_flow(
        self, key: jax.Array, copula: ComposedTransform, draws: jax.Array
    ) -> ComposedTransform:
        import optax

        num_draws, num_dimensions = draws.shape
        axes, *layers = copula.layers
        assert isinstance(axes, Linear)
        num_validation_points = num_draws // _DRAWS_PER_VALIDATION_POINT
        init_key, key = jax.random.split(key)

        def correct_axes(parameters: _Parameters) -> jax.Array:
            identity, correction = jnp.eye(num_dimensions), parameters.linear_correction
            lower, upper = jnp.tril(correction, -1) / 2, jnp.triu(correction, 1) / 2
            return matmul(axes.inverse_factor, matmul(identity + lower, identity + upper))

        def compute_loss(parameters: _Parameters, batch: jax.Array) -> jax.Array:
            corrected = axes._replace(inverse_factor=correct_axes(parameters))
            flow = ComposedTransform((corrected, *layers, parameters.couplings))
            return -compute_log_likelihood(flow, batch).mean()

        peak_rate = min(_MAX_LEARNING_RATE, _LEARNING_RATE_SCALE / num_dimensions)
        max_steps = self.max_epochs * self.steps_per_epoch
        schedule = optax.warmup_cosine_decay_schedule(0, peak_rate, self.steps_per_epoch, max_steps)
        weight_decay = min(_WEIGHT_DECAY_SCALE * num_dimensions / num_draws, _MAX_WEIGHT_DECAY)
        adamw = optax.adamw(schedule, b2=_SECOND_MOMENT_DECAY, weight_decay=weight_decay)
        optimizer = optax.chain(optax.clip_by_global_norm(_MAX_GRADIENT_NORM), adamw)

        def step(carry: tuple, rows: jax.Array) -> tuple[tuple, None]:
            parameters, average, opt_state = carry
            gradient = jax.grad(compute_loss)(parameters, draws[rows])
            updates, opt_state = optimizer.update(gradient, opt_state, parameters)
            parameters = optax.apply_updates(parameters, updates)
            average = optax.incremental_update(parameters, average, _AVERAGING_RATE)
            return (parameters, average, opt_state), None

        def run_epoch(state: _TrainingState) -> _TrainingState:
            average, shape = state.carry[1], (self.steps_per_epoch, self.batch_size)
            loss = compute_loss(average, draws[:num_validation_points])
            has_improved = loss < state.best_loss - self.min_improvement
            epoch_key = jax.random.fold_in(key, state.epoch)
            rows = jax.random.randint(epoch_key, shape, num_validation_points, num_draws)
            return _TrainingState(
                state.epoch + 1,
                jax.lax.scan(step, state.carry, rows)[0],
                select(loss < state.best_loss, average, state.best_parameters),
                jnp.fmin(loss, state.best_loss),
                jnp.where(has_improved, 0, state.num_epochs_without_improvement + 1),
            )

        def should_continue(state: _TrainingState) -> jax.Array:
            improves = state.num_epochs_without_improvement < self.max_epochs_without_improvement
            return (state.epoch <= self.max_epochs) & improves

        initial = _Parameters(jnp.zeros_like(axes.factor), Couplings.init(init_key, num_dimensions))
        carry = (initial, initial, optimizer.init(initial))  # pyright: ignore[reportArgumentType]
        zero, infinity = jnp.int32(0), jnp.full((), jnp.inf, float)
        state = _TrainingState(zero, carry, initial, infinity, zero)
        best = jax.lax.while_loop(should_continue, run_epoch, state).best_parameters
        corrected = Linear.from_inverse_factor(axes.mean, correct_axes(best))
        return ComposedTransform((corrected, *layers, best.couplings))


@jit_or_numpy()
def _select_copula(
    copulas: list[ComposedTransform], validation_draws: jax.Array, modes: Modes | None
) -> ComposedTransform:
    return select_best_fit(stack(copulas), whiten_within_modes(validation_draws, modes))
