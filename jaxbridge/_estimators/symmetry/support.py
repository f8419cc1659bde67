"""Test that the support of a density is invariant under the group that was found.

A restriction such as `mean[0] < mean[1]` allows some exchanges at a draw, but not their products,
or it allows a product with an exchange that it excludes at the draw.
"""

from typing import Any

import jax
import numpy as np

from ..._backend.arrays import fori_loop, xp
from ..._backend.dispatch import jit_or_numpy
from ..._core.layout import Layout
from ..._core.status import DiagnosticResult
from ..._diagnostics.thresholds import Check
from .candidates import Candidates
from .group import Evidence, Selection, compute_tolerance

_NUM_PRODUCT_TERMS = 16
"""The invariant candidates that are composed into one random element of the group."""
_MAX_EXCLUDED_FRACTION = 0.02
"""Of the draws: how often a candidate outside the support may be invariant by chance."""


@jit_or_numpy()
def build_support_rows(
    candidates: Candidates, draws: jax.Array, evidence: Evidence, state: Selection
) -> jax.Array:
    """Return the draws under random elements of the group, then those under excluded candidates."""
    is_changed = state.is_permuted | state.is_negated
    is_member = evidence.is_invariant & ~candidates.find_overlaps(~is_changed)
    uniforms = np.random.default_rng(0).random((_NUM_PRODUCT_TERMS + 1, len(draws), 1), np.float32)

    def apply_candidates(step: Any, rows: jax.Array, is_eligible: jax.Array) -> jax.Array:
        """With no eligible candidate, this applies the first, which is the identity."""
        chosen = (is_eligible.cumsum() > xp.asarray(uniforms)[step] * is_eligible.sum()).argmax(1)
        return candidates.signs[chosen] * xp.take_along_axis(rows, candidates.indices[chosen], 1)

    _, images = fori_loop(
        _NUM_PRODUCT_TERMS,
        lambda carry: (carry[0] + 1, apply_candidates(carry[0], carry[1], is_member)),
        (xp.int32(0), draws),
    )
    is_excluded = _find_excluded(candidates, evidence, state)
    return xp.concatenate([images, apply_candidates(-1, images, is_excluded)])


@jit_or_numpy("layout", "expanded")
def check_support(
    candidates: Candidates,
    evidence: Evidence,
    state: Selection,
    values: jax.Array,
    noise_std: Any,
    layout: Layout,
    expanded: Layout,
) -> DiagnosticResult:
    """Interpret the log density at the rows of `build_support_rows`."""
    at_images, at_excluded = values.reshape(2, -1)
    tolerance = compute_tolerance(at_images, expanded.size, noise_std)
    is_allowed = (xp.abs(at_excluded - at_images) <= tolerance).mean() > _MAX_EXCLUDED_FRACTION
    has_failed = is_allowed & _find_excluded(candidates, evidence, state).any()
    has_failed |= (at_images == -xp.inf).any()

    is_changed = state.is_permuted | state.is_negated
    starts = xp.asarray(np.repeat(np.cumsum([0, *layout.sizes[:-1]]), expanded.sizes))
    is_first = xp.arange(layout.size) == starts[is_changed.argmax()]
    return Check.RESTRICTED_SYMMETRY.evaluate(is_first & has_failed & is_changed.any())


def _find_excluded(candidates: Candidates, evidence: Evidence, state: Selection) -> jax.Array:
    """Return the candidates that leave the support, and change an element that the group does."""
    return evidence.is_excluded & candidates.find_overlaps(state.is_permuted | state.is_negated)
