"""Each reader of the registry."""

import functools
import math
from types import SimpleNamespace

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbridge as jb
from jaxbridge._readers import registry
from jaxbridge._readers.base import RawDraws
from jaxbridge._readers.registry import read_draws
from reference_models import functions
from reference_models.data import EXACT

RNG = np.random.default_rng(0)
VALUES = {"a": RNG.normal(size=(4, 100)), "b": RNG.normal(size=(4, 100, 3))}


def assert_trees_equal(actual, expected):
    assert jax.tree.all(jax.tree.map(np.array_equal, actual, expected))


@pytest.fixture
def tree():
    xarray = pytest.importorskip("xarray")
    posterior = xarray.Dataset(
        {"a": (("chain", "draw"), VALUES["a"]), "b": (("chain", "draw", "k"), VALUES["b"])},
        coords={"chain": range(4), "draw": range(100), "k": list("zyx")},
    )
    return xarray.DataTree.from_dict({"posterior": posterior, "prior": posterior + 1})


def test_xarray_reader_every_form_gives_the_same_draws(tree):
    posterior = tree["posterior"].to_dataset()
    transposed = posterior.transpose("draw", "k", "chain")
    stacked = posterior.stack(sample=("chain", "draw"))
    for draws in (tree, tree["posterior"], posterior, transposed, dict(transposed), stacked):
        assert_trees_equal(read_draws(draws, None).values, VALUES)
    assert_trees_equal(read_draws(stacked.isel(sample=RNG.permutation(400)), None).values, VALUES)
    assert_trees_equal(read_draws(transposed["b"], None).values, VALUES["b"])
    assert_trees_equal(read_draws(posterior.sel(chain=2), None).values["b"], VALUES["b"][2:3])


def test_xarray_reader_netcdf_file_gives_the_same_draws(tree, tmp_path):
    pytest.importorskip("h5netcdf")
    import xarray

    tree.to_netcdf(tmp_path / "fit.nc")
    with xarray.open_datatree(tmp_path / "fit.nc") as loaded:
        assert_trees_equal(read_draws(loaded, None).values, VALUES)


def test_xarray_reader_tree_without_posterior_raises(tree):
    for draws in (tree.drop_nodes("posterior"), tree["prior"]):
        with pytest.raises(ValueError, match="no posterior group"):
            read_draws(draws, None)


def test_numpyro_target_data_tree_gives_its_sites(tree):
    import numpyro
    import numpyro.distributions as dist

    def model():
        numpyro.sample("b", dist.Normal().expand([3]))

    assert_trees_equal(jb.from_numpyro(model).read(tree, None).values, {"b": VALUES["b"]})


@functools.cache
def sample_states():
    with jax.enable_x64(True):
        return jax.device_get(functions.fit_blackjax("beta-binomial", 0))


def test_blackjax_reader_states_give_exact_logml_and_detect_another_density():
    jax.config.update("jax_enable_x64", True)
    density = functions.in_jax("beta-binomial")
    estimate = jb.bridge(density, sample_states(), 0, chain_axis=0)
    assert abs(estimate.logml - EXACT["beta-binomial"]) < 4 * estimate.se < 0.02
    shifted = sample_states()._replace(logdensity=1.5 * sample_states().logdensity)
    with pytest.raises(jb.UnreliableEstimate, match="DENSITY_MISMATCH"):
        jb.bridge(density, shifted, 0, chain_axis=0)


def test_blackjax_reader_every_form_gives_the_same_draws():
    all_chains = sample_states()
    one = jax.tree.map(lambda part: part[0], all_chains)
    steps = [jax.tree.map(lambda part, step=step: part[step], one) for step in range(1000)]
    infos = {"acceptance": np.ones(1000)}
    for draws in (one, steps, (one, infos), (steps[-1], one), (steps[-1], (one, infos))):
        assert_trees_equal(
            read_draws(draws, None)[:2], (all_chains.position[:1], all_chains.logdensity[:1])
        )
    transposed = jax.tree.map(lambda part: part.swapaxes(0, 1), all_chains)
    assert_trees_equal(read_draws(transposed, 1)[:2], (all_chains.position, all_chains.logdensity))
    for draws, axis, remedy in [(all_chains, None, "chain_axis=0"), (steps[0], None, "all steps")]:
        with pytest.raises(ValueError, match=remedy):
            read_draws(draws, axis)


