"""What a target tells the estimators about the normalisation of its prior."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from .._backend.dispatch import is_traced


class PriorIntegral(NamedTuple):
    """The part of a prior that may not integrate to 1, on the unconstrained scale."""

    log_density: Callable[[Any], jax.Array]
    """Its log density as written, with the Jacobian, at a position of its own variables."""
    select: Callable[[Any], Any] = lambda position: position
    """Takes those variables from a position of the target."""
    samplers: tuple[Callable[[jax.Array], tuple[Any, jax.Array]], ...] = ()
    """Optional, and tried in turn. Each maps a key to a position and its log importance weight,
    which is +inf if the sampler turns out not to apply."""


class PriorSpecification(NamedTuple):
    """The default describes a prior that integrates to 1."""

    improper: tuple[tuple[str, str], ...] = ()
    """As in `PriorSummary`."""
    variables: tuple[str, ...] = ()
    """The variables that `integrals` and `included_log_mass` concern."""
    terms: tuple[str, ...] = ()
    """The names of the model's terms that count as prior, for messages."""
    integrals: tuple[PriorIntegral, ...] = ()
    """One integral, at different values of any improper hyperparameters. They must be equal."""
    included_log_mass: float = 0.0
    """An exact log integral that `Target.log_density` has subtracted already."""
    constant: ArrayLike | None = None
    """The sum of the model's constant terms, which must then be the prior's own constant."""
    is_presumed_normalized: bool = False
    """Whether the prior stays as written unless its integral is shown to differ from 1."""
    is_valid: ArrayLike = True
    """Under a trace, False where an eager call would raise."""

    @property
    def needs_correction(self) -> bool:
        """Whether the estimate of the density as written may change, or fail."""
        return bool(self.integrals or self.included_log_mass or is_traced(self.is_valid))
