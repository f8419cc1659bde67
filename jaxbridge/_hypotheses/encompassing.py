"""The Bayes factor of a restriction: its posterior probability over its prior probability."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._backend.dispatch import get_array_module, is_traced, stop_gradient
from .._backend.traced_function import trace_function
from .._core.status import Status
from .._core.target import MarginalPrior, Target
from .._estimators.derivative import differentiate_log_integral
from .._estimators.normalization.sampling import Integral
from .._targets.model import Position, find_read_variables
from .._targets.normalization.ordering import sort_draw
from .._targets.normalization.target import MIN_SORTED_SIZE
from .fit import Context, Fit, evaluate_rows
from .indices import check_indices
from .integration import (
    MAX_COUNTING_SE,
    Integrand,
    Restriction,
    bridge_chains,
    compute_scales,
    count_draws,
    improve_if,
)
from .margins import Margins, evaluate_margins
from .pipeline import Model, Test, run_test
from .prior import Sampler, compute_prior_ratio, fill_position
from .quantities import Quantities
from .result import HypothesisBayesFactor, LogRatio

_MAX_SE = 0.3
"""As `Check.STANDARD_ERROR`."""
_REMEDY = (
    "Check that the restriction can hold on a region of positive volume, and write it with "
    "comparisons of the parameters, such as a > b, or as margins, such as a - b. For an equality, "
    "use savage_dickey."
)


def encompassing_bayes_factor(
    target: Target,
    draws: Any,
    key: jax.Array | int,
    *,
    restriction: Callable[[Any], Any],
    chain_axis: int | None = None,
    log_weights: Any = None,
    target_se: float | None = None,
    check: bool = True,
) -> HypothesisBayesFactor:
    """Return the Bayes factor of a restricted model over the fitted one.

    The restricted model's prior is the fitted one's, limited to where `restriction` holds and
    renormalised. The Bayes factor is then the restriction's posterior probability over its prior
    probability. If few draws satisfy it, or none, new chains are run there and bridged.

    Args:
        target: A target that holds a prior, such as `from_numpyro` returns.
        draws: Its posterior draws, as for `bridge`.
        key: A JAX key or an integer seed.
        restriction: `restriction(position)` returns booleans that must all hold, or margins that
            must all be positive, as an array or a pytree. The position is one draw on the
            parameters' own scale, and gives deterministic quantities and elements such as
            `"group[b]"` by name too. JAX traces it.
        chain_axis: As for `bridge`.
        log_weights: As for `bridge`.
        target_se: Work until the standard error is this small, and warn if the budget ends first.
        check: If False, an unreliable number is returned, with its `reliable` flag.

    Returns:
        A `BayesFactor` that also has `status`, `reliable`, `log_prior_prob` and
        `log_prior_prob_se`. Under `jit` or `vmap`, what would raise gives NaN and a `status`.

    Raises:
        UnreliableEstimate: The input is valid, but gives no number that can be trusted.
        ValueError: The input is invalid. The message names the cause and the remedy.

    Example:
        >>> import jax, jaxbridge as jb, numpyro.distributions as dist
        >>> prior = {"p": dist.Beta(1, 1)}
        >>> target = jb.from_prior(prior, lambda x: dist.Binomial(10, x["p"]).log_prob(2))
        >>> draws = {"p": dist.Beta(3, 9).sample(jax.random.key(0), (4000,))}
        >>> result = jb.encompassing_bayes_factor(
        ...     target, draws, 1, restriction=lambda x: x["p"] < 0.5
        ... )
        >>> print(f"{result.bf:.1f}")
        1.9

    References:
        Klugkist and Hoijtink (2007), Computational Statistics & Data Analysis 51, 6367–6379.
    """
    prepare = functools.partial(_prepare_test, restriction)
    options = {"chain_axis": chain_axis, "log_weights": log_weights}
    return run_test(prepare, target, draws, key, target_se, check, **options)


def _prepare_test(function: Callable[[Any], Any], model: Model) -> Test:
    if not callable(function):
        raise TypeError(
            f"restriction must be a function of a position, not a {type(function).__name__}. For "
            'example, restriction=lambda position: position["a"] > 0.'
        )

    if isinstance(function, jax.stages.Wrapped):  # `jit` cannot take `Quantities` as an argument.
        function = inspect.unwrap(function, stop=lambda f: not isinstance(f, jax.stages.Wrapped))

    shapes: dict[str, Any] = dict(model.shapes)
    deterministics = model.target.list_deterministics() if model.is_named else ()

    def evaluate(position: Position) -> list[jax.Array]:
        argument: Any = (
            Quantities(model.target, position) if model.is_named else position["position"]
        )
        leaves = jax.tree.leaves(function(argument))
        for name in [name for name in deterministics if name in argument]:
            shapes[name] = jax.ShapeDtypeStruct(argument[name].shape, argument[name].dtype)
        return [jnp.asarray(leaf) for leaf in leaves]

    try:
        traced = trace_function(evaluate, model.shapes)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"JAX cannot trace restriction ({type(error).__name__}). Write it with jax.numpy, with "
            "& and | in place of `and` and `or`, and (a < b) & (b < c) in place of a < b < c."
        ) from error
    # With the deterministic quantities as inputs, the model's own indices are not tested.
    check_indices(trace_function(evaluate, dict(shapes)))
    names = find_read_variables(evaluate, model.shapes)
    if not (names and any(aval.size for aval in traced.program.output_avals)):
        raise ValueError("The result of restriction depends on no parameter. Return a condition.")
    prior = model.target.isolate_prior(names)
    improper = names & prior.improper.keys()
    # The probability may not depend on a scale, as that of a sign does not. It is tested later.
    if improper == names or not all(prior.improper[name] for name in improper):
        raise ValueError(
            f"The prior of {', '.join(sorted(improper))} is improper, so the restriction has no "
            "prior probability. Give that parameter a proper prior."
        )
    structure = jax.tree.structure(model.shapes)

    def restriction(unconstrained: Position, scales: Any = None) -> Margins:
        position = model.target.constrain(unconstrained)[0]
        return evaluate_margins(traced, structure.unflatten(jax.tree.leaves(position)), scales)

    return functools.partial(_run_test, restriction, prior, names)


def _run_test(
    evaluate: Callable[..., Margins], prior: MarginalPrior, names: set[str], context: Context
) -> tuple[LogRatio, LogRatio]:
    fit = context.fit
    integrand = Integrand(fit.log_density, fit.layout, fit.rows)
    holds, margins, nested = evaluate_rows(integrand.trace(context, evaluate), fit.points)
    restriction = functools.partial(evaluate, scales=jax.tree.map(compute_scales, nested))
    integrand = integrand._replace(restriction=restriction)
    is_defined = context.require(
        ~get_array_module(margins).isnan(margins).any(),
        Status.INVALID_HYPOTHESIS,
        lambda: "restriction computes NaN at a posterior draw. Define it on the whole support.",
    )

    def run_chains() -> Integral:
        log_mass, se, points = bridge_chains(context, integrand, context.derive_key(0))
        value, se, _ = LogRatio(log_mass, se).divide(stop_gradient(fit.log_integral))
        return Integral(value.astype(log_mass.dtype), se.astype(log_mass.dtype), points)

    ess = stop_gradient(fit.estimate.effective_draws)
    counted = count_draws(holds, fit.points, fit.missed_mass, ess)
    max_se = min(MAX_COUNTING_SE, 0.9 * (context.target_se or math.inf))
    value, se, rows = improve_if((counted.se > max_se) & fit.estimate.reliable, run_chains, counted)
    is_resolved = context.require(
        se <= _MAX_SE,
        Status.UNRESOLVED_HYPOTHESIS,
        lambda: (
            f"{int(np.sum(holds))} of {holds.size:,} draws satisfy the restriction, and new chains "
            f"gave its log probability a standard error of {se:.2g}, above the limit of "
            f"{_MAX_SE}. {_REMEDY}"
        ),
    )
    if is_traced(density := integrand.trace(context, integrand.evaluate)):
        whole = integrand.trace(context, fit.log_density)
        value = differentiate_log_integral(value, density, rows)
        value -= differentiate_log_integral(0 * counted.se.clip(max=1), whole, fit.points)
    samplers = _build_samplers(fit, restriction, prior, names)
    integrand = Integrand(prior.log_density, fit.layout, rows, restriction)
    probability = compute_prior_ratio(context, prior, integrand, samplers, se, _REMEDY)
    ratio = is_defined.multiply(is_resolved).multiply(LogRatio(value, se))
    return ratio.divide(probability), probability


def _build_samplers(
    fit: Fit, restriction: Restriction, prior: MarginalPrior, names: set[str]
) -> list[Sampler]:
    """Return samplers of the restricted prior: by rejection, and then by sorting one vector."""
    if (sample := prior.sample) is None:
        return []

    def compute_log_indicator(position: Position) -> jax.Array:
        return jnp.where(restriction(fill_position(fit.layout, position))[0], 0.0, -jnp.inf)

    def sample_restricted(key: jax.Array) -> tuple[Position, jax.Array]:
        position, log_weight = sample(key)
        return position, log_weight + compute_log_indicator(position)

    def sample_sorted(name: str, key: jax.Array) -> tuple[Position, jax.Array]:
        def evaluate(position: Position) -> tuple[jax.Array, jax.Array]:
            log_prior = prior.log_density(fill_position(fit.layout, position))
            return log_prior, compute_log_indicator(position)

        keys = jax.random.split(key)
        return sort_draw(evaluate, name, sample(keys[0])[0], keys[1])

    shapes = fit.layout.get_shapes()
    vectors = [name for name in sorted(names) if shapes[name].shape[-1:] >= (MIN_SORTED_SIZE,)]
    can_sort = prior.is_normalized and len(vectors) == 1
    return [sample_restricted, *([functools.partial(sample_sorted, *vectors)] if can_sort else [])]
