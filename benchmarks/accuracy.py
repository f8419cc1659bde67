"""Error and coverage of repeated estimates against an exact value."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import jaxbridge as jb

from .results import Row

MAX_CORRECT_Z = 4  # An estimate is correct within this many standard errors.


def summarize_errors(logml: ArrayLike, se: ArrayLike, exact: float) -> Row:
    """Summarize replications. One with a non-finite `logml` counts as failed and is excluded."""
    logml, se = np.asarray(logml, float), np.asarray(se, float)
    passed = np.isfinite(logml)
    error = np.abs(logml[passed] - exact)
    has_se = np.isfinite(se[passed])  # R has no standard error for "warp3".
    se = se[passed][has_se]
    z_scores = error[has_se] / se
    row = {
        "num_runs": len(logml),
        "num_failed": int((~passed).sum()),
        "failure_rate": float((~passed).mean()),
        "correct_rate": float(np.sum(z_scores <= MAX_CORRECT_Z) / len(logml)),
        "rmse": float(np.sqrt(np.mean(error**2))) if error.size else None,
    }
    statistics = {
        "median_se": lambda: float(np.median(se)),
        "max_se": lambda: float(se.max()),
        "coverage": lambda: float(np.mean(z_scores <= 1.96)),
        "num_covered": lambda: int(np.sum(z_scores <= 1.96)),
        "num_outliers": lambda: int(np.sum(z_scores > 5)),
        "max_z": lambda: float(z_scores.max()),
        "rms_z": lambda: float(np.sqrt(np.mean(z_scores**2))),
    }
    return row | {name: compute() if se.size else None for name, compute in statistics.items()}


def summarize_estimates(estimates: Iterable[jb.Estimate], exact: float) -> Row:
    """Summarize scalar estimates made with `check=False`. An unreliable one counts as failed."""
    values = [(float(one.logml) if one.reliable else np.nan, float(one.se)) for one in estimates]
    return summarize_errors(*np.transpose(values), exact)


def estimate_or_nan(density: Any, draws: Any, key: Any, **options: Any) -> tuple[Any, Any]:
    """Return logml and se of (chain, draw, ...) draws, or NaN if they fail a diagnostic."""
    try:
        estimate = jb.bridge(density, draws, key, chain_axis=0, **options)
    except ValueError as error:
        has_status = any(status.cause in str(error) for status in jb.Status)
        if not (has_status or isinstance(error, jb.UnreliableEstimate)):
            raise
        return math.nan, math.nan
    return estimate.logml, estimate.se


def format_stages(estimate: jb.Estimate) -> str:
    """Return the proposals of the stages that ran, and the status if it is a failure."""
    stages = ", ".join(stage.proposal for stage in estimate.stages)
    return stages if estimate.reliable else f"{stages}: {estimate.status}"
