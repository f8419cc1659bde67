"""Walkers that are interleaved, or permuted at every step."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from normals import assert_logml_close, log_gamma, log_gammas, normal, normals, raises_status
from numpyro.infer import AIES, ESS, MCMC

import jaxbridge as jb
from jaxbridge._targets.function import read_target


def read_values(draws, chain_axis=None):
    return read_target(normal, draws, (), chain_axis, None)[1].values


def permute_walkers(chains, seed=0):
    rng = np.random.default_rng(seed)
    return np.stack([rng.permutation(step) for step in chains.swapaxes(0, 1)], axis=1)


@pytest.mark.parametrize("num_walkers", [6, 40])
def test_read_target_interleaved_walkers_are_grouped_eagerly_and_under_jit(num_walkers):
    chains = normals(0, (num_walkers, 150, 3), 0.8).astype(np.float32)
    flat = chains.swapaxes(0, 1).reshape(-1, 3)
    np.testing.assert_array_equal(read_values(flat), chains)
    np.testing.assert_array_equal(jax.jit(read_values)(flat), chains.reshape(1, -1, 3))


@pytest.mark.parametrize("coefficient", [0, -0.7, 0.9, 0.999])
def test_read_target_ordinary_chains_keep_their_order(coefficient):
    chains = normals(0, (8, 500, 2), coefficient).astype(np.float32)
    for read in (read_values, jax.jit(read_values, static_argnums=1)):
        np.testing.assert_array_equal(read(chains, 0), chains)
        np.testing.assert_array_equal(read(chains.reshape(-1, 2), None), chains.reshape(1, -1, 2))


@pytest.mark.parametrize("num_walkers", [4, 16])
def test_read_target_permuted_walkers_are_grouped_by_step(num_walkers):
    rows = permute_walkers(normals(0, (num_walkers, 300, 3), 0.8))
    expected = rows.swapaxes(0, 1).reshape(1, -1, 3)
    np.testing.assert_array_equal(read_values(rows, 0), expected)
    np.testing.assert_array_equal(read_values(rows.reshape(-1, 3)), expected)


def test_read_target_permuted_rejections_are_adjacent_under_vmap():
    chains = normals(0, (16, 100, 3), 0.8).astype(np.float32).repeat(3, axis=1)
    rows = permute_walkers(chains)
    actual = jax.vmap(lambda draws: read_values(draws, 0))(np.stack([rows, chains]))
    np.testing.assert_array_equal(actual[1], chains)
    np.testing.assert_array_equal(actual[0].ravel(), read_values(rows, 0).ravel())
    assert (np.ptp(actual[0].reshape(-1, 3, 3), axis=1) == 0).all()


def test_bridge_permuted_walkers_give_calibrated_se():
    runs = [permute_walkers(log_gammas(seed, (16, 250, 3), 0.9), seed) for seed in range(40)]
    estimates = [
        jb.bridge(log_gamma, x, seed, chain_axis=0, check=False) for seed, x in enumerate(runs)
    ]
    # At an ESS of 200, about 1 in 200 valid inputs fails the two-sample test.
    assert sum(estimate.reliable for estimate in estimates) >= 39
    z_scores = np.array([float(estimate.logml / estimate.se) for estimate in estimates])
    # The root mean square of 40 standard normals has a standard error of 0.11.
    assert 0.55 < np.sqrt(np.mean(z_scores**2)) < 1.45
    assert np.median([estimate.effective_draws for estimate in estimates]) < 1000


@pytest.mark.parametrize("kernel", [ESS, AIES])
def test_bridge_numpyro_ensemble_with_randomized_split_gives_exact_logml(kernel):
    def model():
        numpyro.sample("x", dist.Gamma(2.0).expand([3]))

    options = {"num_chains": 16, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(kernel(model, randomize_split=True), num_warmup=300, num_samples=500, **options)
    mcmc.run(jax.random.key(0))
    for draws in (mcmc, mcmc.get_samples()):
        estimate = jb.bridge(jb.from_numpyro(model), draws, 0)
        assert_logml_close(estimate, 0)
        assert estimate.effective_draws < 8000 / 3


def test_bridge_shuffled_chain_raises_and_names_the_order():
    shuffled = np.random.default_rng(0).permutation(log_gammas(0, (1, 4000, 3), 0.99)[0])
    with raises_status(jb.Status.DENSITY_MISMATCH, match="Shuffled MCMC draws.*order sampled"):
        jb.bridge(log_gamma, shuffled, 0)
