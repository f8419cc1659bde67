"""Describe a failed check in terms of the user's parameters and draws."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._core.layout import Layout
from .._core.sample import PosteriorSample
from .._core.status import DiagnosticResult, Status
from .._core.target import Draws
from .._diagnostics.thresholds import MIN_FLEXIBLE_ESS, Check
from .inputs import MIN_WEIGHT_ESS

_MIN_SORTED_CORRELATION = 0.5
"""Between the index of a draw and the rank of its log density. A stationary chain has about 0, and
a nested sampler has less than 1 where the prior varies."""
_FAR_LAG, _MIN_JUMP_RATIO = 16, 0.7
"""The ratio of the median jump at lag 1 to that at this lag is 1 for a nested sampler, and 1/4 for
a chain that drifts as a random walk."""
_DIVERGENCE_STATUSES = (Status.MISSED_MASS, Status.NOT_MIXED, Status.DENSITY_MISMATCH)


def describe_failure(
    diagnostics: DiagnosticResult,
    layout: Layout | None,
    posterior: tuple[Draws, PosteriorSample] | None,
) -> str:
    """Name the parameter, chain and draw, the statistic, its value and its threshold."""
    check = Check(int(diagnostics.check))
    if posterior and layout:
        (values, *_), sample = posterior
        if _has_low_weight_ess(posterior[0]):
            return (
                f"The ESS of log_weights is {float(posterior[0].weight_ess):.3g}, below the "
                f"minimum of {MIN_WEIGHT_ESS}."
            )
        constrained, batch_shape = Layout.from_draws(values), jax.tree.leaves(values)[0].shape[:2]
        if check is Check.NONFINITE_DRAW:
            return _locate_nonfinite_draw(np.asarray(constrained.flatten(values)), constrained)
        if check is Check.OUTSIDE_CONSTRAINT:
            return _locate_nonfinite_draw(np.reshape(sample.draws, (*batch_shape, -1)), layout)
        if check is Check.NONFINITE_DENSITY:
            return _locate_nonfinite_density(np.reshape(sample.log_density, batch_shape), values)
        layout = constrained if check is Check.INTEGER_PARAMETER else layout
    clause, index = check.describe(diagnostics), int(diagnostics.parameter_index)
    if layout is None or index < 0:
        return clause and f"{clause[0].upper()}{clause[1:]}."
    name = layout.format_name(index)
    return f"Parameter {name}: {clause}." if clause else f"The parameter is {name}."


def add_draw_remedies(
    advise: Callable[[Check], str], posterior: tuple[Draws, PosteriorSample] | None
) -> Callable[[Check], str]:
    """Return `advise`, preceded by the causes that lie in the order or the weights of the draws."""
    if posterior is None:
        return advise
    draws, sample = posterior

    def advise_on_draws(failure: Check) -> str:
        if _has_low_weight_ess(draws):
            return "Use more live points or particles, or draws that are closer to the posterior."
        if draws.weight_ess is None and _is_sorted_by_density(sample):
            return (
                "The draws are sorted by their log density, as the raw points of a nested sampler "
                "are. Pass their weights as log_weights, or dynesty's Results as the draws."
            )
        is_unordered = (
            draws.sampler_log_density is None and 2 * sample.ess > sample.log_density.size
        )
        num_divergences = 0 if draws.divergences is None else int(np.sum(draws.divergences))
        if num_divergences and failure.status in _DIVERGENCE_STATUSES:
            return f"The sampler reported {num_divergences:,} divergences. {advise(failure)}"
        if failure.status is Status.POOR_OVERLAP and sample.ess < MIN_FLEXIBLE_ESS:
            return (
                f"The effective sample size is only {float(sample.ess):.0f}. Check that every "
                f"parameter has a proper prior, and run the sampler for longer. {advise(failure)}"
            )
        if failure is Check.TWO_SAMPLE_TEST and is_unordered:
            return (
                "The draws show little autocorrelation, so the test takes them as independent. "
                "Shuffled MCMC draws fail it: pass them in the order sampled. So do weighted "
                f"draws without their log_weights. Otherwise: {advise(failure)}"
            )
        return advise(failure)

    return advise_on_draws


def _has_low_weight_ess(draws: Draws) -> bool:
    return draws.weight_ess is not None and draws.weight_ess < MIN_WEIGHT_ESS


def _is_sorted_by_density(sample: PosteriorSample) -> bool:
    """Return whether the log density increases along draws that are not a random walk."""
    log_density = np.ravel(sample.log_density)
    rows = np.reshape(sample.draws, (log_density.size, -1))
    if not np.isfinite(rows).all() or np.isnan(log_density).any():
        return False
    # Ties are ranked in descending order, so that a constant density is not increasing.
    ranks = (-log_density).argsort(stable=True)[::-1].argsort()
    if np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] < _MIN_SORTED_CORRELATION:
        return False
    near, far = (np.median(np.abs(rows[lag:] - rows[:-lag]), axis=0) for lag in (1, _FAR_LAG))
    return bool((np.diff(log_density) > 0).all() or (near > _MIN_JUMP_RATIO * far).all())


def _locate_nonfinite_draw(values: np.ndarray, layout: Layout) -> str:
    indices = np.argwhere(~np.isfinite(values))
    chain, draw, parameter = indices[0]
    return (
        f"The first is {layout.format_name(parameter)} at chain {chain}, draw {draw}. "
        f"Affected draws: {len(np.unique(indices[:, :2], axis=0)):,}."
    )


def _locate_nonfinite_density(log_density: np.ndarray, values: Any) -> str:
    indices = np.argwhere(~np.isfinite(log_density))
    chain, draw = indices[0]
    position = jax.tree.map(lambda leaf: np.asarray(leaf[chain, draw]), values)
    with np.printoptions(threshold=10):
        return (
            f"It is {log_density[chain, draw]} at chain {chain}, draw {draw}, and not finite at "
            f"{len(indices):,} of {log_density.size:,} draws. That position is {position}."
        )
