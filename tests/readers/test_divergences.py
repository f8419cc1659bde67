"""The divergences of each container, for functions and for models."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, MCMC

import jaxbridge as jb
from jaxbridge._targets.function import read_target

RNG = np.random.default_rng(0)
VALUES, FLAGS = RNG.normal(size=(4, 100)), RNG.random((4, 100)) < 0.1


def model():
    numpyro.sample("x", dist.Normal())


def read_divergences(draws, chain_axis=None, target=jnp.sum, constraints=None):
    return read_target(target, draws, (), chain_axis, constraints)[1].divergences


def make_tree(flags=FLAGS):
    xarray = pytest.importorskip("xarray")
    dims, coords = ("chain", "draw", "sampler"), {"chain": range(4), "draw": range(100)}
    posterior = xarray.Dataset({"x": (dims[:2], VALUES)}, coords)
    stats = xarray.Dataset({"diverging": (dims[: flags.ndim], flags)}, coords)
    return xarray.DataTree.from_dict({"posterior": posterior, "sample_stats": stats})


def test_read_target_numpyro_mcmc_gives_divergences_for_every_target():
    kernel = HMC(model, step_size=2.1, adapt_step_size=False, trajectory_length=None, num_steps=6)
    mcmc = MCMC(kernel, num_warmup=0, num_samples=200, progress_bar=False)
    mcmc.run(jax.random.key(0), init_params={"x": jnp.array(0.0)})
    expected = mcmc.get_extra_fields(group_by_chain=True)["diverging"]
    assert 0 < expected.sum() < expected.size
    priors = dist.Normal(), {"x": dist.Normal()}
    targets = [jb.from_prior(prior, lambda _: 0.0) for prior in priors]
    for target in (jnp.sum, jb.from_numpy(np.sum), jb.from_numpyro(model), *targets):
        np.testing.assert_array_equal(read_divergences(mcmc, target=target), expected)
    assert read_divergences(mcmc.get_samples()) is None


def test_read_target_data_tree_gives_aligned_divergences():
    tree = make_tree()
    for draws in (tree, tree["posterior"], make_tree(np.stack([FLAGS, FLAGS & False], -1))):
        np.testing.assert_array_equal(read_divergences(draws, constraints=jb.bounds(-9, 9)), FLAGS)
    sliced = tree.sel(chain=2, draw=slice(10, None, 2))
    np.testing.assert_array_equal(read_divergences(sliced), FLAGS[2:3, 10::2])
    tree["posterior"] = tree["posterior"].isel(draw=slice(None, None, -1))
    assert read_divergences(tree) is None


def test_read_target_pymc_results_give_divergences():
    pm = pytest.importorskip("pymc")
    with pm.Model() as pymc_model:
        pm.Normal("x")
        step = pm.NUTS(Emax=0.05)
        trace = pm.sample(
            50, tune=5, step=step, chains=2, cores=1, random_seed=0, return_inferencedata=False
        )
        tree = pm.to_inference_data(trace)
    expected = tree["sample_stats"]["diverging"].values
    assert 0 < expected.sum() < expected.size
    for draws in (trace, tree):
        actual = read_divergences(draws, target=jb.from_pymc(pymc_model))
        np.testing.assert_array_equal(actual, expected)


def test_read_target_blackjax_infos_give_divergences():
    states = blackjax.mcmc.hmc.HMCState(VALUES, VALUES, VALUES)
    fields = dict.fromkeys(blackjax.mcmc.hmc.HMCInfo._fields)
    infos = blackjax.mcmc.hmc.HMCInfo(**fields | {"is_divergent": FLAGS})
    last = jax.tree.map(lambda leaf: leaf[:, -1], states)
    for draws in ((states, infos), (last, (states, infos))):
        np.testing.assert_array_equal(read_divergences(draws, 0), FLAGS)
    transposed = jax.tree.map(np.transpose, (states, infos))
    np.testing.assert_array_equal(jax.jit(lambda x: read_divergences(x, 1))(transposed), FLAGS)
    assert read_divergences((jax.tree.map(lambda leaf: leaf[:, 20:], states), infos), 0) is None
