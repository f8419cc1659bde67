"""Plot simulation studies and sensitivity curves."""

import math
import numbers
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._estimate import Estimate
from .._study.result import Z_95, Study
from ._axes import LITERAL_TEXT, add_legend, prepare_axes, prepare_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Heuristic limits that keep a plot legible and fast to draw.
_MAX_BINS, _MAX_MIXTURE_COMPONENTS, _MAX_TICKS = 60, 500, 8


def study(result: Any, ax: "Axes | None" = None) -> "Axes":
    """Draw the errors of a study against the distribution that its standard errors imply.

    One study is a histogram. Several are one row each: the mean error and the central 95% of the
    errors, over a band of ±1.96 `reported_se`.
    Without a truth, errors are taken from the mean of the replications.

    Args:
        result: What `jaxbridge.study` returned, or any pytree that holds studies.
        ax: The axes to draw on. The default is a new figure.

    Example:
        >>> import jaxbridge as jb, numpyro.distributions as dist
        >>> target = jb.from_prior(dist.Normal(), lambda mu: dist.Normal(mu).log_prob(0.0))
        >>> result = jb.study(lambda key: jb.naive(target, key), 0, 100, truth=-1.265512)
        >>> jb.plot.study(result).get_xlabel()
        'error of logml'
    """
    names, studies = [], []
    for path, leaf in jax.tree.leaves_with_path(result):
        name = jax.tree_util.keystr(path, simple=True, separator=", ")
        for index in np.ndindex(leaf.logml.shape[1:]) if isinstance(leaf, Study) else ():
            names.append(name + str(list(index) or ""))
            studies.append(leaf[index])
    if not studies:
        raise TypeError(
            f"result is a {type(result).__name__} that holds no Study. Pass what jaxbridge.study "
            "returned for a function that returns estimates."
        )
    has_truth = all(study.truth is not None for study in studies)
    if len(studies) == 1:
        ax = prepare_axes(ax, "error of logml" if has_truth else "logml less its mean", "density")
        _plot_histogram(studies[0], ax)
    else:
        xlabel = "error of logml" if has_truth else "logml less its truth or, with none, its mean"
        ax = prepare_rows(ax, xlabel, "", names)
        _plot_intervals(studies, ax)
    ax.axvline(0, color="k", linewidth=0.6)
    return add_legend(ax)


def sensitivity(result: Estimate, values: Any = None, ax: "Axes | None" = None) -> "Axes":
    """Draw logml against a hyperparameter, with 95% intervals, and mark the unreliable values.

    The horizontal axis is logarithmic if that spaces the values more evenly.

    Args:
        result: What `jaxbridge.sensitivity` returned, or any batch of estimates with one axis.
        values: Numbers or labels for the horizontal axis. The default is `result.values`.
        ax: The axes to draw on. The default is a new figure.

    Example:
        >>> import jax, jax.scipy.stats as stats, jaxbridge as jb
        >>> def make_target(scale):
        ...     return lambda mu: stats.norm.logpdf(mu, 0, scale) + stats.norm.logpdf(2.0, mu, 1)
        >>> draws = 1 + 0.5**0.5 * jax.random.normal(jax.random.key(0), (4000,))
        >>> curve = jb.sensitivity(make_target, draws, 1, fitted_at=1.0, values=[0.5, 1.0, 2.0])
        >>> jb.plot.sensitivity(curve).get_xscale()
        'log'
    """
    if not isinstance(result, Estimate) or np.ndim(result.logml) != 1:
        raise TypeError("result must be a 1-D batch of estimates, as from jaxbridge.sensitivity.")
    logml, se, reliable = map(np.asarray, (result.logml, result.se, result.reliable))
    stored_values = getattr(result, "values", None) if values is None else None
    values = next(each for each in (values, stored_values, range(len(logml))) if each is not None)
    if len(values) != len(logml):
        raise ValueError(f"There are {len(values)} values for {len(logml)} estimates.")
    ax = prepare_axes(ax, "hyperparameter", "log marginal likelihood")
    if all(isinstance(value, numbers.Real) for value in np.asarray(values, object)):
        x = np.asarray(values, float)
    else:
        x = np.arange(len(logml))
        ax.set_xticks(x, [str(value) for value in values], **LITERAL_TEXT)
    order = np.argsort(x)
    x, logml, se, reliable = x[order], logml[order], se[order], reliable[order]

    if len(x) > 2 and 0 < x[0] < x[-1] and _compute_max_gap(np.log(x)) < _compute_max_gap(x):
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
        if x[-1] < 100 * x[0]:  # Under two decades, powers of 10 give too few ticks.
            ax.tick_params(axis="x", which="minor", labelbottom=False)
            ax.set_xticks(x[:: math.ceil(len(x) / _MAX_TICKS)])
            ax.xaxis.set_major_formatter("{x:.3g}")
    logml = np.where(reliable, logml, np.nan)
    ax.errorbar(x, logml, Z_95 * se, fmt="o-", markersize=3, label="logml, with 95% interval")
    if not reliable.all():
        y, transform = np.full((~reliable).sum(), 0.03), ax.get_xaxis_transform()
        ax.plot(x[~reliable], y, "C3x", label="no reliable estimate", transform=transform)
    if stored_values is not None:
        fitted_at = float(vars(result)["fitted_at"][0])
        ax.axvline(fitted_at, color="0.5", linestyle=":", label="fitted here")
    ax.ticklabel_format(axis="y", useOffset=False)
    return add_legend(ax)


