"""Diagnostic plots of one estimate."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend.formatting import format_with_error
from .._estimate import Estimate, LogDensities, Summary
from .._estimate.labels import compute_marginal_distances
from .._study.result import Z_95
from ._axes import add_legend, annotate_rows, check_unbatched, prepare_axes, prepare_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SAMPLE_STYLES = (("posterior draws", "C0"), ("proposals", "C1"))
# Heuristics for legibility: the points of each sample in a scatter plot, the axis limits beyond the
# outer deciles in interdecile ranges, and the least fraction out of view that a legend reports.
_MAX_SCATTER_POINTS, _OUTLIER_DISTANCE, _MIN_HIDDEN_FRACTION = 2000, 2, 0.01
_MAX_ROWS = 8  # of `proposal`, for all parameters or for one array: more are not legible
_BANDWIDTH_FACTOR = 0.7  # Silverman's rule is 0.9 / 1.34 ≈ 0.7 times IQR × n^(−1/5)


def overlap(estimate: Estimate, ax: "Axes | None" = None) -> "Axes":
    """Draw log(density / proposal) at the posterior draws and at the proposals.

    The two histograms cross at logml, and the more they overlap the smaller its error. An estimate
    made with `keep=True` gets its four log densities instead: the density against the proposal, at
    both sets of points. A perfect proposal would put every point on the line.

    Args:
        estimate: One estimate. After an `UnreliableEstimate`, pass the exception's `estimate`.
        ax: The axes to draw on. The default is a new figure.

    Example:
        >>> import jaxbridge as jb, numpy as np
        >>> rng = np.random.default_rng(0)
        >>> estimate = jb.solve(rng.normal(0.5, 1, 5000), rng.normal(-0.5, 1, 5000))
        >>> jb.plot.overlap(estimate).get_xlabel()
        'log(density / proposal)'
    """
    summary = _check_estimate(estimate).summary
    if estimate.kept is not None:
        return _plot_log_densities(estimate, estimate.kept, ax)
    log_ratios = summary.log_ratio_draws, summary.log_ratio_proposals
    samples = _select_samples(estimate, "log ratios", *log_ratios)
    ax = prepare_axes(ax, "log(density / proposal)", "fraction of points")
    limits = _compute_limits([values for values, _, _ in samples], float(estimate.logml))
    for values, label, color in samples:
        label += _format_hidden_fraction(values.clip(*limits) == values)
        weights = np.full(len(values), 1 / len(values))
        ax.hist(values, 30, range=limits, weights=weights, color=color, alpha=0.55, label=label)
    ax.axvline(float(estimate.logml), color="k", linestyle="--", label=_format_logml(estimate))
    ax.ticklabel_format(useOffset=False)
    ax.locator_params("x", nbins=6)
    return add_legend(ax)


def iterations(estimate: Estimate, ax: "Axes | None" = None) -> "Axes":
    """Draw the solver's iterates of logml, over the 95% interval of the result.

    Args:
        estimate: One estimate from `bridge` or `solve`.
        ax: The axes to draw on. The default is a new figure.

    Example:
        >>> import jaxbridge as jb, numpy as np
        >>> rng = np.random.default_rng(0)
        >>> estimate = jb.solve(rng.normal(0.5, 1, 5000), rng.normal(-0.5, 1, 5000))
        >>> jb.plot.iterations(estimate).get_xlabel()
        'iteration'
    """
    if _check_estimate(estimate).summary.path is None:
        raise ValueError(
            f"Method {estimate.method!r} solves no equation, so it has no iterations to draw. Pass "
            "an estimate from bridge or solve."
        )
    iterates = np.asarray(estimate.summary.path, float)
    logml, half_width = float(estimate.logml), Z_95 * float(estimate.se)
    steps = np.flatnonzero(np.isfinite(iterates))
    ax = prepare_axes(ax, "iteration", "log marginal likelihood")
    ax.plot(steps, iterates[steps], "o-", color="C0", label="solver")
    ax.axhline(logml, color="k", linestyle="--", label=_format_logml(estimate))
    if np.isfinite(logml + half_width):
        interval = logml - half_width, logml + half_width
        ax.axhspan(*interval, color="k", alpha=0.12, linewidth=0, label="95% interval")
    ax.set_xticks(steps)
    ax.ticklabel_format(axis="y", useOffset=False)
    return add_legend(ax)


def proposal(
    estimate: Estimate, ax: "Axes | None" = None, *, parameters: str | Sequence[str] | None = None
) -> "Axes":
    """Draw the proposal against the posterior draws, for the eight coordinates that fit worst.

    Each row is on the unconstrained scale, standardised by the draws. A good proposal mirrors them.
    The worst fit comes first, by the Wasserstein distance that is printed beside each row. Chance
    alone gives up to 0.35. `overlap` shows the joint fit of all coordinates.

    Args:
        estimate: One estimate from any estimator but `solve`.
        ax: The axes to draw on. The default is a new figure.
        parameters: The names to draw instead, in this order, such as `["mu", "theta[3]"]`. The
            name of an array gives its eight worst elements. Without `keep=True`, an estimate
            holds at most 64 coordinates.

    Example:
        >>> import jaxbridge as jb, numpy as np
        >>> draws = {"mu": np.random.default_rng(0).normal(size=4000)}
        >>> estimate = jb.bridge(lambda position: -position["mu"] ** 2 / 2, draws, 0)
        >>> [label.get_text() for label in jb.plot.proposal(estimate).get_yticklabels()]
        ['mu']
    """
    summary = _check_estimate(estimate).summary
    samples = _select_samples(estimate, "points", summary.draws, summary.proposals)
    distances = compute_marginal_distances(samples[0][0], samples[-1][0])
    labels, num_coordinates = _label_coordinates(summary)
    order = np.argsort(-distances, stable=True).tolist()
    xlabel, ylabel = "unconstrained value, standardised by the posterior draws", "parameter"
    if parameters is None:
        columns = order[:_MAX_ROWS]
        if num_coordinates > _MAX_ROWS:
            ylabel += f" (the {_MAX_ROWS} worst fits of {num_coordinates:,})"
    else:
        columns = _find_columns(parameters, {labels[i]: i for i in order}, summary)
    ax = prepare_rows(ax, xlabel, ylabel, [labels[column] for column in columns])
    annotate_rows(ax, "distance", [f"{distances[column]:.2f}" for column in columns])
    samples = [(values[:, columns], *style) for values, *style in samples]
    mean, scale = samples[0][0].mean(0), samples[0][0].std(0)
    z_scores = [(values - mean) / np.where(scale > 0, scale, 1) for values, _, _ in samples]
    low, high = _compute_limits(z_scores, 0)
    grid = np.linspace(min(low, -4), max(high, 4), 400)
    curves = np.array([[_estimate_density(column, grid) for column in z.T] for z in z_scores])
    curves *= 0.47 / curves.max((0, 2), keepdims=True)  # under half the distance between rows
    for sample_curves, sign, (_, label, color) in zip(curves, (-1, 1), samples, strict=False):
        for row, curve in enumerate(sign * sample_curves):
            row_label = None if row else label
            ax.fill_between(grid, row, row + curve, color=color, alpha=0.55, label=row_label)
    return add_legend(ax)


def _label_coordinates(summary: Summary) -> tuple[list[str], int]:
    """Return the name of each stored coordinate, and the number of all coordinates."""
    shapes = summary.shapes or [()] * len(summary.names)
    labels = [
        f"{name}{list(index) or ''}"
        for name, shape in zip(summary.names, shapes, strict=True)
        for index in np.ndindex(shape)
    ]
    indices = range(len(labels)) if summary.indices is None else summary.indices.tolist()
    return [labels[index] for index in indices], len(labels)


def _find_columns(parameters: Any, columns: dict[str, int], summary: Summary) -> list[int]:
    """Return the columns of these arrays or elements. `columns` has the worst fit first."""
    is_sequence = np.iterable(parameters) and not isinstance(parameters, str)
    names: Any = list(parameters) if is_sequence else [parameters]
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f'parameters is {parameters!r}. Pass names, such as ["mu", "theta[3]"].')
    found = []
    for name in names:
        label = re.sub(r"(?<=\d), *(?=[\d, ]+\]$)", ", ", name)
        matches = [i for text, i in columns.items() if label in (text, text.rpartition("[")[0])]
        if not matches:
            shapes = dict(zip(summary.names, summary.shapes or itertools.repeat(()), strict=False))
            limit = f" It holds only {len(columns)} coordinates: for all, estimate with keep=True."
            raise ValueError(
                f"parameters has {name!r}, which the estimate lacks. Its unconstrained parameters "
                f"have the shapes {shapes}.{'' if summary.indices is None else limit}"
            )
        found += matches[:_MAX_ROWS]
    return list(dict.fromkeys(found))


def _plot_log_densities(estimate: Estimate, kept: LogDensities, ax: "Axes | None") -> "Axes":
    pairs = (np.column_stack(pair) for pair in (kept[:2], kept[2:]))
    unpadded = (pair[~np.isnan(pair[:, 1])] for pair in pairs)
    samples = _select_samples(estimate, "log densities", *unpadded)
    ax = prepare_axes(ax, "log proposal", "log density")
    logml, median = float(estimate.logml), float(np.median(samples[0][0][:, 1]))
    ylim = _compute_limits([values[:, 0] for values, _, _ in samples], median + logml)
    xlim = _compute_limits([values[:, 1] for values, _, _ in samples], median)
    for values, label, color in samples:
        y, x = values[:: math.ceil(len(values) / _MAX_SCATTER_POINTS)].T
        label += _format_hidden_fraction((x.clip(*xlim) == x) & (y.clip(*ylim) == y))
        ax.plot(x, y, ".", color=color, markersize=4, alpha=0.4, label=label)
    ax.plot(xlim, np.add(xlim, logml), "k--", label=_format_logml(estimate))
    ax.set(xlim=xlim, ylim=ylim)
    ax.ticklabel_format(useOffset=False)
    return add_legend(ax)


def _check_estimate(estimate: object) -> Estimate:
    if not isinstance(estimate, Estimate):
        raise TypeError(f"estimate must be an Estimate, not a {type(estimate).__name__}.")
    check_unbatched("estimate", np.shape(estimate.logml))
    return estimate


def _select_samples(estimate: Estimate, name: str, *arrays: Any) -> list[tuple[Any, str, str]]:
    """Of the arrays at the draws and at the proposals, return those present with their styles."""
    samples = [
        (np.asarray(array, float), *style)
        for array, style in zip(arrays, _SAMPLE_STYLES, strict=True)
        if array is not None and np.isfinite(array).any()
    ]
    if not samples:
        raise ValueError(
            f"This estimate, of method {estimate.method!r}, holds no finite {name} to draw. Pass "
            "one from bridge."
        )
    return samples


def _compute_limits(samples: list[np.ndarray], center: float) -> tuple[float, float]:
    """Return axis limits that contain `center` and each sample except its far outliers."""
    bounds = [center] if np.isfinite(center) else []
    for values in samples:
        if (finite := values[np.isfinite(values)]).size:
            low, high = np.quantile(finite, [0.1, 0.9])
            distance = _OUTLIER_DISTANCE * (high - low)
            bounds += [max(finite.min(), low - distance), min(finite.max(), high + distance)]
    low, high = min(bounds, default=0), max(bounds, default=0)
    margin = 0.03 * (high - low) + 1e-6 * (1 + abs(high))  # positive even for constant values
    return low - margin, high + margin


def _estimate_density(values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return an unnormalized Gaussian KDE. Its bandwidth uses the IQR, as tails may be heavy."""
    finite = values[np.isfinite(values)]
    iqr = np.ptp(np.quantile(finite, [0.25, 0.75])) if finite.size else 0
    width = max(_BANDWIDTH_FACTOR * iqr * len(values) ** -0.2, grid[1] - grid[0])
    return np.exp(-np.square((grid[:, None] - finite) / width) / 2).sum(1) / width / len(values)


def _format_hidden_fraction(is_visible: np.ndarray) -> str:
    fraction = np.mean(~is_visible)
    return f"\n({fraction:.0%} out of view)" if fraction > _MIN_HIDDEN_FRACTION else ""


def _format_logml(estimate: Estimate) -> str:
    status = "" if estimate.reliable else f"\n({estimate.status})"
    return f"logml = {format_with_error(estimate.logml, estimate.se)}{status}"
