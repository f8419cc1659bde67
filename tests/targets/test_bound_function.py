"""Labelled data as the arguments of a log density or a model."""

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro.distributions import Normal

import jaxbridge as jb
from jaxbridge._targets.function import read_target

DRAWS = np.random.default_rng(0).normal(size=(4, 100))


def test_pandas_argument_is_passed_unchanged_or_named_in_the_error():
    pandas = pytest.importorskip("pandas")
    table, point = pandas.DataFrame({"y": [1.0, 3.0]}), jnp.array(0.5)

    def evaluate(function, data):
        return read_target(function, DRAWS, (data,), 0, None)[0].log_density(point)

    assert evaluate(lambda mu, rows: jnp.sum(rows["y"].to_numpy() - mu), table) == 3
    with pytest.raises(TypeError, match=r"args\.0.*to_numpy"):
        evaluate(lambda mu, y: jnp.sum(mu * y / y.std()), table["y"])

    def model(y):
        numpyro.sample("y", Normal(numpyro.sample("mu", Normal())), obs=y)

    with pytest.raises(TypeError, match=r"in y,.*to_numpy"):
        jb.from_numpyro(model, y=table["y"])

    def select_by_label(mu, column):
        return mu + column["a"]

    assert evaluate(select_by_label, pandas.Series([1.0, 2.0], ["a", "b"])) == 1.5
    assert evaluate(select_by_label, pandas.Series([1.0, 2.0], ["b", "a"])) == 2.5


def test_xarray_argument_with_new_coordinates_changes_the_density():
    xarray = pytest.importorskip("xarray")

    def select_by_label(mu, data):
        return mu + float(data.sel(site="a"))

    for sites, expected in ((["a", "b"], 1), (["b", "a"], 2)):
        data = xarray.DataArray([1.0, 2.0], {"site": sites})
        target = read_target(select_by_label, DRAWS, (data,), 0, None)[0]
        assert target.log_density(jnp.array(0.0)) == expected
