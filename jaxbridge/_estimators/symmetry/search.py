"""Test a density for symmetries at the images of two draws, and relabel the draws."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

from ..._backend.arrays import cond, xp
from ..._backend.batching import any_in_batch
from ..._backend.branches import compute_where
from ..._backend.dispatch import is_traced, jit, jit_or_numpy
from ..._backend.private_api import is_eager
from ..._core.coordinates import Coordinates
from ..._core.density import Density
from ..._core.layout import Layout
from ..._core.relabeling import GroupFactor, Relabeling
from ..._core.status import DiagnosticResult, select_first_failure
from ..._core.symmetry import Symmetry
from ..._core.target import PyTree, Target
from ..._diagnostics.thresholds import Check
from . import group
from .candidates import Candidates, build_candidates
from .support import build_support_rows, check_support

_NUM_SUBSAMPLED_DRAWS = 128
"""They show which labellings the chains saw, and fit the pivots to a tenth of an sd."""
_TEST_DRAWS = np.array([43, 107], np.int32)
"""Indices into the subsample, away from the start of any chain. Chance may make the density equal
at one draw and its image, but not at two."""
_NUM_CONFIRMING_DRAWS, _MAX_DIFFERING_FRACTION = 32, 0.05
"""One draw may differ by its rounding, as where a weight is near zero."""
_MAX_UNSCREENED_POINTS = 96
"""With more test points, an eager call first evaluates the images of one draw alone."""
_NUM_GENERIC_POINTS, _GENERIC_MARGIN = 8, 30
"""Points that are not draws, and the multiple of the tolerance by which the density must change at
one of them. A smaller change may be a near symmetry, which the draws must decide."""
_MAX_UNBOUNDED_STEP = 10.0
"""How far beyond the draws an image may lie, on the unconstrained scale, if the density has an
adaptive solver or runs on the host. A rate then changes by a factor of at most 22,000."""


class SearchResult(NamedTuple):
    """The group that was found, and whether the density has modes that it does not count."""

    diagnostics: DiagnosticResult | None = None
    relabeling: Relabeling | None = None
    symmetry: Symmetry | None = None
    num_evals: int = 0
    """Beyond those at `SymmetrySearch.screening_points`."""


@dataclasses.dataclass(frozen=True)
class SymmetrySearch:
    """The candidates of a target, and the points that test them."""

    target: Target
    coordinates: Coordinates
    candidates: Candidates
    draws: jax.Array
    """A subsample, as expanded rows."""
    points: jax.Array
    """Unconstrained rows, by (image or midpoint, test draw, candidate)."""
    is_safe: jax.Array
    """Whether each point can be evaluated. If not, a draw replaces it."""

    @classmethod
    def from_draws(
        cls,
        target: Target,
        density: Density,
        coordinates: Coordinates,
        values: PyTree,
        unconstrained: PyTree,
    ) -> SymmetrySearch:
        """Plan the search, with no trace of the target and, eagerly, no compilation."""
        candidates = build_candidates(coordinates.expanded, coordinates.is_expanded)
        arrays = coordinates.select_arrays(values, unconstrained)
        draws, rows, is_near = _build_test_rows(
            candidates.indices, candidates.signs, arrays, is_bounded=density.needs_trust_region
        )
        points = coordinates.contract(rows, values if is_eager() else None)
        return cls(target, coordinates, candidates, draws, *_replace_unsafe(points, is_near))

    @property
    def screening_points(self) -> jax.Array:
        """The points that an eager call evaluates together with the draws."""
        is_screened = len(self.points) > _MAX_UNSCREENED_POINTS
        return self.points[: len(self.candidates.indices)] if is_screened else self.points

    def finish_eagerly(self, density: Density, values: jax.Array, noise_std: Any) -> SearchResult:
        """Find the group, given the log density at `screening_points`."""
        # Images lie outside the draws' trust region, and `is_safe` has excluded distant ones.
        density = dataclasses.replace(density, trust_region=None)
        evidence, num_evals = self._analyze_values(values, noise_std), 0
        if not (evidence.is_invariant[1:].any() or evidence.has_other_mode.any()):
            return SearchResult()
        if len(values) < len(self.points):
            evidence = self._analyze_values(density(self.points), noise_std)
            num_evals = len(self.points)
        if evidence.is_invariant[1:].any():
            evidence, num_points = self._confirm_invariance(density, evidence, noise_std)
            num_evals += num_points
        state, factors = group.start_selection(self.candidates, self.draws, evidence), ()
        while state.is_pending.any():
            factor, state = group.select_factor(self.candidates, self.draws, evidence, state)
            if not (factor.flips.any() or np.triu(factor.orbits, 1).any()):
                break
            factors += (factor,)
        result = self._build_result(evidence, state, factors)
        if factors:
            inputs = self.candidates, self.draws, evidence, state
            values = _evaluate_support(density, self.coordinates, inputs)
            result = self._check_support(result, evidence, state, values, noise_std)
            num_evals += len(values)
        return result._replace(num_evals=num_evals)

    def _confirm_invariance(
        self, density: Density, evidence: group.Evidence, noise_std: Any
    ) -> tuple[group.Evidence, int]:
        """Test the invariant candidates at more draws, and return the evaluations too.

        A component may be empty at both test draws, and then any change of it is invariant there.
        """
        draws: Any = np.asarray(self.draws)[:: _NUM_SUBSAMPLED_DRAWS // _NUM_CONFIRMING_DRAWS]
        is_invariant = np.array(evidence.is_invariant)
        indices, signs = self.candidates.indices[is_invariant], self.candidates.signs[is_invariant]
        images = (signs * draws[:, indices]).reshape(-1, draws.shape[1])
        values = np.asarray(density(self.coordinates.contract(images))).reshape(len(draws), -1)
        tolerance = group.compute_tolerance(values[:, :1], draws.shape[1], noise_std)
        # An image outside the support is a matter for `_check_support`.
        with np.errstate(invalid="ignore"):
            differs = (np.abs(values - values[:, :1]) > tolerance) & np.isfinite(values)
        is_invariant[is_invariant] = differs.mean(0) <= _MAX_DIFFERING_FRACTION
        return evidence._replace(is_invariant=is_invariant), values.size

    def _check_support(
        self,
        result: SearchResult,
        evidence: group.Evidence,
        state: group.Selection,
        values: jax.Array,
        noise_std: Any,
    ) -> SearchResult:
        assert result.diagnostics is not None
        layouts = {"layout": self.coordinates.layout, "expanded": self.coordinates.expanded}
        support = check_support(self.candidates, evidence, state, values, noise_std, **layouts)
        return result._replace(diagnostics=_select_failure(result.diagnostics, support))

    def run_traced(self, density: Density) -> SearchResult:
        """Find the group under a trace, where it has one factor, which may be trivial."""
        precise, noise_std = density.to_float64(), np.float32(0)
        evidence = self._analyze_values(precise(self.points), noise_std)
        if self._is_asymmetric(density):
            state = _start_selection_if_invariant(self.candidates, self.draws, evidence)
            return self._build_result(evidence, state, ())._replace(num_evals=len(self.points))
        factor, state, is_active = _select_one_factor(self.candidates, self.draws, evidence)
        result = self._build_result(evidence, state, (factor,), is_active)
        inputs = self.candidates, self.draws, evidence, state
        values = _evaluate_support_if_active(is_active, precise, self.coordinates, inputs)
        result = self._check_support(result, evidence, state, values, noise_std)
        return result._replace(num_evals=len(self.points))

    def _is_asymmetric(self, density: Density) -> bool:
        """Return whether, while tracing, every candidate is seen to change the density.

        That needs data with values, but no draws. The relabelling is then never compiled.
        """
        if is_traced(density) or density.needs_trust_region or any(self.coordinates.is_expanded):
            return False
        rows = np.random.default_rng(0).standard_normal((_NUM_GENERIC_POINTS, density.layout.size))
        images = self.candidates.signs * rows.astype(self.draws.dtype)[:, self.candidates.indices]
        with jax.core.eval_context():
            values = np.asarray(density.to_float64()(images))
        tolerance = _GENERIC_MARGIN * group.compute_tolerance(values[:, :1], rows.shape[1], 0)
        with np.errstate(invalid="ignore"):
            differs = (np.abs(values - values[:, :1]) > tolerance) & np.isfinite(values)
        return bool(differs.any(0)[1:].all())

    def _analyze_values(self, values: jax.Array, noise_std: Any) -> group.Evidence:
        values = _arrange_values(values, self.is_safe, num_candidates=len(self.candidates.indices))
        return group.analyze_images(self.candidates, self.draws, values, noise_std)

    def _build_result(
        self,
        evidence: group.Evidence,
        state: group.Selection,
        factors: tuple[GroupFactor, ...],
        is_active: jax.Array | None = None,
    ) -> SearchResult:
        layouts = {"layout": self.coordinates.layout, "expanded": self.coordinates.expanded}
        symmetry, diagnostics = _summarize_group(
            self.candidates, evidence, state, factors, **layouts
        )
        if not factors:
            return SearchResult(diagnostics, symmetry=symmetry if is_traced(evidence) else None)
        coordinates = self.coordinates.trace_constrain(self.target)
        return SearchResult(diagnostics, Relabeling(coordinates, factors, is_active), symmetry)


def _evaluate_support(density: Density, coordinates: Coordinates, inputs: tuple) -> jax.Array:
    """Return the log density at `build_support_rows(*inputs)`."""
    return density(coordinates.contract(build_support_rows(*inputs)))


@jit()
def _evaluate_support_if_active(
    is_active: jax.Array, density: Density, coordinates: Coordinates, inputs: tuple
) -> jax.Array:
    return compute_where(is_active, lambda: _evaluate_support(density, coordinates, inputs))


@jit_or_numpy()
def _select_failure(first: DiagnosticResult, second: DiagnosticResult) -> DiagnosticResult:
    return select_first_failure(first, second)


@jit_or_numpy("is_bounded")
def _build_test_rows(
    indices: jax.Array, signs: jax.Array, arrays: PyTree, is_bounded: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the subsample, the expanded test points, and whether each is near enough to it."""
    shape = jax.tree.leaves(arrays)[0].shape[:2]
    selected = np.arange(_NUM_SUBSAMPLED_DRAWS)[None] * math.prod(shape) // _NUM_SUBSAMPLED_DRAWS
    subsample = jax.tree.map(lambda leaf: leaf[np.divmod(selected, shape[1])], arrays)
    draws = (
        Layout.from_draws(subsample)
        .flatten(subsample)[0]
        .astype(jax.dtypes.canonicalize_dtype(float))
    )
    images = signs * draws[_TEST_DRAWS][:, indices]
    rows = xp.concatenate([images, (images + images[:, :1]) / 2]).reshape(-1, draws.shape[1])
    if not is_bounded:
        return draws, rows, xp.ones(len(rows), bool)
    steps = xp.maximum(draws.min(0) - rows, rows - draws.max(0))
    return draws, rows, steps.max(1) <= _MAX_UNBOUNDED_STEP


