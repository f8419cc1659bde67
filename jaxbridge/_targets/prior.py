"""The target made of a prior and a log likelihood."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._core.layout import format_key_path
from .._core.observations import ObservationSummary
from .._core.prior_specification import PriorIntegral, PriorSpecification
from .._core.target import Draws, PyTree, Target
from .._readers.registry import read_raw_draws
from .bound_function import BoundFunction, check_args
from .normalization.structure import Role

_SITE_NAME = format_key_path(())
_FACTOR_NAME = "log likelihood"


def from_prior(
    prior: Any, loglikelihood_fn: Callable[..., Any], *, args: tuple[Any, ...] = ()
) -> Target:
    """Make a target from a prior and a log likelihood.

    Its density is log p(θ) + log p(y | θ). Every estimator takes it, and `naive` and `smc` need
    no draws for it.

    Args:
        prior: A continuous NumPyro distribution, or a dict of independent ones by name. For a prior
            whose parts depend on each other, write a model for `from_numpyro`.
        loglikelihood_fn: `loglikelihood_fn(position, *args)` is a scalar, with every constant. The
            position is on the prior's own scale: an array, or a dict with the prior's names.
        args: Data and hyperparameters. New values of the same shape do not recompile.

    Returns:
        A pytree to pass to an estimator in place of a log density.

    Example:
        >>> import jaxbridge as jb, numpyro.distributions as dist
        >>> target = jb.from_prior(dist.Beta(1, 1), lambda p: dist.Binomial(10, p).log_prob(2))
        >>> print(f"{jb.naive(target, 0).logml:.1f}")  # log(1 / 11)
        -2.4
    """
    from numpyro.distributions import Distribution

    from .numpyro.target import bind_model

    is_named = isinstance(prior, Mapping)
    priors = dict(prior) if is_named else {_SITE_NAME: prior}
    if not priors:
        raise ValueError("The dict of priors is empty. Give each parameter a distribution.")
    for name, factor in priors.items():
        if not isinstance(name, str):
            raise TypeError(f"The prior's names must be strings, but one is {name!r}.")
        if not isinstance(factor, Distribution) or getattr(factor.support, "is_discrete", False):
            raise TypeError(
                f"The prior of {name} is a {type(factor).__name__}. Pass a continuous NumPyro "
                "distribution, such as Normal(0, 1), or a dict of them."
            )
    if not callable(loglikelihood_fn):
        raise TypeError(
            f"loglikelihood_fn must be a function, not {type(loglikelihood_fn).__name__}."
        )
    model = functools.partial(_run_model, is_named)
    args = priors, loglikelihood_fn, *check_args(args)
    declared = ((_FACTOR_NAME, Role.LIKELIHOOD),)
    target = bind_model(BoundFunction(model, args), ("fiub", "f"), declared).check_prior()
    return target if is_named else SingleSiteTarget(target)


def _run_model(
    is_named: bool, priors: dict[str, Any], loglikelihood_fn: Callable[..., Any], *args: Any
) -> None:
    import numpyro

    position = {name: numpyro.sample(name, prior) for name, prior in priors.items()}
    value = loglikelihood_fn(position if is_named else position[_SITE_NAME], *args)
    if jnp.size(value) != 1:
        raise ValueError(
            f"The log likelihood must return a scalar, but it has shape {jnp.shape(value)}. Sum "
            "its terms."
        )
    numpyro.factor(_FACTOR_NAME, jnp.asarray(value, float).reshape(()))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SingleSiteTarget(Target):
    """A model with one site, whose positions are arrays and not dicts."""

    model: Target

    def read(self, draws: Any, chain_axis: int | None) -> Draws:
        raw = read_raw_draws(draws, chain_axis)
        values = raw.values
        if isinstance(values, dict):
            if len(values) != 1:
                raise ValueError(
                    f"The prior is one distribution, but the draws hold {list(values)}. Pass the "
                    "array of its draws, or name the prior in a dict."
                )
            (values,) = values.values()
        selected = self.model.read({_SITE_NAME: values}, raw.chain_axis)
        return selected._replace(values=selected.values[_SITE_NAME])

    def refresh(self) -> Target:
        return SingleSiteTarget(self.model.refresh())

    def adapt(self, values: PyTree) -> Target:
        return SingleSiteTarget(self.model.adapt({_SITE_NAME: values}))

    def unconstrain(self, position: PyTree) -> PyTree:
        return self.model.unconstrain({_SITE_NAME: position})[_SITE_NAME]

    def log_density(self, unconstrained: PyTree) -> jax.Array:
        return self.model.log_density({_SITE_NAME: unconstrained})

    def constrain(self, unconstrained: PyTree) -> tuple[PyTree, jax.Array]:
        position, log_jacobian = self.model.constrain({_SITE_NAME: unconstrained})
        return position[_SITE_NAME], log_jacobian

    def specify_prior(self) -> PriorSpecification | None:
        def unname_integral(integral: PriorIntegral) -> PriorIntegral:
            return integral._replace(select=lambda position: {_SITE_NAME: position})

        prior = self.model.specify_prior()
        return prior and prior._replace(integrals=tuple(map(unname_integral, prior.integrals)))

    def summarize_observations(self) -> ObservationSummary | None:
        return self.model.summarize_observations()

    def sample_prior(self, key: jax.Array) -> PyTree:
        return self.model.sample_prior(key)[_SITE_NAME]

    def log_prior(self, unconstrained: PyTree) -> jax.Array:
        return self.model.log_prior({_SITE_NAME: unconstrained})
