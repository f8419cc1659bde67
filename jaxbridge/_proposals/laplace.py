"""A Laplace approximation of the latent variables at each value of the hyperparameters.

This is the conditional of nested Laplace approximations (Rue, Martino and Chopin 2009), used as a
proposal. It is computed from the density at each point, so it is as good in a part of the posterior
that the sampler missed as anywhere else.
"""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._backend.arrays import map_sequentially, select, softmax, squared_norm, xp
from .._backend.dispatch import is_traced, use_library_of, while_loop
from .._core.partial_gradients import compute_partial_gradients, select_shared_leaves
from .._core.precision import require_float64
from .._numerics.arrowhead import ArrowheadFactor, ArrowheadVector
from .._numerics.weight_statistics import mask_invalid
from .base import ComposedTransform
from .fitters import FittedProposal, TrainingData
from .johnson import fit_johnson_copula
from .outliers import OutlierErrors, OutlierTest
from .sparsity import ArrowheadPattern, DensePattern, find_sparsity
from .structure import MIN_STRUCTURE_DRAWS, Partition

_MAX_BATCH_ELEMENTS, _MAX_TRACED_BATCH_ELEMENTS = 2**21, 2**18
"""The values of the gradients to hold at once. Compiled loops are fastest within a CPU's cache."""