@jit_or_numpy()
def _replace_unsafe(points: jax.Array, is_near: jax.Array) -> tuple[jax.Array, jax.Array]:
    is_safe = is_near & xp.isfinite(points).all(1)
    return xp.where(is_safe[:, None], points, points[0]), is_safe


@jit_or_numpy("num_candidates")
def _arrange_values(values: jax.Array, is_safe: jax.Array, num_candidates: int) -> jax.Array:
    values = xp.where(is_safe[: len(values)], values, xp.nan)
    num_draws = 1 if len(values) == num_candidates else len(_TEST_DRAWS)
    return values.reshape(-1, num_draws, num_candidates)


@jit()
def _start_selection_if_invariant(
    candidates: Candidates, draws: jax.Array, evidence: group.Evidence
) -> group.Selection:
    start = functools.partial(group.start_selection, candidates, draws, evidence)
    empty = jax.tree.map(xp.zeros_like, jax.eval_shape(start))
    return cond(any_in_batch(evidence.is_invariant[1:].any()), lambda _: start(), empty)


@jit()
def _select_one_factor(
    candidates: Candidates, draws: jax.Array, evidence: group.Evidence
) -> tuple[GroupFactor, group.Selection, jax.Array]:
    """Return the factor, the state, and whether any member of the batch has a symmetry."""

    def select_factor() -> tuple[GroupFactor, group.Selection]:
        state = group.start_selection(candidates, draws, evidence)
        return group.select_factor(candidates, draws, evidence, state)

    factor, state = jax.tree.map(xp.zeros_like, jax.eval_shape(select_factor))
    trivial = factor._replace(orbits=xp.eye(len(factor.orbits), dtype=bool)), state
    has_symmetry = any_in_batch(evidence.is_invariant[1:].any())
    factor, state = cond(has_symmetry, lambda _: select_factor(), trivial)
    return factor, state, any_in_batch(factor.log_order > 0)


