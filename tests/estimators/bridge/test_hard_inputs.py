"""Valid input that has misled other bridge samplers, and must give the right value."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from normals import (
    SHAPE,
    assert_logml_close,
    gaussian_stage,
    log_gamma,
    log_gammas,
    metropolis,
    normal,
    normals,
)

import jaxbridge as jb


@pytest.mark.parametrize("length", [100, 60])
def test_bridge_few_draws_per_parameter_matches_exact(length):
    draws = normals(shape=(4, length, 100))
    assert_logml_close(jb.bridge(normal, draws, 0, chain_axis=0), 0, max_se=0.5)


def test_bridge_fold_smaller_than_dimension_matches_exact():
    def shared_factor(x):
        return normal(x - x.mean() * 29 / 30) - math.log(30)

    draws = normals(shape=(1, 150, 100))
    assert_logml_close(gaussian_stage(normal, draws), 0, max_se=0.5)
    draws += 29 * draws.mean(-1, keepdims=True)
    assert_logml_close(gaussian_stage(shared_factor, draws), 0, max_se=0.5)


def test_bridge_large_constant_shifts_logml_exactly(precision):
    baseline, shifted = (gaussian_stage(log_gamma, log_gammas(), args=(c,)) for c in (0.0, -1e5))
    assert shifted.logml + 1e5 == pytest.approx(float(baseline.logml), abs=1e-5)


def test_bridge_large_constant_under_jit_adds_rounding_to_se():
    estimate = jax.jit(lambda c: gaussian_stage(log_gamma, log_gammas(), args=(c,)))(-1e5)
    assert_logml_close(estimate, -1e5)
    assert estimate.se > np.spacing(np.float32(1e5)) / 2


@pytest.mark.parametrize(
    ("mean", "sd"), [(0, [1e-4, 1, 1e4]), (0, [1e-12, 1, 1e12]), ([1e6, 0, -1e6], 1)], ids=str
)
@pytest.mark.parametrize("method", ["gaussian", "normal"])
def test_bridge_extreme_scales_and_offsets_matches_exact(mean, sd, method, precision):
    mean, sd = np.zeros(3) + mean, np.ones(3) * sd
    assert_logml_close(
        gaussian_stage(normal, mean + sd * normals(), args=(mean, sd), method=method), 0
    )


def test_bridge_large_mean_with_small_sd_matches_exact(precision):
    mean, sd = np.array([2459000.1, 0, 0]), np.array([0.001, 1, 1])
    draws = mean + sd * normals()

    def numpy_density(x):
        return (-(((x - mean) / sd) ** 2) / 2 - np.log(sd * math.sqrt(2 * math.pi))).sum(-1)

    assert_logml_close(gaussian_stage(jb.from_numpy(numpy_density, vectorized=True), draws), 0)
    assert_logml_close(gaussian_stage(lambda x: normal(x, mean, sd), draws), 0)
    assert_logml_close(gaussian_stage(normal, draws, args=(mean, sd)), 0)


def nearly_collinear(x):
    return normal(x[::2]) + normal(x[1], 0.999999 * x[0], math.sqrt(1 - 0.999999**2))


@pytest.mark.parametrize("method", ["gaussian", "normal"])
def test_bridge_nearly_collinear_draws_matches_exact(method, precision):
    draws = normals()
    draws[..., 1] = 0.999999 * draws[..., 0] + math.sqrt(1 - 0.999999**2) * draws[..., 1]
    assert_logml_close(gaussian_stage(nearly_collinear, draws, method=method), 0)


def test_bayes_factor_added_independent_parameters_is_one():
    draws = log_gammas(shape=(1, 3989))[0]  # a prime count, which no fold divides
    scalar, column = (
        gaussian_stage(log_gamma, x, chain_axis=None) for x in (draws, draws[:, None])
    )
    assert_logml_close(scalar, 0)
    assert scalar.logml == pytest.approx(float(column.logml), abs=1e-5)

    def extended_density(x):
        return log_gamma(x[0]) + normal(x[1:], 0, 10)

    extended_draws = np.concatenate([log_gammas()[..., :1], 10 * normals(1)[..., 1:]], axis=-1)
    factor = jb.bayes_factor(scalar, gaussian_stage(extended_density, extended_draws, key=1))
    assert abs(factor.log_bf) < 4 * factor.se < 0.02


def ordered(x):
    return jnp.where((jnp.diff(x) > 0).all(), normal(x), -jnp.inf)


def truncated_exponential(x):
    return jnp.where(x > 0, -x, -jnp.inf).sum()


def nan_padded_exponential(x):
    return (0 * jnp.log(x) - x).sum()


def unit_cube(x):
    return stats.uniform.logpdf(x).sum()


def cauchy(x):
    return stats.cauchy.logpdf(x).sum()


def separated_modes(x):
    return jnp.logaddexp(normal(x, 30) + math.log(0.9), normal(x, -30) + math.log(0.1))


IRREGULAR_DENSITIES = {
    ordered: (lambda rng: np.sort(rng.normal(size=SHAPE)), -math.log(6)),
    truncated_exponential: (lambda rng: rng.exponential(size=SHAPE), 0),
    nan_padded_exponential: (lambda rng: rng.exponential(size=SHAPE), 0),
    unit_cube: (lambda rng: rng.uniform(size=SHAPE), 0),
    cauchy: (lambda rng: rng.standard_cauchy(SHAPE), 0),
    separated_modes: (
        lambda rng: rng.normal(rng.choice([30] * 9 + [-30], (4, 1000, 1)), 1, SHAPE),
        0,
    ),
}


@pytest.mark.parametrize("density", IRREGULAR_DENSITIES)
def test_bridge_undeclared_bounds_tails_and_modes_matches_exact(density, precision):
    sample, exact = IRREGULAR_DENSITIES[density]
    estimate = gaussian_stage(density, sample(np.random.default_rng(0)))
    assert_logml_close(estimate, exact)
    assert (estimate.nan_share > 0.1) == (density is nan_padded_exponential)


@pytest.mark.parametrize("density", [cauchy, separated_modes])
def test_two_sample_test_poor_proposal_reports_no_mismatch(density):
    for seed in range(30):
        draws = IRREGULAR_DENSITIES[density][0](np.random.default_rng(seed))
        estimate = gaussian_stage(density, draws, key=seed, method="normal", check=False)
        assert estimate.status is not jb.Status.DENSITY_MISMATCH


def test_bridge_nondifferentiable_density_matches_exact():
    draws = np.random.default_rng(0).laplace(size=(4, 1000, 10))
    assert_logml_close(gaussian_stage(lambda x: stats.laplace.logpdf(x).sum(), draws), 0)


def test_bridge_rounded_draws_matches_exact():
    assert_logml_close(gaussian_stage(log_gamma, log_gammas().round(1)), 0)


def sample_random_walk(seed, starts, **options):
    return metropolis(lambda x: (2 * x - np.exp(x)).sum(-1), starts, seed=seed, **options)


@pytest.mark.parametrize("method", ["gaussian", "normal"])
@pytest.mark.parametrize("sampler", [0.9, 0.99, "long runs of repeats"])
def test_bridge_autocorrelated_draws_has_calibrated_intervals(sampler, method):
    num_replications = 40
    if isinstance(sampler, float):
        chains = log_gammas(shape=(4 * num_replications, 1000, 3), coefficient=sampler)
    else:
        chains = sample_random_walk(0, log_gammas(1, (4 * num_replications, 3)), step=3.0)
    estimates = [
        gaussian_stage(log_gamma, draws, key=seed, method=method)
        for seed, draws in enumerate(np.split(chains, num_replications))
    ]
    z_scores = np.array([estimate.logml / estimate.se for estimate in estimates])
    # With true coverage of 93%, more than 9 misses in 40 come once in 3,000 runs.
    assert (np.abs(z_scores) > 1.96).sum() <= 9
    assert np.abs(z_scores).max() < 5 and z_scores.std() > 0.5


def test_bridge_many_short_chains_matches_exact():
    draws = sample_random_walk(0, log_gammas(1, (400, 3)), step=2.0, length=10)
    assert_logml_close(gaussian_stage(log_gamma, draws), 0)
