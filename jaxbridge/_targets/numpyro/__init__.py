"""Targets from NumPyro models. Every submodule imports NumPyro, so they are imported lazily."""

from collections.abc import Callable
from typing import Any

from ..._core.target import Target
from ..bound_function import BoundFunction


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Target:
    """Make a target from a NumPyro model and the arguments that it was fitted with.

    The target knows the model's latent sites and their supports. It takes an `MCMC` object as its
    draws, or a dict of arrays on the constrained scale, whose other entries are ignored.

    Args:
        model: The model function, with any handlers that it was fitted under.
        *args: Its positional arguments, as passed to `MCMC.run`. The model receives them
            untouched, and new values of the same shape do not recompile.
        **kwargs: Its keyword arguments, likewise.

    Returns:
        A pytree to pass to an estimator in place of a log density.

    Raises:
        ValueError: If the density is random, or a site's density is not normalised on its support.
        TypeError: If a latent site can be neither integrated nor summed out.

    Example:
        >>> import jax, jaxbridge as jb, numpyro, numpyro.distributions as dist
        >>> def model(k):
        ...     theta = numpyro.sample("theta", dist.Beta(1, 1))
        ...     numpyro.sample("k", dist.Binomial(10, theta), obs=k)
        >>> draws = {"theta": dist.Beta(3, 9).sample(jax.random.key(0), (4000,))}
        >>> estimate = jb.bridge(jb.from_numpyro(model, k=2), draws, 1)
        >>> print(f"{estimate.logml:.1f}")
        -2.4
    """
    if not callable(model):
        raise TypeError(
            f"from_numpyro takes the model function first, not {type(model).__name__}. Call "
            "bridge(from_numpyro(model, ...), mcmc, key)."
        )
    from .target import bind_model

    return bind_model(BoundFunction(model, args, kwargs), leaf_kinds=("f",)).check_prior()
