"""Reaction times of 18 people over ten days of little sleep: correlated effects, non-centred."""

import numpy as np

from . import _mixed
from ._problem import Problem, encode_groups, load_r_dataset

MEAN_SD = np.array([300.0, 50.0])
SCALE = np.array([100.0, 20.0, 100.0])


def load_data() -> tuple[np.ndarray, ...]:
    sleep = load_r_dataset("lme4", "sleepstudy")
    days, reaction = sleep.Days.to_numpy(float), sleep.Reaction.to_numpy()
    return encode_groups(sleep.Subject), days, reaction, MEAN_SD, SCALE


def compute_logml() -> float:
    return _mixed.compute_logml("sleepstudy", *load_data())


PROBLEM = Problem("sleepstudy", 42, _mixed.noncentered_log_density, compute_logml, load_data)
