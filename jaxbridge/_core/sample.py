"""The posterior draws in the form that proposals and estimators use."""

from typing import Any, NamedTuple

import jax
import numpy as np

from .._backend.arrays import xp
from .status import DiagnosticResult
from .symmetry import Symmetry


class MissedMass(NamedTuple):
    """The posterior mass in the neck of a funnel that the draws lack, beyond chance."""

    fraction: Any = np.float32(0)
    parameter_index: Any = np.int32(-1)
    """Of the funnel's scale, or -1 if there is no funnel."""
    error: Any = np.float32(0)
    """Its part of `se`."""


class PosteriorSample(NamedTuple):
    """Flat unconstrained draws, their log densities, and what the checks found. Arrays only."""

    draws: jax.Array
    """Shape (chain, draw, parameter). Many or short chains are joined end to end."""
    log_density: jax.Array
    """Shape (chain, draw)."""
    ess: jax.Array
    """The effective sample size."""
    std: jax.Array
    rounding_std: jax.Array
    """The standard deviation of each parameter's rounding error."""
    density_rounding: jax.Array
    """The rounding error that the log density passes on to logml."""
    position_rounding: jax.Array
    """The variance that rounding the draws adds to a log weight, which is also its bias."""
    num_evals: jax.Array
    """The evaluations that all stages share: at the draws, at probes, and for the first fit."""
    diagnostics: DiagnosticResult
    symmetry: Symmetry | None = None
    missed_mass: MissedMass = MissedMass()

    @property
    def rounding(self) -> jax.Array:
        """The whole rounding error of logml."""
        return xp.hypot(self.density_rounding, self.position_rounding)