@jit_or_numpy("layout", "expanded")
def _summarize_group(
    candidates: Candidates,
    evidence: group.Evidence,
    state: group.Selection,
    factors: tuple[GroupFactor, ...],
    layout: Layout,
    expanded: Layout,
) -> tuple[Symmetry, DiagnosticResult]:
    array_indices = np.repeat(np.arange(len(layout.shapes)), expanded.sizes)
    is_in_array = array_indices == np.arange(len(layout.shapes))[:, None]
    is_permuted, is_negated = (
        (is_in_array & mask).any(1) for mask in (state.is_permuted, state.is_negated)
    )
    log_order = xp.asarray(sum(factor.log_order for factor in factors))

    is_uncounted = candidates.find_elements(state.is_pending & state.is_unbalanced)
    # Exchanging the means of a mixture without its weights leads to a copy that is counted.
    has_other_mode = evidence.has_other_mode.any(0) & ~(state.is_permuted | state.is_negated)
    # Each array's failure is reported at its first element, since the layouts differ in size.
    is_first = np.arange(layout.size) == np.cumsum([0, *layout.sizes[:-1]])[:, None]
    checks = {Check.UNCOUNTED_SYMMETRY: is_uncounted, Check.APPROXIMATE_SYMMETRY: has_other_mode}
    diagnostics = select_first_failure(
        *(
            check.evaluate((is_first & (is_in_array & mask).any(1, keepdims=True)).any(0))
            for check, mask in checks.items()
        )
    )
    return Symmetry(log_order, is_permuted, is_negated, layout.names), diagnostics