def _select_finite_errors(study: Study) -> tuple[np.ndarray, np.ndarray]:
    """Return the finite errors, and their standard errors."""
    errors = study.logml.astype(float) if study.truth is None else study.error
    is_finite = np.isfinite(errors)
    center = errors[is_finite].mean() if study.truth is None and is_finite.any() else 0
    return errors[is_finite] - center, study.se[is_finite]


def _format_rates(study: Study) -> str:
    coverage = "" if np.isnan(study.coverage) else f"{study.coverage:.0%} covered\n"
    return f"{coverage}{study.refused:.0%} refused"


def _plot_histogram(study: Study, ax: "Axes") -> None:
    errors, se = _select_finite_errors(study)
    ax.annotate(_format_rates(study), (1, 1), xycoords="axes fraction", ha="right", va="top")
    if len(errors):
        num_bins = min(math.isqrt(len(errors)) + 1, _MAX_BINS)
        ax.hist(errors, num_bins, density=True, alpha=0.6, label="replications")
    if len(se := np.sort(se[se > 0])):  # The standard errors imply a mixture of N(0, se²).
        se = se[:: math.ceil(len(se) / _MAX_MIXTURE_COMPONENTS), None]
        grid = np.linspace(-3.5, 3.5, 200) * np.median(se)
        grid = np.union1d(grid, np.linspace(*ax.get_xlim(), 200))
        density = (np.exp(-np.square(grid / se) / 2) / se).mean(0) / np.sqrt(2 * np.pi)
        ax.plot(grid, density, color="C1", label="implied by the standard errors")


def _plot_intervals(studies: list[Study], ax: "Axes") -> None:
    table = np.full((len(studies), 4), np.nan)
    for row, study in enumerate(studies):
        if len(errors := _select_finite_errors(study)[0]):
            table[row] = errors.mean(), *np.quantile(errors, [0.025, 0.975]), study.reported_se
        style = {"xycoords": ("axes fraction", "data"), "va": "center", "fontsize": "small"}
        ax.annotate(_format_rates(study), (1.02, row), **style)
    mean, low, high, se = table.T
    rows = np.arange(len(studies))
    ax.use_sticky_edges = False
    ax.barh(rows, 2 * Z_95 * se, 0.6, -Z_95 * se, color="C1", alpha=0.35, label="±1.96 se")
    ax.hlines(rows, low, high, color="C0", linewidth=2, label="95% of errors")
    ax.plot(mean, rows, "o", color="C0", markersize=5, label="mean")


def _compute_max_gap(x: np.ndarray) -> float:
    """Return the largest gap between sorted values, as a fraction of their range."""
    return np.diff(x).max() / np.ptp(x)
