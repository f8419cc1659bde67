"""Reference values by direct integration, with neither MCMC draws nor the JAX densities."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

from ..cache import load_or_compute

Integrand = Callable[[np.ndarray], np.ndarray]

NUM_SCRAMBLINGS = 16  # Independent replicates, which give the standard error.
BATCH_SIZE = 2**7  # Points in each call of the integrand, which bounds its memory.
# Student's tails are heavier than any integrand's here, which keeps the weights bounded.
PROPOSAL = stats.t(8)
# The largest accepted standard error of a reference value, in nats.
MAX_SE = 1e-4


def compute_log_integral(
    name: str, log_integrand: Integrand, start: ArrayLike, num_points: int = 2**17
) -> float:
    """The value of `estimate_log_integral`, whose standard error must be at most `MAX_SE`."""
    value, se = estimate_log_integral(name, log_integrand, start, num_points)
    if not se <= MAX_SE:
        raise RuntimeError(
            f"The reference value of {name} has se={se:.1e}, above {MAX_SE}. "
            f"Increase num_points={num_points} and delete its cache entry."
        )
    return value


def estimate_log_integral(
    name: str, log_integrand: Integrand, start: ArrayLike, num_points: int
) -> tuple[float, float]:
    """The log integral over a few unconstrained parameters and its standard error, both cached.

    `log_integrand` maps (point, parameter) to (point,); `start` is an initial guess of its mode.
    `num_points`, a power of two, is the size of each scrambling.
    """
    value, se = load_or_compute(
        f"logml/{name}", lambda: _integrate(log_integrand, start, num_points)
    )
    return float(value), float(se)


def integrate_gauss_hermite(log_integrand: Integrand, start: ArrayLike) -> tuple[float, float]:
    """The log integral of a nearly Gaussian function, and its change from 3 to 5 nodes an axis."""
    mode = optimize.minimize(
        lambda x: -log_integrand(x[None])[0], start, method="L-BFGS-B", options={"eps": 1e-6}
    ).x
    cholesky = np.linalg.cholesky(np.linalg.inv(-_compute_hessian(log_integrand, mode)))

    def integrate(num_nodes: int) -> float:
        nodes, weights = special.roots_hermitenorm(num_nodes)
        indices = np.array(list(np.ndindex((num_nodes,) * len(mode))))
        log_weights = (np.log(weights) + nodes**2 / 2)[indices].sum(1)
        values = log_integrand(mode + nodes[indices] @ cholesky.T)
        return special.logsumexp(values + log_weights) + np.log(np.diag(cholesky)).sum()

    value = integrate(5)
    return value, abs(value - integrate(3))


def gaussian_marginal_log_prob(
    y: np.ndarray, loadings: np.ndarray, sigma: np.ndarray
) -> np.ndarray:
    """log p(y) for y ~ N(loadings @ z, sigma), with z ~ N(0, I) integrated out.

    `sigma` is (point,), and `loadings` is (row, effect) or (point, row, effect).
    """
    scaled, y = loadings / sigma[:, None, None], y / sigma[:, None]
    precision = np.eye(scaled.shape[-1]) + scaled.mT @ scaled
    mode = np.linalg.solve(precision, scaled.mT @ y[..., None])
    # Summing squares at the mode avoids the cancellation in Woodbury's form.
    squares = np.sum((y[..., None] - scaled @ mode) ** 2, (1, 2)) + np.sum(mode**2, (1, 2))
    log_det = np.linalg.slogdet(precision).logabsdet + y.shape[1] * np.log(2 * np.pi * sigma**2)
    return -(log_det + squares) / 2


def _integrate(log_integrand: Integrand, start: ArrayLike, num_points: int) -> tuple[float, float]:
    """Importance sampling on scrambled Sobol points; the scramblings give the error."""
    rng = np.random.default_rng(0)

    def sample_log_weights(
        mean: np.ndarray, covariance: np.ndarray, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        cholesky = np.linalg.cholesky(covariance)
        t = PROPOSAL.ppf(stats.qmc.Sobol(len(mean), bits=52, seed=rng).random(size))
        x = mean + t @ cholesky.T
        log_proposal = PROPOSAL.logpdf(t).sum(1) - np.log(np.diag(cholesky)).sum()
        values = np.concatenate([log_integrand(batch) for batch in np.split(x, size // BATCH_SIZE)])
        return x, values - log_proposal

    fit = optimize.minimize(lambda x: -log_integrand(x[None])[0], start, method="BFGS")
    mean, covariance = fit.x, np.linalg.inv(-_compute_hessian(log_integrand, fit.x))
    for _ in range(2):  # Laplace's approximation misses skew, so match moments from there.
        x, log_weights = sample_log_weights(mean, covariance, 2**12)
        weights = special.softmax(log_weights)
        mean, covariance = weights @ x, np.atleast_2d(np.cov(x.T, aweights=weights))

    log_sums = [
        special.logsumexp(sample_log_weights(mean, covariance, num_points)[1])
        for _ in range(NUM_SCRAMBLINGS)
    ]
    return special.logsumexp(log_sums) - np.log(num_points * NUM_SCRAMBLINGS), stats.sem(log_sums)


def _compute_hessian(function: Integrand, x: np.ndarray, step: float = 1e-4) -> np.ndarray:
    """Central differences. BFGS's own curvature is inaccurate where predictors are collinear."""
    steps = step * np.eye(len(x))

    def evaluate_offset(i: int, j: int) -> np.ndarray:
        points = x + i * steps[:, None] + j * steps
        return function(points.reshape(-1, len(x))).reshape(steps.shape)

    signs = (1, -1)
    return sum(i * j * evaluate_offset(i, j) for i in signs for j in signs) / (2 * step) ** 2
