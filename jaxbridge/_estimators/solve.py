"""The bridge equation alone, for log ratios that the user computed."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._backend.arrays import xp
from .._backend.dispatch import get_array_module, jit_or_numpy
from .._core.precision import can_retry_in_float64, check_precision, retry_in_float64
from .._diagnostics.thresholds import Check
from .._diagnostics.weights import check_bridge_solution
from .._estimate import Estimate
from .._numerics.bridge_equation import LogRatios
from .._numerics.bridge_variance import solve_bridge
from .._numerics.rounding import compute_log_density_rounding
from .finalize import EstimatorResult, RawEstimate, build_estimate, finalize_estimate


def solve(
    log_ratio_draws: ArrayLike, log_ratio_proposals: ArrayLike, *, check: bool = True
) -> Estimate:
    """Solve the bridge equation of Meng and Wong (1996), with their optimal bridge function.

    With l = density / proposal, and s₁ and s₂ the fractions of draws and proposals among all
    points, the marginal likelihood r is the fixed point of

        r = mean over proposals of l / (s₁ l + s₂ r)  /  mean over draws of 1 / (s₁ l + s₂ r).

    Args:
        log_ratio_draws: log(density / proposal) at posterior draws that did not help to fit the
            proposal, in the order sampled: shape (draw,) or (chain, draw).
        log_ratio_proposals: The same at independent draws from the proposal, of shape (proposal,).
            A point outside the support has -inf or NaN, and still counts.
        check: As in `bridge`. Only the checks of the weights apply.

    Returns:
        An `Estimate`, whose error allows for autocorrelation along the draws.

    Example:
        >>> import jaxbridge as jb, numpy as np
        >>> rng = np.random.default_rng(0)
        >>> def log_ratio(x):  # exp(-x²/2) over the density of N(0.5, 1)
        ...     return -x**2 / 2 + (x - 0.5) ** 2 / 2 + np.log(2 * np.pi) / 2
        >>> draws, proposals = rng.normal(0, 1, 5000), rng.normal(0.5, 1, 5000)
        >>> estimate = jb.solve(log_ratio(draws), log_ratio(proposals))
        >>> print(f"{estimate.logml:.1f}")  # log √(2π)
        0.9
    """
    draws, proposals = map(_to_float_array, (log_ratio_draws, log_ratio_proposals))
    if draws.ndim not in (1, 2) or proposals.ndim != 1 or min(draws.shape[-1], len(proposals)) < 4:
        raise ValueError(
            f"The log ratios have shapes {draws.shape} and {proposals.shape}. Pass (draw,) or "
            "(chain, draw) for the draws and (proposal,) for the proposals, at least 4 of each."
        )

    def attempt() -> RawEstimate:
        raw = _solve_log_ratios(draws, proposals)
        if can_retry_in_float64():
            rounding = np.finfo(np.float32).eps * abs(float(raw.estimate.logml)) / 2
            check_precision(raw.estimate.code, rounding)
        return raw

    def advise(failure: Check) -> str:
        if failure is not Check.NONFINITE_DENSITY:
            return failure.remedy
        if np.isfinite(draws).all():
            first = f"log_ratio_proposals[{np.isposinf(proposals).argmax()}]"
        else:
            first = f"log_ratio_draws{np.argwhere(~np.isfinite(draws))[0].tolist()}"
        return f"The first is {first}. {failure.remedy}"

    result = EstimatorResult(retry_in_float64(attempt), "solve", advise=advise)
    return finalize_estimate(result, check)


def _to_float_array(values: Any) -> Any:
    """Return an array that keeps a low precision, since its rounding is part of the error."""
    array = get_array_module(values).asarray(values)
    is_narrow = jnp.issubdtype(array.dtype, np.floating) and array.dtype.itemsize < 8
    return array.astype(array.dtype.type if is_narrow else float)


@jit_or_numpy()
def _solve_log_ratios(draws: Any, proposals: Any) -> RawEstimate:
    dtype = jnp.result_type(float)
    machine_epsilon = max(float(jnp.finfo(part.dtype).eps) for part in (draws, proposals))
    draws, proposals = xp.atleast_2d(draws).astype(dtype), proposals.astype(dtype)
    is_valid, num_draws = proposals < xp.inf, xp.asarray(draws.size, dtype)
    at_proposals = xp.where(is_valid, proposals, -xp.inf)
    ratios = LogRatios(draws[None], at_proposals[None], is_valid.size, num_draws)
    root, variance = solution = solve_bridge(ratios, follows_training=False)
    input_rounding = machine_epsilon * xp.abs(draws).mean() / 2
    rounding = xp.fmax(compute_log_density_rounding(root.logml, 0), input_rounding)
    return build_estimate(
        root.logml,
        xp.sqrt(variance.total + xp.square(rounding)),
        Check.NONFINITE_DENSITY.evaluate(~xp.isfinite(draws).all() | xp.isposinf(proposals).any()),
        Check.DENSITY_ROUNDING.evaluate(input_rounding),
        check_bridge_solution(solution),
        num_evals=0,
        nan_fraction=1 - is_valid.mean(dtype=float),
        ess=num_draws,
        num_iterations=root.num_iterations,
        log_ratios=(draws, at_proposals),
        iterates=root.iterates,
    )
