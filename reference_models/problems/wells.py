"""Logistic regression: which of 3,020 households in Bangladesh switched wells."""

import jax
import numpy as np

from ._densities import bernoulli_logit_log_prob, normal_log_prob
from ._problem import Problem, load_r_dataset


def load_data() -> tuple[np.ndarray, ...]:
    wells = load_r_dataset("carData", "Wells")
    columns = [wells.distance / 100, wells.arsenic, wells.education / 4, wells.association == "yes"]
    return np.column_stack([np.ones(len(wells)), *columns]), (wells.switch == "yes").to_numpy(float)


def log_density(x: jax.Array, design: jax.Array, y: jax.Array) -> jax.Array:
    """x = the coefficients, each N(0, 2.5)."""
    return normal_log_prob(x, 0.0, 2.5) + bernoulli_logit_log_prob(y, design @ x)


PROBLEM = Problem("wells", 5, log_density, -1973.15130, load_data)
