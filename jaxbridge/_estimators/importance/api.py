"""The public functions `naive` and `importance`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from ..._backend.dispatch import is_traced, stop_gradient
from ..._backend.traced_function import trace_function
from ..._core.density import Density
from ..._core.layout import get_position_struct
from ..._core.sample import PosteriorSample
from ..._core.target import Draws, PyTree, Target
from ..._diagnostics.thresholds import Check
from ..._estimate import Estimate
from ..._proposals.cross_fit import GaussianFitter
from ..._targets.function import read_target
from .. import inputs
from ..derivative import attach_derivative
from ..finalize import EstimatorResult, run_estimator
from ..messages import add_draw_remedies
from ..prior import TracedDistribution, check_point_precision
from ..sample import fit_gaussian, prepare_sample
from ..stopping import StoppingRule
from .proposals import DefensiveMixture, Proposal, fit_scale_and_tail_weight
from .rounds import run_rounds
from .user_proposal import make_placeholder_draws, trace_user_proposal

_MIN_ROUND_SIZE, _DEFAULT_ROUND_SIZE, _MAX_DEFAULT_VALUES = 100, 100_000, 10_000_000
"""Points in a round. The default is lower where it would hold more than 40 MB of float32."""
_DEFAULT_MAX_ROUNDS = 100
"""With `target_se`. It can reduce the error of one round tenfold."""


class _Options(NamedTuple):
    key: jax.Array
    num_draws: Any
    target_se: float | None
    max_evals: int | None
    keep: bool


def naive(
    target: Target,
    key: jax.Array | int,
    *,
    num_draws: int | None = None,
    target_se: float | None = None,
    max_evals: int | None = None,
    check: bool = True,
    keep: bool = False,
) -> Estimate:
    """Estimate the log marginal likelihood as the mean of the likelihood over prior draws.

        p(y) ≈ mean of p(y | θ),  θ ~ prior

    It needs no posterior draws, and works only where the data say little: few prior draws land
    under a sharp likelihood, and then it raises.

    Args:
        target: A target with a proper prior: from `from_prior`, or of a model.
        key: A JAX key or an integer seed.
        num_draws: How many prior draws to make. The default is 100,000, and fewer past 100
            parameters.
        target_se: Make further rounds of `num_draws` until the standard error is this small.
        max_evals: The most prior draws to make in all. The default allows 100 rounds.
        check: As in `bridge`.
        keep: Also return the log density and the log prior at the first round of draws, in `kept`.

    Returns:
        An `Estimate`.

    Raises:
        ValueError: If the prior is not proper.
        UnreliableEstimate: If the effective sample size of the weights is too small.

    Example:
        >>> import jaxbridge as jb, numpyro.distributions as dist
        >>> target = jb.from_prior(dist.Beta(1, 1), lambda p: dist.Binomial(10, p).log_prob(2))
        >>> print(f"{jb.naive(target, 0).logml:.1f}")  # log(1 / 11)
        -2.4
    """
    target_se, max_evals = inputs.read_effort(target_se, max_evals)
    options = _Options(inputs.read_key(key), num_draws, target_se, max_evals, keep)
    target = inputs.read_prior_target(target)

    def attempt() -> EstimatorResult:
        prior = TracedDistribution.from_prior(target, options.key)
        density = Density.from_target(target, prior.sampler.output_shapes).to_float64()
        return _estimate_mean("naive", density, prior, None, options, probe_support=False)

    return run_estimator(target, attempt, check, target_se, options.key)


def importance(
    target: Callable[..., Any] | Target,
    draws: Any,
    key: jax.Array | int,
    *,
    proposal: Any = None,
    prior_weight: ArrayLike = 0.0,
    num_draws: int | None = None,
    args: tuple[Any, ...] = (),
    chain_axis: int | None = None,
    log_weights: Any = None,
    constraints: PyTree = None,
    target_se: float | None = None,
    max_evals: int | None = None,
    check: bool = True,
    keep: bool = False,
) -> Estimate:
    """Estimate the log marginal likelihood by importance sampling.

        p(y) ≈ mean of p(y | θ) p(θ) / q(θ),  θ ~ q

    The proposal q must have heavier tails than the posterior. The posterior draws fit it, and then
    show whether it misses any of the posterior.

    Args:
        target: A target, or a log density function as in `bridge`.
        draws: Posterior draws as in `bridge`, or None if `proposal` needs no fitting.
        key: A JAX key or an integer seed.
        proposal: A NumPyro distribution on the constrained scale, or a dict with one for each
            parameter. In place of a distribution, one of the classes `Normal`, `LogNormal`, `Beta`,
            `Gamma`, `InverseGamma` and `Dirichlet` is fitted to the draws by moments. The default
            is a Gaussian on the unconstrained scale, fitted as in `bridge` and given heavier tails.
        prior_weight: The weight of the prior in a defensive mixture with the proposal, from 0 to 1.
            It bounds the weights (Hesterberg 1995), and needs a target with a proper prior.
        num_draws: How many proposals to make. The default is 100,000, and fewer past 100
            parameters.
        args: As in `bridge`.
        chain_axis: As in `bridge`.
        log_weights: As in `bridge`.
        constraints: As in `bridge`.
        target_se: Make further rounds of `num_draws` until the standard error is this small.
        max_evals: The most proposals to make in all. The default allows 100 rounds.
        check: As in `bridge`.
        keep: Also return the four log densities in `kept`, with the first round of proposals.

    Returns:
        An `Estimate`.

    Raises:
        UnreliableEstimate: If the weights have a heavy tail, or the proposal misses some of the
            posterior.

    Example:
        >>> import jaxbridge as jb, numpy as np, numpyro.distributions as dist
        >>> target = jb.from_prior(dist.Beta(1, 1), lambda p: dist.Binomial(10, p).log_prob(2))
        >>> draws = np.random.default_rng(0).beta(3, 9, 4000)
        >>> estimate = jb.importance(target, draws, 0, proposal=dist.Beta, prior_weight=0.3)
        >>> print(f"{estimate.logml:.1f}")  # log(1 / 11)
        -2.4
    """
    target_se, max_evals = inputs.read_effort(target_se, max_evals)
    if not is_traced(prior_weight) and not 0 <= inputs.to_float(prior_weight) <= 1:
        raise ValueError(f"prior_weight must be a number from 0 to 1, not {prior_weight!r}.")
    key, is_defensive = inputs.read_key(key), is_traced(prior_weight) or bool(prior_weight)
    options = _Options(key, num_draws, target_se, max_evals, keep)
    if draws is None:
        if log_weights is not None:
            raise ValueError("log_weights is given, but draws is None. Pass both, or neither.")
        target, posterior = _read_without_draws(target, proposal, args, constraints)
    else:
        target, posterior = read_target(target, draws, args, chain_axis, constraints, log_weights)
        inputs.check_size(posterior)

    def attempt() -> EstimatorResult:
        adapted = target if draws is None else target.adapt(stop_gradient(posterior.values))
        prior = TracedDistribution.from_prior(adapted, key) if is_defensive else None
        if draws is None:
            transform = trace_function(target.unconstrain, get_position_struct(posterior.values))
            density, sample = (
                Density.from_target(target, transform.output_shapes).to_float64(),
                None,
            )
        else:
            density, sample = prepare_sample(target, posterior, target_se)
        if sample is not None and proposal is None:
            fitted, sample = fit_gaussian(GaussianFitter(), density, sample, key)
            sampler = fit_scale_and_tail_weight(fitted.transform, sample.draws, sample.log_density)
        else:
            sampler = trace_user_proposal(proposal, adapted, posterior.values, density.layout, key)
        if prior is not None:
            sampler = DefensiveMixture(sampler, prior, stop_gradient(prior_weight) * 1.0)
        context = sample and (posterior, sample)
        return _estimate_mean("importance", density, sampler, context, options, not is_defensive)

    return run_estimator(target, attempt, check, target_se, key)


def _estimate_mean(
    method: str,
    density: Density,
    proposal: Proposal,
    posterior: tuple[Draws, PosteriorSample] | None,
    options: _Options,
    probe_support: bool,
) -> EstimatorResult:
    key, size, target_se, max_evals, keep = options
    if size is None:
        size = min(_DEFAULT_ROUND_SIZE, _MAX_DEFAULT_VALUES // density.layout.size)
        size = max(min(size, max_evals or size), _MIN_ROUND_SIZE)
    size = inputs.read_num_points("num_draws", size, _MIN_ROUND_SIZE, density.layout.size)
    max_evals = max_evals or min(_DEFAULT_MAX_ROUNDS * size, inputs.MAX_EVALS)
    if max_evals < size:
        raise ValueError(f"max_evals is {max_evals}, less than one round of {size:,}. Raise it.")
    rule = None if target_se is None else StoppingRule.from_target_se(target_se, max_evals)
    args = stop_gradient(density), proposal, posterior and posterior[1], key, rule
    raw, resampled = run_rounds(*args, size, probe_support, keep)
    check_point_precision(*resampled, target_se)

    def advise(failure: Check) -> str:
        if failure is Check.WEIGHT_ESS and raw.estimate.logml == -np.inf:
            return (
                f"The density is zero or NaN at every point proposed ({raw.estimate.nan_share:.0%} "
                "are NaN): check the data and the model."
            )
        is_relevant = failure in (Check.WEIGHT_ESS, Check.WEIGHT_TAIL)
        return failure.remedy + is_relevant * f" The number of points is num_draws={size:,}."

    raw = attach_derivative(raw, density, resampled[0])
    return EstimatorResult(
        raw, method, density.layout, posterior, add_draw_remedies(advise, posterior)
    )


def _read_without_draws(
    target: Any, proposal: Any, args: Any, constraints: PyTree
) -> tuple[Target, Draws]:
    """Return the target, and placeholder draws that have the shapes of the proposal."""
    if proposal is None:
        raise ValueError(
            "importance needs posterior draws to fit a proposal to, or a proposal. With neither, "
            "use naive or smc."
        )
    placeholder = make_placeholder_draws(proposal)
    try:
        return read_target(target, placeholder, args, 0, constraints)
    except (TypeError, ValueError) as error:
        error.add_note(
            "There are no posterior draws here, so this is about draws from the proposal. Give it "
            "the names and the full shapes of the parameters."
        )
        raise