@pytest.mark.parametrize("position", [jnp.zeros(()), {"a": jnp.zeros(2), "b": jnp.zeros(())}])
def test_blackjax_reader_history_of_a_transform_gives_the_positions(position):
    def log_density(position):
        return -sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(position))

    size = sum(leaf.size for leaf in jax.tree.leaves(position))
    hmc = blackjax.hmc(log_density, 0.3, jnp.ones(size), 3)

    def run_chain(key):
        return blackjax.util.run_inference_algorithm(
            key, hmc, 30, initial_position=position, transform=lambda x, info: (x.position, info)
        )

    last, (positions, infos) = jax.vmap(run_chain)(jax.random.split(jax.random.key(0), 2))
    for history in (positions, (positions, infos), {"position": positions, "info": infos}):
        assert_trees_equal(read_draws((last, history), 0).values, positions)
        first_chain = jax.tree.map(lambda leaf: leaf[0], (last, history))
        expected = jax.tree.map(lambda leaf: leaf[:1], positions)
        assert_trees_equal(read_draws(first_chain, None).values, expected)
    with pytest.raises(ValueError, match="has 0 entries with the shape of the positions"):
        read_draws(jax.tree.map(lambda leaf: leaf[0], (last, infos)), None)


@functools.cache
def run_ensemble(seed=0):
    pytest.importorskip("emcee")
    return functions.fit_emcee(beta_binomial, 1, seed, walkers=16, steps=375)


beta_binomial = functools.partial(functions.log_density, name="beta-binomial")


def test_emcee_reader_every_form_gives_the_same_draws():
    sampler = run_ensemble()
    expected = sampler.get_chain(discard=125).swapaxes(0, 1)
    for draws in (sampler, sampler.backend):
        assert_trees_equal(read_draws(draws, None).values, expected)
    np.testing.assert_allclose(
        read_draws(sampler, None).sampler_log_density, beta_binomial(expected)
    )


def test_emcee_reader_names_parameters_and_raises_before_a_run():
    emcee = pytest.importorskip("emcee")
    names = {"a": 0, "b": [1, 2]}
    sampler = emcee.EnsembleSampler(8, 3, lambda p: -(p["a"] ** 2), parameter_names=names)
    with pytest.raises(ValueError, match="run_mcmc"):
        read_draws(sampler, None)
    sampler.run_mcmc(RNG.normal(size=(8, 3)), 3)
    chain = sampler.get_chain(discard=1).swapaxes(0, 1)
    assert_trees_equal(read_draws(sampler, None).values, {"a": chain[..., 0], "b": chain[..., 1:]})


def test_bridge_emcee_ensemble_gives_calibrated_se():
    target = jb.from_numpy(beta_binomial, vectorized=True)
    estimates = [jb.bridge(target, run_ensemble(seed), seed) for seed in range(40)]
    z_scores = [(float(one.logml) - EXACT["beta-binomial"]) / float(one.se) for one in estimates]
    # The root mean square of 40 standard normals has a standard error of 0.11.
    assert 0.55 < math.sqrt(np.mean(np.square(z_scores))) < 1.45


def test_table_reader_data_frame_gives_its_columns():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"a": VALUES["a"][0]})
    assert_trees_equal(read_draws(table, None).values, {"a": VALUES["a"][:1]})


def test_multitrace_reader_gives_draws_by_chain():
    class MultiTrace:
        varnames = tuple(VALUES)

        def get_values(self, name, combine, squeeze):
            return list(VALUES[name])

    assert_trees_equal(read_draws(MultiTrace(), None).values, VALUES)


def test_read_draws_new_reader_in_the_registry_is_used(monkeypatch):
    reader = SimpleNamespace(
        accepts_source=lambda source: isinstance(source, str),
        read_draws=lambda source, chain_axis: RawDraws(VALUES[source], 0, VALUES["a"]),
    )
    monkeypatch.setattr(registry, "READERS", (reader, *registry.READERS))
    assert_trees_equal(read_draws("b", None)[:2], (VALUES["b"], VALUES["a"]))


@pytest.mark.parametrize("dtype", [">f8", ">f4", np.longdouble])
def test_read_draws_unsupported_float_dtype_is_converted(dtype):
    actual = read_draws(VALUES["b"].astype(dtype), 0).values
    np.testing.assert_allclose(jnp.asarray(actual), VALUES["b"], rtol=1e-6)
