"""One planet's Keplerian orbit in NumPy, fitted to simulated radial velocities under a box prior.

A position is (period, mean longitude, semi-amplitude, √e cos ω, √e sin ω, offset, log jitter), in
days, radians and m/s.
"""

import math
from functools import cache

import numpy as np

from .problems._integration import estimate_log_integral

TRUE_POSITION = np.array([12.3, 1.0, 8.0, 0.3, 0.25, 1.5, 0.5])
LOWER, UPPER = np.array([[12, -2, 0, -1, -1, -20, -3], [12.6, 4, 30, 1, 1, 20, 3]])
MAX_ECCENTRICITY = 0.9
NUM_OBSERVATIONS, MEASUREMENT_SD = 40, 2.0
NUM_NEWTON_STEPS = 8
"""Enough to solve Kepler's equation to rounding, up to `MAX_ECCENTRICITY`."""


def compute_velocities(x: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Map (..., parameter) positions to (..., time) velocities."""
    period, longitude, amplitude, cosine, sine, offset, _ = np.moveaxis(x[..., None], -2, 0)
    e, omega = np.minimum(cosine**2 + sine**2, MAX_ECCENTRICITY), np.arctan2(sine, cosine)
    mean_anomaly = 2 * np.pi * times / period + longitude - omega
    anomaly = mean_anomaly + 0.85 * e * np.sign(np.sin(mean_anomaly))  # Danby's starting value
    for _ in range(NUM_NEWTON_STEPS):
        anomaly -= (anomaly - e * np.sin(anomaly) - mean_anomaly) / (1 - e * np.cos(anomaly))
    true_anomaly = 2 * np.arctan(np.sqrt((1 + e) / (1 - e)) * np.tan(anomaly / 2))
    return offset + amplitude * (np.cos(true_anomaly + omega) + e * np.cos(omega))


@cache
def simulate_observations() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    times = rng.uniform(-60, 60, NUM_OBSERVATIONS)
    sd = math.hypot(MEASUREMENT_SD, math.exp(TRUE_POSITION[-1]))
    return times, rng.normal(compute_velocities(TRUE_POSITION, times), sd)


def log_density(x: np.ndarray) -> np.ndarray:
    """Return the log density along the last axis. The prior of the √e pair is uniform on a disc."""
    times, velocities = simulate_observations()
    is_inside = ((x > LOWER) & (x < UPPER)).all(-1)
    is_inside &= np.square(x[..., 3:5]).sum(-1) < MAX_ECCENTRICITY
    x = np.clip(x, LOWER, UPPER)
    variance = MEASUREMENT_SD**2 + np.exp(2 * x[..., -1:])
    squares = (velocities - compute_velocities(x, times)) ** 2 / variance
    log_volume = np.log(UPPER - LOWER).sum() + math.log(math.pi * MAX_ECCENTRICITY / 4)
    log_likelihood = -(squares + np.log(2 * np.pi * variance)).sum(-1) / 2
    return np.where(is_inside, log_likelihood - log_volume, -np.inf)


def compute_logml() -> tuple[float, float]:
    """Return the logml and its standard error, by importance sampling on Sobol points."""
    with np.errstate(invalid="ignore"):  # The search for the mode steps outside the box.
        return estimate_log_integral("radial-velocity", log_density, TRUE_POSITION, 2**15)
