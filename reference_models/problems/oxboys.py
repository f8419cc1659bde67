"""Heights of 26 boys in Oxford at nine ages: correlated effects, centred."""

import numpy as np

from . import _mixed
from ._problem import Problem, encode_groups, load_r_dataset

MEAN_SD = np.array([200.0, 20.0])
SCALE = np.array([20.0, 5.0, 5.0])


def load_data() -> tuple[np.ndarray, ...]:
    boys = load_r_dataset("nlme", "Oxboys")
    return encode_groups(boys.Subject), boys.age.to_numpy(), boys.height.to_numpy(), MEAN_SD, SCALE


def compute_logml() -> float:
    return _mixed.compute_logml("oxboys", *load_data())


PROBLEM = Problem("oxboys", 58, _mixed.centered_log_density, compute_logml, load_data)
