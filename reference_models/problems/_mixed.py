"""A straight line for each subject, with correlated intercepts and slopes.

    y ~ N(a[subject] + b[subject] time, sigma),   (a, b) ~ N(mean, sd, rho)
    mean ~ N(0, mean_sd),   sd, sigma ~ HalfNormal(scale),   rho ~ LKJ(2)

A position is (log sd_a, log sd_b, log sigma, atanh rho, mean), then one value a subject for the
intercepts, then one for the slopes. The data are (subject, time, y, mean_sd, scale).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from ._densities import log_half_normal_log_prob, normal_log_prob


def centered_log_density(
    x: jax.Array,
    subject: jax.Array,
    time: jax.Array,
    y: jax.Array,
    mean_sd: jax.Array,
    scale: jax.Array,
) -> jax.Array:
    """The position holds the intercepts and slopes themselves."""
    (sd_a, sd_b, sigma), rho, (mean_a, mean_b) = jnp.exp(x[:3]), jnp.tanh(x[3]), x[4:6]
    a, b = x[6:].reshape(2, -1)
    slopes = normal_log_prob(b, mean_b + rho * sd_b * (a - mean_a) / sd_a, sd_b / jnp.cosh(x[3]))
    prior = _hyperprior_log_prob(x, mean_sd, scale) + normal_log_prob(a, mean_a, sd_a) + slopes
    return prior + normal_log_prob(y, a[subject] + b[subject] * time, sigma)


def noncentered_log_density(
    x: jax.Array,
    subject: jax.Array,
    time: jax.Array,
    y: jax.Array,
    mean_sd: jax.Array,
    scale: jax.Array,
) -> jax.Array:
    """The position holds standard normal values, which a Cholesky factor maps to the lines."""
    (sd_a, sd_b, sigma), rho, (mean_a, mean_b) = jnp.exp(x[:3]), jnp.tanh(x[3]), x[4:6]
    z_a, z_b = x[6:].reshape(2, -1)
    a = mean_a + sd_a * z_a
    b = mean_b + sd_b * (rho * z_a + z_b / jnp.cosh(x[3]))
    prior = _hyperprior_log_prob(x, mean_sd, scale) + normal_log_prob(x[6:])
    return prior + normal_log_prob(y, a[subject] + b[subject] * time, sigma)


def _hyperprior_log_prob(x: jax.Array, mean_sd: jax.Array, scale: jax.Array) -> jax.Array:
    # LKJ(2) is 3/4 (1 - rho^2), and the Jacobian of tanh is 1 - rho^2 = 1 / cosh^2 again.
    correlation = math.log(3 / 4) - 4 * jnp.log(jnp.cosh(x[3]))
    return (
        log_half_normal_log_prob(x[:3], scale) + correlation + normal_log_prob(x[4:6], 0.0, mean_sd)
    )


def compute_logml(
    name: str,
    subject: np.ndarray,
    time: np.ndarray,
    y: np.ndarray,
    mean_sd: np.ndarray,
    scale: np.ndarray,
) -> float:
    """The means and lines integrate out in closed form, which leaves three scales and rho."""
    from scipy import stats

    from ._integration import compute_log_integral, gaussian_marginal_log_prob

    fixed = np.column_stack([np.ones_like(time), time]) * mean_sd
    intercepts = np.eye(subject.max() + 1)[subject]
    slopes = intercepts * time[:, None]

    def log_integrand(x: np.ndarray) -> np.ndarray:
        sd, rho = np.exp(x[:, :3]), np.tanh(x[:, 3])
        prior = stats.halfnorm.logpdf(sd, scale=scale).sum(1) + x[:, :3].sum(1)
        prior += stats.beta.logpdf(rho, 2, 2, loc=-1, scale=2) + np.log1p(-(rho**2))
        sd_a, sd_b, rho = (value[:, None, None] for value in (sd[:, 0], sd[:, 1], rho))
        loadings = [
            np.broadcast_to(fixed, (len(x), *fixed.shape)),
            sd_a * intercepts + sd_b * rho * slopes,
            sd_b * np.sqrt(1 - rho**2) * slopes,
        ]
        return prior + gaussian_marginal_log_prob(y, np.concatenate(loadings, axis=2), sd[:, 2])

    return compute_log_integral(name, log_integrand, [*np.log(scale / 4), 0.0], num_points=2**14)
