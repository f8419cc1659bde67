"""The derivative of logml in the data and hyperparameters."""

import dataclasses
from typing import TYPE_CHECKING

import jax

from .._backend.dispatch import is_deferred, is_traced, stop_gradient
from .._core.density import Density

if TYPE_CHECKING:
    from .finalize import RawEstimate


def attach_derivative(raw: RawEstimate, density: Density, posterior: jax.Array) -> RawEstimate:
    """Give logml its true derivatives, from equally weighted posterior points.

    Differentiating the estimator, with the draws held fixed, would give something else.
    """
    logml = differentiate_log_integral(raw.estimate.logml, density, posterior)
    return raw._replace(estimate=dataclasses.replace(raw.estimate, logml=logml))


def differentiate_log_integral(value: jax.Array, density: Density, points: jax.Array) -> jax.Array:
    """Return the log integral of a density with its derivatives, from points that follow it."""
    if not (is_traced(density.function) and is_deferred(density.function)):
        return value
    # Compilation drops this evaluation if no derivative is taken.
    density = dataclasses.replace(density, trust_region=None)
    return _reweight_logml(value, density.evaluate_differentiably(stop_gradient(points)).ravel())


@jax.custom_jvp
def _reweight_logml(logml: jax.Array, log_density: jax.Array) -> jax.Array:
    """Return logml, as logml + log E[p(x) / p₀(x)] where p₀ is the density held constant.

    The first derivative is then the posterior mean of that of log p (Fisher's identity), and the
    second gains its posterior variance (Louis 1982).
    """
    return logml


@_reweight_logml.defjvp
def _differentiate_logml(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    logml, log_density = primals
    weights = jax.nn.softmax(log_density - jax.lax.stop_gradient(log_density))
    return _reweight_logml(logml, log_density), (weights * tangents[1]).sum().astype(logml.dtype)