class _Approximation(NamedTuple):
    """Gaussians in units of `steps` from `origin`, with precision LLᵀ and mean L⁻ᵀ `shift`."""

    origin: Any
    factor: ArrowheadFactor
    shift: ArrowheadVector


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LaplaceTransform:
    """The first coordinates of the base give the hyperparameters, and the rest the latents."""

    partition: Partition
    marginal: ComposedTransform
    pattern: ArrowheadPattern | DensePattern
    start: Any
    """The position from which Newton's method starts."""
    steps: Any
    """Of the finite differences. They are also the unit of each latent variable."""
    num_iterations: int = dataclasses.field(metadata={"static": True})
    compute_gradients: Callable[[Any], Any] = dataclasses.field(metadata={"static": True})
    """In the latents, at (group, point, dimension). A group shares its hyperparameters."""

    @property
    def num_gradients(self) -> int:
        """For each point."""
        return self.num_iterations * (1 + self.pattern.num_directions)

    def forward(self, base: Any) -> tuple[Any, Any]:
        return self.forward_with_scales(base)[:2]

    def forward_with_scales(self, base: Any) -> tuple[Any, Any, Any]:
        """Also return the smallest conditional sd of a latent variable at each point, in steps."""

        def map_batch(hyperparameters: Any, normals: Any) -> tuple[Any, Any, Any]:
            fit = self._approximate(hyperparameters)
            position = self._map_from_normals(fit, self.pattern.gather(normals))
            return position, fit.factor.log_det, 1 / fit.factor.max_block_pivot

        hyperparameters, log_det = self.marginal.forward(self.partition.select_leading(base))
        normals = base[:, self.partition.rank]
        position, log_precision, scales = self._map_batches(map_batch, hyperparameters, normals)
        return position, log_det - log_precision + self._log_unit, scales

    def inverse(self, position: Any) -> tuple[Any, Any]:
        def map_batch(hyperparameters: Any, position: Any) -> tuple[Any, Any]:
            origin, factor, shift = self._approximate(hyperparameters)
            whitened = factor.multiply_transposed(
                self.pattern.gather((position - origin) / self.steps)
            )
            normals = self.pattern.scatter(jax.tree.map(xp.subtract, whitened, shift))
            return normals, factor.log_det

        hyperparameters = self.partition.select_hyperparameters(position)
        leading, log_det = self.marginal.inverse(hyperparameters)
        normals, log_precision = self._map_batches(map_batch, hyperparameters, position)
        base = self.partition.insert_leading(leading, normals[:, self.partition.order])
        return base, log_det - log_precision + self._log_unit

    @property
    def _log_unit(self) -> Any:
        return (xp.log(self.steps) * self.partition.is_latent).sum()

    def _map_batches(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Apply a function to equal batches of rows, whose gradients fit in memory."""
        num_rows, row_size = len(arrays[0]), (1 + self.pattern.num_directions) * len(self.start)
        limit = _MAX_TRACED_BATCH_ELEMENTS if is_traced(arrays) else _MAX_BATCH_ELEMENTS
        num_batches = -(-num_rows // max(limit // row_size, 1))
        if num_batches == 1:
            return function(*arrays)
        rows = np.arange(num_rows + -num_rows % num_batches).clip(max=num_rows - 1)
        results = map_sequentially(function)(*(x[rows.reshape(num_batches, -1)] for x in arrays))
        return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[:num_rows], results)

    def _approximate(self, hyperparameters: Any) -> _Approximation:
        fit = self._expand(self.partition.insert_hyperparameters(hyperparameters, self.start))
        for _ in range(self.num_iterations - 1):
            fit = self._expand(self._map_from_normals(fit, ArrowheadVector(0, 0)))
        return fit

    def _map_from_normals(self, fit: _Approximation, normals: ArrowheadVector) -> Any:
        offsets = fit.factor.solve_transposed(jax.tree.map(xp.add, fit.shift, normals))
        return fit.origin + self.steps * self.pattern.scatter(offsets)

    def _expand(self, points: Any) -> _Approximation:
        """Return the quadratic expansion of the log density in the latents at each point."""
        directions = xp.vstack([0 * self.steps, self.pattern.list_directions() * self.steps])
        gradients = self.compute_gradients(points[:, None] + directions)
        gradients, is_padding = xp.asarray(gradients) * self.steps, self.pattern.is_padding
        columns, size = self.pattern.gather(gradients[:, :1] - gradients[:, 1:]), len(is_padding.T)
        own, coupling = xp.split(xp.moveaxis(columns.blocks, 1, -1), [size], -1)
        padding = np.eye(size, dtype=bool) & is_padding[..., None]
        factor = ArrowheadFactor.from_precision(own + padding, coupling, columns.border[:, size:])
        return _Approximation(points, factor, factor.solve(self.pattern.gather(gradients[:, 0])))


@dataclasses.dataclass(frozen=True)
class LaplaceFitter:
    """Finds the structure from the gradients, and fits the hyperparameters' marginal."""

    name = "laplace"
    max_gradients: int = 256
    """For each point, where the latent variables are exactly Gaussian."""
    max_inexact_gradients: int = 48
    """Elsewhere far more points are needed. This stage then runs only eagerly, for a funnel."""
    num_newton_iterations: int = 3
    inexact_step: float = 0.05
    """In sds. A quadratic has the same differences at any step, so it gets a whole sd."""
    inflation: float = 0.7
    """Of the marginal. The weights then fall smoothly to zero at both ends of a lattice, which cuts
    its error tenfold in one or two dimensions."""
    max_inexact_hyperparameters: int = 4
    """With more, as under a horseshoe, there are other necks than the one that is tested."""
    num_neck_points: int = 32
    max_neck_std: float = 0.5
    """Of the log weights, in nats: the proposals in the neck then keep most of their ESS."""
    num_pilot_rounds: int = 2
    num_pilot_points: int = 256
    min_pilot_ess: int = 16
    """For each hyperparameter. A fit to fewer effective points is worse than one to the draws."""
    max_missed_fraction: float = 0.01
    """Where the draws lack more mass than this, the marginal is refitted to weighted proposals."""
    resolution_margin: float = 10
    """Differences of gradients fail where a conditional sd is under √epsilon of the marginal one.
    The mass is measured within this multiple of that scale, where they still hold."""
    max_unresolved: float = 0.005
    """Of the mass. A prior that is flat at a scale of zero puts about 0.003 there in float32."""
    max_traced_unresolved: float = 0.05
    """A trace cannot start again in float64, so up to this much is reported as error."""
    outlier_test: OutlierTest = dataclasses.field(default_factory=OutlierTest)
    max_uncovered: float = 0.003
    """Of the mass, where the proposal hardly samples. Up to this much is reported as error."""

    def is_applicable(self, num_draws: int, num_dimensions: int, has_gradient: bool) -> bool:
        return has_gradient and num_dimensions > 1 and num_draws >= MIN_STRUCTURE_DRAWS

    def fit_proposal(self, key: jax.Array, data: TrainingData) -> FittedProposal | None:
        structure, missed = data.structure, data.sample.missed_mass
        with use_library_of(structure):
            partition = Partition.from_mask(structure.is_latent)
            if is_traced(structure):
                is_valid = partition.is_valid & structure.is_exact
                transform = self._build_transform(
                    data, partition, DensePattern(partition.is_latent)
                )
            elif is_valid := partition.is_valid and (structure.is_exact or missed.fraction > 0):
                transform = self._build_transform(data, partition, find_sparsity(data))
                limit = self.max_gradients if structure.is_exact else self.max_inexact_gradients
                if transform.num_gradients > limit:
                    return None
                if not (structure.is_exact or self._is_gaussian_in_neck(transform, data)):
                    return None
            else:
                return None
            transform, unresolved = self._run_pilots(transform, data, is_valid)
            uncovered, tail_variance = self._test_outliers(transform, data)
            uncovered *= structure.is_exact
            is_valid &= uncovered <= self.max_uncovered
        if not (is_traced(unresolved) or unresolved <= self.max_unresolved):
            require_float64(True)
            return None
        if not (is_traced(is_valid) or is_valid):
            return None
        return data.build_proposal(
            transform,
            num_gradients=transform.num_gradients,
            num_leading=len(partition.is_used),
            is_valid=is_valid & (unresolved <= self.max_traced_unresolved),
            unresolved_mass=unresolved * (unresolved > self.max_unresolved) + 2 * uncovered,
            tail_variance=tail_variance,
        )

    def _build_transform(
        self, data: TrainingData, partition: Partition, pattern: ArrowheadPattern | DensePattern
    ) -> LaplaceTransform:
        draws, structure = xp.asarray(data.training_set.draws), data.structure
        is_exact = is_traced(structure) or structure.is_exact
        hyperparameters, density = partition.select_hyperparameters(draws), data.density
        compute_gradients, group_size = density.compute_gradients, 1 + pattern.num_directions
        if not is_traced(structure) and (
            is_shared := select_shared_leaves(density, partition.is_latent, group_size)
        ):
            compute_gradients = functools.partial(
                compute_partial_gradients, density, is_shared=is_shared
            )
        return LaplaceTransform(
            partition,
            fit_johnson_copula(hyperparameters, partition.is_used, self.inflation),
            pattern,
            draws.mean(0),
            structure.std * (1 if is_exact else self.inexact_step),
            1 if is_exact else self.num_newton_iterations,
            compute_gradients,
        )

    def _is_gaussian_in_neck(self, transform: LaplaceTransform, data: TrainingData) -> bool:
        """Return whether the latent variables are nearly Gaussian beyond the deepest draw.

        They are under a normal prior, which dominates there, and not under Student's t.
        """
        (draws, log_density), partition = map(np.asarray, data.training_set), transform.partition
        index = int(data.sample.missed_mass.parameter_index)
        if partition.is_latent[index] or len(partition.is_used) > self.max_inexact_hyperparameters:
            return False
        scale = draws[:, index]
        sign = np.sign(np.cov(scale, log_density)[0, 1])
        position: Any = draws[[(sign * scale).argmax()]]
        position[0, index] += sign * scale.std()
        shape = self.num_neck_points, draws.shape[1]
        base = np.random.default_rng(0).standard_normal(shape, draws.dtype)
        leading = transform.marginal.inverse(partition.select_hyperparameters(position))[0]
        base = partition.insert_leading(leading, base)
        positions, log_det = transform.forward(base)
        data.num_evals += len(base) * (1 + transform.num_gradients)
        log_weights = np.asarray(data.density(positions)) + log_det + squared_norm(base) / 2
        return log_weights.std() < self.max_neck_std

    def _test_outliers(self, transform: LaplaceTransform, data: TrainingData) -> OutlierErrors:
        draws = xp.asarray(data.sample.draws).reshape(-1, len(transform.start))
        log_density, partition = xp.asarray(data.sample.log_density).ravel(), transform.partition

        def compute_log_weights(rows: Any) -> Any:
            base, log_det = transform.inverse(draws[rows])
            data.num_evals += len(rows) * transform.num_gradients
            return log_density[rows] + log_det + squared_norm(base) / 2

        return self.outlier_test.estimate_errors(
            (xp.abs(draws - transform.start) / transform.steps).max(1),
            squared_norm(transform.marginal.inverse(partition.select_hyperparameters(draws))[0]),
            partition.is_used.sum(dtype=draws.dtype),
            compute_log_weights,
        )

    def _run_pilots(
        self, transform: LaplaceTransform, data: TrainingData, is_valid: Any
    ) -> tuple[LaplaceTransform, Any]:
        """If the draws lack mass, refit the marginal to weighted points at the conditional modes.

        Also return the fraction of the mass at scales that the dtype hardly resolves.
        """
        partition, dtype, missed = (
            transform.partition,
            transform.start.dtype,
            data.sample.missed_mass,
        )
        num_refits = self.num_pilot_rounds * (missed.fraction > self.max_missed_fraction)
        has_neck = data.structure.is_exact & (missed.parameter_index >= 0)
        num_rounds = is_valid * xp.maximum(num_refits, has_neck)

        def run_pilot(state: tuple[Any, ComposedTransform, Any]) -> tuple:
            index, marginal, _ = state
            normals = _stratify_normals(self.num_pilot_points, len(partition.is_used)).astype(dtype)
            base = partition.insert_leading(
                normals, xp.zeros((len(normals), len(transform.start)), dtype)
            )
            current = dataclasses.replace(transform, marginal=marginal)
            positions, log_det, scales = current.forward_with_scales(base)
            log_weights = xp.asarray(data.density(positions)) + log_det + squared_norm(base) / 2
            weights = softmax(mask_invalid(log_weights))
            is_resolved = scales > self.resolution_margin * np.sqrt(np.finfo(dtype).eps)
            hyperparameters = partition.select_hyperparameters(positions)
            fitted = fit_johnson_copula(hyperparameters, partition.is_used, self.inflation, weights)
            has_ess = 1 / squared_norm(weights) >= self.min_pilot_ess * partition.is_used.sum()
            marginal = select((index < num_refits) & has_ess, fitted, marginal)
            return index + 1, marginal, xp.where(has_neck, (weights * ~is_resolved).sum(), 0)

        start = 0 * num_rounds, transform.marginal, xp.zeros((), dtype)
        _, marginal, unresolved = while_loop(lambda state: state[0] < num_rounds, run_pilot, start)
        data.num_evals += num_rounds * self.num_pilot_points * (1 + transform.num_gradients)
        return dataclasses.replace(transform, marginal=marginal), unresolved


@functools.lru_cache(maxsize=8)
def _stratify_normals(num_points: int, num_dimensions: int) -> np.ndarray:
    """Return a Latin hypercube of normal quantiles. It only shapes the proposal, so it is fixed."""
    levels = (np.arange(num_points) + 0.5) / num_points
    quantiles = np.array(list(map(statistics.NormalDist().inv_cdf, levels)))
    return np.random.default_rng(0).permuted(np.tile(quantiles, (num_dimensions, 1)), axis=1).T
