"""Posteriors that are smooth functions of normal variables, so that exact draws are cheap."""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

from . import funnel, schools
from ._problem import NormalTransformSampler, Problem


def _transform_gamma(normals: np.ndarray) -> np.ndarray:
    """Return Gamma(k/2) variables, from k normals along the last axis."""
    return np.square(normals).sum(-1) / 2


def _compute_increments(x: jax.Array) -> jax.Array:
    """Invert a cumulative sum, which correlates the coordinates and has determinant 1."""
    return jnp.diff(x, prepend=0.0)


def _binomial_log_prob(x: jax.Array) -> jax.Array:
    """Two successes in ten trials, a uniform prior, and the logit's Jacobian."""
    return math.log(45) + 3 * jax.nn.log_sigmoid(x[0]) + 9 * jax.nn.log_sigmoid(-x[0])


def _ordered_log_prob(x: jax.Array) -> jax.Array:
    """A restricted support that no constraint declares."""
    return jnp.where((jnp.diff(x) > 0).all(), stats.norm.logpdf(x).sum(), -jnp.inf)


def _student_log_prob(x: jax.Array) -> jax.Array:
    """Independent t with 3 degrees of freedom: no fourth moment."""
    return stats.t.logpdf(x, 3).sum()


def _bimodal_log_prob(x: jax.Array) -> jax.Array:
    """Modes 6 standard deviations apart in the first coordinate."""
    modes = jnp.logaddexp(stats.norm.logpdf(x[0], -3), stats.norm.logpdf(x[0], 3))
    return modes - math.log(2) + stats.norm.logpdf(x[1:]).sum()


def _skewed_log_prob(x: jax.Array) -> jax.Array:
    """Cumulative sums of the logs of Gamma(2) variables."""
    increments = _compute_increments(x)
    return (2 * increments - jnp.exp(increments)).sum()


def _logistic_log_prob(x: jax.Array) -> jax.Array:
    """Cumulative sums of logistic variables."""
    return stats.logistic.logpdf(_compute_increments(x)).sum()


def _gaussian_log_prob(x: jax.Array) -> jax.Array:
    return stats.norm.logpdf(x).sum()


def _transform_binomial(z: np.ndarray) -> np.ndarray:
    return np.log(_transform_gamma(z[..., :6]) / _transform_gamma(z[..., 6:]))[..., None]


def _transform_student(z: np.ndarray) -> np.ndarray:
    z = z.reshape(*z.shape[:-1], -1, 4)
    return z[..., 0] / np.sqrt(_transform_gamma(z[..., 1:]) / 1.5)


def _transform_bimodal(z: np.ndarray) -> np.ndarray:
    return z[..., 1:] + np.sign(z[..., :1]) * [3, 0, 0]


def _transform_skewed(z: np.ndarray) -> np.ndarray:
    return np.log(_transform_gamma(z.reshape(*z.shape[:-1], -1, 4))).cumsum(-1)


def _transform_logistic(z: np.ndarray) -> np.ndarray:
    from scipy.special import logit, ndtr

    return logit(ndtr(z)).cumsum(-1)


def _build_problem(
    name: str,
    num_dimensions: int,
    log_density: Callable[[jax.Array], jax.Array],
    num_normals: int,
    transform: Callable[[np.ndarray], np.ndarray],
    logml: float = 0.0,
) -> Problem:
    sampler = NormalTransformSampler(num_normals, transform)
    return Problem(name, num_dimensions, log_density, logml, sampler=sampler)


CALIBRATION_PROBLEMS = {
    problem.name: problem
    for problem in (
        _build_problem("binomial", 1, _binomial_log_prob, 24, _transform_binomial, -math.log(11)),
        _build_problem("ordered", 3, _ordered_log_prob, 3, np.sort, -math.log(6)),
        _build_problem("student", 3, _student_log_prob, 12, _transform_student),
        _build_problem("bimodal", 3, _bimodal_log_prob, 4, _transform_bimodal),
        _build_problem("skewed", 10, _skewed_log_prob, 40, _transform_skewed),
        schools.PROBLEM,
        replace(funnel.PROBLEM, sampler=NormalTransformSampler(16, funnel.transform_normals)),
        _build_problem("logistic", 100, _logistic_log_prob, 100, _transform_logistic),
        _build_problem("gaussian", 100, _gaussian_log_prob, 100, np.asarray),
    )
}
