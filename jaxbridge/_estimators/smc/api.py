"""The public function `smc`: its options, its progress bar and its messages."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np

from ..._backend.dispatch import is_traced, stop_gradient
from ..._backend.progress import create_progress_bar
from ..._backend.traced_function import trace_function
from ..._core import precision
from ..._core.density import Density
from ..._core.target import PyTree, Target
from ..._diagnostics.thresholds import Check
from ..._estimate import Estimate
from .. import inputs
from ..derivative import attach_derivative
from ..finalize import EstimatorResult, run_estimator
from ..prior import TracedDistribution, check_point_precision
from ..stopping import StoppingRule
from .runs import run_smc
from .tempering import NUM_ISLANDS, SMCState

_DEFAULT_SE = 0.005
_MIN_PARTICLES = 8 * NUM_ISLANDS
_SOFT_MAX_EVALS_PER_PARTICLE, _MAX_EVALS_PER_PARTICLE = 800, 30_000


def smc(
    target: Target,
    key: jax.Array | int,
    *,
    num_particles: int = 1024,
    target_se: float | None = None,
    max_evals: int | None = None,
    check: bool = True,
    keep: bool = False,
) -> Estimate:
    """Estimate the log marginal likelihood by tempered sequential Monte Carlo from the prior.

    It needs no posterior draws, so it is an independent check of `bridge`. Particles pass through
    the densities start^(1 − β) · (prior × likelihood)^β as β rises from 0 to 1. Each step weights
    them, resamples them and moves them by Hamiltonian Monte Carlo, and the product of the mean
    weights estimates p(y) (Del Moral, Doucet and Jasra 2006). The steps in β, the step size and the
    mass matrix tune themselves.

    A pilot run goes from the prior to the posterior. The runs that give the
    estimate start from a heavy-tailed Gaussian fitted to what it found, which is a much shorter
    way. Every run has 16 islands of particles that are resampled separately, and the standard error
    is that of the mean over all islands.

    Args:
        target: A target with a proper prior: from `from_prior`, or of a model.
        key: A JAX key or an integer seed.
        num_particles: The particles in each run, at least 128. More of them find smaller modes.
        target_se: Make runs until the standard error is this small. The default aims at 0.005, but
            after 800 evaluations a particle it makes only the two runs that an `se` needs.
        max_evals: The most evaluations of the density. The default is 30,000 a particle.
        check: As in `bridge`.
        keep: Also return `num_particles` equally weighted posterior draws in `particles`, on the
            constrained scale. `bridge` takes them as its draws.

    Returns:
        An `Estimate`, whose `niter` counts the steps of the pilot run.

    Raises:
        ValueError: If the prior is not proper.
        UnreliableEstimate: If the particles do not reach the posterior, or the islands disagree.

    Example:
        >>> import jaxbridge as jb, numpyro.distributions as dist
        >>> target = jb.from_prior(dist.Beta(1, 1), lambda p: dist.Binomial(10, p).log_prob(2))
        >>> estimate = jb.smc(target, 0, keep=True)
        >>> print(f"{estimate.logml:.1f}", estimate.particles.shape)  # log(1 / 11)
        -2.4 (1024,)
    """
    target_se, max_evals = inputs.read_effort(target_se, max_evals)
    key, target = inputs.read_key(key), inputs.read_prior_target(target)

    def constrain_and_invert(unconstrained: PyTree) -> tuple[PyTree, PyTree]:
        position = target.constrain(unconstrained)[0]
        return position, target.unconstrain(position)

    def attempt() -> EstimatorResult:
        prior = TracedDistribution.from_prior(target, key)
        density = Density.from_target(target, prior.sampler.output_shapes)
        round_trip = trace_function(constrain_and_invert, prior.sampler.output_shapes)
        size = density.layout.size
        requested = inputs.read_num_points("num_particles", num_particles, _MIN_PARTICLES, size)
        total = requested + -requested % NUM_ISLANDS
        budget = max_evals or min(_MAX_EVALS_PER_PARTICLE * total, inputs.MAX_EVALS)
        soft_budget = budget if target_se else min(_SOFT_MAX_EVALS_PER_PARTICLE * total, budget)
        rule = StoppingRule.from_target_se(target_se or _DEFAULT_SE, soft_budget)
        args = stop_gradient((density, prior, round_trip, key, rule, np.int32(budget)))
        with _show_progress(is_traced(args)) as report:
            raw, (points, _, log_density), beta = run_smc(*args, total, keep, report)

        check_point_precision(points, log_density, target_se)
        if precision.can_retry_in_float64() and not raw.estimate.reliable:
            # The cause may be float32 gradients.
            exact = density.to_float64()
            error = precision.measure_float32_error(exact, points, log_density, total)
            precision.require_float64(error.is_too_large)

        def advise(failure: Check) -> str:
            if failure is not Check.NUM_SMC_RUNS:
                return failure.remedy
            if np.isnan(beta):
                return (
                    "The likelihood is zero or NaN at every particle: check the data and the model."
                )
            return f"The budget ran out at β = {float(beta):.2g}: raise max_evals={budget:,}."

        particles = jax.tree.map(lambda leaf: leaf[:requested], raw.estimate.particles)
        raw = raw._replace(estimate=dataclasses.replace(raw.estimate, particles=particles))
        raw = attach_derivative(raw, density, points)
        return EstimatorResult(raw, "smc", density.layout, advise=advise)

    return run_estimator(target, attempt, check, target_se, key)


@contextlib.contextmanager
def _show_progress(is_disabled: bool) -> Iterator[Callable[[str, SMCState], None] | None]:
    """Yield a function that shows how far β has risen in the current run."""
    if is_disabled:
        yield None
        return
    with create_progress_bar("smc", 100, "%") as bar:

        def report(label: str, state: SMCState) -> None:
            if not bar.disable:
                # β spends most steps near 0, and its fourth root rises more evenly.
                bar.set_postfix_str(f"{label}, β = {float(state.beta):.2g}", refresh=False)
                bar.update(round(100 * np.nan_to_num(float(state.beta)) ** 0.25) - bar.n)

        yield report
